"""Reads the few wanted members of a JSON document of any size, and only checks that the rest is valid."""

import json
import operator
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from comporta.bodies.body_refused import BodyRefused
from comporta.bodies.byte_range import ByteRange
from comporta.bodies.json_windows import CONTINUED, MAX_DIGITS, windows

# The names that lead to a field, in folded case. `Options.max_tokens` is `("options", "max_tokens")`.
FieldPath = tuple[str, ...]
# For the path of each object that is read, the names of its members that are read, in folded case.
WantedMembers = Mapping[FieldPath, Collection[str]]
# For the path of each list that is counted, the function to call with the number of newly found items.
ItemCounters = Mapping[FieldPath, Callable[[int], None]]

_MAX_READ_AT_ONCE = 256 * 1024  # Larger JSON is read in windows, so that memory stays flat.

# Half of a surrogate pair is valid JSON, but msgspec refuses it. These find a lone first or second half.
_HALF_PAIRS = (
    re.compile(rb"\\u[dD][89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])"),
    re.compile(rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}(?<!\\u[dD][89abAB]..\\u....)"),
)


class _DistinctName(str):
    """A member's name that equals no other name, so that a dict keeps both members of a repeated name."""

    __slots__ = ()
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


# Each of these decodes one level at most. `Raw` leaves the values below that level as text.
_validate = msgspec.json.Decoder(Raw).decode
_decode_items = msgspec.json.Decoder(list[Raw]).decode
_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_members_with_repeats = msgspec.json.Decoder(dict[_DistinctName, Raw], dec_hook=operator.call).decode


def members_leading_to(paths: Collection[FieldPath]) -> WantedMembers:
    """For example, the path `("a", "b")` gives `{(): {"a"}, ("a",): {"b"}}`."""
    members: dict[FieldPath, set[str]] = {}
    for path in paths:
        for depth, name in enumerate(path):
            members.setdefault(path[:depth], set()).add(name)
    return members


def field_repeated(path: FieldPath) -> BodyRefused:
    return BodyRefused("field_repeated", field=".".join(path))


def outermost_members(document: ByteRange) -> list[tuple[str, Raw]]:
    """Returns each member of an ordinary JSON object, repeats included, with its value still as JSON.

    This is several times faster than `outline`. The list is empty if the document is large, is not in UTF-8,
    is no object, or is anything else that msgspec refuses. Only a slower reader can then tell what it holds.
    """
    if document.parsed is None:
        document.parsed = []
        if document.size <= _MAX_READ_AT_ONCE:
            text = document.read(0, document.size)
            try:
                text.decode()  # msgspec does not check the encoding of the strings that it skips.
                document.parsed = list(_decode_members_with_repeats(text).items())
            except (msgspec.DecodeError, ValueError, RecursionError):
                pass
    members: list[tuple[str, Raw]] = document.parsed
    return members


def outline(
    document: ByteRange,
    wanted: WantedMembers,
    *,
    max_depth: int,
    path: FieldPath = (),
    item_counters: ItemCounters | None = None,
    errors: str = "strict",
) -> Any:
    """Returns the document's value, cut down to the `wanted` members.

    An object becomes a tuple of (name, value) pairs, and every list becomes `[]`. For example, if `a` and
    `b` are wanted, `{"a": 1, "b": [2, 3], "c": 4}` gives `(("a", 1), ("b", []))`.

    `path` is the path of the document itself, for JSON inside a form field. Each function in
    `item_counters` is called as items are found in the list at its path. `errors` is as for `bytes.decode`.

    A wanted name that comes twice in one object is refused, because parsers differ: they take the first,
    take the last, or merge the two.
    """
    root = _OutlineNode(path, wanted, item_counters or {})
    for window in windows(document, max_depth, errors):
        root.read(checked_window(window))
    return root.outline()


def checked_window(window: bytes) -> Raw:
    """Returns the window's JSON in a form that msgspec can decode. Refuses the body if it is not valid."""
    try:
        return _validate(window)
    except msgspec.DecodeError:
        # Half of a surrogate pair is valid JSON, but msgspec refuses it. So replace any, and try again.
        for half_pair in _HALF_PAIRS:
            window = half_pair.sub("\N{REPLACEMENT CHARACTER}".encode(), window)
    try:
        return _validate(window)
    except msgspec.DecodeError:
        raise BodyRefused("json_malformed") from None


class _OutlineNode:
    """One wanted value of the document. It may span several windows, so it is read one part at a time."""

    def __init__(self, path: FieldPath, wanted: WantedMembers, item_counters: ItemCounters) -> None:
        self._path = path
        self._wanted = wanted
        self._item_counters = item_counters
        self._first_byte = b""  # `{` for an object, `[` for a list, else a scalar's. Empty until `read`.
        self._scalar: object = None
        # The wanted members by their folded names. Each comes with its name as the document spells it.
        self._members: dict[str, tuple[str, _OutlineNode]] = {}
        # The last member of the latest window, which the next window continues. None if it is not wanted.
        self._last_member: _OutlineNode | None = None

    def read(self, part: Raw) -> None:
        """Reads the part of this value that one window holds."""
        first_byte = bytes(memoryview(part)[:1])
        is_continuation = bool(self._first_byte)
        if is_continuation and first_byte not in b"[{":
            return  # The value ended in the previous window, and this part is only its placeholder.
        self._first_byte = first_byte
        if first_byte == b"{":
            if self._path in self._wanted:
                self._read_members(part)
        elif first_byte == b"[":
            if add_items := self._item_counters.get(self._path):
                # A continued list starts with an item that the previous window has counted.
                item_count = len(_decode_items(part))
                add_items(item_count - 1 if is_continuation else item_count)
        else:
            text = bytes(part)
            # Python refuses to read a very long integer, so only its first digits are read.
            is_integer = text.lstrip(b"-").isdigit()
            self._scalar = json.loads(text[:MAX_DIGITS] if is_integer else text)

    def _read_members(self, part: Raw) -> None:
        """Reads the wanted members in one window's part of an object. Refuses a repeated wanted name."""
        members = _decode_members(part)
        # The rest of a member that the previous window began comes under the name CONTINUED.
        continued = members.pop(CONTINUED, None)
        if continued is not None and self._last_member:
            self._last_member.read(continued)
        if members:  # Another member has begun, so the continued one is over.
            self._last_member = None
        wanted_names = self._wanted[self._path]
        if set(wanted_names).isdisjoint(map(str.casefold, members)):
            return
        # This loop is slow, but it runs at most about once for each wanted name, since a repeat is refused.
        for spelling, value in _decode_members_with_repeats(part).items():
            name = spelling.casefold()
            if name in self._members:
                raise field_repeated((*self._path, name))
            if name in wanted_names:
                member = _OutlineNode((*self._path, name), self._wanted, self._item_counters)
                member.read(value)
                self._members[name] = str(spelling), member
                self._last_member = member
            else:
                self._last_member = None

    def outline(self) -> Any:
        if self._first_byte == b"{":
            return tuple((spelling, member.outline()) for spelling, member in self._members.values())
        return [] if self._first_byte == b"[" else self._scalar
