"""Each day's use and terms, as counters. Their names are part of the stored format.

Say acme's plan includes 1,000 tokens a month and has overage. On 15 January acme uses 70, of which 20 are
estimated. The day then has these counters, whose names all start with `…:tokens:quota:`.

  2030-01-15             70     the use
  2030-01-15:estimated   20     the part of the use that was estimated
  2030-01-15:monthly     1001   the included amount plus 1, because 0 means that none is on record
  2030-01-15:overage     1      a plan had overage on that day

A daily quota has `:daily` in place of `:monthly`. Terms are only ever raised, so a day keeps its best ones.

A month has four counters too, which spare a reader from reading every day. Two of them sum its days' use and
estimates. For the other two, each day's terms are packed into one number, a *code*. `:highest` and `:lowest`
record the month's highest and lowest code. If those codes are equal, every day had the same terms.
"""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime
from functools import lru_cache
from typing import NamedTuple

from comporta.billing.bill import Day, Terms
from comporta.policy.calendar import DAY, Calendar, month_label
from comporta.policy.limits import Limit
from comporta.stores.operations import UNBOUNDED, Advance, Lease, Operation
from comporta.stores.stored_names import HELD, last_overage_name, quota_counters_of

KEPT_DAYS = 400  # How long a day's facts stay on record, at least.
USAGE_KEPT = KEPT_DAYS * 86400  # seconds
LONGEST_MONTH_DAYS = 62  # A change of billing day can make a month this long.
MOST_AHEAD = 2 * DAY  # The date in one time zone can be this far ahead of the date in another.

# Each of these six endings is added to the name of a counter of use, to name a counter that goes with it.
ESTIMATED = ":estimated"
MONTHLY = ":monthly"
DAILY = ":daily"
OVERAGE = ":overage"
HIGHEST = ":highest"
# A store can keep the maximum of a counter but not its minimum, so `:lowest` holds UNBOUNDED minus the code.
LOWEST = ":lowest"

# A code has these two flags in its high bits. Its lower bits are the included amount plus 1.
_HAS_OVERAGE = 1 << 52
_IS_DAILY = 1 << 51

_ENDINGS_OF_A_DAY = ("", MONTHLY, DAILY, OVERAGE)
_DAY_COUNTER = re.compile(
    r"(?P<subject>\{...\}account:[^:]*:(?:live|sandbox):)(?P<quota>[^:]+):quota:(?P<day>\d{4}-\d\d-\d\d)"
)


class DayCounters(NamedTuple):
    """The labels of the counters that one day's facts go to, and when those counters expire."""

    date: date
    day: str  # The label of the day's own counters, such as "2030-01-15".
    month: str  # The label of its month's counters.
    expires_at: int  # A month and all its days expire together.


@lru_cache(maxsize=4096)
def counters_on(calendar: Calendar, day: date) -> DayCounters:
    first, _ = calendar.month_of(day)
    month_starts_at = int(datetime(first.year, first.month, first.day, tzinfo=UTC).timestamp())
    # The extra day allows for any time zone.
    month_is_over_at = month_starts_at + (LONGEST_MONTH_DAYS + 1) * 86400
    return DayCounters(day, day.isoformat(), month_label(first), expires_at=month_is_over_at + USAGE_KEPT)


class DayCounter(NamedTuple):
    """The parts of the name of one counter of a day's use."""

    subject: str
    quota: str
    day: date
    is_use: bool  # Otherwise the counter holds the day's terms or estimates.


def day_counter_in(name: str) -> DayCounter | None:
    """Splits the name of any counter of one of an account's days. For another name it returns None."""
    parts = _DAY_COUNTER.match(name)
    if parts is None:
        return None
    day = date.fromisoformat(parts["day"])
    return DayCounter(parts["subject"], parts["quota"], day, is_use=parts.end() == len(name))


class DaySpans(dict[str, tuple[date, date]]):
    """For each quota, the first and the last of the days that have been added."""

    def add(self, quota: str, day: date) -> None:
        first, last = self.get(quota, (day, day))
        self[quota] = min(first, day), max(last, day)


def adding(counters: str, on: DayCounters, amount: int, estimated: bool = False) -> list[Operation]:
    """The operations that add use to a day and to its month. `counters` is the start of their names."""
    # Each `Advance` has a floor of 0, a step of `amount` and no ceiling, so it adds and never fails.
    _, day, month, expires_at = on
    operations: list[Operation] = [
        Advance(counters + day, 0, amount, UNBOUNDED, expires_at),
        Advance(counters + month, 0, amount, UNBOUNDED, expires_at),
    ]
    if estimated:
        operations += [
            Advance(each.name + ESTIMATED, 0, amount, UNBOUNDED, expires_at) for each in operations
        ]
    return operations


def terms_of(quota: Limit) -> Terms:
    if quota.rate.span.unit == "day":
        return Terms(daily=quota.count, overage=quota.overage > 0)
    return Terms(monthly=quota.count, overage=quota.overage > 0)


def raising(subject: str, on: DayCounters, terms: Sequence[tuple[str, Terms]]) -> list[Advance]:
    """The operations that record that these terms, each with its quota's name, were in force on a day.

    They only raise counters to a floor, so they are safe to repeat and they never fail.
    """
    best_by_quota: dict[str, Terms] = {}
    for quota, listed in terms:
        best_by_quota[quota] = (
            best_by_quota[quota].with_better_of(listed) if quota in best_by_quota else listed
        )
    floors: dict[str, int] = {}  # The value that each counter must be raised to, by its name.
    for quota, best in best_by_quota.items():
        counters = quota_counters_of(subject, quota)
        floors |= _floors_of_day(counters + on.day, best)
        floors |= floors_of_month(counters + on.month, [best])
        if best.overage:
            # The account's last day with overage tells a reader whether a month can have any.
            floors[last_overage_name(subject)] = on.date.toordinal()
    return [Advance(name, floor, expires_at=on.expires_at) for name, floor in floors.items()]


def _floors_of_day(day_counter: str, terms: Terms) -> dict[str, int]:
    """The value that each counter must be raised to, by name, to put these terms on record for a day."""
    floors = {}
    if terms.overage:
        floors[day_counter + OVERAGE] = 1
    if terms.monthly is not None:
        floors[day_counter + MONTHLY] = terms.monthly + 1
    if terms.daily is not None:
        floors[day_counter + DAILY] = terms.daily + 1
    return floors


def floors_of_month(month_counter: str, terms: Sequence[Terms]) -> dict[str, int]:
    """The values that a month's `:highest` and `:lowest` must be raised to, to cover the codes of `terms`."""
    codes = [code for each in terms for code in _codes_of(each)]
    if not codes:
        return {}
    return {month_counter + HIGHEST: max(codes), month_counter + LOWEST: UNBOUNDED - min(codes)}


def _codes_of(terms: Terms) -> list[int]:
    """One code for each included amount. Terms have two if the quota was both monthly and daily that day."""
    overage_flag = _HAS_OVERAGE if terms.overage else 0
    codes = []
    if terms.monthly is not None:
        codes.append(overage_flag | (terms.monthly + 1))
    if terms.daily is not None:
        codes.append(overage_flag | _IS_DAILY | (terms.daily + 1))
    return codes


def has_overage(highest: int) -> bool:
    """Whether any day of a month had overage, given the month's counter `:highest`."""
    return highest >= _HAS_OVERAGE


def only_terms(highest: int, lowest: int) -> Terms | None:
    """The terms that all days of a month share, given the month's counters `:highest` and `:lowest`.

    The result is None if the days' terms differ, or if the month has none on record.
    """
    if not highest or highest != UNBOUNDED - lowest:
        return None
    included = highest % _IS_DAILY - 1  # The remainder drops both flags.
    if highest & _IS_DAILY:
        return Terms(daily=included, overage=has_overage(highest))
    return Terms(monthly=included, overage=has_overage(highest))


def reading(counters: str, days: Sequence[date]) -> list[Operation]:
    """The operations that read the use and the terms of these days. Pass their reply to `days_in`."""
    names = [counters + day.isoformat() for day in days]
    return [Advance(name + ending) for name in names for ending in _ENDINGS_OF_A_DAY]


def reading_held(counter: str, now: float) -> Lease:
    """The operation that reads how much running requests have reserved against a counter."""
    return Lease(counter + HELD, owner="", amount=0, ceiling=UNBOUNDED, until=now)


def days_in(days: Sequence[date], seen: Sequence[int]) -> list[Day]:
    """Decodes the store's reply to `reading`."""
    width = len(_ENDINGS_OF_A_DAY)
    decoded = []
    for day, start in zip(days, range(0, len(seen), width), strict=False):
        used, monthly, daily, overage = seen[start : start + width]
        # An included amount is stored plus 1, because 0 means that none is on record.
        terms = Terms(monthly - 1 if monthly else None, daily - 1 if daily else None, overage > 0)
        decoded.append(Day(day, used, terms))
    return decoded
