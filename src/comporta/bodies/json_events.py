"""A JSON document as a stream of events, so memory does not grow with the number of values."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

import ijson

from comporta.bodies.byte_range import CHUNK, ByteRange
from comporta.bodies.errors import BodyRefused

OPENS = frozenset(("start_map", "start_array"))
CLOSES = frozenset(("end_map", "end_array"))

# Valid JSON that ijson's C backend fails on: an integer beyond Python's limit on digits (it raises
# SystemError) and half a surrogate pair. Neither can be in a name or a date, so both are rewritten.
_MAX_DIGITS = 512
_LONG_DIGITS = re.compile(rb"(?<![0-9])([0-9]{%d})[0-9]+" % _MAX_DIGITS)
_WHOLE_PAIR = re.compile(rb"\\(?<!\\\\)u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_HALF_PAIR = re.compile(rb"\\u[dD](?=[89a-fA-F].{8})", re.DOTALL)  # with room for its other half to have come

Event = tuple[str, Any]


def json_events(document: ByteRange, max_depth: int, errors: str = "strict") -> Iterator[Event]:
    """Yields all that precedes a fault before refusing it."""
    depth = 0
    for events in _parse(document, errors):
        for event in events:
            if event[0] in OPENS:
                depth += 1
                if depth > max_depth:
                    raise BodyRefused("json_too_deep", limit=max_depth)
            elif event[0] in CLOSES:
                depth -= 1
            yield event


def _without_surrogates(text: bytes) -> bytes:
    text = _WHOLE_PAIR.sub(lambda pair: json.loads(b'"%s"' % pair[0]).encode(), text)
    return _HALF_PAIR.sub(rb"\\u4", text)


def _parse(document: ByteRange, errors: str) -> Iterator[list[Event]]:
    # The encodings that `json.loads` accepts, chosen as it chooses them.
    decoder = codecs.getincrementaldecoder(json.detect_encoding(document.read(0, 4)))(errors)
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events)
    at, step, held = 0, CHUNK, b""
    try:
        while chunk := document.read(at, step):
            at += len(chunk)
            text = held + decoder.decode(chunk, final=at == document.size).encode()
            text = _without_surrogates(_LONG_DIGITS.sub(rb"\1", text))
            held = text[-_MAX_DIGITS:]  # what is to be rewritten may continue in the next chunk
            if len(text) > len(held):
                parser.send(text[: -len(held)])
            # The parser scans an unfinished string again with each chunk, so a long one gets longer chunks.
            step = CHUNK if events else min(2 * step, 8 * CHUNK)
            yield events
            events.clear()
        # Without a line break, an unclosed string after the value passes.
        parser.send(_without_surrogates(held + b"\n" * 8))
        parser.close()
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        yield events
        raise BodyRefused("json_malformed") from error
    yield events
