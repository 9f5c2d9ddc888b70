"""The transports, written once for httpx and httpx2, which share an interface but no classes."""

from collections.abc import AsyncIterator, Iterator
from functools import partial
from types import ModuleType
from typing import Any, Unpack

from comporta.client import idempotency
from comporta.client.bodies import Body
from comporta.client.core import Call, Core
from comporta.client.drivers import run, run_async
from comporta.client.exchange import (
    CLOSE_IDLE_AFTER,
    STATUSES_WITH_CODE,
    Failure,
    Reply,
    is_bad_certificate,
    is_json,
)
from comporta.client.options import Options, Settings
from comporta.client.target import Target
from comporta.dialects.reading_times import Headers

READ_AHEAD_BYTES = 64 * 1024
# A redirect, or a request object that is sent again, comes back with the idempotency key that we gave it.
# This extension keeps it from passing for the caller's own.
_OUR_IDEMPOTENCY_KEY = "comporta.idempotency_key"


class ReadAhead:
    """A response stream whose start can be read early and still reach the caller."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._rest: Any = None
        self.start = b""

    def fill(self) -> None:
        self._rest = iter(self._stream)
        while len(self.start) <= READ_AHEAD_BYTES and (chunk := next(self._rest, None)) is not None:
            self.start += chunk

    async def afill(self) -> None:
        self._rest = aiter(self._stream)
        while len(self.start) <= READ_AHEAD_BYTES and (chunk := await anext(self._rest, None)) is not None:
            self.start += chunk

    def __iter__(self) -> Iterator[bytes]:
        yield self.start
        yield from self._rest

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self.start
        async for chunk in self._rest:
            yield chunk

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()


def _is_worth_reading_ahead(status: int, headers: Headers) -> bool:
    """A transport is not told whether its caller streams, but nobody streams a small JSON document.

    Reading it here lets a connection that breaks after the headers be retried like any other.
    """
    length = headers.get("content-length", "")
    is_small = length.isdecimal() and int(length) <= READ_AHEAD_BYTES
    return (is_small or status in STATUSES_WITH_CODE) and is_json(headers)


class _StreamedBody(Body):
    """Neither library has a public way to the file behind `content=`.

    A stream that does not have the expected attributes counts as readable only once.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        if hasattr(stream, "fields"):
            super().__init__(field.file for field in stream.fields if hasattr(field, "file"))
        else:
            super().__init__([getattr(stream, "_stream", stream)])

    def rewind(self) -> bool:
        if not super().rewind():
            return False
        self._stream._is_stream_consumed = False  # httpx2 would refuse even a rewound file
        return True


class _Transport:
    _library: ModuleType
    _read_ahead: type[ReadAhead]

    def __init__(self, transport: Any, default: str, options: Options) -> None:
        self._core = Core(Settings(**options))
        # The cap is ours to keep: a request that queued again in the pool would hold its slot idle.
        limits = self._library.Limits(
            max_connections=None, max_keepalive_connections=20, keepalive_expiry=CLOSE_IDLE_AFTER
        )
        self._transport = transport or getattr(self._library, default)(limits=limits)

    def _prepare(self, request: Any) -> tuple[Call, Any]:
        url, headers = request.url, dict(request.headers.items())
        target = Target.of(
            request.method, url.netloc.decode(), url.path, headers, url.query.decode(), url.scheme
        )
        present = headers.get("idempotency-key")
        callers = None if present == request.extensions.get(_OUR_IDEMPOTENCY_KEY) else present
        idempotency_key = idempotency.idempotency_key_for(request.method, callers)
        in_memory = isinstance(request.stream, self._library.ByteStream)
        call = Call(target, idempotency_key, Body() if in_memory else _StreamedBody(request.stream))
        if idempotency_key is None or idempotency_key.set_by_caller:
            return call, request
        # The caller's request shows the idempotency key, but a copy is sent: another thread may be
        # sending the same object as a call of its own.
        copy = self._library.Request(
            request.method, url, headers=request.headers, stream=request.stream, extensions=request.extensions
        )
        if in_memory:
            copy.read()
        request.extensions[_OUR_IDEMPOTENCY_KEY] = idempotency_key.value
        copy.headers[idempotency.HEADER] = request.headers[idempotency.HEADER] = idempotency_key.value
        return call, copy

    def _reply(self, response: Any, headers: Headers) -> Reply:
        status, body = response.status_code, b""
        if status >= 400 and isinstance(response.stream, ReadAhead):
            try:
                # A second response undoes Content-Encoding and leaves the first unread for the caller.
                body = self._library.Response(
                    status, headers=response.headers, content=response.stream.start
                ).content
            except self._library.DecodingError:
                body = b""
        return Reply(status, headers, body, self._core.clock.wall_time())

    def _classify(self, error: Exception) -> Failure | None:
        library = self._library
        if isinstance(error, library.ConnectError | library.ConnectTimeout | library.PoolTimeout):
            return None if is_bad_certificate(error) else Failure.NOT_SENT
        if isinstance(error, library.TimeoutException | library.NetworkError | library.RemoteProtocolError):
            return Failure.MAY_HAVE_RUN
        return None


class SyncTransport(_Transport):
    def __init__(self, transport: Any = None, **options: Unpack[Options]) -> None:
        super().__init__(transport, "HTTPTransport", options)

    def handle_request(self, request: Any) -> Any:
        call, request = self._prepare(request)
        send = partial(self._send, request)
        return run(self._core, call, send, self._library.Response.close, self._classify)

    def close(self) -> None:
        self._transport.close()

    def _send(self, request: Any) -> tuple[Any, Reply]:
        response = self._transport.handle_request(request)
        headers = dict(response.headers.items())
        if _is_worth_reading_ahead(response.status_code, headers):
            response.stream = self._read_ahead(response.stream)
            try:
                response.stream.fill()
            except BaseException:
                response.close()
                raise
        return response, self._reply(response, headers)


class AsyncTransport(_Transport):
    def __init__(self, transport: Any = None, **options: Unpack[Options]) -> None:
        super().__init__(transport, "AsyncHTTPTransport", options)

    async def handle_async_request(self, request: Any) -> Any:
        call, request = self._prepare(request)
        send = partial(self._send, request)
        return await run_async(self._core, call, send, self._library.Response.aclose, self._classify)

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def _send(self, request: Any) -> tuple[Any, Reply]:
        response = await self._transport.handle_async_request(request)
        headers = dict(response.headers.items())
        if _is_worth_reading_ahead(response.status_code, headers):
            response.stream = self._read_ahead(response.stream)
            try:
                await response.stream.afill()
            except BaseException:
                await response.aclose()
                raise
        return response, self._reply(response, headers)
