"""uvicorn's HTTP protocol, with the bounds that a server on the open internet needs."""

import asyncio
import weakref
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from comporta.dialects.causes import CAUSES
from comporta.engine.request import LINGER_FOR, LINGER_IDLE
from comporta.policy import Policy

MAX_HEAD = 64 * 1024
_TICK = 0.25

_swept_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


class _Trailers(list[tuple[bytes, bytes]]):
    """Drops them. uvicorn would add them to the headers, after the gate has read those."""

    def append(self, header: tuple[bytes, bytes]) -> None:
        pass


_TRAILERS = _Trailers()


class _HeadTooLarge(Exception):
    pass


class BoundedProtocol(HttpToolsProtocol):
    _awaits_head = True
    _awaits_body = False
    _refused = False
    _unparsed = 0  # bytes since the parser last gave us anything
    _waited = 0.0  # for the head, or for the end of a body that nobody wants
    _stalled = 0.0  # for the caller to take what we sent

    @property
    def _policy(self) -> Policy:
        app: Any = self.app
        policy: Policy = app.gate.policy
        return policy

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.loop not in _swept_loops:
            _swept_loops.add(self.loop)
            _sweep(self.loop, self.connections)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self._unparsed += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._refuse(
                "headers_too_large" if isinstance(error.__context__, _HeadTooLarge) else "malformed_request"
            )
        else:
            if self._unparsed > MAX_HEAD:
                self._refuse("headers_too_large")

    def on_message_begin(self) -> None:
        self._unset_keepalive_if_required()
        self._awaits_head, self._waited = True, 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if len(self.url) + sum([len(name) + len(value) + 4 for name, value in self.headers]) > MAX_HEAD:
            raise _HeadTooLarge
        self._awaits_head, self._awaits_body, self._unparsed, self._waited = False, True, 0, 0
        super().on_headers_complete()
        if not self.parser.should_upgrade():
            self.headers = _TRAILERS

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._awaits_body = False
        super().on_message_complete()

    def _should_upgrade(self) -> bool:
        return True  # uvicorn starts no request until `_upgrade` has had a look

    def _upgrade(self, rest: bytes) -> None:
        if self.cycle and not self.cycle.response_complete:
            return self._refuse("malformed_request")
        method = self.parser.get_method()
        if self._get_upgrade() == b"websocket" and method == b"GET":
            return self.handle_websocket_upgrade()
        if method == b"CONNECT":
            return self._refuse("malformed_request")
        # Java offers h2c on every request, and the parser stops short of the body. Read it again without.
        lines = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        return self.data_received(b"\r\n".join(lines) + b"\r\n\r\n" + rest)

    def _refuse(self, cause: str) -> None:
        self._refused, cycle = True, self.cycle
        if cycle and not cycle.response_complete:
            if not self._awaits_body:  # the fault is in a later request: answer this one, and close
                cycle.keep_alive = False
                return
            if self.pipeline:  # an answer now would pass for that of an earlier request
                self.transport.close()
                return
            cycle.disconnected = True
            cycle.message_event.set()
        if not (cycle and self._awaits_body and cycle.response_started):
            dialect = self._policy.dialect
            body = dialect.error_body(cause, (("limit", MAX_HEAD),))
            head = b"content-type: %b\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % (
                dialect.content_type,
                len(body),
            )
            self.transport.write(STATUS_LINE[CAUSES[cause].status] + head + body)
        self.flow.resume_reading()
        self.loop.call_later(LINGER_IDLE, self.transport.abort)
        if self.transport.can_write_eof():
            self.transport.write_eof()

    def tick(self) -> None:
        timeouts = self._policy.timeouts
        self._stalled = self._stalled + _TICK if self.flow.write_paused else 0
        if self._stalled > timeouts.body:
            self.transport.abort()
        if self._refused or (self.cycle and not self.cycle.response_complete):
            return
        if self._awaits_head or self._awaits_body:
            self._waited += _TICK
        if self._awaits_body and self._waited > LINGER_FOR:
            self.transport.close()
        elif self._awaits_head and self._waited > timeouts.headers:
            if self.scope is None:  # it never began a request
                self.transport.close()
            else:
                self._refuse("caller_too_slow")

    def resume_writing(self) -> None:
        self._stalled = 0
        super().resume_writing()


def _sweep(loop: asyncio.AbstractEventLoop, connections: set[Any]) -> None:
    loop.call_later(_TICK, _sweep, loop, connections)
    for connection in list(connections):
        if isinstance(connection, BoundedProtocol):
            connection.tick()
