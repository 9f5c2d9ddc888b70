"""A request and its outcome, as the core sees them whatever the HTTP library."""

import re
import ssl
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from comporta.dialects.reading import read_allowances
from comporta.dialects.reading_errors import codes_of, parse_error
from comporta.dialects.reading_times import Headers, read_retry_after

CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key")
# The statuses whose error code bears on what happens next.
STATUSES_WITH_CODE = frozenset({403, 409, 429})

_IN_PROGRESS_CODES = codes_of("request_in_progress")
_VERSION = re.compile(r"v[0-9]{1,2}")
_DIGIT = re.compile(r"[0-9]")


class Target(NamedTuple):
    """Where a request goes and as whom, with no secret but what the path may hold."""

    host: str
    credential: int
    method: str
    route: str  # GET /v1/envelopes/42
    pattern: str  # GET /v1/envelopes/*

    @classmethod
    def of(cls, method: str, host: str, path: str, headers: Headers) -> "Target":
        credential = hash(tuple(map(headers.get, CREDENTIAL_HEADERS)))
        return cls(host, credential, method, f"{method} {path}", f"{method} {_mask_parameters(path)}")


@lru_cache(maxsize=256)
def _mask_parameters(path: str) -> str:
    return "/".join(
        "*" if _DIGIT.search(segment) and not _VERSION.fullmatch(segment) else segment
        for segment in path.split("/")
    )


class Failure(Enum):
    """An attempt that got no response."""

    NOT_SENT = auto()
    MAY_HAVE_RUN = auto()


def is_bad_certificate(error: BaseException | None) -> bool:
    """HTTP libraries report this as a failure to connect, but no retry can mend it."""
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__context__
    return error is not None


def is_json(headers: Headers) -> bool:
    return headers.get("content-type", "").partition(";")[0].strip().lower().endswith(("/json", "+json"))


class Reply:
    """A response, read once for everything that pacing and retrying ask of it."""

    __slots__ = ("echoed_idempotency_key", "error", "readings", "replayed", "status", "throttled")

    def __init__(self, status: int, headers: Headers, error_body: bytes, wall_time: float) -> None:
        self.status = status
        self.readings = read_allowances(headers, wall_time)
        self.replayed = headers.get("idempotent-replayed", "").lower() == "true"
        self.echoed_idempotency_key = headers.get("idempotency-key", "").strip('"')
        self.throttled = False
        self.error = None
        if status < 400:
            return
        retry_after = read_retry_after(headers, wall_time)
        spent = [reading.reset_after for reading in self.readings if reading.remaining == 0]
        # GitHub throttles with 403. Elsewhere a 403 that happens to take the last unit is only a 403.
        as_github_does = retry_after is not None or (bool(spent) and "x-ratelimit-resource" in headers)
        self.throttled = not self.replayed and (status == 429 or (status == 403 and as_github_does))
        if self.throttled and retry_after is None:
            retry_after = max(spent, default=None)
        self.error = parse_error(status, error_body, retry_after)

    @property
    def retry_after(self) -> float | None:
        return self.error.retry_after if self.error else None

    @property
    def in_progress(self) -> bool:
        if self.error is None or self.status != 409:
            return False
        # A policy may rename the code; the echo and the Retry-After still tell this 409 from others.
        renamed = bool(self.echoed_idempotency_key) and self.retry_after is not None
        return renamed or self.error.code in _IN_PROGRESS_CODES
