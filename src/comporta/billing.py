"""What many accounts used of their quotas: by the day, and by the month with what paid for it."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from itertools import groupby, islice
from typing import Any, NamedTuple

from msgspec import json

from comporta.accounts.accounts import read_account
from comporta.accounts.names import spellings
from comporta.accounts.quota_index import recorded_quotas
from comporta.accounts.registry import in_batches
from comporta.clock import DAY, month_label
from comporta.engine.counters import USAGE_KEPT, counter_name
from comporta.engine.identity import records
from comporta.engine.identity.ledger import catch_up, ledger_name, open_counters, parse_ledgers
from comporta.engine.identity.principals import Principal, recorded_calendar
from comporta.engine.identity.records import Account
from comporta.errors import AccountError, NotFound
from comporta.operations import Advance, Change, Get
from comporta.policy import Policy
from comporta.stores import Store

_READS_AT_ONCE = 1000  # few enough that requests never wait long for the store
_ACCOUNTS_AT_ONCE = 250


@dataclass(frozen=True, slots=True)
class StatementRow:
    """One account's live use of one quota in one of its months. The last three add up to `used`."""

    account: str
    quota: str
    first_day: date
    last_day: date
    used: int
    included: int
    credits: int
    overage: int

    def document(self) -> dict[str, Any]:
        days = {"from": self.first_day.isoformat(), "to": self.last_day.isoformat()}
        figures = {name: getattr(self, name) for name in ("used", "included", "credits", "overage")}
        return {"account": self.account, "quota": self.quota, **days, **figures}


def billed_accounts(store: Store, name: str | None = None, after: str = "") -> Iterator[Account]:
    """One account or all, in byte order, deleted ones included."""
    if name is None:
        return _all_accounts(store, after)
    try:
        return iter([read_account(store, name)[1]])
    except NotFound:
        for value in store.values([records.DELETED_ACCOUNTS + each for each in spellings(name)]):
            return iter([json.decode(value, type=Account)])
        raise


def _all_accounts(store: Store, after: str) -> Iterator[Account]:
    listed = (store.names(each, after) for each in (records.ACCOUNT_INDEX, records.DELETED_ACCOUNTS))
    for names in in_batches((name for name, _ in groupby(heapq.merge(*listed))), _ACCOUNTS_AT_ONCE):
        live = store.apply(Change([Get(records.record_name(name)) for name in names])).seen
        for name, record in zip(names, live, strict=True):
            for value in [record[1]] if record else store.values([records.DELETED_ACCOUNTS + name]):
                yield json.decode(value, type=Account)


def statement(
    store: Store, policy: Policy, accounts: Iterable[Account], previous: bool = False, on: date | None = None
) -> Iterator[StatementRow]:
    """For each account's month that holds `on` (by default today), or the one before. It writes nothing."""
    quotas, now = recorded_quotas(store, policy), store.now()
    today = policy.calendar.date_at(now)
    oldest = today - (USAGE_KEPT // 86400 - 62 * previous) * DAY
    if on is not None and not oldest <= on <= today + DAY:
        raise AccountError(
            f"Usage is kept for {USAGE_KEPT // 86400} days. Choose a day from {oldest} to {today}."
        )

    def month(account: Account) -> tuple[date, date]:
        calendar = recorded_calendar(policy, account)
        first, following = calendar.month_of(on or calendar.date_at(now))
        return calendar.month_of(first - DAY) if previous else (first, following)

    def rows(some: list[Account]) -> Iterator[StatementRow]:
        subjects, months = [records.home_of(each.name) + "live:" for each in some], list(map(month, some))
        ledgers = list(
            map(parse_ledgers, store.apply(Change([Get(ledger_name(each)) for each in subjects])).seen)
        )
        names = []
        for subject, (first, _), own in zip(subjects, months, ledgers, strict=True):
            names += [counter_name(subject, quota, month_label(first)) for quota in quotas]
            names += open_counters(subject, own)
        counters = _read_counters(store, names)
        for account, subject, (first, following), own in zip(some, subjects, months, ledgers, strict=True):
            catch_up(subject, own, counters)
            last, label = following - DAY, month_label(first)
            existed = account.deleted_at is None and account.created_at < _end_of(following)
            for quota in quotas:
                used = counters[counter_name(subject, quota, label)]
                credits, overage = own[quota].billed(str(first), str(last)) if quota in own else (0, 0)
                # A reservation may be given back after its cycle has closed. No more is billed than was used.
                credits = min(credits, used)
                overage = min(overage, used - credits)
                if used or (existed and quota in policy.quotas):
                    yield StatementRow(
                        account.name, quota, first, last, used, used - credits - overage, credits, overage
                    )

    return (row for some in in_batches(accounts, _ACCOUNTS_AT_ONCE) for row in rows(some))


def _end_of(following: date) -> float:
    """In whichever time zone is last."""
    return (following - date(1970, 1, 1)).total_seconds() + 12 * 3600


def _read_counters(store: Store, names: list[str]) -> dict[str, int]:
    counters: dict[str, int] = {}
    for some in in_batches(dict.fromkeys(names), _READS_AT_ONCE):
        counters |= zip(
            some, store.apply(Change([Advance(name) for name in some], peek=True)).seen, strict=True
        )
    return counters


def daily_use(
    store: Store, principals: Iterable[Principal], quotas: list[str], first: date, last: date, today: date
) -> Iterator[tuple[Principal, str, date, int]]:
    """Each account, quota and day from `first` to `last` that has any use."""
    latest = today + 2 * DAY  # an account's own time zone may be this far ahead of the policy's
    for month, day, used in _days_with_use(
        store, _months(principals, quotas, first, min(last, latest), latest)
    ):
        if first <= day <= last:
            yield month.principal, month.quota, day, used


class _Month(NamedTuple):
    """One account's use of one quota in one of its months."""

    principal: Principal
    quota: str
    first: date
    following: date  # or the first day that has not begun

    @property
    def days(self) -> list[date]:
        return [self.first + offset * DAY for offset in range((self.following - self.first).days)]

    def reads(self, with_days: bool) -> list[Advance]:
        """The month's counter, and then those of its days."""
        labels = [month_label(self.first), *map(str, self.days if with_days else ())]
        return [Advance(counter_name(self.principal.subject, self.quota, label)) for label in labels]


def _months(
    principals: Iterable[Principal], quotas: list[str], first: date, last: date, latest: date
) -> Iterator[_Month]:
    for principal in principals:
        for quota in quotas:
            following = first
            while following <= last:
                start, following = principal.entitlements.calendar.month_of(following)
                yield _Month(principal, quota, start, min(following, latest + DAY))


def _days_with_use(store: Store, months: Iterator[_Month]) -> Iterator[tuple[_Month, date, int]]:
    # Most accounts leave most quotas alone, and one read shows that.
    used = (month for month, (total,) in _read(store, months, with_days=False) if total)
    for month, (total, *counts) in _read(store, used, with_days=True):
        # In old stores a reset has cleared the month and left its earlier days. The month is what counts.
        forgiven = max(sum(counts) - total, 0)
        for day, count in zip(month.days, counts, strict=True):
            if count > forgiven:
                yield month, day, count - forgiven
            forgiven = max(forgiven - count, 0)


def _read(store: Store, months: Iterator[_Month], with_days: bool) -> Iterator[tuple[_Month, list[int]]]:
    while some := list(islice(months, _READS_AT_ONCE // 32 if with_days else _READS_AT_ONCE)):
        reads = [month.reads(with_days) for month in some]
        seen = iter(store.apply(Change([read for each in reads for read in each], peek=True)).seen)
        for month, each in zip(some, reads, strict=True):
            yield month, list(islice(seen, len(each)))
