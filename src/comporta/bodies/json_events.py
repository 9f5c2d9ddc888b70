"""A JSON document as a stream of events, so memory does not grow with the number of values."""

import codecs
import json
from collections.abc import Iterator
from typing import Any

import ijson

from comporta.bodies.errors import BodyRefused
from comporta.bodies.span import CHUNK, Span

OPENS = frozenset(("start_map", "start_array"))
CLOSES = frozenset(("end_map", "end_array"))

Event = tuple[str, Any]


def json_events(document: Span, max_depth: int) -> Iterator[Event]:
    """Yields all that precedes a fault before refusing it."""
    depth = 0
    for events in _parse(document):
        for event in events:
            if event[0] in OPENS:
                depth += 1
                if depth > max_depth:
                    raise BodyRefused("json_too_deep", limit=max_depth)
            elif event[0] in CLOSES:
                depth -= 1
            yield event


def _parse(document: Span) -> Iterator[list[Event]]:
    # The encodings that `json.loads` accepts, chosen as it chooses them.
    decoder = codecs.getincrementaldecoder(json.detect_encoding(document.read(0, 4)))()
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events)
    at, step = 0, CHUNK
    try:
        while chunk := document.read(at, step):
            at += len(chunk)
            if text := decoder.decode(chunk, final=at == document.size):
                parser.send(text.encode())
            # The parser scans an unfinished string again with each chunk, so a long one gets longer chunks.
            step = CHUNK if events else min(2 * step, 8 * CHUNK)
            yield events
            events.clear()
        parser.close()
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        yield events
        raise BodyRefused("json_malformed") from error
    yield events
