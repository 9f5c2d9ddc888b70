"""Writes what a request used of its account's quotas: once, and never into a period that is final."""

import logging
from collections.abc import Callable, Sequence
from datetime import date
from typing import Any, NamedTuple

from comporta.billing.days import USAGE_KEPT, adding
from comporta.clock import FINAL_AFTER
from comporta.engine.deciding.meters import Quota, Reading
from comporta.flow import Flow
from comporta.operations import ABSENT, LAPSED_LEASE_KEPT, Change, Extend, Operation, Put
from comporta.policy.limits import Limit
from comporta.stores.base import TIMEOUT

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
    return Put(f"{subject}spent:{name}", ABSENT, "spent", "", int(now) + USAGE_KEPT)


class BilledUse:
    """Most requests end within their day, and need one trip. The rest go through `book_late`."""

    def __init__(self, book_late: BookLate, now: Callable[[], float]) -> None:
        self._book_late, self._now = book_late, now
        self._holds: list[Reading] = []
        self._uses: list[Use] = []
        self._adding: list[Operation] = []
        self.others: list[Operation] = []  # the account's other settling, and the ends of all its leases
        self.seen: Sequence[Any] = ()  # by `others`, if the answer came at once
        self.is_written = self._maybe_written = False

    def add(self, hold: Reading, meter: Quota, amount: int, estimated: bool) -> None:
        self._holds.append(hold)
        self._uses.append(Use(meter.limit, amount, estimated, meter.on.date))
        self._adding += adding(hold.subject + meter.limit.counter, meter.on, amount, estimated)

    def write(self, began_at: float) -> Flow[None]:
        now = self._now()
        if all(hold.lease and now < hold.lease.until for hold in self._holds):
            self._maybe_written = True  # from here on, only the leases can tell
            # An operator may have moved the calendar. That waits for live leases, and leaves them an hour.
            is_prompt = now + TIMEOUT < began_at + FINAL_AFTER and now < self._holds[0].meter.ends_at
            if is_prompt:
                reply = yield Change([*self.others, *self._adding])
                self.is_written, self.seen = reply.applied, reply.seen
            else:
                self.is_written = yield from self._book_late(self._uses, self.others)
            if self.is_written:
                return
            # The store has lost the leases, and with them whatever was taken in advance.
            self._maybe_written, self.seen = False, ()
            self._uses = [use for use in self._uses if use.amount > 0]
            self.others = [each for each in self.others if isinstance(each, Extend)]
        yield from self.write_late()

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
