"""Answers why an account, an origin or one request was refused, for the command, the admin API and Python."""

from datetime import tzinfo

from msgspec import Struct

from comporta.monitoring.refusal_search import Kind, RefusalSummary, find_rows
from comporta.monitoring.refusal_spans import last_hour, last_week, spans_named
from comporta.monitoring.refusal_targets import target_named
from comporta.policy import Policy
from comporta.stores import Store

# Each of these says where else to look, when an account or an origin has no refusals.
_HINTS = {
    "account": "An origin's limit, a block and a bad API key refuse before the account is known:"
    " try the caller's address or an X-Request-Id.",
    "origin": "Once its API key is accepted, a request's refusal is counted for its account.",
}


class Why(Struct, kw_only=True):
    """The refusals of whatever was asked about, with the largest count first."""

    kind: Kind  # what `name` turned out to be
    name: str
    refusals: list[RefusalSummary]
    complete: bool  # If false, some refusals may be missing, because a bounded table had to drop rows.
    span: str  # the span that was read: "1h", "24h", "7d" or a date
    total: int  # the length that `refusals` would have with no `limit` and no `offset`
    # The sums of the counts in the whole span, of real refusals and of those that a shadow limit only noted.
    refused: int
    shadowed: int
    hint: str | None  # where else to look, if there are no refusals


def why(
    store: Store,
    policy: Policy,
    asked: str = "",
    limit: int | None = None,
    *,
    span: str = "1h",
    zone: tzinfo | None = None,
    shadow: bool | None = None,
    environment: str | None = None,
    offset: int = 0,
) -> Why:
    """Return up to `limit` reasons for which `asked` was refused, after skipping the first `offset`.

    `asked` is an account's name, an address, a request id or the subject of a plain call. If it is empty,
    the answer lists the callers that were refused most.

    `span` is "1h", "24h", "7d", "today", "yesterday" or a date. A day is one of `zone`, or else of the
    policy's time zone. The span "auto" is the last hour if that has refusals, and otherwise the last 7 days.

    `shadow` keeps only the reasons of shadow limits, or only the others. `environment` keeps only those of
    accounts in that environment.
    """
    now = store.now()
    spans = spans_named(span, now, zone or policy.timezone)
    target = target_named(store, policy, asked)
    # Whoever has a request's id need not know when the request was made.
    if target.kind == "request":
        spans += [last_hour(now), last_week(now)]
    for tried in spans:
        found = find_rows(store, target, tried)
        sums = [each for each in found.sums if environment is None or each.environment == environment]
        if sums:
            break

    wanted = [each for each in sums if shadow is None or each.is_shadow == shadow]
    wanted.sort(key=lambda each: (-each.count, each.row))
    return Why(
        kind=target.kind,
        name=target.name,
        refusals=[each.summary(policy) for each in wanted[offset:][:limit]],
        complete=found.complete,
        span=tried.name,
        total=len(wanted),
        refused=sum(each.count for each in sums if not each.is_shadow),
        shadowed=sum(each.count for each in sums if each.is_shadow),
        hint=None if sums else _HINTS.get(target.kind),
    )
