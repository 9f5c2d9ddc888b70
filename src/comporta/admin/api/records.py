"""The endpoints that list and sum an account's usage records."""

from datetime import date
from itertools import islice
from typing import Annotated

from msgspec import Meta, Struct, field

from comporta.admin.endpoint import EndpointGroup
from comporta.admin.inputs import AccountEnvironmentQuery, Cursor, PageSize
from comporta.admin.pacing import PacedStore
from comporta.billing.record_reading import Grouping, RecordReader, UsageRecord, UsageSum
from comporta.gate import Gate
from comporta.management import usage_reports
from comporta.management.review import BadValue

endpoints = EndpointGroup()


class RecordDaysQuery(AccountEnvironmentQuery):
    """The range includes both `from` and `to`. Without them, it covers all records that are kept."""

    first_day: date | None = field(default=None, name="from")
    last_day: date | None = field(default=None, name="to")


class RecordPageQuery(RecordDaysQuery):
    after: Cursor = ""
    limit: PageSize = 50


class RecordSumsQuery(RecordDaysQuery):
    by: Grouping = "day"
    at_most: (
        Annotated[int, Meta(ge=1, le=100_000, description="If the days have more records, answer 422.")]
        | None
    ) = None


class RecordPage(Struct):
    records: list[UsageRecord]
    next: str | None


class RecordSums(Struct):
    """Each row sums one group of records for one `quota`.

    `amount` is the total that was charged, and `estimated` is the part of it that was an estimate.
    `charges` is the number of records. One more member names the group: with `by=day`, that member is `day`.
    """

    rows: list[UsageSum]


@endpoints.route("GET /api/account/records")
def list_records(gate: Gate, query: RecordPageQuery) -> RecordPage:
    """List an account's usage records, one for each charge, oldest first."""
    reader = _record_reader(gate, query)
    # One record more than the limit is read, to learn whether there is a next page.
    cursors_and_records = list(islice(reader.with_cursors(query.after), query.limit + 1))
    page = cursors_and_records[: query.limit]
    next_cursor = None
    if len(cursors_and_records) > query.limit:
        next_cursor, _ = page[-1]
    return RecordPage(records=[record for _, record in page], next=next_cursor)


@endpoints.route("GET /api/account/records/sums")
def sum_records(gate: Gate, query: RecordSumsQuery) -> RecordSums:
    """Sum an account's usage records by API key, user, route, case or day."""
    reader = _record_reader(gate, query)
    if query.at_most and next(islice(reader.records(), query.at_most, None), None):
        raise BadValue(f"Those days have more than {query.at_most:,} records.", "at_most")
    return RecordSums(reader.sums(query.by))


def _record_reader(gate: Gate, query: RecordDaysQuery) -> RecordReader:
    return usage_reports.record_reader(
        PacedStore(gate.store), query.name, query.first_day, query.last_day, query.is_sandbox
    )
