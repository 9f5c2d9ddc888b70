"""Decompressing in pieces of bounded size."""

import bz2
import lzma
import re
import struct
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Protocol

from comporta.bodies.archives.directory import Entry, read_record
from comporta.bodies.errors import BodyRefused
from comporta.bodies.span import CHUNK, Span

STORED, _DEFLATE, _BZIP2, _LZMA = 0, 8, 12, 14
_LZMA_HEADER = struct.Struct("<2xHBI")
_LZMA_HAS_END_MARK = 0x02
# The dictionary is the one allocation whose size the archive chooses. This is the size for `xz -9`.
_MAX_DICTIONARY = 64 * 1024 * 1024
_PIECE = 4 * CHUNK


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, /, max_length: int) -> bytes: ...


_WRAPPERS: list[tuple[re.Pattern[bytes], Callable[[], Decompressor]]] = [
    (re.compile(rb"\x1f\x8b\x08"), lambda: zlib.decompressobj(16 + zlib.MAX_WBITS)),
    (re.compile(rb"BZh[1-9]1AY&SY|BZh[1-9]\x17rE8P\x90"), bz2.BZ2Decompressor),
    (re.compile(rb"\xfd7zXZ\x00"), lambda: lzma.LZMADecompressor(memlimit=_MAX_DICTIONARY + 2**20)),
]
WRAPPER_START = re.compile(b"|".join(start.pattern for start, _ in _WRAPPERS))


def entry_content(entry: Entry, data: Span) -> Iterator[bytes]:
    """All that the data inflates to, whatever size the entry declares."""
    if entry.method == STORED or not data.size:
        yield from data.chunks()
        return
    decompressor: Decompressor
    if entry.method == _DEFLATE:
        decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    elif entry.method == _BZIP2:
        decompressor = bz2.BZ2Decompressor()
    elif entry.method == _LZMA:
        decompressor = _lzma_decompressor(data)
        data = data.cut(_LZMA_HEADER.size, data.size)
    else:
        raise BodyRefused("zip_method_unknown", method=entry.method)
    used = yield from _drain(decompressor, data)
    if not decompressor.eof and (entry.method != _LZMA or entry.flags & _LZMA_HAS_END_MARK):
        raise BodyRefused("zip_damaged")
    if used != data.size:  # a streaming reader would look for the next entry in what is left
        raise BodyRefused("zip_inconsistent")


def unwrapped_content(data: Span, on_further_stream: Callable[[], None]) -> Iterator[bytes]:
    """The content of a gzip, bzip2 or xz file, which may be several streams with zeros between them."""
    while True:
        head = data.read(0, 16)
        decompressor = next((make() for start, make in _WRAPPERS if start.match(head)), None)
        if decompressor is None:
            raise BodyRefused("zip_damaged")
        used = yield from _drain(decompressor, data)
        if not decompressor.eof:
            raise BodyRefused("zip_damaged")
        for chunk in data.cut(used, data.size).chunks():
            rest = chunk.lstrip(b"\x00")
            used += len(chunk) - len(rest)
            if rest:
                break
        data = data.cut(used, data.size)
        if not data.size:
            return
        on_further_stream()


def _drain(decompressor: Decompressor, data: Span) -> Generator[bytes, None, int]:
    """Yields one stream's output and returns how many bytes of `data` the stream took."""
    used = 0
    try:
        while not decompressor.eof and (pending := data.read(used, CHUNK)):
            used += len(pending)
            while True:
                piece = decompressor.decompress(pending, max_length=_PIECE)
                yield piece
                if decompressor.eof or len(piece) < _PIECE:
                    break
                # zlib hands back the input that it has not read; bz2 and lzma keep it.
                pending = getattr(decompressor, "unconsumed_tail", b"")
    except (zlib.error, lzma.LZMAError, OSError) as error:  # bz2 reports bad data as OSError
        raise BodyRefused("zip_damaged") from error
    return used - len(decompressor.unused_data)


def _lzma_decompressor(data: Span) -> Decompressor:
    properties_size, packed, dictionary = read_record(_LZMA_HEADER, data, 0)
    if properties_size != 5:
        raise BodyRefused("zip_damaged")
    options = {"lc": packed % 9, "lp": packed // 9 % 5, "pb": packed // 45}
    try:
        return lzma.LZMADecompressor(
            lzma.FORMAT_RAW,
            filters=[{"id": lzma.FILTER_LZMA1, "dict_size": min(dictionary, _MAX_DICTIONARY), **options}],
        )
    except lzma.LZMAError as error:
        raise BodyRefused("zip_damaged") from error
