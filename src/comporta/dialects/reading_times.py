"""Reads the many ways in which APIs say "later", as seconds from now."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

Headers = Mapping[str, str]  # names in lower case, repeated fields joined by commas

_NUMBER = r"[0-9]{1,18}(?:\.[0-9]+)?"
_SECONDS = re.compile(_NUMBER)
_DURATION_PART = re.compile(rf"({_NUMBER})(ms|h|m|s)")
_DURATION = re.compile(rf"(?:{_DURATION_PART.pattern})+")
_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}

# No window lasts 31 years, so a number this large is an instant.
_EPOCH_SECONDS_FROM = 1e9
_EPOCH_MILLISECONDS_FROM = 1e12
# Keeps an absurd figure within what `datetime` and timers accept.
LONGEST_WAIT = 10 * 365 * 86400.0
# `Date` is cut to the second, and servers cache it for up to a second more.
_DATE_LAG = 2.0


def read_retry_after(headers: Headers, wall_time: float) -> float | None:
    """`Retry-After` as seconds, a fraction or any HTTP date. None if it is absent or garbage.

    `retry-after-ms`, which OpenAI and Azure send, is finer and comes first.
    """
    if _SECONDS.fullmatch(milliseconds := headers.get("retry-after-ms", "").strip()):
        return min(float(milliseconds) / 1000, LONGEST_WAIT)
    text = headers.get("retry-after", "").strip()
    if not text:
        return None
    if _SECONDS.fullmatch(text):
        return min(float(text), LONGEST_WAIT)
    return _seconds_until(_instant(text), headers, wall_time)


def read_reset(text: str, headers: Headers, wall_time: float) -> float | None:
    """A reset given as seconds, epoch seconds or milliseconds, a duration such as `6m0s`, or a date."""
    text = text.strip()
    if _SECONDS.fullmatch(text):
        number = float(text)
        if number < _EPOCH_SECONDS_FROM:
            return min(number, LONGEST_WAIT)
        reset_at = number if number < _EPOCH_MILLISECONDS_FROM else number / 1000
        return _seconds_until(reset_at, headers, wall_time)
    if _DURATION.fullmatch(text):
        seconds = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in _DURATION_PART.findall(text))
        return min(seconds, LONGEST_WAIT)
    return _seconds_until(_instant(text), headers, wall_time)


def _seconds_until(instant: float | None, headers: Headers, wall_time: float) -> float | None:
    if instant is None:
        return None
    # Our clock is finer than `Date`, so it is used unless the two plainly disagree.
    answered_at = _instant(headers.get("date", ""))
    if answered_at is None or 0 <= wall_time - answered_at < _DATE_LAG:
        answered_at = wall_time
    return min(max(instant - answered_at, 0.0), LONGEST_WAIT)


def _instant(text: str) -> float | None:
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        try:
            moment = parse(text)
        except (ValueError, OverflowError):
            continue
        # The asctime form names no zone and means GMT, never local time.
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None
