"""How much of one allowance is left, worked out from responses that arrive late and in any order.

Nothing here assumes an algorithm on the server. Of the requests that were answered, the one that the
server decided last reported the true balance. We cannot tell which one that was, only that no answered
request was sent after it came back. So the lowest figure among those candidates, less the requests still
in flight, is safe to spend.
"""

from bisect import bisect
from dataclasses import dataclass
from typing import NamedTuple

from comporta.dialects.reading import Reading

# While nothing is known, one request goes ahead to find out. If it is slow, the number that may be
# out doubles this often, so that one long upload does not hold up everything else.
PROBES_DOUBLE_AFTER = 1.0
# A request has reached the server, and so has been counted, this long after it was sent.
COUNTED_AFTER = 2.0
# Resets are rounded up to whole seconds.
ROUNDING = 1.0
_MOST_LOSSES = 256


class Moment(NamedTuple):
    order: int  # a clock may give two events the same time; this never does
    at: float


@dataclass(slots=True)
class _Balance:
    remaining: int
    reset_at: float
    sent_at: float
    received: Moment


class Hold(NamedTuple):
    """Why a request cannot go yet. Any answer to a request in flight may end it sooner."""

    recheck_at: float
    is_spent: bool  # as opposed to promised to requests in flight


class Allowance:
    __slots__ = ("_candidates", "_limit", "_losses", "_window_reset_at", "_window_top", "in_flight")

    def __init__(self) -> None:
        self.in_flight: dict[object, float] = {}  # when each was sent
        self._candidates: list[_Balance] = []
        self._limit: int | None = None
        self._losses: list[Moment] = []
        self._window_top = -1
        self._window_reset_at = 0.0

    def hold(self, now: float, max_wait: float) -> Hold | None:
        """None if one more request may go now."""
        holds = [
            self._hold_by(balance, now, max_wait)
            for balance in self._candidates
            if balance.remaining <= len(self.in_flight)
        ]
        if not self._candidates:
            return self._hold_probes(list(self.in_flight.values()), now)
        return max(filter(None, holds), key=lambda hold: (hold.is_spent, hold.recheck_at), default=None)

    def is_current(self, now: float) -> bool:
        return any(now < balance.reset_at for balance in self._candidates)

    def record(self, reading: Reading, sent: Moment, received: Moment) -> None:
        candidates = []
        refilled = False
        for balance in self._candidates:
            if balance.sent_at > sent.at + COUNTED_AFTER:
                return  # a slow answer, whose figures are older than those we have
            if balance.received.order > sent.order and balance.sent_at >= sent.at - COUNTED_AFTER:
                candidates.append(balance)
            elif reading.remaining >= balance.remaining:
                refilled = True
        reset_at = self._earliest_safe_reset(reading, sent, received, refilled)
        # A request that was lost while this one was out may have been counted after it.
        lost_since = len(self._losses) - bisect(self._losses, sent)
        candidates.append(_Balance(max(reading.remaining - lost_since, 0), reset_at, sent.at, received))
        self._candidates = candidates
        self._limit = reading.limit

    def assume_spent(self, ended: Moment) -> None:
        """Counts a request whose answer was lost or said nothing of this allowance."""
        self._losses = [*self._losses[-_MOST_LOSSES:], ended]
        for balance in self._candidates:
            balance.remaining = max(balance.remaining - 1, 0)

    def _earliest_safe_reset(self, reading: Reading, sent: Moment, received: Moment, refilled: bool) -> float:
        """Every answer in a window overstates the same reset, so the earliest of them is the best."""
        reset_at = received.at + reading.reset_after
        same_window = (
            not refilled
            and reading.remaining < self._window_top
            and sent.at + reading.reset_after - ROUNDING < self._window_reset_at
        )
        if same_window:
            reset_at = min(reset_at, self._window_reset_at)
        else:
            self._window_top = reading.remaining
        self._window_reset_at = reset_at
        return reset_at

    def _hold_by(self, balance: _Balance, now: float, max_wait: float) -> Hold | None:
        has_reset = now >= balance.reset_at
        counted_before = (balance.reset_at if has_reset else balance.sent_at) - COUNTED_AFTER
        uncounted = [sent_at for sent_at in self.in_flight.values() if sent_at >= counted_before]
        if len(uncounted) < balance.remaining:
            return None
        # A reset may bring back the whole allowance or a single unit, so a probe finds out. One also goes
        # when the reset is too far to wait for: only the server can replay, or refuse with a code.
        if has_reset or balance.reset_at - now > max_wait:
            return self._hold_probes(uncounted, now)
        return Hold(balance.reset_at, is_spent=balance.remaining == 0)

    def _hold_probes(self, sent_at: list[float], now: float) -> Hold | None:
        if not sent_at:
            return None
        recheck_at = min(sent_at) + len(sent_at).bit_length() * PROBES_DOUBLE_AFTER
        if self._limit is not None and len(sent_at) >= self._limit:
            recheck_at = max(recheck_at, now + PROBES_DOUBLE_AFTER)
        return Hold(recheck_at, is_spent=False) if now < recheck_at else None
