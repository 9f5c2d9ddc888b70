"""Puts a gate in front of a WSGI application."""

from collections.abc import Iterable
from functools import partial
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from comporta.engine.admission import ADMISSION
from comporta.engine.auth.identifying import Identify
from comporta.frameworks.adoption_mistakes import MistakeLog
from comporta.frameworks.application_cors import ApplicationCors
from comporta.frameworks.databases import with_connections_managed
from comporta.frameworks.detection import find_framework
from comporta.frameworks.handlers import GATE
from comporta.frameworks.own_refusals import OnRefusal
from comporta.gate import Gate
from comporta.stores.flows import run
from comporta.wsgi.answers import answer_body, start_answer, with_write, without_body
from comporta.wsgi.chunked import with_content_length
from comporta.wsgi.environ import is_granian, remove_secret, request_of
from comporta.wsgi.inputs import CallerInput, peek_body
from comporta.wsgi.refusal_pages import RefusalPages
from comporta.wsgi.relay import Relay


class GateMiddleware:
    def __init__(
        self,
        app: WSGIApplication,
        *,
        gate: Gate,
        identify: Identify | None = None,
        on_refusal: OnRefusal | None = None,
    ) -> None:
        """`on_refusal` gets a `Refused`, and returns the framework's response or None for ours."""
        self.app, self.gate = app, gate
        self._identify = with_connections_managed(gate.identifying(identify), app)
        self._pages = None if on_refusal is None else RefusalPages(on_refusal, app)
        self._mistakes = MistakeLog(app)
        self._add_cors = ApplicationCors(app).add_to
        self._app = with_content_length(app, gate.spool) if find_framework(app)[0] == "django" else app
        gate.housekeeper.start()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        gate = self.gate
        if not gate.housekeeper.running:  # Threads do not survive a fork.
            gate.housekeeper.start()
        if gate.policy is not self._mistakes.policy:
            self._mistakes.check(gate)
        request = request_of(environ, self._add_cors)
        request.peek_body, request.reading_blocks = partial(peek_body, environ), True
        admission = environ[ADMISSION] = run(gate.engine.admit(request, self._identify), gate.store)
        request.peek_body = None  # It leads back to the request, through the environ.
        # Handlers, and limits beside the code, find the admission and the gate in the environ.
        environ[GATE] = gate
        if request.removal:  # The API key came in a place such as the query.
            remove_secret(environ, request.removal, request.query)
        if answer := admission.answer:  # Comporta answers by itself, as with a refusal.
            if self._pages:
                answer = self._pages.instead_of(answer, admission, environ)
            start_answer(answer, start_response, request)
            return answer_body(answer, request, CallerInput(environ))
        if is_granian(environ):
            start_response = with_write(start_response)
        # A CORS preflight passes with no credentials, so its answer may have to go without its body.
        app = without_body(self._app) if admission.withholds_body else self._app
        return Relay(app, admission, gate.store, environ, start_response, self._pages).run()
