"""Where each entry's data lies.

A reader that streams follows the local headers, and one that seeks follows the directory. A ZIP passes
only if both would find the same entries.
"""

import re
import struct
from collections.abc import Iterable, Iterator

from comporta.bodies.archives.directory import IN_ZIP64, LOCAL_SIGNATURE, Entry, name_hash, read_record, widen
from comporta.bodies.archives.inflate import STORED
from comporta.bodies.byte_range import ByteRange
from comporta.bodies.errors import BodyRefused

_LOCAL = struct.Struct("<4s2xHH8xIIHH")
_PACKED_ENTRY = struct.Struct(">QQQIHHq")  # big-endian with the offset first, so bytes sort by offset
_ENCRYPTED = 0x01
_SIZES_FOLLOW = 0x08
_SHORTEST_DESCRIPTOR = 12
_HEADER = re.compile(re.escape(LOCAL_SIGNATURE))
_DESCRIPTOR_THEN_HEADER = re.compile(rb"PK\x07\x08(?:.{12}|.{20})PK\x03\x04", re.DOTALL)


def in_file_order(entries: Iterable[Entry]) -> Iterator[Entry]:
    packed = sorted(_PACKED_ENTRY.pack(*entry) for entry in entries)  # a third of the memory of tuples
    return map(Entry._make, map(_PACKED_ENTRY.unpack, packed))


def locate(area: ByteRange, entries: Iterable[Entry]) -> Iterator[tuple[Entry, ByteRange]]:
    """`area` is all that precedes the directory, and `entries` are in file order."""
    previous_end = 0
    for entry in entries:
        if entry.offset != previous_end:
            _check_gap(area, previous_end, entry.offset)
        start, flags = _read_local_header(area, entry)
        # Only a streaming reader looks for a descriptor, and it goes by the local header.
        if (flags ^ entry.flags) & _SIZES_FOLLOW:
            entry = entry._replace(flags=entry.flags ^ _SIZES_FOLLOW)
        previous_end = start + entry.packed_size
        if previous_end > area.size:
            raise BodyRefused("zip_damaged")
        yield entry, area.cut(start, previous_end)
        if entry.flags & _SIZES_FOLLOW:  # not searched, since a checksum can spell a signature by chance
            previous_end += _SHORTEST_DESCRIPTOR
    _check_gap(area, previous_end, area.size)


def check_stored_end(entry: Entry, data: ByteRange) -> None:
    """A streaming reader ends a stored entry of unstated size at the first thing like a descriptor."""
    if entry.flags & _SIZES_FOLLOW and data.contains(_DESCRIPTOR_THEN_HEADER, 28):
        raise BodyRefused("zip_inconsistent")


def _check_gap(area: ByteRange, start: int, end: int) -> None:
    """A gap may hold a data descriptor, padding or a signature block, but no entry."""
    if end < start or area.cut(start, end).contains(_HEADER, 4):
        raise BodyRefused("zip_inconsistent")


def _read_local_header(area: ByteRange, entry: Entry) -> tuple[int, int]:
    """Where the data starts, and the flags."""
    signature, flags, method, packed_size, size, name_size, extra_size = read_record(
        _LOCAL, area, entry.offset
    )
    if signature != LOCAL_SIGNATURE:
        raise BodyRefused("zip_damaged")
    if (flags | entry.flags) & _ENCRYPTED:
        raise BodyRefused("zip_encrypted")
    name_and_extra = area.read(entry.offset + _LOCAL.size, name_size + extra_size)
    if IN_ZIP64 in (size, packed_size):
        size, packed_size = widen(name_and_extra[name_size:], size, packed_size)
    # A streaming reader may take a stored entry's length from either size.
    lengths = {packed_size, size} if method == STORED else {packed_size}
    if flags & _SIZES_FOLLOW:
        lengths.discard(0)
    if (
        method != entry.method
        or name_hash(name_and_extra[:name_size]) != entry.name_hash
        or lengths - {entry.packed_size}
    ):
        raise BodyRefused("zip_inconsistent")
    return entry.offset + _LOCAL.size + name_size + extra_size, flags
