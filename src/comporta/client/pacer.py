"""Decides when each request to one host, with one credential, may go.

A request that must wait joins the queue of the allowance that holds it, so a spent route holds up no
other. Only the head of a queue keeps a timer or is woken, so a long queue costs nothing while it waits.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from threading import RLock
from typing import NamedTuple

from comporta.client.allowance import Allowance, Hold, Moment
from comporta.client.coverage import Coverage
from comporta.client.exchange import Failure, Reply
from comporta.client.options import Settings
from comporta.client.target import Target
from comporta.dialects.reading_errors import ApiError

# A refusal too long to wait for is repeated to new calls without asking the server, but only for this
# long, because a quota can be raised at any time.
ASK_AGAIN_AFTER = 5.0


@dataclass(eq=False, slots=True)
class Ticket:
    """One attempt's place in a queue, and then its slot."""

    target: Target
    wake: Callable[[], None]
    may_be_replayed: bool
    queue: "OrderedDict[Ticket, None] | None" = None
    held_by: Allowance | None = None  # None in the queue for the concurrency cap
    allowances: list[Allowance] = field(default_factory=list)


class Queued(NamedTuple):
    wake_after: float | None  # None: until woken
    reset_after: float | None  # of the spent allowance, if that is what holds the request


class Pacer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = RLock()  # the collector may end an abandoned call while its thread holds the lock
        self._coverage = Coverage()
        self._order = count(1)
        self._in_flight: dict[Ticket, Moment] = {}
        self._queues: dict[Allowance | None, OrderedDict[Ticket, None]] = {}

    def admit(self, ticket: Ticket) -> Queued | ApiError | None:
        """Gives the ticket a slot (None), a place in a queue, or a refusal that still stands."""
        with self._lock:
            now = self._settings.clock.now()
            if refusal := self._standing_refusal(ticket, now):
                return refusal
            allowances = self._coverage.allowances(ticket.target)
            if self._queues and (queued := self._wait_behind_others(ticket, allowances, now)):
                return queued
            for allowance in allowances:
                if hold := allowance.hold(now, self._settings.max_wait):
                    return self._enqueue(ticket, allowance, hold, now)
            if len(self._in_flight) >= self._settings.max_concurrency:
                return self._enqueue(ticket, None, None, now)
            self._dequeue(ticket)
            self._in_flight[ticket] = Moment(next(self._order), now)
            self._enrol(ticket, allowances)
            return None

    def release(self, ticket: Ticket, outcome: Reply | Failure) -> None:
        """Ends a ticket, whether it was answered, failed, or was abandoned in a queue."""
        with self._lock:
            self._dequeue(ticket)
            sent = self._in_flight.pop(ticket, None)
            if sent is None:
                return
            reported = []
            ended = Moment(next(self._order), self._settings.clock.now())
            if isinstance(outcome, Reply):
                reported = self._coverage.learn(ticket.target, outcome, sent, ended)
            for allowance in ticket.allowances:
                del allowance.in_flight[ticket]
                if allowance not in reported and outcome is not Failure.NOT_SENT:
                    allowance.assume_spent(ended)
            if any(allowance not in ticket.allowances for allowance in reported):
                # Requests that left before this allowance was known draw on it all the same.
                for other in self._in_flight:
                    self._enrol(other, self._coverage.allowances(other.target))
            if self._queues:
                for held_by in dict.fromkeys((None, *ticket.allowances, *reported)):
                    self._wake_head(held_by)

    def note_echo(self, target: Target) -> None:
        with self._lock:
            self._coverage.routes[target.route].echoed_to = target.caller

    def has_echoed(self, target: Target) -> bool:
        with self._lock:
            return self._coverage.routes[target.route].echoed_to == target.caller

    def _standing_refusal(self, ticket: Ticket, now: float) -> ApiError | None:
        route = self._coverage.routes[ticket.target.route]
        if route.refusal is None or route.successes or ticket.may_be_replayed:
            return None
        if not route.refusal.applies_to(ticket.target):
            return None
        _, reply, refused_at = route.refusal
        retry_after = (reply.retry_after or 0) - (now - refused_at)
        if reply.error and retry_after > self._settings.max_wait and now < refused_at + ASK_AGAIN_AFTER:
            return reply.error._replace(retry_after=retry_after)
        return None

    def _wait_behind_others(self, ticket: Ticket, allowances: list[Allowance], now: float) -> Queued | None:
        """Keeps a newcomer from overtaking. The head of any queue has had its turn and may."""
        if ticket.queue is not None:
            return None if next(iter(ticket.queue)) is ticket else Queued(None, None)
        for allowance in allowances:
            if allowance in self._queues:
                return self._enqueue(ticket, allowance, allowance.hold(now, self._settings.max_wait), now)
        return self._enqueue(ticket, None, None, now) if None in self._queues else None

    def _enqueue(self, ticket: Ticket, allowance: Allowance | None, hold: Hold | None, now: float) -> Queued:
        if ticket.queue is None or ticket.held_by is not allowance:
            self._dequeue(ticket)
            ticket.queue, ticket.held_by = self._queues.setdefault(allowance, OrderedDict()), allowance
            ticket.queue[ticket] = None
        if hold is None:
            return Queued(None, None)
        recheck_after = hold.recheck_at - now
        is_head = next(iter(ticket.queue)) is ticket
        return Queued(recheck_after if is_head else None, recheck_after if hold.is_spent else None)

    def _dequeue(self, ticket: Ticket) -> None:
        queue, ticket.queue = ticket.queue, None
        if queue is None:
            return
        del queue[ticket]
        if queue:
            self._wake_head(ticket.held_by)
        else:
            del self._queues[ticket.held_by]

    def _wake_head(self, allowance: Allowance | None) -> None:
        if allowance in self._queues:
            next(iter(self._queues[allowance])).wake()

    def _enrol(self, ticket: Ticket, allowances: list[Allowance]) -> None:
        for allowance in allowances:
            if ticket not in allowance.in_flight:
                allowance.in_flight[ticket] = self._in_flight[ticket].at
                ticket.allowances.append(allowance)
