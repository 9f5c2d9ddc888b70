"""Time as an argument, and the calendar periods that it falls in."""

from collections.abc import Callable
from datetime import date, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple

Clock = Callable[[], float]
"""Seconds since the epoch, like `time.time`."""

# A counter outlives its window by this long, and a clock may step back this far unnoticed.
GRACE = 60


class SteadyClock:
    """Stands still while its source repeats seconds, so that a closed window stays closed."""

    def __init__(self, source: Clock) -> None:
        self._source = source
        self._latest_at = 0.0

    def now(self) -> float:
        now = self._source()
        if now < self._latest_at <= now + GRACE:
            return self._latest_at
        self._latest_at = now
        return now

    def start_over(self) -> None:
        """Forget what was read so far, because the source was wrong until now."""
        self._latest_at = 0.0


class Period(NamedTuple):
    label: str  # 2027-01-02 for a day, 2027-01 for a month
    starts_at: int
    ends_at: int


class Calendar(NamedTuple):
    """The days and months of one account."""

    zone: tzinfo

    def period_at(self, now: float, unit: str) -> Period:
        return period_at(now, self.zone, unit)


def period_at(now: float, zone: tzinfo, unit: str) -> Period:
    """The calendar "day" or "month" of `zone` that holds `now`."""
    today = datetime.fromtimestamp(now, zone).date()
    period = _period_of(today, zone, unit)
    # Some zones have turned their clocks back across midnight. The new day has begun all the same.
    return period if now < period.ends_at else _period_of(today + timedelta(days=1), zone, unit)


@lru_cache(maxsize=2048)
def _period_of(day: date, zone: tzinfo, unit: str) -> Period:
    if unit == "day":
        label, first, following = day.isoformat(), day, day + timedelta(days=1)
    else:
        first = day.replace(day=1)
        label, following = first.isoformat()[:7], (first + timedelta(days=31)).replace(day=1)
    return Period(label, _midnight(first, zone), _midnight(following, zone))


def _midnight(day: date, zone: tzinfo) -> int:
    return int(datetime(day.year, day.month, day.day, tzinfo=zone).timestamp())
