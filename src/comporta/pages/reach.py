"""Which refusals a policy can bring about."""

from comporta.dialects.body_causes import BODY_CAUSES
from comporta.dialects.causes import CAUSES
from comporta.policy import Policy
from comporta.policy.routes import Route

_OF_IDEMPOTENCY = (
    "request_in_progress idempotency_key_reused outcome_unknown response_not_kept too_many_idempotency_keys"
)


def honours_idempotency(route: Route) -> bool:
    writes = not route.methods or not {"POST", "PATCH"}.isdisjoint(route.methods)
    return writes and not route.public and route.idempotency != "off"


def possible_causes(policy: Policy) -> list[str]:
    """A cause that no condition here names is taken to be possible under any policy."""
    routes = [*policy.routes.routes, policy.routes.fallback]
    guarded = any(not route.public for route in routes)
    limits = [limit for route in routes for limit in route.limits[0]]
    limits += [limit for plan in policy.plans.values() if guarded for limit in plan.limits[0]]
    enforced = {limit.cause for limit in limits if not limit.shadow}
    quotas = [policy.quotas[name][0] for route in routes for name in route.quotas]
    bodies = [route.body[0] for route in routes if route.body]
    zips = [body.zip for body in bodies if body.zip]
    capped = any(body.content_cap("") is not None for body in bodies)

    conditions = {
        "origin_limit": not policy.origin.limit.shadow,
        "origin_denied": policy.origin.allow or policy.origin.deny,
        "account_limit": "account_limit" in enforced,
        "route_limit": "route_limit" in enforced,
        "concurrency_limit": "concurrency_limit" in enforced,
        "unauthenticated account_suspended": guarded,
        "insufficient_scope": any(route.scope for route in routes),
        "units_held": quotas,
        # An account's override may run over the other period.
        "daily_quota monthly_quota": any(not quota.counts for quota in quotas),
        "rejection_quota": any(quota.counts for quota in quotas),
        "cost_never_fits": any(
            max(route.cost, route.account_cost) > 1 or route.costs_batch for route in routes
        ),
        "idempotency_key_required": any(route.idempotency == "required" for route in routes),
        _OF_IDEMPOTENCY: any(map(honours_idempotency, routes)),
        "body_too_large multipart_malformed too_many_fields part_encoded": capped,
        _starting("spool_"): capped,
        "unsupported_encoding": any(body.inspects for body in bodies),
        _starting("json_", "unsupported_charset", "not_an_object", "field_repeated"): any(
            body.batch or body.period for body in bodies
        ),
        _starting("batch_"): any(body.batch for body in bodies),
        _starting("period_"): any(body.period for body in bodies),
        _starting("zip_", "not_a_zip"): zips,
        "zip_ratio_too_high": any(rule.max_ratio for rule in zips),
    }
    ruled_out = {cause for causes, holds in conditions.items() if not holds for cause in causes.split()}
    return [cause for cause in CAUSES if cause not in ruled_out]


def _starting(*prefixes: str) -> str:
    return " ".join(cause for cause in BODY_CAUSES if cause.startswith(prefixes))
