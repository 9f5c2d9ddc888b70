"""Converts the records of accounts, and the record of the policy's time zone.

In formats 1 and 2, a request wrote the plan, overrides and time zone that it stated into the account's
record. In format 3 only operators change that record, and a stated plan or override has a record of its own.
"""

from collections.abc import Mapping
from datetime import date, tzinfo
from typing import Any

from msgspec import convert, json, structs

from comporta.accounts import stated
from comporta.accounts.model import Account
from comporta.accounts.policy_zone import PolicyZone
from comporta.accounts.stated import StatedOverrides
from comporta.migrations.survey import PlanSet
from comporta.policy import values
from comporta.policy.calendar import Calendar, ZoneChange
from comporta.stores.flows import StoreFlow
from comporta.stores.operations import Change, Get, Operation, Put, as_record_value, new_tag
from comporta.stores.stored_names import ZONE_RECORD


def convert_zone(policy_zone: tzinfo) -> StoreFlow[Calendar]:
    """Converts the zone's record, and returns its calendar. With no record, that is in `policy_zone`."""
    (record,) = (yield Change([Get(ZONE_RECORD)])).seen
    if not record:
        return Calendar(policy_zone)
    tag, value = record
    old = json.decode(value)
    zone = values.zone(old["name"])
    new = convert(old, PolicyZone)
    if "earliest" in old:  # Only the old formats have this member.
        new.moved = _zone_change(old["earliest"], zone) or ZoneChange()
        yield Change([Put(ZONE_RECORD, expected=tag, tag=new_tag(), value=as_record_value(new))])
    return Calendar(zone, moved=new.moved)


def _zone_change(earliest_day: str | None, zone: tzinfo) -> ZoneChange | None:
    """The old formats kept only the day of a change of zone. Format 3 also needs when that day began."""
    day = date.fromisoformat(earliest_day) if earliest_day else date.min
    if day == date.min:
        return None
    return ZoneChange(day, (Calendar(zone).start_of(day),))


def convert_account(record_name: str, plans_set: Mapping[str, PlanSet]) -> StoreFlow[None]:
    """Converts the record of one account, living or deleted. Starts over if the record changes meanwhile."""
    while True:
        (record,) = (yield Change([Get(record_name)])).seen
        if not record:
            return
        tag, value = record
        old = json.decode(value)
        account = _converted_account(old)
        stated_records = [*_stated_overrides(account.name, old), *_take_out_stated_plan(account, plans_set)]
        new_value = as_record_value(account)
        if json.decode(new_value) == old:  # The record already has format 3.
            return
        # The stated records and the account's record take two changes, because a deleted account's record is
        # on another shard. The account's goes last: once converted, it tells a later run that all is done.
        if stated_records:
            yield Change(stated_records)
        if (yield Change([Put(record_name, expected=tag, tag=new_tag(), value=new_value)])).applied:
            return


def _converted_account(old: dict[str, Any]) -> Account:
    """Returns the account with its overrides and its time zone in format 3."""
    account = convert(old, Account)
    # In the old formats, all of an account's overrides ended at the same time.
    if ends_at := old.get("overrides_end_at"):
        all_overrides = account.living_overrides(0)  # At the time 0, none has ended yet.
        account = account.with_overrides(
            [structs.replace(each, ends_at=each.ends_at or ends_at) for each in all_overrides]
        )
    stated_by_requests = old.get("stated") or {}
    # A zone that an operator set wins. Otherwise the account keeps the zone that requests stated.
    if not account.timezone:
        has_stated_zone = "timezone" in stated_by_requests
        account.timezone = values.zone(stated_by_requests["timezone"]).key if has_stated_zone else None
    zone = values.zone(account.timezone or "UTC")
    account.zone_change = account.zone_change or _zone_change(old.get("earliest_day"), zone)
    return account


def _stated_overrides(account_name: str, old: dict[str, Any]) -> list[Operation]:
    """If requests had stated overrides, returns the write that stores them in a record of their own."""
    stated_by_requests = old.get("stated") or {}
    overrides = StatedOverrides(stated_by_requests.get("limit"), stated_by_requests.get("quotas"))
    if overrides == StatedOverrides():
        return []
    return [stated.stating_overrides(account_name, overrides)]


def _take_out_stated_plan(account: Account, plans_set: Mapping[str, PlanSet]) -> list[Operation]:
    """Keeps a plan that an operator set, but takes a plan that a request wrote out of `account`.

    Changes `account` in place, and returns any write that records the plan as stated instead.
    """
    plan = account.plan
    # Requests wrote plans only into external accounts. If `set_at` dates the plan, an operator set it.
    if not account.external or not plan or "plan" in account.set_at:
        return []
    # Otherwise either an operator or a request wrote the plan. If the audit log has it, an operator did. An
    # entry from before the account was created is about an earlier account of the same name.
    plan_set = plans_set.get(account.name)
    if plan_set and plan_set.plan == plan and plan_set.at >= account.created_at:
        account.set_at = {"plan": plan_set.at}
        return []
    account.plan = None
    if plan == "default":  # Requests that stated no plan also wrote "default", so it is not kept as stated.
        return []
    return [stated.stating_plan(account.name, plan, by_job=True)]
