"""What a caller may spend: a plan's limits and quotas, with the account's overrides and credits."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from comporta.accounts.caps import cap_on
from comporta.billing.bill import Terms
from comporta.billing.days import terms_of
from comporta.policy import Policy, values
from comporta.policy.calendar import Calendar
from comporta.policy.limits import Limit, divided
from comporta.policy.plans import Plan

# Overrides in a form that can be hashed, such as (("default", "120/minute"), ("tpm", "5000/minute")).
NamedRates = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True, eq=False)
class Entitlements:
    """The limits and quotas of a caller.

    Accounts with the same plan, calendar and overrides share one `Entitlements` object. Route rules are
    cached for each such object, so those accounts share their route rules too.
    """

    policy: Policy
    plan: Plan
    sandbox: bool
    calendar: Calendar
    limits: tuple[Limit, ...]  # First the plan's main limit, named "default", and then its named limits.
    quotas: Mapping[str, Limit]
    # The account's overrides, as rates by name. `limits` and `quotas` have them applied already.
    own_limits: Mapping[str, str]
    own_quotas: Mapping[str, str]
    anonymous: bool = False
    # The name and the terms of each billed quota. A quota that counts rejections is not billed, and nor is
    # any quota in the sandbox.
    billed_terms: tuple[tuple[str, Terms], ...] = ()
    # The caps of the caller's API key, by the name of what each narrows, and the rates that they came from.
    caps: Mapping[str, Limit] = field(default_factory=dict)
    cap_rates: NamedRates = ()

    def with_own_value(self, limit: Limit) -> Limit:
        """The limit or quota, with the account's override applied if it has one."""
        overrides = self.own_quotas if limit.is_quota else self.own_limits
        text = overrides.get(limit.name)
        if text is None:
            return limit
        rate = values.calendar_rate(text) if limit.is_quota else values.rate(text)
        return limit.overridden(divided(rate, self.policy.divide_by if self.sandbox else 1))


@lru_cache(maxsize=4096)
def entitlements_of(
    policy: Policy,
    plan: Plan,
    sandbox: bool,
    calendar: Calendar,
    own_limits: NamedRates = (),
    own_quotas: NamedRates = (),
) -> Entitlements:
    """The entitlements that a plan gives, with an account's overrides applied.

    `own_limits` and `own_quotas` are those overrides.
    """
    environment = policy.environment(sandbox)
    plan = environment.plans[plan.name]  # The sandbox has its own version of each plan.
    # We start with no limits or quotas, so that `with_own_value` can apply the overrides to each.
    only_overrides = Entitlements(
        policy,
        plan,
        sandbox,
        calendar,
        limits=(),
        quotas={},
        own_limits=dict(own_limits),
        own_quotas=dict(own_quotas),
    )
    limits = tuple(only_overrides.with_own_value(limit) for limit in plan.limits)
    # A quota that the plan does not mention keeps the rate that the policy gives it.
    quotas = {
        name: only_overrides.with_own_value(plan.quotas.get(name, policys_quota))
        for name, policys_quota in environment.quotas.items()
    }
    # Nothing in the sandbox is billed, and nor is a quota with `counts`, which counts rejections.
    billed_terms = tuple(
        (name, terms_of(quota)) for name, quota in quotas.items() if not (sandbox or quota.counts)
    )
    return replace(only_overrides, limits=limits, quotas=quotas, billed_terms=billed_terms)


@lru_cache(maxsize=4096)
def with_extras(entitlements: Entitlements, extras: tuple[tuple[str, int], ...]) -> Entitlements:
    """The entitlements, with a new `extra` for each quota that `extras` names.

    A quota's *extra* is how far past the quota's included amount the account may go in this period. It comes
    from credits, from overage, and from resets, by which an operator gives use back.
    """
    raised = {name: replace(entitlements.quotas[name], extra=extra) for name, extra in extras}
    return replace(entitlements, quotas={**entitlements.quotas, **raised})


def with_caps(entitlements: Entitlements, rates: NamedRates) -> Entitlements:
    """The entitlements, with these caps in place of any that they have."""
    return entitlements if rates == entitlements.cap_rates else _with_other_caps(entitlements, rates)


@lru_cache(maxsize=4096)
def _with_other_caps(entitlements: Entitlements, rates: NamedRates) -> Entitlements:
    caps = (cap_on(name, rate, entitlements.quotas, entitlements.policy.shadow) for name, rate in rates)
    return replace(entitlements, caps={cap.capped: cap for cap in caps if cap}, cap_rates=rates)


def on_plan(entitlements: Entitlements, policy: Policy, name: str) -> Entitlements:
    """The entitlements of the plan `name`, keeping the account's overrides and credits, and any caps."""
    plan = policy.plan(name)
    if entitlements.policy is policy and entitlements.plan.name == plan.name:
        return entitlements
    own_limits = tuple(entitlements.own_limits.items())
    own_quotas = tuple(entitlements.own_quotas.items())
    moved = entitlements_of(policy, plan, entitlements.sandbox, entitlements.calendar, own_limits, own_quotas)
    # Overage belongs to the old plan. The rest of a quota's extra belongs to the account, and moves with it.
    credits = {quota: max(old.extra - old.overage, 0) for quota, old in entitlements.quotas.items()}
    extras = tuple((quota, new.extra + credits.get(quota, 0)) for quota, new in moved.quotas.items())
    return with_caps(with_extras(moved, extras), entitlements.cap_rates)


@lru_cache(maxsize=256)
def anonymous_entitlements(policy: Policy, plan: str) -> Entitlements:
    """The entitlements of a caller with no credentials. It is counted by origin, and has no overage."""
    of_account = entitlements_of(policy, policy.plan(plan), False, policy.calendar)
    account_limit, *named_limits = of_account.limits
    limits = (replace(account_limit, cause="origin_limit"), *named_limits)
    quotas = {
        name: replace(quota, overage=0, extra=0, holder="anonymous")
        for name, quota in of_account.quotas.items()
    }
    return replace(of_account, limits=limits, quotas=quotas, anonymous=True)
