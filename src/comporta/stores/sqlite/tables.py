"""The SQLite schema, and the reading and writing of its rows."""

import sqlite3
from functools import cache
from typing import Any

from msgspec import json

from comporta.stores.lease_rows import AFTER_ROW_MARK, ROW_MARK, LeaseRows
from comporta.stores.operations import ABSENT, Advance, Change, Extend, Get, Lease, Names, Put
from comporta.stores.stored_names import HELD
from comporta.stores.tables import UNSET, Holders, Tables, holders_expire_at

TABLES = {
    "counters": "(name TEXT PRIMARY KEY, value INTEGER NOT NULL, expires_at INTEGER NOT NULL) WITHOUT ROWID",
    "leases": "(name TEXT PRIMARY KEY, holders BLOB NOT NULL, expires_at INTEGER NOT NULL) WITHOUT ROWID",
    "records": "(name TEXT PRIMARY KEY, tag TEXT NOT NULL, expires_at INTEGER NOT NULL, value TEXT NOT NULL)",
}

# The cache is emptied when it holds more names than this. A larger one costs more to refill than it saves.
MAX_REMEMBERED = 16_384
_MAX_NAMES_PER_SELECT = 512
# A quota's first row of leases expires this many seconds later than it must. See `_flush_leases`.
_QUOTA_ROW_SPARE = 600


def create_tables(database: sqlite3.Connection) -> None:
    for table, definition in TABLES.items():
        database.execute(f"CREATE TABLE IF NOT EXISTS {table} {definition}")
        database.execute(
            f"CREATE INDEX IF NOT EXISTS {table}_expiry ON {table} (expires_at) WHERE expires_at > 0"
        )


@cache
def _select(columns: str, table: str, count: int) -> str:
    """Build a statement that looks up `count` names. Each row starts with the name that was asked for."""
    wanted = ", ".join(["(?)"] * count)
    matches = "name = column1"  # SQLite calls the first column of a VALUES list `column1`.
    if table == "leases":  # The leases of one name may fill several rows. See `lease_rows.py`.
        matches = f"name >= column1 AND name < column1 || '{AFTER_ROW_MARK}'"
    return f"SELECT column1, {columns} FROM (VALUES {wanted}) CROSS JOIN {table} ON {matches}"


class SQLiteTables(Tables):
    """The tables as one connection sees them. A transaction calls `begin`, `carry_out` and then `flush`.

    `begin` reads each row once and `flush` writes it once, however many changes of the group touch it.
    Counters and leases stay cached between transactions, until another connection commits.
    """

    moved: dict[str, tuple[int, int]]

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        cursor = database.cursor()
        self._execute, self._execute_many = cursor.execute, cursor.executemany
        self.counters = {}
        self._leases: dict[str, LeaseRows] = {}
        self._data_version: object = None

    def forget(self, names: list[str]) -> None:
        """Drop the rows with these names from the cache, because the sweep may have deleted them."""
        for name in names:
            self.counters.pop(name, None)
            self._leases.pop(name.partition(ROW_MARK)[0], None)

    def forget_all(self) -> None:
        self.counters.clear()
        self._leases.clear()

    def begin(self, changes: list[Change]) -> None:
        """Read every row that the changes need and the cache lacks. Call this inside the write transaction.

        The loop runs for each operation of every request, so it makes one pass and calls no helper.
        """
        counters = self.counters
        leases = self._leases
        # SQLite changes the data version whenever another connection commits.
        data_version = self._execute("PRAGMA data_version").fetchall()
        if data_version != self._data_version or len(counters) + len(leases) > MAX_REMEMBERED:
            self._data_version = data_version
            self.forget_all()

        # Collect the names to read. Each gets an empty placeholder, which stays if it has no row.
        counters_before: dict[str, tuple[int, int] | None] = {}  # `_flush_counters` compares with these.
        records: dict[str, list[str] | None] = {}
        unread_counters: list[str] = []
        unread_leases: list[str] = []
        for change in changes:
            for operation in change.operations:
                name, kind = operation.name, type(operation)
                if kind is not Advance:
                    # Records are never cached. A Put reads its record only if it has a condition.
                    if kind is Get or (type(operation) is Put and operation.expected is not None):
                        records[name] = None
                    elif (kind is Lease or kind is Extend) and name not in leases:
                        leases[name] = LeaseRows()
                        unread_leases.append(name)
                    # Of these kinds, only a Lease can also need a counter: one that shares its ceiling.
                    if type(operation) is not Lease or not operation.beside:
                        continue
                    name = operation.beside
                # Here `name` is a counter: either an Advance's own, or the one beside a Lease.
                counters_before[name] = counter = counters.get(name)
                if counter is None:
                    counters[name] = UNSET
                    unread_counters.append(name)

        if unread_counters:
            for name, value, expires_at in self._read("value, expires_at", "counters", unread_counters):
                counters[name] = counters_before[name] = value, expires_at
        if unread_leases:
            self._load_leases(unread_leases)
        if records:
            for name, tag, value in self._read("tag, value", "records", list(records)):
                records[name] = [tag, value]

        # Start the transaction's own state, with nothing written yet.
        self._counters_before = counters_before
        self._records = records
        self.moved = {}
        self._changed_leases: set[str] = set()
        self._puts: dict[str, Put] = {}
        self.bytes_put = 0

    def _load_leases(self, names: list[str]) -> None:
        rows_by_name: dict[str, dict[str, bytes]] = {}
        for name, row_name, holders, expires_at in self._read("name, holders, expires_at", "leases", names):
            suffix = row_name.removeprefix(name)
            if not suffix and name.endswith(HELD):
                self._leases[name].kept_until = expires_at
            rows_by_name.setdefault(name, {})[suffix] = holders
        for name, rows in rows_by_name.items():
            self._leases[name].load(rows)

    def _read(self, columns: str, table: str, names: list[str]) -> list[Any]:
        """Return the rows that these names have in a table. Each row is the name, followed by `columns`."""
        rows: list[Any] = []
        for start in range(0, len(names), _MAX_NAMES_PER_SELECT):
            batch = names[start : start + _MAX_NAMES_PER_SELECT]
            # The batch is padded with NULLs to a power of two. That leaves so few different statements that
            # the connection keeps them all prepared.
            count = 1 << (len(batch) - 1).bit_length()
            rows += self._execute(_select(columns, table, count), batch + [None] * (count - len(batch)))
        return rows

    def holders(self, name: str) -> Holders:
        return self._leases[name].holders

    def set_holders(self, name: str, holders: Holders) -> None:
        self._changed_leases.add(name)

    def record(self, name: str) -> list[str] | None:
        return self._records[name]

    def put(self, put: Put) -> None:
        self._records[put.name] = None if put.tag == ABSENT else [put.tag, put.value]
        self._puts[put.name] = put
        self.bytes_put += len(put.value)

    def names(self, names: Names) -> list[str]:
        self._flush_records()  # The list must include what earlier changes of this group have put.
        # "0" is the character after "/", so every member of the collection sorts before this name.
        beyond = names.name[:-1] + "0"
        rows = self._execute(
            "SELECT name FROM records WHERE name > ? AND name < ? ORDER BY name LIMIT ?",
            (names.name + names.after, beyond, names.limit),
        )
        return [name.removeprefix(names.name) for (name,) in rows]

    def changed(self) -> bool:
        """Return whether this transaction has written anything, or has anything to `flush`."""
        # `names` may have written and emptied `_puts` already. `bytes_put` still counts those records.
        return bool(self.moved or self._changed_leases or self._puts or self.bytes_put)

    def flush(self) -> None:
        if self.moved:
            self._flush_counters()
        if self._changed_leases:
            self._flush_leases()
        if self._puts:
            self._flush_records()

    def _flush_counters(self) -> None:
        updated = []
        replaced = []
        for name, (value, expires_at) in self.moved.items():
            before = self._counters_before[name]  # This is (value, expires_at). None or UNSET means no row.
            # If the row exists and keeps its expiry, an UPDATE is cheaper, because it skips the expiry index.
            if before and before is not UNSET and before[1] == expires_at:
                updated.append((value, name))
            else:
                replaced.append((name, value, expires_at))
        self._write_rows("UPDATE counters SET value = ? WHERE name = ?", updated)
        self._write_rows("REPLACE INTO counters VALUES (?, ?, ?)", replaced)

    def _flush_leases(self) -> None:
        """Write each row of leases that has changed, and delete each that has become empty."""
        updated, replaced, released = [], [], []
        for name in self._changed_leases:
            leases = self._leases[name]
            for suffix, holders in leases.changed_rows().items():
                ends_at = holders_expire_at(holders) if holders else 0
                if suffix or not name.endswith(HELD):
                    if holders:
                        replaced.append((name + suffix, json.encode(holders), ends_at))
                    else:
                        released.append((name + suffix,))
                # A quota's first row stays when it is empty, since the account's next request needs it again.
                # It is given time to spare, so that most writes are a cheap UPDATE that skips the index.
                elif leases.kept_until and ends_at <= leases.kept_until:
                    updated.append((json.encode(holders), name))
                elif holders:
                    leases.kept_until = ends_at + _QUOTA_ROW_SPARE
                    replaced.append((name, json.encode(holders), leases.kept_until))
            if not (leases.holders or leases.kept_until):
                # Such a name is not cached. Most belong to an idempotency key, and are never used again.
                del self._leases[name]
        self._write_rows("DELETE FROM leases WHERE name = ?", released)
        self._write_rows("UPDATE leases SET holders = ? WHERE name = ?", updated)
        self._write_rows("REPLACE INTO leases VALUES (?, ?, ?)", replaced)

    def _flush_records(self) -> None:
        """Write the waiting Puts. One whose tag is ABSENT deletes its record."""
        puts = self._puts.values()
        self._puts = {}
        self._write_rows(
            "DELETE FROM records WHERE name = ?", [(put.name,) for put in puts if put.tag == ABSENT]
        )
        # ON CONFLICT updates an existing row in place. REPLACE would also rewrite the index of names.
        self._write_rows(
            "INSERT INTO records VALUES (?1, ?2, ?3, ?4)"
            " ON CONFLICT (name) DO UPDATE SET tag = ?2, expires_at = ?3, value = ?4",
            [(put.name, put.tag, put.expires_at, put.value) for put in puts if put.tag != ABSENT],
        )

    def _write_rows(self, statement: str, rows: list[Any]) -> None:
        if rows:
            self._execute_many(statement, rows)
