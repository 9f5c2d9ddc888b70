"""Where a request goes and as whom. What is learnt of one caller is never taken to hold for another."""

import re
from functools import lru_cache
from typing import NamedTuple

from comporta.dialects.reading_times import Headers

# The names of headers and query parameters that surely hold a credential, and of those that may.
_CREDENTIAL = re.compile(r"^authorization$|(api|subscription)[-_]?key|(access|auth|private)[-_]token", re.I)
_IDENTIFYING = re.compile(
    r"auth|(?<!idempotency-)key|token|secret|cookie|session|account|tenant|org|project|user", re.I
)
_is_credential = lru_cache(maxsize=256)(_CREDENTIAL.search)
_may_identify = lru_cache(maxsize=256)(_IDENTIFYING.search)
_VERSION = re.compile(r"v[0-9]{1,2}")
_DIGIT = re.compile(r"[0-9]")


class Target(NamedTuple):
    """It holds no secret but what the path may hold."""

    host: str
    # Requests with one credential share a pace, which a cookie that changes with every answer must not split.
    credential: int
    caller: int  # all that may tell one caller from another
    query: int
    method: str
    route: str  # GET /v1/envelopes/42
    pattern: str  # GET /v1/envelopes/*

    @classmethod
    def of(
        cls, method: str, host: str, path: str, headers: Headers, query: str = "", scheme: str = ""
    ) -> "Target":
        fields = [*headers.items(), *[part.partition("=")[::2] for part in query.split("&")]]
        identifying = frozenset([field for field in fields if _may_identify(field[0])])
        credentials = frozenset([field for field in identifying if _is_credential(field[0])])
        route, pattern = f"{method} {path}", f"{method} {_mask_parameters(path)}"
        return cls(host, hash((scheme, credentials)), hash(identifying), hash(query), method, route, pattern)


@lru_cache(maxsize=256)
def _mask_parameters(path: str) -> str:
    return "/".join(
        "*" if _DIGIT.search(segment) and not _VERSION.fullmatch(segment) else segment
        for segment in path.split("/")
    )
