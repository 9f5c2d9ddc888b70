"""The life of one call: wait for a slot, send, decide, and perhaps go round again.

`Core.steps` does no I/O. It yields what to do next, and a driver in `drivers.py` does it.
"""

import logging
from collections.abc import Callable, Generator
from datetime import UTC, datetime
from enum import Enum, auto
from itertools import count
from threading import Lock
from typing import NamedTuple

from comporta.client.bodies import Body
from comporta.client.errors import BodyNotRepeatable, QuotaExhausted
from comporta.client.exchange import Failure, Reply
from comporta.client.idempotency import IDEMPOTENT_METHODS, IdempotencyKey
from comporta.client.options import Settings, Wait
from comporta.client.pacer import Pacer, Ticket
from comporta.client.recent import Recent
from comporta.client.retries import Retries
from comporta.client.target import Target
from comporta.dialects.reading_errors import ApiError

MOST_PACERS = 256

logger = logging.getLogger("comporta.client")


class Call(NamedTuple):
    target: Target
    idempotency_key: IdempotencyKey | None
    body: Body


class Step(Enum):
    SEND = auto()  # make one attempt, and answer with its outcome
    DISCARD = auto()  # that outcome is not for the caller, so free its connection


class Sleep(NamedTuple):
    """Sleep until woken, or for this long if that is sooner."""

    wake_after: float | None


Steps = Generator[Step | Sleep, Reply | Failure | None, None]


class Core:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.clock = settings.clock
        self._lock = Lock()
        self._pacers: Recent[tuple[str, int], Pacer] = Recent(lambda: Pacer(settings), MOST_PACERS)

    def steps(self, call: Call, wake: Callable[[], None]) -> Steps:
        """Ends when the latest outcome is the one for the caller. Closing it gives back its slot."""
        target, idempotency_key, body = call
        with self._lock:
            pacer = self._pacers[target.host, target.credential]
        retries = Retries(self.settings)
        set_by_caller = idempotency_key is not None and idempotency_key.set_by_caller
        for attempt in count(1):
            ticket = Ticket(target, wake, may_be_replayed=set_by_caller or attempt > 1)
            outcome: Reply | Failure = Failure.MAY_HAVE_RUN
            try:
                yield from self._wait_for_slot(pacer, ticket, attempt)
                outcome = (yield Step.SEND) or outcome
            finally:
                pacer.release(ticket, outcome)

            reply = outcome if isinstance(outcome, Reply) else None
            if reply and idempotency_key and reply.echoed_idempotency_key == idempotency_key.value:
                pacer.note_echo(target)
            if reply and not reply.error:
                return
            deduplicated = idempotency_key is not None and (
                self.settings.server_deduplicates or set_by_caller or pacer.has_echoed(target)
            )
            retry_after = retries.retry_after(outcome, deduplicated or target.method in IDEMPOTENT_METHODS)
            if retry_after is None:
                return
            error = reply.error if reply else None
            if not retries.spend(retry_after):
                if reply and reply.throttled and error:
                    raise self._exhausted(error, retry_after)
                return
            # With no connection, nothing of the body was read.
            if outcome is not Failure.NOT_SENT and not body.rewind():
                raise BodyNotRepeatable(error)
            status, code = (error.status, error.code) if error else (None, None)
            resume_at = self.clock.now() + retry_after
            self._announce(Wait("retry", retry_after, target.host, target.pattern, attempt + 1, status, code))
            yield Step.DISCARD
            while (wake_after := resume_at - self.clock.now()) > 0:
                yield Sleep(wake_after)

    def _wait_for_slot(self, pacer: Pacer, ticket: Ticket, attempt: int) -> Steps:
        target = ticket.target
        announced_until = None
        while (answer := pacer.admit(ticket)) is not None:
            if isinstance(answer, ApiError):
                raise self._exhausted(answer, answer.retry_after or 0)
            now = self.clock.now()
            # A waiter may be woken several times in what is, to its caller, one wait.
            if answer.reset_after is not None and (announced_until is None or now >= announced_until):
                announced_until = now + answer.reset_after
                self._announce(Wait("pacing", answer.reset_after, target.host, target.pattern, attempt))
            elif announced_until is None:
                announced_until = now
                self._announce(Wait("queue", 0, target.host, target.pattern, attempt))
            yield Sleep(answer.wake_after)

    def _exhausted(self, error: ApiError, retry_after: float) -> QuotaExhausted:
        return QuotaExhausted(error, datetime.fromtimestamp(self.clock.wall_time() + retry_after, UTC))

    def _announce(self, wait: Wait) -> None:
        if wait.reason == "queue":
            logger.debug("%s at %s waits for requests in flight", wait.route, wait.host)
        elif wait.reason == "pacing":
            logger.info("%s at %s waits %.2f s for its limit", wait.route, wait.host, wait.resume_after)
        else:
            logger.info(
                "%s at %s waits %.2f s for attempt %d after %s",
                *(wait.route, wait.host, wait.resume_after, wait.attempt, wait.status or "no response"),
            )
        if self.settings.on_wait:
            self.settings.on_wait(wait)
