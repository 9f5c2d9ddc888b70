"""Says what creating, changing, resetting, deleting or restoring an account will do."""

from collections.abc import Iterator, Mapping
from datetime import date

from comporta.accounts.model import Account, ApiKey, Override
from comporta.accounts.principals import Principal
from comporta.accounts.stated import NOTHING_STATED, LastStated
from comporta.accounts.terms import calendar_of, principal_of
from comporta.engine.usage import account_limits
from comporta.management.effects.wording import counted, day_text, quoted, until
from comporta.management.overrides import Target, stack_of
from comporta.management.review import Caution, instant_text
from comporta.policy import Policy, values
from comporta.policy.calendar import DAY

_LONGEST_USUAL_MONTH = 31
_SHORTEST_USUAL_MONTH = 28


def of_creating(policy: Policy, account: Account, look_alikes: list[str], now: float) -> Iterator[str]:
    principal = principal_of(policy, account, NOTHING_STATED, now)
    yield f"“{account.name}” will be on the plan {principal.plan.name}, with {principal.limits[0]}."
    if look_alikes:
        yield Caution(f"There is already an account named {quoted(look_alikes)}.")


def of_setting(
    policy: Policy, last: LastStated, old: Account, new: Account, targets: list[Target], now: float
) -> Iterator[str]:
    """`targets` are the limits and quotas whose overrides the change sets or removes."""
    usual = principal_of(policy, new.with_overrides([]), last, now)
    if old.plan != new.plan:
        yield from _of_new_plan(principal_of(policy, old, last, now), principal_of(policy, new, last, now))
        if kept := len(new.overrides_in_force(now)):
            yield f"It keeps {counted(kept, 'override')} of its own."
    for target in targets:
        yield from _of_overriding(old, new, target, _rates_of(usual).get(target), now)
    calendar = calendar_of(policy, new)
    if old.timezone != new.timezone:
        today_ends_at = instant_text(calendar.period_at(now, "day").ends_at)
        yield f"The days of “{new.name}” will follow {calendar.zone}."
        yield f"Its present day will end {today_ends_at}."
    if old.billing_day != new.billing_day:
        yield from _of_new_billing_day(new.name, *calendar.month_of(calendar.date_at(now)))
    if old.suspended != new.suspended:
        outcome = "get 403" if new.suspended else "be served again"
        yield f"The requests of “{new.name}” will {outcome}."


def _rates_of(principal: Principal) -> dict[Target, str]:
    limits = {Target("limit", limit.name): str(limit) for limit in principal.limits}
    quotas = principal.entitlements.quotas
    return limits | {Target("quota", name): str(quota) for name, quota in quotas.items()}


def _of_new_plan(before: Principal, after: Principal) -> Iterator[str]:
    yield f"“{after.caller.account}” will go from the plan {before.plan.name} to {after.plan.name}."
    old_rates = _rates_of(before)
    for target, rate in _rates_of(after).items():
        if rate != old_rates.get(target):
            yield f"Its {target.kind} {target.name} will be {rate}."


def _of_overriding(
    old: Account, new: Account, target: Target, usual_rate: str | None, now: float
) -> Iterator[str]:
    """`usual_rate` is the rate with no override. It is None for a limit that is not the plan's."""
    usual = f"its usual {usual_rate}" if usual_rate else "the policy's rate"
    old_stack, stack = stack_of(old, target, now), stack_of(new, target, now)
    yield f"For the {target.kind} {target.name}, “{old.name}” has {_in_turn(old_stack, usual)}."
    yield f"It will have {_in_turn(stack, usual)}."
    # An operator who covers an override with a smaller one may be trying to correct it.
    is_new_on_top = len(stack) > 1 and bool(old_stack) and stack[-2] == old_stack[-1]
    if is_new_on_top and _per_second(stack[-2]) > _per_second(stack[-1]):
        yield Caution(
            f"The larger override of {stack[-2].rate} comes back afterwards. If it is a mistake, change or"
            " remove that override instead."
        )


def _in_turn(stack: list[Override], usual: str) -> str:
    """The rates that follow one another, such as "900/hour until Friday, then its usual 60/hour"."""
    steps = [f"{each.rate} {until(each.ends_at)}" for each in reversed(stack)]
    if not stack or stack[0].ends_at is not None:
        steps.append(usual)
    return ", then ".join(steps)


def _per_second(override: Override) -> float:
    count, span = values.rate(override.rate, least=0)
    return count / (span.amount * values.SECONDS[span.unit])


def _of_new_billing_day(name: str, first: date, following: date) -> Iterator[str]:
    last_day = day_text(following - DAY)
    yield f"The present month of “{name}” will run from {day_text(first)} to {last_day}."
    yield f"Its next month will start on {day_text(following)}."
    days = (following - first).days
    if not _SHORTEST_USUAL_MONTH <= days <= _LONGEST_USUAL_MONTH:
        yield Caution(f"That month will have {counted(days, 'day')}, with the quotas of one month.")


def of_resetting(principal: Principal, given_back: Mapping[str, int] | None) -> Iterator[str]:
    """`given_back` has the amount for each quota, and is None if the reset leaves the quotas alone."""
    whose = f"“{principal.caller.account}”{' in the sandbox' if principal.caller.sandbox else ''}"
    for limit in account_limits(principal):
        yield f"The limit {limit.name} of {whose} will count from zero again."
    yield "Its other limits keep their counts."
    for quota, amount in (given_back or {}).items():
        yield f"It will get back {amount:,} of {quota}. That use stays on its statement."
    if given_back is not None and not given_back:
        yield "It has used nothing that its plan includes, so its quotas get nothing back."


def of_deleting(name: str, api_keys: list[ApiKey], unspent: Mapping[str, int], now: float) -> Iterator[str]:
    """`unspent` has what is left of the account's credits, for each quota that has any."""
    active = sum(each.state(now) == "active" for each in api_keys)
    yield f"“{name}” will lose its {counted(active, 'active API key')} and its stored answers for good."
    yield "Its recorded use stays. While it has use or credits, only a restore brings its name back."
    for quota, left in unspent.items():
        yield f"It has {left:,} of {quota} in credits. Nobody can spend them unless you restore it."
    if unspent:
        yield Caution(f"“{name}” has unspent credits.")


def of_restoring(principal: Principal, account: Account) -> Iterator[str]:
    yield f"“{account.name}” will come back on the plan {principal.plan.name}, with no API keys."
    yield "It will have its settings, use and credits again."
    if account.suspended:
        yield "It will still be suspended."
