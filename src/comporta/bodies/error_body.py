"""Reading the code out of an application's error response."""

import zlib
from collections.abc import Callable
from contextlib import suppress

import ijson

from comporta.bodies.errors import BodyRefused
from comporta.bodies.json_events import json_events
from comporta.bodies.rules import DEFAULT_MAX_DEPTH
from comporta.bodies.span import Span

MAX_ERROR_BODY = 256 * 1024

_PLACES = [parent + place for parent in ("", "detail.") for place in ("codigo", "code", "error.code")]
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def _inflate(data: bytes) -> bytes:
    return zlib.decompressobj(_GZIP_OR_ZLIB).decompress(data, MAX_ERROR_BODY)


_DECODERS: dict[str, Callable[[bytes], bytes]] = {
    "identity": bytes,
    "gzip": _inflate,
    "x-gzip": _inflate,
    "deflate": _inflate,
}
_FAULTS: list[type[Exception]] = [zlib.error, BodyRefused]

with suppress(ImportError):
    import brotli

    if hasattr(brotli.Decompressor, "can_accept_more_data"):  # before 1.2 its output has no bound
        _DECODERS["br"] = lambda data: brotli.Decompressor().process(data, output_buffer_limit=MAX_ERROR_BODY)
        _FAULTS.append(brotli.error)

with suppress(ImportError):
    import zstandard

    _DECODERS["zstd"] = lambda data: zstandard.ZstdDecompressor().stream_reader(data).read(MAX_ERROR_BODY)
    _FAULTS.append(zstandard.ZstdError)

READABLE_ENCODINGS = frozenset(_DECODERS)


def error_code(body: bytes, content_encoding: str) -> str | None:
    """The body may be cut short: a code that comes before the cut is still found."""
    codings = content_encoding.lower().replace(",", " ").split()
    if not READABLE_ENCODINGS.issuperset(codings):
        return None
    texts, numbers = {}, {}
    with suppress(*_FAULTS):
        for coding in reversed(codings):
            body = _DECODERS[coding](body)
        events = json_events(Span.of(body[:MAX_ERROR_BODY]), DEFAULT_MAX_DEPTH, errors="replace")
        for place, kind, value in ijson.parse(events):
            if place in _PLACES and kind == "string":
                texts[place] = value
            elif place in _PLACES and kind == "number":
                numbers[place] = str(value)
    # A number beside a text is usually the HTTP status, so the text wins.
    codes = texts or numbers
    return next((codes[place] for place in _PLACES if place in codes), None)
