"""The page's sections in order, and those that tell a caller how to behave."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from comporta.dialects.causes import CAUSES
from comporta.dialects.writing import PLACEHOLDER, allowance
from comporta.pages import allowances
from comporta.pages.document import Block, Bullets, Code, ErrorEntry, ErrorLink, Example, Page, Text
from comporta.pages.reach import possible_causes
from comporta.pages.voice import Voice
from comporta.policy import Policy, values
from comporta.policy.limits import Limit


def page_of(policy: Policy) -> Page:
    say = Voice(policy)
    sections = allowances.limits, allowances.routes, _headers, allowances.quotas, allowances.sizes
    blocks = [
        block for section in (*sections, _idempotency, _conduct, _errors) for block in section(policy, say)
    ]
    return Page(say.phrases["language"], policy.docs.title or say.phrases["title"], blocks)


@dataclass
class _Figures:
    remaining: int
    resets_at: int


def _sample_limit(policy: Policy) -> Limit:
    return (
        policy.plans[policy.docs.plans[0]].limits[0][0]
        if allowances.has_accounts(policy)
        else policy.origin.limit
    )


def _headers(policy: Policy, say: Voice) -> Iterator[Block]:
    dialect, limit = policy.dialect, _sample_limit(policy)
    count = 1000 if limit.unlimited else limit.count
    write = dialect.limit_headers((allowance(limit.name, count, limit.seconds, None),))
    assert write
    sent = {
        name.decode().title().replace("Ratelimit", "RateLimit"): value.decode()
        for name, value in write([_Figures(min(limit.capacity, count) - 1, limit.seconds // 3 + 1)], 0)
    }
    yield say.heading("headers")
    yield say.paragraph("headers.about")
    yield Example("http", "\n".join(f"{name}: {value}" for name, value in sent.items()))
    yield say.table(
        "header meaning", [[Code(name), say(f"headers.{name}")] for name in (*sent, "Retry-After")]
    )
    yield say.paragraph("headers.ietf" if dialect.problems else "headers.x", "headers.seconds")


def _idempotency(policy: Policy, say: Voice) -> Iterator[Block]:
    if "request_in_progress" in possible_causes(policy):
        rules = policy.idempotency
        yield say.heading("idempotency")
        yield say.paragraph("idempotency.about", kept=say.duration(values.span_of(rules.keep_for)))
        cases = ("running", "finished", "refused", "lost", "different")
        rows = [[say(f"idempotency.{case}"), say(f"idempotency.if_{case}")] for case in cases]
        yield say.table("first_attempt same_key", rows)
        yield say.paragraph(
            "idempotency.bounds", size=say.size(rules.max_response), rate=say.limit(rules.new_keys)
        )


def _conduct(policy: Policy, say: Voice) -> Iterator[Block]:
    causes = possible_causes(policy)
    idempotent, accounts = "request_in_progress" in causes, allowances.has_accounts(policy)
    yield say.heading("retry")
    steps = [
        "wait",
        *["quota"] * ("units_held" in causes),
        "back_off",
        *["same_key"] * idempotent,
        "fix",
        "by_code",
    ]
    yield say.bullets("retry", steps)
    yield say.heading("avoid")
    yield say.bullets("avoid", ["loops", "polling", "bursts", *["more_keys"] * accounts, "constants"])


def _errors(policy: Policy, say: Voice) -> Iterator[Block]:
    dialect, limit = policy.dialect, _sample_limit(policy)
    by_code: dict[str, list[str]] = {}
    for cause in sorted(possible_causes(policy), key=lambda cause: CAUSES[cause].status):
        by_code.setdefault(dialect.wordings[cause].code, []).append(cause)

    def statuses(causes: list[str]) -> str:
        return ", ".join(dict.fromkeys(str(CAUSES[cause].status) for cause in causes))

    def titles(causes: list[str]) -> str:
        return "; ".join(dict.fromkeys(dialect.wordings[cause].title for cause in causes))

    yield say.heading("errors")
    yield say.paragraph("errors.about", content_type=Code(dialect.content_type.decode()))
    figures = ("name", limit.name), ("limit", limit.count), ("period", limit.rate.span)
    sample = json.loads(dialect.error_body(limit.cause, figures))
    yield Example("json", json.dumps(sample, indent=2, ensure_ascii=False))
    rows = [[ErrorLink(code), statuses(causes), titles(causes)] for code, causes in by_code.items()]
    yield say.table("code status meaning", rows)
    for code, causes in by_code.items():
        # Advice goes by the built-in code, whatever the policy calls it.
        kinds = dict.fromkeys(CAUSES[cause].en.code for cause in causes)
        advice = [f"advice.{kind}" for kind in kinds if kind in say.phrases["advice"]]
        messages = dict.fromkeys(dialect.wordings[cause].message for cause in causes)
        summary = say.paragraph("errors.summary", *advice, status=statuses(causes), title=titles(causes))
        quoted = Bullets([say("errors.message", message=_with_blanks(each)) for each in messages])
        yield ErrorEntry(code, [summary, quoted])


def _with_blanks(message: str) -> Text:
    parts = PLACEHOLDER.split(message)
    return [Code(f"{{{part}}}") if place % 2 else part for place, part in enumerate(parts)]
