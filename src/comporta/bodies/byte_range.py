"""A stretch of a file, read in place."""

import io
import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO

# Small enough that no call into C on one chunk keeps other threads waiting.
CHUNK = 64 * 1024


class ByteRange:
    __slots__ = ("file", "size", "start")

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self.file = file
        self.start = start
        self.size = size

    @classmethod
    def of(cls, source: BinaryIO | bytes) -> "ByteRange":
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        return cls(file, 0, file.seek(0, io.SEEK_END))

    def read(self, at: int, size: int) -> bytes:
        """Offsets come from the body, so one that is out of range reads as nothing."""
        if not 0 <= at < self.size:
            return b""
        self.file.seek(self.start + at)
        return self.file.read(min(size, self.size - at))

    def cut(self, start: int, end: int) -> "ByteRange":
        return ByteRange(self.file, self.start + start, max(0, min(end, self.size) - start))

    def chunks(self) -> Iterator[bytes]:
        for at in range(0, self.size, CHUNK):
            yield self.read(at, CHUNK)

    def find_all(self, needle: bytes) -> Iterator[int]:
        for at in range(0, self.size, CHUNK):
            window = self.read(at, CHUNK + len(needle) - 1)
            found = window.find(needle)
            while found >= 0:
                yield at + found
                found = window.find(needle, found + 1)

    def spells(self, patterns: Sequence[re.Pattern[bytes]]) -> bool:
        """Whether a short lower-case pattern is there, in any letter case and in UTF-8, UTF-16 or UTF-32.

        Several patterns that start with fixed text are searched much faster than one with branches.
        """
        for at in range(0, self.size, CHUNK):
            text = self.read(at, CHUNK + 1024).translate(None, b"\0").lower()
            for pattern in patterns:
                if pattern.search(text):
                    return True
        return False

    def contains(self, pattern: re.Pattern[bytes], longest: int) -> bool:
        return any(pattern.search(self.read(at, CHUNK + longest)) for at in range(0, self.size, CHUNK))
