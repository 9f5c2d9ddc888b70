"""`comporta check`."""

from argparse import Namespace
from collections.abc import Iterator

from comporta.cli.common import print_json, print_table
from comporta.policy import Policy
from comporta.policy.limits import Limit
from comporta.policy.routes import Route


def check(arguments: Namespace) -> None:
    policy = Policy.from_file(arguments.policy)
    plans = {name: [str(limit) for limit in plan.limits[0]] for name, plan in policy.plans.items()}
    quotas = {name: str(quota[0]) for name, quota in policy.quotas.items()}
    routes = {route.name: list(_rules(route)) for route in policy.routes.routes}
    warnings = list(_warnings(policy))
    if arguments.json:
        about = {
            "dialect": policy.dialect.name,
            "timezone": str(policy.timezone),
            "origin": str(policy.origin.limit),
        }
        return print_json({**about, "plans": plans, "quotas": quotas, "routes": routes, "warnings": warnings})
    print(f"{arguments.policy} is valid: dialect {policy.dialect.name}, time zone {policy.timezone}.\n")
    rows = [("origin", "", str(policy.origin.limit))]
    rows += [("plan", name, ", ".join(limits)) for name, limits in plans.items()]
    rows += [("quota", name, limit) for name, limit in quotas.items()]
    rows += [("route", name, "; ".join(rules)) for name, rules in routes.items()]
    print_table(["kind", "name", "rule"], rows)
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
    for limit in route.limits[0]:
        per = " and ".join(each if isinstance(each, str) else "a function" for each in limit.per or ())
        yield f"{limit.name} {limit} per {per or 'route'}"
    yield from (f"quota {name}" for name in route.quotas)
    if route.cost > 1 or route.costs_batch:
        yield f"cost {'batch' if route.costs_batch else route.cost}"
    if route.idempotency != "optional":
        yield f"idempotency {route.idempotency}"
    if body := route.body and route.body[0]:
        if body.max_body is not None:
            yield f"body {body.max_body:,} bytes"
        if body.zip:
            yield f"ZIP {body.zip.file_cap:,} files"
        if body.batch:
            yield f"batch {body.batch.max_items:,} items"
        if body.period:
            yield f"period {body.period.max_months:,} months"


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
    if any(network.prefixlen == 0 for network in policy.origin.trusted_proxies):
        yield "trusted_proxies holds every address, so any caller can choose its own origin."


def _most_within(limit: Limit, seconds: int) -> float:
    return limit.count * seconds / limit.seconds
