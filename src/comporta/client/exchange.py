"""The outcome of a request, as the core sees it whatever the HTTP library."""

import re
import ssl
from enum import Enum, auto

from comporta.dialects.reading import read_allowances
from comporta.dialects.reading_errors import ApiError, codes_of, parse_error
from comporta.dialects.reading_times import Headers, read_retry_after

# gunicorn closes a connection after two idle seconds. A request sent on it just then "may have run".
CLOSE_IDLE_AFTER = 1.5

# The statuses whose error code bears on what happens next.
STATUSES_WITH_CODE = frozenset({403, 409, 429})

_IN_PROGRESS_CODES = codes_of("request_in_progress")
_QUOTA_CODES = codes_of("daily_quota") | codes_of("monthly_quota")
_NOT_IN_PLAN_CODES = codes_of("not_in_plan")
# GitHub's secondary limit has no code and often no header. The link to its documentation stands for one.
_SECONDARY_LIMIT = re.compile(rb'"documentation_url":\s*"[^"#]*#[a-z-]*(?:secondary|abuse)-rate-limits"')
_SECONDARY_LIMIT_RETRY_AFTER = 60.0
_BOOLEANS = {"true": True, "false": False}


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

    __slots__ = (
        "counts_only_requests",
        "echoed_idempotency_key",
        "error",
        "readings",
        "replayed",
        "should_retry",
        "status",
        "throttled",
    )

    def __init__(self, status: int, headers: Headers, error_body: bytes, wall_time: float) -> None:
        self.status = status
        readings = read_allowances(headers, wall_time)
        self.counts_only_requests = all(reading.counts_requests for reading in readings)
        # How many requests the tokens that are left will pay for is unknown, unless none are left.
        self.readings = [reading for reading in readings if reading.counts_requests or not reading.remaining]
        self.replayed = headers.get("idempotent-replayed", "").lower() == "true"
        self.echoed_idempotency_key = headers.get("idempotency-key", "").strip('"')
        self.throttled = False
        self.error: ApiError | None = None
        self.should_retry = _BOOLEANS.get(headers.get("x-should-retry", "").lower())
        if status < 400:
            return
        error = parse_error(status, error_body, read_retry_after(headers, wall_time))
        if error.code in _NOT_IN_PLAN_CODES:
            self.error, self.should_retry = error, False
            # An allowance of 0 is not one to wait for.
            self.readings = [reading for reading in self.readings if reading.limit != 0]
            return
        retry_after = error.retry_after
        spent = [reading.reset_after for reading in self.readings if reading.remaining == 0]
        if retry_after is None and not spent and status in (403, 429) and _SECONDARY_LIMIT.search(error_body):
            retry_after = _SECONDARY_LIMIT_RETRY_AFTER
        # GitHub throttles with 403. Elsewhere a 403 that happens to take the last unit is only a 403.
        as_github_does = retry_after is not None or (bool(spent) and "x-ratelimit-resource" in headers)
        self.throttled = not self.replayed and (status == 429 or (status == 403 and as_github_does))
        if self.throttled and retry_after is None:
            retry_after = max(spent, default=None)
        self.error = error._replace(retry_after=retry_after)

    @property
    def retry_after(self) -> float | None:
        return self.error.retry_after if self.error else None

    @property
    def is_unavailable_before_running(self) -> bool:
        """A router sends a 503 with no `Retry-After` when it has given up on work that may still run."""
        return self.status == 503 and self.retry_after is not None

    @property
    def is_spent_quota(self) -> bool:
        return self.error is not None and self.error.code in _QUOTA_CODES

    @property
    def in_progress(self) -> bool:
        if self.error is None or self.status != 409:
            return False
        # A policy may rename the code; the echo and the Retry-After still tell this 409 from others.
        renamed = bool(self.echoed_idempotency_key) and self.retry_after is not None
        return renamed or self.error.code in _IN_PROGRESS_CODES
