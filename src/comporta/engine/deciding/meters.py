"""The algorithms. A meter turns a limit and a cost into operations, and what they saw into a reading.

A meter holds nothing of any one request or caller, so it serves them all until its window turns.
"""

import os
from collections.abc import Sequence
from math import ceil, inf
from typing import Any, ClassVar, Self, cast

from msgspec import Struct, structs

from comporta.billing.days import LONGEST_MONTH_DAYS, USAGE_KEPT, DayCounters, adding, counters_on
from comporta.bounded import BoundedCache
from comporta.clock import FINAL_AFTER, GRACE, Calendar
from comporta.operations import HELD, UNBOUNDED, Advance, Extend, Lease, Operation
from comporta.policy.limits import Limit

SHORT_WAIT = 1  # the Retry-After for what frees itself at no set time


class Reading(Struct, frozen=True, gc=False):
    """Where one subject stands with one limit."""

    meter: "Meter"
    subject: str
    remaining: int
    resets_at: int
    wait: float = 0  # until the cost would fit; 0 if it does
    lease: Lease | None = None
    used: int = 0  # before this decision; of quotas and guards only, like the next two
    held: int = 0
    only_held: bool = False  # it would fit but for requests that are still running
    freed_at: int = 0  # of GCRA only: its counter after this decision

    @property
    def limit(self) -> Limit:
        return self.meter.limit

    @property
    def settled(self) -> int:
        return self.used if self.meter.limit.counts_later else self.used - self.held


class Meter(Struct, frozen=True, eq=False, gc=False):
    limit: Limit
    cost: int  # 0 only reads
    step: int  # what a decision adds: the cost, less what the request holds already
    calendar: Calendar
    lease_for: float
    starts_at: float  # it serves from here
    ends_at: float
    window: int  # in seconds, as the headers state it
    counter: str = ""  # the end of its name, after the subject
    expires_at: int = 0

    width: ClassVar[int] = 1  # the number of its operations. A lease comes last.

    @classmethod
    def at(cls, limit: Limit, cost: int, now: float, calendar: Calendar, lease_for: float) -> Self:
        return cls(limit, cost, cost, calendar, lease_for, -inf, inf, limit.seconds, limit.counter)

    def operations(self, subject: str, now: float) -> Sequence[Operation]:
        raise NotImplementedError

    def read(
        self, subject: str, sent: list[Any], seen: list[Any], place: int, now: float, taken: bool
    ) -> Reading | None:
        """`place` is that of its first operation. None if a guess was wrong and is now mended."""
        raise NotImplementedError

    def move(self, subject: str, step: int, now: float) -> list[Operation]:
        """Add to what was used, or take from it, whether or not that fits."""
        return [Advance(subject + self.counter, 0, step, UNBOUNDED, self.expires_at)]

    def clear(self, subject: str, now: float) -> list[Operation]:
        counters = (each for each in self.operations(subject, now) if isinstance(each, Advance))
        return [Advance(each.name, 0, -UNBOUNDED, UNBOUNDED, each.expires_at) for each in counters]

    def settle(self, subject: str, lease: Lease | None, cost: int, now: float) -> list[Operation]:
        """Make `cost` what the request has spent. With a lease, the operations are safe to apply twice."""
        step = cost if self.limit.counts_later else cost - self.cost
        operations: list[Operation] = [Extend(lease.name, lease.owner, 0, True)] if lease else []
        if step:  # what is given back goes where it was taken, and more is owed where it still matters
            operations += (self.current(now) if step > 0 else self).move(subject, step, now)
        return operations

    def current(self, now: float) -> Self:
        if self.starts_at <= now < self.ends_at:
            return self
        return self.at(self.limit, self.cost, now, self.calendar, self.lease_for)

    def resized(self, cost: int, now: float) -> Self:
        meter = self.current(now)
        return structs.replace(meter, cost=cost, step=cost - self.cost if meter is self else cost)

    def _lease(self, name: str, amount: int, ceiling: int, now: float, beside: str = "") -> Lease:
        return Lease(name, os.urandom(8).hex(), amount, ceiling, now + self.lease_for, beside)


class FixedWindow(Meter, frozen=True):
    """A counter for each window, with windows aligned to the clock or the calendar."""

    ceiling: int = 0
    resets_at: int = 0

    @classmethod
    def at(cls, limit: Limit, cost: int, now: float, calendar: Calendar, lease_for: float) -> Self:
        if limit.calendar:
            label, starts_at, ends_at = calendar.period_at(now, limit.rate.span.unit)
        else:
            starts_at = int(now) - int(now) % limit.seconds
            label, ends_at = str(starts_at), starts_at + limit.seconds
        times = starts_at, ends_at, ends_at - starts_at
        kept = LONGEST_MONTH_DAYS * 86400 if limit.rate.span.unit == "month" else GRACE
        counter = limit.counter + label, ends_at + kept, limit.capacity if cost else UNBOUNDED
        return cls(limit, cost, cost, calendar, lease_for, *times, *counter, ends_at)

    def operations(self, subject: str, now: float) -> Sequence[Operation]:
        return (Advance(subject + self.counter, 0, self.step, self.ceiling, self.expires_at),)

    def read(
        self, subject: str, sent: list[Any], seen: list[Any], place: int, now: float, taken: bool
    ) -> Reading | None:
        if taken and self.cost:
            return Reading(self, subject, self.ceiling - seen[place] - self.step, self.resets_at)
        wait = self.resets_at - now if seen[place] + self.step > self.ceiling else 0
        return Reading(self, subject, max(self.limit.capacity - seen[place], 0), self.resets_at, wait)


class SlidingWindow(Meter, frozen=True):
    """This window's count, plus the last one's in the share that a window ending now would cover.

    The last count no longer moves. It is guessed, and the store confirms the guess as it decides.
    """

    last_counter: str = ""

    width = 2
    last_counts: ClassVar[BoundedCache[str, int]] = BoundedCache(32_768)

    @classmethod
    def at(cls, limit: Limit, cost: int, now: float, calendar: Calendar, lease_for: float) -> Self:
        seconds, name = limit.seconds, limit.counter
        turn = int(now) // seconds
        times, expires_at = (turn * seconds, (turn + 1) * seconds, seconds), (turn + 2) * seconds + GRACE
        return cls(
            limit, cost, cost, calendar, lease_for, *times, f"{name}{turn}", expires_at, f"{name}{turn - 1}"
        )

    def operations(self, subject: str, now: float) -> Sequence[Operation]:
        name = subject + self.last_counter
        last = self.last_counts.get(name, 0) if self.cost else UNBOUNDED
        ceiling = self._room(last, now) if self.cost else UNBOUNDED
        return (
            Advance(name, 0, 0, last, self.expires_at - self.window),
            Advance(subject + self.counter, 0, self.step, ceiling, self.expires_at),
        )

    def read(
        self, subject: str, sent: list[Any], seen: list[Any], place: int, now: float, taken: bool
    ) -> Reading | None:
        last, current, guess = seen[place], seen[place + 1], sent[place]
        if self.cost and last != guess.ceiling:
            self.last_counts.keep(guess.name, last)
            if not taken:
                return None
        room, wait = self._room(last, now), 0.0
        if taken:
            current += self.step
        elif self.cost and current + self.step > room:
            wait = self._wait_for(self.step, last, current, now)
        remaining = room - current if room > current else 0
        reset_after = wait or self._wait_for(self.limit.count if remaining else 1, last, current, now)
        return Reading(self, subject, remaining, int(now) + ceil(reset_after), wait)

    def _room(self, last: int, now: float) -> int:
        length = self.window * 1000
        return self.limit.count + last * (int(now * 1000) % length - length) // length

    def _wait_for(self, cost: int, last: int, current: int, now: float) -> float:
        length, count = self.window * 1000, self.limit.count
        wait, room = length - int(now * 1000) % length, count - current - cost
        if room >= 0:
            wait = wait - room * length // last if last else 0
        else:  # not before the next window, in which this one's count fades
            wait += length - (count - cost) * length // current
        return wait / 1000 if wait > 0 else 0


class GCRA(Meter, frozen=True):
    """The counter is the instant, in microseconds, at which the whole burst is free again."""

    interval: int = 0  # the microseconds that `batch` units take
    batch: int = 1

    @classmethod
    def at(cls, limit: Limit, cost: int, now: float, calendar: Calendar, lease_for: float) -> Self:
        period = limit.seconds * 1_000_000
        # Rounding each unit up lets a whole burst of requests fit, but would slow a fast rate of tokens.
        pace = (
            (period, limit.count)
            if limit.unit and period < limit.count * 10_000
            else (-(-period // limit.count), 1)
        )
        return cls(limit, cost, cost, calendar, lease_for, -inf, inf, limit.seconds, limit.counter, 0, *pace)

    def _time_of(self, units: int) -> int:
        return -(-units * self.interval // self.batch)

    def operations(self, subject: str, now: float) -> Sequence[Operation]:
        floor = int(now * 1_000_000)
        ceiling = floor + self._time_of(self.limit.capacity)
        expires_at = ceiling // 1_000_000 + GRACE
        if not self.cost:
            return (Advance(subject + self.counter, 0, 0, UNBOUNDED, expires_at),)
        return (Advance(subject + self.counter, floor, self._time_of(self.step), ceiling, expires_at),)

    def read(
        self, subject: str, sent: list[Any], seen: list[Any], place: int, now: float, taken: bool
    ) -> Reading | None:
        owed, step, wait = max(seen[place] - int(now * 1_000_000), 0), sent[place].step, 0.0
        room = self._time_of(self.limit.capacity) - owed
        if taken:
            owed, room = owed + step, room - step
        elif self.cost and step > room:
            wait = (step - room) / 1e6
        remaining = room * self.batch // self.interval if room > 0 else 0
        reset_after = wait or (owed if remaining else self._time_of(1) - room) / 1e6
        resets_at = int(now) + ceil(reset_after)
        return Reading(self, subject, remaining, resets_at, wait, None, 0, 0, False, seen[place] + step)

    def freed(self, reading: Reading, now: float) -> int:
        """The part of its cost that time has given back. Others may have taken that since."""
        return self.cost - max(reading.freed_at - int(now * 1_000_000), 0) * self.batch // self.interval

    def move(self, subject: str, step: int, now: float) -> list[Operation]:
        # A debt may outlast the burst, and others may add to it, so the counter is kept for long.
        step, expires_at = min(self._time_of(step), USAGE_KEPT * 1_000_000), int(now) + USAGE_KEPT
        return [Advance(subject + self.counter, int(now * 1_000_000), step, UNBOUNDED, expires_at)]


class Concurrency(Meter, frozen=True):
    """A lease for each request that is running."""

    def operations(self, subject: str, now: float) -> Sequence[Operation]:
        return (
            self._lease(subject + self.counter, self.cost, self.limit.count if self.cost else UNBOUNDED, now),
        )

    def read(
        self, subject: str, sent: list[Any], seen: list[Any], place: int, now: float, taken: bool
    ) -> Reading | None:
        left, lease = self.limit.count - seen[place], sent[place] if taken and self.cost else None
        wait = SHORT_WAIT if self.cost > max(left, 0) else 0
        return Reading(self, subject, max(left - bool(lease), 0), int(now) + SHORT_WAIT, wait, lease)

    def move(self, subject: str, step: int, now: float) -> list[Operation]:
        return []


class FailureGuard(FixedWindow, frozen=True):
    """Counts certain answers. Each running request holds a place, in case its answer is one of them.

    A second counter is the second until which it is locked.
    """

    width = 3

    def operations(self, subject: str, now: float) -> Sequence[Operation]:
        name, enforced = subject + self.counter, self.cost > 0
        return (
            Advance(name, 0, 0, UNBOUNDED, self.expires_at),
            Advance(self._lock(subject), 0, 0, int(now) if enforced else UNBOUNDED, self.expires_at),
            self._lease(name + HELD, self.cost, self.limit.count if enforced else UNBOUNDED, now, name),
        )

    def read(
        self, subject: str, sent: list[Any], seen: list[Any], place: int, now: float, taken: bool
    ) -> Reading | None:
        (used, opens_at, held), count = seen[place : place + 3], self.limit.count
        ends_at = self.resets_at
        if used >= count:  # with `lock_for`, the request that spent it is about to lock it
            opens_at = max(opens_at, int(now) + self.limit.lock_for if self.limit.lock_for else ends_at)
        if opens_at > now:
            return Reading(self, subject, 0, opens_at, opens_at - now if self.cost else 0, None, used, held)
        full = bool(self.cost) and used + held >= count
        lease = sent[place + 2] if taken and self.cost else None
        return Reading(self, subject, count - used, ends_at, SHORT_WAIT * full, lease, used, held, full)

    def current(self, now: float) -> Self:
        return self  # an answer counts in the window where its place was held

    def lock(self, subject: str, now: float) -> list[Operation]:
        """Shut it for `lock_for`, and start its count again. The ceiling makes a second time do nothing."""
        opens_at = int(now) + self.limit.lock_for
        shut = Advance(self._lock(subject), opens_at - 1, 1, opens_at, opens_at + GRACE)
        return [shut, *self.move(subject, -UNBOUNDED, now)]

    def _lock(self, subject: str) -> str:
        return f"{subject}{self.limit.counter}lock"


class Quota(Meter, frozen=True, kw_only=True):
    """Counters for the day and the month, and a lease on the units whose outcome is not known yet.

    It counts requests at once and gives them back on failure, so a lost outcome keeps them.
    """

    on: DayCounters
    label: str  # of the quota's own period, like `counter` and `resets_at`
    other_counter: str  # the day's if the quota is monthly, else the month's
    resets_at: int

    width = 3

    @classmethod
    def at(cls, limit: Limit, cost: int, now: float, calendar: Calendar, lease_for: float) -> Self:
        day, month = calendar.period_at(now, "day"), calendar.period_at(now, "month")
        own, other = (month, day) if limit.rate.span.unit == "month" else (day, month)
        on = counters_on(calendar, calendar.date_at(now))
        times = day.starts_at, day.ends_at, own.ends_at - own.starts_at
        return cls(
            limit,
            cost,
            cost,
            calendar,
            lease_for,
            *times,
            counter=limit.counter + own.label,
            expires_at=on.expires_at,
            on=on,
            label=own.label,
            other_counter=limit.counter + other.label,
            resets_at=own.ends_at,
        )

    def operations(self, subject: str, now: float) -> Sequence[Operation]:
        name, ceiling = subject + self.counter, self.limit.capacity if self.cost else UNBOUNDED
        return (
            Advance(name, 0, self.step, ceiling, self.expires_at),
            Advance(subject + self.other_counter, 0, self.step, UNBOUNDED, self.expires_at),
            self._lease(name + HELD, self.cost, UNBOUNDED, now),
        )

    def read(
        self, subject: str, sent: list[Any], seen: list[Any], place: int, now: float, taken: bool
    ) -> Reading | None:
        used, held = seen[place], seen[place + 2]
        left = self.limit.capacity - used
        if taken and self.cost:
            return Reading(self, subject, left - self.step, self.resets_at, 0, sent[place + 2], used, held)
        return self._not_taken(subject, left, left, left + held, used, held, now)

    def _not_taken(
        self, subject: str, shown: int, free: int, once_settled: int, used: int, held: int, now: float
    ) -> Reading:
        only_held = free < self.step and self.cost <= once_settled
        if not self.cost or self.step <= free:
            wait = 0.0
        elif only_held or self.resets_at <= now:  # a body may arrive after the period in which it began
            wait = SHORT_WAIT
        else:
            wait = self.resets_at - now
        return Reading(self, subject, max(shown, 0), self.resets_at, wait, None, used, held, only_held)

    def move(self, subject: str, step: int, now: float) -> list[Operation]:
        return adding(subject + self.limit.counter, self.on, step)

    def current(self, now: float) -> Self:
        """A request is billed whole in the period where it began, unless that is final."""
        return self if now < self.resets_at + FINAL_AFTER else super().current(now)


class SettledQuota(Quota, frozen=True):
    """For a quota with a `unit` or with `counts`. A reservation is only a lease, so it is never billed.

    Its counters hold settled use alone, and a lost outcome costs nothing.
    """

    width = 2

    def operations(self, subject: str, now: float) -> Sequence[Operation]:
        name = subject + self.counter
        # The store still sees the lease that this one replaces.
        ceiling = self.limit.capacity + self.cost - self.step if self.cost else UNBOUNDED
        return Advance(name), self._lease(name + HELD, self.cost, ceiling, now, name)

    def read(
        self, subject: str, sent: list[Any], seen: list[Any], place: int, now: float, taken: bool
    ) -> Reading | None:
        used, held = seen[place], seen[place + 1]
        left = self.limit.capacity - used
        # Few running requests end as rejections, so only units are shown as taken while they are held.
        shown = left - held if self.limit.unit else left
        if taken and self.cost:
            shown -= self.step if self.limit.unit else 0
            held_by_others = held - (self.cost - self.step)
            return Reading(self, subject, shown, self.resets_at, 0, sent[place + 1], used, held_by_others)
        return self._not_taken(subject, shown, left - held, left, used, held, now)


_METERS = {
    "fixed": FixedWindow,
    "sliding": SlidingWindow,
    "gcra": GCRA,
    "concurrency": Concurrency,
    "quota": Quota,
}


def meter_for(limit: Limit, cost: int, now: float, calendar: Calendar, lease_for: float = 0) -> Meter:
    kind = cast(type[Meter], _METERS[limit.algorithm])
    if limit.counts_later:
        kind = SettledQuota if kind is Quota else FailureGuard
    return kind.at(limit, cost, now, calendar, lease_for)
