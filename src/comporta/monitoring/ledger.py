"""Adds a worker's counts to the store's, each exactly once, and reads the totals back.

Every name is in one partition, so that a flush is atomic on Redis Cluster too.
"""

import secrets
from collections import Counter

from msgspec import json

from comporta.accounts.registry import encode
from comporta.monitoring.history import ACCOUNT_SPANS, SPANS
from comporta.monitoring.tally import Series, Tally, outcome_of
from comporta.operations import FOREVER, SHARED, UNBOUNDED, Advance, Change, Operation, Put
from comporta.stores import Store

ACCOUNTS_PER_FLUSH = 100

_SERIES_INDEX = SHARED + "series/"
_TOTAL = SHARED + "total:"
_RECEIPT_KEPT = 7 * 86400
_RELIST_AFTER = 60  # in case the store has lost its data


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._receipt = f"{SHARED}flushed:{secrets.token_hex(8)}"  # counts this worker's flushes
        self._flushes = 0
        self._unconfirmed: Change | None = None
        self._totals: Counter[Series] = Counter()
        self._history: Counter[tuple[str, int]] = Counter()  # by name and expiry
        self._listed_at: dict[Series, float] = {}

    def add(self, totals: dict[Series, int], now: float) -> None:
        """Date the counts. Those of an outage wait here, and keep their place in the history."""
        self._totals.update(totals)
        outcomes: Counter[str] = Counter()
        for (event, _, reason), count in totals.items():
            if event != "shadowed":
                outcomes[outcome_of(reason) if reason else "admitted"] += count
            if event == "overturned":
                outcomes["admitted"] -= count
        for outcome, count in outcomes.items():
            for resolution in SPANS.values():
                self._history[resolution.counter("", outcome, now)] += count
        for expired in [counter for counter in self._history if counter[1] <= now]:
            del self._history[expired]

    def send(self, tally: Tally, now: float, accounts: int = ACCOUNTS_PER_FLUSH) -> None:
        self._confirm()
        for (subject, outcome), count in tally.take_accounts(accounts).items():
            for span in ACCOUNT_SPANS:
                self._history[SPANS[span].counter(subject, outcome, now)] += count
        if operations := self._take_operations(now):
            # With no reply, a flush may have been applied. It is sent again, and this refuses a repeat.
            receipt = Advance(self._receipt, self._flushes, 1, self._flushes + 1, int(now) + _RECEIPT_KEPT)
            self._flushes += 1
            self._unconfirmed = Change([receipt, *operations])
            self._confirm()

    def _confirm(self) -> None:
        if self._unconfirmed:
            self._store.apply(self._unconfirmed)
            self._unconfirmed = None

    def _take_operations(self, now: float) -> list[Operation]:
        operations: list[Operation] = [
            Advance(name, 0, count, UNBOUNDED, expires_at)
            for (name, expires_at), count in self._history.items()
        ]
        for series, count in self._totals.items():
            labels = encode(series)
            operations.append(Advance(_TOTAL + labels, 0, count, UNBOUNDED, FOREVER))
            if now - self._listed_at.get(series, -_RELIST_AFTER) >= _RELIST_AFTER:
                self._listed_at[series] = now
                operations.append(Put(_SERIES_INDEX + labels, None, "listed"))
        self._history.clear()
        self._totals.clear()
        return operations


def read_totals(store: Store) -> dict[Series, int]:
    """What every worker has counted since the store was made."""
    listed = list(store.names(_SERIES_INDEX))
    seen = store.apply(Change([Advance(_TOTAL + labels) for labels in listed])).seen if listed else []
    return {json.decode(labels, type=Series): count for labels, count in zip(listed, seen, strict=True)}
