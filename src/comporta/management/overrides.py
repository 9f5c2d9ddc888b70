"""Sets and removes an account's own limits and quotas.

The overrides of one limit or quota form a *stack*, whose last entry is in force. Say an account has 500/hour
with no end, and then gets 900/hour until Friday. It has 900/hour now, and 500/hour again after Friday.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from math import inf
from typing import Any, NamedTuple

from msgspec import UNSET, structs

from comporta.accounts.model import Account, Override, OverrideKind
from comporta.errors import AccountError, NotFound
from comporta.management.registry import checked, require_future
from comporta.management.review import BadValue, State, instant_text
from comporta.policy import Policy, values
from comporta.policy.limits import Limit

SETTINGS = ("limit", "limits", "quotas", "overrides_end_at", "replacing")
MAX_STACKED = 10


class Target(NamedTuple):
    """A limit or a quota that can have overrides."""

    kind: OverrideKind
    name: str

    @property
    def field(self) -> str:
        """Its place in a body of the admin API, such as `quotas.tokens`."""
        return f"{self.kind}s.{self.name}"


class _Wanted(NamedTuple):
    """One override that an operator asks for."""

    target: Target
    rate: str | None  # None removes the override.


def label_of(kind: str, name: str) -> str:
    """What messages and the audit log call an override, such as "limit" or "quota tokens"."""
    return kind if name == "default" else f"{kind} {name}"


def stack_of(account: Account, target: Target, now: float) -> list[Override]:
    return [each for each in account.living_overrides(now) if (each.kind, each.name) == target]


def targets_in(account: Account, settings: Mapping[str, Any], policy: Policy, now: float) -> list[Target]:
    """The limits and quotas whose overrides `settings` set or remove."""
    named = [each.target for each in _wanted_in(settings, account, policy)]
    if named or "overrides_end_at" not in settings:
        return named
    return [Target(each.kind, each.name) for each in account.overrides_in_force(now)]


def state_of(account: Account, targets: list[Target], now: float) -> State:
    """The overrides of each target, as the admin API lists them."""
    return {
        target.field: [
            structs.asdict(each) | {"ends_at": instant_text(each.ends_at)}
            for each in stack_of(account, target, now)
        ]
        for target in targets
    }


def overridden(account: Account, settings: Mapping[str, Any], policy: Policy, now: float) -> Account:
    """A copy of the account with the overrides that `settings` ask for. `Accounts.set` lists the settings."""
    if not settings:
        return account
    wanted = _wanted_in(settings, account, policy)
    if "replacing" in settings and len(wanted) != 1:
        raise BadValue("To replace or remove one override, give exactly one limit or quota.", "replacing")
    # An end of None is still given: it asks for overrides that never end.
    is_end_given = settings.get("overrides_end_at", UNSET) is not UNSET
    ends_at = settings["overrides_end_at"] if is_end_given else None
    if is_end_given and not wanted:
        # If the call gives an end but no override, the end applies to every override that is in force.
        require_future("The end of an override", ends_at, now, "overrides_end_at")
        wanted = [
            _Wanted(Target(each.kind, each.name), each.rate) for each in account.overrides_in_force(now)
        ]
        if ends_at is not None and not wanted:
            raise AccountError("An end is for an override, and there is none. Give a limit or a quota too.")
    elif any(each.rate for each in wanted):  # If the call only removes overrides, its end is ignored.
        require_future("The end of an override", ends_at, now, "overrides_end_at")

    overrides = account.living_overrides(now)
    for target, rate in wanted:
        # We take out this limit's or quota's whole stack, and put back what is to stay.
        stack = [each for each in overrides if (each.kind, each.name) == target]
        overrides = [each for each in overrides if each not in stack]
        if "replacing" in settings:
            old = _ending_at(stack, settings["replacing"], target)
            new_end = ends_at if is_end_given else old.ends_at
            overrides += _replaced(stack, old, None if rate is None else Override(*target, rate, new_end))
        elif rate is not None:
            overrides += _stacked(stack, Override(*target, rate, ends_at))
    return account.with_overrides(overrides)


def _ending_at(stack: list[Override], ends_at: float | None, target: Target) -> Override:
    """Finds an override by its end, to the second. Each override of a stack ends before the one under it."""
    require_future("The end of the override to replace", ends_at, now=0, field="replacing")
    ends = [instant_text(each.ends_at) for each in stack]
    if instant_text(ends_at) in ends:
        return stack[ends.index(instant_text(ends_at))]
    known = f" Its overrides end: {', '.join(end or 'never' for end in ends)}." if ends else ""
    raise NotFound(f"The {target.kind} {target.name} has no override with that end.{known}")


def _replaced(stack: list[Override], old: Override, new: Override | None) -> list[Override]:
    """The stack with `new` in the place of `old`, or only without `old` if `new` is None."""
    place = stack.index(old)
    under, over = stack[:place], stack[place + 1 :]
    if new is None:
        return under + over
    if over and not new.holds_at(over[0].ends_at or inf):
        raise BadValue(
            f"This override would never hold, because {over[0].rate} covers it until"
            f" {instant_text(over[0].ends_at)}. Choose a later end, or remove that override first.",
            "overrides_end_at",
        )
    return [*_coming_back(under, new), new, *over]


def _coming_back(stack: list[Override], cover: Override) -> list[Override]:
    """The overrides that still hold when `cover` ends."""
    return [each for each in stack if cover.ends_at and each.holds_at(cover.ends_at)]


def _stacked(stack: list[Override], new: Override) -> list[Override]:
    """The stack with `new` on top. An older override stays only if it will come back when `new` ends."""
    if stack and stack[-1].rate == new.rate:
        stack = stack[:-1]  # The operator is only moving the end of the override that is in force.
    coming_back = _coming_back(stack, new)
    if len(coming_back) >= MAX_STACKED:
        raise AccountError(f"{new.name} has {MAX_STACKED} overrides, each over another. Remove them first.")
    return [*coming_back, new]


def _wanted_in(settings: Mapping[str, Any], account: Account, policy: Policy) -> list[_Wanted]:
    """The overrides that `settings` ask for. Raises AccountError for an unknown name or a bad rate."""
    limits = {"default": settings["limit"]} if "limit" in settings else {}
    limits |= settings.get("limits", {})
    known_limits = plan_limits_of(account, policy) + route_limits_of(policy)
    for name, rate in limits.items():
        if rate is not None and name not in known_limits:
            _explain_if_barred(name, policy)
    return [
        *_checked_rates("limit", limits, known_limits, account),
        *_checked_rates("quota", settings.get("quotas", {}), policy.quotas, account),
    ]


def _explain_if_barred(name: str, policy: Policy) -> None:
    """Raises BadValue if the policy has this limit, but no override may change it."""
    of_plans = [limit for plan in policy.plans.values() for limit in plan.limits if limit.is_concurrency]
    if any(limit.name == name for limit in (*of_plans, *_limits_of_routes(policy))):
        problem = "limits concurrency or is shared by several accounts, so one account cannot override it."
        raise BadValue(f"limit: {name!r} {problem}", "limit")


def _checked_rates(
    kind: OverrideKind, rates: Mapping[str, str | None], known: Collection[str], account: Account
) -> Iterator[_Wanted]:
    """Checks each name against the `known` names, and each rate's form. A rate of None is a removal."""
    parse: Callable[[Any], object] = values.rate if kind == "limit" else values.calendar_rate
    # With a time of 0, this includes the overrides that have ended.
    stored = [each.name for each in account.living_overrides(now=0) if each.kind == kind]
    for name, rate in rates.items():
        if rate is None:
            # An override can be removed even if the policy no longer has its limit or quota.
            yield _Wanted(Target(kind, checked(kind, values.choice(*known, *stored), name)), None)
        else:
            target = Target(kind, checked(kind, values.choice(*known), name))
            yield _Wanted(target, str(checked(label_of(*target), parse, rate, target.field)))


def plan_limits_of(account: Account, policy: Policy) -> list[str]:
    """The names of the limits of the account's plan that an operator can override.

    If no operator has set a plan, the application may state any plan, so we list the limits of every plan.
    """
    plans = [policy.plan(account.plan)] if account.plan else policy.plans.values()
    limits = (limit for plan in plans for limit in plan.limits)
    return list(dict.fromkeys(limit.name for limit in limits if not limit.is_concurrency))


def route_limits_of(policy: Policy) -> list[str]:
    """The names of the limits of routes, cases and actions that an operator can override.

    An override applies to every limit that has its name. So a name is left out if any limit with that name
    is a concurrency limit, or keeps one count for several accounts, as a limit per IP address does.
    """
    limits = _limits_of_routes(policy)
    barred = {
        limit.name
        for limit in limits
        if limit.is_concurrency or {"account", "user", "api_key"}.isdisjoint(limit.per or ())
    }
    return list(dict.fromkeys(limit.name for limit in limits if limit.name not in barred))


def _limits_of_routes(policy: Policy) -> list[Limit]:
    """The limits of all routes, cases and actions that an account can meet."""
    limits: list[Limit] = []
    for route in (*policy.routes.routes, *policy.actions.values()):
        if not route.public:
            limits += route.limits
            limits += (limit for case in route.cases or () for limit in case.limits)
    return limits
