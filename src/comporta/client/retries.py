"""Whether one call is tried again, and after how long."""

import random

from comporta.client.exchange import Failure, Reply
from comporta.client.options import Settings

LONGEST_BACKOFF = 30.0
_MOST_DOUBLINGS = 32  # only keeps the power within a float


class Retries:
    """The retries and the waiting time that one call has left."""

    __slots__ = ("_failures", "_settings", "_wait_left", "_waits")

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._wait_left = settings.max_wait
        self._failures = 0
        self._waits = 0

    def retry_after(self, outcome: Reply | Failure, safe_to_run_twice: bool) -> float | None:
        """How long to wait before another attempt, or None if the outcome is final."""
        if isinstance(outcome, Failure):
            if not self._may_retry_failure(outcome is Failure.NOT_SENT or safe_to_run_twice):
                return None
            return self._backoff(self._failures - 1)
        if outcome.replayed or outcome.should_retry is False:
            return None
        if outcome.throttled or outcome.in_progress:
            self._waits += 1
            backoff = self._backoff(self._waits - 1)
        elif self._may_retry_failure(
            outcome.should_retry
            or outcome.is_unavailable_before_running
            or (outcome.status >= 500 and safe_to_run_twice)
        ):
            backoff = self._backoff(self._failures - 1)
        else:
            return None
        if outcome.retry_after is None:
            return backoff
        if outcome.status == 503:
            return max(outcome.retry_after, backoff)
        # Obeyed to the letter, `Retry-After: 0` would be a busy loop that never uses up `max_wait`.
        return outcome.retry_after or backoff / 10

    def spend(self, seconds: float) -> bool:
        """Takes a wait out of `max_wait`, and says whether it fitted."""
        self._wait_left -= seconds
        return self._wait_left >= 0

    def _may_retry_failure(self, is_safe: bool) -> bool:
        self._failures += 1
        return is_safe and self._failures <= self._settings.max_retries

    def _backoff(self, doublings: int) -> float:
        ceiling = self._settings.first_retry_after * 2.0 ** min(doublings, _MOST_DOUBLINGS)
        return min(ceiling, LONGEST_BACKOFF) * random.uniform(0.5, 1)
