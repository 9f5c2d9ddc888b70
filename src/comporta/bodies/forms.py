"""The fields of a multipart body, a URL-encoded body or a query.

Frameworks split a sloppy multipart body in different places: Django at the boundary anywhere, Werkzeug
after a bare LF, Starlette only after CRLF. So this reader accepts only bodies that all of them split
alike. It finds each part's offsets and copies nothing.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from comporta.bodies.byte_range import CHUNK, ByteRange
from comporta.bodies.errors import BodyRefused
from comporta.bodies.media import delimiter, parameters, sole_parameter

MAX_FIELDS = 100_000
_MAX_HEADERS = 8 * 1024
_MAX_NAME = 4 * 1024
_HEADER = re.compile(r"([\w-]+):([^\x00-\x08\x0a-\x1f]*)", re.ASCII)
_DELIMITER_END = re.compile(rb"[ \t]*\r\n")
# Some parsers read fields from before the first delimiter and after the last, so only prose may be there.
_PROSE = re.compile(rb"[\w\s.,'-]*")
_QUOTED = re.compile(rb"=")
_PAIR = re.compile(rb"(?=[^&])([^&=]*)=?([^&]*)")
_WHOLE_ESCAPES = re.compile(rb".{1,%d}[^%%]{0,2}" % CHUNK, re.DOTALL)


class Field(NamedTuple):
    name: str
    content: ByteRange
    filename: str | None = None
    content_type: str = ""
    quoted_printable: bool = False

    @property
    def plain_content(self) -> ByteRange:
        """Some frameworks decode quoted-printable and some do not, so it must read the same either way."""
        if self.quoted_printable and self.content.contains(_QUOTED, 3):
            raise BodyRefused("part_encoded")
        return self.content


def multipart_fields(body: ByteRange, content_type: str) -> Iterator[Field]:
    separator = delimiter(content_type)
    if separator is None:
        raise BodyRefused("multipart_malformed")
    part_start = None
    for count, at in enumerate(body.find_all(separator)):
        _limit_fields(count)
        if at and body.read(at - 2, 2) != b"\r\n":
            break
        if part_start is None:
            _require_prose(body.cut(0, at))
        else:
            yield _part(body.cut(part_start, at))
        after = at + len(separator)
        following = body.read(after, 64)
        if following.startswith(b"--"):
            _require_prose(body.cut(after + 2, body.size))
            return
        line_end = _DELIMITER_END.match(following)
        if not line_end:
            break
        part_start = after + line_end.end()
    raise BodyRefused("multipart_malformed")


def urlencoded_fields(pieces: Iterable[bytes]) -> Iterator[tuple[str, bytes]]:
    """Each name, with its value still encoded: most values are never looked at."""
    for count, pair in enumerate(chain.from_iterable(map(_PAIR.finditer, pieces)), start=1):
        _limit_fields(count)
        yield unquote(pair[1][:_MAX_NAME]).decode(errors="replace"), pair[2]


def urlencoded_pieces(body: ByteRange) -> Iterator[bytes]:
    """The body, cut between fields. Of a field that is longer than a chunk, only the start is kept."""
    held = b""
    for chunk in body.chunks():
        whole, separator, rest = chunk.rpartition(b"&")
        if separator:
            yield held + whole
            held = b""
        held = (held + rest)[:CHUNK]
    yield held


def unquote(encoded: bytes) -> bytes:
    if b"%" not in encoded:
        return encoded.replace(b"+", b" ")
    # In pieces, because `unquote_to_bytes` makes an object for every escape.
    return b"".join(map(unquote_to_bytes, _WHOLE_ESCAPES.findall(encoded.replace(b"+", b" "))))


def _part(part: ByteRange) -> Field:
    """`part` runs from its headers to the line break before the next delimiter."""
    block, blank_line, _ = part.read(0, _MAX_HEADERS).partition(b"\r\n\r\n")
    lines = [_HEADER.fullmatch(line) for line in block.decode(errors="replace").split("\r\n")]
    headers = {line[1].lower(): line[2].strip() for line in lines if line}
    disposition = headers.get("content-disposition", "")
    name = sole_parameter(disposition, "name")
    if not blank_line or len(headers) != len(lines) or name is None:
        raise BodyRefused("multipart_malformed")
    given = parameters(disposition)
    filename = given.get("filename", given.get("filename*"))
    encoding = headers.get("content-transfer-encoding", "binary").lower()
    quoted_printable = encoding == "quoted-printable" and filename is None
    if not quoted_printable and encoding not in ("binary", "8bit", "7bit"):
        raise BodyRefused("part_encoded")
    content = part.cut(len(block) + len(blank_line), part.size - 2)
    return Field(name, content, filename, headers.get("content-type", ""), quoted_printable)


def _require_prose(outside: ByteRange) -> None:
    if outside.size > _MAX_HEADERS or not _PROSE.fullmatch(outside.read(0, outside.size)):
        raise BodyRefused("multipart_malformed")


def _limit_fields(count: int) -> None:
    if count > MAX_FIELDS:
        raise BodyRefused("too_many_fields", limit=MAX_FIELDS)
