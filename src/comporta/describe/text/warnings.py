"""Finds settings that are valid but cannot work as written. `comporta check` prints these warnings."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from comporta.bodies import BodyRules
from comporta.describe.describing import describe_for_each_caller
from comporta.describe.description import RouteDescription, with_their_cases
from comporta.describe.text.dropped_rules import dropped_rule_warnings
from comporta.engine.limits.verdicts import never_fitting
from comporta.policy import Policy
from comporta.policy.costs import Cost
from comporta.policy.limits import PER_CALLER, Limit
from comporta.policy.routes.route import Openness, Route

_DEFAULT_CHECKS = BodyRules()


class _RouteFault(NamedTuple):
    problem: str  # This continues a sentence that starts with the route's name.
    remedy: str


def warnings_of(policy: Policy) -> Iterator[str]:
    routes = [*policy.routes.routes, policy.routes.fallback, *policy.actions.values()]
    by_route = {route: describe_for_each_caller(policy, route) for route in routes}
    yield from _plan_warnings(policy)
    yield from _unused_warnings(policy, by_route)
    for route, descriptions in by_route.items():
        yield from _route_warnings(descriptions)
        for of_one_case in zip(*(description.cases for description in descriptions), strict=True):
            yield from _route_warnings(of_one_case)
        yield from _free_case_warnings(route)
        yield from _unpaid_warnings(route)
        yield from _shared_count_warnings(policy, route)
    yield from dict.fromkeys(dropped_rule_warnings(policy))
    if any(network.prefixlen == 0 for network in policy.origin.trusted_proxies):
        yield "trusted_proxies holds every address, so any caller can choose its own origin."


def _plan_warnings(policy: Policy) -> Iterator[str]:
    """Warn of a plan that the origin limit cuts short, and of one that misspells "default"."""
    origin_limit = policy.origin.limit
    for name, plan in policy.plans.items():
        account_limit = plan.limits[0]
        if _is_out_of_reach(account_limit, origin_limit):
            yield (
                f"one IP address cannot use up the plan {name} ({account_limit}), because the origin"
                f" limit is {origin_limit}. Raise `limit` under [origin], or list that caller in `unlimited`."
            )
        if name != "default" and name.strip().lower() == "default":
            yield f"the plan {name!r} is not the plan default, which new accounts get. Spell it so."


def _is_out_of_reach(account_limit: Limit, origin_limit: Limit) -> bool:
    """Whether the origin limit allows fewer requests in a second than the account's limit does."""
    if origin_limit.shadow or origin_limit.unlimited or account_limit.unlimited:
        return False
    return account_limit.count * origin_limit.seconds > origin_limit.count * account_limit.seconds


def _unused_warnings(policy: Policy, by_route: dict[Route, list[RouteDescription]]) -> Iterator[str]:
    """Warn of each quota, unit and upstream that no route, case or action uses."""
    descriptions = list(with_their_cases(each for of_route in by_route.values() for each in of_route))
    spent_names = {entry.limit.name for description in descriptions for entry in description.limits}
    for name, quota in policy.quotas.items():
        # A quota with a unit is left to the check of units below.
        if name not in spent_names and not quota.unit:
            yield f'no route spends the quota {name} ({quota}). Add quotas = ["{name}"] to one.'

    spent_units = {entry.cost.unit for description in descriptions for entry in description.unit_costs}
    for unit in sorted(policy.units - spent_units):
        yield f"no route spends the unit {unit}, so its allowances refuse nothing. Add `costs.{unit}` to one."

    used_upstreams = {"default", *(route.upstream for route in by_route)}
    for name in sorted(policy.upstreams.keys() - used_upstreams):
        yield f'no route goes to the upstream {name}. Add upstream = "{name}" to one.'


def _free_case_warnings(route: Route) -> Iterator[str]:
    """Warn of a case whose price seems to have been forgotten.

    An empty case is free on purpose, and a case with a quota is paid for in that quota.
    """
    cases = list(route.cases or ())
    units = {cost.unit for case in cases for cost in case.costs} - {cost.unit for cost in route.costs}
    if not units:
        return
    unit = min(units)
    for case in cases:
        if (case.limits or case.scope) and not (case.costs or case.quotas):
            yield (
                f"{route.name}, case {case.name} costs nothing in {unit}, though other cases do."
                f" Give it a price, or state `costs.{unit} = 0`."
            )


def _unpaid_warnings(route: Route) -> Iterator[str]:
    """Warn of a route that charges its callers, and yet passes on those who have no account to charge."""
    is_charged = any(each.costs or each.quotas for each in (route, *(route.cases or ())))
    # With an anonymous plan, such callers spend that plan's quotas.
    if is_charged and route.passes_unidentified and not route.anonymous:
        yield (
            f"{route.name} passes on unidentified callers, who pay none of its costs and quotas."
            ' Make sure that the application refuses them, or set on_unidentified = "refuse" on the route.'
        )


def _shared_count_warnings(policy: Policy, route: Route) -> Iterator[str]:
    """Warn of a limit whose `per` seems to have left out "account" by mistake."""
    if route.openness != Openness.NEEDS_CREDENTIALS:
        return
    titled = [(route.name, limit) for limit in route.limits]
    titled += [
        (f"{route.name}, case {case.name}", limit) for case in route.cases or () for limit in case.limits
    ]
    shared_counters = {limit.counter for limit in policy.limits.values()}
    for title, limit in titled:
        # A failure guard protects the name that is guessed at, whoever guesses.
        is_shared_on_purpose = limit.cause == "failure_limit" or limit.counter in shared_counters
        if _counts_only_by_request(limit) and not is_shared_on_purpose:
            per = json.dumps(["account", *(limit.per or ())], ensure_ascii=False)
            yield (
                f"{title} counts {limit.name} for all accounts together, so one account can spend another's."
                f" Write per = {per}. If you mean them to share the limit, move it under [limits] and name it"
                " in `shared_limits`."
            )


def _counts_only_by_request(limit: Limit) -> bool:
    """Whether the limit counts by values such as "path.id", and by nothing that says who is calling."""
    # A function in `per` may return the account.
    return bool(limit.per) and all(isinstance(per, str) and per not in PER_CALLER for per in limit.per or ())


def _route_warnings(descriptions: Sequence[RouteDescription]) -> Iterator[str]:
    """Warn once of each fault of one route or case. If only some callers meet it, the warning names them."""
    title = descriptions[0].title
    callers_by_fault: dict[_RouteFault, list[str]] = {}
    for description in descriptions:
        faults = [*_setting_faults(description), *_guard_faults(description), *_cost_faults(description)]
        for fault in dict.fromkeys(faults):
            callers_by_fault.setdefault(fault, []).append(_caller_words(description))
    for fault, callers in callers_by_fault.items():
        for_whom = f" for {', '.join(callers)}" if len(callers) < len(descriptions) else ""
        yield f"{title} {fault.problem}{for_whom}. {fault.remedy}"


def _caller_words(description: RouteDescription) -> str:
    if not description.has_account:
        return "anonymous callers"
    if description.in_sandbox:
        return f"the plan {description.plan_name} in the sandbox"
    return f"the plan {description.plan_name}"


def _setting_faults(description: RouteDescription) -> Iterator[_RouteFault]:
    """Find the settings that another setting defeats."""
    if description.case:  # Its settings are those of its route.
        return
    checks = description.body.checks or _DEFAULT_CHECKS
    if checks.max_body and checks.max_body > description.policy.spool.per_account:
        yield _RouteFault("allows a body larger than `per_account` under [spool]", "Raise that.")
    caps_json = checks.max_json != _DEFAULT_CHECKS.max_json or checks.max_depth != _DEFAULT_CHECKS.max_depth
    # The caps on JSON take effect only if some rule parses the body.
    if caps_json and not checks.parses:
        problem = "has no `batch` or `period`, so `max_json` and `max_depth` cap nothing"
        yield _RouteFault(problem, "Use `max_body`.")
    if description.outage.own_setting == "local" and description.idempotency.mode == "required":
        problem = "requires an idempotency key, so an outage refuses it all the same"
        yield _RouteFault(problem, "Remove `on_store_down`.")


def _guard_faults(description: RouteDescription) -> Iterator[_RouteFault]:
    """Find the failure guards that anyone with a login of their own can clear."""
    for entry in description.own_limits:
        limit = entry.limit
        if limit.clear_on and limit.per == ("origin",):
            problem = (
                f"clears {limit.name} for a whole IP address on any success,"
                " so a guesser can log in as themselves between guesses"
            )
            yield _RouteFault(
                problem, 'Count by the login too, as in per = ["body.email"], or remove `clear_on`.'
            )


def _cost_faults(description: RouteDescription) -> Iterator[_RouteFault]:
    """Find the limits and quotas in which an ordinary request can never fit."""
    default_reservations = {
        entry.cost.unit: _default_reservation(entry.cost) for entry in description.unit_costs
    }
    own_units = {entry.cost.unit for entry in description.own_costs}
    for entry in description.limits:
        limit = entry.limit
        if description.case and not (entry.of_case or limit.unit in own_units):
            continue  # Any fault here is the route's, which has a warning of its own.
        cost = entry.cost
        # If the body decides a cost in a unit, an ordinary request reserves that unit's default.
        if entry.sized_by in default_reservations:
            cost = max(cost, default_reservations[entry.sized_by])
        refusal = never_fitting(limit, cost)
        if refusal is None:
            continue
        if refusal.cause == "cost_never_fits":
            spends = f"costs {cost}" if cost == entry.cost else f"reserves {cost} by default"
            yield _RouteFault(f"{spends}, which {limit.name} ({limit}) never allows", "Lower the cost.")
        elif description.is_anonymous:
            # The quota is 0. That is a fault only for anonymous callers, because an account may have credits.
            problem = f"always answers 403, as the quota {limit.name} is 0"
            yield _RouteFault(problem, "Raise it, or remove `anonymous`.")


def _default_reservation(cost: Cost) -> int:
    """What a request with no input reserves, if it states no maximum."""
    return cost.weights.price(0, cost.amount) if cost.weights and cost.depends_on_body else cost.amount
