"""The gate of `comporta serve --decide`, which accepts only a policy that it can enforce.

With `--decide`, the gateway sees the head of each request and nothing else. It never sees a body or a
response, it does not learn when a request ends, and it cannot change a request or choose its upstream.
"""

from collections.abc import Iterator

from comporta.errors import PolicyError
from comporta.gate import Gate
from comporta.policy import Policy
from comporta.policy.limits import Limit
from comporta.policy.routes.route import Route


class DecidingGate(Gate):
    """Raises PolicyError for a policy that `--decide` cannot enforce, at the start and at each reload."""

    _only_decides = True

    def _adopt(self, policy: Policy) -> None:
        problems = list(_unenforceable_parts(policy))
        if problems:
            raise PolicyError(
                "--decide sees no bodies and no answers, so it cannot enforce these. Remove them, or"
                " run the gateway with --upstream.\n  " + "\n  ".join(problems)
            )
        super()._adopt(policy)


def _unenforceable_parts(policy: Policy) -> Iterator[str]:
    """Yields a line of the error message for each part of the policy that cannot be enforced."""
    if policy.api_key_places is not None:
        yield "api_keys.also_in: the API key could not be taken out of the request"
    if policy.sandbox and policy.sandbox.upstream:
        yield "sandbox.upstream: the proxy would send sandbox requests to the live API"
    for plan in policy.plans.values():
        features = {feature for limit in plan.limits for feature in _unenforceable_in_limit(limit)}
        if features:
            yield f"the plan {plan.name}: {', '.join(sorted(features))}"
    for name, quota in policy.quotas.items():
        # `counts` lists error codes, which are in the response. A quota that only some routes spend is
        # checked below, with those routes.
        if quota.all_routes and quota.counts:
            yield f"the quota {name}: counts"
    for route in policy.routes.routes:
        features = {
            feature for each in route.with_each_case() for feature in _unenforceable_in_route(each, policy)
        }
        if features:
            yield f"{route.name}: {', '.join(sorted(features))}"


def _unenforceable_in_route(route: Route, policy: Policy) -> Iterator[str]:
    """Yields the name of each of the route's features that needs a body or a response."""
    if route.idempotency == "required":
        yield "required idempotency keys"
    # A plan may give the route a `max_body` of its own, which is a check of the body too.
    settings_of_plans = (plan.routes.get(route.name) for plan in policy.plans.values())
    if route.body or any(settings and settings.max_body for settings in settings_of_plans):
        yield "body checks"
    if route.cases and route.cases.are_chosen_by_body:
        yield "a case chosen by the body"
    for cost in route.costs:
        if cost.settle:  # The final cost is read from the response.
            yield "settle"
        if cost.depends_on_body:
            yield "a cost read from the body"
    quotas = [policy.quotas[name] for name in route.quotas]
    for limit in (*route.limits, *quotas):
        yield from _unenforceable_in_limit(limit)


def _unenforceable_in_limit(limit: Limit) -> Iterator[str]:
    """Yields the name of each of the limit's features that needs more than a request's head."""
    if limit.is_concurrency:  # A slot must be given back when the request ends.
        yield "concurrency"
    if limit.counts or limit.statuses:  # These count responses by their error code or their status.
        yield "counts"
    if limit.per and any(isinstance(per, str) and per.startswith("body.") for per in limit.per):
        yield "a limit per field of the body"
