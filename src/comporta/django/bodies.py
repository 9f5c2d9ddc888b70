"""Gives an exchange the body of Django's request, and leaves that body for the view to read."""

import asyncio
import io
from collections.abc import Iterator
from functools import partial
from typing import Any

from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest
from django.http.request import parse_header_parameters

from comporta.django.requests import is_under_asgi, lacks_length
from comporta.engine.exchange.exchange import Exchange
from comporta.engine.exchange.request_body import READ_AHEAD
from comporta.engine.request import Refusal, Request
from comporta.stores import Store
from comporta.stores.flows import Flow
from comporta.wsgi.inputs import BrokenInput, CallerInput, CheckedInput

_CHUNK = 256 * 1024


def peek_body(request: HttpRequest) -> bytes | None:
    """See `Request.peek_body`. Django keeps a body that has been read in this way."""
    if request._read_started and not hasattr(request, "_body"):  # Earlier middleware has used the body up.
        return None
    try:
        body: bytes = request.body
    except RequestDataTooBig:
        return None
    except OSError as error:  # Some bytes may be lost, so what the stream gives later is not the body.
        request._stream = BrokenInput(has_timed_out=_is_timeout(error))
        return None
    return body


def _is_timeout(error: BaseException | None) -> bool:
    """Django wraps the server's error in its own, once or twice."""
    return error is not None and (isinstance(error, TimeoutError) or _is_timeout(error.__cause__))


class BodySource:
    """Reads the body from wherever it is, since earlier middleware may have read it already."""

    def __init__(self, request: HttpRequest, seen_as: Request, on_loop: bool) -> None:
        self._request, self._on_loop = request, on_loop
        self._received = 0
        self._file: Any = request._stream  # It is None if the body comes from `_pieces` instead.
        self._position: int | None = None  # where to seek back to, before the view reads the file
        # Django would read a body with no length as empty, so such a body is read straight from the server.
        self._caller_input = CallerInput(request.META) if lacks_length(request, seen_as) else None
        # If this is true, our reading uses the body up, so the view must read it through the exchange.
        self._uses_it_up = not (request._read_started or is_under_asgi(request))

        if hasattr(request, "_body"):  # Django has the body in memory.
            self._file = io.BytesIO(request._body)
        elif is_under_asgi(request) and not self._file.closed and self._file.seekable():
            # Under ASGI, Django has put the whole body in a temporary file, which can be read twice.
            self._position = self._file.tell()
            self._file.seek(0)
        elif request._read_started and hasattr(request, "_files"):  # Django has parsed it as multipart.
            self._file = None
            self._pieces = _multipart_again(request)
            # The body that is rebuilt from the parts may not have the length that the caller stated.
            seen_as.headers.pop(b"content-length", None)
            seen_as.headers[b"transfer-encoding"] = b"chunked"
        else:  # The stream can be read only once.
            self._uses_it_up = True

    def read(self) -> Any:
        """The next chunk and whether more may follow, or an awaitable of them if the disk must be read."""
        is_on_disk = self._on_loop and self._received >= READ_AHEAD
        return asyncio.to_thread(self._read) if is_on_disk else self._read()

    def _read(self) -> tuple[bytes, bool]:
        if self._caller_input:
            return self._caller_input.read()
        try:
            chunk: bytes = next(self._pieces, b"") if self._file is None else self._file.read(_CHUNK)
        except OSError as error:
            cause = "caller_too_slow" if isinstance(error, TimeoutError) else "incomplete_body"
            raise Refusal(cause) from error
        self._received += len(chunk)
        return chunk, bool(chunk)

    def pass_on(self, exchange: Exchange, store: Store) -> Flow[None]:
        """Leaves the body for the view.

        A body that is still arriving is checked as the view reads it. A body that Django already has in full
        is checked now.
        """
        if exchange.has_edited_body:  # The view must read the edited body, and not Django's copy.
            vars(self._request).pop("_body", None)
            self._request._read_started = False
        if self._uses_it_up or exchange.has_edited_body:
            checked = self._request._stream = io.BufferedReader(CheckedInput(exchange, store))
            if self._caller_input:  # The body has yet to be measured, and that reads `wsgi.input`.
                self._request.META.update({"wsgi.input": checked, "wsgi.input_terminated": True})
            return
        more = True
        while more:  # The exchange checks each chunk as it is fetched. The view reads Django's own copy.
            _, more = yield from exchange.next_chunk()
        if self._position is not None:
            self._file.seek(self._position)


def _multipart_again(request: HttpRequest) -> Iterator[bytes]:
    """Writes a multipart body again from its parts, because Django keeps only the parts after parsing."""
    _, parameters = parse_header_parameters(request.META["CONTENT_TYPE"])
    boundary: bytes = b"--" + parameters["boundary"].encode()

    def head(name: str, more: str = "") -> bytes:
        return boundary + f'\r\nContent-Disposition: form-data; name="{_quoted(name)}"{more}\r\n\r\n'.encode()

    for name, texts in request.POST.lists():
        for text in texts:
            yield head(name) + text.encode() + b"\r\n"
    for name, files in request.FILES.lists():
        for file in files:
            yield head(name, f'; filename="{_quoted(file.name)}"\r\nContent-Type: {file.content_type}')
            file.seek(0)
            yield from iter(partial(file.read, _CHUNK), b"")
            file.seek(0)  # The view must still be able to read the file.
            yield b"\r\n"
    yield boundary + b"--\r\n"


def _quoted(name: str) -> str:
    return name.replace("\\", "\\\\").replace('"', '\\"').replace("\r", "%0D").replace("\n", "%0A")
