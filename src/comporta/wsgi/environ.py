"""Translates between WSGI and the engine."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from wsgiref.types import StartResponse, WSGIEnvironment

from comporta.dialects.writing import Header
from comporta.engine.admission import Answer
from comporta.engine.request import LINGER_FOR, LINGER_IDLE, Refusal, Request

_CHUNK = 256 * 1024
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


@lru_cache(maxsize=512)
def _header_name(variable: str) -> bytes:
    """Empty for a variable that is no header."""
    is_header = variable.startswith("HTTP_") or variable in ("CONTENT_TYPE", "CONTENT_LENGTH")
    return variable.removeprefix("HTTP_").replace("_", "-").lower().encode() if is_header else b""


def request_of(environ: WSGIEnvironment) -> Request:
    headers = {
        name: value.encode("latin-1", "replace")
        for variable, value in environ.items()
        if (name := _header_name(variable)) and (value or name != b"content-length")
    }
    path, root = (
        environ.get(name, "").encode("latin-1").decode(errors="replace")
        for name in ("PATH_INFO", "SCRIPT_NAME")
    )
    query = environ.get("QUERY_STRING", "").encode("latin-1", "replace")
    method, peer = environ["REQUEST_METHOD"].upper(), environ.get("REMOTE_ADDR") or ""
    return Request(method, path or "/", None, query, headers.items(), peer, root.rstrip("/"))


def encoded(headers: Iterable[tuple[str, str]]) -> list[Header]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]


def decoded(headers: Iterable[Header]) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


class CallerInput:
    """The body as it comes from the server."""

    def __init__(self, environ: WSGIEnvironment) -> None:
        self._stream = environ["wsgi.input"]
        self._socket = environ.get("gunicorn.socket")
        length = environ.get("CONTENT_LENGTH") or ""
        # With no length, only a server that says so ends the stream by itself.
        unknown = None if environ.get("wsgi.input_terminated") else 0
        self._left = int(length) if length.isdecimal() and len(length) < 64 else unknown

    def read(self) -> tuple[bytes, bool]:
        try:
            chunk = self._stream.read(min(self._left or _CHUNK, _CHUNK)) if self._left != 0 else b""
        except Exception as error:  # each server has errors of its own for a body that breaks off
            self._left = 0
            raise Refusal(
                "caller_too_slow" if isinstance(error, TimeoutError) else "incomplete_body"
            ) from error
        if not chunk:
            self._left = 0
        elif self._left is not None:
            self._left -= len(chunk)
        return chunk, self._left != 0

    def linger(self) -> None:
        if self._left == 0 or self._socket is None:  # WSGI itself has no way to bound a read
            return
        stops_at, timeout = time.monotonic() + LINGER_FOR, self._socket.gettimeout()
        with suppress(Refusal, OSError):
            self._socket.settimeout(LINGER_IDLE)
            try:
                while self.read()[1] and time.monotonic() < stops_at:
                    pass
            finally:
                self._socket.settimeout(timeout)


def answer_body(answer: Answer, request: Request, caller_input: CallerInput | None) -> Iterator[bytes]:
    yield b"" if request.method == "HEAD" else answer.body
    if caller_input and request.has_body:
        caller_input.linger()


def start_answer(answer: Answer, start_response: StartResponse) -> None:
    start_response(f"{answer.status} {_PHRASES.get(answer.status, 'Unknown')}", decoded(answer.headers))
