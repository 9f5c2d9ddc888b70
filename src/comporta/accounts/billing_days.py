"""Setting the day on which an account's months start."""

from msgspec import json, structs

from comporta.accounts.quota_index import recorded_quotas
from comporta.accounts.registry import checked
from comporta.engine.counters import counter_name
from comporta.engine.deciding.plans import plan_for
from comporta.engine.identity.principals import keeping_closed_days, principal_of
from comporta.engine.identity.records import DELETED_ACCOUNTS, Account
from comporta.operations import Advance, Change, Operation
from comporta.policy import Policy, values
from comporta.stores import Store

_CHANGES_KEPT = 40  # one for each month at most, which outlasts the use that they describe


def changed(
    store: Store, policy: Policy, account: Account, day: int, is_new: bool = False
) -> tuple[Account, list[Operation]]:
    """The account with its new day, and the conditions under which it may be written."""
    if checked("billing day", values.whole(1, 31), day) == account.billing_day:
        return account, []
    now = store.now()
    principal = principal_of(policy, account, now, sandbox=False)
    calendar = principal.entitlements.calendar
    label = calendar.period_at(now, "month").label
    names = [counter_name(principal.subject, quota, label) for quota in recorded_quotas(store, policy)]
    plans = (plan_for(policy, route, principal.entitlements) for route in policy.routes.routes)
    limits = [*principal.limits, *(charge.limit for plan in plans for charge in plan.charges)]
    monthly = [each for each in limits if each.rate.span.unit == "month"]
    names += [principal.subject + each.counter + label for each in monthly]
    unused: list[Operation] = [Advance(name, ceiling=0) for name in dict.fromkeys(names)]
    used = bool(unused) and not store.apply(Change(unused, peek=True)).applied
    # The counts of users and the like cannot be listed, so they are taken to be in use.
    used |= not is_new and any(each.per not in (None, ("account",)) for each in monthly)
    changes = calendar.with_billing_day(day, calendar.date_at(now), used).changes
    account = structs.replace(account, billing_day=day, billing_changes=changes[-_CHANGES_KEPT:])
    return account, [] if used else unused


def at_creation(store: Store, policy: Policy, account: Account, day: int | None) -> Account:
    """A name that is used again keeps its past months, like its recorded use."""
    deleted = store.values([DELETED_ACCOUNTS + account.name])
    for old in (json.decode(value, type=Account) for value in deleted):
        account = structs.replace(account, billing_day=old.billing_day, billing_changes=old.billing_changes)
        account = structs.replace(account, earliest_day=old.earliest_day)
        account = keeping_closed_days(policy, old, account, store.now())
    if day is None:
        return account
    account, unused = changed(store, policy, account, day, is_new=not deleted)
    # With no past, its month is simply the one that holds today.
    return (
        structs.replace(account, billing_changes=())
        if not deleted and (unused or not policy.quotas)
        else account
    )
