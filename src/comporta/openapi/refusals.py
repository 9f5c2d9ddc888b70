"""The refusals that a well-formed request to a route can meet."""

from collections.abc import Iterator

from comporta.bodies import BodyRules
from comporta.policy import Policy
from comporta.policy.routes import Route


def honours_idempotency_keys(route: Route, method: str) -> bool:
    return method in ("POST", "PATCH") and not route.public and route.idempotency != "off"


def causes_of(policy: Policy, route: Route, method: str) -> list[str]:
    """One cause for each code at least. A policy may give a cause a code of its own."""
    causes = ["origin_limit", "store_unavailable"]
    if policy.origin.allow or policy.origin.deny:
        causes.append("origin_denied")
    limits = list(route.limits[0])
    if not route.public:
        causes += ("unauthenticated", "account_suspended")
        limits += (limit for plan in policy.plans.values() for limit in plan.limits[0])
    if route.scope:
        causes.append("insufficient_scope")
    causes += (limit.cause for limit in limits if not limit.shadow)
    causes += _of_quotas(policy, route)
    if route.costs_batch or route.cost > 1 or route.account_cost > 1:
        causes.append("cost_never_fits")
    if honours_idempotency_keys(route, method):
        causes += _of_idempotency(route)
    if route.body:
        causes += _of_body(route.body[0])
    return causes


def _of_quotas(policy: Policy, route: Route) -> Iterator[str]:
    for name in route.quotas:
        yield "units_held"
        variants = [policy.quotas[name], *(plan.quotas.get(name, ()) for plan in policy.plans.values())]
        for quota in (quota for both in variants for quota in both):
            by_period = "daily_quota" if quota.rate.span.unit == "day" else "monthly_quota"
            yield "rejection_quota" if quota.counts else by_period


def _of_idempotency(route: Route) -> Iterator[str]:
    yield from ("invalid_header", "request_in_progress", "idempotency_key_reused", "response_not_kept")
    yield from ("too_many_idempotency_keys", "caller_too_slow")
    if route.idempotency == "required":
        yield "idempotency_key_required"
    if route.on_unknown != "rerun":
        yield "outcome_unknown"


def _of_body(rules: BodyRules) -> Iterator[str]:
    yield from ("body_too_large", "incomplete_body", "caller_too_slow", "spool_full")
    if rules.inspects:
        yield "unsupported_encoding"
    if rules.zip:
        yield from ("zip_too_many_files", "zip_damaged")
    if rules.batch:
        yield from ("batch_too_large", "batch_not_a_list")
    if rules.period:
        yield from ("period_too_long", "period_unreadable")
