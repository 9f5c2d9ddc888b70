"""Changes what a request has reserved, once its body shows how much it needs."""

from comporta.engine.context import Context
from comporta.engine.exchange.whole_body import WholeBody
from comporta.engine.limits.route_rules import RouteRules, demands_of
from comporta.engine.limits.verdicts import Verdict, never_fitting
from comporta.engine.request import Refusal
from comporta.engine.subjects import for_method, subject_for
from comporta.policy.calendar import FINAL_AFTER
from comporta.stores.flows import Flow


def resize(context: Context, body: WholeBody, purpose: str) -> Flow[Verdict]:
    """Raises a Refusal if the request no longer fits."""
    rules, reservation, now = context.rules, context.reservation, context.now()
    assert rules and reservation and context.verdict
    began_at = context.verdict.at
    if now >= began_at + FINAL_AFTER:  # No period can have become final sooner.
        _require_known_credits(rules, began_at, now)

    costs = {}
    for demand in demands_of(rules):
        cost = costs[demand.limit.counter] = body.cost_of(demand)
        if refusal := never_fitting(demand.limit, cost):
            raise refusal

    # These limits were not in the first decision, because the body gives their subject or their case.
    added = []
    for demand in rules.demands_by_body:
        limit = for_method(demand.limit, context.request.method)
        if subject := subject_for(limit, context, body.facts.fields):
            cost = rules.cost_for(demand._replace(cost=costs[limit.counter]), purpose)
            # A quota's ceiling was worked out for the period in which the request began, so it counts there.
            added.append((rules.meter(limit, cost, began_at).current(now), subject))

    verdict = yield from reservation.resize(costs, added)
    if not verdict.allowed:
        raise verdict.refusal()
    return verdict


def _require_known_credits(rules: RouteRules, began_at: float, now: float) -> None:
    """Refuses a request whose body took so long that a period with credits has become final.

    The request would count in a later period, with credits that the earlier one may have spent.
    """
    for demand in demands_of(rules):
        if demand.limit.extra > demand.limit.overage:
            meter = rules.meter(demand.limit, 0, began_at)
            if meter.current(now) is not meter:
                raise Refusal("caller_too_slow")
