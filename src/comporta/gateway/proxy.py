"""The ASGI application that passes admitted requests on, streaming both ways."""

import asyncio

from comporta.asgi.messages import Receive, Scope, Send
from comporta.engine.admission import ADMISSION, Admission
from comporta.engine.request import CallerGone, Refusal
from comporta.gate import Gate
from comporta.gateway import headers
from comporta.gateway.connection import Connection
from comporta.gateway.upstream import Upstream
from comporta.gateway.websocket import proxy_websocket


class Proxy:
    def __init__(self, gate: Gate, upstream: str) -> None:
        self._gate, self._url = gate, upstream
        self._upstreams: dict[str, Upstream] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})
            return
        admission: Admission = scope[ADMISSION]
        url, sandbox = self._url, admission.policy.sandbox
        if sandbox and sandbox.upstream and admission.principal and admission.principal.caller.sandbox:
            url = sandbox.upstream
        upstream = self._upstreams.get(url)
        if upstream is None:
            upstream = self._upstreams[url] = Upstream(url, lambda: self._gate.policy.timeouts)
        target = upstream.prefix + scope["raw_path"]
        if query := scope["query_string"]:
            target += b"?" + query
        if scope["type"] == "websocket":
            await proxy_websocket(admission, upstream, target, scope, receive, send)
        else:
            await _Passage(admission, upstream, receive).forward(target, scope, send)


class _Passage:
    """One request on its way to the upstream and back."""

    _caller: "asyncio.Task[None] | None" = None  # sends the rest of the body, then listens for a hang-up
    _connection: Connection

    def __init__(self, admission: Admission, upstream: Upstream, receive: Receive) -> None:
        self._admission, self._upstream, self._receive = admission, upstream, receive

    async def forward(self, target: bytes, scope: Scope, send: Send) -> None:
        request, upstream = self._admission.request, self._upstream
        lines = [
            b"%b %b HTTP/1.1\r\nhost: " % (request.method.encode(), target),
            upstream.host_header(request.single(b"host")),
        ]
        for name, value in headers.to_upstream(self._admission, scope["headers"], scope["scheme"] == "https"):
            lines += (b"\r\n", name, b": ", value)
        # The framing is always our own, so that the upstream cannot read a second request into a body.
        declared, first, more = request.declared_length, b"", request.has_body
        if declared is not None:
            lines.append(b"\r\ncontent-length: %d" % declared)
            if more:
                first, more = await self._from_caller()
        elif more:
            lines.append(b"\r\ntransfer-encoding: chunked")
        lines += (b"\r\n\r\n", first)
        self._unsent = None if declared is None else declared - len(first)
        more = more and self._unsent != 0
        may_repeat = request.method in ("GET", "HEAD", "OPTIONS") and not request.has_body

        connection = upstream.reuse()
        while True:
            connection = self._connection = connection or await upstream.connect()
            try:
                connection.start(b"".join(lines), request.method == "HEAD", whole=not more)
                if more:
                    self._attend_caller()
                else:
                    connection.on_slow = self._attend_caller
                return await self._return_response(connection, send)
            except Refusal as refusal:
                closed_while_idle = (
                    connection.reused and not connection.heard and refusal.cause == "upstream_unavailable"
                )
                if not (closed_while_idle and may_repeat):
                    raise
            finally:
                if self._caller:
                    self._caller.cancel()
                upstream.release(connection)
            connection = None

    async def _return_response(self, connection: Connection, send: Send) -> None:
        while not connection.status:
            await connection.news()
        returned = headers.to_caller(connection.headers)
        if connection.status in (204, 304):  # the server would wait for a body of the stated length
            returned = [header for header in returned if header[0] != b"content-length"]
        await send({"type": "http.response.start", "status": connection.status, "headers": returned})
        while True:
            chunk, last = connection.take(), connection.complete
            if chunk or last:
                await send({"type": "http.response.body", "body": chunk, "more_body": not last})
                if last:
                    return
            else:
                await connection.news()

    async def _from_caller(self) -> tuple[bytes, bool]:
        try:
            async with asyncio.timeout(
                None if self._admission.exchange else self._admission.policy.timeouts.body
            ):
                message = await self._receive()
        except TimeoutError:
            raise Refusal("caller_too_slow") from None
        if message["type"] != "http.request":
            raise Refusal("incomplete_body")
        return message.get("body", b""), message.get("more_body", False)

    def _attend_caller(self) -> None:
        self._caller = asyncio.create_task(self._send_rest_and_listen(self._connection))

    async def _send_rest_and_listen(self, connection: Connection) -> None:
        try:
            while not connection.sent_whole and not connection.closed:
                connection.awaits_caller = True
                chunk, more = await self._from_caller()
                connection.awaits_caller = False
                if self._unsent is None:
                    chunk = (b"%x\r\n%b\r\n" % (len(chunk), chunk) if chunk else b"") + (
                        b"" if more else b"0\r\n\r\n"
                    )
                else:
                    self._unsent -= len(chunk)
                    more = self._unsent > 0
                connection.sent_whole = not more and not connection.closed
                await connection.write(chunk)
        except Refusal as refusal:
            return connection.fail(refusal)
        while (await self._receive())["type"] != "http.disconnect":
            pass
        return connection.fail(CallerGone("incomplete_body"))
