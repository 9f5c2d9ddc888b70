"""Reads the values that people type, such as limits, sizes and durations.

A *reader* takes a value and returns it converted, or raises a ValueError that says how to fix it. Most
functions here are readers. `whole`, `matching`, `choice` and `each` build a reader from their arguments.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal
from difflib import get_close_matches
from fractions import Fraction
from functools import cache
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, available_timezones

from comporta.dialects.writing import Span

T = TypeVar("T")
Network = IPv4Network | IPv6Network

MAX_COUNT = 10**12
# The count of an "unlimited" limit. Such a limit still records use, so its count has to be an ordinary
# number, small enough for every store to hold exactly.
UNLIMITED = 10**15
SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "month": 31 * 86400}
CALENDAR_UNITS = ("day", "month")
_MAX_SECONDS = 366 * 86400
_MAX_BYTES = 2**50
_IPV4_MAPPED_BITS = 96  # the length of the prefix in ::ffff:10.0.0.1

_TIME_UNITS = {
    spelling: unit
    for unit, spellings in {
        "second": "s sec secs second seconds",
        "minute": "m min mins minute minutes",
        "hour": "h hr hrs hour hours",
        "day": "d day days",
        "month": "mo month months",
    }.items()
    for spelling in spellings.split()
}
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}

# The count may hold separators, as in "1,200", so that `rate` can explain why it refuses them.
_RATE = re.compile(
    r"(?P<count>[0-9][0-9_.,' ]*?) ?(?:/| per )(?: ?(?P<length>[0-9]{1,9}))? ?(?P<unit>[a-z]+)"
)
_MEASURE = re.compile(r"(?P<number>[0-9][0-9_.,]{0,20}) ?(?P<unit>[a-z]+)")


class Rate(NamedTuple):
    """A count for each period, such as 30 a minute."""

    amount: int
    span: Span

    def __str__(self) -> str:
        if self.amount == UNLIMITED:
            return "unlimited"
        period = self.span.unit if self.span.amount == 1 else f"{self.span.amount}{self.span.unit[0]}"
        return f"{self.amount}/{period}"


def _tidy(value: object) -> str:
    """The value as text in lower case, with single spaces."""
    return " ".join(str(value).lower().split())


def rate(value: object, least: int = 1) -> Rate:
    """Reads "30/minute", "5 per 10 seconds" or "unlimited". The count must be at least `least`."""
    if _tidy(value) == "unlimited":
        return Rate(UNLIMITED, Span(1, "minute"))  # a rate must have a period, so this is a filler
    match = _RATE.fullmatch(_tidy(value))
    if not match or match["unit"] not in _TIME_UNITS:
        raise ValueError(
            f'{value!r} is not a limit. Write COUNT/PERIOD, such as "30/minute", "5/10s" or "50/day".'
            " The periods are second, minute, hour, day and month."
        )

    digits = match["count"].replace("_", "")
    if not digits.isdigit():
        plain = re.sub("[^0-9]", "", digits)
        raise ValueError(f"{value!r} is ambiguous. Write a whole count with no separators, such as {plain}.")
    # The length is checked first, because `int` refuses thousands of digits with an error of its own.
    if len(digits) > len(str(MAX_COUNT)) or not least <= int(digits) <= MAX_COUNT:
        raise ValueError(f"the count in {value!r} must be from {least} to {MAX_COUNT}.")
    count = int(digits)

    # The period is `length` times `unit`, as in "10s". A bare "minute" has the length 1.
    length = int(match["length"] or 1)
    unit = _TIME_UNITS[match["unit"]]
    if unit in CALENDAR_UNITS:
        if length != 1:
            raise ValueError(
                'days and months are calendar periods, one at a time. Use hours, as in "100/48h".'
            )
        return Rate(count, Span(1, unit))
    seconds = length * SECONDS[unit]
    if not 1 <= seconds <= _MAX_SECONDS:
        raise ValueError(f"the period in {value!r} must be from a second to a year.")
    return Rate(count, span_of(seconds))


def span_of(seconds: int) -> Span:
    """A period in the largest unit that divides it, up to hours: 120 seconds are 2 minutes."""
    unit = next(unit for unit in ("hour", "minute", "second") if seconds % SECONDS[unit] == 0)
    return Span(seconds // SECONDS[unit], unit)


def calendar_rate(value: object) -> Rate:
    """Reads the rate of a quota. Its period is a day or a month, and its count may be 0."""
    stated = rate(value, least=0)
    if stated.amount == UNLIMITED:
        return Rate(UNLIMITED, Span(1, "month"))
    if stated.span.unit not in CALENDAR_UNITS:
        raise ValueError(f'a quota runs over a day or a month, such as "50/day", not {value!r}.')
    return stated


def _measure(value: object, units: Mapping[str, int | Decimal], example: str) -> Decimal:
    """Reads a number and a unit, such as "1.5GB". `units` gives the worth of each unit."""
    match = _MEASURE.fullmatch(_tidy(value))
    if not match:
        raise ValueError(f"{value!r} needs a number and a unit, such as {example}.")
    if match["unit"] not in units:
        raise ValueError(f"{value!r} has a unit that is not known here. Write it as in {example}.")
    number = match["number"].replace("_", "")
    # More than two decimals are refused, because in many countries "1.200" means 1200. A number that starts
    # with "0." cannot be misread, so it may have more.
    if not re.fullmatch(r"[0-9]+(\.[0-9]{1,2})?|0\.[0-9]+", number):
        raise ValueError(f"{value!r} is ambiguous. Use no thousands separators, and a point for a fraction.")
    return Decimal(number) * units[match["unit"]]


def size(value: object) -> int:
    """Reads a number of bytes, written as 1000, "400MB" or "20MiB"."""
    if type(value) is not int:
        value = int(_measure(value, _BYTES, '"400MB" (10^6 bytes each) or "20MiB" (2^20)'))
    return whole(0, _MAX_BYTES)(value)


def duration(value: object) -> float:
    """Reads a duration such as "500ms" or "24h", and returns it in seconds."""
    units = {spelling: Decimal(SECONDS[unit]) for spelling, unit in _TIME_UNITS.items() if unit != "month"}
    units["ms"] = Decimal("0.001")
    seconds = float(_measure(value, units, '"30s", "5m" or "24h"'))
    if not 0 < seconds <= _MAX_SECONDS:
        raise ValueError(f"{value!r} must be more than zero and at most a year.")
    return seconds


def whole(least: int = 1, most: int = MAX_COUNT) -> Callable[[object], int]:
    """A reader of whole numbers from `least` to `most`."""

    def read(value: object) -> int:
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"must be a whole number from {least} to {most}, with no quotes, not {value!r}.")
        return value

    return read


def exact_number(most: int) -> Callable[[object], Fraction]:
    def read(value: object) -> Fraction:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
            raise ValueError(f"must be a number from 0 to {most}, with no quotes, not {value!r}.")
        # Going through text keeps the number as it was written. `Fraction(0.1)` is a little over a tenth.
        return Fraction(str(value))

    return read


def whole_or_unlimited(value: object) -> int:
    return UNLIMITED if _tidy(value) == "unlimited" else whole(0)(value)


def ratio(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value <= MAX_COUNT:
        raise ValueError(f"must be a number of at least 1, with no quotes, not {value!r}.")
    return value


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"must be true or false, with no quotes, not {value!r}.")
    return value


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"must be text in quotes, not {value!r}.")
    return value.strip()


def filled(value: object) -> str:
    """Reads text that must not be empty."""
    stripped = text(value)
    if not stripped:
        raise ValueError("must not be empty.")
    return stripped


def matching(pattern: str, rule: str) -> Callable[[object], str]:
    """A reader of text that fits `pattern`. `rule` ends the error message, after the word "must"."""

    def read(value: object) -> str:
        if not re.fullmatch(pattern, text(value)):
            raise ValueError(f"{value!r} must {rule}.")
        return text(value)

    return read


# Names and scopes go into headers, so they must be ASCII.
name = matching(r"[A-Za-z0-9_.-]{1,64}", "have up to 64 letters without accents, digits, _, - or .")
scope = matching(r"[!#-+\--\[\]-~]{1,128}", "have up to 128 ASCII characters, and no space, comma or quote")
path = matching(r"/[^\s?#{}*]*", 'be a plain path, such as "/v1/usage"')


def suggestion(word: str, known: Collection[str]) -> str:
    """The end of an error message about an unknown word: the closest known word, or else all of them."""
    close = get_close_matches(word.lower(), known, 1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(known) or 'none'}."


def choice(*options: str) -> Callable[[object], str]:
    """A reader of one of these words. It prefers an exact match, and otherwise ignores letter case."""

    def read(value: object) -> str:
        # With no options, every value is unknown, so there is no use in asking for text first.
        if options:
            typed = text(value)
            if typed in options:
                return typed
            for option in options:
                if option.lower() == typed.lower():
                    return option
        raise ValueError(f"{value!r} is not known. {suggestion(str(value), options)}")

    return read


def each(read: Callable[[Any], T]) -> Callable[[object], tuple[T, ...]]:
    """A reader of a list, which reads each item with `read`. A lone value counts as a list of one."""

    def read_list(value: object) -> tuple[T, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(map(read, items))

    return read_list


def without_repeats(items: Iterable[T]) -> tuple[T, ...]:
    """The items in their order, each only once."""
    return tuple(dict.fromkeys(items))


def network(value: object) -> Network:
    """Reads an address or a network. An IPv4 network that is written as IPv6 is returned as IPv4."""
    try:
        parsed = ip_network(text(value))
    except ValueError as error:
        raise ValueError(f'{error}. Write an address or a network, such as "10.0.0.0/8".') from None
    if isinstance(parsed, IPv6Network) and parsed.network_address.ipv4_mapped:
        return IPv4Network((parsed.network_address.ipv4_mapped, parsed.prefixlen - _IPV4_MAPPED_BITS))
    return parsed


@cache
def _zones() -> dict[str, str]:
    """The name of every time zone, by that name in lower case."""
    return {known.lower(): known for known in available_timezones()}


def zone(value: object) -> ZoneInfo:
    """Reads a time zone's IANA name. Letter case does not matter, and a space may stand for `_`."""
    try:
        return ZoneInfo(text(value))
    except (KeyError, ValueError, OSError):
        # No zone has exactly this name, so a looser spelling is tried below.
        wanted = text(value).lower().replace(" ", "_")
    if wanted in _zones():
        return ZoneInfo(_zones()[wanted])
    close = get_close_matches(wanted, _zones(), 1)
    example = _zones()[close[0]] if close else "America/Sao_Paulo"
    raise ValueError(f"{value!r} is not a time zone. Use its IANA name, such as {example!r}.")


def url(value: object) -> str:
    parts = urlsplit(text(value))
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(
            'must be a URL that starts with http:// or https://, such as "http://127.0.0.1:8000".'
        )
    return text(value)


def upstream(value: object) -> str:
    """Reads the base URL of an API behind the gateway."""
    parts = urlsplit(url(value))
    if "@" in parts.netloc or parts.query or parts.fragment or not parts.geturl().isascii():
        raise ValueError("must be a plain ASCII URL, with no credentials or query.")
    return url(value)


def plain_url(value: object) -> str:
    """Reads a URL that Comporta itself calls, such as a webhook's. It may have a query."""
    address = url(value)
    if "@" in urlsplit(address).netloc or not re.fullmatch(r"[!-~]+", address):
        raise ValueError("must be an ASCII URL, with no spaces, user name or password.")
    return address


def variable_name(value: object) -> str:
    # The error does not show the value, which may be the secret itself, pasted by mistake.
    if not isinstance(value, str) or not re.fullmatch(r"[A-Z_][A-Z0-9_]*", value):
        raise ValueError('must name an environment variable in upper case, such as "ALERTS_SECRET".')
    return value
