"""The count of an origin.

One with requests to spare is counted in the same trip as its account. Any other is counted here.
"""

from msgspec import structs

from comporta.engine.deciding.decisions import Background, Decision, Meters, decide
from comporta.engine.deciding.plans import plan_for
from comporta.engine.origin.addresses import Origin
from comporta.engine.request import Refusal
from comporta.flow import Flow
from comporta.policy import Policy


class OriginRefused(Refusal):
    def __init__(self, decision: Decision, refusal: Refusal, shared: bool = False) -> None:
        self.cause, self.retry_after, self.figures = refusal.cause, refusal.retry_after, refusal.figures
        self.decision, self.shared = decision, refusal if shared else None


class OriginLimit:
    def __init__(self, policy: Policy, background: Background) -> None:
        self._limit, self._plan = policy.origin.limit, plan_for(policy, policy.routes.fallback, None)
        self._background = background
        self._meters: Meters | None = None
        self._refusal: tuple[int, Refusal] | None = None

    def count(self, origin: Origin, now: float) -> Flow[Decision]:
        if origin.denied:
            raise Refusal("origin_denied")
        if origin.unlimited:
            return Decision(True, now, [], ())
        last, meters = origin.spent, self._meters
        if last and not last.allowed and int(last.at) == int(now) and self._limit.algorithm == "fixed":
            # Its figures hold for the second, and for every origin, so a flood never reaches the store.
            if (shared := self._refusal) is None or shared[0] != int(now):
                shared = self._refusal = int(now), last.refusal()
            raise OriginRefused(last, shared[1], shared=True)
        if meters is None or not meters.starts_at <= now < meters.ends_at:
            meters = self._meters = Meters([self._plan.meter(self._limit, 1, now)])
        decision = yield from decide(meters, [origin.subject], now, self._background)
        decision = structs.replace(decision, origin=next(iter(decision.readings), None))
        origin.spent = decision if decision.origin and not decision.origin.remaining else None
        if not decision.allowed:
            raise OriginRefused(decision, decision.refusal())
        return decision

    def note_spent(self, origin: Origin, decision: Decision) -> None:
        assert decision.origin
        origin.spent = Decision(
            not decision.origin.wait or self._limit.shadow, decision.at, [], (), decision.origin
        )
