"""The SQLite store's transactions, and how they share the file's one write lock."""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from comporta.errors import StoreUnavailable, StoreUnfit
from comporta.runtime.clock import Clock
from comporta.stores.base import FORMAT_VERSION, PING, TIMEOUT, Store, require_format, take_from
from comporta.stores.bulk import TRIP_BYTES
from comporta.stores.grouping import MAX_GROUP, Groupers
from comporta.stores.operations import UNBOUNDED, Advance, Change, Put, Reply
from comporta.stores.sqlite.files import (
    RESTART_LOG_BYTES,
    Checkpointer,
    DiskRoom,
    connect,
    read_pragma,
    sync_log,
    touch,
)
from comporta.stores.sqlite.sweeping import next_steps
from comporta.stores.sqlite.tables import SQLiteTables, create_tables

A = TypeVar("A")
T = TypeVar("T")

_SWEEP_FOR = 0.2  # One call of `tend` sweeps for at most this many seconds.
_OPERATIONS_AT_ONCE = 400  # `apply_each` ends a transaction once it has this many operations.

# A group of this size shares its commit well enough. If a worker waited for all of its callers, a proxy in
# front of it would be idle meanwhile, and the two would take turns instead of working side by side.
_FULL_GROUP = 32

# `tend` keeps SQLite's write-ahead log short. If the log still grows to this size, nobody is calling `tend`,
# so the writers make a checkpoint themselves. `files.py` explains the log and its checkpoints.
_UNTENDED_LOG_BYTES = 8 * RESTART_LOG_BYTES

# Large writes fill the log quickly, so a checkpoint follows each time that they have added this many bytes.
_BULK_BYTES_PER_CHECKPOINT = RESTART_LOG_BYTES // 2

# A writer that finds the file busy tries again, after sleeping for one of these two times. A writer on an
# event loop does not sleep during its first `_QUICK_ATTEMPTS`. It only lets the loop turn once.
_THREAD_RETRY_AFTER = 0.0002
_LOOP_RETRY_AFTER = 0.001
_QUICK_ATTEMPTS = 50
_WAIT_FOR_THREAD = TIMEOUT / 7  # One attempt waits this long for another thread to leave the connection.
# Background work pauses between steps for longer than a waiting writer sleeps, so that the writer gets in.
_PAUSE = 0.002

_PRIMARY_CODE_MASK = 0xFF  # The low byte of an extended SQLite error code is its primary code.


class _Busy(StoreUnavailable):
    """Another thread or process is writing. Nothing was done, so trying again is safe."""


class SQLiteStore(Store):
    """A store in one SQLite file.

    A transaction takes microseconds, so it runs on the event loop itself. The loop never blocks to wait for
    the write lock, and a sync to disk runs in a thread.
    """

    def __init__(self, path: Path, clock: Clock | None = None, any_format: bool = False) -> None:
        self._any_format = any_format
        # If the path is a symbolic link, SQLite keeps its write-ahead log beside the link's target. We
        # resolve the path, because we open that log ourselves.
        self.path = path.resolve()
        self._tables: SQLiteTables | None = None
        self._checkpointer: Checkpointer | None = None
        self._room = DiskRoom(self.path)
        self._lock = threading.Lock()  # This guards the connection of `_tables`.
        self._background_lock = threading.Lock()  # This guards the connections of `_checkpointer`.
        self._transactions = 0  # This counts the transactions that this process has completed.
        self._bulk_bytes = 0  # Bulk changes have written this much since they last made a checkpoint.
        self._start_threads()
        super().__init__(clock)

    def _start_threads(self) -> None:
        self._sync_thread = ThreadPoolExecutor(1, "comporta-sync")
        self._groupers = Groupers(lambda: self._deliver, gather_up_to=_FULL_GROUP)
        # Durable changes form groups of their own, so that ordinary changes never wait for a sync.
        # The durable changes that arrive during one sync share the next commit and the next sync.
        self._durable_groupers = Groupers(lambda: self._deliver_durably, gather_up_to=_FULL_GROUP)

    def of_any_format(self) -> Store:
        return SQLiteStore(self.path, self.now, any_format=True)

    def read_format(self) -> int:
        return self._retry_while_busy(self._attempt, _format_of)

    def change_format(self, old: int, new: int) -> None:
        def change(tables: SQLiteTables) -> None:
            with tables.database as database:
                database.execute("BEGIN IMMEDIATE")
                if _format_of(tables) == old:
                    database.execute(f"PRAGMA user_version = {new:d}")

        self._retry_while_busy(self._attempt, change)
        sync_log(self.path)

    def check(self) -> None:
        # PING would also try a write, but a copy of it only reads. So a store on a full disk still opens.
        self.apply(Change(PING.operations))

    def apply(self, change: Change) -> Reply:
        return self._apply_together([change])[0]

    def apply_each(self, changes: list[Change]) -> list[Reply | StoreUnavailable]:
        results: list[Reply | StoreUnavailable] = []
        try:
            for batch in _split_into_transactions(changes):
                if results:
                    time.sleep(_PAUSE)  # Other writers get the lock meanwhile.
                results += self._apply_together(batch)
        except StoreUnavailable as error:
            results += [error] * (len(changes) - len(results))
        return results

    def apply_bulk(self, changes: list[Change]) -> list[Reply | StoreUnavailable]:
        results = self.apply_each(changes)
        operations = (operation for change in changes for operation in change.operations)
        written = sum(len(operation.value) for operation in operations if type(operation) is Put)
        self._bulk_bytes += written
        # Bulk writers make their own checkpoints. If they let the log grow, every writer would wait for it.
        if self._bulk_bytes >= _BULK_BYTES_PER_CHECKPOINT:
            self._bulk_bytes = 0
            self._shorten_log()
        time.sleep(_PAUSE * min(written / TRIP_BYTES, 1))  # Other writers get the lock meanwhile.
        return results

    def _apply_together(self, changes: list[Change]) -> list[Reply]:
        """Apply changes in one transaction, blocking the calling thread."""
        replies = self._retry_while_busy(self._attempt, partial(self._carry_out, changes))
        for change, reply in zip(changes, replies, strict=True):
            # A commit does not wait for the disk. One sync makes the whole transaction durable.
            if change.durable and reply.applied:
                sync_log(self.path)
                break
        # The write-ahead log grows this long only if nobody calls `tend`, so the writer shortens it.
        if self._room.log_bytes > _UNTENDED_LOG_BYTES:
            self._shorten_log()
        return replies

    def submit(self, change: Change) -> Awaitable[Reply]:
        return (self._durable_groupers if change.durable else self._groupers).submit(change)

    async def _deliver(self, changes: list[Change]) -> list[Reply]:
        """Apply a group in one transaction on the event loop. While the file is busy, let the loop run."""
        # The write-ahead log grows this long only if nobody calls `tend`, so a thread shortens it.
        if self._room.log_bytes > _UNTENDED_LOG_BYTES:
            self._room.log_bytes = 0  # This keeps the next group from starting a second checkpoint.
            asyncio.get_running_loop().run_in_executor(None, self._shorten_log)
        attempts = 0
        while True:  # The grouper cancels this task when its time is up.
            # Deferred changes ride along with the group. If the housekeeper's thread applied them, it would
            # compete with this thread for the interpreter's lock at every row.
            deferred = take_from(self.deferred, MAX_GROUP) if self.deferred else []
            try:
                replies = self._attempt(partial(self._carry_out, deferred + changes), wait=0)
                return replies[len(deferred) :]
            except StoreUnavailable as error:
                self.deferred += deferred  # They were not applied, so they go back in their queue.
                if not isinstance(error, _Busy):
                    raise
            attempts += 1
            # The lock is usually free within microseconds, so the first attempts only let the loop turn.
            await asyncio.sleep(0 if attempts < _QUICK_ATTEMPTS else _LOOP_RETRY_AFTER)

    async def _deliver_durably(self, changes: list[Change]) -> list[Reply]:
        replies = await self._deliver(changes)
        if any(reply.applied for reply in replies):
            await asyncio.get_running_loop().run_in_executor(self._sync_thread, sync_log, self.path)
        return replies

    def _carry_out(self, changes: list[Change], tables: SQLiteTables) -> list[Reply]:
        """Run one transaction: take the write lock, read, decide each change, write and commit."""
        database, now = tables.database, self.now
        database.execute("BEGIN IMMEDIATE")
        try:
            tables.begin(changes)
            replies = [tables.carry_out(change, now) for change in changes]
            if tables.changed():
                self._room.require(tables.bytes_put)  # This raises if the disk is nearly full.
                tables.flush()
            elif any(change is PING for change in changes):
                # PING must fail on a store that cannot be written, so it tries a write.
                self._room.require(0)
                touch(database)
            database.execute("COMMIT")
        except BaseException:
            tables.forget_all()  # The cache holds writes that are about to be rolled back.
            database.rollback()
            raise
        return replies

    def _retry_while_busy(self, attempt: Callable[[A], T], argument: A) -> T:
        """Call `attempt(argument)` until the file is not busy.

        The timeout starts again whenever another thread of this process completes a transaction, because the
        file is then only crowded and not stuck.
        """
        seconds_left = TIMEOUT
        transactions_seen = self._transactions
        tried_at = time.monotonic()
        while True:
            try:
                return attempt(argument)
            except _Busy:
                # An attempt counts for no more than `_WAIT_FOR_THREAD`. If it took longer, this process was
                # stalled, for example by a garbage collection, and the file is not to blame.
                now = time.monotonic()
                seconds_left -= min(now - tried_at, _WAIT_FOR_THREAD)
                tried_at = now
                if transactions_seen != self._transactions:
                    transactions_seen = self._transactions
                    seconds_left = TIMEOUT
                if seconds_left <= 0:
                    raise
                time.sleep(_THREAD_RETRY_AFTER)

    def _attempt(self, work: Callable[[SQLiteTables], T], wait: float = _WAIT_FOR_THREAD) -> T:
        """Run `work` on the writing connection, or raise _Busy if another thread or process is writing.

        Our callers do the retrying, because SQLite's own busy handler sleeps far too long between tries.
        """
        if not self._lock.acquire(timeout=wait):
            raise _Busy(f"{self.path} is busy.")
        try:
            if self._tables is None:
                self._tables = SQLiteTables(self._connect())
            result = work(self._tables)
            self._transactions += 1
            return result
        except (sqlite3.Error, OSError) as error:
            raise self._explain(error) from error
        finally:
            self._lock.release()

    def _explain(self, error: Exception) -> StoreUnavailable:
        """Turn an error of SQLite or of the file system into the store's own error."""
        code = getattr(error, "sqlite_errorcode", 0) & _PRIMARY_CODE_MASK
        if code == sqlite3.SQLITE_BUSY:
            return _Busy(f"{self.path} is locked by another process.")
        if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
            return StoreUnfit(f"{self.path}: {error}.")
        return StoreUnavailable(f"{self.path}: {error}.")

    def _connect(self) -> sqlite3.Connection:
        """Open the writing connection. Create the file and its tables if they do not exist."""
        try:
            with suppress(FileExistsError):
                # Only the file's owner may read it, because it holds stored responses.
                self.path.touch(mode=0o600, exist_ok=False)
        except OSError as error:
            raise StoreUnfit(f"Cannot create {self.path}: {error.strerror}.") from error
        database = connect(self.path)
        try:
            version = read_pragma(database, "user_version")
            is_new = version == 0
            if is_new:
                # Pages are small, because changing a few bytes appends a whole page to the write-ahead log.
                database.executescript("PRAGMA page_size = 1024; PRAGMA auto_vacuum = INCREMENTAL;")
            else:
                require_format(version, str(self.path), self._any_format)
            database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -16000;"
                # Some builds of SQLite overwrite all deleted data, which sends it through the log once more.
                # FAST overwrites only where that costs no extra write.
                f"PRAGMA secure_delete = FAST; PRAGMA journal_size_limit = {2 * RESTART_LOG_BYTES};"
            )
            if is_new:
                database.execute("BEGIN IMMEDIATE")
                create_tables(database)
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                database.execute("COMMIT")
        except BaseException:
            database.close()
            raise
        return database

    def dump(self) -> Iterator[Advance | Put]:
        self.check()
        try:
            with closing(connect(self.path, wait=5)) as database:
                # The write-ahead log cannot restart while a read transaction is open, and our caller may read
                # slowly. So we copy the tables quickly, end the transaction, and yield from the copy.
                database.executescript(
                    "PRAGMA temp_store = FILE; BEGIN;"
                    "CREATE TEMP TABLE copied_counters AS SELECT * FROM counters;"
                    "CREATE TEMP TABLE copied_records AS SELECT * FROM records; COMMIT;"
                )
                for name, value, expires_at in database.execute("SELECT * FROM copied_counters"):
                    yield Advance(name, floor=value, step=0, ceiling=UNBOUNDED, expires_at=expires_at)
                for name, tag, expires_at, value in database.execute("SELECT * FROM copied_records"):
                    yield Put(name, expected=None, tag=tag, value=value, expires_at=expires_at)
        except sqlite3.Error as error:
            raise StoreUnavailable(f"Cannot copy {self.path} to a temporary file: {error}.") from error

    def tend(self) -> None:
        self._check_format()
        self._checkpoint()
        self._sweep()

    def _sweep(self) -> None:
        """Delete expired rows and give free pages back, in short steps, until done or out of time."""
        stops_at = time.monotonic() + _SWEEP_FOR
        is_start_of_sweep = True
        while time.monotonic() < stops_at:
            with self._background() as checkpointer:
                steps = next_steps(checkpointer.reader, self.now(), is_start_of_sweep)
            if not steps:
                return
            is_start_of_sweep = False
            for step in steps:
                self._retry_while_busy(self._attempt, step)
                # Even deleting grows the log, which a nearly full disk has no room for.
                self._checkpoint(only_if_scarce=True)
                time.sleep(_PAUSE)

    def _check_format(self) -> None:
        with self._closing_if_too_new(), self._background() as checkpointer:
            version = read_pragma(checkpointer.reader, "user_version")
            require_format(version, str(self.path), self._any_format)

    def _checkpoint(self, only_if_scarce: bool = False) -> None:
        """Move the log into the database, and restart the log if it is long or the disk is nearly full.

        With `only_if_scarce`, do nothing unless the disk is nearly full.
        """
        with self._background() as checkpointer:
            shrink = self._room.scarce()
            if only_if_scarce and not shrink:
                return
            needs_restart = checkpointer.catch_up(shrink)
            if not needs_restart:
                return
        self._retry_while_busy(self._restart_log, shrink)

    def _restart_log(self, shrink: bool) -> None:
        with self._background() as checkpointer:
            self._attempt(lambda tables: checkpointer.restart(tables.database, shrink))

    def _shorten_log(self) -> None:
        """Make a checkpoint on behalf of a writer, for when `tend` is never called or does not keep up."""
        with suppress(StoreUnavailable):  # The writer's own change has succeeded, so it must see no error.
            self._checkpoint()
        self._room.log_bytes = 0  # The next measurement of the disk sets the true size.

    @contextmanager
    def _background(self) -> Iterator[Checkpointer]:
        """Lend out the checkpointer. It has its own connections, so that it does not hold up requests."""
        with self._background_lock:
            try:
                if self._checkpointer is None:
                    # Going through `_attempt` first opens the writing connection, which sets up a new file.
                    self._checkpointer = self._attempt(lambda _: Checkpointer(self.path))
                yield self._checkpointer
            except (sqlite3.Error, OSError) as error:
                raise self._explain(error) from error

    def close(self) -> None:
        self.before_fork()
        self.after_fork(in_child=False)

    def before_fork(self) -> None:
        # Every connection is closed before a fork. In the child, an inherited connection would believe that
        # it holds file locks which really stayed with the parent.
        # Both locks stay held until `after_fork`, so that no thread opens a new connection in between.
        self._background_lock.acquire()
        self._lock.acquire()
        if self._checkpointer:
            self._checkpointer.close()
        if self._tables:
            self._tables.database.close()
        self._checkpointer = self._tables = None

    def after_fork(self, in_child: bool) -> None:
        self._lock.release()
        self._background_lock.release()
        if in_child:
            self._start_threads()


def _format_of(tables: SQLiteTables) -> int:
    return read_pragma(tables.database, "user_version")


def _split_into_transactions(changes: list[Change]) -> Iterator[list[Change]]:
    """Yield batches of about `_OPERATIONS_AT_ONCE` operations, so that none holds the write lock for long."""
    batch: list[Change] = []
    operation_count = 0
    for change in changes:
        batch.append(change)
        operation_count += len(change.operations)
        if operation_count >= _OPERATIONS_AT_ONCE:
            yield batch
            batch = []
            operation_count = 0
    if batch:
        yield batch
