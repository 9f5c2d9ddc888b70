"""A stretch of a file that is read in place, so that a large body is never copied into memory."""

import io
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

# The bytes that are read at a time. A call into C holds the interpreter's lock, so a chunk is kept small and
# other threads never wait long for the lock.
CHUNK = 64 * 1024
_LONGEST_SPELLING = 1024  # The longest match, in bytes, that `spells` is sure to find, even in UTF-32.


class ByteRange:
    """The `size` bytes of `file` that begin at `start`. The methods count their offsets from `start`."""

    __slots__ = ("file", "parsed", "size", "start")

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self.file = file
        self.start = start
        self.size = size
        self.parsed: Any = None  # `outermost_members` keeps its result here, since several readers need it.

    @classmethod
    def of(cls, source: "BinaryIO | bytes | ByteRange") -> "ByteRange":
        """Returns the range that covers all of `source`."""
        if isinstance(source, ByteRange):
            return source
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        return cls(file, 0, file.seek(0, io.SEEK_END))

    def read(self, at: int, size: int) -> bytes:
        """Reads up to `size` bytes. Returns `b""` if `at` is out of range, as a forged offset may be."""
        if not 0 <= at < self.size:
            return b""
        self.file.seek(self.start + at)
        return self.file.read(min(size, self.size - at))

    def cut(self, start: int, end: int) -> "ByteRange":
        """Returns the part from `start` up to `end`, as a slice would."""
        return ByteRange(self.file, self.start + start, max(0, min(end, self.size) - start))

    def chunks(self) -> Iterator[bytes]:
        for at in range(0, self.size, CHUNK):
            yield self.read(at, CHUNK)

    def overlapping_chunks(self, overlap: int) -> Iterator[bytes]:
        """Each chunk runs `overlap` bytes into the next, so that a search misses no match between the two."""
        for at in range(0, self.size, CHUNK):
            yield self.read(at, CHUNK + overlap)

    def find_all(self, needle: bytes) -> Iterator[int]:
        """Yields the offset of each occurrence of `needle`."""
        for at in range(0, self.size, CHUNK):
            chunk = self.read(at, CHUNK + len(needle) - 1)
            index = chunk.find(needle)
            while index >= 0:
                yield at + index
                index = chunk.find(needle, index + 1)

    def spells(self, patterns: Sequence[re.Pattern[bytes]]) -> bool:
        """Whether any of the patterns matches, in any letter case and in UTF-8, UTF-16 or UTF-32.

        Each pattern must be short and in lower case. This takes a list, because several patterns that start
        with fixed text are searched much faster than one pattern with branches.
        """
        for at in range(0, self.size, CHUNK):
            # Without its NULs, ASCII text in UTF-16 or UTF-32 is the same as in UTF-8.
            text = self.read(at, CHUNK + _LONGEST_SPELLING).translate(None, b"\0").lower()
            for pattern in patterns:
                if pattern.search(text):
                    return True
        return False

    def contains(self, pattern: re.Pattern[bytes], longest_match: int) -> bool:
        return any(map(pattern.search, self.overlapping_chunks(longest_match)))
