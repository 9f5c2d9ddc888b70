"""The endpoints that read, sum and download the monthly statement."""

from collections.abc import Iterable, Iterator
from datetime import date, datetime
from itertools import groupby, islice
from typing import Annotated

from msgspec import Meta, Struct, structs

from comporta.accounts.model import Account
from comporta.accounts.terms import calendar_of
from comporta.admin.endpoint import CsvFile, EndpointGroup
from comporta.admin.inputs import Cursor, PageSize, StrictInput
from comporta.admin.pacing import PacedStore
from comporta.documents.instants import instant_of, optional_instant_of
from comporta.documents.statements import StatementRowDocument, statement_csv, statement_row_document
from comporta.gate import Gate
from comporta.management import lookup, statements
from comporta.management.review import BadValue
from comporta.management.statements import StatementRow
from comporta.policy import Policy

endpoints = EndpointGroup()

# One call looks at no more accounts than this, so it ends soon however many the store has.
MOST_ACCOUNTS_READ = 2000

_AMOUNTS = "used", "included", "credits", "overage", "estimated"


class StatementChoice(StrictInput):
    """With none of `previous`, `on` and `month`, the rows are for each account's current month."""

    account: str | None = None
    previous: Annotated[bool, Meta(description="The month before.")] = False
    on: Annotated[date, Meta(description="The month that holds this day; default today.")] | None = None
    month: Annotated[str, Meta(description="The months that end in this one, such as 2030-01.")] | None = None


class TotalsQuery(StatementChoice):
    after: Cursor = ""


class StatementQuery(TotalsQuery):
    """`limit` counts accounts and not rows. An account has a row for each quota."""

    search: Annotated[str, Meta(description="A part of the name, whatever its letter case and accents.")] = ""
    limit: PageSize = 50


class DetailedStatementRow(StatementRowDocument):
    """A row of a statement, with what the console shows beside it.

    `used` is the sum of `included`, `credits` and `overage`, and `estimated` is a part of it. The row is
    `final` from `final_at` on. `timezone` and `deleted` describe the account as it is today.
    """

    final_at: datetime
    timezone: str
    deleted: bool


class StatementPage(Struct):
    """A page can be short or empty and still have a `next`, because some accounts have no rows."""

    rows: list[DetailedStatementRow]
    next: str | None


class QuotaTotal(Struct):
    quota: str
    unit: str | None
    used: int = 0
    included: int = 0
    credits: int = 0
    overage: int = 0
    estimated: int = 0


class StatementTotals(Struct):
    """The sums of up to 2,000 accounts. Follow `next` and add the pages up, to get those of all accounts.

    `accounts` counts the accounts that have rows, and `open_accounts` those with a row that is not final.
    From `final_at` on, these sums are `final`. It is null if there is nothing to wait for.
    """

    quotas: list[QuotaTotal]
    accounts: int
    open_accounts: int
    final: bool
    final_at: datetime | None
    next: str | None


class MonthList(Struct):
    """The values that `month` may have, newest first, and the policy's time zone."""

    months: list[str]
    timezone: str


class _Reading:
    """One call's rows, which come from at most `MOST_ACCOUNTS_READ` accounts."""

    def __init__(self, gate: Gate, query: TotalsQuery, search: str = "") -> None:
        self.policy = gate.policy
        self.accounts: dict[str, Account] = {}  # Those that have been read so far, by name.
        store = PacedStore(gate.store)
        accounts = lookup.billed_accounts(store, query.account, query.after, search=search)
        self._rows = _rows_of(store, self.policy, self._noting(accounts), query)

    def _noting(self, accounts: Iterable[Account]) -> Iterator[Account]:
        for account in islice(accounts, MOST_ACCOUNTS_READ):
            self.accounts[account.name] = account
            yield account

    def rows_by_account(self) -> Iterator[list[StatementRow]]:
        return (list(rows) for _, rows in groupby(self._rows, lambda row: row.account))

    def stopped_at(self) -> str | None:
        """Once all rows are read: the last account that was read, if the store may have more."""
        return next(reversed(self.accounts)) if len(self.accounts) == MOST_ACCOUNTS_READ else None

    def final_at(self, row: StatementRow) -> float:
        return statements.final_at(calendar_of(self.policy, self.accounts[row.account]), row.last_day)

    def detailed(self, row: StatementRow) -> DetailedStatementRow:
        account = self.accounts[row.account]
        return DetailedStatementRow(
            **structs.asdict(statement_row_document(row)),
            final_at=instant_of(self.final_at(row)),
            timezone=str(calendar_of(self.policy, account).zone),
            deleted=account.deleted_at is not None,
        )


@endpoints.route("GET /api/statement")
def read_statement(gate: Gate, query: StatementQuery) -> StatementPage:
    """Read what each account used in one billing month, and how much its plan, credits and overage paid."""
    reading = _Reading(gate, query, query.search)
    # One account more than the limit is read, to learn whether there is a next page.
    rows_by_account = list(islice(reading.rows_by_account(), query.limit + 1))
    rows = [reading.detailed(row) for rows in rows_by_account[: query.limit] for row in rows]
    has_more = len(rows_by_account) > query.limit
    return StatementPage(rows, next=rows[-1].account if has_more else reading.stopped_at())


@endpoints.route("GET /api/statement/totals")
def sum_statement(gate: Gate, query: TotalsQuery) -> StatementTotals:
    """Sum a statement by quota, and say whether all of it is final."""
    # The time is taken first. A month that ends during the read must not be called final.
    now = gate.store.now()
    reading = _Reading(gate, query)
    rows_by_account = list(reading.rows_by_account())
    all_rows = [row for rows in rows_by_account for row in rows]
    final_times = [reading.final_at(row) for row in all_rows]
    # Until a calendar month is over, it can still gain rows. They come from a new account, a restored one or
    # a change of billing day. So the time zones of accounts with no rows count too.
    if month := _month_of(query):
        calendars = {calendar_of(reading.policy, account) for account in reading.accounts.values()}
        for calendar in calendars | {reading.policy.calendar}:
            final_times.append(statements.final_at(calendar, statements.last_day_of(month)))
    return StatementTotals(
        quotas=_totals_by_quota(all_rows),
        accounts=len(rows_by_account),
        open_accounts=sum(not all(row.final for row in rows) for rows in rows_by_account),
        final=all(at <= now for at in final_times),
        final_at=optional_instant_of(max(final_times, default=None)),
        next=reading.stopped_at(),
    )


@endpoints.route("GET /api/statement/months")
def list_statement_months(gate: Gate) -> MonthList:
    """List the calendar months whose statements are kept."""
    calendar = gate.policy.calendar
    months = statements.kept_months(calendar.date_at(gate.store.now()))
    return MonthList([f"{month:%Y-%m}" for month in months], str(calendar.zone))


@endpoints.route("GET /api/statement.csv")
def download_statement(gate: Gate, query: StatementChoice) -> CsvFile:
    """Download the file that `comporta statement --csv` prints. A failure half way breaks the connection."""
    store = PacedStore(gate.store)
    rows = _rows_of(store, gate.policy, lookup.billed_accounts(store, query.account), query)
    return CsvFile("statement.csv", statement_csv(rows))


def _rows_of(
    store: PacedStore, policy: Policy, accounts: Iterable[Account], choice: StatementChoice
) -> Iterator[StatementRow]:
    return statements.statement(store, policy, accounts, choice.previous, choice.on, _month_of(choice))


def _month_of(choice: StatementChoice) -> date | None:
    """The first day of the calendar month that was asked for, if one was."""
    if choice.month is None:
        return None
    try:
        return datetime.strptime(choice.month, "%Y-%m").date()
    except ValueError:
        raise BadValue("month: write a month of the calendar, such as 2030-01.", "month") from None


def _totals_by_quota(rows: list[StatementRow]) -> list[QuotaTotal]:
    totals: dict[str, QuotaTotal] = {}
    for row in rows:
        total = totals.setdefault(row.quota, QuotaTotal(row.quota, row.unit))
        for amount in _AMOUNTS:
            setattr(total, amount, getattr(total, amount) + getattr(row, amount))
    return list(totals.values())
