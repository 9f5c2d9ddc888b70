"""Step 3 at its cheapest, for a request that meets only fixed windows of its own account."""

from datetime import tzinfo

from comporta.engine.admission import Admission
from comporta.engine.callers import Standing
from comporta.engine.tariffs import Tariff
from comporta.operations import Change, Reply
from comporta.policy import Policy
from comporta.policy.limits import Limit
from comporta.policy.routes import Route


class Terms:
    """Those of one route and one set of account limits, during one second."""

    __slots__ = ("_account", "_headers", "_origin")

    def __init__(self, policy: Policy, origin: Tariff, account: Tariff) -> None:
        self._origin, self._account = origin, account
        self._headers = policy.dialect.limit_headers(account.meters)

    def change(self, origin: str | None, standing: Standing) -> Change:
        operations = self._origin.charge(origin, []) if origin else []
        self._account.charge(standing.subject, operations)
        if standing.guard:
            operations.append(standing.guard)
        return Change(operations, 1 if origin else 0)

    def admits(self, admission: Admission, standing: Standing, reply: Reply) -> bool:
        seen = reply.seen
        if not reply.applied or (standing.guard and seen[-1] != standing.guard.ceiling):
            return False
        account = self._account
        first = len(seen) - len(account.room) - (standing.guard is not None)
        admission.meters = account.meters
        admission.remaining = remaining = account.remaining(seen[first:])
        admission.limit_headers = self._headers(remaining)
        return True


class OrdinaryRequests:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._second = policy, 0
        self._terms: dict[tuple[Route, tuple[Limit, ...], tzinfo, int], Terms | None] = {}

    def terms(self, admission: Admission, standing: Standing, now: float) -> Terms | None:
        """None if the request needs more than a tariff."""
        route, request = admission.route, admission.request
        if standing.suspended or b"idempotency-key" in request.headers:
            return None
        if route.scope and route.scope not in standing.caller.scopes:
            return None
        second = int(now)
        if second != self._second:
            self._terms, self._second = {}, second
        terms, kind = self._terms, (route, standing.limits, standing.zone, second)
        try:
            return terms[kind]
        except KeyError:
            return terms.setdefault(kind, self._work_out(route, standing, now))

    def _work_out(self, route: Route, standing: Standing, now: float) -> Terms | None:
        policy, own = self._policy, route.limits[standing.caller.sandbox]
        if route.quotas or route.body or route.idempotency == "required":
            return None
        origin = [(policy.origin.limit, 1)]
        account = [(limit, route.account_cost) for limit in standing.limits] + [
            (limit, route.cost) for limit in own
        ]
        if not Tariff.covers(origin + account) or any(limit.per != ("account",) for limit in own):
            return None
        return Terms(policy, Tariff(origin, now, policy.timezone), Tariff(account, now, standing.zone))
