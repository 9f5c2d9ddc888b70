"""Forwards one request to an upstream and its response to the caller. Both bodies are streamed.

The methods that return `Steps` are generators, which a `Driver` runs. A bare `yield` waits until something
changes on either connection. Each nested generator adds to the cost of every wake, so a step that never
waits is a plain method.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence

from comporta.engine.admission import Admission, Answer
from comporta.engine.cors import bodiless_headers
from comporta.engine.exchange.exchange import Exchange
from comporta.engine.request import CallerGone, OutcomeLost, Refusal, Request
from comporta.gate import Gate
from comporta.gateway import headers
from comporta.gateway.caller_connection import CallerConnection, ServerState, as_chunk
from comporta.gateway.driver import Driver, Steps
from comporta.gateway.upstream import Upstream
from comporta.gateway.upstream_connection import UpstreamConnection
from comporta.stores.flows import Call

_log = logging.getLogger("comporta")

ChooseUpstreams = Callable[[Admission, ServerState], Sequence[Upstream]]


class Forwarding:
    """The `Handler` of one request, from its admission to the end of its response."""

    _upstream: Upstream  # the owner of `_connection`
    # Wakes the flow when the wait for the upstream, after the caller has hung up, is due to end.
    _hang_up_timer: asyncio.TimerHandle | None = None

    def __init__(self, gate: Gate, caller: CallerConnection, choose_upstreams: ChooseUpstreams) -> None:
        self._gate = gate
        self._caller = caller
        self._choose_upstreams = choose_upstreams
        self._exchange: Exchange | None = None
        self._connection: UpstreamConnection | None = None
        # An upstream may respond before it has the whole body. So a second driver sends the rest of the
        # body, while the main driver waits for the response.
        self._upload: Driver | None = None
        self._upload_refusal: Refusal | None = None  # why the upload failed
        self._may_have_run = False  # The request's last byte has gone to an upstream.
        self._driver = Driver(self._serve(), gate.store)

    def wake(self) -> None:
        if self._upload:
            self._upload.wake()
        self._driver.wake()

    def _serve(self) -> Steps[None]:
        """Admit the request and forward it. If Comporta has an answer of its own, send that instead."""
        caller = self._caller
        gate = self._gate
        exchange = None
        request = caller.incoming.request
        request.peek_body = caller.peek_body
        try:
            admission = yield from gate.engine.admit(request, gate.identify)
            answer = admission.answer
            exchange = admission.exchange
            if exchange and not answer:
                self._exchange = exchange
                # This checks the body and reserves its cost. An answer is a refusal or a replay.
                answer = yield from exchange.prepare(caller.read_body)
            if not answer:
                try:
                    answer = yield from self._forward(admission)
                except Refusal as refusal:
                    self._release_connection()
                    # An exchange that is still open must settle what it holds before it refuses.
                    if exchange and not exchange.ended:
                        answer = yield from exchange.interrupt(refusal)
                    else:
                        answer = admission.refuse(refusal)
            if answer:
                caller.send_answer(answer)
                # The answer may replay a stored response, which counts against the worker's memory until the
                # exchange is closed. So the exchange stays open until the caller has taken the bytes.
                while exchange and caller.blocked and not caller.cut_short:
                    yield
        except Exception:
            _log.exception("The gateway failed on a request.")
            caller.refuse(Refusal("application_error"))
        finally:
            request.peek_body = None  # It leads back to the request, through the connection.
            if self._connection:
                self._release_connection()
            if self._hang_up_timer:
                self._hang_up_timer.cancel()
            if exchange:
                exchange.close()
            caller.finish()

    def _forward(self, admission: Admission) -> Steps[Answer | None]:
        """Returns None once the upstream's response has been passed on, or else the gateway's own answer."""
        incoming = self._caller.incoming
        request = incoming.request
        exchange = self._exchange

        # 1. Answer the request here if its Max-Forwards lets it go no further.
        if b"max-forwards" in request.headers and headers.forwards_left(request) == 0:
            if exchange:
                # The upstream never gets the request, so the exchange settles it as one that did not run.
                yield from exchange.not_run()
            return headers.answer_as_last_recipient(admission, incoming)

        # 2. Build the headers. If the body's length is known, its first chunk goes in one write with them.
        # That chunk is often the whole body.
        header_lines, body_length = self._headers_for_upstream(admission)
        first_chunk = b""
        if body_length is not None and request.has_body:
            first_chunk, _ = yield from self._next_chunk()

        # 3. Send the request, and wait for the head of the response.
        upstreams = self._choose_upstreams(admission, self._caller.server)
        while True:  # This repeats only if a connection from the pool turns out to be closed.
            connection = yield from self._connect(upstreams)
            self._send_request(connection, header_lines, first_chunk, body_length)
            while not (connection.status or connection.failure):
                self._raise_if_cannot_go_on(connection)
                yield
                if connection.interim:  # These are 1xx responses, such as 103 Early Hints.
                    self._pass_on_interim_responses(connection)
            sends_again = connection.failure and _may_send_again(request, connection)
            if not sends_again:
                break
            # The retry goes to the same upstream and no other. If that upstream has in fact died, it may
            # have run the request first.
            self._release_connection()
            upstreams = [self._upstream]
        if not connection.status:
            self._raise_if_cannot_go_on(connection)  # The connection has failed, so this always raises.

        # 4. Start again with the caller's own body if the upstream rejects Comporta's edit of it.
        if connection.status >= 400 and exchange and (yield from self._rejects_edit(exchange, connection)):
            self._undo_edit(exchange)
            return (yield from self._forward(admission))

        # 5. Pass the response on.
        if connection.status == 101:  # The upstream has accepted a WebSocket's handshake.
            yield from self._carry_websocket(admission, connection)
        else:
            yield from self._return_response(admission, connection)
        return None

    # Sending the request.

    def _headers_for_upstream(self, admission: Admission) -> tuple[bytes, int | None]:
        """Returns every header line except Host, and the body's length if that is known.

        The gateway always writes Content-Length or Transfer-Encoding itself. With the caller's own headers,
        the upstream might think that the body ends sooner, and take the rest for a second request.
        """
        incoming = self._caller.incoming
        changes = self._exchange.header_changes() if self._exchange else {}
        # The changes include a length if Comporta has edited the body.
        edited_length = changes.pop(b"content-length", None)
        lines = headers.to_upstream(admission, incoming, changes)
        body_length = int(edited_length) if edited_length else incoming.request.declared_length
        if body_length is not None:
            lines.append(b"content-length: %d" % body_length)
        elif incoming.request.has_body:
            lines.append(b"transfer-encoding: chunked")
        return b"\r\n".join(lines), body_length

    def _connect(self, upstreams: Sequence[Upstream]) -> Steps[UpstreamConnection]:
        """Get a connection to the first upstream that can be reached.

        Trying several is safe for any method, because nothing is sent until a connection is open.
        """
        for upstream in upstreams:
            # If the request may have run already, this is a retry. A retry gets a new connection, because its
            # first attempt failed on a connection from the pool.
            connection = None if self._may_have_run else upstream.take_idle_connection()
            if connection is None:
                connecting = upstream.connect()
                connecting.add_done_callback(lambda _: self.wake())
                while not connecting.done():
                    if self._caller.cut_short:
                        connecting.cancel()
                        raise self._refusal_for("shutting_down")
                    yield
                connection = connecting.result()
            if connection:
                self._upstream = upstream
                self._connection = connection
                if not connection.transport.is_closing():
                    return connection
                # The upstream closed the connection as soon as it was open, so the next one is tried.
                self._release_connection()
        raise self._refusal_for("upstream_unavailable")

    def _send_request(
        self, connection: UpstreamConnection, header_lines: bytes, first_chunk: bytes, body_length: int | None
    ) -> None:
        """Write the request's head and first chunk, and start the upload of any more of the body."""
        caller = self._caller
        # While we were connecting, the server may have given up waiting or the caller may have hung up.
        if caller.cut_short or caller.gone:
            self._raise_if_cannot_go_on(connection)

        request = caller.incoming.request
        target = request.raw_path or b""
        if request.query:
            target += b"?" + request.query
        if target != b"*":  # `OPTIONS *` asks about the whole server, so it has no path to prefix.
            target = self._upstream.path_prefix + target
        host = self._upstream.host_header(request.headers.get(b"host"))
        message = b"%b %b HTTP/1.1\r\nhost: %b\r\n%b\r\n\r\n%b" % (
            request.method.encode(),
            target,
            host,
            header_lines,
            first_chunk,
        )

        bytes_left = None if body_length is None else body_length - len(first_chunk)
        is_whole = not request.has_body or (bytes_left is not None and bytes_left <= 0)
        # An upstream is taken to act on a request only once it has the request's last byte.
        self._may_have_run = is_whole
        connection.wake = self.wake
        connection.start_request(
            message, is_whole, is_head=request.method == "HEAD", may_upgrade=caller.incoming.websocket
        )
        if not is_whole:
            upload = self._send_rest_of_body(connection, bytes_left)
            self._upload = Driver(upload, self._gate.store)
            self._upload.wake()

    def _next_chunk(self) -> Steps[tuple[bytes, bool]]:
        """Returns the next chunk of the request's body, and whether more will follow."""
        if self._exchange:
            return self._exchange.chunk_at_hand() or (yield from self._exchange.next_chunk())
        chunk_and_has_more: tuple[bytes, bool] = yield Call(self._caller.read_body)
        return chunk_and_has_more

    def _send_rest_of_body(self, connection: UpstreamConnection, bytes_left: int | None) -> Steps[None]:
        """The flow of the upload. `bytes_left` is None for a body of unknown length, which goes chunked."""
        try:
            while not connection.sent_whole:
                while connection.blocked:
                    yield
                chunk, has_more = yield from self._next_chunk()
                # During the wait, the connection may have closed, or the main flow may have given it back.
                if connection.transport.is_closing() or connection is not self._connection:
                    return
                if bytes_left is None:
                    chunk = as_chunk(chunk, is_last=not has_more)
                else:
                    bytes_left -= len(chunk)
                    has_more = bytes_left > 0
                connection.sent_whole = not has_more
                self._may_have_run = not has_more  # With the last chunk, the upstream can act on the request.
                connection.write(chunk)
        except Refusal as refusal:
            self._fail_upload(connection, refusal)
        except Exception:
            self._fail_upload(connection, Refusal("application_error"))
            raise

    def _fail_upload(self, connection: UpstreamConnection, refusal: Refusal) -> None:
        """Abort the upstream's connection. That wakes the main flow, which then raises `refusal`."""
        self._upload_refusal = refusal
        if connection is self._connection:
            connection.fail("incomplete_body")

    def _rejects_edit(self, exchange: Exchange, connection: UpstreamConnection) -> Steps[bool]:
        """Whether the upstream rejected the request for an option that Comporta added to its body.

        Comporta adds an option that asks a model to report its usage. Some servers do not know that option.
        They do no work, and answer with an error that names the option near the start of its body.
        """
        if not (exchange.has_edited_body and connection.sent_whole):
            return False
        while not (connection.complete or connection.peek_body()):
            self._raise_if_cannot_go_on(connection)
            yield
        return exchange.refuses_edit(connection.status, connection.headers, connection.peek_body())

    def _undo_edit(self, exchange: Exchange) -> None:
        """Drop the rejected attempt, so that the request can be sent as the caller wrote it."""
        exchange.undo_edit()
        self._release_connection()
        self._upload = None
        self._may_have_run = False

    # Returning the response.

    def _pass_on_interim_responses(self, connection: UpstreamConnection) -> None:
        while connection.interim:
            status, interim_headers = connection.interim.pop(0)
            self._caller.send_interim(status, headers.to_caller(interim_headers, status))

    def _return_response(self, admission: Admission, connection: UpstreamConnection) -> Steps[None]:
        """Stream the response to the caller. The exchange sees each chunk before the caller does."""
        caller = self._caller
        exchange = self._exchange
        status = connection.status

        passed_headers = headers.to_caller(connection.headers, status)
        # `is_sized` says that the caller can find the end of the response without chunked framing.
        is_sized = connection.has_content_length or admission.request.method == "HEAD"
        if status in (204, 304):  # These never have a body.
            passed_headers = [(name, value) for name, value in passed_headers if name != b"content-length"]
            is_sized = True
        # A CORS preflight passes with no credentials, so the caller must not get the body of its response.
        if admission.withholds_body:
            head = admission.response_headers(bodiless_headers(status, passed_headers))
            caller.start_response(status, head, b"", is_last=True, is_sized=True)
            return
        if exchange:
            kept_headers = exchange.begin(status, passed_headers)
            if kept_headers is not passed_headers:
                # The exchange will leave a part of the body out, so it has dropped the upstream's length.
                passed_headers = kept_headers
                is_sized = False

        # The exchange may hold the head back until the first chunk, so that limit headers can show the cost.
        must_send_head_now = not (exchange and exchange.head_waits)
        while True:
            # While the caller is behind, the body stays in the upstream's connection, which stops reading.
            if caller.blocked:
                chunk = b""
                is_last = False
            else:
                chunk = connection.take_body()
                is_last = connection.complete
            if not (chunk or is_last or must_send_head_now):
                self._raise_if_cannot_go_on(connection)
                yield
                continue

            # Recording the last chunk may wait for the store, so the connection goes back to its pool first.
            if is_last:
                self._release_connection()
            if exchange:
                chunk = yield from exchange.record(chunk, is_last)
            if caller.responded:
                caller.send_body(chunk, is_last)
            else:
                head = admission.response_headers(passed_headers)
                caller.start_response(status, head, chunk, is_last, is_sized)
            if is_last:
                return
            must_send_head_now = False

    def _carry_websocket(self, admission: Admission, connection: UpstreamConnection) -> Steps[None]:
        """Complete the handshake that the upstream has accepted, and carry frames until the socket closes."""
        # The import is lazy because it loads the library `websockets`, which most gateways never need.
        from comporta.gateway.websocket import carry

        caller = self._caller
        exchange = self._exchange
        passed_headers = headers.to_caller(connection.headers, 101)
        if exchange:
            # To the exchange, the handshake is a whole response with an empty body.
            exchange.begin(101, passed_headers)
            yield from exchange.record(b"", True)
        # A browser may send its API key as one of the subprotocols that it offers, and we take that one out.
        # The browser closes the socket if the reply chooses no subprotocol. So if the upstream chose none,
        # we choose one.
        if removal := admission.request.removal:
            passed_headers = removal.completing(passed_headers)
        caller.send_interim(101, [*admission.response_headers(passed_headers), *headers.UPGRADE])
        caller.responded = True  # The 101 is written like an interim response, but no other response follows.

        metering = exchange.metering_of_socket() if exchange else None
        yield from carry(caller, connection, admission, metering)
        self._release_connection()
        if exchange:
            # The socket has closed, so whatever the request still holds is settled.
            yield from exchange.break_off()

    # Giving up.

    def _raise_if_cannot_go_on(self, connection: UpstreamConnection) -> None:
        """Raise a Refusal if the upstream has failed, the server cannot wait, or the caller has hung up."""
        if connection.failure:
            raise self._upload_refusal or self._refusal_for(connection.failure)
        if self._caller.cut_short:
            raise self._refusal_for("shutting_down")
        if self._caller.gone and not self._goes_on_after_hang_up():
            # Unlike a plain refusal, `CallerGone` says that the upstream may have done the work.
            raise CallerGone("incomplete_body") if self._may_have_run else Refusal("incomplete_body")

    def _goes_on_after_hang_up(self) -> bool:
        """Tell the exchange that the caller has hung up. Returns whether to keep waiting for the upstream."""
        # An upstream works on until it responds, even if we close its connection. So the exchange may ask for
        # a grace: the seconds to keep waiting, so that it can learn the outcome.
        grace = self._exchange.grace_after_hang_up(can_stop_work=False) if self._exchange else 0
        if not grace:
            return False
        # A silent upstream would never wake the flow, so a timer makes the flow ask the exchange again.
        if self._hang_up_timer:
            self._hang_up_timer.cancel()
        self._hang_up_timer = self._caller.server.loop.call_later(grace, self.wake)
        return True

    def _refusal_for(self, cause: str) -> Refusal:
        if not self._may_have_run:
            return Refusal(cause)
        # The 503 of a shutdown would invite the caller to retry a request that may have run.
        return OutcomeLost("upstream_timeout" if cause == "shutting_down" else cause)

    def _release_connection(self) -> None:
        """Give the connection back to its upstream's pool, and stop any upload."""
        connection, self._connection = self._connection, None
        if connection:
            self._upstream.release(connection)
        if self._upload:
            self._upload.stop()


def _may_send_again(request: Request, connection: UpstreamConnection) -> bool:
    """Whether the request is safe to repeat, and seems to have failed as a pooled connection was closing."""
    closed_while_idle = (
        connection.failure == "upstream_unavailable" and connection.reused and not connection.heard_response
    )
    return closed_while_idle and request.method in ("GET", "HEAD", "OPTIONS") and not request.has_body
