"""Where an account's responses wait for a replay, and how the oldest make room.

A small response is one record, written together with its idempotency key. A large one is cut into pieces,
which go to the store apart from all small changes. The names and sizes here are part of the stored format.
"""

from collections.abc import Generator
from itertools import count
from math import ceil

from comporta.dialects.writing import Header
from comporta.engine.exchange import stored_responses
from comporta.engine.exchange.response_memory import MAX_SMALL, ResponseCopy
from comporta.engine.exchange.stored_responses import Response
from comporta.flow import Bulk, Flow
from comporta.operations import ABSENT, UNBOUNDED, Advance, Change, Get, Names, Operation, Put, Reply

PIECE = 256 * 1024

_SEGMENTS = 128  # the shelf is cleared each time that it has grown by this part of its room
_DELETED_AT_ONCE = 32
_sequence = count()


def names_of(subject: str, name: str, size: int) -> list[str]:
    """The records of a response. `size` is 0 for a small one."""
    whole = f"{subject}responses/{name}"
    return [f"{whole}.{number}" for number in range(ceil(size / PIECE))] if size else [whole]


class NewResponse:
    """A response on its way to the shelf."""

    def __init__(
        self, subject: str, owner: str, headers: list[Header], body: ResponseCopy, now: float
    ) -> None:
        # Names sort by age. The sequence orders the responses of one instant.
        self.name = f"{int(now * 1e6):014x}{next(_sequence) % 16**6:06x}{owner}"
        self._subject, self._body = subject, body
        self._pieces_written = 0
        self._whole = (
            stored_responses.encode(headers, body.read(0, MAX_SMALL)) if body.size <= MAX_SMALL else None
        )
        if self._whole and len(self._whole) <= 2 * MAX_SMALL:  # headers can make it large too
            self.room, self.size = len(self._whole), 0
        else:
            self._whole, self._head = None, stored_responses.encode_head(headers)
            self.room = self.size = len(self._head) + body.size

    def shelving(self, expires_at: int) -> list[Operation]:
        """What counts its room, and writes it too if it is small."""
        counting = Advance(self._subject + "shelved", 0, self.room, UNBOUNDED, expires_at)
        if self._whole is None:
            return [counting]
        (name,) = names_of(self._subject, self.name, 0)
        return [counting, Put(name, None, "response", self._whole, expires_at)]

    def writing_pieces(self, expires_at: int) -> Bulk:
        """After a failure, another call goes on from the piece that failed."""
        return Bulk(self._write_pieces(expires_at), min(self.size, PIECE), self._subject)

    def _write_pieces(self, expires_at: int) -> Generator[Change, Reply, None]:
        names = names_of(self._subject, self.name, self.size)
        for number in range(self._pieces_written, len(names)):
            # Latin-1 makes a character of each byte, so text takes no more room than it did.
            piece = self._body.read(number * PIECE, (number + 1) * PIECE).decode("latin-1")
            value = self._head + piece if number == 0 else piece
            yield Change([Put(names[number], None, "piece", value, expires_at)])
            self._pieces_written = number + 1


def read(subject: str, name: str, size: int) -> Flow[Response | None]:
    """None if it has been cleared."""
    names = names_of(subject, name, size)
    if size:
        response: Response | None = yield Bulk(_read_pieces(names), min(size, PIECE), subject)
        return response
    (record,) = (yield Change([Get(names[0])])).seen
    return stored_responses.decode(record[1]) if record else None


def _read_pieces(names: list[str]) -> Generator[Change, Reply, Response | None]:
    pieces: list[str] = []
    for name in names:
        (record,) = (yield Change([Get(name)])).seen
        if not record:
            return None
        pieces.append(record[1])
    headers, pieces[0] = stored_responses.split_head(pieces[0])
    return Response(headers, b"".join([piece.encode("latin-1") for piece in pieces]))


def begins_segment(position: int, room: int, max_stored: int) -> bool:
    """`position` is how many bytes the account had shelved in all, before a response that takes `room`."""
    segment = _segment_size(max_stored)
    return (position + room) // segment > position // segment


def make_room(subject: str, name: str, start: int, end: int, max_stored: int, expires_at: int) -> Flow[None]:
    """Mark where a response lies, from `start` to `end`, and delete those that are now past the bound.

    A response's position is known only once it is stored, so its name cannot hold it. The marks tie
    positions to names, and the names that sort before a mark's are older.
    """
    marks = subject + "marks/"
    yield Change([Put(f"{marks}{start:016d}{name}", None, "mark", "", expires_at)])
    if end <= max_stored:
        return
    segment = _segment_size(max_stored)
    next_clearing = (end // segment + 1) * segment
    bound = f"{next_clearing - max_stored:016d}"
    (listed,) = (yield Change([Names(marks, "", 4 * _SEGMENTS)])).seen
    if past := [mark[16:] for mark in listed if mark < bound]:
        within = [mark[16:] for mark in listed if mark >= bound]
        after_its_pieces = past[-1] + "~"
        # Workers' clocks and queues differ, so an older name may have been stored later.
        yield from _delete_before(subject + "responses/", min([after_its_pieces, *within]))
        yield from _delete_before(marks, bound)


def _segment_size(max_stored: int) -> int:
    return max(max_stored // _SEGMENTS, 1)


def _delete_before(collection: str, first_kept: str) -> Flow[None]:
    while True:
        (names,) = (yield Change([Names(collection, "", _DELETED_AT_ONCE)])).seen
        old = [name for name in names if name < first_kept]
        if old:
            yield Change([Put(collection + name, None, ABSENT) for name in old])
        if len(old) < _DELETED_AT_ONCE:
            return
