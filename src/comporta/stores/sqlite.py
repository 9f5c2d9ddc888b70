"""The default store: one SQLite file, exact across the worker processes of one machine."""

import asyncio
import os
import sqlite3
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from comporta.clock import Clock
from comporta.errors import StoreUnavailable, StoreUnfit
from comporta.operations import UNBOUNDED, Advance, Change, Put, Reply
from comporta.stores.base import FORMAT_VERSION, TIMEOUT, Store, require_known_format
from comporta.stores.grouping import Groupers
from comporta.stores.sqlite_tables import TABLES, SQLiteTables, create_tables
from comporta.stores.syncing import Syncer

T = TypeVar("T")

_SWEEP_ROWS = 500
_SWEEP_FOR = 0.1  # seconds in each call of `tend`
_RESTART_LOG_PAGES = 8000


class _Busy(StoreUnavailable):
    """Another thread or process is writing. Nothing was done, so trying again is safe."""


class SQLiteStore(Store):
    """Transactions take microseconds and run on the event loop. Waits and syncs to disk do not."""

    def __init__(self, path: Path, clock: Clock | None = None) -> None:
        self.path = path.resolve()  # SQLite keeps its log beside a link's target, and `_sync` must find it
        self._tables: SQLiteTables | None = None
        self._checkpointer: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        self._checkpoint_lock = threading.Lock()
        self._start_threads()
        super().__init__(clock)

    def _start_threads(self) -> None:
        self._syncer = Syncer(self._sync, ThreadPoolExecutor(1, "comporta-sync"))
        self._groupers = Groupers(lambda: self._deliver)

    def apply(self, change: Change) -> Reply:
        (reply,) = self._insist(self._carry_out, [change])
        if change.durable and reply.applied:
            self._sync()
        return reply

    def submit(self, change: Change) -> Awaitable[Reply]:
        return self._submit_durable(change) if change.durable else self._groupers.submit(change)

    async def _deliver(self, changes: list[Change]) -> list[Reply]:
        attempts = 0
        while True:  # until the grouper's patience ends
            try:
                return self._attempt(self._carry_out, changes)
            except _Busy:
                attempts += 1
                await asyncio.sleep(0 if attempts < 50 else 0.001)

    async def _submit_durable(self, change: Change) -> Reply:
        reply = await self._groupers.submit(change)
        if reply.applied:
            await self._syncer.synced()
        return reply

    def _carry_out(self, tables: SQLiteTables, changes: list[Change]) -> list[Reply]:
        tables.begin(changes)
        replies = [tables.carry_out(change, self.now) for change in changes]
        tables.flush()
        return replies

    def _insist(self, work: Callable[[SQLiteTables, list[Change]], T], changes: list[Change]) -> T:
        gives_up_at = time.monotonic() + TIMEOUT
        while True:
            try:
                return self._attempt(work, changes, wait=TIMEOUT / 4)
            except _Busy:
                if time.monotonic() > gives_up_at:
                    raise
                time.sleep(0.0002)

    def _attempt(
        self, work: Callable[[SQLiteTables, list[Change]], T], changes: list[Change], wait: float = 0
    ) -> T:
        """Run one transaction, unless the write lock is taken. SQLite's own wait sleeps far too long."""
        if not self._lock.acquire(timeout=wait):
            raise _Busy(f"{self.path} is busy.")
        try:
            tables = self._tables = self._tables or SQLiteTables(self._connect())
            database = tables.database
            database.execute("BEGIN IMMEDIATE")
            try:
                result = work(tables, changes)
                database.execute("COMMIT")
            except BaseException:
                tables.forget()
                database.rollback()
                raise
            return result
        except sqlite3.Error as error:
            raise self._explain(error) from error
        finally:
            self._lock.release()

    def _explain(self, error: sqlite3.Error) -> StoreUnavailable:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            return _Busy(f"{self.path} is locked by another process.")
        unfit = code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
        return (StoreUnfit if unfit else StoreUnavailable)(f"{self.path}: {error}.")

    def _open(self, wait: float = 0) -> sqlite3.Connection:
        return sqlite3.connect(self.path, timeout=wait, isolation_level=None, check_same_thread=False)

    def _connect(self) -> sqlite3.Connection:
        try:
            with suppress(FileExistsError):
                self.path.touch(mode=0o600, exist_ok=False)  # stored responses are private
        except OSError as error:
            raise StoreUnfit(f"Cannot create {self.path}: {error.strerror}.") from error
        database = self._open()
        try:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            require_known_format(version, str(self.path))
            if version == 0:
                # Small pages: a decision changes a few bytes, and the log takes its whole page.
                database.executescript("PRAGMA page_size = 1024; PRAGMA auto_vacuum = INCREMENTAL;")
            database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -16000;"
                # `tend` checkpoints. This is a backstop for programs that do not call it.
                f"PRAGMA wal_autocheckpoint = {_RESTART_LOG_PAGES * 8}; PRAGMA journal_size_limit = 16000000;"
            )
            if version == 0:
                database.execute("BEGIN IMMEDIATE")
                create_tables(database)
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                database.execute("COMMIT")
        except BaseException:
            database.close()
            raise
        return database

    def _sync(self) -> None:
        """Do what `synchronous=FULL` does, after the commit, so that no other writer waits on the disk."""
        try:
            with open(f"{self.path}-wal", "r+b", buffering=0) as log:
                os.fsync(log.fileno())
        except FileNotFoundError:
            pass  # the last connection closed, which synced the log into the database
        except OSError as error:
            raise StoreUnavailable(f"Cannot sync {self.path}: {error.strerror}.") from error

    def dump(self) -> Iterator[Advance | Put]:
        self.check()
        try:
            with closing(self._open(wait=5)) as database:
                database.execute("BEGIN")  # one snapshot, which stops no writer
                for name, value, expires_at in database.execute("SELECT * FROM counters"):
                    yield Advance(name, value, 0, UNBOUNDED, expires_at)
                for name, tag, expires_at, value in database.execute("SELECT * FROM records"):
                    yield Put(name, None, tag, value, expires_at)
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def tend(self) -> None:
        stops_at = time.monotonic() + _SWEEP_FOR
        while self._insist(self._sweep, []) and time.monotonic() < stops_at:
            time.sleep(0.002)  # let the other writers in
        with self._checkpoint_lock:
            try:
                database = self._checkpointer = self._checkpointer or self._open(wait=0.02)
                pages = database.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()[1]
                if pages > _RESTART_LOG_PAGES:
                    # Under steady writes a passive checkpoint never reaches the end of the log.
                    database.execute("PRAGMA wal_checkpoint(RESTART)").fetchone()
            except sqlite3.Error as error:
                raise self._explain(error) from error

    def _sweep(self, tables: SQLiteTables, _: list[Change]) -> bool:
        """Delete some expired rows and give free pages back to the disk. True if there may be more."""
        database, deleted = tables.database, 0
        for table in TABLES:
            expired = f"SELECT name FROM {table} WHERE expires_at > 0 AND expires_at <= ? LIMIT ?"
            statement = f"DELETE FROM {table} WHERE name IN ({expired})"
            deleted += database.execute(statement, (self.now(), _SWEEP_ROWS)).rowcount
        if deleted:
            tables.forget()
        (free,) = database.execute("PRAGMA freelist_count").fetchone()
        # Python steps this pragma once, which frees one page.
        for _page in range(min(free, _SWEEP_ROWS) if free > _SWEEP_ROWS else 0):
            database.execute("PRAGMA incremental_vacuum(1)").fetchall()
        return deleted >= _SWEEP_ROWS or free > _SWEEP_ROWS

    def close(self) -> None:
        self.before_fork()
        self.after_fork(in_child=False)

    def before_fork(self) -> None:
        # A connection that crosses a fork believes that it holds locks which stayed with the parent.
        self._checkpoint_lock.acquire()
        self._lock.acquire()
        for database in (self._checkpointer, self._tables.database if self._tables else None):
            if database is not None:
                database.close()
        self._checkpointer = self._tables = None

    def after_fork(self, in_child: bool) -> None:
        self._lock.release()
        self._checkpoint_lock.release()
        if in_child:
            self._start_threads()
