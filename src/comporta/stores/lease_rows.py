"""How SQLite and PostgreSQL spread the leases of one name over rows.

A row holds up to 16 leases as JSON. So a request rewrites one short row, however many long streams its
account has open. The first row is stored under the name itself. Each further row adds a *suffix* to the name,
which is `ROW_MARK` and a number.
"""

from itertools import count

from msgspec import json

from comporta.stores.tables import Holders

LEASES_PER_ROW = 16
ROW_MARK = "\x01"  # No stored name contains this character.
# All the rows of a name sort from `name` up to `name + AFTER_ROW_MARK`, so one range query finds them.
AFTER_ROW_MARK = "\x02"

_decode = json.Decoder(Holders).decode


class LeaseRows:
    """The leases of one name, and the row that each is stored in."""

    __slots__ = ("_rows", "holders", "kept_until")

    def __init__(self) -> None:
        self.holders: Holders = {}  # This has the leases of all rows. A transaction changes it in place.
        # SQLite keeps a quota's first row even while it is empty. This is that row's expiry, or else 0.
        self.kept_until = 0
        # `_rows` maps each suffix to what its row holds in the database. It is None while the first row is
        # the only one, which is the usual case and needs no bookkeeping.
        self._rows: dict[str, Holders] | None = None

    def load(self, rows: dict[str, bytes]) -> None:
        """Decode the stored rows, which are given by their suffixes."""
        # The first row's suffix is empty. If it is the only row, we need not track which lease is where.
        if len(rows) == 1 and "" in rows:
            self.holders = _decode(rows[""])
            return
        self._rows = {suffix: _decode(row) for suffix, row in rows.items()}
        leases = [lease for row in self._rows.values() for lease in row.items()]
        # To clear lapsed leases, `Tables` looks only at the first lease in the dict. So we sort by end time.
        self.holders = dict(sorted(leases, key=_end_of))

    def changed_rows(self) -> dict[str, Holders]:
        """Return the rows that have changed, by their suffixes. The caller deletes any that are empty."""
        holders = self.holders
        # Usually all the leases were in the first row, whose suffix is empty, and still fit there.
        if self._rows is None and len(holders) <= LEASES_PER_ROW:
            return {"": holders}
        stored = self._rows or {}

        # A lease that is still held stays in its row.
        rows = {
            suffix: {owner: holders[owner] for owner in row if owner in holders}
            for suffix, row in stored.items()
        }

        # A new lease goes into the first row that has room.
        stored_owners = set[str]().union(*stored.values())
        new_owners = [owner for owner in holders if owner not in stored_owners]
        for number in count():
            if not new_owners:
                break
            row = rows.setdefault(f"{ROW_MARK}{number}" if number else "", {})
            while new_owners and len(row) < LEASES_PER_ROW:
                owner = new_owners.pop()
                row[owner] = holders[owner]

        # Remember what the database will hold once the caller has written these rows.
        self._rows = {suffix: row for suffix, row in rows.items() if row}
        return {suffix: row for suffix, row in rows.items() if row != stored.get(suffix)}


def _end_of(lease: tuple[str, tuple[int, float]]) -> float:
    _owner, (_amount, until) = lease
    return until
