"""The stretches of time in which an operator can look for refusals, such as the last hour or yesterday."""

from datetime import date, datetime, time, timedelta, tzinfo
from typing import NamedTuple

from comporta.errors import AccountError
from comporta.monitoring.refusal_history import BY_HOUR, BY_MINUTE, RefusalTables

_ONE_DAY = timedelta(days=1)


class Span(NamedTuple):
    name: str  # "1h", "24h", "7d" or a date
    tables: RefusalTables
    buckets: range  # the starts of the buckets that it covers


def last_hour(now: float) -> Span:
    return Span("1h", BY_MINUTE, BY_MINUTE.resolution.bucket_starts(now))


def last_week(now: float) -> Span:
    return Span("7d", BY_HOUR, BY_HOUR.resolution.bucket_starts(now))


def spans_named(name: str, now: float, zone: tzinfo) -> list[Span]:
    """The spans to try, in order, until one has refusals. A day starts at midnight in `zone`."""
    today = datetime.fromtimestamp(now, zone).date()
    match name:
        case "auto":
            return [last_hour(now), last_week(now)]
        case "1h":
            return [last_hour(now)]
        case "24h":
            # These are the running hour and the 24 whole hours before it.
            return [Span("24h", BY_HOUR, last_week(now).buckets[-25:])]
        case "7d":
            return [last_week(now)]
        case "today":
            return [_day(today, now, zone)]
        case "yesterday":
            return [_day(today - _ONE_DAY, now, zone)]
    try:
        day = date.fromisoformat(name)
    except ValueError:
        raise AccountError(
            f"{name!r} is not a span. Use 1h, 24h, 7d, today, yesterday, or a date such as {today}."
        ) from None
    return [_day(day, now, zone)]


def whole_days(now: float, zone: tzinfo) -> list[date]:
    """The days whose refusals are all still kept, starting with today."""
    oldest_at = last_week(now).buckets[0]
    days = []
    day = datetime.fromtimestamp(now, zone).date()
    while _midnight(day, zone) >= oldest_at:
        days.append(day)
        day -= _ONE_DAY
    return days


def span_in_words(name: str) -> str:
    words = {"1h": "in the last hour", "24h": "in the last 24 hours", "7d": "in the last 7 days"}
    return words.get(name, f"on {name}")


def _day(day: date, now: float, zone: tzinfo) -> Span:
    days = whole_days(now, zone)
    if day not in days:
        raise AccountError(
            f"Refusals are kept for seven days, so choose a day from {days[-1]} to {days[0]}."
            " For older ones, read the refusal log."
        )
    # In some zones, such as India's, midnight falls inside an hour of UTC. Both days then have that hour.
    first_hour = BY_HOUR.resolution.bucket_start(_midnight(day, zone))
    ends_at = min(_midnight(day + _ONE_DAY, zone), int(now) + 1)
    return Span(day.isoformat(), BY_HOUR, range(first_hour, ends_at, BY_HOUR.resolution.seconds))


def _midnight(day: date, zone: tzinfo) -> int:
    return int(datetime.combine(day, time(), zone).timestamp())
