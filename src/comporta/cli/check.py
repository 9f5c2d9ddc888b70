"""`comporta check`."""

from argparse import Namespace
from collections.abc import Iterator

from comporta.cli.app_routes import AppRoute, load_routes
from comporta.cli.common import print_json, print_table
from comporta.cli.coverage import refused_as_spelt, unmatched
from comporta.cli.rules import body_caps, counted_per
from comporta.policy import Policy
from comporta.policy.limits import Limit
from comporta.policy.routes import Route


def check(arguments: Namespace) -> None:
    policy = Policy.from_file(arguments.policy)
    plans = {name: [str(limit) for limit in plan.limits[0]] for name, plan in policy.plans.items()}
    quotas = {name: str(quota[0]) for name, quota in policy.quotas.items()}
    routes = {route.name: list(_rules(route)) for route in policy.routes.routes}
    warnings = list(_warnings(policy))
    against_app = {}
    if arguments.app:
        app_routes = load_routes(arguments.app)
        against_app["unmatched"] = [route.name for route, _ in unmatched(policy, app_routes)]
        warnings += _app_warnings(policy, app_routes)
    if arguments.json:
        about = {
            "dialect": policy.dialect.name,
            "timezone": str(policy.timezone),
            "origin": str(policy.origin.limit),
        }
        rules = {"plans": plans, "quotas": quotas, "routes": routes}
        return print_json({**about, **rules, **against_app, "warnings": warnings})
    print(f"{arguments.policy} is valid: dialect {policy.dialect.name}, time zone {policy.timezone}.\n")
    rows = [("origin", "", str(policy.origin.limit))]
    rows += [("plan", name, ", ".join(limits)) for name, limits in plans.items()]
    rows += [("quota", name, limit) for name, limit in quotas.items()]
    rows += [("route", name, "; ".join(rules)) for name, rules in routes.items()]
    print_table(["kind", "name", "rule"], rows)
    if arguments.app and not against_app["unmatched"]:
        print(f"\nEvery rule matches a route of {arguments.app}.")
    for warning in warnings:
        print(f"\nWarning: {warning}")
    return None


def _rules(route: Route) -> Iterator[str]:
    if route.public:
        yield "exempt" if route.exempt else "public"
    if route.serves:
        yield f"serves {route.serves}"
    if route.scope:
        yield f"scope {route.scope}"
    yield from (f"{limit.name} {limit} {counted_per(limit)}" for limit in route.limits[0])
    yield from (f"quota {name}" for name in route.quotas)
    if route.cost > 1 or route.costs_batch:
        yield f"cost {'batch' if route.costs_batch else route.cost}"
    if route.account_cost > 1:
        yield f"account cost {route.account_cost}"
    if route.idempotency != "optional":
        yield f"idempotency {route.idempotency}"
    if route.body:
        yield from body_caps(route.body[0]).values()


def _warnings(policy: Policy) -> Iterator[str]:
    origin = policy.origin.limit
    for name, plan in policy.plans.items():
        if not origin.shadow and plan.limits[0][0].count > _most_within(origin, plan.limits[0][0].seconds):
            yield (
                f"one IP address cannot use up the plan {name} ({plan.limits[0][0]}), because the origin"
                f" limit is {origin}. Raise `limit` under [origin], or list that caller in `unlimited`."
            )
    used = {quota for route in policy.routes.routes for quota in route.quotas}
    for name, (quota, _) in policy.quotas.items():
        if name not in used:
            yield f'no route spends the quota {name} ({quota}). Add quotas = ["{name}"] to one.'
    for route in policy.routes.routes:
        if route.body and (route.body[0].max_body or 0) > policy.spool.per_account:
            yield f"{route.name} allows a body larger than `per_account` under [spool]. Raise that."
        yield from _costs_that_never_fit(policy, route)
    if any(network.prefixlen == 0 for network in policy.origin.trusted_proxies):
        yield "trusted_proxies holds every address, so any caller can choose its own origin."


def _costs_that_never_fit(policy: Policy, route: Route) -> Iterator[str]:
    costed = [*route.limits[0], *(policy.quotas[name][0] for name in route.quotas)]
    charges = [(limit, route.cost) for limit in costed if not limit.counts]
    charges += ((limit, route.account_cost) for limit in policy.plans["default"].limits[0])
    for limit, cost in charges:
        if cost > limit.capacity and not limit.shadow and limit.algorithm != "concurrency":
            yield f"{route.name} costs {cost}, which {limit.name} ({limit}) never allows. Lower the cost."


def _app_warnings(policy: Policy, app_routes: list[AppRoute]) -> Iterator[str]:
    for route, methods in unmatched(policy, app_routes):
        hint = f"That path takes {', '.join(methods)}." if methods else "Correct its path, or remove it."
        yield f"{route.name} matches no route of the application. {hint}"
    for path in refused_as_spelt(policy, app_routes):
        yield f"the application's {path} gets 400, because the policy spells it another way. Make them agree."


def _most_within(limit: Limit, seconds: int) -> float:
    return limit.count * seconds / limit.seconds
