"""Traffic over time: a counter for each outcome and stretch of time, at several resolutions."""

from typing import NamedTuple

from comporta.clock import GRACE
from comporta.operations import PARTITION_LENGTH, SHARED, Advance, Change, Operation
from comporta.stores import Store

OUTCOMES = ("admitted", "limited", "refused", "failed")


class Resolution(NamedTuple):
    seconds: int
    points: int

    def start_of(self, now: float) -> int:
        return int(now) - int(now) % self.seconds

    def counter(self, subject: str, outcome: str, at: float) -> tuple[str, int]:
        """Its name and when it expires. The subject of all traffic together is empty."""
        starts_at = self.start_of(at)
        name = f"{SHARED}traffic:{subject[PARTITION_LENGTH:]}{self.seconds}:{starts_at}:{outcome}"
        return name, starts_at + self.seconds * self.points + GRACE


SPANS = {
    "10m": Resolution(10, 60),
    "1h": Resolution(60, 60),
    "24h": Resolution(1800, 48),
    "30d": Resolution(86_400, 30),
}
ACCOUNT_SPANS = ("1h", "30d")


def read_history(store: Store, resolution: Resolution, subject: str = "") -> dict[int, dict[str, int]]:
    """The count of each outcome by the start of its stretch, oldest first. The last is still running."""
    latest = resolution.start_of(store.now())
    starts = [latest - back * resolution.seconds for back in reversed(range(resolution.points))]
    reads: list[Operation] = [
        Advance(resolution.counter(subject, outcome, at)[0]) for at in starts for outcome in OUTCOMES
    ]
    seen = iter(store.apply(Change(reads)).seen)
    return {at: {outcome: next(seen) for outcome in OUTCOMES} for at in starts}
