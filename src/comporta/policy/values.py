"""Reads the values that people type: limits, sizes, durations. A ValueError says how to fix one."""

import re
from collections.abc import Callable
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, available_timezones

from comporta.dialects.writing import Span

T = TypeVar("T")
Network = IPv4Network | IPv6Network

MAX_COUNT = 10**12
UNLIMITED = 10**15  # as a count; use is still recorded, and stays within what a store holds exactly
SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "month": 31 * 86400}
_MAX_SECONDS = 366 * 86400

_UNITS = {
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

_RATE = re.compile(r"([0-9][0-9_.,' ]*?) ?(?:/| per )(?: ?([0-9]{1,9}))? ?([a-z]+)")
_MEASURE = re.compile(r"([0-9][0-9_.,]{0,20}) ?([a-z]+)")


class Rate(NamedTuple):
    amount: int
    span: Span

    def __str__(self) -> str:
        if self.amount == UNLIMITED:
            return "unlimited"
        period = self.span.unit if self.span.amount == 1 else f"{self.span.amount}{self.span.unit[0]}"
        return f"{self.amount}/{period}"


def _tidy(value: object) -> str:
    return " ".join(str(value).lower().split())


def rate(value: object, least: int = 1) -> Rate:
    if _tidy(value) == "unlimited":
        return Rate(UNLIMITED, Span(1, "minute"))
    found = _RATE.fullmatch(_tidy(value))
    if not found or found[3] not in _UNITS:
        raise ValueError(
            f'{value!r} is not a limit. Write COUNT/PERIOD, such as "30/minute", "5/10s" or "50/day".'
            " The periods are second, minute, hour, day and month."
        )
    digits, amount, unit = found[1].replace("_", ""), int(found[2] or 1), _UNITS[found[3]]
    if not digits.isdigit():
        plain = re.sub("[^0-9]", "", digits)
        raise ValueError(f"{value!r} is ambiguous. Write a whole count with no separators, such as {plain}.")
    if len(digits) > 13 or not least <= int(digits) <= MAX_COUNT:
        raise ValueError(f"the count in {value!r} must be from {least} to {MAX_COUNT}.")
    if unit in ("day", "month") and amount != 1:
        raise ValueError('days and months are calendar periods, one at a time. Use hours, as in "100/48h".')
    if not 1 <= amount * SECONDS[unit] <= _MAX_SECONDS:
        raise ValueError(f"the period in {value!r} must be from a second to a year.")
    return Rate(
        int(digits), Span(amount, unit) if unit in ("day", "month") else span_of(amount * SECONDS[unit])
    )


def span_of(seconds: int) -> Span:
    unit = next(unit for unit in ("hour", "minute", "second") if seconds % SECONDS[unit] == 0)
    return Span(seconds // SECONDS[unit], unit)


def calendar_rate(value: object) -> Rate:
    found = rate(value, least=0)
    if found.amount == UNLIMITED:
        return Rate(UNLIMITED, Span(1, "month"))
    if found.span.unit not in ("day", "month"):
        raise ValueError(f'a quota runs over a day or a month, such as "50/day", not {value!r}.')
    return found


def _measure(value: object, units: dict[str, Any], example: str) -> Decimal:
    found = _MEASURE.fullmatch(_tidy(value))
    if not found or found[2] not in units:
        raise ValueError(f"{value!r} needs a number and a unit, such as {example}.")
    number = found[1].replace("_", "")
    if not re.fullmatch(r"[0-9]+(\.[0-9]{1,2})?|0\.[0-9]+", number):
        raise ValueError(f"{value!r} is ambiguous. Use no thousands separators, and a point for a fraction.")
    return Decimal(number) * Decimal(units[found[2]])


def size(value: object) -> int:
    if type(value) is int:
        return whole(0, 2**50)(value)
    return whole(0, 2**50)(int(_measure(value, _BYTES, '"400MB" (10^6 bytes each) or "20MiB" (2^20)')))


def duration(value: object) -> float:
    """Seconds."""
    units = {spelling: SECONDS[unit] for spelling, unit in _UNITS.items() if unit != "month"}
    seconds = float(_measure(value, units | {"ms": "0.001"}, '"30s", "5m" or "24h"'))
    if not 0 < seconds <= _MAX_SECONDS:
        raise ValueError(f"{value!r} must be more than zero and at most a year.")
    return seconds


def whole(least: int = 1, most: int = MAX_COUNT) -> Callable[[object], int]:
    def read(value: object) -> int:
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"must be a whole number from {least} to {most}, with no quotes, not {value!r}.")
        return value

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
    if not (found := text(value)):
        raise ValueError("must not be empty.")
    return found


def matching(pattern: str, rule: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if not re.fullmatch(pattern, text(value)):
            raise ValueError(f"{value!r} must {rule}.")
        return text(value)

    return read


# These go into headers, so they are ASCII.
name = matching(r"[A-Za-z0-9_.-]{1,64}", "have up to 64 letters without accents, digits, _, - or .")
scope = matching(r"[!#-+\--\[\]-~]{1,128}", "have up to 128 ASCII characters, and no space, comma or quote")
path = matching(r"/[^\s?#{}*]*", 'be a plain path, such as "/v1/usage"')


def suggestion(word: str, known: Any) -> str:
    close = get_close_matches(word.lower(), known, 1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(known) or 'none'}."


def choice(*options: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        for wanted in (str, str.lower):
            for option in options:
                if wanted(option) == wanted(text(value)):
                    return option
        raise ValueError(f"{value!r} is not known. {suggestion(str(value), options)}")

    return read


def each(read: Callable[[Any], T]) -> Callable[[object], tuple[T, ...]]:
    """A list, or one value on its own."""
    return lambda value: tuple(map(read, value if isinstance(value, list | tuple) else [value]))


def network(value: object) -> Network:
    try:
        found = ip_network(text(value))
    except ValueError as error:
        raise ValueError(f'{error}. Write an address or a network, such as "10.0.0.0/8".') from None
    if isinstance(found, IPv6Network) and (mapped := found.network_address.ipv4_mapped):
        return IPv4Network((mapped, found.prefixlen - 96))
    return found


@cache
def _zones() -> dict[str, str]:
    return {known.lower(): known for known in available_timezones()}


def zone(value: object) -> ZoneInfo:
    try:
        return ZoneInfo(text(value))
    except (KeyError, ValueError, OSError):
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
    parts = urlsplit(url(value))
    if parts.username or parts.query or parts.fragment or not parts.geturl().isascii():
        raise ValueError("must be a plain ASCII URL, with no credentials or query.")
    return url(value)


def plain_url(value: object) -> str:
    found = url(value)
    if "@" in urlsplit(found).netloc or not re.fullmatch(r"[!-~]+", found):
        raise ValueError("must be an ASCII URL, with no spaces, user name or password.")
    return found


def variable_name(value: object) -> str:
    # The value is not repeated: it may be the secret itself, pasted by mistake.
    if not isinstance(value, str) or not re.fullmatch(r"[A-Z_][A-Z0-9_]*", value):
        raise ValueError('must name an environment variable in upper case, such as "ALERTS_SECRET".')
    return value
