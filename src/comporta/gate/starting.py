"""As a gate starts or reloads, this checks the store, and records the units and the time zone."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from comporta.accounts.policy_zone import with_closed_days
from comporta.billing.quota_index import Units
from comporta.errors import StoreOutdated, StoreReadOnly, StoreUnavailable, StoreUnfit
from comporta.gate import isolation
from comporta.management import quota_units
from comporta.policy import Policy
from comporta.runtime.clock import Clock
from comporta.stores import Store, open_store
from comporta.stores.operations import Change, Get
from comporta.stores.stored_names import FORMAT_RECORD

DEFAULT_STORE = "sqlite:///comporta.db"

_log = logging.getLogger("comporta")


def open_store_of(policy: Policy, url: str | None, beside: Path, clock: Clock | None = None) -> Store:
    url, folder = locate_store(policy, url, beside)
    if isolation.is_on():
        return isolation.stand_in_for(url, folder, policy, clock)
    return open_store(url, clock, folder)


def locate_store(policy: Policy, url: str | None, beside: Path) -> tuple[str, Path]:
    """The store's URL, and the folder that a relative path in it starts from."""
    if url := url or os.environ.get("COMPORTA_STORE"):
        return url, Path()
    return policy.store or DEFAULT_STORE, beside


def first_contact(store: Store, policy: Policy, serving: bool, only_reads: bool) -> tuple[Store, bool]:
    """Returns the store to use, and whether it has answered. A store that is down does not stop the start."""
    try:
        return up_to_date(store, policy, only_reads), True
    except StoreReadOnly:  # A command may still read from a replica.
        if serving:
            raise
    except StoreUnfit:  # This is a kind of StoreUnavailable, but waiting would not mend it.
        raise
    except StoreUnavailable as error:
        _log.warning("The store cannot answer yet: %s", error)
    return store, False


def up_to_date(store: Store, policy: Policy, only_reads: bool) -> Store:
    """Migrates a store of an older format. With `only_reads`, it returns a migrated copy instead."""
    try:
        store.check()
    except StoreOutdated:
        from comporta import migrations

        if only_reads:
            store.close()
            return migrations.migrated_copy(store, policy.timezone)
        migrations.migrate(store, policy.timezone)
        store.check()
    return store


def migrate_late(store: Store, policy: Policy) -> None:
    """Migrates a store that was down at the start. Raises StoreUnavailable if it is still down."""
    try:
        # `store.check` would need every server of a Redis cluster to be up. This read needs only one.
        store.apply(Change([Get(FORMAT_RECORD)]))
    except StoreOutdated:
        up_to_date(store, policy, only_reads=False)


class DurabilityCheck:
    """Keeps a server whose policy can bill off a store that would lose its use in a restart.

    Creating an account makes the same check, but `identify` and tokens need no account to be created.
    """

    def __init__(self, store: Store, serving: bool) -> None:
        self._store, self._serving = store, serving
        self._is_put_off = False  # The store was down when a policy that can bill was to be checked.

    def require(self, policy: Policy, store_is_down: bool = False) -> None:
        """Raises StoreUnfit. If the store is down, `catch_up` makes the check later."""
        if not (self._serving and policy.can_bill):
            return
        if not store_is_down:
            try:
                self._store.require_durability()
            except StoreUnfit:
                raise
            except StoreUnavailable:
                store_is_down = True
        self._is_put_off = store_is_down

    def catch_up(self, policy: Policy) -> None:
        """The server is running already, so this only logs. The store's replica may be about to connect."""
        if self._is_put_off:
            self._is_put_off = False
            try:
                self.require(policy)
            except StoreUnfit as error:
                _log.error("Use that will be billed is at risk. %s", error)


class PolicyRecord:
    """Keeps each quota's unit and the time zone in the store, so a later policy cannot change a past bill."""

    def __init__(self, store: Store, serving: bool, only_reads: bool) -> None:
        self._store, self._serving, self._only_reads = store, serving, only_reads
        self._adopted: Policy | None = None  # the policy in force
        self._recorded: Policy | None = None  # the last policy that was adopted while the store was up
        self.is_behind = False  # The running policy has yet to be recorded, because the store was down.

    def check(self, policy: Policy) -> Units | None:
        """The units to record, or None in an outage. Raises PolicyError if a unit cannot change."""
        try:
            return {} if self._only_reads else quota_units.units_to_record(self._store, policy)
        except StoreUnavailable:
            # The store cannot say which units it has, so the policy in force stands in for it.
            running = self._adopted.quota_units if self._adopted else {}
            for quota, unit in policy.quota_units.items():
                if running.get(quota, unit) != unit:  # The store may hold use in the old unit.
                    raise quota_units.unit_cannot_change(quota, running[quota], unit) from None
            return None

    def adopt(self, policy: Policy, units: Units | None) -> Policy:
        """Records the policy's time zone, and the `units` that `check` returned.

        Returns the policy to enforce. If the time zone has changed, that policy's calendar knows of the
        change, so that no day that has ended begins again.
        """
        self.is_behind = True  # It stays true unless the store takes both records.
        if units is not None:
            with suppress(StoreUnavailable):
                policy = with_closed_days(
                    policy, self._store, recording=self._serving, running=self._recorded
                )
                quota_units.record_units(self._store, units)
                self.is_behind = False
                self._recorded = policy
        self._adopted = policy
        return policy
