"""Reading the audit log."""

from collections.abc import Iterator

from msgspec import json

from comporta.accounts.registry import audit_mark, in_batches
from comporta.engine.records import AUDIT_LOG, AuditEntry
from comporta.operations import Change, Get
from comporta.stores import Store


def read_audit_log(
    store: Store, account: str | None = None, after: str = ""
) -> Iterator[tuple[str, AuditEntry]]:
    """Newest first, each entry with the `after` that continues from it."""
    names = store.names(AUDIT_LOG, after, 200 if account is None else 5000)
    if account is not None:
        mark = audit_mark(account)
        names = (name for name in names if name.endswith(mark) or "." not in name)  # the oldest have no mark
    for some in in_batches(names, 100):
        seen = store.apply(Change([Get(AUDIT_LOG + name) for name in some])).seen
        for name, record in zip(some, seen, strict=True):
            entry = record and json.decode(record[1], type=AuditEntry)
            if entry and account in (None, entry.account):
                yield name, entry
