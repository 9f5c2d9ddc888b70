"""Records each quota's unit, and refuses a policy that changes the unit of a quota with use or credits."""

from comporta.accounts.terms import calendar_of
from comporta.billing import quota_index
from comporta.errors import PolicyError
from comporta.management.lookup import billed_accounts
from comporta.policy import Policy
from comporta.runtime.batches import in_batches
from comporta.stores import Store
from comporta.stores.flows import read_together, run
from comporta.stores.operations import Change
from comporta.stores.stored_names import account_subject

_ACCOUNTS_AT_ONCE = 50


def units_to_record(store: Store, policy: Policy) -> quota_index.Units:
    """The policy's units that are not on record yet, or that differ from the record.

    Raises PolicyError if the policy changes the unit of a quota that has use or credits on record.
    """
    if not policy.quotas:
        return {}
    # `known_units` has the store's unit for each quota in `recorded`, and the policy's for any other.
    known_units, recorded = run(quota_index.read_units(policy.quota_units), store)
    to_record = {}
    for quota, unit in policy.quota_units.items():
        is_changed = known_units[quota] != unit
        if is_changed and _any_account_has_facts(store, policy, quota):
            raise unit_cannot_change(quota, known_units[quota], unit)
        if is_changed or quota not in recorded:
            to_record[quota] = unit
    return to_record


def record_units(store: Store, units: quota_index.Units) -> None:
    if units:
        store.apply(Change(quota_index.recording(units), durable=True))


def unit_cannot_change(quota: str, old: str | None, new: str | None) -> PolicyError:
    return PolicyError(
        f"quotas.{quota}.unit: this quota has counted {old or 'requests'}, and its use and credits would be"
        f" billed as {new or 'requests'}. Give the quota a new name."
    )


def _any_account_has_facts(store: Store, policy: Policy, quota: str) -> bool:
    now = store.now()
    for accounts in in_batches(billed_accounts(store), _ACCOUNTS_AT_ONCE):
        calendars = {account_subject(each.name): calendar_of(policy, each) for each in accounts}
        reads = [
            quota_index.has_facts(subject, calendar, [quota], now) for subject, calendar in calendars.items()
        ]
        if any(run(read_together(reads), store)):
            return True
    return False
