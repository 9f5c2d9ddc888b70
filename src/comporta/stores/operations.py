"""The operations that a store can carry out, on the three kinds of thing that it keeps.

- A *counter* is a whole number. `Advance` reads and moves it.
- A *lease* is an amount that an owner holds until some time. One name has many leases, one for each owner.
  `Lease` takes one, and `Extend` renews or releases it.
- A *record* is a text value with a *tag*, which serves as its version. `Get` reads it, `Put` writes it, and
  `Names` lists records.

Each operation may have a condition, and *sees* something: what was stored before the change. A `Change` is a
list of operations that are written together or not at all. Its `Reply` holds what each operation saw.

Every name starts with a partition such as `{a3f}`, which keeps the names of one account on one shard.
`redis/operations.lua` reads the fields of these structs by position, so their order matters.
"""

import secrets
from typing import Any

from msgspec import Struct, json

UNBOUNDED = 2**53 - 1  # This is the largest integer that Redis's Lua holds exactly.
FOREVER = 0  # An `expires_at` of FOREVER means that the counter or record never expires.
ABSENT = ""  # A record that does not exist has this tag.

# A lease has *lapsed* once its time has passed. Its amount then no longer counts, but the store keeps it
# for this many seconds, so that a slow owner can still settle.
LAPSED_LEASE_KEPT = 3600


def new_tag() -> str:
    """Return a random tag for a new version of a record."""
    return secrets.token_hex(8)


class Operation(Struct, array_like=True, gc=False):
    name: str


class Advance(Operation, tag=1):
    """Set a counter to `max(stored, floor) + step`. The change fails if that sum is above `ceiling`.

    A negative sum is stored as 0.

    Sees `max(stored, floor)`. With the defaults it only reads.
    """

    floor: int = 0
    step: int = 0
    ceiling: int = UNBOUNDED
    expires_at: int = FOREVER


class Lease(Operation, tag=2):
    """Let `owner` hold `amount` until the time `until`, if there is room under `ceiling`.

    There is room if `amount`, the leases that have not lapsed, and the counter named `beside` add up to at
    most `ceiling`. For example, a quota of 100 with 70 used and 20 reserved has room for a lease of 10.

    Sees the total of the leases that have not lapsed. With an amount of 0 it only reads.
    """

    owner: str
    amount: int
    ceiling: int
    until: float
    beside: str = ""


class Extend(Operation, tag=3):
    """Move the end of an owner's lease to `until`. An `until` of 0 releases the lease.

    Sees whether the lease exists, lapsed or not. If `required` is set, a missing lease fails the change.
    """

    owner: str
    until: float
    required: bool = False


class Get(Operation, tag=4):
    """Read a record. If `expected` is given, the change fails unless the record has that tag.

    Sees `[tag, value]`, or False if the record does not exist.
    """

    expected: str | None = None


class Put(Operation, tag=5):
    """Write a record, or delete it if `tag` is ABSENT.

    If `expected` is given, the change fails unless the record has that tag, and Put sees what Get would see.
    If `expected` is None, Put sees False, so that deleting a large record does not fetch it.

    A name with a slash belongs to the collection that ends at its first slash. For example, the record
    `{000}accounts/acme` is the member `acme` of the collection `{000}accounts/`.
    """

    expected: str | None
    tag: str
    value: str = ""
    expires_at: int = FOREVER


class Names(Operation, tag=6):
    """List the collection `name` in order. Sees up to `limit` members that sort after `after`.

    The list may include a record that has expired.
    """

    after: str
    limit: int


class Change(Struct, array_like=True, gc=False):
    """Operations that are written only if every condition holds. No two of them may move the same counter.

    A `lead` above 0 splits the change into two steps. The store first decides and writes the first `lead`
    operations. If they fail, it does not look at the rest. If only the rest fail, the lead stays written.
    """

    operations: list[Operation]
    lead: int = 0
    peek: bool = False  # The store decides, but writes nothing.
    durable: bool = False  # The change must be on disk before the store replies.
    # If there is a replica, it must have the change before the store replies. No failover can then undo it.
    replicated: bool = False


class Reply(Struct, array_like=True, gc=False):
    """A store's answer to a change."""

    applied: bool  # True if every condition held, even if the change was only a peek.
    seen: list[Any]  # This has one item for each operation that the store looked at, in order.


def reverse_of(operations: list[Operation]) -> list[Operation]:
    """Return the operations that reverse the counter steps and release the leases among `operations`.

    A record that has a lease's owner as its tag belongs to that lease, and is deleted with it.
    """
    owners = {operation.owner for operation in operations if isinstance(operation, Lease)}
    undo: list[Operation] = []
    for operation in operations:
        if isinstance(operation, Advance) and operation.step:
            # The reverse step has no floor and no ceiling, so that it cannot fail.
            undo.append(Advance(operation.name, 0, -operation.step, UNBOUNDED, operation.expires_at))
        elif isinstance(operation, Lease) and operation.amount:
            undo.append(Extend(operation.name, operation.owner, 0))  # An end of 0 releases the lease.
        elif isinstance(operation, Put) and operation.tag in owners:
            undo.append(Put(operation.name, expected=operation.tag, tag=ABSENT))
    return undo


def as_record_value(record: object) -> str:
    return json.encode(record).decode()
