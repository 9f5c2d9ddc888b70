"""The SQLite schema, and its tables for the length of one transaction."""

import sqlite3

from msgspec import json

from comporta.operations import ABSENT, Advance, Change, Names, Put
from comporta.stores.tables import UNSET, Holders, Tables, holders_expire_at

TABLES = {
    "counters": "value INTEGER NOT NULL, expires_at INTEGER NOT NULL) WITHOUT ROWID",
    "leases": "holders BLOB NOT NULL, expires_at INTEGER NOT NULL) WITHOUT ROWID",
    "records": "tag TEXT NOT NULL, expires_at INTEGER NOT NULL, value TEXT NOT NULL)",
}

MAX_REMEMBERED = 16_384  # a larger one costs more to churn than it saves

_decode_holders = json.Decoder(Holders).decode
_READ_COUNTERS = (
    "SELECT name, c.value, expires_at FROM json_each(?) j CROSS JOIN counters c ON name = j.value"
)


def create_tables(database: sqlite3.Connection) -> None:
    for table, columns in TABLES.items():
        database.execute(f"CREATE TABLE IF NOT EXISTS {table} (name TEXT PRIMARY KEY, {columns}")
        database.execute(
            f"CREATE INDEX IF NOT EXISTS {table}_expiry ON {table} (expires_at) WHERE expires_at > 0"
        )


class SQLiteTables(Tables):
    """One connection's view. A group reads each counter once and writes it once, however many touch it.

    Counters are remembered between transactions for as long as no other connection commits.
    """

    moved: dict[str, tuple[int, int]]

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        self._execute, self._execute_many = database.execute, database.executemany
        self.counters = {}
        self._version = None

    def forget(self) -> None:
        self.counters.clear()

    def begin(self, changes: list[Change]) -> None:
        """Call it inside the write transaction."""
        counters, version = self.counters, self._execute("PRAGMA data_version").fetchone()
        if version != self._version or len(counters) > MAX_REMEMBERED:
            self._version = version
            counters.clear()
        unknown = []
        before: dict[str, tuple[int, int] | None] = {}
        self._before = before
        for change in changes:
            for each in change.operations:
                if type(each) is Advance:
                    before[each.name] = counter = counters.get(each.name)
                    if counter is None:
                        counters[each.name] = UNSET
                        unknown.append(each.name)
        if unknown:
            for name, value, expires_at in self._execute(
                _READ_COUNTERS, (json.encode(unknown).decode(),)
            ).fetchall():
                counters[name] = before[name] = value, expires_at
        self.moved = {}
        self._leases: dict[str, Holders] = {}
        self._changed_leases: set[str] = set()

    def holders(self, name: str) -> Holders:
        if name not in self._leases:
            row = self._execute("SELECT holders FROM leases WHERE name = ?", (name,)).fetchone()
            self._leases[name] = _decode_holders(row[0]) if row else {}
        return self._leases[name]

    def set_holders(self, name: str, holders: Holders) -> None:
        self._changed_leases.add(name)

    def record(self, name: str) -> list[str] | None:
        row = self._execute("SELECT tag, value FROM records WHERE name = ?", (name,)).fetchone()
        return list(row) if row else None

    def put(self, put: Put) -> None:
        if put.tag == ABSENT:
            self._execute("DELETE FROM records WHERE name = ?", (put.name,))
        else:
            row = (put.name, put.tag, put.expires_at, put.value)
            self._execute("REPLACE INTO records VALUES (?, ?, ?, ?)", row)

    def names(self, names: Names) -> list[str]:
        beyond = names.name[:-1] + "0"  # the character after the collection's slash
        rows = self._execute(
            "SELECT name FROM records WHERE name > ? AND name < ? ORDER BY name LIMIT ?",
            (names.name + names.after, beyond, names.limit),
        )
        return [name.removeprefix(names.name) for (name,) in rows]

    def flush(self) -> None:
        moved, replaced = [], []
        for name, (value, expires_at) in self.moved.items():
            before = self._before[name]
            if before and before is not UNSET and before[1] == expires_at:
                moved.append((value, name))
            else:
                replaced.append((name, value, expires_at))
        if moved:  # this leaves the index of expiries alone
            self._execute_many("UPDATE counters SET value = ? WHERE name = ?", moved)
        if replaced:
            self._execute_many("REPLACE INTO counters VALUES (?, ?, ?)", replaced)
        for name in self._changed_leases:
            if holders := self._leases[name]:
                row = (name, json.encode(holders), holders_expire_at(holders))
                self._execute("REPLACE INTO leases VALUES (?, ?, ?)", row)
            else:
                self._execute("DELETE FROM leases WHERE name = ?", (name,))
