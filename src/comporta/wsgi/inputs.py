"""The request's body under WSGI: as it comes from the server, and as the application reads it."""

import io
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from wsgiref.types import WSGIEnvironment

from comporta.engine.exchange.exchange import Exchange
from comporta.engine.request import LINGER_FOR, LINGER_IDLE, Refusal
from comporta.stores import Store
from comporta.stores.flows import run
from comporta.wsgi.environ import is_granian

_CHUNK = 256 * 1024
_MOST_DIGITS = 64  # `int` raises an error for a text with thousands of digits.


class CallerInput:
    """The body as it comes from the server."""

    def __init__(self, environ: WSGIEnvironment) -> None:
        self._read: Callable[[int], bytes] = environ["wsgi.input"].read
        self._socket = environ.get("gunicorn.socket")
        self._bytes_left: int | None = None  # None if the length is unknown. An empty read is then the end.

        length = environ.get("CONTENT_LENGTH") or ""
        if length.isdecimal() and len(length) < _MOST_DIGITS:
            self._bytes_left = int(length)
        elif environ.get("wsgi.input_terminated") or is_granian(environ):
            pass  # The server ends the stream where the body ends, so no length is needed.
        elif "uwsgi.version" in environ and "HTTP_TRANSFER_ENCODING" in environ:
            # uWSGI leaves `wsgi.input` empty for a chunked body, and has its own function to read that.
            self._read = lambda _: sys.modules["uwsgi"].chunked_read()
        else:  # Nothing tells where a body would end, so a read could wait for ever.
            self._bytes_left = 0

    def read(self) -> tuple[bytes, bool]:
        """The next chunk, and whether more may follow."""
        if self._bytes_left == 0:
            return b"", False
        try:
            chunk = self._read(min(self._bytes_left or _CHUNK, _CHUNK))
        except Exception as error:  # Each server has errors of its own for a body that breaks off.
            self._bytes_left = 0
            cause = "caller_too_slow" if isinstance(error, TimeoutError) else "incomplete_body"
            raise Refusal(cause) from error
        if not chunk:
            self._bytes_left = 0
        elif self._bytes_left is not None:
            self._bytes_left -= len(chunk)
        return chunk, self._bytes_left != 0

    def linger(self) -> None:
        """Reads and drops the body for a while. Many clients read no answer until their body is sent."""
        if self._bytes_left == 0 or self._socket is None:  # Without gunicorn's socket, a read has no timeout.
            return
        stops_at = time.monotonic() + LINGER_FOR
        usual_timeout = self._socket.gettimeout()
        with suppress(Refusal, OSError):
            self._socket.settimeout(LINGER_IDLE)
            try:
                more = True
                while more and time.monotonic() < stops_at:
                    _, more = self.read()
            finally:
                self._socket.settimeout(usual_timeout)


def peek_body(environ: WSGIEnvironment) -> bytes | None:
    """See `Request.peek_body`. The body is put back as a new `wsgi.input`."""
    server_input = environ["wsgi.input"]
    # A test client may count on its own stream being the one in use.
    if isinstance(server_input, io.BytesIO):
        return server_input.getvalue()[server_input.tell() :]
    # A stream with no length may still hold a body, such as one that middleware has decompressed.
    if not environ.get("CONTENT_LENGTH"):
        return None
    caller_input, body, more = CallerInput(environ), b"", True
    try:
        while more:
            chunk, more = caller_input.read()
            body += chunk
    except Refusal as refusal:
        environ["wsgi.input"] = BrokenInput(has_timed_out=refusal.cause == "caller_too_slow")
        return None
    environ["wsgi.input"] = io.BytesIO(body)
    return body


class BrokenInput(io.RawIOBase):
    """A body that broke off while it was being peeked at. It fails in the same way for the next reader."""

    def __init__(self, has_timed_out: bool) -> None:
        self._error = TimeoutError if has_timed_out else OSError

    def readinto(self, buffer: Any) -> int:
        raise self._error("The request's body broke off.")


class CheckedInput(io.RawIOBase):
    """The body as the application reads it. Each chunk has passed the exchange's checks."""

    def __init__(self, exchange: Exchange, store: Store) -> None:
        self._exchange, self._store = exchange, store
        self._chunk, self._more = memoryview(b""), True

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fills `buffer` from what is left of the current chunk, or from the next. 0 means the end."""
        while not self._chunk and self._more:
            try:
                chunk, self._more = run(self._exchange.next_chunk(), self._store)
            except Refusal as refusal:  # Frameworks expect an OSError from a body that breaks off.
                raise OSError(f"Comporta refused the body: {refusal.cause}") from None
            self._chunk = memoryview(chunk)
        size = min(len(buffer), len(self._chunk))
        buffer[:size] = self._chunk[:size]
        self._chunk = self._chunk[size:]
        return size
