"""When a backup and a store hold the same record, what takes access away wins.

The exception is a suspension or an expiry that the store has changed since. An account that a request has
made again gets back the settings that it lacks.
"""

from collections.abc import Callable
from math import inf
from typing import Any

from msgspec import json, structs

from comporta.accounts.registry import encode
from comporta.engine.identity import records
from comporta.engine.identity.records import Account, AdminToken, ApiKey

# The members of an account that only make sense together.
_SETTINGS = (
    ("plan",),
    ("limit", "limits", "quotas", "temporary", "overrides_end_at"),
    ("timezone", "earliest_day"),
    ("billing_day", "billing_changes"),
)


def merged(name: str, stored: str, backed_up: str) -> str | None:
    """The value that the record must take, or None if it stays as it is."""
    if stored == backed_up or not (rule := _rule_for(name)):
        return None
    kind, merge = rule
    ours = json.decode(stored, type=kind)
    result = merge(ours, json.decode(backed_up, type=kind))
    return None if result == ours else encode(result)


def decides_access(name: str) -> bool:
    return _rule_for(name) is not None


def _rule_for(name: str) -> tuple[Any, Callable[..., Any]] | None:
    if name.startswith(records.ADMIN_TOKENS):
        return AdminToken, _revocation
    if name.startswith(records.DELETED_ACCOUNTS):
        return Account, lambda ours, theirs: max(ours, theirs, key=lambda each: each.deleted_at)
    record = records.split_name(name)[1]
    if record.startswith("keys/"):
        return ApiKey, _api_key
    return (Account, _account) if record == "record" else None


def _revocation(ours: Any, theirs: Any) -> Any:
    return structs.replace(ours, revoked_at=ours.revoked_at or theirs.revoked_at)


def _api_key(ours: ApiKey, theirs: ApiKey) -> ApiKey:
    ends_sooner = (theirs.expires_at or inf) < (ours.expires_at or inf)
    if ends_sooner and (theirs.expiry_set_at or 0) >= (ours.expiry_set_at or 0):
        ours = structs.replace(
            ours,
            expires_at=theirs.expires_at,
            expiry_set_at=theirs.expiry_set_at,
            replaced_by=theirs.replaced_by,
        )
    return structs.replace(ours, revoked_at=ours.revoked_at or theirs.revoked_at)


def _account(ours: Account, theirs: Account) -> Account:
    if ours.external and ours.created_at > theirs.created_at:  # a request made it again, with no settings
        blank = Account(ours.name, "default", 0)
        unset = (
            each for each in _SETTINGS if all(getattr(ours, name) == getattr(blank, name) for name in each)
        )
        restored = {name: getattr(theirs, name) for each in unset for name in each}
        ours = structs.replace(ours, created_at=theirs.created_at, **restored)
    if theirs.suspended > ours.suspended and (theirs.suspension_set_at or 0) >= (ours.suspension_set_at or 0):
        return structs.replace(ours, suspended=True, suspension_set_at=theirs.suspension_set_at)
    return ours
