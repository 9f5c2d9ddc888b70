"""Brings a store of format 1 or 2 to format 3. Only this package knows what those formats held.

Every write is conditional on what was read, and every step leaves alone what already has format 3. So a
migration may be killed and run again, or run in two processes at once.
"""

import logging
from collections.abc import Iterable
from contextlib import closing
from datetime import tzinfo

from comporta.migrations.convert_accounts import convert_account, convert_zone
from comporta.migrations.convert_books import convert_books
from comporta.migrations.survey import take_survey
from comporta.runtime.batches import in_batches
from comporta.stores import Store
from comporta.stores.base import FORMAT_VERSION, MIGRATING, PING
from comporta.stores.flows import StoreFlow, run, run_in_batches
from comporta.stores.memory import MemoryStore
from comporta.stores.operations import Change

_ACCOUNTS_AT_ONCE = 20  # Accounts converted together. Few, since each may read 400 days of each quota.
_ENTRIES_COPIED_AT_ONCE = 1000

_log = logging.getLogger("comporta")


def migrate(store: Store, zone: tzinfo) -> None:
    """Migrates the store in place, unless it has the current format. `zone` is the policy's time zone."""
    with closing(store.of_any_format()) as old:
        version = old.read_format()
        if version == FORMAT_VERSION:
            return
        _log.warning("Migrating the store to format %d. Workers of earlier versions stop.", FORMAT_VERSION)
        old.change_format(version, MIGRATING)
        convert(old, zone)
        # One durable change puts all earlier writes on disk, before the store is marked as migrated.
        old.apply(Change(PING.operations, durable=True))
        old.change_format(MIGRATING, FORMAT_VERSION)


def migrated_copy(store: Store, zone: tzinfo) -> Store:
    """Returns a migrated copy in memory, so that an older store can be read while its workers still run."""
    with closing(store.of_any_format()) as old:
        old.read_format()  # This also learns the store's time, which the copy needs.
        copy = MemoryStore(old.now)
        for entries in in_batches(old.dump(), _ENTRIES_COPIED_AT_ONCE):
            copy.apply(Change([*entries]))
    convert(copy, zone)
    return copy


def format_of_backup(store: Store) -> int:
    """Returns the format to state in a backup of this store.

    Any store that is not fully migrated counts as format 2, which includes all of format 1. Importing a
    backup of format 2 converts it, and so also finishes a migration that was cut short.
    """
    return FORMAT_VERSION if store.read_format() == FORMAT_VERSION else 2


def convert(store: Store, zone: tzinfo) -> None:
    """Converts the store's entries, whichever format the store says that it has."""
    survey = take_survey(store.dump())
    now = store.now()
    calendar = run(convert_zone(zone), store)
    _run_all(store, (convert_account(name, survey.plans_set) for name in survey.account_records))
    _run_all(
        store, (convert_books(subject, each, calendar, now) for subject, each in survey.subjects.items())
    )


def _run_all(store: Store, flows: Iterable[StoreFlow[None]]) -> None:
    run_in_batches(flows, store.apply_each, _ACCOUNTS_AT_ONCE)
