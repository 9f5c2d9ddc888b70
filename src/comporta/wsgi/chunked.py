"""Gives a length to a body that came without one. Django reads such a body as empty."""

from collections.abc import Callable, Iterable, Iterator
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from comporta.bodies import BodyRefused, Spool, SpooledBody
from comporta.engine.admission import ADMISSION
from comporta.engine.request import Refusal
from comporta.wsgi.environ import CallerInput


def with_content_length(app: WSGIApplication, spool: Spool) -> WSGIApplication:
    def measure(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        admission = environ[ADMISSION]
        if environ.get("CONTENT_LENGTH") or not admission.request.may_have_body:
            return app(environ, start_response)
        body = spool_input(environ, spool)
        try:
            return _ClosingBoth(app(environ, start_response), body.close)
        except BaseException:
            body.close()
            raise

    return measure


def spool_input(environ: WSGIEnvironment, spool: Spool) -> SpooledBody:
    """Puts the whole body, and its length, in the environ."""
    holder = environ[ADMISSION].principal or environ[ADMISSION].origin
    body, caller_input, more = spool.open(holder.subject, None), CallerInput(environ), True
    try:
        while more:
            chunk, more = caller_input.read()
            body.write(chunk)
    except BaseException as error:
        body.close()
        if isinstance(error, BodyRefused):
            raise Refusal(error.cause, None, **error.figures) from None
        raise
    body.file.seek(0)
    environ.pop("HTTP_TRANSFER_ENCODING", None)
    environ["wsgi.input"], environ["CONTENT_LENGTH"] = body.file, str(body.size)
    return body


class _ClosingBoth:
    """The body stays open as long as the response, which may stream from it."""

    def __init__(self, chunks: Iterable[bytes], close_body: Callable[[], None]) -> None:
        self._chunks, self._close_body = chunks, close_body

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._chunks)

    def close(self) -> None:
        self._close_body()
        if close := getattr(self._chunks, "close", None):
            close()
