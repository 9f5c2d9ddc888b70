"""The order of checks."""

import logging
import time
from collections.abc import Callable, Mapping

from comporta.bodies import Spool
from comporta.engine import cors
from comporta.engine.admission import Admission, Answer
from comporta.engine.charges import Charges
from comporta.engine.exchange import Exchange
from comporta.engine.hooks import Hooks
from comporta.engine.meters import Bill
from comporta.engine.ordinary import OrdinaryRequests
from comporta.engine.origins import Origins
from comporta.engine.principals import Callers, Identify
from comporta.engine.request import Refusal, Request
from comporta.engine.routing import find_route
from comporta.engine.settlement import Leases, Settlement
from comporta.errors import StoreUnavailable
from comporta.flow import Flow
from comporta.policy import Policy
from comporta.stores.base import PING, Store

Responder = Callable[[Admission, float], Flow[Answer]]

_log = logging.getLogger("comporta")
_LOG_OUTAGE_AFTER = 10


class Engine:
    """One policy at work. A reload makes a new one, and requests in flight finish under the old."""

    def __init__(
        self,
        policy: Policy,
        store: Store,
        leases: Leases,
        spool: Spool,
        hooks: Hooks,
        served: Mapping[str, Responder],
    ) -> None:
        self.policy, self.now = policy, store.now
        self._store, self._leases, self._spool = store, leases, spool
        self._hooks, self._served = hooks, served
        self._origins, self._callers = Origins(policy.origin), Callers(policy)
        self._ordinary = OrdinaryRequests(policy)
        self._outage_logged_at = -1e9

    def admit(self, request: Request, identify: Identify | None) -> Flow[Admission]:
        policy, origin = self.policy, self._origins.of(request)
        match = find_route(policy.routes, request)
        route, arguments = match or (policy.routes.fallback, [])
        admission = Admission(policy, self._hooks, request, origin, route, arguments, self.now)
        try:
            if not route.exempt:
                if not self._store.ready:
                    yield PING
                now = self.now()

                # 1. The origin. Where no API key has to be looked up, it travels with step 3.
                if origin.denied or origin.spent:
                    self._screen(admission, now)
                principal = None if route.public or identify else self._callers.recall(request, now)
                preflight = request.method == "OPTIONS" and request.is_preflight
                uncounted = not origin.unlimited
                if not (principal or route.public) or not match or preflight or policy.origin.limit.shadow:
                    yield from self._count_origin(admission, now)
                    uncounted = False
                    if not match:
                        raise Refusal("ambiguous_path")
                    if preflight:
                        if headers := cors.preflight_headers(policy, request):
                            admission.answer = admission.respond(204, headers)
                        return admission

                while True:
                    # 2. Authentication.
                    if principal is None and not route.public:
                        principal = yield from self._callers.authenticate(request, identify, now)
                    admission.principal, reply = principal, None

                    # 3 and 4. Request limits, idempotency and quotas, as one decision.
                    if principal and (ordinary := self._ordinary.terms(admission, principal, now)):
                        reply = yield ordinary.change(origin.subject if uncounted else None, principal)
                        if ordinary.admits(admission, principal, reply):
                            break
                    charges = Charges(admission, self._leases)
                    if (yield from charges.take(now, uncounted, reply)):
                        # 5. The body, the application and settling.
                        yield from self._open_exchange(admission, charges)
                        break
                    principal, uncounted = None, False  # the account has changed since it was read

                for hook in self._hooks.admitted:
                    hook(admission)
            if route.serves:
                if admission.exchange:
                    yield from admission.exchange.settlement.not_run()
                admission.answer = yield from self._served[route.serves](admission, self.now())
        except Refusal as refusal:
            admission.answer = admission.refuse(refusal)
        except StoreUnavailable as error:
            self._log_outage(error)
            admission.answer = admission.refuse(Refusal("store_unavailable"))
        return admission

    def _screen(self, admission: Admission, now: float) -> None:
        """Refuse what the store need not be asked about."""
        origin = admission.origin
        if origin.denied:
            raise Refusal("origin_denied")
        if spent := origin.spent:
            if spent[0] == int(now):  # within one second the figures cannot change
                admission.meters = [spent[1]]
                raise spent[1].refusal()
            origin.spent = None

    def _count_origin(self, admission: Admission, now: float) -> Flow[None]:
        if not admission.origin.unlimited:
            bill = Bill(now, self.policy.timezone)
            meter = bill.add(self.policy.origin.limit, admission.origin.subject, 1)
            yield from bill.decide()
            admission.judge_origin(meter, now)

    def _open_exchange(self, admission: Admission, charges: Charges) -> Flow[None]:
        if charges.leased or charges.claim or admission.route.body:
            settlement = Settlement(admission, self._leases, charges.leased, charges.claim, self.now)
            if charges.refusal:
                yield from settlement.not_run(self.policy.dialect.codes_of(charges.refusal.cause))
            else:
                admission.exchange = Exchange(admission, settlement, charges, self._spool)
        if charges.refusal:
            raise charges.refusal

    def _log_outage(self, error: StoreUnavailable) -> None:
        if time.monotonic() - self._outage_logged_at > _LOG_OUTAGE_AFTER:
            self._outage_logged_at = time.monotonic()
            _log.error("Requests get 503 because the store cannot answer: %s", error)
