"""A request as the engine sees it, whatever server it came through."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from comporta.bodies import BodyRefused
from comporta.dialects.writing import Header

# Closing a connection while the caller is still sending causes a TCP reset, which can erase an answer that
# the caller has not read yet. So an edge *lingers*: it reads the rest of the body and drops it.
LINGER_FOR = 30  # the most seconds that an edge lingers
LINGER_IDLE = 1  # It stops sooner if no data comes for this many seconds.

# A body of up to this size may be read before its request is decided. See `small_bodies.py`.
SMALL_BODY = 32 * 1024

CREDENTIAL_HEADERS = b"authorization", b"x-api-key"
SUBPROTOCOLS = b"sec-websocket-protocol"

AddCors = Callable[[list[Header], "Request"], list[Header]]

is_jwt = re.compile(rb"[\w-]++\.[\w-]++\.[\w-]*+").fullmatch


class Refusal(Exception):
    """Comporta answers in place of the application."""

    # Many requests get exactly the same refusal, as when an origin is past its limit. Their refusals all
    # point to one `shared` refusal, whose `answer` is then written only once.
    shared: "Refusal | None" = None
    answer: tuple[int, list[Header], bytes] | None = None

    def __init__(self, cause: str, retry_after: int | None = None, **figures: Any) -> None:
        self.cause, self.retry_after, self.figures = cause, retry_after, figures


def refusal_of_body(error: BodyRefused) -> Refusal:
    return Refusal(error.cause, None, **error.figures)


class OutcomeLost(Refusal):
    """The request reached the application, and no whole answer came back."""


class CallerGone(OutcomeLost):
    """The work was stopped because the caller hung up. Nobody was refused."""


class Removal(NamedTuple):
    """The changes that take an API key out of a request's headers, so the application never sees it."""

    headers: dict[bytes, bytes | None]  # A value of None removes the header.
    # The WebSocket subprotocol to choose if the application chooses none. A browser that has offered
    # subprotocols closes the socket unless one is chosen.
    subprotocol: bytes | None

    def applied_to(self, headers: Iterable[Header]) -> list[Header]:
        kept = [header for header in headers if header[0] not in self.headers]
        return kept + [(name, value) for name, value in self.headers.items() if value is not None]

    def completing(self, handshake: list[Header]) -> list[Header]:
        """The headers that accept a WebSocket, with a subprotocol added if the application chose none."""
        if self.subprotocol is None or any(name.lower() == SUBPROTOCOLS for name, _ in handshake):
            return handshake
        return [*handshake, (SUBPROTOCOLS, self.subprotocol)]


class Request:
    __slots__ = (
        "add_cors",
        "from_proxy",
        "headers",
        "id",
        "is_http2_or_later",
        "method",
        "mounted_at",
        "path",
        "peek_body",
        "peer",
        "query",
        "raw_path",
        "reading_blocks",
        "removal",
        "repeated",
        "scheme",
    )

    def __init__(
        self,
        method: str,
        path: str,  # decoded, and relative to where the application is mounted
        raw_path: bytes | None,
        query: bytes,
        headers: Collection[Header] | dict[bytes, bytes],  # Names must be in lower case.
        peer: str,
        mounted_at: str = "",
        is_http2_or_later: bool = False,  # It is true from HTTP/2 on, where no header need announce a body.
        add_cors: AddCors | None = None,  # It adds the application's own CORS headers.
        scheme: str = "http",
    ) -> None:
        self.method, self.path, self.raw_path, self.query = method, path, raw_path, query
        self.peer, self.mounted_at, self.scheme = peer, mounted_at, scheme
        self.from_proxy = False  # The engine sets this if the peer is a trusted proxy.
        self.is_http2_or_later, self.add_cors = is_http2_or_later, add_cors
        self.id = b""  # `request_id_of` sets it.
        self.removal: Removal | None = None
        # An edge may set this. It gives, or awaits, the whole of a small body, or None if that breaks off.
        # It uses nothing up: whoever reads the body afterwards gets all of it.
        self.peek_body: Callable[[], Any] | None = None
        self.reading_blocks = False  # It is true under WSGI, where waiting for the body takes up a thread.
        self.repeated: Collection[bytes] = ()  # the names of the headers that came in several lines
        if isinstance(headers, dict):
            self.headers: dict[bytes, bytes] = headers
            return
        self.headers = dict(headers)
        if len(self.headers) != len(headers):
            self._join_repeated(headers)

    def _join_repeated(self, headers: Iterable[Header]) -> None:
        """Joins the lines of each repeated header into one value, and notes which were repeated."""
        lines: dict[bytes, list[bytes]] = {}
        for name, value in headers:
            lines.setdefault(name, []).append(value)
        self.headers = {name: b", ".join(values) for name, values in lines.items()}
        if b"cookie" in lines:  # HTTP/2 sends each cookie in a line of its own.
            self.headers[b"cookie"] = b"; ".join(lines[b"cookie"])
        self.repeated = {name for name, values in lines.items() if len(values) > 1}

    def single(self, name: bytes) -> bytes | None:
        """A header's value. A repeated header raises a Refusal, since the application could pick any line."""
        if name in self.repeated:
            raise Refusal("invalid_header", header=name.decode().title())
        return self.headers.get(name)

    @property
    def secret(self) -> bytes | None:
        if secret := self.headers.get(b"x-api-key"):
            return secret.strip()
        return bearer_token(self.headers.get(b"authorization", b""))

    @property
    def content_type(self) -> str:
        return self.headers.get(b"content-type", b"").decode("latin-1")

    @property
    def declared_length(self) -> int | None:
        """The Content-Length, if any. Raises a Refusal if servers could disagree on where the body ends."""
        length, coding = self.headers.get(b"content-length"), self.headers.get(b"transfer-encoding")
        if coding is not None and (length is not None or coding.strip().lower() != b"chunked"):
            raise Refusal("invalid_header", header="Transfer-Encoding")
        if length is not None and not (length.strip().isdigit() and len(length) < 64):
            raise Refusal("invalid_header", header="Content-Length")
        return None if length is None else int(length)

    @property
    def has_body(self) -> bool:
        return self.headers.get(b"content-length", b"0") != b"0" or b"transfer-encoding" in self.headers

    @property
    def may_have_body(self) -> bool:
        return self.has_body or (self.is_http2_or_later and b"content-length" not in self.headers)

    @property
    def is_preflight(self) -> bool:
        asks = b"origin" in self.headers and b"access-control-request-method" in self.headers
        return asks and self.method == "OPTIONS" and not self.has_body

    def readable_by_site(self, headers: list[Header]) -> list[Header]:
        """The headers of an answer of ours, with those that the application's CORS middleware would add."""
        return self.add_cors(headers, self) if self.add_cors and b"origin" in self.headers else headers


def bearer_token(authorization: bytes) -> bytes | None:
    words = authorization.split()
    return words[1] if len(words) == 2 and words[0].lower() == b"bearer" else None


class Headers(Mapping[str, str]):
    """Request headers, by name in any letter case. Repeated lines are joined into one."""

    def __init__(self, headers: dict[bytes, bytes]) -> None:
        self._headers = headers

    def __getitem__(self, name: str) -> str:
        return self._headers[name.lower().encode()].decode("latin-1")

    def __iter__(self) -> Iterator[str]:
        return (name.decode("latin-1") for name in self._headers)

    def __len__(self) -> int:
        return len(self._headers)
