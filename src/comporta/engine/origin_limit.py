"""Step 1: the count of an origin.

One with requests to spare is counted in the same trip as its account. Any other is counted here.
"""

from msgspec import structs

from comporta.engine.decisions import Decision, Meters, decide
from comporta.engine.origins import Origin
from comporta.engine.plans import plan_for
from comporta.flow import Flow
from comporta.policy import Policy


class OriginLimit:
    def __init__(self, policy: Policy) -> None:
        self._limit, self._plan = policy.origin.limit, plan_for(policy, policy.routes.fallback, None)
        self._meters: Meters | None = None

    def count(self, origin: Origin, now: float) -> Flow[Decision]:
        if origin.unlimited:
            return Decision(True, now, [], ())
        last, meters = origin.spent, self._meters
        if (
            last is not None
            and not last.allowed
            and int(last.at) == int(now)
            and self._limit.algorithm == "fixed"
        ):
            return last  # within one second its figures cannot change, so a flood never reaches the store
        if meters is None or not meters.starts_at <= now < meters.ends_at:
            meters = self._meters = Meters([self._plan.meter(self._limit, 1, now)])
        decision = yield from decide(meters, [origin.subject], now)
        decision = structs.replace(decision, origin=next(iter(decision.readings), None))
        origin.spent = decision if decision.origin and not decision.origin.remaining else None
        return decision
