"""Joins a response's codings, its framing and the source of its cost."""

from collections.abc import Callable
from functools import lru_cache

from comporta.bodies.costs.codings import Undecodable, decoding
from comporta.bodies.costs.framing import EventStream, Framing, JsonLines
from comporta.bodies.costs.sources import tally_for
from comporta.bodies.media import media_type

_JSON_LINES = ("ndjson", "jsonl", "jsonlines", "json-lines", "/stream+json")


class CostReader:
    """`source` is "openai", "anthropic" or a path such as "response.usage.total".

    Nothing in a response makes it raise. A figure that cannot be used, or a coding that cannot be undone,
    is described in `problem`. A response that merely has no figure is no problem: errors have none.
    """

    __slots__ = ("_framing", "_tally", "feed")

    feed: Callable[[bytes], None]  # an attribute, which saves each event of a stream a call

    def __init__(self, source: str, content_type: str, content_encoding: str = "") -> None:
        tally = self._tally = tally_for(source)
        self._framing = _framing_of(content_type)(tally)
        self.feed = self._framing.feed
        if not content_encoding:
            return
        decode: Callable[[bytes], None] | None = decoding(content_encoding, self.feed)

        def feed(chunk: bytes) -> None:
            nonlocal decode
            try:
                if decode:
                    decode(chunk)
            except Undecodable as error:
                decode = None
                tally.reject(str(error))

        self.feed = feed

    def figure(self) -> int | None:
        """The cost, asked for once the response has ended or been cut."""
        self._framing.end_document()
        return self._tally.figure

    @property
    def at_least(self) -> int:
        """The latest cost that was reported, final or not. Read it after `figure`."""
        return self._tally.at_least

    @property
    def problem(self) -> str | None:
        """A sentence for the log, which quotes nothing of the body. Read it after `figure`."""
        return self._tally.problem


@lru_cache(maxsize=64)
def _framing_of(content_type: str) -> type[Framing]:
    kind = media_type(content_type)
    if kind == "text/event-stream":
        return EventStream
    return JsonLines if kind.endswith(_JSON_LINES) else Framing
