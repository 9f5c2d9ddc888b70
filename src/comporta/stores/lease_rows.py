"""How SQLite and PostgreSQL keep the leases of one name: a few to a row.

A request then rewrites one short row, however many long streams its account has open.
"""

from itertools import count

from msgspec import json

from comporta.stores.tables import Holders

LEASES_PER_ROW = 16
# The first row has the name itself, and each other adds this and a number. No name holds the character.
ROW_MARK = "\x01"
AFTER_ROW_MARK = "\x02"

_decode = json.Decoder(Holders).decode


class LeaseRows:
    __slots__ = ("_rows", "holders")

    def __init__(self) -> None:
        self.holders: Holders = {}  # those of all rows. A transaction changes them in place.
        self._rows: dict[str, Holders] | None = None  # as stored, by suffix. None while one row is enough.

    def load(self, rows: dict[str, bytes]) -> None:
        """`rows` are by what follows the name."""
        if len(rows) == 1 and "" in rows:
            self.holders = _decode(rows[""])
            return
        self._rows = {suffix: _decode(row) for suffix, row in rows.items()}
        leases = [lease for row in self._rows.values() for lease in row.items()]
        self.holders = dict(
            sorted(leases, key=lambda lease: lease[1][1])
        )  # the first is cleared if it lapsed

    def changed_rows(self) -> dict[str, Holders]:
        """Those to write, by suffix. An empty one is to be deleted."""
        holders, stored = self.holders, self._rows
        if stored is None and len(holders) <= LEASES_PER_ROW:
            return {"": holders}
        stored = stored or {}
        rows = {
            suffix: {owner: holders[owner] for owner in row if owner in holders}
            for suffix, row in stored.items()
        }
        placed = set[str]().union(*stored.values())
        new_owners = [owner for owner in holders if owner not in placed]
        for number in count():
            if not new_owners:
                break
            row = rows.setdefault(f"{ROW_MARK}{number}" if number else "", {})
            while new_owners and len(row) < LEASES_PER_ROW:
                owner = new_owners.pop()
                row[owner] = holders[owner]
        self._rows = {suffix: row for suffix, row in rows.items() if row}
        return {suffix: row for suffix, row in rows.items() if row != stored.get(suffix)}
