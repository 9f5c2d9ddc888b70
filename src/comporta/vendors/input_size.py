"""Estimates a request's input tokens from its content, without the JSON names and brackets around texts."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import msgspec

from comporta.bodies.body_refused import BodyRefused
from comporta.bodies.byte_range import ByteRange
from comporta.bodies.fields.forms import multipart_fields
from comporta.bodies.json_outline import checked_window, outermost_members
from comporta.bodies.json_windows import CONTINUED, bytes_left_out, windows
from comporta.vendors.vendor import BYTES_PER_TOKEN, InputRules

TOKENS_PER_FILE = 1000  # Each image, file or clip is estimated at this many tokens.

_MAX_DEPTH = 500
_DEEPEST_WALKED = 32  # A deeper value counts by its size as JSON, so that the walk cannot exhaust the stack.

# A body with more values than this is no real request. Walking them all would take long, so the rest of
# such a body counts by its bytes.
_MOST_VALUES_WALKED = 300_000

# With `float_hook`, a number such as 1e999 decodes as infinity. Otherwise it would raise and end the count.
_decode = msgspec.json.Decoder(float_hook=float).decode
_decode_outermost = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

# How a value counts: by the strings inside it, by its whole size as JSON, or not at all.
_Kind = Literal["text", "json", "nothing"]


class InputSize:
    """Adds up the input in one request's body. Its memory does not grow with the body."""

    def __init__(self, rules: InputRules) -> None:
        self._rules = rules
        self._bytes = 0  # The input that is known by its size.
        self._tokens = 0  # The input that is counted in tokens: files and token ids.
        self._values_walked = 0
        self._may_have_fillers = False
        self.members: set[str] = set()  # The body's top-level names that are in `rules.texts` or are `noted`.
        # The kind of the latest member at each depth. A large body is cut into windows (`json_windows.py`),
        # and a member that continues in the next window has lost its name there, so its kind is kept here.
        self._open_kinds: dict[int, _Kind] = {}

    @property
    def tokens(self) -> int:
        return self._tokens + self._bytes // BYTES_PER_TOKEN

    def add_file(self) -> None:
        self._tokens += TOKENS_PER_FILE

    def read_multipart(self, body: ByteRange, content_type: str) -> None:
        """Counts a form's files and texts. Stops at a malformed part, for the application to reject."""
        with suppress(BodyRefused):
            for field in multipart_fields(body, content_type):
                if field.filename is not None:
                    self.add_file()
                elif field.name in self._rules.texts:
                    self._bytes += field.content.size

    def read_json(self, body: ByteRange, noted: str = "") -> None:
        """Counts the input in a JSON body. `noted` is one more name to record in `members`, if present."""
        rules = self._rules
        for spelling, value in outermost_members(body) or self._members_in_windows(body):
            # A member that continues from the previous window keeps the kind that it had there.
            if spelling != CONTINUED:
                name = spelling.casefold()  # Servers written in Go ignore letter case.
                is_text = name in rules.texts
                if is_text:
                    self._open_kinds[0] = "text"
                else:
                    self._open_kinds[0] = "json" if name in rules.schemas else "nothing"
                if is_text or name == noted:
                    self.members.add(name)
            if (kind := self._open_kinds[0]) != "nothing":
                self._add(self._decoded(value), kind, depth=1)

    def _members_in_windows(self, body: ByteRange) -> Iterator[tuple[str, msgspec.Raw]]:
        """Stops at malformed JSON, for the application to reject."""
        self._may_have_fillers = True
        with suppress(BodyRefused, msgspec.DecodeError, ValueError):
            for window in windows(body, _MAX_DEPTH):
                yield from _decode_outermost(checked_window(window)).items()

    def _decoded(self, value: msgspec.Raw) -> Any:
        """A value that is left as raw JSON counts by its bytes."""
        try:
            return _decode(value) if self._values_walked < _MOST_VALUES_WALKED else value
        except (msgspec.DecodeError, ValueError, RecursionError):
            return value

    def _add(self, value: Any, kind: _Kind, depth: int) -> None:
        """Counts a value: by its strings if `kind` is "text", or by its whole size if it is "json"."""
        self._values_walked += 1
        if not value:
            return
        if kind == "json" or type(value) is msgspec.Raw or depth > _DEEPEST_WALKED:
            self._add_bytes(msgspec.json.encode(value))
        elif type(value) is str:
            self._add_bytes(value.encode())
        elif type(value) is dict:
            self._add_members(value, depth)
        elif type(value) is list and type(value[-1]) is int:  # The caller sent token ids instead of text.
            self._tokens += len(value)
        elif type(value) is list:
            for item in value:
                self._add(item, kind, depth + 1)

    def _add_members(self, members: dict[str, Any], depth: int) -> None:
        """Counts an object inside a text, such as a message. Each member's name decides how it counts."""
        rules = self._rules
        for name, value in members.items():
            kind: _Kind = "text"
            if name == CONTINUED:  # The member began in the previous window, and keeps its kind.
                kind = self._open_kinds.get(depth, kind)
            elif name in rules.labels:
                kind = "nothing"
            elif name in rules.media:  # A file counts as a fixed number of tokens, whatever its bytes.
                kind = "nothing"
                if value:
                    self.add_file()
            elif name in rules.arguments:
                kind = "json"
            self._open_kinds[depth] = kind
            if kind == "nothing":
                self._values_walked += 1
            else:
                self._add(value, kind, depth + 1)

    def _add_bytes(self, text: bytes) -> None:
        # A window shortens a very long string, so the bytes that it left out are added back.
        self._bytes += len(text) + bytes_left_out(text) if self._may_have_fillers else len(text)
