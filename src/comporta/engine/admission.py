"""The result of `Engine.admit`, which is all that an edge gets from the engine."""

from typing import Self

from msgspec import structs

from comporta.bodies import Spool
from comporta.engine.context import Answer, Context
from comporta.engine.exchange.exchange import Exchange
from comporta.engine.exchange.whole_body import WholeBody
from comporta.engine.hooks import Hooks
from comporta.engine.idempotency.claims import Claim
from comporta.engine.limits.decisions import Background
from comporta.engine.request import Refusal
from comporta.stores.flows import Flow

__all__ = ["ADMISSION", "Admission", "Answer"]

ADMISSION = "comporta.admission"  # the key under which the ASGI scope and the WSGI environ carry it


class Admission(Context):
    # If there is an answer, the edge sends it and does not call the application.
    answer: Answer | None = None
    # There is an exchange if the request's body or the application's answer matters. A limit that is written
    # beside a view can start an exchange later, so an edge reads this field again when the answer begins.
    exchange: Exchange | None = None
    # Whether the edge must drop the body of the application's answer. A CORS preflight passes with no
    # credentials, and a handler that takes it for a GET could answer with private data.
    withholds_body: bool = False
    # A limit beside the code has refused, and the application's answer comes from its handler for 429. The
    # edge then sends that answer as the refusal.
    has_refusal_page: bool = False

    def __deepcopy__(self, memo: object) -> Self:
        """A middleware may copy the ASGI scope, as hypercorn's proxy fix does. The request is the same."""
        return self

    @property
    def case(self) -> str | None:
        """A case that the body has chosen is known only to the exchange."""
        return self.exchange.case if self.exchange else super().case

    def start_exchange(
        self,
        background: Background,
        spool: Spool,
        hooks: Hooks,
        claim: Claim | None = None,
        checked: WholeBody | None = None,
    ) -> Exchange:
        # The exchange gets a copy of this admission. If the admission and the exchange held each other, only
        # the garbage collector could free them.
        self.exchange = Exchange(structs.replace(self), claim, checked, background, spool, hooks)
        return self.exchange

    def answered(self, answer: Answer) -> Self:
        self.answer, self.exchange = answer, None
        return self

    def refused(self, refusal: Refusal) -> Self:
        return self.answered(self.refuse(refusal))

    def interrupt(self, refusal: Refusal | None) -> Flow[Answer]:
        """The answer to send when the application gives none. With no `refusal`, the application failed."""
        if self.exchange:
            return (yield from self.exchange.interrupt(refusal))
        return self.refuse(refusal or Refusal("application_error"))

    def close(self) -> None:
        """Every edge calls this last. Whatever the request still holds is given back in the background."""
        if self.exchange:
            self.exchange.close()
