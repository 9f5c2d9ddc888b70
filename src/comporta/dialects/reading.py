"""Reads limit headers: Comporta's dialects, the other RateLimit drafts and the common vendor forms.

Whatever is malformed is ignored, as the drafts require. Only the client imports this module, so the
server does not need http-sf.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import http_sf

from comporta.dialects.reading_times import LONGEST_WAIT, Headers, read_reset

ACCOUNT = "default"
ORIGIN = "origin"

_MOST_READINGS = 16
_UNSTATED_RESET_AFTER = 1
_REQUEST_UNITS = ("requests", "request", "concurrent-requests")
# Early drafts follow the limit with its policies (`100, 100;w=60`), and Reddit counts in `598.0`.
_LEADING_COUNT = re.compile(r"\s*([0-9]{1,18})(?:\.[0-9]+)?\s*(?:[,;]|$)")


class Reading(NamedTuple):
    """What one response says of one allowance."""

    name: str
    remaining: int
    reset_after: float
    limit: int | None = None
    covers_every_route: bool = True
    counts_requests: bool = True  # as opposed to tokens, bytes or another unit


class _HeaderNames(NamedTuple):
    """An allowance that is spread over three headers."""

    name: str
    limit: str
    remaining: str
    reset: str


def _header_names(name: str, template: str) -> _HeaderNames:
    return _HeaderNames(name, *(template.format(part) for part in ("limit", "remaining", "reset")))


# In order of preference where a server sends the same allowance in two forms.
_SPREAD_FORMS = (
    _header_names(ACCOUNT, "ratelimit-{}"),
    _header_names(ACCOUNT, "x-ratelimit-{}"),
    _header_names(ACCOUNT, "x-rate-limit-{}"),
    _header_names("requests", "x-ratelimit-{}-requests"),
    _header_names("tokens", "x-ratelimit-{}-tokens"),
    _header_names("requests", "anthropic-ratelimit-requests-{}"),
    _header_names("tokens", "anthropic-ratelimit-tokens-{}"),
    _header_names("input-tokens", "anthropic-ratelimit-input-tokens-{}"),
    _header_names("output-tokens", "anthropic-ratelimit-output-tokens-{}"),
)


def read_allowances(headers: Headers, wall_time: float) -> list[Reading]:
    if _count(headers.get("age")):
        return []  # a cache answered, with the figures of some earlier request
    if "ratelimit" in headers:
        field = headers["ratelimit"]
        readings = _named_items(field, headers.get("ratelimit-policy", "")) or _draft_7(field)
        if readings:
            return readings
    return _spread_over_headers(headers, wall_time)


def _named_items(field: str, policy_field: str) -> list[Reading]:
    policies = _policies(policy_field)
    readings = []
    for name, parameters in _items(field):
        # Drafts 08 to 11 say `r` and `t`; draft 12 says `a` and `w`.
        remaining = _whole(parameters.get("r", parameters.get("a")))
        policy = policies.get(name, {})
        reset = parameters.get("t", parameters.get("w", policy.get("w", _UNSTATED_RESET_AFTER)))
        reset_after = _whole(reset)
        if remaining is not None and reset_after is not None:
            limit = _whole(policy.get("q"))
            counts_requests = str(policy.get("qu", "requests")) in _REQUEST_UNITS
            everywhere = counts_requests and name in (ACCOUNT, ORIGIN)
            seconds = min(reset_after, LONGEST_WAIT)
            readings.append(Reading(name, remaining, seconds, limit, everywhere, counts_requests))
    return readings


@lru_cache(maxsize=64)  # a server sends the same few policies on every response
def _policies(field: str) -> Mapping[str, Mapping[str, object]]:
    return dict(_items(field))


def _items(field: str) -> Iterator[tuple[str, Mapping[str, object]]]:
    for name, parameters in islice(_structured(field, "list") or (), _MOST_READINGS):
        if isinstance(name, str | http_sf.Token):
            yield str(name), parameters


def _draft_7(field: str) -> list[Reading]:
    members = {name: _whole(value) for name, (value, _) in (_structured(field, "dictionary") or {}).items()}
    remaining, reset_after = members.get("remaining"), members.get("reset")
    if remaining is None or reset_after is None:
        return []
    return [Reading(ACCOUNT, remaining, min(reset_after, LONGEST_WAIT), members.get("limit"))]


def _spread_over_headers(headers: Headers, wall_time: float) -> list[Reading]:
    readings: dict[str, Reading] = {}
    for form in _SPREAD_FORMS:
        if form.remaining not in headers or form.name in readings:
            continue
        remaining = _count(headers[form.remaining])
        # Discord sends both; the duration does not depend on anyone's clock.
        reset = headers.get(f"{form.reset}-after", headers.get(form.reset))
        reset_after = _UNSTATED_RESET_AFTER if reset is None else read_reset(reset, headers, wall_time)
        if remaining is None or reset_after is None:
            continue
        # GitHub and Discord keep several allowances and name the one that answered.
        bucket = headers.get("x-ratelimit-resource") or headers.get("x-ratelimit-bucket")
        limit = _count(headers.get(form.limit))
        counts_requests = not form.name.endswith("tokens")
        everywhere = counts_requests and not bucket
        readings[form.name] = Reading(
            bucket or form.name, remaining, reset_after, limit, everywhere, counts_requests
        )
    return list(readings.values())


def _structured(field: str, kind: str) -> Any:
    try:
        return http_sf.parse(field.encode(), tltype=kind)
    except ValueError:
        return None


def _whole(value: object) -> int | None:
    return value if type(value) is int and value >= 0 else None


def _count(text: str | None) -> int | None:
    match = _LEADING_COUNT.match(text) if text else None
    return int(match[1]) if match else None
