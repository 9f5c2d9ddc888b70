"""Setting the day on which an account's months start."""

from datetime import date

from msgspec import structs

from comporta.accounts.registry import checked
from comporta.billing.days import counters_of
from comporta.billing.quotas import read_units
from comporta.clock import DAY
from comporta.engine.deciding.plans import plan_for
from comporta.engine.identity.principals import Principal
from comporta.engine.identity.records import Account
from comporta.errors import AccountError
from comporta.flow import run
from comporta.operations import HELD, Advance, Change, Lease, Operation
from comporta.policy import values
from comporta.stores import Store

_CHANGES_KEPT = 40  # one for each month at most, which outlasts the use that they describe


def checked_day(day: object) -> int:
    return checked("billing day", values.whole(1, 31), day)


def changed(
    store: Store, principal: Principal, account: Account, day: int
) -> tuple[Account, list[Operation]]:
    """The account with its new day, and the conditions under which it may be written."""
    if checked_day(day) == account.billing_day:
        return account, []
    policy, calendar, now = principal.policy, principal.entitlements.calendar, store.now()
    month, today = (calendar.period_at(now, unit).label for unit in ("month", "day"))
    quotas = [
        counters_of(principal.subject, quota) for quota in run(read_units(policy.quota_units), store)[0]
    ]
    _require_no_later_use(store, quotas, calendar.date_at(now))
    plans = (plan_for(policy, route, principal.entitlements) for route in policy.routes.routes)
    limits = [*principal.limits, *(charge.limit for plan in plans for charge in plan.charges)]
    monthly = [each for each in limits if each.rate.span.unit == "month"]
    counters = dict.fromkeys([*quotas, *(principal.subject + each.counter for each in monthly)])
    unused: list[Operation] = [Advance(each + month, ceiling=0) for each in counters]
    unused += [Lease(each + label + HELD, "", 0, 0, now) for each in quotas for label in (month, today)]
    used = bool(unused) and not store.apply(Change(unused, peek=True)).applied
    # The counts of users and the like cannot be listed, so they are taken to be in use.
    used |= any(each.per not in (None, ("account",)) for each in monthly)
    changes = calendar.with_billing_day(day, calendar.date_at(now), used).changes
    account = structs.replace(account, billing_day=day, billing_changes=changes[-_CHANGES_KEPT:])
    return account, [] if used else unused


def _require_no_later_use(store: Store, quotas: list[str], today: date) -> None:
    """Such use is counted in a month already, and the new day could put it in another."""
    later = [today + DAY, today + 2 * DAY]
    unused: list[Operation] = [Advance(f"{each}{day}", ceiling=0) for each in quotas for day in later]
    if unused and not store.apply(Change(unused, peek=True)).applied:
        raise AccountError(
            "A restore has given this account use on a day that has yet to begin in its time zone."
            " Change its billing day once that day has begun."
        )
