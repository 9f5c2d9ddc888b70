"""Picking a few members out of a JSON object of any size."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict, cast

import msgspec

Members = dict[str, Any]
Wanted = dict[str, "Wanted"]  # names, each with the names that are wanted inside it

_SLICE = 16 * 1024  # a pattern's memory grows with its input
_MAX_TOKEN = 512
_STRING_REST = rb'[^"\\]*+(?:\\.[^"\\]*+)*'
_TO_STRING_END = re.compile(_STRING_REST, re.DOTALL)
_TO_PUNCTUATION = re.compile(rb'[^"{}\[\],:]*+')
_TO_BRACKET = re.compile(rb'(?:[^"{}\[\]]++|"%s")*' % _STRING_REST, re.DOTALL)


class Selection:
    """Dotted paths, and a `marker` that occurs in every event of a stream that is worth parsing."""

    def __init__(self, paths: Iterable[Sequence[str]], marker: bytes) -> None:
        self.marker = marker
        self.wanted: Wanted = {}
        for path in paths:
            level = self.wanted
            for name in path:
                level = level.setdefault(name, {})
        shape = cast(Any, TypedDict)("Members", dict.fromkeys(self.wanted, Any), total=False)
        # A shape lets msgspec skip the other members, but it matches only ASCII names.
        self._decode = msgspec.json.Decoder(shape if "".join(self.wanted).isascii() else Members).decode

    def members_of(self, document: bytearray) -> Members | None:
        try:
            return cast(Members, self._decode(document))
        except (msgspec.DecodeError, ValueError, RecursionError):
            # Applications write NaN, half a surrogate pair or a byte-order mark, and their callers read it.
            scanner = MemberScanner(self.wanted)
            scanner.feed(bytes(document))
            return scanner.members


class MemberScanner:
    """Follows brackets and strings only, and keeps nothing that is not wanted.

    A streaming parser would hold each string whole, and make an object of each number in an embedding.
    """

    def __init__(self, wanted: Wanted) -> None:
        self.members: Members | None = None  # set when the object closes
        self._wanted = wanted
        self._open_objects: list[tuple[Wanted, Members]] = []
        self._skipped_depth = 0
        self._name = ""
        self._token = b""
        self._backslash = b""  # one that ended a slice, and escapes the start of the next
        self._is_in_string = self._has_ended = False

    def feed(self, chunk: bytes) -> None:
        for at in range(0, len(chunk), _SLICE):
            if not self._has_ended:
                self._scan(self._backslash + chunk[at : at + _SLICE])

    def _scan(self, text: bytes) -> None:
        at, self._backslash = 0, b""
        while at < len(text) and not self._has_ended:
            outside = _TO_BRACKET if self._skipped_depth else _TO_PUNCTUATION
            end = cast(
                re.Match[bytes], (_TO_STRING_END if self._is_in_string else outside).match(text, at)
            ).end()
            if not self._skipped_depth:
                self._keep(text[at:end] if self._is_in_string else text[at:end].strip())
            mark, at = text[end : end + 1], end + 1
            if mark == b'"':
                self._is_in_string = not self._is_in_string
                if not self._skipped_depth:
                    self._keep(mark)
            elif self._is_in_string or not mark:
                self._backslash = mark
            elif self._skipped_depth:
                self._skipped_depth += 1 if mark in b"{[" else -1
            else:
                self._punctuate(mark)

    def _keep(self, piece: bytes) -> None:
        self._token += piece[: _MAX_TOKEN - len(self._token)]

    def _punctuate(self, mark: bytes) -> None:
        token, name, self._token, self._name = self._token, self._name, b"", ""
        if not self._open_objects:
            self._has_ended = mark != b"{" or token not in (b"", BOM_UTF8)
            self._open_objects.append((self._wanted, {}))
            return
        wanted, members = self._open_objects[-1]
        if mark == b":":
            self._name = str(_scalar(token))
        elif mark == b"{" and wanted.get(name):
            members[name] = {}
            self._open_objects.append((wanted[name], members[name]))
        elif mark in b"{[":
            self._skipped_depth = 1
            if name in wanted:
                members[name] = []
        else:
            if name in wanted:
                members[name] = _scalar(token)
            if mark == b"}":
                self._open_objects.pop()
                if not self._open_objects:
                    self.members, self._has_ended = members, True


def _scalar(token: bytes) -> object:
    """One that is too long or malformed counts as an empty string, which is neither a name nor a figure."""
    try:
        return json.loads(token) if len(token) < _MAX_TOKEN else ""
    except ValueError:
        return ""
