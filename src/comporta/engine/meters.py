"""The algorithms. A meter turns one limit into operations, and reads what they saw into figures."""

import os
from datetime import tzinfo
from math import ceil
from typing import Any

from comporta.bounded import BoundedCache
from comporta.clock import GRACE, period_at
from comporta.engine.request import Refusal
from comporta.flow import Flow
from comporta.operations import UNBOUNDED, Advance, Change, Extend, Lease, Operation, Reply
from comporta.policy.limits import Limit

SHORT_WAIT = 1  # the Retry-After for what frees itself at no set time


class Bill:
    """The charges of one decision, taken together or not at all."""

    __slots__ = ("lease", "leased", "meters", "now", "operations", "zone")

    def __init__(self, now: float, zone: tzinfo, lease: float = 0) -> None:
        self.now, self.zone, self.lease = now, zone, lease
        self.leased = False
        self.operations: list[Operation] = []
        self.meters: list[Meter] = []

    def add(self, limit: Limit, subject: str, cost: int) -> "Meter":
        meter = METERS[limit.algorithm]()
        meter.limit, meter.label, meter.count, meter.cost = limit, limit.label, limit.count, cost
        meter.place, meter.second = len(self.operations), int(self.now)
        meter.charge(self, subject + limit.counter)
        self.meters.append(meter)
        return meter

    def new_lease(self, name: str, amount: int, ceiling: int, beside: str = "") -> Lease:
        lease = Lease(name, os.urandom(8).hex(), amount, ceiling, self.now + self.lease, beside)
        self.operations.append(lease)
        self.leased = True
        return lease

    def decide(self, lead: int = 0, peek: bool = False, had: Reply | None = None) -> Flow[Reply]:
        """`lead` is the number of operations of the first meter, if that one is to be decided alone.

        `had` is the reply to these very operations, if a tariff has sent them already.
        """
        meters = self.meters
        while True:
            reply: Reply = had or (yield Change(self.operations, lead, peek))
            had = None
            seen, taken = reply.seen, reply.applied and not peek
            if lead:
                passed = reply.applied or len(seen) > lead
                if not meters[0].read(seen, passed):
                    continue
                if not passed:
                    return reply
                meters = meters[1:]
            sure = True
            for meter in meters:
                sure &= meter.read(seen, taken)
            if sure:
                return reply
            self.operations[:lead] = [Advance(counted.name) for counted in self.operations[:lead]]
            lead = 0

    def refusal(self) -> Refusal | None:
        """The refusal with the longest wait."""
        spent = [meter for meter in self.meters if not meter.fits]
        return max(spent, key=lambda meter: meter.wait).refusal() if spent else None


class Meter:
    __slots__ = (
        "cost",
        "count",
        "fits",
        "label",
        "limit",
        "place",
        "remaining",
        "reset_after",
        "second",
        "wait",
        "window",
    )

    limit: Limit
    label: bytes
    count: int
    cost: int
    place: int  # of its first operation
    window: int
    fits: bool
    remaining: int
    second: int  # of the decision, from which `reset_after` counts
    reset_after: int
    wait: float  # until it would fit, in seconds; meant only if it does not
    lease: Lease | None = None

    @property
    def resets_at(self) -> int:
        return self.second + self.reset_after

    @property
    def retry_after(self) -> int:
        return ceil(self.wait)

    def charge(self, bill: Bill, name: str) -> None:
        raise NotImplementedError

    def read(self, seen: list[Any], taken: bool) -> bool:
        """Fill in the figures. False if a guess was wrong and is now mended, so ask again."""
        raise NotImplementedError

    def refusal(self) -> Refusal:
        limit = self.limit
        return Refusal(
            limit.cause, self.retry_after, name=limit.name, limit=limit.count, period=limit.rate.span
        )

    def settle(self, counted: bool) -> list[Operation]:
        """End its lease. The operations are safe to apply twice."""
        assert self.lease
        return [Extend(self.lease.name, self.lease.owner, 0)]


class FixedWindow(Meter):
    """A counter for each window, with windows aligned to the clock or the calendar."""

    __slots__ = ()

    def charge(self, bill: Bill, name: str) -> None:
        limit, second = self.limit, self.second
        if limit.calendar:
            label, starts_at, ends_at = period_at(bill.now, bill.zone, limit.rate.span.unit)
        else:
            starts_at = second - second % limit.seconds
            label, ends_at = str(starts_at), starts_at + limit.seconds
        self.window = ends_at - starts_at
        self.reset_after, self.wait = ends_at - second, ends_at - bill.now
        bill.operations.append(Advance(name + label, 0, self.cost, self.count, ends_at + GRACE))

    def read(self, seen: list[Any], taken: bool) -> bool:
        left = self.count - seen[self.place]
        self.fits = left >= self.cost
        self.remaining = left - self.cost if taken else max(left, 0)
        return True


class SlidingWindow(Meter):
    """This window's count, plus the last one's in the share that a window ending now would cover.

    The last count no longer moves. It is guessed, and the store confirms the guess as it decides.
    """

    __slots__ = ("_current", "_last", "_left", "_length")

    _last_counts: BoundedCache[str, int] = BoundedCache(32_768)

    def charge(self, bill: Bill, name: str) -> None:
        self.window = seconds = self.limit.seconds
        self._length = seconds * 1000
        turn, elapsed = divmod(int(bill.now * 1000), self._length)
        self._left = self._length - elapsed
        self._last = Advance(f"{name}{turn - 1}", expires_at=(turn + 1) * seconds + GRACE)
        self._current = Advance(f"{name}{turn}", 0, self.cost, expires_at=(turn + 2) * seconds + GRACE)
        self._assume(self._last_counts.get(self._last.name, 0))
        bill.operations += (self._last, self._current)

    def _assume(self, last: int) -> None:
        self._last.ceiling = last
        self._current.ceiling = self.count - -(-last * self._left // self._length)

    def read(self, seen: list[Any], taken: bool) -> bool:
        last, current = seen[self.place : self.place + 2]
        if last != self._last.ceiling:
            self._last_counts.keep(self._last.name, last)
            self._assume(last)
            if not taken:
                return False
        self.fits = current + self.cost <= self._current.ceiling
        self.wait = self._wait_for(self.cost, last, current)
        current += self.cost if taken else 0
        self.remaining = max(self._current.ceiling - current, 0)
        self.reset_after = ceil(self._wait_for(self.count if self.remaining else 1, last, current))
        return True

    def _wait_for(self, cost: int, last: int, current: int) -> float:
        room = self.count - current - cost
        if room >= 0:
            wait = self._left - room * self._length // last if last else 0
        else:  # not before the next window, in which this one's count fades
            wait = self._left + self._length - (self.count - cost) * self._length // current
        return max(wait / 1000, 0)


class EvenPace(Meter):
    """GCRA. The counter is the instant, in microseconds, at which the whole burst is free again."""

    __slots__ = ("_interval", "_now")

    def charge(self, bill: Bill, name: str) -> None:
        limit = self.limit
        self.window = limit.seconds
        self._now = now = int(bill.now * 1_000_000)
        self._interval = -(-limit.seconds * 1_000_000 // self.count)
        ceiling = now + self._interval * limit.capacity
        expires_at = ceiling // 1_000_000 + GRACE
        bill.operations.append(Advance(name, now, self._interval * self.cost, ceiling, expires_at))

    def read(self, seen: list[Any], taken: bool) -> bool:
        owed, step = seen[self.place] - self._now, self._interval * self.cost
        room = self._interval * self.limit.capacity - owed
        self.fits = step <= room
        self.wait = (step - room) / 1e6
        if taken:
            owed, room = owed + step, room - step
        self.remaining = max(room // self._interval, 0)
        self.reset_after = ceil((owed if self.remaining else self._interval - room) / 1e6)
        return True


class Slots(Meter):
    """A lease for each request that is running."""

    def charge(self, bill: Bill, name: str) -> None:
        self.window = self.reset_after = self.wait = SHORT_WAIT
        self.lease = bill.new_lease(name, 1, self.count)

    def read(self, seen: list[Any], taken: bool) -> bool:
        self.fits = seen[self.place] < self.count
        self.remaining = max(self.count - seen[self.place] - taken, 0)
        return True


class Quota(Meter):
    """Counters for the day and the month, and a lease on the units whose outcome is not known yet.

    Ordinary units are counted at once and given back on failure, so a lost outcome keeps them.
    Those of a quota with `counts` are counted when they settle, so a lost outcome frees them.
    A cost of 0 only reads.
    """

    USAGE_KEPT = 400 * 86400
    used = 0
    sibling_cost = 0  # what another meter holds of this quota for the same request

    def charge(self, bill: Bill, name: str) -> None:
        monthly, later = self.limit.rate.span.unit == "month", bool(self.limit.counts)
        periods = period_at(bill.now, bill.zone, "day"), period_at(bill.now, bill.zone, "month")
        self.period = periods[monthly]
        self.window = self.period.ends_at - self.period.starts_at
        self.reset_after = self.period.ends_at - self.second
        self.counters = [
            Advance(name + label, 0, 0 if later else self.cost, UNBOUNDED, ends_at + self.USAGE_KEPT)
            for label, _, ends_at in periods
        ]
        bill.operations += self.counters
        counter, ceiling = self.counters[monthly], self.count if self.cost else UNBOUNDED
        counter.ceiling = UNBOUNDED if later else ceiling
        lease = bill.new_lease(
            counter.name + ":held", self.cost, ceiling if later else UNBOUNDED, counter.name
        )
        self.lease = lease if self.cost else None

    def read(self, seen: list[Any], taken: bool) -> bool:
        self.used_today, self.used_this_month, self.held = seen[self.place : self.place + 3]
        self.used = self.used_this_month if self.limit.rate.span.unit == "month" else self.used_today
        self.settled = self.used if self.limit.counts else self.used - self.held
        self.fits = not self.cost or self.settled + self.held + self.cost <= self.count
        self._only_held = self.settled + self.cost + self.sibling_cost <= self.count
        self.wait = SHORT_WAIT if self._only_held else self.reset_after
        self.expect(counted=taken and not self.limit.counts)
        return True

    def expect(self, counted: bool) -> None:
        self.remaining = max(self.count - self.used - (self.cost + self.sibling_cost) * counted, 0)

    def refusal(self) -> Refusal:
        refusal = super().refusal()
        if self._only_held:
            refusal.cause = "units_held"
        elif not self.limit.counts:
            refusal.cause = "monthly_quota" if self.limit.rate.span.unit == "month" else "daily_quota"
        return refusal

    def move(self, step: int) -> list[Operation]:
        return [Advance(counter.name, 0, step, UNBOUNDED, counter.expires_at) for counter in self.counters]

    def settle(self, counted: bool) -> list[Operation]:
        assert self.lease
        self.expect(counted)
        step = self.cost * counted - self.counters[0].step
        return [
            Extend(self.lease.name, self.lease.owner, 0, required=True),
            *(self.move(step) if step else ()),
        ]


METERS: dict[str, type[Meter]] = {
    "fixed": FixedWindow,
    "sliding": SlidingWindow,
    "gcra": EvenPace,
    "concurrency": Slots,
    "quota": Quota,
}
