"""The endpoint that says why a caller was refused."""

from datetime import date, tzinfo
from typing import Annotated, Literal

from msgspec import Meta, Struct

from comporta.admin.endpoint import EndpointGroup
from comporta.admin.inputs import EnvironmentName, PageSize, StrictInput
from comporta.documents.refusals import RefusalsDocument, refusals_document
from comporta.errors import AccountError
from comporta.gate import Gate
from comporta.monitoring.refusal_spans import whole_days
from comporta.monitoring.why import why
from comporta.policy import values

endpoints = EndpointGroup()

_SPANS = (
    "`1h`, `24h`, `7d`, `today`, `yesterday` or a date."
    " `auto` is the last hour if that has refusals, and otherwise the last 7 days."
)


class RefusalsQuery(StrictInput):
    of: Annotated[str, Meta(description="An account, an address or a request id. Empty for all.")] = ""
    span: Annotated[str, Meta(description=_SPANS)] = "1h"
    timezone: Annotated[str, Meta(description="The time zone of a day. Empty for the policy's.")] = ""
    shadow: Annotated[bool, Meta(description="Only what shadow limits noted, or only the rest.")] | None = (
        None
    )
    environment: EnvironmentName | None = None
    offset: Annotated[int, Meta(ge=0, description="How many of the largest counts to skip.")] = 0
    limit: PageSize = 100


class RefusalList(Struct):
    """One page of a span's refusals, with the largest count first.

    `kind` and `name` say what Comporta took the query's `of` to mean, such as the account `acme`.
    `span` is the span that it read. It looks for a request id in all seven days, whatever the query's span.
    `total` is the number of items on all pages together.
    `refused` counts the span's real refusals, and `shadowed` those that shadow limits would have made.
    `complete` is false if there were so many refusals that Comporta had to leave some out.
    `hint` says where else to look, if there are no refusals.
    `days` are the dates that the query's `span` may name, starting with today.
    """

    kind: Literal["account", "origin", "request", "subject", "all"]
    name: str
    span: str
    refusals: list[RefusalsDocument]
    total: int
    refused: int
    shadowed: int
    complete: bool
    hint: str | None
    days: list[date]


@endpoints.route("GET /api/refusals")
def list_refusals(gate: Gate, query: RefusalsQuery) -> RefusalList:
    """List the refusals of one caller or request, or those of the most refused callers."""
    zone = _zone_named(query.timezone) if query.timezone else gate.policy.timezone
    # This process may have counted refusals that it has not yet written to the store.
    gate.monitor.flush()
    report = why(
        gate.store,
        gate.policy,
        query.of,
        query.limit,
        span=query.span,
        zone=zone,
        shadow=query.shadow,
        environment=query.environment,
        offset=query.offset,
    )
    return RefusalList(
        kind=report.kind,
        name=report.name,
        span=report.span,
        refusals=[refusals_document(each) for each in report.refusals],
        total=report.total,
        refused=report.refused,
        shadowed=report.shadowed,
        complete=report.complete,
        hint=report.hint,
        days=whole_days(gate.store.now(), zone),
    )


def _zone_named(name: str) -> tzinfo:
    try:
        return values.zone(name)
    except ValueError as error:
        raise AccountError(str(error)) from None
