"""Keeps or gives back what a request holds, by its outcome."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Protocol

from comporta.clock import Clock
from comporta.dialects.writing import Header
from comporta.engine.admission import Admission
from comporta.engine.claims import Claim
from comporta.engine.meters import Meter, Quota
from comporta.errors import StoreUnavailable
from comporta.flow import Flow
from comporta.operations import Change, Lease, Reply


class Leases(Protocol):
    """The background work that settling relies on."""

    def renew(self, lease: Lease, seconds: float) -> None: ...

    def forget(self, lease: Lease) -> None: ...

    def retry(self, change: Change) -> None: ...

    def later(self, work: Callable[[], Flow[None]]) -> None: ...


def giving_back(meters: Iterable[Meter], claim: Claim | None) -> list[Change]:
    """What undoes the leases of a request that never ran. Safe to apply twice, or in vain."""
    changes = [Change(meter.settle(counted=False)) for meter in meters if meter.lease]
    return [*changes, claim.release(keep_record=False)] if claim and claim.lease else changes


class Settlement:
    """Each part settles once. A store that fails changes no answer: the change is retried later."""

    _store_failed = False

    def __init__(
        self, admission: Admission, leases: Leases, meters: Sequence[Meter], claim: Claim | None, now: Clock
    ) -> None:
        self._admission, self._leases, self.now = admission, leases, now
        self.holds: list[Quota] = []
        self.slots: list[Meter] = []
        self.claim = claim if claim and claim.lease else None
        if claim and claim.lease:
            leases.renew(claim.lease, admission.policy.timeouts.lease)
        self.add(meters)

    def add(self, meters: Sequence[Meter]) -> None:
        for meter in meters:
            assert meter.lease
            self._leases.renew(meter.lease, self._admission.policy.timeouts.lease)
            if isinstance(meter, Quota):
                self.holds.append(meter)
            else:
                self.slots.append(meter)

    def settle_holds(self, succeeded: bool, codes: Collection[str] = ()) -> Flow[None]:
        admission = self._admission
        while self.holds:
            hold = self.holds.pop()
            counts = hold.limit.counts
            kept = not counts.isdisjoint(codes) if counts else succeeded
            yield from self._apply(Change(hold.settle(kept)), [hold.lease])
            for hook in admission.hooks.quota_used if kept else ():
                assert admission.principal
                hook(admission.principal, hold, hold.settled + hold.held + hold.cost)

    def free_slots(self) -> Flow[None]:
        slots, self.slots = self.slots, []
        if slots:
            operations = [operation for each in slots for operation in each.settle(True)]
            yield from self._apply(Change(operations), [each.lease for each in slots])

    def release_claim(self, may_have_run: bool) -> Flow[None]:
        claim, self.claim = self.claim, None
        if claim:
            yield from self._apply(claim.release(keep_record=may_have_run), [claim.lease])

    def finish_claim(self, whole: bool, status: int, headers: list[Header], body: bytes | None) -> Flow[None]:
        claim, self.claim = self.claim, None
        if claim:
            change = claim.finish(self.now(), whole, status, headers, body)
            reply = yield from self._apply(change, [claim.lease])
            if reply and reply.applied and (shelf := claim.filled_a_shelf(change, reply.seen)):
                self._leases.later(partial(claim.clear_old_shelves, shelf))

    def not_run(self, codes: Collection[str] = ()) -> Flow[None]:
        yield from self.settle_holds(False, codes)
        yield from self.release_claim(may_have_run=False)
        yield from self.free_slots()

    def lost(self) -> Flow[None]:
        yield from self.settle_holds(True)
        yield from self.release_claim(may_have_run=True)
        yield from self.free_slots()

    def abandon(self, ran: bool) -> None:
        """Leave the rest to the background, for a request that can wait for nothing more."""
        if self.holds or self.claim or self.slots:
            self._store_failed = True
            for _ in self.lost() if ran else self.not_run():
                raise AssertionError("nothing is yielded once the store is left alone")

    def _apply(self, change: Change, leases: list[Lease | None]) -> Flow[Reply | None]:
        reply: Reply | None = None
        try:
            if not self._store_failed:
                reply = yield change
        except StoreUnavailable:
            self._store_failed = True  # the caller has waited long enough
        finally:
            if reply is None:
                self._leases.retry(change)
            for lease in filter(None, leases):
                self._leases.forget(lease)
        return reply
