"""Records that a request with an idempotency key has finished, and stores its response."""

from functools import partial

from comporta.dialects.writing import Header
from comporta.engine.deciding.decisions import Background
from comporta.engine.deciding.reservations import Reservation
from comporta.engine.exchange import shelf
from comporta.engine.exchange.claims import Claim
from comporta.engine.exchange.response_memory import ResponseCopy
from comporta.errors import StoreUnavailable
from comporta.flow import Flow
from comporta.operations import Change, Get, Reply

_MOST_TRIES = 3  # at the pieces of one response. It is then given up, and a repeat gets 410.


class Finishing:
    def __init__(
        self,
        claim: Claim,
        now: float,
        whole: bool,
        status: int,
        headers: list[Header],
        copy: ResponseCopy | None,
        background: Background,
    ) -> None:
        """`whole` says whether all of the request's body was seen. With no `copy`, no response is stored."""
        assert claim.lease
        self._claim, self._lease, self._copy, self._background = claim, claim.lease, copy, background
        response = shelf.NewResponse(claim.subject, claim.lease.owner, headers, copy, now) if copy else None
        if copy and response and response.size and not copy.grow_to(response.size):
            response = None
        self._response, self._expires_at = response, claim.kept_until(now)
        self._change = claim.finish(now, whole, status, headers, response)
        self._tries = 0

    def carry_out(self, reservation: Reservation) -> Flow[None]:
        """If the store fails, the caller still gets its answer, and the rest is done in the background."""
        if not (self._response and self._response.size):
            self._release_memory()
            for reply in (yield from reservation.apply([self._change], [self._lease])):
                self._make_room(reply)
            return
        is_done = False
        try:
            if not reservation.in_background:
                yield from self._finish_large()
                is_done = True
        except StoreUnavailable:
            reservation.leave_to_background()
        finally:
            if not is_done:
                self._background.later(self._finish_large_again, droppable=False)

    def _finish_large(self) -> Flow[None]:
        """The lease is renewed until this ends, so a repeat is told to wait and never finds half of it."""
        assert self._response
        if self._tries < _MOST_TRIES:
            self._tries += 1
            yield self._response.writing_pieces(self._expires_at)
        reply = yield self._change
        self._background.forget(self._lease)
        self._release_memory()
        self._make_room(reply)

    def _finish_large_again(self) -> Flow[None]:
        yield Change([Get(self._claim.subject + "ping")])  # nothing large is sent to a store that is down
        yield from self._finish_large()

    def _release_memory(self) -> None:
        if self._copy:
            self._copy.release()

    def _make_room(self, reply: Reply) -> None:
        response, max_stored = self._response, self._claim.rules.max_stored
        if response is None or not reply.applied:
            return
        start = reply.seen[1]  # the count of shelved bytes follows the lease
        if shelf.begins_segment(start, response.room, max_stored):
            place = self._claim.subject, response.name, start, start + response.room
            self._background.later(partial(shelf.make_room, *place, max_stored, self._expires_at))
