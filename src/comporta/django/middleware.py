"""Puts a gate among Django's middleware, under WSGI or ASGI."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync, iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.core.handlers.base import BaseHandler
from django.http import HttpRequest, HttpResponseBase

from comporta.django.bodies import BodySource, peek_body
from comporta.django.configuration import configuration
from comporta.django.refusal_pages import finished
from comporta.django.requests import (
    being_identified,
    hide_secret,
    identify_async,
    identify_sync,
    is_under_asgi,
    lacks_length,
    request_of,
)
from comporta.django.responses import (
    AsyncStream,
    SyncStream,
    add_headers,
    drop_body,
    headers_of,
    response_of,
    wait_unheard,
)
from comporta.engine.admission import ADMISSION, Admission, Answer
from comporta.engine.exchange.exchange import Exchange
from comporta.engine.request import Refusal
from comporta.frameworks.adoption_mistakes import MistakeLog
from comporta.frameworks.application_cors import ApplicationCors
from comporta.frameworks.code_limits import CodeLimit
from comporta.frameworks.handlers import ABANDONED, GATE, carrier_of
from comporta.frameworks.own_refusals import may_have_page
from comporta.gate import Gate
from comporta.stores import Store
from comporta.stores.flows import Call, Flow, run, run_async
from comporta.wsgi.chunked import spool_input
from comporta.wsgi.environ import change_headers
from comporta.wsgi.inputs import CallerInput


class GateMiddleware:
    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        # This form of `get_response` can always be awaited on the event loop.
        self._get_on_loop = get_response if self._is_async else sync_to_async(get_response)
        if self._is_async:
            markcoroutinefunction(self)
        self._mistakes = MistakeLog(inside_gate=None)
        self._add_cors = ApplicationCors(BaseHandler()).add_to
        configuration()  # A bad setting should stop the server from starting, and not fail a request.

    def __call__(self, request: HttpRequest) -> Any:
        if self._is_async:
            return self._call_async(request)
        gate = configuration().gate
        admission = run(self._admit(request), gate.store)
        # Under ASGI, a hang-up cancels the view even if this middleware is sync. So the view is shielded
        # whenever its answer may be needed to settle the request.
        if is_under_asgi(request) and _may_await_outcome(admission):
            return async_to_sync(self._respond_shielded)(request, admission, gate)
        return run(self._respond(request, admission, gate, on_loop=False), gate.store)

    async def _call_async(self, request: HttpRequest) -> HttpResponseBase:
        gate = configuration().gate
        admission = await run_async(self._admit(request), gate.store)
        if _may_await_outcome(admission):
            return await self._respond_shielded(request, admission, gate)
        return await run_async(self._respond(request, admission, gate, on_loop=True), gate.store)

    async def _respond_shielded(
        self, request: HttpRequest, admission: Admission, gate: Gate
    ) -> HttpResponseBase:
        """Runs the view in a task of its own, so that it can go on after the caller hangs up."""
        responding = run_async(self._respond(request, admission, gate, on_loop=True), gate.store)
        task = asyncio.ensure_future(responding)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:  # This is how Django reports a hang-up.
            if exchange := admission.exchange:  # Let the view go on while the exchange needs its answer.
                await wait_unheard(task, exchange)
            # A sync view's thread cannot be stopped, so the request keeps its slot until the view returns.
            must_await_view = exchange and exchange.holds_slot and _has_sync_view(request)
            if not must_await_view:
                task.cancel()
            with suppress(Exception):
                await _finish_unheard(await task)
            raise

    def _admit(self, request: HttpRequest) -> Flow[Admission]:
        """Asks the engine about the request, and leaves the admission where views can find it."""
        gate, project_identify = configuration()[:2]
        if not gate.housekeeper.running:  # Threads do not survive a fork.
            gate.housekeeper.start()
        if gate.policy is not self._mistakes.policy:
            self._mistakes.check(gate)
        seen_as = request_of(request, self._add_cors)  # the request as the engine sees it
        seen_as.peek_body, seen_as.reading_blocks = partial(peek_body, request), not is_under_asgi(request)
        carrier = carrier_of(request)  # the ASGI scope or the WSGI environ
        if project_identify:
            # The engine gives an `identify` only headers, but the project's takes Django's request. So the
            # engine calls an adapter, which finds both in this context variable.
            token = being_identified.set((project_identify, request))
            try:
                identify = identify_async if self._is_async else identify_sync
                admission = yield from gate.engine.admit(seen_as, identify)
            finally:
                being_identified.reset(token)
        else:
            admission = yield from gate.engine.admit(seen_as, None)
        seen_as.peek_body = None  # It leads back to itself, through Django's request.
        carrier[ADMISSION], carrier[GATE] = admission, gate
        if seen_as.removal:
            hide_secret(request, seen_as)
        return admission

    def _respond(
        self, request: HttpRequest, admission: Admission, gate: Gate, on_loop: bool
    ) -> Flow[HttpResponseBase]:
        """Returns the view's response with our headers, or else an answer of ours.

        `on_loop` says whether this flow runs on an event loop, where it must not block.
        """
        answer = admission.answer
        spooled = page = None
        try:
            if admission.exchange:
                answer = yield from _prepare(request, admission, admission.exchange, gate.store, on_loop)
            if answer is None:
                if lacks_length(request, admission.request):  # Django needs a length, so measure the body.
                    spooled = spool_input(request.META, gate.spool)
                    request._stream = spooled.file
                get_response = self._get_on_loop if on_loop else self.get_response
                response: HttpResponseBase = yield Call(partial(get_response, request))
                if not admission.route.public:  # Django's site cache would serve the response to anyone.
                    request._cache_update_cache = False
                if admission.has_refusal_page:  # `_follow` raises the refusal, which then gets this page.
                    page = response
                if exchange := admission.exchange:  # A limit beside the code may have just started one.
                    yield from _follow(response, exchange, gate.store, is_under_asgi(request))
                elif admission.withholds_body:  # A CORS preflight, with no credentials, must get no data.
                    drop_body(response)
                add_headers(response, admission)
                if spooled:  # The response may stream from the body, so they are closed together.
                    response._resource_closers.append(spooled.close)
                return response
        except BaseException as error:
            carrier_of(request)[ABANDONED] = True  # A view's limit may still be running in another thread.
            try:
                if not isinstance(error, Refusal):
                    raise
                answer = yield from admission.interrupt(error)
            finally:
                admission.close()
                if spooled:
                    spooled.close()

        if not may_have_page(answer):
            page = None
        elif page is None and (pages := configuration().pages):
            page = yield from pages.page_for(answer, admission, request, on_loop)
        response = (
            response_of(answer, admission) if page is None else finished(page, answer, admission, request)
        )
        # Many clients read no answer until their body is sent, so the rest is read and dropped afterwards.
        # Only gunicorn's socket lets that read time out.
        if admission.request.has_body and "gunicorn.socket" in request.META and not spooled:
            response._resource_closers.append(CallerInput(request.META).linger)
        return response


def _may_await_outcome(admission: Admission) -> bool:
    """Whether the request has an exchange, or a limit beside the code may start one."""
    return bool(admission.exchange or CodeLimit.any_awaits_outcome)


def _prepare(
    request: HttpRequest, admission: Admission, exchange: Exchange, store: Store, on_loop: bool
) -> Flow[Answer | None]:
    """Lets the exchange check the body and leaves it for the view, or returns a refusal or a replay."""
    body = BodySource(request, admission.request, on_loop)
    if answer := (yield from exchange.prepare(body.read)):
        exchange.close()
        return answer
    yield from body.pass_on(exchange, store)
    if changes := exchange.header_changes():
        change_headers(request.META, changes)
        vars(request).pop("headers", None)  # Django caches this property.
    return None


def _follow(response: Any, exchange: Exchange, store: Store, under_asgi: bool) -> Flow[None]:
    """Shows the view's response to the exchange. A stream is shown chunk by chunk, as Django sends it."""
    if exchange.refusal:  # It came up while the view ran, and replaces the view's response.
        raise exchange.refusal
    given = headers_of(response)
    kept = exchange.begin(response.status_code, given)
    for name, value in given:
        if (name, value) not in kept:
            del response[name.decode("latin-1")]
    if not response.streaming:
        content = response.content
        passing = yield from exchange.record(content, last=True)
        if passing is not content:
            response.content = passing
        exchange.close()
        return
    # The empty chunk lets the exchange settle whatever the status alone decides.
    yield from exchange.record(b"", last=False)
    if response.is_async:
        # Django wraps `streaming_content`, so the stream itself is also kept for `_finish_unheard`.
        response.comporta_stream = AsyncStream(response, exchange, store, under_asgi)
        response.streaming_content = response.comporta_stream
    else:
        response.streaming_content = SyncStream(response, exchange, store)
    # Setting `streaming_content` added our stream's `close` to the end of Django's list. Our `close` may have
    # to read the rest of the view's stream, so it must run before that stream is closed.
    closers = response._resource_closers
    closers.insert(0, closers.pop())


def _has_sync_view(request: HttpRequest) -> bool:
    return request.resolver_match is not None and not iscoroutinefunction(request.resolver_match.func)


async def _finish_unheard(response: Any) -> None:
    """Settles and closes a response that Django will never send."""
    if stream := getattr(response, "comporta_stream", None):
        await stream.finish_unheard()
    await sync_to_async(response.close)()
