"""A count of recent refusals as JSON."""

from datetime import datetime

from msgspec import Struct

from comporta.documents.instants import instant_of
from comporta.monitoring.refusal_search import RefusalSummary


class RefusalsDocument(Struct):
    """How often Comporta refused one caller for one reason.

    `first_at` and `last_at` are the starts of minutes in the span `1h`, and of hours in any other span.
    If `shadow` is true, a shadow limit would have refused these requests, but it let them through.
    `status` and `code` are then those of the answer that the caller would have got.
    `case` is the policy's name for the requests' case. It is null if they were refused before one was chosen.
    """

    limit: str | None
    route: str
    case: str | None
    code: str
    count: int
    status: int | None
    cause: str
    shadow: bool
    account: str | None
    environment: str | None
    origin: str | None
    first_at: datetime
    last_at: datetime


def refusals_document(refusals: RefusalSummary) -> RefusalsDocument:
    return RefusalsDocument(
        limit=refusals.limit,
        route=refusals.route,
        case=refusals.case,
        code=refusals.code,
        count=refusals.count,
        status=refusals.status,
        cause=refusals.cause,
        shadow=refusals.shadow,
        account=refusals.account,
        environment=refusals.environment,
        origin=refusals.origin,
        first_at=instant_of(refusals.first_at),
        last_at=instant_of(refusals.last_at),
    )
