"""One HTTP/1.1 connection to an upstream, parsed by llhttp.

General clients tidy paths and headers, or cannot tell whether a failed request was sent. The
gateway must do neither.
"""

import asyncio
from collections.abc import Callable
from typing import Any, cast

import httptools

from comporta.dialects.writing import Header
from comporta.engine.request import OutcomeLost, Refusal

MAX_RESPONSE_HEAD = 256 * 1024
_PAUSE_ABOVE = 256 * 1024


class Connection(asyncio.Protocol):
    transport: asyncio.Transport
    closed = False
    reused = False

    # Of the current request.
    status = 0
    complete = True
    sent_whole = False
    heard = False  # any byte of a response
    failure: Refusal | None = None
    quiet_for = 0.0  # seconds, as the pool's sweep counts them
    awaits_caller = False
    on_slow: Callable[[], None] | None = None

    _waiter: asyncio.Future[None] | None = None
    _writable: asyncio.Future[None] | None = None
    _paused = False

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)

    def start(self, data: bytes, is_head: bool, whole: bool) -> None:
        self.status, self.complete, self.heard, self.quiet_for = 0, False, False, 0.0
        self.headers: list[Header] = []
        self._chunks: list[bytes] = []
        self._buffered = self._head_size = 0
        self._is_head, self.sent_whole, self._keep_alive = is_head, whole, False
        self.transport.write(data)

    @property
    def reusable(self) -> bool:
        return self.complete and self.sent_whole and self._keep_alive and not self.closed

    @property
    def is_awaited(self) -> bool:
        """Whether it is the upstream that keeps us waiting."""
        return not self.awaits_caller and (self._waiter is not None or self._writable is not None)

    async def write(self, data: bytes) -> None:
        if not self.closed:
            self.quiet_for = 0
            self.transport.write(data)
            if self._writable:
                await self._writable

    def news(self) -> asyncio.Future[None]:
        """Wait for more of the response. Raises if there will be none."""
        if self.failure:
            raise self.failure
        self._waiter = self._loop.create_future()
        return self._waiter

    def take(self) -> bytes:
        chunks, self._chunks, self._buffered = self._chunks, [], 0
        if self._paused and not self.closed:
            self._paused = False
            self.transport.resume_reading()
        return b"".join(chunks)

    def fail(self, cause: str | Refusal) -> None:
        if not self.complete and self.failure is None:
            self.failure = (
                (OutcomeLost if self.sent_whole else Refusal)(cause) if isinstance(cause, str) else cause
            )
        self.abort()

    def abort(self) -> None:
        self.closed = True
        self.transport.abort()
        self.resume_writing()
        self._wake()

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if self.status and error is None and not self.closed and self._ends_by_closing():
            self.complete = True
        self.fail("upstream_unavailable")
        self._parser = cast(Any, None)  # it refers back to us

    def _ends_by_closing(self) -> bool:
        return not any(name in (b"content-length", b"transfer-encoding") for name, _ in self.headers)

    def pause_writing(self) -> None:
        self._writable = self._loop.create_future()

    def resume_writing(self) -> None:
        writable, self._writable = self._writable, None
        if writable and not writable.done():
            writable.set_result(None)

    def data_received(self, data: bytes) -> None:
        if self.complete:  # nobody asked, and it must not pass for the next caller's answer
            return self.abort()
        self.heard, self.quiet_for = True, 0
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.fail("upstream_unavailable")
        if self.status:
            if self._is_head:  # the parser is waiting for a body that will not come
                self._parser = httptools.HttpResponseParser(self)
            return self._wake()
        self._head_size += len(data)
        return self.fail("upstream_unavailable") if self._head_size > MAX_RESPONSE_HEAD else None

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a second response to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # trailers are dropped
            self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if not 100 <= status < 600:
            raise ValueError("not a status")
        if status < 200:
            self.headers = []
        else:
            # After a handler's exception, uvicorn closes without saying so.
            self.status, self._keep_alive = status, status != 500 and self._parser.should_keep_alive()
            self.complete = self._is_head

    def on_body(self, chunk: bytes) -> None:
        if self.complete:
            raise ValueError("a body in the answer to HEAD")
        self._chunks.append(chunk)
        self._buffered += len(chunk)
        if self._buffered > _PAUSE_ABOVE and not self._paused:
            self._paused = True
            self.transport.pause_reading()

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)
