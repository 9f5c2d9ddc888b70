"""Gets the values of a few named fields, such as the model that a request asks for."""

import json
import re
from functools import lru_cache
from typing import Any, BinaryIO

from msgspec import Raw

from comporta.bodies.body_refused import BodyRefused
from comporta.bodies.byte_range import ByteRange
from comporta.bodies.fields.forms import FormField, urlencoded_pieces
from comporta.bodies.fields.reader import FieldReader, WantedFields, path_of
from comporta.bodies.json_outline import FieldPath, field_repeated, outermost_members, outline
from comporta.bodies.json_windows import MAX_VALUE
from comporta.bodies.media import FORM, media_type, require_known_charset
from comporta.bodies.rules import MAX_JSON_FOR_A_FIELD

Scalar = str | int | float | bool

# A multipart header may percent-encode its field's name as `name*=`, and so hide any name from a search.
ENCODED_PART_NAME = re.compile(rb"name\*(?<!filename\*)")
# JSON may write any ASCII letter as an escape, which also hides a name from a search.
_ESCAPED_ASCII = re.compile(rb"\\u00[2-7][0-9a-f]")
# Matches the start of a JSON object: a brace, after any white space, byte order mark, or NULs of UTF-16 or
# UTF-32. Text that ends before the brace also matches, since a brace may follow.
OBJECT_START = re.compile(rb"[\s\x00\xef\xbb\xbf\xfe\xff]*(?:\{|$)")
SNIFFED_BYTES = 64
_MAX_DEPTH = 500
# Python's own parser builds an object for every value, which would be slow for a larger document.
_MAX_PARSED_WHOLE = 32 * 1024

# This parser keeps both members of a repeated name. msgspec makes only dicts, which would hide the repeat.
_pairs_parser = json.JSONDecoder(object_pairs_hook=tuple)
wanted_fields = lru_cache(maxsize=4096)(WantedFields)


def field_values(
    source: BinaryIO | ByteRange,
    content_type: str,
    fields: tuple[str, ...],
    query: bytes = b"",
    max_json: int = MAX_JSON_FOR_A_FIELD,
) -> dict[str, Scalar]:
    """Returns the value of each of the dotted `fields` that the query or the body gives. Rewinds the file.

    A value is a number or a boolean only if JSON gave it under the exact name. Every other value is text.
    So for the field `n`, `{"n": 5}` gives 5, but `{"N": 5}` gives "5", since an application may ignore `N`.

    Raises `BodyRefused` if an application could read another value than the one returned.
    """
    wanted = wanted_fields(fields)
    reader = ScalarReader(wanted)
    body = ByteRange.of(source)
    if query:
        reader.read_urlencoded([query])
    if body.size:
        reader.read_body(body, content_type, max_json)
        body.file.seek(0)
    values = reader.values
    return {name: values[path] for name, path in wanted.path_by_name.items() if path in values}


class ScalarReader(FieldReader):
    """Collects one value for each wanted field. A field that comes twice with different values is refused."""

    __slots__ = ("values",)

    def __init__(self, wanted: WantedFields) -> None:
        self._wanted = wanted
        self.values: dict[FieldPath, Scalar] = {}

    def read_body(self, body: ByteRange, content_type: str, max_json: int) -> None:
        try:
            self._read_each_way(body, content_type, max_json)
        except BodyRefused as refusal:
            # A lenient parser, or one for XML or YAML, can read a body that is malformed to us. Such a
            # body passes only if it cannot hold any of the fields.
            is_malformed = refusal.cause in ("json_malformed", "multipart_malformed")
            if not is_malformed or _may_name_a_field(body, self._wanted):
                raise

    def _read_each_way(self, body: ByteRange, content_type: str, max_json: int) -> None:
        """Reads the body in each way that an application might: as a form, as JSON, or as both."""
        # The usual Content-Type is compared as a whole, which is much faster than parsing it.
        if content_type != "application/json":
            kind = media_type(content_type)
            is_multipart = kind.startswith("multipart/")
            # UTF-16 and UTF-32, the wide charsets, can be read in JSON but not in a form.
            require_known_charset(content_type, may_be_wide=not is_multipart and kind != FORM)
            if is_multipart:
                self.read_multipart(body, content_type)
                return
            if kind in (FORM, ""):  # Rack takes a body with no Content-Type for a form.
                self.read_urlencoded(urlencoded_pieces(body))
                # A form that starts like a JSON object is read as JSON too.
                if not OBJECT_START.match(body.read(0, SNIFFED_BYTES)):
                    return
        # Many applications parse JSON whatever the Content-Type says.
        if body.size <= max_json:
            self._read_json(body, ())
        elif _may_name_a_field(body, self._wanted):  # It is too large to parse, yet it may hold a field.
            raise BodyRefused("json_too_large", limit=max_json)

    def _read_json(self, document: ByteRange, path: FieldPath) -> None:
        """`path` is empty for a whole body. Otherwise it names the form field that holds the document."""
        try:
            value = self._parse_quickly(document, path)
        except (ValueError, RecursionError):
            value = None  # `outline` tries next. It knows more encodings than UTF-8, and it names the fault.
        if value is None:
            value = outline(document, self._wanted.members, max_depth=_MAX_DEPTH, path=path)
        if type(value) is tuple:  # Both parsers give an object as a tuple of (name, value) pairs.
            self._walk_json_object(path, value)
        elif value is not None:
            self._take_non_object(path, value)

    def _parse_quickly(self, document: ByteRange, path: FieldPath) -> Any:
        """Returns None for a large document that only `outline` can read."""
        if members := outermost_members(document):
            names = self._wanted.members.get(path, ())
            return tuple([(str(name), _value_of(raw)) for name, raw in members if name.casefold() in names])
        if document.size <= _MAX_PARSED_WHOLE:  # Python's own parser also takes NaN, which its clients send.
            return _pairs_parser.decode(document.read(0, _MAX_PARSED_WHOLE).decode())
        return None

    def _path_in_form(self, name: str) -> FieldPath | None:
        for path in _paths_that_frameworks_read(name):
            # The name may be a wanted field, or an object that holds one.
            if path in self._wanted.paths or path in self._wanted.members:
                return path
            for wanted_path in self._wanted.paths:
                # A name such as `email[0]` makes the field `email` a list, which has no single value.
                if path[: len(wanted_path)] == wanted_path:
                    raise _field_unreadable(wanted_path)
        return None

    def _take_form_field(self, path: FieldPath, field: FormField) -> None:
        value = field.plain_content.read(0, MAX_VALUE + 1)
        if len(value) > MAX_VALUE:
            raise _field_unreadable(path)
        if path in self._wanted.paths:
            self._keep(path, value.decode(errors="replace"))
        elif value.strip() and OBJECT_START.match(value):
            # A form may hold JSON. For example, `options={"max_tokens":7}` gives `options.max_tokens`.
            try:
                self._read_json(ByteRange.of(value), path)
            except BodyRefused:
                raise _field_unreadable(path) from None

    def _take_json_field(self, path: FieldPath, value: Any, is_spelt_exactly: bool) -> None:
        kind = type(value)
        # An object comes as a tuple. Neither it nor a list is a single value.
        if kind is tuple or kind is list or (kind is str and len(value) > MAX_VALUE):
            raise _field_unreadable(path)
        # An application may ignore a name in another letter case, so that value is kept only as text.
        self._keep(path, value if is_spelt_exactly else str(value))

    def _take_non_object(self, path: FieldPath, value: Any) -> None:
        """A list or a scalar holds no wanted field, so that field is just absent."""

    def _keep(self, path: FieldPath, value: Scalar) -> None:
        if path in self.values and str(self.values[path]) != str(value):
            raise field_repeated(path)
        self.values[path] = value


def _value_of(raw: Raw) -> Any:
    value, _ = _pairs_parser.raw_decode(str(raw, "utf-8"))
    return value


def _paths_that_frameworks_read(name: str) -> tuple[FieldPath, ...]:
    """Returns the paths that a form field's name may stand for: the usual one, and then PHP's.

    PHP ends a name at a NUL and turns its dots and spaces into `_`. So it reads `.method` as `_method`.
    """
    if name.isidentifier():
        return ((name.casefold(),),)
    name_in_php = re.sub("[. ]", "_", name.partition("\0")[0].lstrip(" "))
    return path_of(name), path_of(name_in_php)


def _may_name_a_field(body: ByteRange, wanted: WantedFields) -> bool:
    """Whether the body spells the last segment of a wanted field's name, or has an escape that could."""
    names = [re.compile(re.escape(path[-1].encode())) for path in wanted.paths if path]
    return body.spells([*names, _ESCAPED_ASCII, ENCODED_PART_NAME])


def _field_unreadable(path: FieldPath) -> BodyRefused:
    return BodyRefused("field_unreadable", field=".".join(path), limit=MAX_VALUE)
