"""Plans: an account's limits, and its own values for quotas and routes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from comporta.policy import values
from comporta.policy.limits import (
    LIMIT_SETTINGS,
    Limit,
    by_environment,
    divided,
    read_limit,
    read_named_limits,
    share_of,
    with_limit,
    with_overage,
)
from comporta.policy.routes import Route
from comporta.policy.table import Both, Table
from comporta.policy.templates import parse_route


@dataclass(frozen=True, slots=True)
class RouteValues:
    """What a plan puts in place of a route's own."""

    limits: Mapping[str, Both[Limit]]
    max_body: Both[int] | None
    max_items: Both[int] | None


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    name: str
    limits: Both[tuple[Limit, ...]]  # the first is the account's limit, named "default"
    quotas: Mapping[str, Both[Limit]]  # those that the plan changes
    routes: dict[str, RouteValues] = field(default_factory=dict)  # by the route's name


def plan_tables(root: Table) -> dict[str, Table]:
    plans = Table({"default": {"limit": "60/minute"}, **root.table("plans", None).values}, "plans", None)
    for name in plans:
        plans.read(name, name, values.matching(r"[^\x00-\x1f\x7f]{1,64}", "have from 1 to 64 characters"))
    return {name: with_limit(plans, name, f"{LIMIT_SETTINGS} limits quotas routes") for name in plans}


def read_plan(name: str, table: Table, quotas: Mapping[str, Both[Limit]], divide_by: int) -> Plan:
    limits = [read_limit(table, "default", "account_limit", divide_by)]
    limits += read_named_limits(table, divide_by, "plan.").values()
    for limit, _ in limits:
        if not set(limit.per or ()) <= {"account", "user", "api_key", "origin"}:
            table.fail(
                "limits", f"{limit.name!r} may be per account, user, api_key or origin. Put it on a route."
            )
    stated, changed = table.table("quotas", None), {}
    for quota in stated:
        if quota not in quotas:
            stated.fail(quota, f"there is no such quota. {values.suggestion(quota, quotas)}")
        own, (live, sandbox) = with_limit(stated, quota, "limit overage"), quotas[quota]
        if "limit" in own:
            rates = own.both("limit", values.calendar_rate, lambda rate: divided(rate, divide_by))
            live, sandbox = live.overridden(rates[0]), sandbox.overridden(rates[1])
        changed[quota] = with_overage(own, (live, sandbox))
    return Plan(name, by_environment(limits), changed)


def read_route_values(plan: Table, routes: list[Route], divide_by: int) -> dict[str, RouteValues]:
    stated, found = plan.table("routes", None), {}
    by_shape = {(frozenset(route.methods), route.template.shape): route for route in routes}
    for name in stated:
        methods, template = stated.read(name, name, parse_route)
        route = by_shape.get((frozenset(methods), template.shape))
        if route is None:
            known = [each.name for each in routes]
            stated.fail(name, f"there is no such route under [routes]. {values.suggestion(name, known)}")
        if route.public:
            stated.fail(name, "this route is public, so its callers have no plan.")
        table = stated.table(name, "limits max_body batch")
        batch = table.table("batch", "max_items")
        if "batch" in table and not (route.body and route.body[0].batch):
            table.fail("batch", "the route has no `batch`, which says what to count.")
        found[route.name] = RouteValues(
            _read_route_limits(table.table("limits", None), route, divide_by),
            table.both("max_body", values.size) if "max_body" in table else None,
            batch.both("max_items", values.whole()) if "batch" in table else None,
        )
    return found


def _read_route_limits(stated: Table, route: Route, divide_by: int) -> dict[str, Both[Limit]]:
    own = {live.name: (live, sandbox) for live, sandbox in zip(*route.limits, strict=True)}
    found = {}
    for name in stated:
        if name not in own:
            stated.fail(name, f"the route has no such limit. {values.suggestion(name, own)}")
        both = own[name]
        if both[0].algorithm == "concurrency":
            slots = stated.table(name, "concurrency").both(
                "concurrency", values.whole(), lambda count: share_of(count, divide_by)
            )
            live, sandbox = (
                replace(each, rate=each.rate._replace(amount=count))
                for each, count in zip(both, slots, strict=True)
            )
        else:
            table = with_limit(stated, name, "limit burst" if both[0].algorithm == "gcra" else "limit")
            rates = table.both("limit", values.rate, lambda rate: divided(rate, divide_by))
            bursts: Both[int | None] = both[0].burst, both[1].burst
            if "burst" in table:
                bursts = table.both("burst", values.whole(1, 10**9), lambda count: share_of(count, divide_by))
            live, sandbox = (
                replace(each, burst=burst).overridden(rate)
                for each, rate, burst in zip(both, rates, bursts, strict=True)
            )
        found[name] = live, sandbox
    return found
