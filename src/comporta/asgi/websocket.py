"""A WebSocket is admitted by its handshake, and settled by how that is answered."""

from comporta.asgi.messages import App, Message, Receive, Scope, Send
from comporta.engine.admission import Admission, Answer
from comporta.flow import run_async
from comporta.stores import Store

_STATUS_OF = {"websocket.accept": 101, "websocket.close": 403}
_POLICY_VIOLATION = 1008


async def guard_websocket(
    app: App, admission: Admission, store: Store, scope: Scope, receive: Receive, send: Send
) -> None:
    exchange, answered = admission.exchange, False

    async def refuse(answer: Answer) -> None:
        if "websocket.http.response" in (scope.get("extensions") or ()):
            await send(
                {"type": "websocket.http.response.start", "status": answer.status, "headers": answer.headers}
            )
            await send({"type": "websocket.http.response.body", "body": answer.body})
        else:
            await send({"type": "websocket.close", "code": _POLICY_VIOLATION})

    async def send_with_headers(message: Message) -> None:
        nonlocal answered
        exchange = admission.exchange  # a limit beside the code may have made one
        if exchange and exchange.refusal and not answered:
            return
        if not answered:
            answered, headers = True, list(message.get("headers", ()))
            if exchange:
                exchange.begin(_STATUS_OF.get(message["type"]) or message["status"], headers)
                await run_async(exchange.record(b"", last=message["type"] in _STATUS_OF), store)
            removal = admission.request.removal
            if removal and message["type"] == "websocket.accept" and not message.get("subprotocol"):
                message = {**message, "subprotocol": (removal.subprotocol or b"").decode("latin-1") or None}
            if message["type"] != "websocket.close":
                message = {**message, "headers": admission.response_headers(headers)}
        elif exchange and message["type"] == "websocket.http.response.body":
            await run_async(exchange.record(message.get("body", b""), not message.get("more_body")), store)
        await send(message)

    try:
        answer = admission.answer or (
            exchange and await run_async(exchange.prepare(lambda: (b"", False)), store)
        )
        if answer:
            return await refuse(answer)
        await app(scope, receive, send_with_headers)
        if (exchange := admission.exchange) and exchange.refusal and not answered:
            await refuse(await run_async(exchange.interrupt(None), store))
    finally:
        if exchange := admission.exchange:
            try:
                await run_async(exchange.break_off() if exchange.status else exchange.not_run(), store)
            finally:
                exchange.close()
