"""The one way to decide. Meters become one change to the store, and its reply becomes a verdict."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from math import inf
from typing import Protocol

from msgspec import structs

from comporta.accounts.principals import Principal
from comporta.engine.limits.meter import Meter, Reading
from comporta.engine.limits.verdicts import (
    Verdict,
    shown_limit_of,
)
from comporta.errors import StoreUnavailable
from comporta.stores.flows import Flow
from comporta.stores.operations import Advance, Change, Lease, Operation, Reply, reverse_of

_NOTHING_ASKED = Reply(True, [])


class Background(Protocol):
    """The work that goes on beside requests. The housekeeper does it, or the fallback during an outage."""

    @property
    def local(self) -> Callable[[Change], Reply] | None:
        """During an outage, this carries out changes in the store's place."""

    def renew(self, lease: Lease, seconds: float) -> None:
        """Keeps a lease alive, `seconds` at a time, until `forget` is called."""

    def forget(self, lease: Lease) -> None: ...

    def defer(self, change: Change) -> None:
        """Sends a change soon, together with others. Nobody waits for it."""

    def retry(self, change: Change) -> None:
        """Sends a change until the store answers. The change must be safe to repeat."""

    def later(self, work: Callable[[], Flow[None]], droppable: bool = True) -> None:
        """Runs a flow until it succeeds. If too much waits, `droppable` work is given up."""


class Meters:
    """The meters of one decision. They serve many requests, from `starts_at` until `ends_at`."""

    __slots__ = ("_subsets", "all", "ends_at", "holds", "origin", "shadows", "shown_limits", "starts_at")

    def __init__(self, meters: Iterable[Meter], origin: Meter | None = None) -> None:
        self.all, self.origin = tuple(meters), origin
        self.shown_limits = tuple(map(shown_limit_of, self.all))
        self.shadows = False  # whether any is a shadow limit
        self.holds = False  # whether any must be settled once the outcome is known
        self.starts_at, self.ends_at = (origin.starts_at, origin.ends_at) if origin else (-inf, inf)
        for meter in self.all:
            self.shadows |= meter.limit.shadow
            self.holds |= awaits_outcome(meter)
            self.starts_at = max(self.starts_at, meter.starts_at)
            self.ends_at = min(self.ends_at, meter.ends_at)
        self._subsets: dict[tuple[bool, ...], Meters] = {}

    def only(self, applying: tuple[bool, ...]) -> "Meters":
        """`applying` has a flag for each meter, which says whether to keep it."""
        if applying not in self._subsets:
            self._subsets[applying] = Meters(compress(self.all, applying), self.origin)
        return self._subsets[applying]

    def costing(self, costs: Iterable[tuple[int, int]]) -> "Meters":
        """A copy in which the meter at each given place has the given cost. No cost may be or have been 0."""
        meters = list(self.all)
        for place, cost in costs:
            cost = min(cost, meters[place].limit.largest_hold)
            meters[place] = structs.replace(meters[place], cost=cost, step=cost)
        # Nothing else depends on a cost, and copying the rest is much faster than working it out again.
        copy = Meters.__new__(Meters)
        copy.all, copy.origin, copy.shown_limits = tuple(meters), self.origin, self.shown_limits
        copy.shadows, copy.holds, copy._subsets = self.shadows, self.holds, {}
        copy.starts_at, copy.ends_at = self.starts_at, self.ends_at
        return copy


def awaits_outcome(meter: Meter) -> bool:
    """Whether what the meter takes must be corrected or given back when the request ends."""
    limit = meter.limit
    return meter.cost > 0 and bool(limit.is_quota or limit.is_concurrency or limit.unit or limit.statuses)


def decide(
    meters: Meters,
    subjects: Sequence[str],
    now: float,
    background: Background | None = None,
    principal: Principal | None = None,
    conditions: Sequence[Operation] = (),
    uncounted_origin: str = "",
    origin: Reading | None = None,
    peek: bool = False,
    durable: bool = False,
) -> Flow[Verdict]:
    """Takes each meter's cost from its subject if all fit and every condition holds. Else it takes nothing.

    With a `principal`, the change also checks that the account is still as this worker read it.
    If the request's origin is yet to be counted, pass its subject as `uncounted_origin`. It is counted in the
    same trip, and stays counted even if the rest is refused. If it has been counted, pass its reading as
    `origin`. A `peek` takes nothing. A `durable` decision is on disk before it returns.

    This runs for every request, so it is one function for speed.
    """
    if meters.shadows:  # `enforce` is this same decision, to be made for the real limits alone.
        enforce = partial(
            decide,
            now=now,
            background=background,
            principal=principal,
            conditions=conditions,
            uncounted_origin=uncounted_origin,
            origin=origin,
            peek=peek,
            durable=durable,
        )
        return (yield from _decide_with_shadows(enforce, meters, subjects, now, background, conditions, peek))
    # The guard is the condition that the account's revision is still the one that this worker read.
    guard, notes = (principal.guard, principal.notes) if principal else (None, None)
    local = background.local if background else None

    while True:  # The change is sent again if a sliding window guessed the previous window's count wrongly.
        # 1. Build the change, in this order: the origin, the meters, the conditions, the notes, the guard.
        sent: list[Operation] = []
        if uncounted_origin and meters.origin:
            sent += meters.origin.operations(uncounted_origin, now)
        lead = len(sent)  # The store writes this many operations even if the rest fail.
        for meter, subject in zip(meters.all, subjects):  # noqa: B905 (`strict` doubles the loop's cost)
            sent += meter.operations(subject, now)
        sent += conditions
        noting = notes.operations(now) if notes and now >= notes.due_at else ()
        sent += noting
        if guard:
            sent.append(guard)

        # 2. Send it.
        try:
            if local:
                reply = local(Change(sent, lead, peek))
            else:
                reply = (yield Change(sent, lead, peek, durable)) if sent else _NOTHING_ASKED
        except BaseException:  # After an outage or a cancellation, the store may still apply the change.
            _give_back_leases(meters, subjects, sent[lead:], now, background)
            raise
        seen, applied = reply.seen, reply.applied

        # 3. Read the origin. If its limit refused, the store has not looked at the rest of the change.
        if uncounted_origin:
            assert meters.origin
            has_passed = applied or len(seen) > lead
            origin = meters.origin.read(uncounted_origin, sent, seen, 0, now, has_passed)
            if origin is None:  # The meter asks for the change to be sent again.
                continue
            if not has_passed:
                return Verdict(False, now, [], (), origin)
            uncounted_origin = ""

        # 4. Check that the account has not changed. The guard saw its revision, and the notes its plan.
        if guard and seen[-1] != guard.ceiling:
            if applied:  # the revision has fallen, so the store has lost data since the account was read
                # A ceiling lets a lower revision pass, so what the change took must be given back.
                yield Change([*reverse_of(sent[lead:]), Advance(guard.name)])
            return Verdict(False, now, [], (), origin, outdated=True)
        if noting:
            assert notes and background
            seen_by_notes = seen[-1 - len(noting) : -1]
            if not notes.still_hold(noting, seen_by_notes, applied, background.defer):
                return Verdict(False, now, [], (), origin, outdated=True)

        # 5. Read the meters. One that gives no reading asks for the change to be sent again.
        readings = []
        place = lead  # where the next meter's operations start
        taken = applied and not peek
        for meter, subject in zip(meters.all, subjects):  # noqa: B905
            if (reading := meter.read(subject, sent, seen, place, now, taken)) is None:
                break
            readings.append(reading)
            place += meter.width
        else:
            return Verdict(
                applied, now, readings, meters.shown_limits, origin, seen[place:] if conditions else ()
            )


def _decide_with_shadows(
    enforce: Callable[[Meters, list[str]], Flow[Verdict]],
    meters: Meters,
    subjects: Sequence[str],
    now: float,
    background: Background | None,
    conditions: Sequence[Operation],
    peek: bool,
) -> Flow[Verdict]:
    """Decides the real limits first. Each shadow limit then gets its own change, which fails alone."""
    is_real = tuple(not meter.limit.shadow for meter in meters.all)
    verdict = yield from enforce(meters.only(is_real), list(compress(subjects, is_real)))
    is_origin_spent = len(verdict.readings) < sum(is_real)  # If the origin refuses, no meter is read.
    if verdict.outdated or is_origin_spent:
        return verdict

    readings, real_readings = [], iter(verdict.readings)
    only_peeks = peek or not verdict.allowed  # a refused request spends no shadow limit either
    try:
        for meter, subject in zip(meters.all, subjects, strict=True):
            if not meter.limit.shadow:
                readings.append(next(real_readings))
                continue
            as_if_real = Meters([meter])
            as_if_real.shadows = False  # Otherwise `decide` would come straight back here.
            with suppress(StoreUnavailable):  # A shadow limit must never fail a request.
                readings += (
                    yield from decide(as_if_real, [subject], now, background, peek=only_peeks)
                ).readings
    except BaseException:  # The request will not run, so the leases that it has taken must be given back.
        for reading in (*verdict.readings, *readings):
            if reading.lease and background:
                background.retry(Change(reading.meter.settle(reading.subject, reading.lease, 0, now)))
        _give_back_leases(Meters([]), [], list(conditions), now, background)
        raise
    return verdict.showing(readings)


def _give_back_leases(
    meters: Meters, subjects: Sequence[str], sent: list[Operation], now: float, background: Background | None
) -> None:
    """Releases the leases among `sent` in the background. That does no harm if they were never taken."""
    if background is None:
        return
    place = 0
    for meter, subject in zip(meters.all, subjects, strict=True):
        place += meter.width
        last = sent[place - 1]  # a meter's lease is its last operation
        if isinstance(last, Lease) and last.amount:
            background.retry(Change(meter.settle(subject, last, 0, now)))
    # The claim on an idempotency key is a lease too. Any record of its start goes in the same change, or a
    # retry could find that record with no lease, and take the work for lost.
    if undo := reverse_of(sent[place:]):
        background.retry(Change(undo))
