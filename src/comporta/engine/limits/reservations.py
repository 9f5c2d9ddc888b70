"""What an admitted request holds, until its outcome says what it cost."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from msgspec import Struct, structs

from comporta.accounts.principals import Principal
from comporta.billing.records import StoredRecord
from comporta.billing.use import Use
from comporta.engine.limits.algorithms.failure_guard import FailureGuard
from comporta.engine.limits.algorithms.quota import Quota
from comporta.engine.limits.billed_use import BilledUse, BookLate
from comporta.engine.limits.decisions import Background, Meters, awaits_outcome, decide
from comporta.engine.limits.meter import Meter, Reading
from comporta.engine.limits.verdicts import Verdict
from comporta.errors import StoreUnavailable
from comporta.policy.limits import Limit
from comporta.runtime.clock import Clock
from comporta.stores.flows import Flow
from comporta.stores.operations import Advance, Change, Extend, Lease, Operation, Reply

# Releasing a lease is left to the background if it changes no count, and if this many more requests would
# fit. Near the end of a quota, an unreleased lease would look like room that may soon come back, and a
# refused caller would be told to retry in one second.
_ROOM_TO_DEFER = 1000
# A release is not deferred once other requests hold this many leases, because most stores read all of a
# subject's leases at each request.
_MOST_DEFERRED = 32


class Outcome(Struct, frozen=True, gc=False):
    """How a request ended."""

    succeeded: bool
    status: int = 0  # It is 0 if there was no answer.
    codes: Collection[str] = ()  # the answer's error codes
    costs: Mapping[str, int] = {}  # the cost in each unit
    estimated: Collection[str] = ()  # the units whose cost is an estimate
    record_of: Callable[[Limit, int], StoredRecord] | None = None  # It makes a charge's usage record.

    def cost_of(self, meter: Meter) -> int:
        limit = meter.limit
        if limit.counts:
            return 0 if limit.counts.isdisjoint(self.codes) else 1
        if limit.statuses:
            return 1 if self.status in limit.statuses else 0
        return self.costs.get(limit.unit or "", meter.cost if self.succeeded else 0)

    def use_of(self, meter: Quota, amount: int) -> Use:
        quota = meter.limit
        records = (self.record_of(quota, amount),) if quota.keep_records and self.record_of else ()
        return Use(quota, amount, quota.unit in self.estimated, meter.on.date, records)


class Books(Protocol):
    """Where a reservation reports an account's use. `Hooks` is one."""

    @property
    def book_late(self) -> BookLate | None:
        """None while use is counted in a worker's memory."""

    def report_use(self, principal: Principal, reading: Reading, use: Use) -> None: ...


class Reservation:
    """Each hold is settled once. If the store fails, the caller gets its answer, and we retry later."""

    __slots__ = (
        "_background",
        "_began_at",
        "_books",
        "_now",
        "_payer",
        "holds",
        "in_background",
        "slots",
        "verdict",
    )

    def __init__(
        self,
        verdict: Verdict,
        background: Background,
        now: Clock,
        payer: Principal | None = None,
        books: Books | None = None,
    ) -> None:
        """`payer` is None for a caller that has no account, and so no bill."""
        self.verdict = verdict  # It is kept up to date, since the limit headers are written from it.
        self._background, self._now = background, now
        self._payer, self._books, self._began_at = payer, books, verdict.at
        self.holds: list[Reading] = []  # the limits and quotas whose cost depends on the outcome
        self.slots: list[Reading] = []  # the concurrency limits in which this request has a place
        self.in_background = False  # See `leave_to_background`.
        self._hold(verdict.readings)

    def _hold(self, readings: list[Reading]) -> None:
        """Keeps the readings that must be settled later, and has their leases renewed until then."""
        for reading in readings:
            meter = reading.meter
            if reading.lease:
                self._background.renew(reading.lease, meter.lease_for)
                (self.slots if meter.limit.is_concurrency else self.holds).append(reading)
            # A limit on a unit may have no lease, and still need its cost corrected. A reading with a
            # wait is that of a shadow limit that did not fit, and so took nothing.
            elif meter.limit.unit and awaits_outcome(meter) and not reading.wait:
                self.holds.append(reading)

    def resize(self, costs: Mapping[str, int], added: Sequence[tuple[Meter, str]] = ()) -> Flow[Verdict]:
        """Grows each hold to its amount in `costs`, and takes each `added` meter's cost from its subject.

        `costs` is by each limit's `counter`. The request takes all of that or none. A 429 of ours spends
        nothing, so a refusal also gives back what the request took when it was admitted.
        """
        now, admitted_with = self._now(), self.verdict.readings
        readings = admitted_with[:]
        places = []  # the place in `readings` of each hold that changes
        meters, subjects = [], []
        releasing = []  # The old leases end in the same change that takes the new ones.
        for place, old in enumerate(readings):
            meter = old.meter
            cost = min(costs.get(meter.limit.counter, meter.cost), meter.limit.largest_hold)
            # Two kinds are left alone: a limit on requests that this request does not spend, and a shadow
            # limit that took nothing because it did not fit.
            if cost != meter.cost and (meter.cost or meter.limit.unit) and (old.lease or not old.wait):
                places.append(place)
                meters.append(meter.resized(cost, now))
                subjects.append(old.subject)
                if old.lease:
                    releasing.append(Extend(old.lease.name, old.lease.owner, 0, True))
        for meter, subject in added:
            meters.append(meter)
            subjects.append(subject)

        changing = Meters(meters)
        verdict = yield from decide(changing, subjects, now, self._background, conditions=releasing)
        # A shadow limit has no new reading if the store failed on it.
        new_readings = {reading.meter: reading for reading in verdict.readings}
        if verdict.allowed:
            for place, meter in zip(places, meters, strict=False):
                self._let_go_of(readings[place])
                readings[place] = new_readings.get(meter, readings[place])
            self._hold(verdict.readings)
        else:
            yield from self._refund(readings, now)

        # The limit headers must show the new readings, and those of the added limits too.
        self.verdict = structs.replace(self.verdict, at=now, readings=readings)
        if added:
            readings += [new_readings[meter] for meter, _ in added if meter in new_readings]
            self.verdict = self.verdict.showing(readings)
        return _without_reported_shadows(verdict, admitted_with) if changing.shadows else verdict

    def _let_go_of(self, replaced: Reading) -> None:
        self.holds = [hold for hold in self.holds if hold is not replaced]
        if replaced.lease:
            self._background.forget(replaced.lease)

    def _refund(self, readings: list[Reading], now: float) -> Flow[None]:
        """Gives back what the request took from limits with no hold. Holds are given back when settled."""
        operations: list[Operation] = []
        for place, reading in enumerate(readings):
            meter = reading.meter
            if meter.cost and not (reading.wait or awaits_outcome(meter)):
                # What has come back by itself since then stays spent, or it would be given back twice.
                still_spent = max(meter.freed(reading, now), 0)
                operations += meter.settle(reading.subject, None, still_spent, now)
                readings[place] = structs.replace(reading, remaining=reading.remaining + meter.cost)
        if operations:
            yield from self.apply([Change(operations)])

    def hold_again(
        self, payer: Principal | None, meters: Meters, subjects: list[str], noting: Sequence[Operation]
    ) -> Flow[Verdict]:
        """Takes new holds for a WebSocket's next charge. `payer` has the account as it is now."""
        verdict = yield from decide(meters, subjects, self._now(), self._background, conditions=noting)
        if verdict.allowed:
            self._payer, self._began_at = payer, verdict.at
            self._hold(verdict.readings)
        return verdict

    def settle(
        self, outcome: Outcome, only_units: Collection[str] | None = None, has_ended: bool = False
    ) -> Flow[None]:
        """Replaces each hold by what the request really cost.

        If the work `has_ended`, the slots that can be freed in the same trip are freed too.

        With `only_units`, it settles the holds in those units and keeps the rest, as a WebSocket needs.
        """
        holds, self.holds = self.holds, []
        if only_units is not None:
            self.holds = [hold for hold in holds if hold.limit.unit not in only_units]
            holds = [hold for hold in holds if hold.limit.unit in only_units]
        costs = [outcome.cost_of(hold.meter) for hold in holds]

        if all(map(_can_wait, holds, costs)):  # No count changes, so only the leases need releasing.
            for hold in holds:
                if lease := hold.lease:
                    self._background.defer(Change([Extend(lease.name, lease.owner, 0)]))
                    self._background.forget(lease)
        else:
            yield from self._settle_now(holds, costs, outcome, has_ended)

        if self._payer and self._books:
            for hold, cost in zip(holds, costs):  # noqa: B905
                if cost and isinstance(hold.meter, Quota):
                    self._books.report_use(self._payer, hold, outcome.use_of(hold.meter, cost))

    def _settle_now(
        self, holds: list[Reading], costs: list[int], outcome: Outcome, has_ended: bool
    ) -> Flow[None]:
        """Writes the costs while the caller waits, and then locks or clears any failure guard."""
        now = self._now()
        billed, changes = self._settling(holds, costs, outcome, now)
        self._show_costs(holds, costs)
        leases = [hold.lease for hold in holds if hold.lease]
        if billed and has_ended and self.slots:
            leases += self._free_slots_with(billed)
        replies = yield from self.apply(changes, leases, billed=billed)

        for hold, cost in zip(holds, costs):  # noqa: B905
            guard = hold.meter
            if guard.limit.statuses and isinstance(guard, FailureGuard):
                seen = _seen_by_name(changes, replies, billed)
                if cost and guard.limit.lock_for:
                    yield from self._lock_if_spent(guard, hold.subject, seen, now)
                elif not cost and (forgiving := guard.forgive(hold.subject, seen, now)):
                    yield from self.apply([Change(forgiving)])

    def _free_slots_with(self, billed: BilledUse) -> list[Lease]:
        """Frees the account's own slots in the bill's change. Other slots may be on other shards."""
        assert self._payer
        own = self._payer.subject
        leases = [slot.lease for slot in self.slots if slot.lease and slot.subject == own]
        self.slots = [slot for slot in self.slots if slot.subject != own]
        billed.take_along([Extend(lease.name, lease.owner, 0) for lease in leases])
        return leases

    def _settling(
        self, holds: list[Reading], costs: list[int], outcome: Outcome, now: float
    ) -> tuple[BilledUse | None, list[Change]]:
        """The use that goes on the account's bill, and the changes that settle the rest.

        Each subject gets a change of its own, because subjects may be on different shards.
        """
        payer, book_late = self._payer, self._books.book_late if self._books else None
        billed: BilledUse | None = None
        by_subject: dict[str, list[Operation]] = {}
        for hold, cost in zip(holds, costs):  # noqa: B905
            meter, lease = hold.meter, hold.lease
            # This is what the counter has yet to move by. A limit that `counts_later` has counted nothing.
            step = cost if meter.limit.counts_later else cost - meter.cost
            if step and lease and payer and book_late and isinstance(meter, Quota):
                # All quotas share one bill, and the first one's lease keeps it from being written twice.
                if billed is None:
                    billed = BilledUse(payer, hold, book_late, self._now)
                else:
                    billed.take_along([Extend(lease.name, lease.owner, 0)])
                billed.uses += (outcome.use_of(meter, step),)
            # A refund leaves out what has been `freed`, which has come back by itself.
            elif operations := meter.settle(hold.subject, lease, max(meter.freed(hold, now), cost), now):
                if meter.limit.statuses and isinstance(meter, FailureGuard):
                    has_succeeded = outcome.status in meter.limit.clear_on
                    operations += meter.settle_spelling(hold.subject, bool(cost), has_succeeded, now)
                # An API key's caps are on its account's shard, so they can settle together with the bill.
                subject = payer.subject if payer and meter.limit.capped else hold.subject
                by_subject.setdefault(subject, []).extend(operations)
        if billed and payer and payer.subject in by_subject:  # Sending them together saves a trip.
            billed.take_along(by_subject.pop(payer.subject))
        return billed, [Change(operations) for operations in by_subject.values()]

    def _show_costs(self, holds: list[Reading], costs: list[int]) -> None:
        """Makes the limit headers show what the request cost, in place of what it reserved."""
        for hold, cost in zip(holds, costs):  # noqa: B905
            limit = hold.meter.limit
            # A limit that counts rejections or failures showed nothing as spent on admission.
            shown_already = 0 if limit.counts or limit.statuses else hold.meter.cost
            if cost != shown_already:
                settled = structs.replace(hold, remaining=max(hold.remaining + shown_already - cost, 0))
                readings = [settled if each is hold else each for each in self.verdict.readings]
                self.verdict = structs.replace(self.verdict, readings=readings)

    def _lock_if_spent(
        self, guard: FailureGuard, subject: str, seen: Mapping[str, Any], now: float
    ) -> Flow[None]:
        """Locks the subject out if this failure spent the guard. `seen` has the counts from just before."""
        failures_before = seen.get(subject + guard.counter)
        if failures_before is None:  # The background will count the failure, so it must do the locking too.
            self._background.later(partial(_lock_later, guard, subject, now))
        elif failures_before + 1 >= guard.limit.count:
            yield from self.apply([Change(guard.lock(subject, now))], repeatable=True)

    def free_slots(self) -> Flow[None]:
        leases = [slot.lease for slot in self.slots if slot.lease]
        self.slots = []
        if leases:
            yield from self.apply([Change([Extend(each.name, each.owner, 0) for each in leases])], leases)

    def leave_to_background(self) -> None:
        """From here on, settling waits for nothing: it hands its changes to the background."""
        self.in_background = True

    def apply(
        self,
        changes: list[Change],
        leases: Sequence[Lease] = (),
        repeatable: bool = False,
        billed: BilledUse | None = None,
    ) -> Flow[list[Reply]]:
        """Sends the changes, and stops renewing the `leases`. Returns the replies that came.

        If the store fails, the background retries each change that is safe to repeat. A change is safe if
        `repeatable` is set, or if the change ends a lease, because a lease can end only once.
        """
        replies: list[Reply] = []
        local = self._background.local  # During an outage, this applies changes in the store's place.
        try:
            if not self.in_background:
                if billed:
                    yield from billed.write(self._began_at)
                for change in changes:
                    replies.append(local(change) if local else (yield change))
        except StoreUnavailable:
            self.in_background = True  # the caller has waited long enough
        finally:
            if billed and not billed.is_written:
                # A bill is never dropped. The backlog is bounded, since only running requests can add to it.
                self._background.later(billed.write_late, droppable=False)
            for change in changes[len(replies) :]:  # These got no reply, or were never sent.
                if repeatable or local or any(isinstance(each, Extend) for each in change.operations):
                    self._background.retry(change)
            for lease in leases:
                self._background.forget(lease)
        return replies


def _without_reported_shadows(verdict: Verdict, earlier: list[Reading]) -> Verdict:
    """Leaves out each shadow quota that would have refused the request earlier. It is reported only once."""
    reported = {reading.limit.counter for reading in earlier if reading.wait}
    return verdict.showing([reading for reading in verdict.readings if reading.limit.counter not in reported])


def _can_wait(hold: Reading, cost: int) -> bool:
    """Whether settling this hold changes no count, so that the answer need not wait for the store."""
    meter = hold.meter
    if cost != meter.cost or meter.limit.counts_later:
        return False
    return hold.remaining >= cost * _ROOM_TO_DEFER and hold.held < cost * _MOST_DEFERRED


def _seen_by_name(changes: list[Change], replies: list[Reply], billed: BilledUse | None) -> dict[str, Any]:
    """What each operation that got a reply saw, by the name of its counter or lease."""
    answered = [(change.operations, reply.seen) for change, reply in zip(changes, replies, strict=False)]
    if billed:
        answered.append((list(billed.others), list(billed.seen)))
    return {each.name: saw for sent, seen in answered for each, saw in zip(sent, seen, strict=False)}


def _lock_later(guard: FailureGuard, subject: str, now: float) -> Flow[None]:
    (failures,) = (yield Change([Advance(subject + guard.counter)])).seen
    if failures >= guard.limit.count:
        yield Change(guard.lock(subject, now))
