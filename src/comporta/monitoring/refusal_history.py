"""Stores who was refused, by which limit and on which route.

Each refusal is counted twice: by the minute for an hour, and by the hour for seven days.

`refusal_search.py` reads these tables. The name of a row is a list of fields, joined by SEPARATOR:

    in a table of refusals:                       subject, shadow, cause, limit, route
    in a table of ids:       request id, address, subject, shadow, cause, limit, route

The field `shadow` is the word "shadow" if a shadow limit would have refused, and is otherwise empty.
If the request had a case, the field `limit` goes on with BEFORE_CASE and the policy's name for that case.
"""

import heapq
from collections import Counter, defaultdict
from operator import itemgetter
from typing import NamedTuple

from comporta.monitoring.counts import CountsBatch, IdEntry, RefusalEntry
from comporta.monitoring.packed import PackedTable, PendingRows, Resolution
from comporta.monitoring.trimming import LEFT_OUT, Rows
from comporta.stores.stored_names import belongs_to_account

# A line break joins the fields, because no subject, address, request id, cause or limit's name can hold one.
SEPARATOR = "\n"
# Neither a limit's name nor a case's can hold a tab.
BEFORE_CASE = "\t"

# The most rows that one batch adds to a table of origins.
_MAX_ORIGINS_PER_BATCH = 2048
# The most rows of accounts, and the most of origins, that one batch adds to a table of the most refused.
_MAX_MOST_REFUSED_PER_BATCH = 400


class RefusalTables(NamedTuple):
    """The tables of one resolution.

    Callers can choose their addresses freely. So origins have tables of their own, and a flood of them
    cannot push out the rows of accounts.
    """

    of_accounts: PackedTable
    of_origins: PackedTable
    # The largest counts of accounts and origins together, so that an overview reads one record a bucket.
    most_refused: PackedTable
    ids_of_accounts: PackedTable
    ids_of_origins: PackedTable

    @property
    def resolution(self) -> Resolution:
        return self.of_accounts.resolution


def _account_of_refusal(row: str) -> str:
    subject, _rest = row.split(SEPARATOR, 1)
    return subject + SEPARATOR


def _account_of_id(row: str) -> str:
    _request_id, _address, subject, _rest = row.split(SEPARATOR, 3)
    return subject + SEPARATOR


def _kind_of_refusal(row: str) -> str:
    """Accounts and origins share the list of the most refused, and so do real and shadow refusals."""
    subject, shadow, _rest = row.split(SEPARATOR, 2)
    return ("account" if belongs_to_account(subject) else "origin") + shadow


# The running bucket is not whole yet, so each resolution keeps one bucket more than its span.
_MINUTES = Resolution(seconds=60, points=60 + 1)
_HOURS = Resolution(seconds=3600, points=7 * 24 + 1)

# A table takes at most `points * shards * max_bytes` in the store. These five add up to 105 MB.
BY_MINUTE = RefusalTables(
    PackedTable("refusals", _MINUTES, shards=64, max_bytes=16_000, sharer_of=_account_of_refusal),
    PackedTable("origin_refusals", _MINUTES, shards=16, max_bytes=16_000),
    PackedTable("most_refused", _MINUTES, shards=1, max_bytes=32_000, sharer_of=_kind_of_refusal),
    PackedTable("request_ids", _MINUTES, shards=8, max_bytes=32_000, sharer_of=_account_of_id),
    PackedTable("origin_request_ids", _MINUTES, shards=8, max_bytes=16_000),
)
# These five add up to 117 MB.
BY_HOUR = RefusalTables(
    PackedTable("refusals", _HOURS, shards=64, max_bytes=8_000, sharer_of=_account_of_refusal),
    PackedTable("origin_refusals", _HOURS, shards=16, max_bytes=4_000),
    PackedTable("most_refused", _HOURS, shards=1, max_bytes=32_000, sharer_of=_kind_of_refusal),
    PackedTable("request_ids", _HOURS, shards=8, max_bytes=8_000, sharer_of=_account_of_id),
    PackedTable("origin_request_ids", _HOURS, shards=8, max_bytes=2_000),
)


class RefusalHistory:
    """The refusals that this worker has yet to add to the tables."""

    def __init__(self) -> None:
        self._pending_by_table = {table: PendingRows(table) for table in (*BY_MINUTE, *BY_HOUR)}
        self.pending = list(self._pending_by_table.values())

    def add(self, batch: CountsBatch) -> None:
        accounts = batch.account_refusals
        origins = batch.origin_refusals
        if not (accounts or origins or batch.account_ids or batch.origin_ids):
            return
        # In a flood, building a row for every entry would be slow. So only the largest counts get one.
        loudest_origins = _largest(origins, _MAX_ORIGINS_PER_BATCH)
        most_refused = _largest(accounts, _MAX_MOST_REFUSED_PER_BATCH)
        most_refused |= _largest(loudest_origins, _MAX_MOST_REFUSED_PER_BATCH)

        # The rows are in the order of the tables. A table has the same shards in both resolutions.
        rows_of_each_table = [
            _refusal_rows(BY_MINUTE.of_accounts, accounts, total=accounts.total()),
            _refusal_rows(BY_MINUTE.of_origins, loudest_origins, total=origins.total()),
            _refusal_rows(BY_MINUTE.most_refused, most_refused, total=accounts.total() + origins.total()),
            _id_rows(BY_MINUTE.ids_of_accounts, batch.account_ids),
            _id_rows(BY_MINUTE.ids_of_origins, batch.origin_ids),
        ]
        for tables in (BY_MINUTE, BY_HOUR):
            for table, rows_by_shard in zip(tables, rows_of_each_table, strict=True):
                self._pending_by_table[table].add(batch.starts_at, rows_by_shard)


def _largest(refusals: dict[RefusalEntry, int], most: int) -> dict[RefusalEntry, int]:
    return dict(heapq.nlargest(most, refusals.items(), key=itemgetter(1)))


def _refusal_rows(table: PackedTable, kept: dict[RefusalEntry, int], total: int) -> dict[int, Rows]:
    """The rows of the entries that were `kept`, by shard. `total` also counts those that were dropped."""
    rows_by_shard: defaultdict[int, Rows] = defaultdict(Counter)
    for entry, count in kept.items():
        subject, _reason = entry
        # Readers look rows up by the subject and its separator, so that same text picks the shard.
        rows_by_shard[table.shard_of(subject + SEPARATOR)][_row_name(entry)] += count

    left_out = total - sum(kept.values())
    if left_out:
        # The dropped entries may belong to any shard. Readers only need to see that a record's counts
        # may be incomplete, so the sum is spread evenly over the shards.
        share, remainder = divmod(left_out, table.shards)
        for shard in range(table.shards):
            rows_by_shard[shard][LEFT_OUT] += share + 1 if shard < remainder else share
    return rows_by_shard


def _id_rows(table: PackedTable, ids: list[IdEntry]) -> dict[int, Rows]:
    """A row for each refused request, by shard. The request id starts the row, and picks its shard."""
    rows_by_shard: defaultdict[int, Rows] = defaultdict(Counter)
    for request_id, entry, address in ids:
        owner = request_id.decode() + SEPARATOR
        row = owner + address + SEPARATOR + _row_name(entry)
        rows_by_shard[table.shard_of(owner)][row] += 1
    return rows_by_shard


def _row_name(entry: RefusalEntry) -> str:
    subject, (event, route, cause, limit, case) = entry
    shadow = "shadow" if event == "shadowed" else ""
    limit_and_case = limit + BEFORE_CASE + case if case else limit
    return SEPARATOR.join((subject, shadow, cause, limit_and_case, route))
