"""Statements: what each account used of each quota in a month, and what paid for it."""

from calendar import monthrange
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from functools import cache
from itertools import product
from typing import NamedTuple

from comporta.accounts.model import Account
from comporta.accounts.terms import calendar_of
from comporta.billing.books import Book
from comporta.billing.days import KEPT_DAYS, LONGEST_MONTH_DAYS, MOST_AHEAD
from comporta.billing.ledger import Ledger, ledgers_in
from comporta.billing.months import read_month
from comporta.billing.quota_index import Units, read_units
from comporta.errors import AccountError
from comporta.policy import Policy
from comporta.policy.calendar import DAY, FINAL_AFTER, Calendar
from comporta.runtime.batches import in_batches
from comporta.stores import Store
from comporta.stores.flows import read_together, run
from comporta.stores.operations import Change, Get
from comporta.stores.stored_names import (
    account_subject,
    digest_of,
    ledgers_name,
)

_ROWS_AT_ONCE = 100  # A batch is small, so that requests never wait long for the store.
_LAST_ZONE_LAGS_BY = 12 * 3600  # No time zone is more than this many seconds behind UTC.
_EPOCH = date(1970, 1, 1)

_NO_LEDGER = Ledger()


@dataclass(frozen=True, slots=True)
class StatementRow:
    """One account's live use of one quota in one of its months."""

    account: str
    quota: str
    first_day: date
    last_day: date
    used: int  # `included`, `credits` and `overage` add up to this.
    included: int
    credits: int
    overage: int
    unit: str | None  # None if the quota counts requests.
    estimated: int  # How much of `used` was an estimate.
    final: bool
    id: str  # The id is the same each time that this row is read.


class _StatementMonth(NamedTuple):
    """The month that a statement covers, in one account's calendar."""

    first: date
    following: date
    today: date
    final: bool


def statement(
    store: Store,
    policy: Policy,
    accounts: Iterable[Account],
    previous: bool = False,
    on: date | None = None,
    month: date | None = None,
) -> Iterator[StatementRow]:
    """A row for each account and quota. It reads the store as the rows are iterated, and writes nothing.

    A row covers the account's month that holds `on`, which is today by default. With `previous`, it covers
    the month before that one.

    `month` is any day of a calendar month, and gives the account's months that end in it. A change of billing
    day can leave an account with two of those, or none. But each of its months ends in exactly one calendar
    month, so billing by `month` skips none and repeats none.
    """
    units, _ = run(read_units(policy.quota_units), store)
    now = store.now()
    if month is None:
        _require_kept(on, previous, policy.calendar.date_at(now))
    elif previous or on:
        raise AccountError("Choose `month` alone, without `previous` or `on`.")
    else:
        _require_month_kept(month, policy.calendar.date_at(now))

    @cache  # Most accounts share a calendar.
    def months_in(calendar: Calendar) -> list[_StatementMonth]:
        today = calendar.date_at(now)
        spans = _ending_in(calendar, month) if month else [_holding(calendar, on or today, previous)]
        return [
            _StatementMonth(first, following, today, final=calendar.is_final(following, now))
            for first, following in spans
        ]

    # An account has one row for each quota.
    accounts_at_once = max(_ROWS_AT_ONCE // max(len(units), 1), 1)
    batches = in_batches(accounts, accounts_at_once)
    return (row for batch in batches for row in _read_rows(store, policy, batch, units, months_in))


def kept_months(today: date) -> list[date]:
    """The first day of each calendar month whose statement is kept, newest first."""
    months = []
    first = today.replace(day=1)
    while first >= today - KEPT_DAYS * DAY:
        months.append(first)
        first = (first - DAY).replace(day=1)
    return months


def last_day_of(month: date) -> date:
    """The last day of the calendar month that holds this day."""
    _, days_in_month = monthrange(month.year, month.month)
    return month.replace(day=days_in_month)


def final_at(calendar: Calendar, last_day: date) -> float:
    """When the month that ends on `last_day` becomes final."""
    return calendar.start_of(last_day + DAY) + FINAL_AFTER


def _holding(calendar: Calendar, day: date, previous: bool) -> tuple[date, date]:
    first, following = calendar.month_of(day)
    return calendar.month_of(first - DAY) if previous else (first, following)


def _ending_in(calendar: Calendar, month: date) -> list[tuple[date, date]]:
    last_day = last_day_of(month)
    overlapping = calendar.months(month.replace(day=1), last_day)
    return [(first, following) for first, following in overlapping if following - DAY <= last_day]


def _read_rows(
    store: Store,
    policy: Policy,
    accounts: list[Account],
    units: Units,
    months_in: Callable[[Calendar], list[_StatementMonth]],
) -> Iterator[StatementRow]:
    """The rows of a batch of accounts, whose reads share their trips to the store."""
    subjects = [account_subject(account.name) for account in accounts]
    ledger_records = store.apply(Change([Get(ledgers_name(subject)) for subject in subjects])).seen
    wanted = []  # The account, the quota and the month of each of `reads`.
    reads = []
    for account, subject, record in zip(accounts, subjects, ledger_records, strict=True):
        calendar = calendar_of(policy, account)
        _, ledgers = ledgers_in(record)
        for month, quota in product(months_in(calendar), units):
            book = Book(subject, quota, calendar, ledgers.get(quota, _NO_LEDGER))
            wanted.append((account, quota, month))
            reads.append(read_month(book, month.first, month.following, month.today))

    bills = run(read_together(reads), store)
    for (account, quota, month), (paid, estimated) in zip(wanted, bills, strict=True):
        used = paid.total
        # A quota that has left the policy gets a row only if it has use.
        if used or (quota in policy.quotas and _gets_empty_rows(account, month)):
            yield StatementRow(
                account=account.name,
                quota=quota,
                first_day=month.first,
                last_day=month.following - DAY,
                used=used,
                included=paid.included,
                credits=paid.credits,
                overage=paid.overage,
                unit=units[quota],
                estimated=estimated,
                final=month.final,
                id="row_" + digest_of(f"{month.first}:{quota}:{account.name}"),
            )


def _gets_empty_rows(account: Account, month: _StatementMonth) -> bool:
    """An account gets rows even with no use, unless it is deleted or was created after the month ended."""
    # We take the month's end in the time zone that is furthest behind UTC. So changing an account's time zone
    # adds no row and removes none.
    month_ends_at = (month.following - _EPOCH).total_seconds() + _LAST_ZONE_LAGS_BY
    return account.deleted_at is None and account.created_at < month_ends_at


def _require_kept(on: date | None, previous: bool, today: date) -> None:
    """Raises AccountError if the store no longer has the month that was asked for, or it has yet to begin."""
    oldest = today - KEPT_DAYS * DAY
    if previous:  # The month before the one that holds `on` must be on record too.
        oldest += LONGEST_MONTH_DAYS * DAY
    if on is not None and not oldest <= on <= today + MOST_AHEAD:
        raise AccountError(f"Usage is kept for {KEPT_DAYS} days. Choose a day from {oldest} to {today}.")


def _require_month_kept(month: date, today: date) -> None:
    kept = kept_months(today)
    # A month may have begun already in an account's own time zone.
    if not kept[-1] <= month.replace(day=1) <= today + MOST_AHEAD:
        choices = f"from {kept[-1]:%Y-%m} to {kept[0]:%Y-%m}"
        raise AccountError(f"Usage is kept for {KEPT_DAYS} days. Choose a month {choices}.")
