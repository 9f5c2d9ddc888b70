"""A row of a statement as JSON and as CSV."""

from collections.abc import Iterable, Iterator
from datetime import date

from msgspec import Struct, field, structs, to_builtins

from comporta.documents.spreadsheets import cells_of, csv_chunks
from comporta.management.statements import StatementRow


class StatementRowDocument(Struct):
    """What one account used of one quota in one billing month, and what paid for that use.

    The month runs from `from` to `to`, and includes both days. `used` is the sum of `included`, `credits`
    and `overage`. `estimated` is the part of `used` that was an estimate. `unit` is null for a quota of
    requests. A row's `id` never changes. Once a row is `final`, its amounts no longer change either.
    """

    account: str
    quota: str
    first_day: date = field(name="from")
    last_day: date = field(name="to")
    used: int
    included: int
    credits: int
    overage: int
    unit: str | None
    estimated: int
    final: bool
    id: str


def statement_row_document(row: StatementRow) -> StatementRowDocument:
    return StatementRowDocument(
        account=row.account,
        quota=row.quota,
        first_day=row.first_day,
        last_day=row.last_day,
        used=row.used,
        included=row.included,
        credits=row.credits,
        overage=row.overage,
        unit=row.unit,
        estimated=row.estimated,
        final=row.final,
        id=row.id,
    )


STATEMENT_COLUMNS = [each.encode_name for each in structs.fields(StatementRowDocument)]


def statement_members(row: StatementRow) -> dict[str, object]:
    """Return the row's document as a dict, in the order of `STATEMENT_COLUMNS`."""
    members: dict[str, object] = to_builtins(statement_row_document(row))
    return members


def statement_csv(rows: Iterable[StatementRow]) -> Iterator[str]:
    """Yield the file that `comporta statement --csv` prints and that the console downloads."""
    return csv_chunks(STATEMENT_COLUMNS, (cells_of(statement_members(row)) for row in rows))
