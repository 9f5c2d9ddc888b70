"""Puts a gate in front of an ASGI application."""

import asyncio
from typing import Any

from comporta.asgi.messages import (
    App,
    Message,
    Receive,
    Scope,
    Send,
    remove_secret,
    send_answer,
    without_body,
)
from comporta.asgi.receiving import Peeking
from comporta.asgi.refusal_pages import RefusalPages
from comporta.asgi.relay import Relay
from comporta.asgi.root_paths import locator_for, own_root_path
from comporta.asgi.websocket import SocketRelay
from comporta.engine.admission import ADMISSION
from comporta.engine.auth.identifying import Identify
from comporta.engine.request import Request
from comporta.frameworks.adoption_mistakes import MistakeLog
from comporta.frameworks.application_cors import ApplicationCors
from comporta.frameworks.databases import with_connections_managed
from comporta.frameworks.detection import find_framework
from comporta.frameworks.handlers import GATE
from comporta.frameworks.own_refusals import OnRefusal
from comporta.gate import Gate
from comporta.stores.flows import run_async


class GateMiddleware:
    def __init__(
        self,
        app: App,
        *,
        gate: Gate,
        identify: Identify | None = None,
        on_refusal: OnRefusal | None = None,
        root_path: str | None = None,
    ) -> None:
        """`on_refusal` gets a `Refused`, and returns the framework's response or None for ours.

        `root_path` is a prefix that the application strips by itself. If it is not given, it is read from
        FastAPI's `root_path` or Django's FORCE_SCRIPT_NAME.
        """
        self.app, self.gate = app, gate
        self._identify = with_connections_managed(gate.identifying(identify), app)
        self._root_path = own_root_path(app) if root_path is None else root_path
        self._pages = None if on_refusal is None else RefusalPages(on_refusal, app, self._root_path)
        self._locate = locator_for(app)
        self._is_django = find_framework(app)[0] == "django"
        self._mistakes = MistakeLog(app)
        self._add_cors = ApplicationCors(app).add_to
        self._lifespan_loop: asyncio.AbstractEventLoop | None = None
        gate.housekeeper.start()

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        gate, kind = self.gate, scope["type"]
        if kind == "lifespan":
            return await self._lifespan(scope, receive, send)
        if not gate.housekeeper.running:  # Threads do not survive a fork.
            gate.housekeeper.start()
        if gate.policy is not self._mistakes.policy:
            self._mistakes.check(gate)

        path, raw_path = scope["path"], scope.get("raw_path")
        # The policy's routes are matched against the path that the application routes, without its prefix.
        if root := self._root_path or scope.get("root_path", ""):
            path, root = self._locate(path, root)
            if path != scope["path"]:
                raw_path = None  # It still has the prefix, so it no longer matches `path`.
        client = scope.get("client")
        request = Request(  # The arguments are positional for speed.
            scope.get("method", "GET").upper(),
            path,
            raw_path,
            scope.get("query_string", b""),
            scope["headers"],
            client[0] if client else "",
            root,
            scope.get("http_version", "1.1") >= "2",
            self._add_cors,
            scope.get("scheme", "http"),
        )
        peeking = None
        if kind == "http" and request.method != "GET":
            peeking = Peeking(receive, gate.policy.timeouts.body)
            request.peek_body = peeking.peek_body
        admission = scope[ADMISSION] = await run_async(gate.engine.admit(request, self._identify), gate.store)
        if peeking:
            request.peek_body = None  # It leads back to the request, through the server's `receive`.
            if peeking.kept:
                receive = peeking.receive
                if not (admission.exchange or admission.answer):  # The application will read by itself.
                    peeking.forget_timeout()
        # Handlers, and limits beside the code, find the admission and the gate in the scope.
        scope[GATE] = gate
        if request.removal:  # The API key came in a place such as the query.
            remove_secret(scope, request.removal, request.query)

        if kind == "websocket":
            return await SocketRelay(admission, gate.store, scope, receive, send, self._pages).run(self.app)
        if answer := admission.answer:  # Comporta answers by itself, as with a refusal.
            if self._pages:
                answer = await self._pages.instead_of(answer, admission, scope)
            return await send_answer(answer, request, receive, send)
        # A CORS preflight passes with no credentials, so its answer may have to go without its body.
        if admission.withholds_body:
            send = without_body(send)
        relay = Relay(admission, gate.store, scope, receive, send, self._pages)
        return await relay.run(self.app, self._is_django)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Passes the lifespan on to the application, and closes the gate when the server shuts down."""
        loop = asyncio.get_running_loop()
        app_has_listened = False
        # Mangum, an adapter for AWS Lambda, runs a whole lifespan around each request. When lifespans recur
        # like that, a shutdown stops only the housekeeper, and the store's connections stay open.
        recurring = loop is self._lifespan_loop or getattr(send, "__module__", "").startswith("mangum.")
        self._lifespan_loop = loop

        async def receive_for_app() -> Message:
            nonlocal app_has_listened
            app_has_listened = True
            return await receive()

        async def send_after_closing(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown."):
                await asyncio.to_thread(self.gate.housekeeper.stop if recurring else self.gate.close)
            await send(message)

        try:
            await self.app(scope, receive_for_app, send_after_closing)
        except ValueError:  # Django declines a lifespan this way, but the gate must still close.
            if app_has_listened:  # It did take up the lifespan, so this is a real error.
                raise
            # Acknowledge both of the server's messages in the application's place.
            for _ in ("startup", "shutdown"):
                await send_after_closing({"type": (await receive())["type"] + ".complete"})
