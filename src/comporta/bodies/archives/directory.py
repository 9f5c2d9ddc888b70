"""A ZIP's central directory: where it is and what it lists."""

import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from comporta.bodies.byte_range import ByteRange
from comporta.bodies.errors import BodyRefused

LOCAL_SIGNATURE = b"PK\x03\x04"
RECORD_SIGNATURE = b"PK\x01\x02"
END_SIGNATURE = b"PK\x05\x06"
_END64_SIGNATURE = b"PK\x06\x06"
_LOCATOR_SIGNATURE = b"PK\x06\x07"

_END = struct.Struct("<4xHH2xHIIH")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s28xQQQ")
_RECORD = struct.Struct("<4s4xHH4xIIIHHH8xI")
_EXTRA = struct.Struct("<HH")

IN_ZIP64 = 0xFFFFFFFF
# How far from the end a reader looks for the end record: its own size and the longest comment.
END_REACH = _END.size + 0x10000
_NOT_ASCII = re.compile(rb"[\x80-\xff]+")
_MAX_FALSE_ENDS = 16


class Directory(NamedTuple):
    records: ByteRange
    start: int
    prefix: int  # bytes before the ZIP that its offsets do not count
    declared_entries: int


class Entry(NamedTuple):
    offset: int
    packed_size: int
    size: int
    crc: int
    method: int
    flags: int
    name_hash: int


def last_end_record(content: ByteRange) -> int | None:
    return max(_end_records(content), default=None)


def find_directory(archive: ByteRange) -> Directory:
    """Readers find the directory in different ways. Every way must lead to the same one."""
    end = last_end_record(archive)
    if end is None:
        raise BodyRefused("zip_damaged" if archive.read(0, 4) == LOCAL_SIGNATURE else "not_a_zip")
    disk, first_disk, entries, size, offset, comment = read_record(_END, archive, end)
    finish = end + _END.size + comment
    if disk not in (0, 0xFFFF) or first_disk != disk or finish > archive.size:
        raise BodyRefused("zip_damaged")
    if finish < archive.size:
        _check_trailer(archive, finish)
    if archive.read(end - _LOCATOR.size, 4) == _LOCATOR_SIGNATURE:
        _, stated_end = read_record(_LOCATOR, archive, end - _LOCATOR.size)
        end -= _LOCATOR.size + _END64.size
        signature, entries, size64, offset64 = read_record(_END64, archive, end)
        if signature != _END64_SIGNATURE or stated_end != offset64 + size64:
            raise BodyRefused("zip_damaged")
        if size not in (size64, IN_ZIP64) or offset not in (offset64, IN_ZIP64):
            raise BodyRefused("zip_inconsistent")
        size, offset = size64, offset64
    start = end - size
    if start < offset:
        raise BodyRefused("zip_damaged")
    if start > offset and (
        archive.read(offset, 4) == RECORD_SIGNATURE or archive.read(offset + size, 4) == _END64_SIGNATURE
    ):
        raise BodyRefused("zip_inconsistent")
    return Directory(archive.cut(start, end), start, start - offset, entries)


def _check_trailer(archive: ByteRange, start: int) -> None:
    """Servers and mailers add text or padding after a ZIP. It must lead no reader to other entries."""
    if LOCAL_SIGNATURE in archive.read(start, END_REACH):
        raise BodyRefused("zip_inconsistent")
    # Some readers pass over end records until they meet one whose comment ends where the file does.
    for end in _end_records(archive):
        if end + _END.size + read_record(_END, archive, end)[-1] == archive.size:
            raise BodyRefused("zip_inconsistent")


def name_hash(name: bytes) -> int:
    """Windows writers may spell a name twice, with either slash and in two code pages."""
    name = name.replace(b"\\", b"/")
    return hash(name if name.isascii() else _NOT_ASCII.sub(b"?", name))


def listed_entries(directory: Directory) -> Iterator[tuple[bytes, Entry]]:
    records = directory.records
    at = count = 0
    while at < records.size:
        signature, flags, method, crc, packed_size, size, name_size, extra_size, comment_size, offset = (
            read_record(_RECORD, records, at)
        )
        name_and_extra = records.read(at + _RECORD.size, name_size + extra_size)
        at += _RECORD.size + name_size + extra_size + comment_size
        if signature != RECORD_SIGNATURE or at > records.size:
            raise BodyRefused("zip_damaged")
        if IN_ZIP64 in (size, packed_size, offset):
            size, packed_size, offset = widen(name_and_extra[name_size:], size, packed_size, offset)
        if offset + directory.prefix >= directory.start:
            raise BodyRefused("zip_damaged")
        name = name_and_extra[:name_size]
        count += 1
        yield name, Entry(offset + directory.prefix, packed_size, size, crc, method, flags, name_hash(name))
    if (count - directory.declared_entries) % 0x10000:  # writers without ZIP64 let the count wrap
        raise BodyRefused("zip_inconsistent")


def widen(extra: bytes, *values: int) -> list[int]:
    """Replaces each value that did not fit in 32 bits by the one in the ZIP64 extra field."""
    at = 0
    while at + _EXTRA.size <= len(extra):
        tag, size = _EXTRA.unpack_from(extra, at)
        at += _EXTRA.size + size
        needed = values.count(IN_ZIP64)
        if tag == 1 and size >= 8 * needed and at <= len(extra):
            wide = iter(struct.unpack_from(f"<{needed}Q", extra, at - size))
            return [next(wide) if value == IN_ZIP64 else value for value in values]
    raise BodyRefused("zip_damaged")


def looks_like_zip(content: ByteRange) -> bool:
    """Whether some reader would open this as a ZIP. Four bytes that match by chance are not enough."""
    if content.read(0, 4) == LOCAL_SIGNATURE:
        return True
    for count, end in enumerate(_end_records(content)):
        if count == _MAX_FALSE_ENDS or content.read(end - _LOCATOR.size, 4) == _LOCATOR_SIGNATURE:
            return True
        if end + _END.size <= content.size:
            *_, size, offset, _ = read_record(_END, content, end)
            if RECORD_SIGNATURE in (content.read(end - size, 4), content.read(offset, 4)):
                return True
    return False


def _end_records(content: ByteRange) -> Iterator[int]:
    tail_start = max(0, content.size - END_REACH)
    return (tail_start + at for at in content.cut(tail_start, content.size).find_all(END_SIGNATURE))


def read_record(layout: struct.Struct, span: ByteRange, at: int) -> tuple[Any, ...]:
    try:
        return layout.unpack(span.read(at, layout.size))
    except struct.error:
        raise BodyRefused("zip_damaged") from None
