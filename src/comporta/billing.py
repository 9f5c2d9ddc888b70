"""What many accounts used of their quotas, day by day."""

from calendar import monthrange
from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from itertools import islice
from typing import NamedTuple

from comporta.engine.principals import Principal
from comporta.operations import Advance, Change
from comporta.stores import Store

_READS_AT_ONCE = 1000  # few enough that requests never wait long for the store
_DAY = timedelta(days=1)


def daily_use(
    store: Store, principals: Iterable[Principal], first: date, last: date, today: date
) -> Iterator[tuple[Principal, str, date, int]]:
    """Each account, quota and day from `first` to `last` that has any use."""
    latest = today + 2 * _DAY  # an account's own time zone may be this far ahead of the policy's
    for month, day, used in _days_with_use(store, _months(principals, first, min(last, latest), latest)):
        if first <= day <= last:
            yield month.principal, month.quota, day, used


def days_of_month(day: date) -> list[date]:
    return [day.replace(day=number + 1) for number in range(monthrange(day.year, day.month)[1])]


class _Month(NamedTuple):
    """One account's use of one quota in one month."""

    principal: Principal
    quota: str
    days: list[date]  # those that have begun

    def reads(self, with_days: bool) -> list[Advance]:
        """The month's counter, and then those of its days."""
        counter = self.principal.subject + self.principal.quota(self.quota).counter
        labels = [str(self.days[0])[:7], *map(str, self.days if with_days else ())]
        return [Advance(counter + label) for label in labels]


def _months(principals: Iterable[Principal], first: date, last: date, latest: date) -> Iterator[_Month]:
    starts = sorted({(first + offset * _DAY).replace(day=1) for offset in range((last - first).days + 1)})
    months = [[day for day in days_of_month(start) if day <= latest] for start in starts]
    for principal in principals:
        for quota in principal.policy.quotas:
            yield from (_Month(principal, quota, days) for days in months)


def _days_with_use(store: Store, months: Iterator[_Month]) -> Iterator[tuple[_Month, date, int]]:
    # Most accounts leave most quotas alone, and one read shows that.
    used = (month for month, (total,) in _read(store, months, with_days=False) if total)
    for month, (total, *counts) in _read(store, used, with_days=True):
        # Resetting a monthly quota clears the month and leaves its earlier days. The month is what counts.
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
