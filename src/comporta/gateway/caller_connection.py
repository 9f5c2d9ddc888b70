"""One caller's connection. It serves requests one at a time, within bounds of time and memory.

A connection is in one of these states. `tick` enforces the timeouts. `idle`, `headers` and `body` are the
policy's settings under `timeouts`.

    State       Marked by               What happens                          Timeout
    waiting     none of the marks below No request has begun.                 `idle`, or `headers` at first
    in a head   `_parser.in_head`       A request's head is arriving.         `headers`
    serving     `handler`               A handler works on `incoming`.        `body`, while it awaits the body
    discarding  `_answered_early`       The request has its response, so the  LINGER_IDLE and LINGER_FOR
                                        rest of its body is read and dropped.
    closing     `_closing`              We have written our last byte, and    LINGER_IDLE and LINGER_FOR
                                        wait for the caller to close.
    gone        `gone`                  The socket is closed. A handler may   none
                                        still be finishing its work.

A request takes the connection from waiting through its head to serving. When the handler calls `finish`,
the connection goes back to waiting, or on to discarding or closing.

Three conditions may hold beside the state:

    `blocked`          The caller has not taken all that we wrote. No new request begins, and the timeout
                       `body` replaces the timeout of the state.
    `_reading_paused`  We hold as much input as we are willing to, so the socket is not being read.
    `_half_closed`     The caller will send nothing more, but it may still be waiting for its response.
"""

import asyncio
import socket
import struct
from http import HTTPStatus
from typing import Any, Protocol, cast

from comporta.dialects.writing import Header
from comporta.engine.context import Answer, Context
from comporta.engine.request import LINGER_FOR, LINGER_IDLE, Refusal, Request
from comporta.gate import Gate
from comporta.gateway.batching import MAX_BATCHED_BYTES, TurnBatch
from comporta.gateway.capacity import Connections
from comporta.gateway.driver import NOT_YET
from comporta.gateway.parsing import SLICE, Incoming, RequestParser
from comporta.policy.sections import Timeouts

# Reading pauses while more than this many bytes of a body wait for the handler.
_MAX_BUFFERED_BODY = 64 * 1024
# The seconds that `_probe_for_hang_up` waits for a TCP reset, which shows that the caller has hung up.
# That is enough for a nearby caller. A reset that comes later is noticed at a tick.
_LOCAL_RESET_AFTER = 0.005
# With this value of SO_LINGER (on, for 0 seconds), closing a socket sends a TCP reset.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {
    status: b"HTTP/1.1 %d %b" % (status, _PHRASES.get(status, b"")) for status in range(100, 600)
}


class Handler(Protocol):
    """The work on one request. A handler must call the connection's `finish` when it is done."""

    def wake(self) -> None:
        """Start the work, or continue it because something may have changed on the connection."""


class Service(Protocol):
    """What the gateway does with requests. `Proxy` forwards them, and `Decider` only decides on them."""

    gate: Gate

    def handle(self, caller: "CallerConnection") -> Handler:
        """Make the handler for the request in `caller.incoming`."""

    def deliverable(self, answer: Answer, target: bytes) -> Answer:
        """Put a refusal into a form that the caller or the front proxy can handle.

        `target` is the URL in the request line that the gateway received.
        """


class ServerState(Protocol):
    """What all connections of one `Server` share."""

    service: Service
    connections: "Connections[CallerConnection]"
    loop: asyncio.AbstractEventLoop
    batch: TurnBatch
    now: float  # the server's own clock, in seconds, which moves only at a tick
    date_header: bytes  # the whole Date line for a response
    stopping: bool


class CallerConnection(asyncio.Protocol):
    """Parses a caller's requests, gives each to a handler, and writes what the handler responds."""

    transport: asyncio.Transport
    peer: str  # the IP address at the other end
    incoming: Incoming  # the request that is being served, or else the last one that was

    def __init__(self, server: ServerState) -> None:
        # The defaults are set here because attributes with a default on the class are slower to access.
        self.server = server
        # Whether the peer may ask `--decide` about requests. Only a trusted proxy or this machine may.
        self.may_ask = False
        self.gone = False
        self._closing = False
        self._has_had_request = False

        # The current request.
        self.handler: Handler | None = None
        self.cut_short = False  # The server is stopping, and can wait no longer for the request.
        self.responded = False  # The head of the final response has been written.
        self._response_is_chunked = False
        self._awaits_body = False  # The handler has asked for more of the body than has arrived.
        self._sent_continue = False
        self._answered_early: Incoming | None = None  # a request whose handler left some of its body unread

        # Input. A large read becomes a memoryview, so that slicing it for the parser copies nothing.
        self._unparsed: bytes | memoryview = b""
        self._reading_paused = False
        self._half_closed = False
        self._has_probed = False

        # Output.
        self.blocked = False
        self._unwritten = b""  # bytes that wait for the server's batch of writes
        self._backlog_size = 0  # how many bytes the caller had yet to take at the last tick
        self._sent_ahead = 0  # how many bytes of the next write `_probe_for_hang_up` has sent already

        # Instants on the server's clock, from which the timeouts count.
        self._heard_at = server.now
        self._waiting_since = server.now
        self._blocked_at = server.now

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # With a limit of 0, the loop calls `pause_writing` as soon as one byte cannot be sent.
        self.transport.set_write_buffer_limits(0)
        address = transport.get_extra_info("peername")
        self.peer = address[0] if address else ""
        self._parser = RequestParser(self.peer)
        self.server.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.gone = True
        self.blocked = False
        self._unparsed = b""
        # A handler that is still reading the body gets this refusal from `read_body`.
        self._parser.fail(Refusal("incomplete_body"))
        if self.handler:
            self.handler.wake()  # The connection stays counted until the handler calls `finish`.
        else:
            self.server.connections.remove(self)

    # Reading requests.

    def data_received(self, data: bytes) -> None:
        """Keep the bytes for `_advance`, which parses them after the loop has read every ready socket."""
        self._heard_at = self.server.now
        # Bytes after the last request are dropped, unless they may be a WebSocket's frames.
        if self._parser.ended and not self._may_become_websocket():
            return
        if self._unparsed or len(data) > SLICE:
            self._unparsed = memoryview(b"".join((self._unparsed, data)) if self._unparsed else data)
            # More than one slice for the parser may be waiting now. Without a pause, the loop could read
            # megabytes here before another connection had its turn.
            self._pause_reading()
        else:
            self._unparsed = data
        self.server.batch.add_work(self._advance)

    def _advance(self) -> None:
        """Do whatever has become possible. This runs after each read, so its steps are inline for speed."""
        if self.gone:
            return
        parser = self._parser

        # 1. Parse the input, unless the handler is behind with the body.
        if self._unparsed and not (self.handler and self.incoming.buffered > _MAX_BUFFERED_BODY):
            self._parse_input()

        # 2. Continue the current request, or turn to whatever follows it.
        if self.handler:
            self.handler.wake()
        elif not (self._closing or self.blocked):
            if parser.waiting:  # These are the requests that have a whole head, and no handler yet.
                self._begin_request(parser.waiting.popleft())
            elif parser.fault:  # The next head was bad, and this is its refusal.
                self.refuse(parser.fault)
            elif parser.ended:  # No more requests will come.
                self.close()
        if self._half_closed and not self._unparsed:
            self._handle_end_of_input()

        # 3. Read from the socket only while nothing that we have read is still waiting.
        if parser.waiting or (self.handler and self.incoming.buffered > _MAX_BUFFERED_BODY):
            self._pause_reading()
        elif self._unparsed:
            self._pause_reading()
            if not parser.ended:
                self.server.batch.add_work(self._advance)
        elif self._reading_paused and not self.transport.is_closing():
            self._reading_paused = False
            self.transport.resume_reading()

    def _parse_input(self) -> None:
        """Feed the parser slice by slice, and stop once a request is waiting to be served."""
        parser = self._parser
        unparsed = self._unparsed
        was_in_head = parser.in_head
        while unparsed and not parser.waiting and not parser.ended:
            after_handshake = parser.feed(unparsed[:SLICE])
            unparsed = unparsed[SLICE:]
            if after_handshake:  # These bytes are a WebSocket's frames, which the parser hands back.
                unparsed = after_handshake + unparsed

        # The first head is timed from when the caller connected, and each later head from its first byte.
        if parser.in_head and not was_in_head and self._has_had_request:
            self._waiting_since = self.server.now
        # Once the parser has ended, the bytes that are left are kept only if they may be WebSocket frames.
        keeps_rest = unparsed and (not parser.ended or self._may_become_websocket())
        self._unparsed = unparsed if keeps_rest else b""

    def _pause_reading(self) -> None:
        if not self._reading_paused and not self.transport.is_closing():
            self._reading_paused = True
            self.transport.pause_reading()

    def _begin_request(self, incoming: Incoming) -> None:
        """Forget the last request, and start a handler for this one."""
        self.incoming = incoming
        self._has_had_request = True
        self._answered_early = None
        self.responded = False
        self._sent_continue = False
        self._awaits_body = False
        self.server.connections.note_busy(self)
        self.handler = self.server.service.handle(self)
        self.handler.wake()

    def _newest_unfinished_request(self) -> Incoming | None:
        if self._parser.waiting:
            return self._parser.waiting[-1]
        return self.incoming if self.handler else None

    def _may_become_websocket(self) -> bool:
        newest = self._newest_unfinished_request()
        return newest is not None and newest.websocket

    def read_body(self) -> Any:
        """Returns the body's next `(chunk, has_more)`, or NOT_YET. Raises a Refusal if the body broke off."""
        incoming = self.incoming
        if incoming.failure:
            raise incoming.failure
        if incoming.chunks or incoming.complete:
            chunk = b"".join(incoming.chunks)
            incoming.chunks = []
            incoming.buffered = 0
            self._awaits_body = False
            if self._reading_paused:  # The buffer is empty now, so `_advance` may resume reading.
                self.server.batch.add_work(self._advance)
            return chunk, not incoming.complete
        return self._await_body()

    def peek_body(self) -> Any:
        """Returns the whole of a small body and leaves it for `read_body`. See `Request.peek_body`."""
        incoming = self.incoming
        if not (incoming.complete or incoming.failure):
            return self._await_body()
        self._awaits_body = False
        return None if incoming.failure else b"".join(incoming.chunks)

    def _await_body(self) -> object:
        # The handler starts to wait here. So the body's timeout starts, and the caller is asked for the body.
        if not self._awaits_body:
            self._awaits_body = True
            self._heard_at = self.server.now
            if self._caller_awaits_continue() and not self.responded:
                self._sent_continue = True
                self.send_interim(100, [])
        return NOT_YET

    def _caller_awaits_continue(self) -> bool:
        """Whether the caller holds its body back until we send `100 Continue`."""
        return (
            not self._sent_continue
            and self.incoming.request.headers.get(b"expect", b"").lower() == b"100-continue"
        )

    def take_websocket_data(self) -> bytes:
        """Returns the bytes that have arrived after a WebSocket's handshake and have not been taken yet."""
        data, self._unparsed = self._unparsed, b""
        if data:
            self.server.batch.add_work(self._advance)
        return bytes(data)

    # Telling a half-close from a hang-up.

    def eof_received(self) -> bool:
        """Returns whether to keep the socket open for writing.

        A caller may close its sending half after a request, and still await the response (RFC 9112, 9.6).
        """
        if self._closing or self._may_become_websocket():
            return False
        self._half_closed = True
        self.server.batch.add_work(self._advance)
        return True

    def _handle_end_of_input(self) -> None:
        """Called once the caller has closed its sending half, and all of its bytes have been parsed."""
        self._parser.ended = True
        newest = self._newest_unfinished_request()
        # Only a whole HTTP request can still be answered. Anything else would need more from the caller.
        if newest is None or not newest.complete or newest.websocket:
            self._flush()
            self.transport.close()
        elif self.handler and not self._has_probed:
            self._probe_for_hang_up()

    def _probe_for_hang_up(self) -> None:
        """Send one byte to learn whether the caller is still there.

        A hang-up and a half-close look the same to a reader. But only a socket that is fully closed answers
        data with a TCP reset. The byte is chosen so that it does no harm to a caller that still listens.
        """
        self._has_probed = True
        if not self.responded:
            self.write(b"H")  # Every response starts with "HTTP", so this is its first byte, sent early.
            self._sent_ahead = 1
        elif self._response_is_chunked:
            self.write(b"0")  # This becomes a leading zero in the next chunk's size.
        elif self.incoming.version == b"1.0":
            # An HTTP/1.0 body has no place for an extra byte. A silent stream might never reveal a hang-up
            # either, so the caller is taken to have hung up.
            self.transport.close()
        self._flush()
        self._abort_if_reset()
        self.server.loop.call_later(_LOCAL_RESET_AFTER, self._abort_if_reset)

    def _abort_if_reset(self) -> None:
        """Look for a TCP reset. The event loop would miss one, because it stops reading at a half-close."""
        if not self.transport.is_closing():
            caller_socket = self.transport.get_extra_info("socket")
            if caller_socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self.transport.abort()

    # Writing responses.

    def write(self, data: bytes) -> None:
        """Send raw bytes. A small write waits for the batch, unless another write is waiting already."""
        if self._sent_ahead:  # The probe for a hang-up has sent the first byte of this response already.
            data = data[self._sent_ahead :]
            self._sent_ahead = 0
        if self._unwritten or len(data) > MAX_BATCHED_BYTES:
            self._unwritten += data
            self._flush()
        else:
            self._unwritten = data
            self.server.batch.add_write(self._flush)

    def _flush(self) -> None:
        data, self._unwritten = self._unwritten, b""
        if data and not self.transport.is_closing():
            self.transport.write(data)

    def send_interim(self, status: int, headers: list[Header]) -> None:
        """Send a 1xx response. A caller on HTTP/1.0 would not understand one, so it gets nothing."""
        if self.incoming.version == b"1.1":
            self.write(b"\r\n".join([_STATUS_LINES[status], *map(b": ".join, headers), b"\r\n"]))

    def start_response(
        self, status: int, headers: list[Header], chunk: bytes, is_last: bool, is_sized: bool
    ) -> None:
        """Send the head of the final response, with the first chunk of its body.

        `is_sized` says that the headers give the body's length, or that the response can have no body.
        """
        incoming = self.incoming
        self.responded = True
        lines = [_STATUS_LINES[status], *map(b": ".join, headers), self.server.date_header]
        self._response_is_chunked = not is_sized and incoming.version == b"1.1"
        if self._response_is_chunked:
            lines.append(b"transfer-encoding: chunked")
            chunk = as_chunk(chunk, is_last)
        # A caller that got no `100 Continue` may never send its body, so no request can safely follow.
        if self.server.stopping or (not incoming.complete and self._caller_awaits_continue()):
            incoming.keep_alive = False
        if not incoming.keep_alive:
            lines.append(b"connection: close")
        lines += (b"", chunk)  # The empty line ends the head.
        self.write(b"\r\n".join(lines))

    def send_body(self, chunk: bytes, is_last: bool) -> None:
        """Send a further chunk of the response that `start_response` began."""
        data = as_chunk(chunk, is_last) if self._response_is_chunked else chunk
        if data:
            self.write(data)

    def send_answer(self, answer: Answer) -> None:
        """Send an answer of Comporta's own. If a response has begun already, break it off instead."""
        if self.responded:
            self._break_off_response()
        else:
            body = b"" if self.incoming.request.method == "HEAD" else answer.body
            self.start_response(answer.status, answer.headers, body, is_last=True, is_sized=True)

    def _break_off_response(self) -> None:
        """Make sure that the caller cannot take the unfinished response for a whole one."""
        self.incoming.keep_alive = False
        if self.incoming.version == b"1.0" and not self.transport.is_closing():
            # In HTTP/1.0 a plain close marks the end of the body, so only a reset shows the failure.
            caller_socket = self.transport.get_extra_info("socket")
            caller_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self.abort()

    def refuse(self, refusal: Refusal, uncounted: Request | None = None) -> None:
        """Send a refusal and close. This is for a request with no `Admission`, such as a malformed request.

        A handler passes its request as `uncounted` if the engine has not seen that request.
        """
        if self.handler and self.responded:  # A response has begun, so no refusal can be sent in its place.
            self.transport.abort()
            return
        answer = self._answer_for(refusal, uncounted)
        # With `--decide`, the front proxy may need the refusal in another form.
        status, headers, body, _ = self.server.service.deliverable(answer, self._parser.target)
        lines = [_STATUS_LINES[status], self.server.date_header, *map(b": ".join, headers)]
        self.write(b"\r\n".join([*lines, b"connection: close", b"", body]))
        self.close()

    def _answer_for(self, refusal: Refusal, uncounted: Request | None) -> Answer:
        """Write a refusal in the policy's dialect, for a request that has been matched to no route."""
        engine = self.server.service.gate.engine
        # Without a request, a blank one stands in. It has only the peer's address.
        request = uncounted or Request("", "", None, b"", {}, self.peer)
        # The `refused` hooks count refusals. They are skipped if the engine may have counted this request
        # already, so that no request counts twice.
        may_be_counted = self.handler and not uncounted
        context = Context(
            policy=engine.policy,
            now=engine.now,
            on_refusal=[] if may_be_counted else engine.hooks.refused,
            request=request,
            origin=engine.origins.of(request),
            route=engine.policy.routes.fallback,
            arguments=[],
        )
        return context.refuse(refusal)

    def pause_writing(self) -> None:
        self.blocked = True
        self._blocked_at = self.server.now
        self.server.connections.note_busy(self)

    def resume_writing(self) -> None:
        self.blocked = False
        if not self.handler:
            self._note_idle()
        self.server.batch.add_work(self._advance)

    # Ending a request or the connection.

    def finish(self) -> None:
        """The handler calls this when it is done with the current request."""
        incoming = self.incoming
        self.handler = None
        if self.gone:
            self.server.connections.remove(self)
            return
        # The handler has left some of the body unread, so the rest of the body is dropped.
        if not incoming.complete or incoming.chunks:
            incoming.body_is_wanted = False
            incoming.chunks = []
            self._answered_early = incoming
            self._heard_at = self.server.now
        if not self.blocked:
            self._note_idle()
        # Another request may follow only if this one allowed that and got a response.
        if not (incoming.keep_alive and self.responded) or self.server.stopping:
            self.close()
        if self._reading_paused or self._parser.ended or self._parser.waiting:
            # The next request waits for the batch, so that other connections have their turn first.
            self.server.batch.add_work(self._advance)

    def _note_idle(self) -> None:
        self._waiting_since = self._heard_at = self.server.now
        self.server.connections.note_idle(self)

    def close(self) -> None:
        """Send what is left and close our sending half. Whatever the caller still sends is read and dropped.

        Closing the whole socket with unread data would send a reset, which could erase our response.
        """
        if self._closing or self.transport.is_closing():
            return
        self._closing = True
        self._unparsed = b""
        self._waiting_since = self._heard_at = self.server.now  # The wait for the caller to close starts now.
        # Parsing stops, and the requests that have not begun are dropped.
        self._parser.fail(Refusal("incomplete_body"))
        self._parser.waiting.clear()
        self._flush()
        if not self.transport.is_closing():
            self.transport.write_eof()

    def abort(self) -> None:
        """Close the socket at once, without waiting for the caller to take what we wrote."""
        self._flush()
        self.transport.abort()

    def cut_request_short(self) -> None:
        """Tell the handler, if there is one, that the server is stopping and can wait no longer."""
        if self.handler:
            self.cut_short = True
            self._parser.fail(Refusal("shutting_down"))
            self.handler.wake()

    def close_if_idle(self) -> None:
        if not (self.handler or self.blocked or self._closing or self._unwritten or self._unparsed):
            self.transport.close()

    # Timeouts.

    def tick(self, now: float, timeouts: Timeouts) -> None:
        """Enforce the timeout of the current state. The module's docstring lists the states."""
        if self._half_closed:
            self._abort_if_reset()
        if self.blocked:
            self._abort_if_caller_takes_nothing(now, timeouts.body)
        elif self.handler:
            if self._awaits_body and now - self._heard_at > timeouts.body:
                self._give_up_on_slow_caller()
            elif self.incoming.websocket:
                self.handler.wake()  # A WebSocket's handler checks its own timeouts whenever it wakes.
        elif self._closing or (self._answered_early and not self._answered_early.complete):
            # Input is only being dropped. That ends once the caller falls silent, or has gone on too long.
            if now - self._heard_at >= LINGER_IDLE or now - self._waiting_since > LINGER_FOR:
                self.transport.close()
        elif self._parser.in_head:
            if now - self._waiting_since > timeouts.headers:
                self._give_up_on_slow_caller()
        else:
            # No request has begun. A new connection has only as long as its first head may take.
            timeout = timeouts.idle if self._has_had_request else timeouts.headers
            if now - self._waiting_since > timeout:
                self.transport.close()

    def _abort_if_caller_takes_nothing(self, now: float, timeout: float) -> None:
        """Abort once the number of unsent bytes has stayed the same for `timeout` seconds."""
        backlog_size = self.transport.get_write_buffer_size()
        if backlog_size != self._backlog_size:
            self._backlog_size = backlog_size
            self._blocked_at = now
        if now - self._blocked_at > timeout:
            self.transport.abort()

    def _give_up_on_slow_caller(self) -> None:
        self._awaits_body = False
        self._parser.fail(Refusal("caller_too_slow"))
        self._advance()


def as_chunk(data: bytes, is_last: bool) -> bytes:
    """Frame `data` for the chunked transfer coding. Empty data gets no chunk, as that would end the body."""
    chunk = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
    return chunk + b"0\r\n\r\n" if is_last else chunk
