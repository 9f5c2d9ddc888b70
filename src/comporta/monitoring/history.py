"""Traffic over time, for the console's charts: how many requests had each outcome in each bucket of time.

The history of all traffic together is kept in plain counters, which `totals.py` writes. The histories of
single accounts are far more numerous, so they are kept in packed tables.
"""

from collections import defaultdict

from comporta.monitoring.counts import INTERVAL, CountsBatch, outcome_of
from comporta.monitoring.packed import PackedTable, PendingRows, Resolution
from comporta.monitoring.trimming import Rows
from comporta.stores import Store
from comporta.stores.operations import Advance, Change, Operation
from comporta.stores.stored_names import traffic_counter_name

__all__ = ["SPANS", "AccountHistory", "Resolution", "read_history"]

OUTCOMES = ("admitted", "limited", "refused", "failed")

# The spans of time that a chart can show.
SPANS = {
    "10m": Resolution(seconds=INTERVAL, points=60),
    "1h": Resolution(seconds=60, points=60),
    "24h": Resolution(seconds=1800, points=48),
    "30d": Resolution(seconds=86_400, points=30),
}

# The tables of accounts' histories, by resolution. Only two of the spans have one.
# A row's name is the account's subject followed by an outcome. The row for "admitted" is named by the subject
# alone, so that the most common row needs no new string.
_ACCOUNT_TABLES = {SPANS[span]: PackedTable("requests", SPANS[span], shards=64) for span in ("1h", "30d")}

History = dict[int, dict[str, int]]
"""The count of each outcome, by the start of its bucket."""


class AccountHistory:
    """The counts that this worker has yet to add to the accounts' histories."""

    def __init__(self) -> None:
        self.pending = [PendingRows(table) for table in _ACCOUNT_TABLES.values()]

    def add(self, batch: CountsBatch) -> None:
        # The tables have the same number of shards, so the rows are sorted into shards once for both.
        shard_of = self.pending[0].table.shard_of
        rows_by_shard: defaultdict[int, Rows] = defaultdict(dict)

        # A request that was admitted and refused later is charted only as a refusal.
        admitted = batch.admitted_by_subject.copy()
        for subject, count in batch.overturned_by_subject.items():
            # The empty subject stands for requests with no account, which have no history here.
            if subject:
                admitted[subject] -= count
        for subject, count in admitted.items():
            rows_by_shard[shard_of(subject)][subject] = count

        for (subject, reason), count in batch.account_refusals.items():
            event, _route, cause, _limit, _case = reason
            # A shadow limit lets its requests through, so they are already charted as admitted.
            if event != "shadowed":
                rows = rows_by_shard[shard_of(subject)]
                row = subject + outcome_of(cause)
                rows[row] = rows.get(row, 0) + count

        for pending in self.pending:
            pending.add(batch.starts_at, rows_by_shard)


def read_history(store: Store, resolution: Resolution, subject: str = "") -> History:
    """The history of the account that has this subject. If `subject` is empty, the history of all traffic.

    The oldest bucket comes first, and the last bucket has not ended yet.
    """
    # The counters are read for an account too, because an older stored format kept its history in them.
    history = _read_counters(store, resolution, subject)
    if subject:
        for bucket in _ACCOUNT_TABLES[resolution].read(store, subject):
            # The clock may have entered a new bucket since the counters were read.
            if bucket.starts_at in history:
                for outcome, count in bucket.rows.items():
                    # The row of admitted requests is named by the subject alone, so its outcome is empty.
                    history[bucket.starts_at][outcome or "admitted"] += count
    return history


def _read_counters(store: Store, resolution: Resolution, subject: str) -> History:
    """Read the plain counter of each outcome in each bucket, all in one trip."""
    starts = resolution.bucket_starts(store.now())
    # An `Advance` with no step only reads its counter.
    reads: list[Operation] = [
        Advance(traffic_counter_name(subject, resolution.seconds, starts_at, outcome))
        for starts_at in starts
        for outcome in OUTCOMES
    ]
    # The counts come back in the order of `reads`, and the loops below go in that order too.
    counts = iter(store.apply(Change(reads)).seen)
    return {starts_at: {outcome: next(counts) for outcome in OUTCOMES} for starts_at in starts}
