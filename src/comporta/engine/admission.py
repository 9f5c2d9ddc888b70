"""What the edges get."""

from comporta.engine.context import Answer, Context
from comporta.engine.exchange.exchange import Exchange

__all__ = ["ADMISSION", "Admission", "Answer"]

ADMISSION = "comporta.admission"  # where the ASGI scope and the WSGI environ carry it


class Admission(Context, frozen=True):
    answer: Answer | None = None  # if set, the application is not called
    exchange: Exchange | None = None  # if set, the body or the outcome matters
    # A CORS preflight passes with no credentials, and a handler may take it for a GET.
    withholds_body: bool = False
