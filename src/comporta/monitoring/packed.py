"""Packed tables, which keep hundreds of thousands of counts in a few stored records.

With a counter for each account, a flush would cost the store about one write for each request. A packed
table holds many counts in one record instead: a JSON object such as `{"<subject>limited": 3, ...}`.

- A *row* is one member of that object: a name and a count.
- A row's name starts with its *owner*, which is a subject or a request id. Rows are read by their owner.
- Time is cut into *buckets*, for example of one minute.
- Each bucket has a fixed number of records, its *shards*. All rows of one owner are in the same shard.

To add its counts, a worker reads a record, adds to it and writes it back. The write applies only if no other
worker has written the record meanwhile.
"""

import secrets
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple
from zlib import crc32

from msgspec import json

from comporta.monitoring.trimming import LEFT_OUT, LEFT_OUT_OF, Rows, SharerOf, is_left_out, trim
from comporta.monitoring.writer import ExactlyOnceWriter
from comporta.runtime.batches import in_batches
from comporta.runtime.clock import GRACE
from comporta.stores import Store
from comporta.stores.operations import (
    ABSENT,
    UNBOUNDED,
    Change,
    Get,
    Operation,
    Put,
    as_record_value,
    new_tag,
)
from comporta.stores.stored_names import packed_counts_name

# The most rows of one table that a worker holds while it cannot write them.
MAX_WAITING_ROWS = 262_144

# A flush stops writing a table once it has sent this many bytes, and leaves the rest for the next flush.
# So a flush has a bounded cost, however many callers there are.
_BYTES_PER_FLUSH = 300_000
_RECORDS_PER_TRIP = 8
# A reader fetches more records in a trip if it knows that together they are no larger than this.
_BYTES_PER_READ = 256_000
_WRITE_ATTEMPTS = 4
# The longest pause after a failed write grows by this many milliseconds with each attempt.
_PAUSE_MS_PER_ATTEMPT = 10

# How the row LEFT_OUT starts in a record's JSON text.
_LEFT_OUT_IN_JSON = '"":'
_decode_rows = json.Decoder(Rows).decode


class Resolution(NamedTuple):
    """How a history cuts time into buckets. `Resolution(60, 60)` keeps an hour, in buckets of a minute."""

    seconds: int  # the length of a bucket
    points: int  # the number of buckets that are kept

    def bucket_start(self, at: float) -> int:
        return int(at) - int(at) % self.seconds

    def bucket_starts(self, now: float) -> range:
        """The starts of the buckets that are kept, oldest first. The last bucket is still running."""
        latest = self.bucket_start(now)
        oldest = latest - (self.points - 1) * self.seconds
        return range(oldest, latest + 1, self.seconds)

    def expiry_of(self, starts_at: int) -> int:
        """When the store may delete the bucket that starts at this instant."""
        return starts_at + self.seconds * self.points + GRACE


class OwnerRows(NamedTuple):
    """What a table holds for one owner in one bucket."""

    starts_at: int
    rows: Rows  # The counts by the name of each row, without the owner that starts the name.
    complete: bool  # If false, the record has dropped rows that may have been this owner's.


class PackedTable(NamedTuple):
    """Where a table's rows are stored. `name`, `resolution`, `shards` and `shard_of` are part of the
    stored format: if one of them changes, the rows that are already stored can no longer be found.
    """

    name: str
    resolution: Resolution
    shards: int
    # The most bytes in one record. Beyond that, `trimming.py` drops rows, and is fair to their sharers.
    max_bytes: int = UNBOUNDED
    sharer_of: SharerOf | None = None

    @property
    def is_bounded(self) -> bool:
        return self.max_bytes < UNBOUNDED

    def shard_of(self, owner: str) -> int:
        return crc32(owner.encode()) % self.shards

    def record_name(self, starts_at: int, shard: int) -> str:
        return packed_counts_name(self.name, self.resolution.seconds, starts_at, shard)

    def read(self, store: Store, owner: str = "", buckets: range | None = None) -> Iterator[OwnerRows]:
        """Yield an owner's rows, oldest bucket first. Pass "" to get every row of a table with one shard.

        `buckets` has the starts of the buckets to read. The default is all that are kept.
        """
        if buckets is None:
            buckets = self.resolution.bucket_starts(store.now())
        shard = self.shard_of(owner)
        # Searching a record's text is much quicker than decoding it, and most records lack this owner.
        # The closing quote is cut off, because the owner is only the start of a row's name.
        owner_in_json = as_record_value(owner).removesuffix('"')
        for starts in in_batches(buckets, max(_RECORDS_PER_TRIP, _BYTES_PER_READ // self.max_bytes)):
            reads: list[Operation] = [Get(self.record_name(starts_at, shard)) for starts_at in starts]
            for starts_at, record in zip(starts, store.apply(Change(reads)).seen, strict=True):
                if not record:
                    continue
                _tag, value = record
                # A record that has dropped rows is yielded too, because they may have been this owner's.
                if owner_in_json in value or _LEFT_OUT_IN_JSON in value:
                    yield _rows_of_owner(owner, starts_at, _decode_rows(value))


def _rows_of_owner(owner: str, starts_at: int, rows: Rows) -> OwnerRows:
    own_sums = LEFT_OUT_OF + owner
    has_lost_rows = LEFT_OUT in rows or any(row.startswith(own_sums) for row in rows)
    own_rows = {
        row.removeprefix(owner): count
        for row, count in rows.items()
        if row.startswith(owner) and not is_left_out(row)
    }
    return OwnerRows(starts_at, own_rows, complete=not has_lost_rows)


class _RecordId(NamedTuple):
    starts_at: int
    shard: int


class PendingRows:
    """The counts that this worker has yet to add to one table."""

    def __init__(self, table: PackedTable) -> None:
        self.table = table
        # The unwritten rows, by record. The record that has waited longest comes first, and is written first.
        self._waiting: dict[_RecordId, Rows] = {}

    @property
    def has_rows(self) -> bool:
        return bool(self._waiting)

    def add(self, at: int, rows_by_shard: dict[int, Rows]) -> None:
        """Add counts to the bucket that holds the instant `at`, within the bounds on the number of rows."""
        starts_at = self.table.resolution.bucket_start(at)
        # `room` is how many more rows may wait, across all records. A record may grow by at most that many.
        room = MAX_WAITING_ROWS - sum(len(rows) for rows in self._waiting.values())
        for shard, rows in rows_by_shard.items():
            waiting = self._waiting.setdefault(_RecordId(starts_at, shard), {})
            size_before = len(waiting)
            _add_rows(waiting, rows)
            rows_that_fit = min(size_before + max(room, 0), MAX_WAITING_ROWS)
            if self.table.is_bounded or len(waiting) > rows_that_fit:
                trim(waiting, rows_that_fit, self.table.max_bytes, self.table.sharer_of)
            room -= len(waiting) - size_before

    def drop_expired(self, now: float) -> None:
        for record_id in list(self._waiting):
            if self.table.resolution.expiry_of(record_id.starts_at) <= now:
                del self._waiting[record_id]

    def send(self, store: Store, writer: ExactlyOnceWriter) -> None:
        """Write waiting rows to the store, until none are left or this flush has sent _BYTES_PER_FLUSH."""
        bytes_sent = 0
        for record_ids in in_batches(list(self._waiting), _RECORDS_PER_TRIP):
            for attempt in range(1, _WRITE_ATTEMPTS + 1):
                bytes_sent += self._try_to_write(store, writer, record_ids)
                # The records are written all together or not at all, so checking one of them is enough.
                was_written = record_ids[0] not in self._waiting
                if was_written:
                    break
                # Workers that started together flush together, and so they collide. A random pause lets
                # one of them win, and also shifts this worker's later flushes away from the others'.
                time.sleep(secrets.randbelow(_PAUSE_MS_PER_ATTEMPT * attempt) / 1000)
            if bytes_sent >= _BYTES_PER_FLUSH:
                return

    def _try_to_write(self, store: Store, writer: ExactlyOnceWriter, record_ids: list[_RecordId]) -> int:
        """Add the waiting rows to these records, and return the number of bytes that were sent.

        If another worker writes one of the records first, nothing is written and the rows go on waiting.
        """
        reads: list[Operation] = [Get(self.table.record_name(*record_id)) for record_id in record_ids]
        records = store.apply(Change(reads)).seen
        puts = []
        for record_id, record in zip(record_ids, records, strict=True):
            # A record's tag is its version, which the write will expect. A missing record has no rows.
            tag, value = record or (ABSENT, "{}")
            puts.append(self._updating_put(record_id, tag, _decode_rows(value)))
        # The rows leave the queue before the write. If the store cannot answer, the writer keeps them.
        taken = {record_id: self._waiting.pop(record_id) for record_id in record_ids}
        writer.write(puts, on_conflict=partial(self._put_back, taken))
        return sum(len(put.value) for put in puts)

    def _updating_put(self, record_id: _RecordId, tag: str, rows: Rows) -> Put:
        """The write that adds the waiting rows to a record. `tag` and `rows` are what the record held."""
        _add_rows(rows, self._waiting[record_id])
        if self.table.is_bounded:
            trim(rows, UNBOUNDED, self.table.max_bytes, self.table.sharer_of)
        return Put(
            self.table.record_name(*record_id),
            expected=tag,
            tag=new_tag(),
            value=as_record_value(rows),
            expires_at=self.table.resolution.expiry_of(record_id.starts_at),
        )

    def _put_back(self, taken: dict[_RecordId, Rows]) -> None:
        """Return rows that could not be written to the front of the queue."""
        for record_id, rows in self._waiting.items():
            _add_rows(taken.setdefault(record_id, {}), rows)
        self._waiting = taken


def _add_rows(rows: Rows, more: Rows) -> None:
    """Add the counts in `more` to `rows`. For speed, Python loops only over the names that both have."""
    sums = {row: rows[row] + more[row] for row in rows.keys() & more.keys()}
    rows.update(more)
    rows.update(sums)
