"""A store inside one process, for tests and for programs with a single worker."""

import heapq
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from comporta.clock import Clock
from comporta.operations import ABSENT, FOREVER, UNBOUNDED, Advance, Change, Names, Put, Reply
from comporta.stores.base import Store
from comporta.stores.tables import Holders, Tables, holders_expire_at

V = TypeVar("V")

_SWEEP_AFTER = 30


class _MemoryTables(Tables):
    def __init__(self) -> None:
        self.counters = {}
        self.leases: dict[str, Holders] = {}
        self.records: dict[str, Put] = {}

    def holders(self, name: str) -> Holders:
        return self.leases.get(name) or {}

    def set_holders(self, name: str, holders: Holders) -> None:
        if holders:
            self.leases[name] = holders
        else:
            del self.leases[name]

    def record(self, name: str) -> list[str] | None:
        put = self.records.get(name)
        return [put.tag, put.value] if put else None

    def put(self, put: Put) -> None:
        if put.tag == ABSENT:
            self.records.pop(put.name, None)
        else:
            self.records[put.name] = put

    def names(self, names: Names) -> list[str]:
        start = names.name + names.after
        later = (name for name in self.records if name > start and name.startswith(names.name))
        return [name.removeprefix(names.name) for name in heapq.nsmallest(names.limit, later)]


class MemoryStore(Store):
    shared = False

    def __init__(self, clock: Clock | None = None) -> None:
        self._tables = _MemoryTables()
        self._lock = threading.Lock()
        self._swept_at = 0.0
        super().__init__(clock)

    def apply(self, change: Change) -> Reply:
        with self._lock:
            return self._tables.carry_out(change, self.now)

    async def submit(self, change: Change) -> Reply:
        return self.apply(change)

    def dump(self) -> Iterator[Advance | Put]:
        with self._lock:
            counters, records = self._tables.counters.copy(), self._tables.records.copy()
        for name, (value, expires_at) in counters.items():
            yield Advance(name, value, 0, UNBOUNDED, expires_at)
        for put in records.values():
            yield Put(put.name, None, put.tag, put.value, put.expires_at)

    def tend(self) -> None:
        now = self.now()
        if abs(now - self._swept_at) >= _SWEEP_AFTER:
            self._swept_at = now
            self._sweep(self._tables.counters, lambda counter: counter[1], now)
            self._sweep(self._tables.leases, holders_expire_at, now)
            self._sweep(self._tables.records, lambda put: put.expires_at, now)

    def _sweep(self, table: dict[str, V], expiry_of: Callable[[V], int], now: float) -> None:
        names = list(table)
        for start in range(0, len(names), 1000):
            with self._lock:
                for name in names[start : start + 1000]:
                    if name in table and FOREVER < expiry_of(table[name]) <= now:
                        del table[name]

    def before_fork(self) -> None:
        self._lock.acquire()

    def after_fork(self, in_child: bool) -> None:
        self._lock.release()
