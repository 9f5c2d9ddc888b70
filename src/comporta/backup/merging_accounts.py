"""Merges an account, an API key or an admin token that both the backup and the store hold.

The side that takes access away wins, so a merge never undoes a revocation. There is one exception: if the
store changed a suspension or an expiry later than the backup did, the store's value stays.

An API key gets the name and the caps of the side that changed them last.

Two more rules apply to accounts:

- After a loss of data, a request may have created the account again, with no settings. That account gets
  back the backup's plan and overrides. But if it has been given a plan or overrides since, it keeps those.
- The time zone and the billing day that were set last win. So the account's bills are the same whichever
  side is merged into the other. The months from before an account was created again stay as they were.

In this module, `ours` is the store's copy and `theirs` is the backup's.
"""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from msgspec import json, structs

from comporta.accounts.model import Account, AdminToken, ApiKey
from comporta.backup.earlier_months import billing_changes_of
from comporta.stores.operations import as_record_value
from comporta.stores.stored_names import (
    ADMIN_TOKENS,
    DELETED_ACCOUNTS,
    is_account_record,
    is_api_key_record,
)

# Each setting, with the fields of `Account` that hold it. A merge restores a setting's fields together.
_PLAN_AND_OVERRIDES = {"plan": ("plan",), "overrides": ("limit", "limits", "quotas", "temporary")}
_CALENDAR = {"timezone": ("timezone",), "billing_day": ("billing_day", "billing_changes")}

_BLANK_ACCOUNT = Account(name="", plan=None, created_at=0)


class _MergeRule(NamedTuple):
    record_type: Any
    merge: Callable[[Any, Any], Any]


def decides_access(name: str) -> bool:
    """Whether this is the stored name of an account, a deleted account, an API key or an admin token."""
    return _rule_for(name) is not None


def merged_value(name: str, stored: str, backed_up: str) -> str | None:
    """Returns the value that the record must take, or None if it stays as it is."""
    rule = _rule_for(name)
    if rule is None or stored == backed_up:
        return None
    ours = json.decode(stored, type=rule.record_type)
    theirs = json.decode(backed_up, type=rule.record_type)
    result = rule.merge(ours, theirs)
    return None if result == ours else as_record_value(result)


def _rule_for(name: str) -> _MergeRule | None:
    if name.startswith(ADMIN_TOKENS):
        return _MergeRule(AdminToken, _merge_admin_token)
    if name.startswith(DELETED_ACCOUNTS):
        return _MergeRule(Account, _merge_deleted_account)
    if is_api_key_record(name):
        return _MergeRule(ApiKey, _merge_api_key)
    return _MergeRule(Account, _merge_account) if is_account_record(name) else None


def _merge_admin_token(ours: AdminToken, theirs: AdminToken) -> AdminToken:
    return structs.replace(ours, revoked_at=ours.revoked_at or theirs.revoked_at)


def _merge_deleted_account(ours: Account, theirs: Account) -> Account:
    return max(ours, theirs, key=lambda each: each.deleted_at or 0)


def _merge_api_key(ours: ApiKey, theirs: ApiKey) -> ApiKey:
    """The sooner expiry wins, unless the store set its own later. A revocation on either side stays."""
    theirs_ends_sooner = (theirs.expires_at or inf) < (ours.expires_at or inf)
    ours_was_set_later = (ours.expiry_set_at or 0) > (theirs.expiry_set_at or 0)
    if theirs_ends_sooner and not ours_was_set_later:
        ours = structs.replace(
            ours,
            expires_at=theirs.expires_at,
            expiry_set_at=theirs.expiry_set_at,
            replaced_by=theirs.replaced_by,
        )
    if (theirs.caps_set_at or 0) > (ours.caps_set_at or 0):
        ours = ours.with_caps_of(theirs)
    return structs.replace(
        ours, revoked_at=ours.revoked_at or theirs.revoked_at, first_id=ours.first_id or theirs.first_id
    )


def _merge_account(ours: Account, theirs: Account) -> Account:
    # `external` means that a request or a job created the account, and not an operator.
    was_created_again = ours.external and ours.created_at > theirs.created_at
    restored_members: list[str] = []  # The fields that take the backup's value.
    if was_created_again:
        for setting, members in _PLAN_AND_OVERRIDES.items():
            # `set_at` lists the settings that an operator has set. One that was cleared on purpose stays so.
            if _is_blank(ours, members) and setting not in ours.set_at:
                restored_members += members
    for setting, members in _CALENDAR.items():
        if _precedence(theirs, setting) > _precedence(ours, setting):
            restored_members += members

    restored_set_at = {member: at for member, at in theirs.set_at.items() if member in restored_members}
    # The later change of time zone wins, so that no day that has ended on either side opens again.
    zone_changes = [each.zone_change for each in (ours, theirs) if each.zone_change]
    result = structs.replace(
        ours,
        created_at=theirs.created_at if was_created_again else ours.created_at,
        zone_change=max(zone_changes, default=None),
        set_at=ours.set_at | restored_set_at,
        **{member: getattr(theirs, member) for member in restored_members},
    )
    loser, winner = sorted((ours, theirs), key=lambda each: _precedence(each, "billing_day"))
    result.billing_changes = billing_changes_of(winner, older=loser)
    # A suspension in the backup comes back, unless the store has lifted it since.
    ours_was_set_later = (ours.suspension_set_at or 0) > (theirs.suspension_set_at or 0)
    if theirs.suspended and not ours.suspended and not ours_was_set_later:
        return structs.replace(result, suspended=True, suspension_set_at=theirs.suspension_set_at)
    return result


def _precedence(account: Account, setting: str) -> tuple[float, bool, float, str]:
    """Ranks an account's value for a calendar setting. Of two accounts, the higher rank wins.

    The value that an operator set last wins. In a tie, any value beats the default, and then the older
    account wins. The values themselves break the last tie, so that the order of a merge never matters.
    """
    members = _CALENDAR[setting]
    set_at = account.set_at.get(setting, 0)
    has_value = not _is_blank(account, members)
    return set_at, has_value, -account.created_at, as_record_value(_values(account, members))


def _is_blank(account: Account, members: tuple[str, ...]) -> bool:
    return _values(account, members) == _values(_BLANK_ACCOUNT, members)


def _values(account: Account, members: tuple[str, ...]) -> list[Any]:
    return [getattr(account, member) for member in members]
