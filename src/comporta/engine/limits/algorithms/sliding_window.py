"""`algorithm = "sliding"`: the last window's count fades as this window goes by.

Say the limit is 100 a minute, and the last minute had 80 requests. Fifteen seconds into this minute, 60 of
those still count, so 40 more fit.

The store cannot do that sum, so the worker must know the last count beforehand. It guesses, and sends its
guess as a condition. If the guess was too low, the reply has the true count, and the change is sent again.
"""

from collections.abc import Sequence
from math import ceil
from typing import Any, ClassVar, Self

from comporta.engine.limits.meter import Meter, Reading
from comporta.policy.calendar import Calendar
from comporta.policy.limits import Limit
from comporta.runtime.bounded_cache import BoundedCache
from comporta.runtime.clock import GRACE
from comporta.stores.operations import UNBOUNDED, Advance, Operation


class SlidingWindow(Meter, frozen=True):
    last_counter: str = ""  # the counter of the window before this one

    width = 2
    last_counts: ClassVar[BoundedCache[str, int]] = BoundedCache(32_768)  # the guesses, by counter

    @classmethod
    def at(cls, limit: Limit, cost: int, now: float, calendar: Calendar, lease_for: float) -> Self:
        seconds = limit.seconds
        number = int(now) // seconds
        return cls(
            limit=limit,
            cost=cost,
            step=cost,
            calendar=calendar,
            lease_for=lease_for,
            starts_at=number * seconds,
            ends_at=(number + 1) * seconds,
            window=seconds,
            counter=f"{limit.counter}{number}",
            expires_at=(number + 2) * seconds + GRACE,  # the next window reads it too
            last_counter=f"{limit.counter}{number - 1}",
        )

    def operations(self, subject: str, now: float) -> Sequence[Operation]:
        last_name = subject + self.last_counter
        guess = self.last_counts.get(last_name, 0) if self.cost else UNBOUNDED
        ceiling = self._room(guess, now) if self.cost else UNBOUNDED
        return (
            Advance(last_name, 0, 0, guess, self.expires_at - self.window),
            Advance(subject + self.counter, 0, self.step, ceiling, self.expires_at),
        )

    def read(
        self, subject: str, sent: list[Any], seen: list[Any], place: int, now: float, taken: bool
    ) -> Reading | None:
        last, current, guessing = seen[place], seen[place + 1], sent[place]
        if self.cost and last != guessing.ceiling:
            self.last_counts.keep(guessing.name, last)
            if not taken:
                return None
        room, wait = self._room(last, now), 0.0
        if taken:
            current += self.step
        elif self.cost and current + self.step > room:
            wait = self._wait_for(self.cost, last, current - self.held_already, now)
        remaining = room - current if room > current else 0
        # A caller with room is told when all of the limit is back. One with none is told when 1 is.
        reset_after = wait or self._wait_for(self.limit.count if remaining else 1, last, current, now)
        return Reading(self, subject, remaining, int(now) + ceil(reset_after), wait)

    def _room(self, last: int, now: float) -> int:
        """What this window's counter may reach now. The part of `last` that still counts is rounded up."""
        length = self.window * 1000  # Milliseconds keep the arithmetic exact.
        return self.limit.count + last * (int(now * 1000) % length - length) // length

    def _wait_for(self, cost: int, last: int, current: int, now: float) -> float:
        """The seconds until `cost` fits, if nothing else is spent meanwhile."""
        length, count = self.window * 1000, self.limit.count
        until_window_ends = length - int(now * 1000) % length
        room_for_last = count - current - cost
        if room_for_last >= 0:  # The cost fits once enough of the last window has faded.
            wait = until_window_ends - room_for_last * length // last if last else 0
        else:  # The cost fits only in the next window, once enough of this one has faded.
            wait = until_window_ends + length - (count - cost) * length // max(current, 1)
        return wait / 1000 if wait > 0 else 0
