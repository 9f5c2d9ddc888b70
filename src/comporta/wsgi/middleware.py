"""Puts a gate in front of a WSGI application."""

import logging
import sys
from collections.abc import Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from comporta.engine.admission import ADMISSION
from comporta.engine.callers import Identify
from comporta.engine.request import Refusal
from comporta.flow import run
from comporta.gate import Gate
from comporta.wsgi.environ import CallerInput, answer_body, decoded, encoded, request_of, start_answer
from comporta.wsgi.relay import Relay

_log = logging.getLogger("comporta")


class GateMiddleware:
    def __init__(self, app: WSGIApplication, *, gate: Gate, identify: Identify | None = None) -> None:
        self.app, self.gate = app, gate
        self._identify = identify or gate.identify
        gate.keeper.start()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        gate = self.gate
        if not gate.keeper.running:  # threads do not survive a fork
            gate.keeper.start()
        request = request_of(environ)
        admission = environ[ADMISSION] = run(gate.engine.admit(request, self._identify), gate.store)
        if admission.answer:
            start_answer(admission.answer, start_response)
            return answer_body(admission.answer, request, CallerInput(environ))
        if admission.exchange:
            return Relay(self.app, admission, admission.exchange, gate.store, environ, start_response)

        def start_with_headers(status: str, headers: list[tuple[str, str]], *exc_info: Any) -> Any:
            return start_response(status, decoded(admission.response_headers(encoded(headers))), *exc_info)

        try:
            return self.app(environ, start_with_headers)
        except Exception:  # the server's own 500 would lack our headers
            _log.exception("The application failed.")
            answer = admission.refuse(Refusal("application_error"))
            start_answer(answer, start_response, sys.exc_info())
            return answer_body(answer, request, None)
