"""Decompressing in pieces of bounded size."""

import bz2
import lzma
import re
import struct
import threading
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Protocol

import inflate64

from comporta.bodies.archives.directory import Entry, read_record
from comporta.bodies.byte_range import CHUNK, ByteRange
from comporta.bodies.errors import BodyRefused

STORED, _DEFLATE, _DEFLATE64, _BZIP2, _LZMA, _XZ = 0, 8, 9, 12, 14, 95
_LZMA_HEADER = struct.Struct("<2xHBI")
_LZMA_HAS_END_MARK = 0x02
# The dictionary is the one allocation whose size the archive chooses. This is the size for `xz -9`.
_MAX_DICTIONARY = 64 * 1024 * 1024
_PIECE = 4 * CHUNK
# inflate64 takes no bound on its output, so its input is bounded: 18 bits give at most 64 KiB.
_DEFLATE64_STEP = 128


class _Deflate64Buffers(threading.local):
    """inflate64 never releases an object that it is given, so it is always given the same ones."""

    def __init__(self) -> None:
        self.step = bytearray(_DEFLATE64_STEP)
        self.byte = bytearray(1)


_deflate64_buffers = _Deflate64Buffers()


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, /, max_length: int) -> bytes: ...


def _xz_decompressor() -> Decompressor:
    return lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=_MAX_DICTIONARY + 2**20)


_WRAPPERS: list[tuple[re.Pattern[bytes], Callable[[], Decompressor]]] = [
    (re.compile(rb"\x1f\x8b\x08"), lambda: zlib.decompressobj(16 + zlib.MAX_WBITS)),
    (re.compile(rb"BZh[1-9]1AY&SY|BZh[1-9]\x17rE8P\x90"), bz2.BZ2Decompressor),
    (re.compile(rb"\xfd7zXZ\x00"), _xz_decompressor),
]
WRAPPER_START = re.compile(b"|".join(start.pattern for start, _ in _WRAPPERS))


def entry_content(entry: Entry, data: ByteRange) -> Iterator[bytes]:
    """All that the data inflates to, whatever size the entry declares."""
    if entry.method == STORED or not data.size:
        yield from data.chunks()
        return
    if entry.method == _DEFLATE64:
        yield from _inflate64(data)
        return
    decompressor: Decompressor
    if entry.method == _DEFLATE:
        decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    elif entry.method == _BZIP2:
        decompressor = bz2.BZ2Decompressor()
    elif entry.method == _XZ:
        decompressor = _xz_decompressor()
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


def unwrapped_content(data: ByteRange, on_further_stream: Callable[[], None]) -> Iterator[bytes]:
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


def _drain(decompressor: Decompressor, data: ByteRange) -> Generator[bytes, None, int]:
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


def _inflate64(data: ByteRange) -> Iterator[bytes]:
    inflater = inflate64.Inflater()
    output = bytearray()
    for step in _deflate64_steps(data):
        if inflater.eof:  # a streaming reader would look for the next entry in what is left
            raise BodyRefused("zip_inconsistent")
        try:
            output += inflater.inflate(step)
        except ValueError as error:
            raise BodyRefused("zip_damaged") from error
        if len(output) >= _PIECE:
            yield bytes(output)
            output.clear()
    if not inflater.eof:
        raise BodyRefused("zip_damaged")
    yield bytes(output)


def _deflate64_steps(data: ByteRange) -> Iterator[bytearray]:
    """The last bytes go one at a time, which is the only way to learn where the stream ends."""
    step, byte = _deflate64_buffers.step, _deflate64_buffers.byte
    whole_steps = (data.size - 1) // _DEFLATE64_STEP * _DEFLATE64_STEP
    for chunk in data.cut(0, whole_steps).chunks():
        for at in range(0, len(chunk), _DEFLATE64_STEP):
            step[:] = chunk[at : at + _DEFLATE64_STEP]
            yield step
    for value in data.read(whole_steps, _DEFLATE64_STEP):
        byte[0] = value
        yield byte


def _lzma_decompressor(data: ByteRange) -> Decompressor:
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
