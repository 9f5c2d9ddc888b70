"""Passes an admitted WebSocket on, message by message."""

import asyncio
from contextlib import suppress
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import EXTERNAL_CLOSE_CODES

from comporta.asgi.messages import Receive, Scope, Send
from comporta.dialects.writing import Header
from comporta.engine.admission import Admission
from comporta.engine.request import OutcomeLost, Refusal
from comporta.gateway import headers
from comporta.gateway.upstream import Upstream

MAX_MESSAGE = 16 * 2**20
_NO_STATUS, _NORMAL, _BROKEN = 1005, 1000, 1011


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception | str:
        return exc  # the caller gets the redirect


async def proxy_websocket(
    admission: Admission, upstream: Upstream, target: bytes, scope: Scope, receive: Receive, send: Send
) -> None:
    await receive()  # websocket.connect
    forwarded = [
        (name.decode("latin-1"), value.decode("latin-1"))
        for name, value in headers.to_upstream(admission, list(scope["headers"]), scope["scheme"] == "wss")
        if not name.startswith(b"sec-websocket-")
    ]
    host = upstream.host_header(admission.request.single(b"host")).decode("latin-1")
    if set(host) & set("/?#@\\"):
        raise Refusal("invalid_header", header="Host")
    try:
        connection = await _Connect(
            f"{'wss' if upstream.tls else 'ws'}://{host}{target.decode('latin-1')}",
            host=upstream.host,
            port=upstream.port,
            ssl=upstream.tls,
            proxy=None,
            additional_headers=forwarded,
            subprotocols=scope.get("subprotocols") or None,
            user_agent_header=None,
            compression=None,
            max_size=MAX_MESSAGE,
            open_timeout=admission.policy.timeouts.upstream,
        )
    except InvalidStatus as rejected:
        response = rejected.response
        returned = [each for each in _returned(response) if each[0] != b"content-length"]
        await send(
            {"type": "websocket.http.response.start", "status": response.status_code, "headers": returned}
        )
        return await send({"type": "websocket.http.response.body", "body": bytes(response.body)})
    except TimeoutError:
        raise OutcomeLost("upstream_timeout") from None
    except (OSError, ValueError, WebSocketException):
        raise Refusal("upstream_unavailable") from None

    async with connection:
        returned = _returned(connection.response)
        await send({"type": "websocket.accept", "subprotocol": connection.subprotocol, "headers": returned})
        async with asyncio.TaskGroup() as tasks:
            outbound = tasks.create_task(_to_caller(connection, send))
            await _to_upstream(connection, receive)
            outbound.cancel()
    return None


def _returned(response: Any) -> list[Header]:
    given = [
        (name.lower().encode(), value.encode("latin-1", "surrogateescape"))
        for name, value in response.headers.raw_items()
    ]
    return [each for each in headers.to_caller(given) if not each[0].startswith(b"sec-websocket-")]


def _sendable(code: int | None) -> int:
    """Some codes only report what happened, and may not be sent."""
    if code is not None and (code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000):
        return code
    return _NORMAL if code == _NO_STATUS else _BROKEN


async def _to_upstream(connection: ClientConnection, receive: Receive) -> None:
    while (message := await receive())["type"] == "websocket.receive":
        with suppress(ConnectionClosed):  # the other direction tells the caller
            await connection.send(message["bytes"] if message.get("text") is None else message["text"])
    await connection.close(_sendable(message.get("code")), message.get("reason") or "")


async def _to_caller(connection: ClientConnection, send: Send) -> None:
    with suppress(OSError, RuntimeError):  # the caller has gone
        with suppress(ConnectionClosed):
            async for data in connection:
                await send({"type": "websocket.send", "text" if isinstance(data, str) else "bytes": data})
        await send(
            {
                "type": "websocket.close",
                "code": _sendable(connection.close_code),
                "reason": connection.close_reason or "",
            }
        )
