"""Carries one admitted request between an ASGI server and the application."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from comporta.asgi.messages import App, Message, Receive, Scope, Send, change_headers, send_answer
from comporta.asgi.receiving import within
from comporta.asgi.refusal_pages import PageRecorder, RefusalPages
from comporta.engine.admission import Admission, Answer
from comporta.engine.exchange.exchange import Exchange
from comporta.engine.request import Refusal
from comporta.frameworks.own_refusals import in_place_of, log_failed_handler
from comporta.stores import Store
from comporta.stores.flows import run_async

_DISCONNECT = {"type": "http.disconnect"}
# With these extensions the server sends a file by itself, and the exchange would not see its bytes.
_FILE_SENDING = ("http.response.pathsend", "http.response.zerocopysend")


class Relay:
    """Adds the limit headers to the answer. Shows both bodies to the exchange, if there is one.

    A request has an exchange if its body must be checked, or if it must be settled when the application
    answers.
    """

    _has_sent_head = False
    _held_head: Message | None = None  # the answer's status and headers, while they wait to be sent

    _has_unread_body = False  # The exchange reads the request's body, and the caller has more of it to send.
    _has_given_whole_body = False  # The application has received the last chunk of the request's body.
    # A lock on reading from the caller, since the application and the exchange may both ask for a chunk.
    _reading: asyncio.Lock | None = None
    _fetching: "asyncio.Task[tuple[bytes, bool]] | None" = None  # the read of the application's next chunk

    # The grace is the time for which the application goes on after the caller has hung up. This event is made
    # when the grace begins, and is set if the exchange needs no more of the answer.
    _grace_ended: asyncio.Event | None = None
    _last_message: tuple[Message, asyncio.Handle] | None = None  # See `_send_or_put_off`.
    _sending_last: "asyncio.Task[None] | None" = None  # the task that sends `_last_message`
    _handlers_answer: PageRecorder | None = None  # what the application's handler for 429 has sent

    def __init__(
        self,
        admission: Admission,
        store: Store,
        scope: Scope,
        receive: Receive,
        send: Send,
        pages: RefusalPages | None,
    ) -> None:
        self._admission, self._store, self._scope = admission, store, scope
        self._receive, self._send, self._pages = receive, send, pages

    async def run(self, app: App, is_django: bool) -> None:
        """Calls the application, unless the exchange answers first with a refusal or a replay."""
        admission, scope = self._admission, self._scope
        receive: Receive = self._receive_for_django if is_django else self._receive
        send: Send = self._send_for_app
        try:
            if exchange := admission.exchange:
                self._has_unread_body = admission.small_body is None
                if answer := await run_async(exchange.prepare(self._read), self._store):
                    return await self._answer(answer)
                self._hand_body_over(exchange, scope)
                receive = self._receive_through_exchange
                if exchange.settles_at_end:  # The answer's last message will wait for the store.
                    send = self._send_or_put_off
            try:
                try:
                    await app(scope, receive, send)
                finally:
                    if self._last_message:  # It was put off until the application had returned.
                        await self._send_last()
            except Exception as error:
                if admission.has_refusal_page:
                    self._handlers_answer = None  # It may hold the framework's 500.
                    log_failed_handler(error)
                # After a refusal, an exception is only the application's reaction to it.
                was_refused = admission.exchange and admission.exchange.refusal
                await self._interrupt()
                if not was_refused:
                    raise
            else:
                if admission.exchange:  # The application may have returned with no whole answer.
                    await self._interrupt()
        finally:
            if self._fetching:
                self._fetching.cancel()
            if admission.exchange:
                admission.exchange.close()

    def _hand_body_over(self, exchange: Exchange, scope: Scope) -> None:
        """Readies the scope for an application whose request and answer pass through the exchange."""
        if self._has_unread_body:
            self._reading = asyncio.Lock()
        change_headers(scope, exchange.header_changes())
        if extensions := scope.get("extensions"):
            scope["extensions"] = {name: extensions[name] for name in extensions if name not in _FILE_SENDING}

    async def _interrupt(self) -> None:
        """Settles an answer that the application left unfinished, and sends ours if it is not too late."""
        exchange = self._admission.exchange
        is_too_late = exchange.ended if exchange else self._has_sent_head
        if not is_too_late:
            await self._answer(await run_async(self._admission.interrupt(None), self._store))

    async def _answer(self, answer: Answer) -> None:
        if not self._has_sent_head:
            self._has_sent_head = True
            if self._handlers_answer and self._handlers_answer.page:
                answer = in_place_of(answer, self._handlers_answer.page, self._admission)
            elif self._pages:
                answer = await self._pages.instead_of(answer, self._admission, self._scope)
            receive = self._receive if self._has_unread_body else None
            await send_answer(answer, self._admission.request, receive, self._send)

    # From the caller to the application

    async def _read(self) -> tuple[bytes, bool]:
        """Gives the exchange the caller's next chunk, and whether more follows."""
        if self._reading:
            await self._reading.acquire()
        try:
            if not self._has_unread_body:  # Another reader may have taken the last chunk meanwhile.
                return b"", False
            message = await within(self._admission.policy.timeouts.body, self._receive())
        except TimeoutError:
            raise Refusal("caller_too_slow") from None
        finally:
            if self._reading:
                self._reading.release()
        self._has_unread_body = bool(message.get("more_body"))
        if message["type"] != "http.request":  # The caller has hung up before the end of its body.
            raise Refusal("incomplete_body")
        return message.get("body", b""), self._has_unread_body

    async def _receive_through_exchange(self) -> Message:
        """The application's `receive`, when the exchange checks each chunk first."""
        exchange = self._admission.exchange
        assert exchange
        if self._has_given_whole_body:  # All that the application can still be waiting for is a hang-up.
            while (await self._receive())["type"] != "http.disconnect":
                pass
            await self._wait_out_grace(exchange)
            return _DISCONNECT
        try:
            # A chunk that is in memory is taken at once, unless the read of an earlier one is under way.
            at_hand = None if self._fetching else exchange.chunk_at_hand()
            chunk, more = at_hand or await self._next_chunk(exchange)
        except Refusal:  # The exchange keeps the refusal for later. A hang-up makes the application stop.
            return _DISCONNECT
        self._has_given_whole_body = not more
        return {"type": "http.request", "body": chunk, "more_body": more}

    async def _next_chunk(self, exchange: Exchange) -> tuple[bytes, bool]:
        """The next chunk, and whether more follows. A read that may wait runs in a task of its own."""
        if self._fetching is None:
            if exchange.has_chunk_at_hand:
                return await run_async(exchange.next_chunk(), self._store)
            self._fetching = asyncio.create_task(run_async(exchange.next_chunk(), self._store))
        # An application may cancel its `receive` to poll for a hang-up. The task keeps the chunk for later.
        chunk = await asyncio.shield(self._fetching)
        self._fetching = None
        return chunk

    async def _receive_for_django(self) -> Message:
        """Delays the news of a hang-up, which makes Django cancel the view.

        The request began with no exchange. But a limit beside the code may have started one since, and that
        exchange may need the view's answer.
        """
        message = await self._receive()
        if self._admission.exchange and message["type"] == "http.disconnect":
            await self._wait_out_grace(self._admission.exchange)
        return message

    async def _wait_out_grace(self, exchange: Exchange) -> None:
        """Hides a hang-up while the exchange needs the answer, since a framework would cancel the handler."""
        while seconds := exchange.grace_after_hang_up():
            self._grace_ended = self._grace_ended or asyncio.Event()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._grace_ended.wait(), seconds)

    # From the application to the caller

    def _send_for_app(self, message: Message) -> Awaitable[None]:
        """The application's `send`. It is not `async`, which saves a coroutine if there is no exchange."""
        exchange = self._admission.exchange
        # `exchange.status` is set once the exchange has seen the answer's head. An exchange that started
        # only after the head was sent cannot follow the answer.
        if exchange and (exchange.status or not self._has_sent_head):
            return self._send_through(exchange, message)
        if message["type"] == "http.response.start":
            self._has_sent_head = True
            message = {**message, "headers": self._admission.response_headers(message.get("headers", ()))}
        return self._send(message)

    async def _send_through(self, exchange: Exchange, message: Message) -> None:
        """Shows a message of the answer to the exchange, and sends what the exchange lets pass."""
        if exchange.refusal and not exchange.status:  # The refusal will be sent in place of this answer.
            if self._admission.has_refusal_page:
                self._handlers_answer = self._handlers_answer or PageRecorder()
                await self._handlers_answer.send(message)
            return
        is_head = message["type"] == "http.response.start"
        if is_head:
            headers = exchange.begin(message["status"], list(message.get("headers", ())))
            self._held_head = {**message, "headers": headers}
            if exchange.head_waits:  # It goes with the first chunk, so its limit headers can show the cost.
                return
            # The empty chunk lets the exchange settle whatever the status alone decides.
            await run_async(exchange.record(b"", last=False), self._store)
        elif message["type"] == "http.response.body":
            chunk = message.get("body", b"")
            passing = await run_async(exchange.record(chunk, not message.get("more_body")), self._store)
            if passing is not chunk:  # The exchange has taken something out, or held it back.
                message = {**message, "body": passing}
        try:
            if head := self._held_head:
                self._held_head = None
                self._has_sent_head = True
                head["headers"] = self._admission.response_headers(head["headers"])
                await self._send(head)
            if not is_head:
                await self._send(message)
        except OSError:  # The caller has hung up. That is hidden while the exchange needs the answer.
            if not exchange.grace_after_hang_up():
                raise
        # If the exchange now has all that it needs, wake the `receive` that is hiding a hang-up.
        if self._grace_ended and not exchange.grace_after_hang_up():
            self._grace_ended.set()

    async def _send_or_put_off(self, message: Message) -> None:
        """Puts off the answer's last message until the application returns, or next waits for something.

        That message must wait for the store to settle the request. If the application waited too, the many
        objects on its call stack would live long enough to bring on full garbage collections, which are slow.
        """
        if self._last_message:  # Trailers may follow the last message of the body.
            await self._send_last()
        if message["type"] != "http.response.body" or message.get("more_body"):
            await self._send_for_app(message)
            return
        # The callback runs when the application next waits. If it returns first, `_send_last` cancels it.
        self._last_message = message, asyncio.get_running_loop().call_soon(self._send_beside_app, message)

    def _send_beside_app(self, message: Message) -> None:
        """Runs only if the application goes on after its answer, as it does with background tasks."""
        self._sending_last = asyncio.ensure_future(self._send_for_app(message))

    async def _send_last(self) -> None:
        """Sends the message that was put off, or waits for the task that is already sending it."""
        assert self._last_message
        message, scheduled_send = self._last_message
        scheduled_send.cancel()
        self._last_message = None
        with suppress(OSError):  # The caller has hung up, and the application has nothing left to stop.
            await (self._sending_last or self._send_for_app(message))
