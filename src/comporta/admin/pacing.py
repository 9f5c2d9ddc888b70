"""Slows the admin API's long reads down, so that the requests that the same process serves do not wait.

A statement of 100,000 accounts takes seconds of computing. A thread that computes holds Python's interpreter
lock, and on SQLite each of its trips also holds the store's lock. Every request needs both. So a long read
rests between its trips, when it holds neither.
"""

import time
from collections.abc import Awaitable, Iterator

from comporta.stores import Store
from comporta.stores.operations import Advance, Change, Put, Reply

_WORK_BEFORE_REST = 0.001  # seconds
# Time that a read spent waiting, as for a slow download, looks like work. This keeps it from being doubled.
_LONGEST_REST = 0.02  # seconds


class PacedStore(Store):
    """Passes one long read's trips on to a store. The read rests for as long as it has worked."""

    def __init__(self, store: Store) -> None:
        # `Store.__init__` is for a store that has a clock and connections of its own.
        self._store = store
        self.now = store.now
        self._rested_at = time.monotonic()

    def apply(self, change: Change) -> Reply:
        worked_for = time.monotonic() - self._rested_at
        if worked_for >= _WORK_BEFORE_REST:
            time.sleep(min(worked_for, _LONGEST_REST))
            self._rested_at = time.monotonic()
        return self._store.apply(change)

    def submit(self, change: Change) -> Awaitable[Reply]:
        return self._store.submit(change)

    def dump(self) -> Iterator[Advance | Put]:
        return self._store.dump()

    def tend(self) -> None:
        self._store.tend()
