"""The values of a few named fields, wherever an application could read them."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, BinaryIO

from comporta.bodies.byte_range import ByteRange
from comporta.bodies.errors import BodyRefused
from comporta.bodies.fields import path_of, require_known_charset
from comporta.bodies.forms import multipart_fields, unquote, urlencoded_fields, urlencoded_pieces
from comporta.bodies.json_outline import Path, outline, wanted_for
from comporta.bodies.json_windows import MAX_VALUE
from comporta.bodies.media import FORM, media_type
from comporta.bodies.rules import MAX_JSON_FOR_A_FIELD

Scalar = str | int | float | bool

ENCODED_NAME = re.compile(rb"name\*(?<!filename\*)")  # of a part
_MAX_DEPTH = 500
_PARSED_WHOLE = 32 * 1024
_OBJECT_START = re.compile(rb"[\s\x00\xef\xbb\xbf\xfe\xff]*(?:\{|$)")
# An object becomes a tuple of pairs. A dict, which is all that msgspec makes, would hide a repeated name.
_decode = json.JSONDecoder(object_pairs_hook=tuple).decode


def field_values(
    file: BinaryIO,
    content_type: str,
    fields: tuple[str, ...],
    query: bytes = b"",
    max_json: int = MAX_JSON_FOR_A_FIELD,
) -> dict[str, Scalar]:
    """The values of those dotted `fields` that JSON, a form or the query gives. The file is left rewound.

    Only JSON that spells the name exactly gives a number. What an application might pass over is text.
    Raises `BodyRefused` if an application could read another value than the one returned.
    """
    wanted, body = _wanted(fields), ByteRange(file, 0, file.seek(0, 2))
    found: dict[Path, Scalar] = {}
    if query:
        wanted.read_urlencoded([query], found)
    if body.size:
        try:
            wanted.read_body(body, content_type, max_json, found)
        except BodyRefused as refusal:
            # Lenient parsers, and those of XML or YAML, read what we cannot.
            if refusal.cause not in ("json_malformed", "multipart_malformed") or wanted.named_in(body):
                raise
        file.seek(0)
    return {field: found[path] for field, path in wanted.paths.items() if path in found}


class _Wanted:
    def __init__(self, fields: tuple[str, ...]) -> None:
        self.paths = {field: path_of(field) for field in fields}
        self._leaves = set(self.paths.values())
        self._spellings = {name for field in fields for name in field.split(".")}
        self._members = {(): set[str](), **wanted_for(self._leaves)}
        names = [re.escape(name.encode()) for path in self._leaves for name in path[-1:]]
        self._names = [*map(re.compile, [*names, rb"\\u00[2-7][0-9a-f]"]), ENCODED_NAME]

    def named_in(self, body: ByteRange) -> bool:
        return body.spells(self._names)

    def read_body(self, body: ByteRange, content_type: str, max_json: int, found: dict[Path, Scalar]) -> None:
        if content_type != "application/json":
            kind = media_type(content_type)
            multipart = kind.startswith("multipart/")
            require_known_charset(content_type, wide=not multipart and kind != FORM)
            if multipart:
                return self._read_multipart(body, content_type, found)
            if kind in (FORM, ""):  # Rack takes a body with no type for a form
                self.read_urlencoded(urlencoded_pieces(body), found)
                if not _OBJECT_START.match(body.read(0, 64)):
                    return None
        return self._read_json(body, (), max_json, found)

    def read_urlencoded(self, pieces: Iterable[bytes], found: dict[Path, Scalar]) -> None:
        for name, value in urlencoded_fields(pieces):
            if path := self._path_in_form(name):
                self._read_field(path, unquote(value), found)

    def _read_multipart(self, body: ByteRange, content_type: str, found: dict[Path, Scalar]) -> None:
        for field in multipart_fields(body, content_type):
            if path := self._path_in_form(field.name):
                require_known_charset(field.content_type, wide=False)
                self._read_field(path, field.plain_content.read(0, MAX_VALUE + 1), found)

    def _path_in_form(self, name: str) -> Path | None:
        for path in form_paths(name):
            if path in self._leaves or path in self._members:
                return path
            for leaf in self._leaves:
                if path[: len(leaf)] == leaf:  # `email[0]`
                    raise _unreadable(leaf)
        return None

    def _read_field(self, path: Path, value: bytes, found: dict[Path, Scalar]) -> None:
        if len(value) > MAX_VALUE:
            raise _unreadable(path)
        if path in self._leaves:
            _keep(path, value.decode(errors="replace"), found)
        elif value.strip() and _OBJECT_START.match(value):
            try:
                self._read_json(ByteRange.of(value), path, MAX_VALUE, found)
            except BodyRefused:
                raise _unreadable(path) from None

    def _read_json(self, document: ByteRange, path: Path, max_json: int, found: dict[Path, Scalar]) -> None:
        if document.size > max_json:
            if self.named_in(document):
                raise BodyRefused("json_too_large", limit=max_json)
            return
        try:
            value = (
                _decode(document.read(0, _PARSED_WHOLE).decode()) if document.size <= _PARSED_WHOLE else None
            )
        except (ValueError, RecursionError):
            value = None  # `outline` knows more encodings, and names the fault
        if value is None:
            value = outline(document, self._members, _MAX_DEPTH, path)
        if type(value) is tuple:
            self._read_members(path, value, found)

    def _read_members(
        self, parent: Path, pairs: tuple[tuple[str, Any], ...], found: dict[Path, Scalar], exact: bool = True
    ) -> None:
        names, seen = self._members[parent], []
        for spelling, value in pairs:
            if (name := spelling.casefold()) not in names:
                continue
            path, is_exact = (*parent, name), exact and spelling in self._spellings
            if name in seen:  # parsers take the first, take the last, or merge them
                raise _repeated(path)
            seen.append(name)
            if path not in self._leaves:
                if type(value) is tuple:
                    self._read_members(path, value, found, is_exact)
            elif type(value) in (tuple, list) or (type(value) is str and len(value) > MAX_VALUE):
                raise _unreadable(path)
            elif value is not None:
                _keep(path, value if is_exact else str(value), found)


_wanted = lru_cache(maxsize=4096)(_Wanted)


def form_paths(name: str) -> tuple[Path, ...]:
    """PHP ends a name at a NUL and turns its dots and spaces into `_`, so `.method` is `_method`."""
    if name.isidentifier():
        return ((name.casefold(),),)
    return path_of(name), path_of(re.sub("[. ]", "_", name.partition("\0")[0].lstrip(" ")))


def _keep(path: Path, value: Scalar, found: dict[Path, Scalar]) -> None:
    if path in found and str(found[path]) != str(value):
        raise _repeated(path)
    found[path] = value


def _repeated(path: Path) -> BodyRefused:
    return BodyRefused("field_repeated", field=".".join(path))


def _unreadable(path: Path) -> BodyRefused:
    return BodyRefused("field_unreadable", field=".".join(path), limit=MAX_VALUE)
