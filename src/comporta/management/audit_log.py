"""Reading the audit log."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from msgspec import json

from comporta.accounts.model import AuditEntry
from comporta.accounts.spellings import spellings
from comporta.management.lookup import accounts_meant, quoted_names
from comporta.runtime.batches import in_batches
from comporta.stores import Store
from comporta.stores.operations import Change, Get
from comporta.stores.stored_names import AUDIT_LOG, audit_mark

_NAMES_AT_ONCE = 200
_NAMES_SEARCHED_AT_ONCE = 5000  # A search for one account skips most names, so it reads more at once.
_ENTRIES_AT_ONCE = 100


class AuditSearch(NamedTuple):
    entries: Iterator[tuple[str, AuditEntry]]
    # It tells the operator which accounts were found, or why none was. An exact name needs no hint.
    hint: str | None


def read_audit_log(
    store: Store, account: str | None = None, after: str = ""
) -> Iterator[tuple[str, AuditEntry]]:
    """The entries, newest first. Each comes with a cursor. Pass it as `after` to go on."""
    # The account's name may be as typed or tidied.
    return _read_entries(store, None if account is None else spellings(account), after)


def search_audit_log(store: Store, search: str | None = None, after: str = "") -> AuditSearch:
    """Like `read_audit_log`, for the accounts that an operator may mean by `search`."""
    # Entries that are about no account, such as those of blocks, have an empty name.
    if not search:
        return AuditSearch(read_audit_log(store, search, after), hint=None)
    accounts = accounts_meant(store, search)
    hint = None
    if not accounts:
        hint = (
            f"No account's name holds {search!r}. The audit log has changes, and is searched by account."
            " To look up an address or a request id, use the Refusals page or `comporta why`."
        )
    elif len(accounts) > 1 or accounts[0] not in spellings(search):
        hint = f"These are the changes to {quoted_names(accounts)}."
    return AuditSearch(_read_entries(store, set(accounts or spellings(search)), after), hint)


def _read_entries(
    store: Store, accounts: Collection[str] | None, after: str
) -> Iterator[tuple[str, AuditEntry]]:
    names = (
        store.names(AUDIT_LOG, after, _NAMES_AT_ONCE)
        if accounts is None
        else _names_for(store, accounts, after)
    )
    for batch in in_batches(names, _ENTRIES_AT_ONCE):
        records = store.apply(Change([Get(AUDIT_LOG + name) for name in batch])).seen
        for name, record in zip(batch, records, strict=True):
            if not record:
                continue  # The entry has expired, though its name was still listed.
            entry = json.decode(record[1], type=AuditEntry)
            # `_names_for` may give other accounts' entries too.
            if accounts is None or entry.account in accounts:
                yield name, entry


def _names_for(store: Store, accounts: Collection[str], after: str) -> Iterator[str]:
    """The names of the entries that may be about these accounts.

    An entry's name ends with a *mark*, a short hash of its account's name. Two accounts can share a mark, so
    the caller must still check each entry.
    """
    marks = {audit_mark(account) for account in accounts}
    for name in store.names(AUDIT_LOG, after, _NAMES_SEARCHED_AT_ONCE):
        _, dot, mark = name.rpartition(".")
        has_no_mark = not dot  # An entry in an older format has no mark, so we must read it.
        if has_no_mark or dot + mark in marks:
            yield name
