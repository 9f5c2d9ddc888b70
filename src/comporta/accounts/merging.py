"""When a backup and a store hold the same record, what takes access away wins.

The exception is a suspension or an expiry that the store has changed since.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, NamedTuple

from msgspec import json, structs

from comporta.accounts.registry import encode
from comporta.engine.identity import records
from comporta.engine.identity.ledger import Ledgers, ledger_name, receipt_name
from comporta.engine.identity.records import Account, AdminToken, ApiKey


class Receipts(NamedTuple):
    """Whether each side has a credit's receipt, by its name."""

    in_store: Callable[[str], bool]
    in_backup: Callable[[str], bool]


def merged(name: str, stored: str, backed_up: str, receipts: Receipts) -> str | None:
    """The value that the record must take, or None if it stays as it is."""
    if stored == backed_up or not (rule := _rule_for(name)):
        return None
    kind, merge = rule
    if kind is Ledgers:
        merge = partial(merge, name.removesuffix(ledger_name("")), receipts)
    ours = json.decode(stored, type=kind)
    result = merge(ours, json.decode(backed_up, type=kind))
    return None if result == json.decode(stored, type=kind) else encode(result)


def is_receipt(name: str) -> bool:
    return records.split_name(name)[1].startswith("live:credit:")


def decides_access(name: str) -> bool:
    return _rule_for(name) is not None


def _rule_for(name: str) -> tuple[Any, Callable[..., Any]] | None:
    if name.startswith(records.ADMIN_TOKENS):
        return AdminToken, _revocation
    if name.startswith(records.DELETED_ACCOUNTS):
        return Account, lambda ours, theirs: max(ours, theirs, key=lambda each: each.deleted_at)
    record = records.split_name(name)[1]
    if record in ("live:ledger", "sandbox:ledger"):
        return Ledgers, _ledgers
    if record.startswith("keys/"):
        return ApiKey, _api_key
    return (Account, _suspension) if record == "record" else None


def _ledgers(subject: str, receipts: Receipts, ours: Ledgers, theirs: Ledgers) -> Ledgers:
    """The later one fits the counters, which keep the higher value. It gains the credits it never had."""
    merged = theirs | ours
    for quota in ours.keys() & theirs.keys():
        later, earlier, has_receipt = ours[quota], theirs[quota], receipts.in_store
        if earlier.written_at > later.written_at:
            later, earlier, has_receipt = earlier, later, receipts.in_backup
        held = {credit.id for credit in later.credits}
        missing = [
            credit
            for credit in earlier.credits
            if credit.id not in held and not has_receipt(receipt_name(subject, credit.id))
        ]
        if missing:
            later.take_over(missing, earlier)
        merged[quota] = later
    return merged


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


def _suspension(ours: Account, theirs: Account) -> Account:
    if theirs.suspended > ours.suspended and (theirs.suspension_set_at or 0) >= (ours.suspension_set_at or 0):
        return structs.replace(ours, suspended=True, suspension_set_at=theirs.suspension_set_at)
    return ours
