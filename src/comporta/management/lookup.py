"""Finds the accounts that an operator names or lists."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from typing import NamedTuple

from comporta.accounts import loading
from comporta.accounts.loading import StoredAccount, decode_account
from comporta.accounts.model import Account
from comporta.accounts.spellings import folded, natural_order, spellings
from comporta.errors import NotFound
from comporta.runtime.batches import in_batches
from comporta.stores import Store
from comporta.stores.flows import run
from comporta.stores.operations import Change, Get
from comporta.stores.stored_names import ACCOUNT_INDEX, DELETED_ACCOUNTS, account_record_name

_ACCOUNTS_AT_ONCE = 250  # A batch is small, so that requests never wait long for the store.
_NAMES_AT_ONCE = 5000
_MOST_NAMES_QUOTED = 10


class FoundAccount(NamedTuple):
    stored: StoredAccount  # All that the store has for the account, such as its ledgers.
    account: Account


def read_account(store: Store, name: str) -> FoundAccount:
    """The account with this name, as given or tidied. Raises NotFound if it is missing or deleted."""
    for spelling in spellings(name):
        stored = run(loading.read_stored(spelling), store)
        if stored.account:
            return FoundAccount(stored, stored.account)
    # The audit log and old refusals still name a deleted account, so operators do ask for one.
    if store.values([DELETED_ACCOUNTS + spelling for spelling in spellings(name)]):
        raise NotFound(f"There is no account {name!r}. It was deleted, and you can restore it.")
    raise _no_account(name)


def matching_names(names: Iterable[str], search: str) -> Iterator[str]:
    """The names that hold `search`, whatever their letter case, accents and spacing.

    Every search for an account goes through this function, so that they all find the same names.
    """
    wanted = folded(search)
    return (name for name in names if wanted in folded(name)) if wanted else iter(names)


def accounts_meant(store: Store, search: str, other_names: Iterable[str] = ()) -> list[str]:
    """The names of the accounts that an operator may mean by `search`, with deleted accounts too.

    Only the closest matches count. So `ACME` gives `acme` and not `acme-eu`, but `acm` gives both.
    `other_names` are searched too. They are for accounts that the store has no record of.
    """
    with suppress(NotFound):
        return [read_account(store, search).account.name]
    wanted = folded(search)
    if not wanted:
        return []
    live = store.names(ACCOUNT_INDEX, page=_NAMES_AT_ONCE)
    deleted = store.names(DELETED_ACCOUNTS, page=_NAMES_AT_ONCE)
    matches = set(matching_names(chain(live, deleted, other_names), search))
    exact = matches.intersection(spellings(search))
    look_alikes = {name for name in matches if folded(name) == wanted}
    return sorted(exact or look_alikes or matches, key=natural_order)


def quoted_names(names: list[str]) -> str:
    """The first few names, for a message, such as `'acme', 'acme-eu' and 3 more`."""
    quoted = ", ".join(map(repr, names[:_MOST_NAMES_QUOTED]))
    others = len(names) - _MOST_NAMES_QUOTED
    return f"{quoted} and {others:,} more" if others > 0 else quoted


def billed_accounts(
    store: Store, name: str | None = None, after: str = "", at_once: int = _ACCOUNTS_AT_ONCE, search: str = ""
) -> Iterator[Account]:
    """The accounts that can have a bill, which include deleted ones.

    With `name`, it gives that account alone. Otherwise it gives all whose names hold `search` and come after
    `after`, in byte order. It reads `at_once` of them in each trip.
    """
    if name is None:
        return _all_billed_accounts(store, after, at_once, search)
    return iter([billed_account(store, name)])


def billed_account(store: Store, name: str) -> Account:
    """The account with this name, or else its deleted record. Raises NotFound if there is neither."""
    live = [account_record_name(each) for each in spellings(name)]
    deleted = [DELETED_ACCOUNTS + each for each in spellings(name)]
    records = store.values(live + deleted)
    if not records:
        raise _no_account(name)
    return decode_account(records[0])


def _all_billed_accounts(store: Store, after: str, at_once: int, search: str) -> Iterator[Account]:
    listed = heapq.merge(store.names(ACCOUNT_INDEX, after), store.names(DELETED_ACCOUNTS, after))
    # An account that was deleted and came back is in both lists.
    distinct_names = (name for name, _ in groupby(listed))
    for names in in_batches(matching_names(distinct_names, search), at_once):
        records = store.apply(Change([Get(account_record_name(name)) for name in names])).seen
        for name, record in zip(names, records, strict=True):
            if record:
                yield decode_account(record[1])
            elif deleted := run(loading.read_deleted(name), store):
                yield deleted


def _no_account(name: str) -> NotFound:
    return NotFound(f"There is no account {name!r}.")
