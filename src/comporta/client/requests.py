"""A paced adapter for requests."""

import threading
import time
from typing import Any, Unpack
from urllib.parse import urlsplit

from requests import PreparedRequest, Response, exceptions
from requests.adapters import BaseAdapter, HTTPAdapter
from urllib3.exceptions import ConnectTimeoutError

from comporta.client import idempotency
from comporta.client.bodies import Body
from comporta.client.core import Call, Core
from comporta.client.drivers import run
from comporta.client.exchange import (
    CLOSE_IDLE_AFTER,
    STATUSES_WITH_CODE,
    Failure,
    Reply,
    is_bad_certificate,
    is_json,
)
from comporta.client.options import Options, Settings
from comporta.client.target import Target

__all__ = ["PacedAdapter"]


class _ClosingIdle(HTTPAdapter):
    """urllib3 keeps a connection for ever, and pacing leaves them all idle at once."""

    _used_at, _lock = 0.0, threading.Lock()

    def send(self, *args: Any, **kwargs: Any) -> Response:
        with self._lock:
            if time.monotonic() - self._used_at > CLOSE_IDLE_AFTER:
                self.close()
            self._used_at = time.monotonic()
        try:
            return super().send(*args, **kwargs)
        finally:
            self._used_at = time.monotonic()


class PacedAdapter(BaseAdapter):
    """Paces and retries the requests of a `requests.Session`, across threads.

    `adapter` does the sending; pass an `HTTPAdapter` of your own to set up its pools or TLS.
    """

    def __init__(self, adapter: BaseAdapter | None = None, **options: Unpack[Options]) -> None:
        super().__init__()
        self._core = Core(Settings(**options))
        self._adapter = adapter or _ClosingIdle(pool_maxsize=self._core.settings.max_concurrency)

    def send(self, request: PreparedRequest, stream: bool = False, *args: Any, **kwargs: Any) -> Response:
        call, request = _prepare(request)

        def send_once() -> tuple[Response, Reply]:
            response = self._adapter.send(request, stream, *args, **kwargs)
            return response, self._reply(response, stream)

        return run(self._core, call, send_once, Response.close, _classify)

    def close(self) -> None:
        self._adapter.close()

    def _reply(self, response: Response, stream: bool) -> Reply:
        status, headers = response.status_code, dict(response.headers.lower_items())
        # Unless it streams, the session would read it next. Read here, a body that breaks off is retried.
        is_needed = not stream or (status in STATUSES_WITH_CODE and is_json(headers))
        body = response.content if is_needed else b""
        return Reply(status, headers, body, self._core.clock.wall_time())


def _prepare(request: PreparedRequest) -> tuple[Call, PreparedRequest]:
    method, url = request.method or "GET", urlsplit(request.url or "")
    # requests lets a header's value be bytes.
    headers = {
        name: value.decode("latin-1") if isinstance(value, bytes) else value
        for name, value in request.headers.lower_items()
    }
    target = Target.of(method, url.netloc.rpartition("@")[2], url.path, headers, url.query, url.scheme)
    idempotency_key = idempotency.idempotency_key_for(method, headers.get("idempotency-key"))
    call = Call(target, idempotency_key, Body([request.body]))
    if idempotency_key is None or idempotency_key.set_by_caller:
        return call, request
    # Only the copy carries it, so that a redirect or a second use of the request is a call of its own.
    copy = request.copy()
    copy.headers[idempotency.HEADER] = idempotency_key.value
    return call, copy


def _classify(error: Exception) -> Failure | None:
    lost = exceptions.ConnectionError | exceptions.Timeout | exceptions.ChunkedEncodingError
    if not isinstance(error, lost) or is_bad_certificate(error):
        return None
    # requests has one class for "could not connect" and "connection lost"; urllib3's reason tells them
    # apart. A refused connection and a failed name lookup both derive from ConnectTimeoutError.
    reason = getattr(error.args[0], "reason", None) if error.args else None
    reason = getattr(reason, "original_error", reason)  # the same, on the way to a proxy
    never_connected = isinstance(error, exceptions.ConnectTimeout) or isinstance(reason, ConnectTimeoutError)
    return Failure.NOT_SENT if never_connected else Failure.MAY_HAVE_RUN
