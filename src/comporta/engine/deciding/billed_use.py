"""Writes what a request used of its account's quotas: once, and never into a period that is final."""

import logging
from collections.abc import Callable, Sequence
from datetime import date
from typing import Any, NamedTuple

from comporta.billing.days import adding
from comporta.clock import FINAL_AFTER
from comporta.engine.deciding.meters import Quota, Reading
from comporta.flow import Flow
from comporta.operations import ABSENT, LAPSED_LEASE_KEPT, Change, Extend, Operation, Put
from comporta.policy.limits import Limit
from comporta.stores.base import TIMEOUT

RECEIPT_KEPT = 7 * 86400

_log = logging.getLogger("comporta")


class Use(NamedTuple):
    quota: Limit
    amount: int  # below zero, it gives back a request that failed
    estimated: bool
    day: date | float  # on which it began. An instant where the account's calendar is not known yet.


BookLate = Callable[[Sequence[Use], Sequence[Operation]], Flow[bool]]
"""Reads the account afresh, and writes uses together with operations. False if one of those fails."""


def receipt(subject: str, name: str, now: float) -> Put:
    """Makes a change safe to repeat."""
    return Put(f"{subject}spent:{name}", ABSENT, "spent", "", int(now) + RECEIPT_KEPT)


class BilledUse:
    """Most requests end within their day, and need one trip. The rest go through `book_late`."""

    __slots__ = ("_book_late", "_holds", "_maybe_written", "_now", "_uses", "is_written", "others", "seen")

    def __init__(self, book_late: BookLate, now: Callable[[], float]) -> None:
        self._book_late, self._now = book_late, now
        self._holds: list[Reading] = []
        self._uses: list[Use] = []
        self.others: list[Operation] = []  # the account's other settling, and the ends of all its leases
        self.seen: Sequence[Any] = ()  # by `others`, if the answer came at once
        self.is_written = self._maybe_written = False

    def add(self, hold: Reading, meter: Quota, amount: int, estimated: bool) -> None:
        self._holds.append(hold)
        self._uses.append(Use(meter.limit, amount, estimated, meter.on.date))

    def write(self, began_at: float) -> Flow[None]:
        operations, now = self.others[:], self._now()
        for hold, use in zip(self._holds, self._uses, strict=True):
            meter, lease = hold.meter, hold.lease
            assert isinstance(meter, Quota) and lease
            # An operator may have moved the calendar. That leaves an hour, and waits for live leases.
            if now >= meter.ends_at or now + TIMEOUT >= began_at + FINAL_AFTER or now >= lease.until:
                return (yield from self.write_late())
            operations += adding(hold.subject + use.quota.counter, meter.on, use.amount, use.estimated)
        self._maybe_written = True
        reply = yield Change(operations)
        if reply.applied:
            self.is_written, self.seen = True, reply.seen
            return None
        # The store has lost the lease, and with it whatever was taken in advance.
        self._maybe_written, self._uses = False, [use for use in self._uses if use.amount > 0]
        self.others = [each for each in self.others if isinstance(each, Extend)]
        return (yield from self.write_late())

    def write_late(self) -> Flow[None]:
        """It is safe to repeat."""
        hold, now, others = self._holds[0], self._now(), self.others
        assert hold.lease
        if not self._maybe_written:  # a receipt outlasts a lease
            others = [
                Extend(each.name, each.owner, 0) if isinstance(each, Extend) else each for each in others
            ]
            others.append(receipt(hold.subject, hold.lease.owner, now))
        written = yield from self._book_late(self._uses, others)
        self.is_written = True
        if self._maybe_written and not written and now >= hold.lease.until + LAPSED_LEASE_KEPT:
            for use in self._uses:
                _log.error(
                    "The store was away for over an hour, so it may lack %d of the quota %s for %s on %s.",
                    *(use.amount, use.quota.name, hold.subject, use.day),
                )
