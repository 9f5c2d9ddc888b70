"""Step 3 at its cheapest, for a request that meets only fixed windows of its own account."""

from datetime import tzinfo

from comporta.bounded import BoundedCache
from comporta.engine.admission import Admission
from comporta.engine.figures import LimitHeaders
from comporta.engine.principals import Principal
from comporta.engine.tariffs import Tariff
from comporta.operations import Change, Reply
from comporta.policy import Policy
from comporta.policy.limits import Limit
from comporta.policy.routes import Route

MAX_TERMS = 8192


class Terms:
    """Those of one route and one set of account limits, until a window turns."""

    __slots__ = ("_account", "_headers", "_origin", "ends_at", "starts_at")

    def __init__(self, policy: Policy, origin: Tariff, account: Tariff) -> None:
        self._origin, self._account = origin, account
        self._headers = LimitHeaders(policy.dialect, account.meters)
        self.starts_at = origin.meters[0].second
        self.ends_at = min(meter.resets_at for meter in (*origin.meters, *account.meters))

    def change(self, origin: str | None, principal: Principal) -> Change:
        operations = self._origin.charge(origin, []) if origin else []
        self._account.charge(principal.subject, operations)
        if principal.guard:
            operations.append(principal.guard)
        return Change(operations, 1 if origin else 0)

    def admits(self, admission: Admission, principal: Principal, reply: Reply) -> bool:
        seen = reply.seen
        if not reply.applied or (principal.guard and seen[-1] != principal.guard.ceiling):
            return False
        account = self._account
        first = len(seen) - len(account.room) - (principal.guard is not None)
        admission.meters, admission.limit_headers = account.meters, self._headers
        admission.remaining = account.remaining(seen[first:])
        return True


class OrdinaryRequests:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._terms: BoundedCache[tuple[Route, tuple[Limit, ...], tzinfo], Terms | None] = BoundedCache(
            MAX_TERMS
        )

    def terms(self, admission: Admission, principal: Principal, now: float) -> Terms | None:
        """None if the request needs more than a tariff."""
        route, request = admission.route, admission.request
        if principal.suspended or b"idempotency-key" in request.headers:
            return None
        if route.scope and route.scope not in principal.caller.scopes:
            return None
        kind = route, principal.limits, principal.zone
        try:
            terms = self._terms[kind]
            if terms is None or terms.starts_at <= now < terms.ends_at:
                return terms
        except KeyError:
            pass
        return self._terms.keep(kind, self._work_out(route, principal, now))

    def _work_out(self, route: Route, principal: Principal, now: float) -> Terms | None:
        policy, own = self._policy, route.limits[principal.caller.sandbox]
        if route.quotas or route.body or route.idempotency == "required":
            return None
        origin = [(policy.origin.limit, 1)]
        account = [(limit, route.account_cost) for limit in principal.limits] + [
            (limit, route.cost) for limit in own
        ]
        if not Tariff.covers(origin + account) or any(limit.per != ("account",) for limit in own):
            return None
        return Terms(policy, Tariff(origin, now, policy.timezone), Tariff(account, now, principal.zone))
