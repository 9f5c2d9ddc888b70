"""Works out a caller's plan, overrides and calendar from the policy, the account and what the caller states.

Nothing here reads the store. Start at `principal_for`, and see `choose_plan` for the rules for a plan.
"""

from dataclasses import replace
from math import inf
from sys import intern
from typing import Literal

from msgspec import structs

from comporta.accounts.caller import Caller
from comporta.accounts.entitlements import NamedRates, entitlements_of
from comporta.accounts.model import Account, RatesInForce
from comporta.accounts.principals import Principal
from comporta.accounts.stated import NOTHING_STATED, LastStated
from comporta.billing.bill import Terms
from comporta.policy import Policy, values
from comporta.policy.calendar import Calendar
from comporta.stores.stored_names import account_subject

# How a caller reached us. An "identity" is a token, or what `identify` returned. A "job" is work outside a
# request, such as `gate.spend` or a command.
Via = Literal["identity", "api key", "job"]
PlanSource = Literal["operator", "application", "default"]

_A_MOMENT = 0.001  # seconds


def choose_plan(stated_plan: str, account: Account, last: LastStated, via: Via) -> tuple[str, PlanSource]:
    """The name of a caller's plan, and who chose it. The first of four rules that gives a plan decides."""
    # 1. The plan that the caller's token or `identify` states.
    if stated_plan:
        return stated_plan, "application"
    # 2. The plan that an operator set.
    if account.plan:
        return account.plan, "operator"
    # 3. For an API key or a job only, the plan that a token or `identify` last stated.
    if via in ("api key", "job") and last.plan:
        return last.plan, "application"
    # 4. The default.
    return "default", "default"


def principal_for(
    policy: Policy, account: Account, last: LastStated, caller: Caller, via: Via, now: float
) -> Principal:
    """The principal of one caller of an account. `last` is what the application last stated for the account.

    Its quotas do not count credits or resets yet. `loading.with_books` adds those.
    """
    # A job's caller may carry a plan that we filled in, so we first work out what the job really states.
    stated = _stated_by_job(caller, account, last) if via == "job" else caller
    plan_name, _ = choose_plan(stated.plan, account, last, via)
    from_operator = account.overrides_at(now)
    own_limits, own_quotas = _combined_overrides(stated, from_operator)
    entitlements = entitlements_of(
        policy, policy.plan(plan_name), caller.sandbox, calendar_of(policy, account), own_limits, own_quotas
    )
    # If the policy lacks the stated plan, the caller gets the default plan's terms. The application still
    # sees the name that it stated.
    reported_plan = stated.plan or entitlements.plan.name
    return Principal(
        caller=caller if caller.plan == reported_plan else replace(caller, plan=reported_plan),
        entitlements=entitlements,
        subject=account_subject(account.name, caller.sandbox),
        suspended=account.suspended,
        until=from_operator.change_at or inf,  # The principal is out of date once an override ends.
        stated=caller if via == "identity" else None,
        operators_plan=account.plan and intern(account.plan),  # Many remembered principals share one copy.
    )


def _combined_overrides(stated: Caller, from_operator: RatesInForce) -> tuple[NamedRates, NamedRates]:
    """The caller's own limits and quotas. An operator's override beats one that the application states."""
    limits = dict(from_operator.limits)
    if account_limit := from_operator.limit or stated.limit:
        limits["default"] = account_limit
    quotas = {**(stated.quotas or {}), **from_operator.quotas}
    return tuple(limits.items()), tuple(quotas.items())


def _stated_by_job(caller: Caller, account: Account, last: LastStated) -> Caller:
    """The plan and the overrides that we take a job to state.

    A job's `Caller` is often copied from a request. Comporta may have filled in that caller's plan, in which
    case the application never stated the plan.
    """
    if caller.api_key_id:
        # The job copied the caller of an API key. We filled in that plan, and an API key states nothing.
        return Caller(caller.account)
    # If only operators choose the plan, we ignore the job's plan. It is a copy of the operator's choice, and
    # may have gone stale while the job was in a queue.
    plan = "" if _only_operators_choose_plan(account, last) else caller.plan
    if plan or caller.limit or caller.quotas:
        return Caller(caller.account, plan, limit=caller.limit, quotas=caller.quotas)
    # A job that states nothing gets the overrides that the application last stated.
    return Caller(caller.account, limit=last.overrides.limit, quotas=last.overrides.quotas)


def _only_operators_choose_plan(account: Account, last: LastStated) -> bool:
    """Whether an operator has changed the account's plan, and no request has ever stated one."""
    return bool(account.plan) and "plan" in account.set_at and not last.plan_of_requests


def principal_of(
    policy: Policy, account: Account, last: LastStated, now: float, sandbox: bool = False
) -> Principal:
    """The principal of an account that is known only by its name, as in a command."""
    return principal_for(policy, account, last, Caller(account.name, sandbox=sandbox), "job", now)


def principal_with_no_account(policy: Policy, caller: Caller) -> Principal:
    """The principal that a caller would get at its first request, which creates its account."""
    account = new_account(policy, caller, now=0)
    return principal_for(policy, account, NOTHING_STATED, caller, "identity", now=0)


def new_account(policy: Policy, caller: Caller, now: float) -> Account:
    """The account that a request or a job creates. It has no plan until an operator sets one."""
    timezone = values.zone(caller.timezone).key if caller.timezone else None
    account = Account(str(caller.account), plan=None, created_at=now, timezone=timezone, external=True)
    return starting_after_final_months(policy, account, now)


def starting_after_final_months(policy: Policy, account: Account, now: float) -> Account:
    """A new account, whose calendar starts in the policy's month if its own zone is still in a final one.

    That month may have been invoiced already, so any use in it would never be billed.
    """
    own_calendar = calendar_of(policy, account)
    _, following = policy.calendar.month_of(own_calendar.date_at(now))
    if not policy.calendar.is_final(following, now):
        return account
    return structs.replace(account, zone_change=policy.calendar.moving_to(own_calendar, now))


def other_terms_today(
    principal: Principal, account: Account, last: LastStated, caller: Caller, via: Via, now: float
) -> list[tuple[str, Terms]]:
    """The included amounts that the account has had today, other than the principal's own.

    A day's use is billed under the best terms of that day, so these amounts count towards today's bill.
    """
    policy = principal.policy
    # An override that ended earlier today still counts, so we build the principal of just before its end.
    others = [
        principal_for(policy, account, last, caller, via, ended_at - _A_MOMENT)
        for ended_at in _ends_of_overrides_today(account, principal.entitlements.calendar, now)
    ]
    # A job may run under an outdated plan. The account's latest plan then counts for today too.
    latest_plan = last.plan_of_requests or account.plan
    if via == "job" and latest_plan and _job_may_have_old_plan(caller, account):
        on_latest_plan = structs.replace(account, plan=latest_plan)
        others.append(principal_of(policy, on_latest_plan, last, now, caller.sandbox))
    return [terms for other in others for terms in included_amounts(other)]


def _ends_of_overrides_today(account: Account, calendar: Calendar, now: float) -> set[float]:
    """The instants earlier today at which one of the account's overrides ended."""
    if not account.temporary:
        return set()
    day_began_at = calendar.period_at(now, "day").starts_at
    return {each.ends_at for each in account.temporary if each.ends_at and day_began_at < each.ends_at <= now}


def _job_may_have_old_plan(caller: Caller, account: Account) -> bool:
    """Whether work outside a request, such as `gate.spend`, may be running under an outdated plan.

    If its caller states a plan, the work may have waited in a queue while the account was upgraded. If not,
    it gets the plan in the account's record. A "default" that no operator ever chose may be outdated too,
    since the account's requests can state a better plan without changing that record.
    """
    has_first_default = account.plan == "default" and "plan" not in account.set_at
    return bool(caller.plan) or has_first_default


def included_amounts(principal: Principal) -> list[tuple[str, Terms]]:
    """The principal's terms for each billed quota, without overage.

    We leave overage out because it is billed only on a day when a plan with overage admitted a request.
    """
    return [(name, terms._replace(overage=False)) for name, terms in principal.entitlements.billed_terms]


def calendar_of(policy: Policy, account: Account) -> Calendar:
    """The account's days and months. They are in its own time zone if it has one, or else in the policy's."""
    base = Calendar(values.zone(account.timezone)) if account.timezone else policy.calendar
    moved = base.moved.under(account.zone_change) if account.zone_change else base.moved
    return Calendar(base.zone, account.billing_day, account.billing_changes, moved)
