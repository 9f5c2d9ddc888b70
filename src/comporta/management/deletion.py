"""Removes what is stored for an account, except what its statements and a later restore need."""

from collections.abc import Collection, Iterator

from msgspec import json

from comporta.accounts.model import Account
from comporta.accounts.revisions import revised, unchanged
from comporta.runtime.batches import in_batches
from comporta.stores import Store
from comporta.stores.operations import ABSENT, Change, Operation, Put
from comporta.stores.stored_names import (
    ACCOUNT_INDEX,
    DELETED_ACCOUNTS,
    account_record_name,
    api_keys_collection,
    pointer_name,
    split_name,
)

# Batches are small, so that requests never wait long for the store.
_REMOVED_AT_ONCE = 100
_READ_AT_ONCE = 500

# The kinds of record that a deletion keeps. In order, they are the account's ledgers, the ids of its credits,
# the ids of use that was written, what the application stated for it, and its usage records.
_KINDS_THAT_STAY = ("books", "credit", "spent", "stated", "charges")


def outlives_account(record: str) -> bool:
    """Whether a record stays when its account is deleted.

    `record` is the part of its name that follows the account, such as `live:books`.
    """
    kind, _, _ = record.removeprefix("live:").removeprefix("sandbox:").partition(":")
    return kind in _KINDS_THAT_STAY


def deleted_accounts(store: Store) -> Iterator[Account]:
    """Each deleted account, as it was when it was last deleted. Its name may be in use again."""
    for names in in_batches(store.names(DELETED_ACCOUNTS), _READ_AT_ONCE):
        for value in store.values([DELETED_ACCOUNTS + name for name in names]):
            yield json.decode(value, type=Account)


def begin(store: Store, account: str, revision: int, api_key_ids: list[str]) -> bool:
    """Makes a deletion's first write, unless the account has changed since it had `revision`.

    A deletion takes many writes, and cannot be refused once an API key has gone. So the first one decides.
    """
    pointers = [pointer_name(each) for each in api_key_ids[:_REMOVED_AT_ONCE]]
    operations = [unchanged(account, revision, then_revised=True), *_removing(pointers)]
    return store.apply(Change(operations, durable=True, replicated=True)).applied


def remove_api_keys(store: Store, account: str) -> None:
    collection = api_keys_collection(account)
    for ids in in_batches(store.names(collection), _REMOVED_AT_ONCE):
        pointers = [pointer_name(each) for each in ids]
        # A pointer leads from an API key's id to its account, and we can find it only through the API key's
        # record. So we remove the pointers first, and a deletion that is cut short leaves none out of reach.
        store.apply(Change(_removing(pointers), durable=True, replicated=True))
        operations = [*_removing([collection + each for each in ids]), revised(account, store.now())]
        store.apply(Change(operations, durable=True, replicated=True))


def empty_accounts(store: Store, accounts: Collection[str]) -> None:
    """Removes the accounts' API keys, idempotency keys and every other record that a deletion does not keep.

    Each account's own record stays for now, so that a deletion that is cut short can be run again.
    """
    for account in accounts:
        remove_api_keys(store, account)

    def must_go(name: str) -> bool:
        account, rest_of_name = split_name(name)
        is_own_record = rest_of_name == "record"
        return account in accounts and not is_own_record and not outlives_account(rest_of_name)

    # The store cannot list an account's idempotency keys, so we go through all its entries to find them.
    # The dump gives each record as a `Put`. Counters are left alone, because statements need them.
    names = (each.name for each in store.dump() if isinstance(each, Put) and must_go(each.name))
    for batch in in_batches(names, _REMOVED_AT_ONCE):
        store.apply(Change(_removing(batch)))


def unlisting(account: str) -> list[Operation]:
    """The operations that finish a deletion. They remove the account's own record and its index entry."""
    return _removing([ACCOUNT_INDEX + account, account_record_name(account)])


def _removing(names: list[str]) -> list[Operation]:
    return [Put(name, None, ABSENT) for name in dict.fromkeys(names)]
