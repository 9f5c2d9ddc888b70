"""The section with an entry for each error code. The `type` in an error's body links to that entry."""

import json
import re
from collections.abc import Iterator

from comporta.describe.page.document import (
    Block,
    Bullets,
    Code,
    ErrorEntry,
    ErrorLink,
    Example,
    Paragraph,
    Text,
)
from comporta.describe.page.facts import PageFacts
from comporta.describe.page.phrases import Figure, Translator
from comporta.describe.page.sections.examples import example_limit
from comporta.describe.possible_refusals import causes_of_choosing
from comporta.dialects.causes import CAUSES
from comporta.dialects.writing import PLACEHOLDER, Dialect
from comporta.engine.limits.verdicts import cause_when_spent, cause_when_zero
from comporta.policy.limits import Limit

# The placeholders that stand for numbers. Where an example message has no real value for a placeholder,
# it shows "N" for these and an ellipsis for the rest.
_NUMERIC_BLANKS = ("limit", "cost", "months", "status")
_LINKABLE_CODE = re.compile(r"[\w.-]+", re.ASCII)


def section(facts: PageFacts, say: Translator) -> Iterator[Block]:
    """Show an example of an error, a table of all codes, and then an entry for each code.

    A *cause* is a reason to refuse, and several causes may share the *code* that callers see. The
    application's own codes are listed too if a quota counts them.
    """
    dialect = facts.policy.dialect
    causes_by_code: dict[str, list[str]] = {}
    for cause in sorted(facts.causes, key=lambda cause: CAUSES[cause].status):
        causes_by_code.setdefault(dialect.wordings[cause].code, []).append(cause)
    application_codes = _application_codes(facts)

    yield say.heading("errors")
    yield say.paragraph("errors.about", content_type=Code(dialect.content_type.decode()))
    yield _example_error(facts)

    rows: list[list[Figure]] = [
        [ErrorLink(code), _statuses(causes), _titles(dialect, causes)]
        for code, causes in causes_by_code.items()
    ]
    for code in application_codes:
        rows.append([ErrorLink(code), "", say("errors.own_title")])
    yield say.table(["code", "status", "meaning"], rows)

    yield say.paragraph("errors.examples")
    for code, causes in causes_by_code.items():
        yield ErrorEntry(code, list(_refusal_entry(facts, causes, say)))
    for code in application_codes:
        yield ErrorEntry(code, [say.paragraph("errors.own"), *_quotas_that_count(facts, {code}, say)])


def _application_codes(facts: PageFacts) -> list[str]:
    """The application's own error codes that a quota counts, except any that are unfit for a URL's anchor."""
    counted_codes = {code for quota in facts.quotas.values() for code in quota.counts}
    refusal_codes = _codes_of(facts.policy.dialect, facts.causes)
    return sorted(code for code in counted_codes - refusal_codes if _LINKABLE_CODE.fullmatch(code))


def _codes_of(dialect: Dialect, causes: list[str]) -> set[str]:
    """Every spelling by which a quota's `counts` can name these causes."""
    return {code for cause in causes for code in dialect.codes_of(cause)}


def _example_error(facts: PageFacts) -> Example:
    limit = example_limit(facts)
    dialect = facts.policy.dialect
    if limit.cause in facts.causes:
        body = dialect.error_body(limit.cause, tuple(_figures_of(limit).items()))
    else:  # It is a shadow limit, which refuses nobody.
        body = dialect.error_body("store_unavailable", ())
    return Example("json", json.dumps(json.loads(body), indent=2, ensure_ascii=False))


def _statuses(causes: list[str]) -> str:
    return ", ".join(dict.fromkeys(str(CAUSES[cause].status) for cause in causes))


def _titles(dialect: Dialect, causes: list[str]) -> str:
    return "; ".join(dict.fromkeys(dialect.wordings[cause].title for cause in causes))


def _refusal_entry(facts: PageFacts, causes: list[str], say: Translator) -> Iterator[Paragraph | Bullets]:
    """Explain one error code, with an example message for each cause that has the code.

    A policy may rename codes, so advice is looked up by a cause's built-in English code. If all the causes
    have the same advice, it is given once at the top. Otherwise advice follows each message.
    """
    dialect = facts.policy.dialect
    advice_of = {cause: f"advice.{CAUSES[cause].en.code}" for cause in causes}
    has_common_advice = len(set(advice_of.values())) == 1
    summary = ["errors.summary"]
    if has_common_advice:
        summary.append(advice_of[causes[0]])
    yield say.paragraph(*summary, status=_statuses(causes), title=_titles(dialect, causes))

    items: list[Text] = []
    for cause in causes:
        phrases = ["errors.message"]
        if not has_common_advice:
            phrases.append(advice_of[cause])
        # Some causes have a tip of their own, besides the advice for their code.
        if say.has(f"causes.{cause}"):
            phrases.append(f"causes.{cause}")
        item = say.paragraph(*phrases, message=_example_message(facts, cause)).text
        if item not in items:
            items.append(item)
    yield Bullets(items)

    # This refusal comes from a quota that counts errors, so the entry says which errors those are.
    if "rejection_quota" in causes:
        for name, quota in facts.quotas.items():
            if quota.counts:
                codes = say.joined(map(Code, sorted(quota.counts)))
                yield say.paragraph("errors.counts", name=Code(name), codes=codes)
    yield from _quotas_that_count(facts, _codes_of(dialect, causes), say)


def _example_message(facts: PageFacts, cause: str) -> str:
    """A cause's message. It has real figures if the page shows a limit that refuses for this cause."""
    policy = facts.policy
    blanks = PLACEHOLDER.findall(policy.dialect.wordings[cause].message)
    figures: dict[str, object] = {name: "N" if name in _NUMERIC_BLANKS else "…" for name in blanks}
    if cause == "unauthenticated" and facts.setup.with_identify:
        figures["with_identify"] = True
    for description in facts.descriptions:
        if description.chooser and cause in causes_of_choosing(description.chooser):
            return policy.dialect.message(cause, {**figures, "field": description.chooser.name})
    for limit in (policy.origin.limit, policy.idempotency.new_keys, *facts.limits):
        if _refuses_for(limit, cause):
            figures.update(_figures_of(limit))
            break
    return policy.dialect.message(cause, figures)


def _refuses_for(limit: Limit, cause: str) -> bool:
    if limit.shadow or limit.unlimited:
        return False
    if limit.count == 0:
        return cause == cause_when_zero(limit)
    return cause == cause_when_spent(limit) or (limit.is_quota and cause == "units_held")


def _figures_of(limit: Limit) -> dict[str, object]:
    return {"name": limit.name, "limit": limit.count, "period": limit.rate.span, "unit": limit.unit}


def _quotas_that_count(facts: PageFacts, codes: set[str], say: Translator) -> Iterator[Paragraph]:
    for name, quota in facts.quotas.items():
        if quota.counts & codes:
            yield say.paragraph("errors.counted", name=Code(name))
