"""All that one route asks of one kind of caller. It is worked out once, and then serves many requests."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from comporta.accounts.caps import MAIN_LIMIT
from comporta.accounts.entitlements import Entitlements, anonymous_entitlements
from comporta.bodies import DEFAULT_MAX_JSON, BodyRules
from comporta.engine.limits.algorithms import meter_for
from comporta.engine.limits.decisions import Meters
from comporta.engine.limits.meter import Meter
from comporta.engine.limits.verdicts import never_fitting
from comporta.engine.request import Refusal
from comporta.policy import Policy
from comporta.policy.costs import Cost
from comporta.policy.limits import Limit
from comporta.policy.routes.cases import Case
from comporta.policy.routes.route import Route
from comporta.runtime.bounded_cache import BoundedCache

MAX_CACHED = 8192

# The purposes of a request. Its purpose decides what it spends. A request that is about to be refused has
# the cause of that refusal as its purpose.
ORDINARY = ""
FIRST_ATTEMPT = "first attempt"  # The request has a new idempotency key.
RERUN = "rerun"  # The request has an idempotency key whose first outcome was lost.
REPLAY = "replay"  # The request has an idempotency key that has been used.


class Demand(NamedTuple):
    """What a request takes from one limit or quota."""

    limit: Limit
    cost: int  # what is taken before the body is read
    sized_by: str | None = None  # "batch" or a unit, if the body decides the whole cost


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class RouteRules:
    policy: Policy
    route: Route
    entitlements: Entitlements | None = None  # None on a public route
    demands: tuple[Demand, ...] = ()  # the account's limits, then the route's, then the quotas
    # What must wait for the body: the limits per one of its fields, and all that a case in it adds.
    demands_by_body: tuple[Demand, ...] = ()
    scopes: tuple[str, ...] = ()  # the caller needs all of these: the route's scope, and its case's
    # The limits that are counted for something other than the caller, each with its place in `demands`.
    varying: tuple[tuple[int, Limit], ...] = ()
    body: BodyRules | None = None
    fields: tuple[str, ...] = ()  # the body's fields that costs and subjects are read from
    vendor_cost: Cost | None = None  # a cost whose vendor says how to read the request
    # The refusal that every request gets, if some cost can never fit. It is shared, so it must never be
    # raised: its traceback would keep requests in memory.
    refusal: Refusal | None = None
    checks_headers: bool = False  # whether headers alone can refuse a request that has no idempotency key
    resizes: bool = False  # whether there is more to decide once the body has been read
    # If there is, these are the rules for a request whose body is read first. Their `demands` include those
    # that otherwise wait for the body, and `sized` has the place of each whose cost the body decides.
    once_read: "RouteRules | None" = None
    sized: tuple[tuple[int, Demand], ...] = ()
    has_slots: bool = False  # whether any limit is a concurrency limit
    bills_work: bool = False  # whether a request pays only if its work is done
    cache: "RulesCache | None" = None  # the cache that made these rules, if the route has cases
    _meters: dict[str, Meters] = field(default_factory=dict)  # a cache, with an entry for each purpose

    def for_case(self, case: Case) -> "RouteRules":
        """The rules for the same route and caller, once the request has chosen this case."""
        assert self.cache is not None
        return self.cache[self.route, self.entitlements, case]

    def meters_at(self, now: float, purpose: str = ORDINARY) -> Meters:
        """A meter for each of `demands`, in order. A first attempt gets one more, for its idempotency key."""
        meters = self._meters.get(purpose)
        if meters is None or not meters.starts_at <= now < meters.ends_at:
            meters = self._meters[purpose] = self._new_meters(now, purpose)
        return meters

    def _new_meters(self, now: float, purpose: str) -> Meters:
        policy = self.policy
        meters = [self.meter(demand.limit, self.cost_for(demand, purpose), now) for demand in self.demands]
        if purpose == FIRST_ATTEMPT:
            meters.append(self.meter(policy.idempotency.new_keys, 1, now))
        return Meters(meters, origin=meter_for(policy.origin.limit, 1, now, policy.calendar))

    def meter(self, limit: Limit, cost: int, now: float) -> Meter:
        calendar = self.entitlements.calendar if self.entitlements else self.policy.calendar
        return meter_for(limit, min(cost, limit.largest_hold), now, calendar, self.policy.timeouts.lease)

    def cost_for(self, demand: Demand, purpose: str) -> int:
        """What a request with this purpose takes from the limit. The purposes are listed above."""
        limit = demand.limit
        if purpose in (ORDINARY, FIRST_ATTEMPT):
            return demand.cost
        if self.route.is_action:  # An action that is refused spends nothing.
            return 0
        if limit.unit:  # Units pay for work, and only a rerun does the work again.
            return demand.cost if purpose == RERUN else 0
        if purpose in (RERUN, REPLAY):  # the first attempt has paid the quota
            return 0 if limit.is_quota else demand.cost
        if limit.is_quota:  # a refused request spends only a quota that counts its error code
            return 0 if limit.counts.isdisjoint(self.policy.dialect.codes_of(purpose)) else 1
        return 1  # A refused request counts as one against a limit, whatever the route costs.


RulesFor = tuple[Route, Entitlements | None, Case | None]


class RulesCache(BoundedCache[RulesFor, RouteRules]):
    def __init__(self, policy: Policy) -> None:
        super().__init__(MAX_CACHED)
        self._policy = policy

    def __missing__(self, wanted: RulesFor) -> RouteRules:
        rules = rules_for(self._policy, *wanted)
        return self.keep(wanted, replace(rules, cache=self) if rules.route.cases else rules)


def rules_for(
    policy: Policy, route: Route, entitlements: Entitlements | None, case: Case | None = None
) -> RouteRules:
    """With no `entitlements`, they are the rules for a caller that has no credentials.

    `case` must be one of the route's cases in the caller's environment.
    """
    if entitlements is None and route.anonymous:
        entitlements = anonymous_entitlements(policy, route.anonymous)
    route = route.for_environment(entitlements is not None and entitlements.sandbox)

    # If the body chooses the case, only the route's own demands are known before the body is read.
    known_early = None
    if case:
        if route.cases and route.cases.are_chosen_by_body:
            known_early = {demand.limit.counter for demand in _demands(route, entitlements)}
        route = route.with_case(case)

    demands = list(_demands(route, entitlements))
    by_body = tuple(each for each in demands if _waits_for_body(each.limit, known_early))
    before_body = tuple(each for each in demands if each not in by_body)
    scopes = tuple(filter(None, (route.scope, case.scope if case else None)))
    vendor_cost = _vendor_cost(route, demands)
    fields = _fields_read(route, demands, vendor_cost)
    body = _body_rules(route, entitlements, needs_cap=any(_fields_counted(each.limit) for each in demands))
    refusal = certain_refusal(demands)
    rules = RouteRules(
        policy=policy,
        route=route,
        entitlements=entitlements,
        demands=before_body,
        demands_by_body=by_body,
        varying=_varying(before_body, entitlements),
        scopes=scopes,
        body=body,
        fields=fields,
        vendor_cost=vendor_cost,
        refusal=refusal,
        checks_headers=bool(scopes or route.idempotency == "required" or body or fields or refusal),
        resizes=bool(by_body or fields or known_early is not None) or any(each.sized_by for each in demands),
        has_slots=any(each.limit.is_concurrency for each in demands),
        bills_work=any(
            each.limit.unit or (each.limit.is_quota and not each.limit.counts) for each in demands
        ),
    )
    return replace(rules, once_read=_once_read(rules)) if rules.resizes else rules


def _once_read(rules: RouteRules) -> RouteRules:
    # A meter with a cost of 0 only reads, so each gets at least 1 until the body's cost replaces that.
    demands = tuple(each._replace(cost=each.cost or 1) for each in demands_of(rules))
    return replace(
        rules,
        demands=demands,
        demands_by_body=(),
        varying=_varying(demands, rules.entitlements),
        sized=tuple((place, demand) for place, demand in enumerate(demands) if demand.sized_by),
        _meters={},
    )


def _varying(demands: Iterable[Demand], entitlements: Entitlements | None) -> tuple[tuple[int, Limit], ...]:
    return tuple(
        (place, demand.limit)
        for place, demand in enumerate(demands)
        if not is_counted_for_caller(demand.limit, entitlements)
    )


def rules_of_limits(policy: Policy, limits: Iterable[Limit], cost: int) -> RouteRules:
    """The rules of a plain call such as `gate.take`, which has limits and no route."""
    demands = tuple(Demand(limit, cost) for limit in limits)
    return RouteRules(policy=policy, route=policy.routes.fallback, demands=demands)


def certain_refusal(demands: Iterable[Demand]) -> Refusal | None:
    """If some cost is more than its whole limit, every request gets the first such refusal."""
    return next(filter(None, (never_fitting(each.limit, each.cost) for each in demands)), None)


def demands_of(rules: RouteRules) -> tuple[Demand, ...]:
    return *rules.demands, *rules.demands_by_body


def rides_out(policy: Policy, route: Route) -> bool:
    """Whether the route is served while the store is down."""
    return (route.on_store_down or policy.on_store_down) == "local"


def _demands(route: Route, entitlements: Entitlements | None) -> Iterator[Demand]:
    """What a request takes from the account's limits, then from the route's, then from the quotas.

    A cap of the caller's API key comes after what it narrows, and gets the same demand.
    """
    costs = {cost.unit: cost for cost in route.costs}
    if entitlements is None:
        for_the_route = list(route.limits)
    else:
        for limit in (*entitlements.limits, *_caps_on([MAIN_LIMIT], entitlements)):
            if route.is_action and not limit.unit:  # An action is no request, but its tokens still count.
                continue
            if demand := _demand_on(limit, route.account_cost, costs, per_item=False):
                yield demand
        for_the_route = [*_route_limits(route, entitlements), *_route_quotas(route, entitlements)]
    for limit in for_the_route:
        if demand := _demand_on(limit, route.cost, costs, per_item=route.costs_batch):
            yield demand


def _route_limits(route: Route, entitlements: Entitlements) -> list[Limit]:
    """The plan's value replaces the route's, and the account's own value replaces both."""
    of_plan = entitlements.plan.routes.get(route.name)
    changed = of_plan.limits_for(route.case) if of_plan else {}
    return [entitlements.with_own_value(changed.get(limit.name, limit)) for limit in route.limits]


def _route_quotas(route: Route, entitlements: Entitlements) -> list[Limit]:
    """The quotas that the route names, and those that any route may spend, and then their caps."""
    # A quota with `all_routes` is not spent by Comporta's own routes, by actions or by anonymous callers.
    spends_all_routes = not (route.serves or route.is_action or entitlements.anonymous)
    unnamed = [
        name
        for name, quota in entitlements.quotas.items()
        if quota.unit or (quota.all_routes and spends_all_routes)
    ]
    names = dict.fromkeys([*route.quotas, *unnamed])
    return [*(entitlements.quotas[name] for name in names), *_caps_on(names, entitlements)]


def _caps_on(names: Iterable[str], entitlements: Entitlements) -> list[Limit]:
    return [entitlements.caps[name] for name in names if name in entitlements.caps]


def _demand_on(limit: Limit, requests: int, costs: dict[str, Cost], per_item: bool) -> Demand | None:
    """What a request takes from the limit. None if the limit counts a unit in which the route has no cost.

    `requests` is how many requests this one counts as. With `per_item`, each item of a batch counts instead.
    """
    if limit.counts or limit.statuses or limit.is_concurrency:
        return Demand(limit, 1)  # A request is at most one rejection, one failure or one slot.
    if not limit.unit:
        return Demand(limit, requests, "batch" if per_item else None)
    cost = costs.get(limit.unit)
    if cost is None:
        return None
    if not cost.depends_on_body:
        return Demand(limit, cost.amount or 1)
    # One unit is held at first, so that a spent allowance refuses before the body is read. A sliding or
    # GCRA limit holds nothing until then, because its Retry-After depends on the whole cost.
    return Demand(limit, 0 if limit.is_smoothed else 1, limit.unit)


def is_counted_for_caller(limit: Limit, entitlements: Entitlements | None) -> bool:
    """Whether the limit counts for the caller's own subject: its account, or with no plan its origin."""
    # A shared limit per origin keeps one count across public and private routes. So it cannot use the
    # caller's own subject, which differs between the two.
    if limit.per == ("origin",) and limit.owner == "shared.":
        return False
    return limit.per in (None, ("account",) if entitlements else ("origin",))


def _waits_for_body(limit: Limit, known_early: set[str] | None) -> bool:
    """`known_early` has the counters of the route's own limits, if the body chooses the case."""
    is_added_by_case = known_early is not None and limit.counter not in known_early
    return is_added_by_case or bool(_fields_counted(limit))


def _fields_counted(limit: Limit) -> list[str]:
    """For example, `per = "body.email"` gives ["email"]."""
    in_body = (per for per in limit.per or () if isinstance(per, str) and per.startswith("body."))
    return [per.removeprefix("body.") for per in in_body]


def _vendor_cost(route: Route, demands: list[Demand]) -> Cost | None:
    """If several costs have a vendor, one with `ask_for_usage = false` wins."""
    units = {demand.limit.unit for demand in demands}
    costs = [cost for cost in route.costs if cost.vendor and cost.unit in units]
    return min(costs, key=lambda cost: cost.asks_for_usage, default=None)


def _fields_read(route: Route, demands: list[Demand], vendor_cost: Cost | None) -> tuple[str, ...]:
    fields = [name for demand in demands for name in _fields_counted(demand.limit)]
    sized_units = {demand.sized_by for demand in demands}
    fields += (name for cost in route.costs if cost.unit in sized_units for name in cost.fields)
    if vendor_cost and vendor_cost.vendor:
        fields += vendor_cost.vendor.fields
    if route.cases and route.cases.are_chosen_by_body:
        fields.append(route.cases.chooser.name)
    return tuple(dict.fromkeys(fields))


def _body_rules(route: Route, entitlements: Entitlements | None, needs_cap: bool) -> BodyRules | None:
    """The route's body rules, with the plan's own sizes.

    `needs_cap` is true if a limit counts by a field of the body. The body is read before that limit can
    refuse anyone, so it must have a largest size.
    """
    body = route.body
    of_plan = entitlements.plan.routes.get(route.name) if entitlements else None
    if of_plan and of_plan.max_body is not None:
        body = replace(body or BodyRules(), max_body=of_plan.max_body)
    if of_plan and of_plan.max_items and body and body.batch:
        body = replace(body, batch=replace(body.batch, max_items=of_plan.max_items))
    if needs_cap and (body is None or body.content_cap("") is None):  # No rule bounds its size yet.
        body = replace(body or BodyRules(), max_body=DEFAULT_MAX_JSON)
    return body
