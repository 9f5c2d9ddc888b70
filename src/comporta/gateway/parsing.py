"""Reads a caller's bytes into requests, with llhttp."""

import re
from collections import deque
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import httptools

from comporta.dialects.writing import Header
from comporta.engine.request import Refusal, Request

MAX_HEAD = 64 * 1024
SLICE = 4096  # the most that is parsed at once, which bounds the requests that wait

_HOST = re.compile(rb"(\[[\w:.%-]+\]|[\w.~%!$&'()*+,;=-]*)(:\d*)?")


class Incoming:
    """A request whose head has arrived, and as much of its body as nobody has taken yet."""

    __slots__ = (
        "buffered",
        "chunks",
        "complete",
        "failure",
        "headers",
        "keep_alive",
        "request",
        "version",
        "wanted",
        "websocket",
    )

    def __init__(self, request: Request, headers: list[Header], version: bytes, keep_alive: bool) -> None:
        self.request, self.headers, self.version, self.keep_alive = request, headers, version, keep_alive
        self.chunks: list[bytes] = []
        self.buffered = 0
        self.complete = self.websocket = False
        self.wanted = True  # until it is answered
        self.failure: Refusal | None = None  # why the body will never be complete


def read_request(method: str, target: bytes, headers: list[Header], peer: str) -> Request:
    url = httptools.parse_url(target)
    raw_path = url.path or b"/"
    path = raw_path.decode("ascii")
    return Request(method, unquote(path) if "%" in path else path, raw_path, url.query or b"", headers, peer)


@lru_cache(maxsize=256)
def _is_host(value: bytes) -> bool:
    return _HOST.fullmatch(value) is not None


class RequestParser:
    def __init__(self, peer: str) -> None:
        self.waiting: deque[Incoming] = deque()
        self.fault: Refusal | None = None  # in a head, to be answered after the requests before it
        self.ended = False  # no more HTTP follows
        self.in_head = False
        self.target = b""  # of the latest request
        self._peer = peer
        self._parser: Any = httptools.HttpRequestParser(self)
        self._reading: Incoming | None = None
        self._unparsed = 0  # bytes since the parser last gave us a head or a piece of a body

    def feed(self, data: bytes | memoryview) -> bytes:
        """Returns what follows a WebSocket's handshake."""
        self._unparsed += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            rest = bytes(data[upgrade.args[0] :])
            return rest if self.ended else self._read_again_without_upgrade(rest)
        except httptools.HttpParserError as error:
            cause = error.__context__
            self.fail(cause if isinstance(cause, Refusal) else Refusal("malformed_request"))
        else:
            if self._unparsed > MAX_HEAD + SLICE:
                self.fail(Refusal("headers_too_large", limit=MAX_HEAD))
        return b""

    def fail(self, refusal: Refusal) -> None:
        """Read no further."""
        if self._reading:
            self._reading.failure, self._reading.keep_alive = self._reading.failure or refusal, False
        elif not self.ended:
            self.fault = refusal
        self.ended, self._parser = True, None  # it refers back to us

    def _read_again_without_upgrade(self, rest: bytes) -> bytes:
        """Java offers h2c on every request, and the parser stops short of the body."""
        parser, self._parser = self._parser, httptools.HttpRequestParser(self)
        lines = [b"%b %b HTTP/%b" % (parser.get_method(), self.target, parser.get_http_version().encode())]
        lines += [b"%b: %b" % header for header in self._headers if header[0] != b"upgrade"]
        return self.feed(b"\r\n".join(lines) + b"\r\n\r\n" + rest)

    def on_message_begin(self) -> None:
        if self.ended:
            raise ValueError("a request after the last")
        self.in_head, self.target = True, b""
        self._headers: list[Header] = []

    def on_url(self, piece: bytes) -> None:
        self.target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.in_head:  # trailers are dropped
            self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        if self._unparsed > SLICE and (
            len(self.target) + sum([len(name) + len(value) + 4 for name, value in headers]) > MAX_HEAD
        ):
            raise Refusal("headers_too_large", limit=MAX_HEAD)
        self.in_head, self._unparsed = False, 0
        method, version = parser.get_method().decode(), parser.get_http_version()
        request = read_request(method, self.target, headers, self._peer)

        host = request.single(b"host")
        if not (version == "1.0" if host is None else _is_host(host)):
            raise Refusal("invalid_header", header="Host")
        if self.target[0] not in b"/*":  # a whole URL beats the header
            host = re.split(rb"[/?#]", self.target)[2]
            if not _is_host(host):
                raise ValueError("credentials in the URL")
            request.headers[b"host"] = host
        if method == "CONNECT" or not (
            version == "1.1" or (version == "1.0" and b"transfer-encoding" not in request.headers)
        ):
            raise ValueError("not for a gateway of HTTP/1")

        incoming = Incoming(
            request, headers, version.encode(), version == "1.1" and parser.should_keep_alive()
        )
        if parser.should_upgrade():
            asked = method, version, request.headers.get(b"upgrade", b"").lower(), request.has_body
            if asked != ("GET", "1.1", b"websocket", False):
                return
            incoming.websocket, incoming.keep_alive = True, False
        self._reading = incoming
        self.waiting.append(incoming)

    def on_body(self, chunk: bytes) -> None:
        incoming, self._unparsed = self._reading, 0
        if incoming and incoming.wanted:
            incoming.chunks.append(chunk)
            incoming.buffered += len(chunk)

    def on_message_complete(self) -> None:
        incoming, self._reading = self._reading, None
        if incoming:
            incoming.complete, self.ended = True, not incoming.keep_alive
