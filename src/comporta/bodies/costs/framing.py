"""Finding the JSON documents in a body: the whole of it, each line, or each server-sent event."""

from codecs import BOM_UTF8

from comporta.bodies.costs.members import MemberScanner
from comporta.bodies.costs.sources import Tally

# A document up to this size is held and parsed at once, which is many times faster than scanning it.
MAX_HELD = 64 * 1024
_DATA = b"data:"


class Framing:
    """A body that is one document."""

    __slots__ = ("_held", "_scanner", "_tally")

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._held = bytearray()
        self._scanner: MemberScanner | None = None

    def extend_document(self, piece: bytes) -> None:
        if self._scanner is None:
            if len(self._held) + len(piece) <= MAX_HELD:
                self._held += piece
                return
            self._scanner = MemberScanner(self._tally.selection.wanted)
            self._scanner.feed(bytes(self._held))
            self._held.clear()
        self._scanner.feed(piece)

    def feed(self, chunk: bytes) -> None:
        self.extend_document(chunk)

    def end_document(self) -> None:
        members = None
        if self._scanner:
            members, self._scanner = self._scanner.members, None
        elif self._held:
            if self._may_have_figure():
                members = self._tally.selection.members_of(self._held)
            self._held.clear()
        if members:
            self._tally.read(members)

    def _may_have_figure(self) -> bool:
        return True


class _Stream(Framing):
    """A body of many documents, of which only those that hold the tally's marker are parsed.

    Markers are sought with `rfind`, which skips by their first byte. Their last may be a common quote.
    """

    __slots__ = ("_is_between_documents", "_marker")

    def __init__(self, tally: Tally) -> None:
        super().__init__(tally)
        self._marker = tally.selection.marker
        self._is_between_documents = True

    def _may_have_figure(self) -> bool:
        return self._marker in self._held


class JsonLines(_Stream):
    __slots__ = ()

    def feed(self, chunk: bytes) -> None:
        if self._is_between_documents and chunk.rfind(self._marker) < 0 and chunk.endswith(b"\n"):
            return
        *lines, rest = chunk.split(b"\n")
        for line in lines:
            self.extend_document(line)
            self.end_document()
        self.extend_document(rest)
        self._is_between_documents = not (self._held or self._scanner)


class EventStream(_Stream):
    """The `data` lines of an event are one document. No line is ever held whole."""

    __slots__ = ("_follows_cr", "_is_data_line", "_line_start")

    def __init__(self, tally: Tally) -> None:
        super().__init__(tally)
        self._follows_cr = self._is_data_line = False
        self._line_start = b""

    def feed(self, chunk: bytes) -> None:
        if (
            self._is_between_documents
            and chunk.rfind(self._marker) < 0
            and chunk.endswith((b"\n\n", b"\r\n\r\n"))
        ) or not chunk:
            return
        text = chunk.removeprefix(b"\n") if self._follows_cr else chunk
        self._follows_cr = chunk.endswith(b"\r")
        if ord("\r") in text:
            text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *events, rest = text.split(b"\n\n")
        for index, event in enumerate(events):
            if not index or event.rfind(self._marker) >= 0:  # the first may have begun in an earlier chunk
                self._read_lines(event + b"\n\n")
        self._read_lines(rest)
        self._is_between_documents = not (self._line_start or self._held or self._scanner)

    def _read_lines(self, text: bytes) -> None:
        *lines, rest = text.split(b"\n")
        for line in lines:
            self._extend_line(line)
            if self._is_data_line:
                self.extend_document(b"\n")
            elif not self._line_start:
                self.end_document()
            self._line_start, self._is_data_line = b"", False
        self._extend_line(rest)

    def _extend_line(self, piece: bytes) -> None:
        if self._is_data_line:
            self.extend_document(piece)
        elif piece:
            line = (self._line_start + piece).removeprefix(BOM_UTF8)
            self._line_start = line[: len(_DATA)]
            if self._line_start == _DATA:
                self._is_data_line = True
                self.extend_document(line[len(_DATA) :])
