"""What every algorithm offers.

A *meter* is a limit together with a cost. It turns a subject into operations for the store. It then turns the
store's reply into a *reading*. It holds no state, so one meter serves every caller until its window ends.
"""

import os
from collections.abc import Sequence
from math import inf
from typing import Any, ClassVar, Self

from msgspec import Struct, structs

from comporta.policy.calendar import Calendar
from comporta.policy.limits import Limit
from comporta.stores.operations import UNBOUNDED, Advance, Extend, Lease, Operation

SHORT_WAIT = 1  # seconds of Retry-After, where nobody knows when there will be room


class Reading(Struct, frozen=True, gc=False):
    """Where one subject stands with one limit."""

    meter: "Meter"
    subject: str
    remaining: int
    resets_at: int
    wait: float = 0  # seconds until the cost would fit, or 0 if it does
    lease: Lease | None = None  # what this request holds until it is settled

    # Only quotas and failure guards (limits on failed attempts) set the next three fields.
    # A fixed window that took nothing sets `used` too.
    used: int = 0  # the counter before this decision
    held: int = 0  # what other running requests hold
    only_held: bool = False  # the cost does not fit, but would if other requests held nothing

    freed_at: int = 0  # the instant, in microseconds, by which this cost is earned back. Only GCRA sets it.

    @property
    def limit(self) -> Limit:
        return self.meter.limit

    @property
    def settled(self) -> int:
        """The use of finished requests alone."""
        return self.used if self.meter.limit.counts_later else self.used - self.held


class Meter(Struct, frozen=True, eq=False, gc=False):
    """An algorithm must write `operations` and `read`. It may override the rest."""

    limit: Limit
    cost: int  # With a cost of 0, the meter only reads.
    step: int  # what a decision adds: the cost, less what the request holds already
    calendar: Calendar
    lease_for: float  # the seconds for which a lease lasts unless it is renewed
    starts_at: float  # the meter is valid from `starts_at` until `ends_at`
    ends_at: float
    window: int  # the window's length in seconds, as the limit headers state it
    counter: str = ""  # the counter's name is the subject followed by this
    expires_at: int = 0  # when the store may drop that counter

    width: ClassVar[int] = 1  # how many operations the meter sends. A lease, if any, must be the last.

    @classmethod
    def at(cls, limit: Limit, cost: int, now: float, calendar: Calendar, lease_for: float) -> Self:
        """The meter that is valid at `now`."""
        return cls(
            limit,
            cost,
            cost,
            calendar,
            lease_for,
            starts_at=-inf,
            ends_at=inf,
            window=limit.seconds,
            counter=limit.counter,
        )

    @property
    def held_already(self) -> int:
        """The part of the cost that the request took earlier. A refused request gives that back."""
        return self.cost - self.step

    def operations(self, subject: str, now: float) -> Sequence[Operation]:
        """The operations that take `step` from the subject, and fail if it does not fit."""
        raise NotImplementedError

    def read(
        self, subject: str, sent: list[Any], seen: list[Any], place: int, now: float, taken: bool
    ) -> Reading | None:
        """`sent` has the operations of the whole change, and `seen` what each saw. Ours start at `place`.

        `taken` says whether the store applied the change. Return None to have the change sent again.
        """
        raise NotImplementedError

    def move(self, subject: str, step: int, now: float) -> list[Operation]:
        """The operations that add to what was used, or take from it, whether or not that fits."""
        return [Advance(subject + self.counter, 0, step, UNBOUNDED, self.expires_at)]

    def clear(self, subject: str, now: float) -> list[Operation]:
        """The operations that set the subject's counters to 0."""
        counters = (each for each in self.operations(subject, now) if isinstance(each, Advance))
        return [Advance(each.name, 0, -UNBOUNDED, UNBOUNDED, each.expires_at) for each in counters]

    def freed(self, reading: Reading, now: float) -> int:
        """How much of the cost has come back by itself since `reading`. It must not be given back twice."""
        return 0

    def settle(self, subject: str, lease: Lease | None, cost: int, now: float) -> list[Operation]:
        """The operations that make `cost` what the request has spent. With a lease, they apply only once."""
        # A limit that `counts_later` has counted nothing yet. Any other took `self.cost` on admission.
        step = cost if self.limit.counts_later else cost - self.cost
        # This releases the lease, and fails the change if the lease is gone already.
        operations: list[Operation] = [Extend(lease.name, lease.owner, 0, True)] if lease else []
        if step < 0:  # a refund goes to the window that it was taken from
            operations += self.move(subject, step, now)
        elif step > 0:  # an excess goes to the current window, where it still holds the caller back
            operations += self.current(now).move(subject, step, now)
        return operations

    def current(self, now: float) -> Self:
        """This meter, or its successor if its window has ended."""
        if self.starts_at <= now < self.ends_at:
            return self
        return self.at(self.limit, self.cost, now, self.calendar, self.lease_for)

    def resized(self, cost: int, now: float) -> Self:
        """The meter that raises a request's hold from `self.cost` to `cost`."""
        meter = self.current(now)
        held_already = self.cost if meter is self else 0  # The request holds nothing in a new window.
        return structs.replace(meter, cost=cost, step=cost - held_already)

    def _lease(self, name: str, amount: int, ceiling: int, now: float, beside: str = "") -> Lease:
        return Lease(name, os.urandom(8).hex(), amount, ceiling, now + self.lease_for, beside)
