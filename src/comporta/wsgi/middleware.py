"""Puts a gate in front of a WSGI application."""

from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from comporta.engine.admission import ADMISSION
from comporta.engine.principals import Identify
from comporta.flow import run
from comporta.gate import Gate
from comporta.wsgi.environ import CallerInput, answer_body, request_of, start_answer
from comporta.wsgi.passage import Passage
from comporta.wsgi.relay import Relay


class GateMiddleware:
    def __init__(self, app: WSGIApplication, *, gate: Gate, identify: Identify | None = None) -> None:
        self.app, self.gate = app, gate
        self._identify = identify or gate.identify
        gate.housekeeper.start()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        gate = self.gate
        if not gate.housekeeper.running:  # threads do not survive a fork
            gate.housekeeper.start()
        request = request_of(environ)
        admission = environ[ADMISSION] = run(gate.engine.admit(request, self._identify), gate.store)
        if admission.answer:
            start_answer(admission.answer, start_response)
            return answer_body(admission.answer, request, CallerInput(environ))
        if admission.exchange:
            return Relay(self.app, admission, admission.exchange, gate.store, environ, start_response)
        return Passage(admission, start_response).run(self.app, environ)
