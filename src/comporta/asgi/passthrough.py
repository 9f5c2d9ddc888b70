"""Adds the limit headers to a response whose body and outcome did not matter when it was admitted."""

import asyncio
from collections.abc import Awaitable

from comporta.asgi.messages import Message, Receive, Send
from comporta.asgi.relay import Relay
from comporta.engine.admission import Admission
from comporta.stores import Store


class _LateRelay(Relay):
    """Takes over once a limit beside the code has refused, or holds something until the outcome."""

    _read_all = True  # the body is the application's by now

    send = Relay._send_for_app

    async def finish(self) -> None:
        try:
            if not ((task := asyncio.current_task()) and task.cancelling()):
                await self._interrupt()
        finally:
            self._exchange.close()


class PassThrough:
    __slots__ = ("_admission", "_late", "_receive", "_send", "_store", "started")

    def __init__(self, admission: Admission, store: Store, receive: Receive, send: Send) -> None:
        self._admission, self._store, self._receive, self._send = admission, store, receive, send
        self.started = False
        self._late: _LateRelay | None = None

    def send(self, message: Message) -> Awaitable[None]:
        if self._admission.exchange and not self.started:
            return self.late_relay().send(message)
        if message["type"] == "http.response.start":
            self.started = True
            message = {**message, "headers": self._admission.response_headers(message.get("headers", ()))}
        return self._send(message)

    async def receive_for_django(self) -> Message:
        message = await self._receive()
        if self._admission.exchange and message["type"] == "http.disconnect":  # it would cancel the view
            await self.late_relay().delay_hang_up()
        return message

    def late_relay(self) -> _LateRelay:
        if self._late is None:
            admission = self._admission
            assert admission.exchange
            self._late = _LateRelay(admission, admission.exchange, self._store, self._receive, self._send)
        return self._late
