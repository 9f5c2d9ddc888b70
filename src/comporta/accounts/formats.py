"""Which records need store format 2: those that a reader of format 1 would enforce wrongly."""

from msgspec import json

from comporta.engine.identity.records import Account, split_name
from comporta.operations import ABSENT, SHARED, Operation, Put
from comporta.stores.base import MARK_FORMAT


def format_mark(operations: list[Operation]) -> list[Operation]:
    """What to write with them. A store stays at format 1 until then, so that an upgrade can be gradual."""
    return [MARK_FORMAT] if any(isinstance(each, Put) and _is_format_2(each) for each in operations) else []


def _is_format_2(put: Put) -> bool:
    record = split_name(put.name)[1]
    if put.tag == ABSENT:
        return False
    if record != "record":
        return put.name.startswith(SHARED + "blocks/")
    account = json.decode(put.value, type=Account)
    rates = [rate for rate in (account.limit, *account.quotas.values()) if rate]
    return bool(
        account.temporary
        or account.limits
        or account.billing_day != 1
        or account.billing_changes
        or any(rate.startswith(("unlimited", "0/")) for rate in rates)
        or (account.external and (rates or account.suspended or account.timezone))
    )
