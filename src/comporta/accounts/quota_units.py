"""Keeps a quota's unit from changing under its use, and the record of which quotas there have been."""

from comporta.accounts.billed import billed_accounts
from comporta.accounts.registry import in_batches
from comporta.billing import quotas
from comporta.engine.identity.records import subject_of
from comporta.engine.identity.terms import calendar_of
from comporta.errors import PolicyError
from comporta.flow import read_together, run
from comporta.operations import Change
from comporta.policy import Policy
from comporta.stores import Store

_ACCOUNTS_AT_ONCE = 50


def units_to_record(store: Store, policy: Policy) -> quotas.Units:
    """Raises PolicyError if a quota that has use or credits on record would count another unit."""
    if not policy.quotas:
        return {}
    wanted, (units, recorded) = policy.quota_units, run(quotas.read_units(policy.quota_units), store)
    for name in wanted:
        if units[name] != wanted[name] and _has_facts(store, policy, name):
            raise unit_cannot_change(name, units[name], wanted[name])
    return {name: unit for name, unit in wanted.items() if name not in recorded or units[name] != unit}


def record_units(store: Store, units: quotas.Units) -> None:
    if units:
        store.apply(Change(quotas.recording(units), durable=True))


def unit_cannot_change(quota: str, old: str | None, new: str | None) -> PolicyError:
    return PolicyError(
        f"quotas.{quota}.unit: this quota has counted {old or 'requests'}, and its use and credits would be"
        f" billed as {new or 'requests'}. Give the quota a new name."
    )


def _has_facts(store: Store, policy: Policy, quota: str) -> bool:
    now = store.now()
    for accounts in in_batches(billed_accounts(store), _ACCOUNTS_AT_ONCE):
        calendars = {subject_of(each.name): calendar_of(policy, each) for each in accounts}
        reads = [
            quotas.has_facts(subject, each, [quota], each.date_at(now)) for subject, each in calendars.items()
        ]
        if any(run(read_together(reads), store)):
            return True
    return False
