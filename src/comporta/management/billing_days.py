"""Setting the day on which an account's months start."""

from datetime import date

from msgspec import structs

from comporta.accounts.model import Account
from comporta.accounts.principals import Principal
from comporta.billing.quota_index import read_units
from comporta.engine.limits.route_rules import demands_of, rules_for
from comporta.errors import AccountError
from comporta.management.registry import checked
from comporta.policy import values
from comporta.policy.calendar import DAY
from comporta.policy.limits import Limit
from comporta.stores import Store
from comporta.stores.flows import run
from comporta.stores.operations import Advance, Change, Lease, Operation
from comporta.stores.stored_names import HELD, quota_counters_of

# How many changes of billing day an account remembers. It has at most one for each month, so 40 changes reach
# back further than we keep its use.
_CHANGES_KEPT = 40


def checked_day(day: object) -> int:
    return checked("billing day", values.whole(1, 31), day, "billing_day")


def changed(
    store: Store, principal: Principal, account: Account, day: int
) -> tuple[Account, list[Operation]]:
    """The account with its new billing day, and the conditions under which it may be written.

    Say the billing day changes from 1 to 17 on 10 January. If January is unused, it ends when the 17th next
    comes, on 17 January. If it has use, cutting it short would give the account a fresh allowance. So it runs
    on to the first 17th after its usual end, which is 17 February.

    The conditions fail if we found the month unused, and it gets some use before the account is written.
    """
    if checked_day(day) == account.billing_day:
        return account, []
    calendar = principal.entitlements.calendar
    now = store.now()
    today = calendar.date_at(now)
    # This includes quotas that have left the policy, because their use is still billed.
    quotas, _ = run(read_units(principal.policy.quota_units), store)
    quota_counters = [quota_counters_of(principal.subject, quota) for quota in quotas]
    _require_no_later_use(store, quota_counters, today)

    monthly_limits = _monthly_limits(principal)
    unused_conditions = _requiring_unused_month(principal, quota_counters, monthly_limits, now)
    # A peek tests the conditions and writes nothing. With no conditions, there is no counter to have use.
    counters_are_empty = True
    if unused_conditions:
        counters_are_empty = store.apply(Change(unused_conditions, peek=True)).applied
    # A limit that counts per user, or per anything but the account, has counters that we cannot list. We
    # assume that those counters have use.
    has_unlisted_counters = any(limit.per not in (None, ("account",)) for limit in monthly_limits)
    counts_as_used = has_unlisted_counters or not counters_are_empty

    changes = calendar.with_billing_day(day, today, used=counts_as_used).changes
    account = structs.replace(account, billing_day=day, billing_changes=changes[-_CHANGES_KEPT:])
    conditions = [] if counts_as_used else unused_conditions
    return account, conditions


def _monthly_limits(principal: Principal) -> list[Limit]:
    """Every limit of the account's plan and of the routes that counts by the month."""
    limits = list(principal.limits)
    for route in principal.policy.routes.routes:
        rules = rules_for(principal.policy, route, principal.entitlements)
        limits += [demand.limit for demand in demands_of(rules)]
    return [limit for limit in limits if limit.rate.span.unit == "month"]


def _requiring_unused_month(
    principal: Principal, quota_counters: list[str], monthly_limits: list[Limit], now: float
) -> list[Operation]:
    """Conditions that hold only while this month has no use, and no running request holds any quota."""
    calendar = principal.entitlements.calendar
    month_label = calendar.period_at(now, "month").label
    day_label = calendar.period_at(now, "day").label
    limit_counters = [principal.subject + limit.counter for limit in monthly_limits]
    distinct_counters = dict.fromkeys([*quota_counters, *limit_counters])
    # With a ceiling of 0, an operation fails if its counter has any use, or if any lease is held.
    conditions: list[Operation] = [Advance(each + month_label, ceiling=0) for each in distinct_counters]
    for counters in quota_counters:
        for label in (month_label, day_label):  # A quota may be monthly or daily.
            conditions.append(Lease(counters + label + HELD, owner="", amount=0, ceiling=0, until=now))
    return conditions


def _require_no_later_use(store: Store, quota_counters: list[str], today: date) -> None:
    """Raises AccountError if a restore has put use on a day after today.

    That use is already in one month's counter, and a new billing day could move its day to another month.
    """
    later = [today + DAY, today + 2 * DAY]  # The backup's time zone can be up to two dates ahead.
    # Each condition fails if its day has any use.
    conditions: list[Operation] = [
        Advance(f"{each}{day}", ceiling=0) for each in quota_counters for day in later
    ]
    if conditions and not store.apply(Change(conditions, peek=True)).applied:
        raise AccountError(
            "A restore has given this account use on a day that has yet to begin in its time zone."
            " Change its billing day once that day has begun."
        )
