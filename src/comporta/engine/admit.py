"""The order of checks."""

import logging
import time
from collections.abc import Callable, Mapping
from functools import partial

from msgspec import structs

from comporta.bodies import Spool
from comporta.engine import cors
from comporta.engine.admission import Admission, Answer
from comporta.engine.authentication import Authenticator, Credentials, are_absent
from comporta.engine.claims import Claim
from comporta.engine.decisions import Background, Decision, Meters, decide
from comporta.engine.exchange import Exchange
from comporta.engine.hooks import Hooks
from comporta.engine.identifying import Identify, identity_of
from comporta.engine.origin_limit import OriginLimit
from comporta.engine.origins import Origins
from comporta.engine.plans import ORDINARY, REPLAY, RoutePlan, RoutePlans
from comporta.engine.principals import Principal, anonymous_entitlements
from comporta.engine.request import Refusal, Request
from comporta.engine.request_body import check_declared_body
from comporta.engine.reservations import Reservation
from comporta.engine.routing import find_route
from comporta.engine.subjects import own_subject, subject_of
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
        background: Background,
        spool: Spool,
        hooks: Hooks,
        served: Mapping[str, Responder],
    ) -> None:
        self.policy, self.now = policy, store.now
        self._store, self._background, self._spool = store, background, spool
        self._hooks, self._served = hooks, served
        self.origins, self._origin_limit = Origins(policy.origin, hooks.report_proxy), OriginLimit(policy)
        self.authenticator, self._plans = Authenticator(policy), RoutePlans(policy)
        self._outage_logged_at = -1e9

    def admit(self, request: Request, identify: Identify | None) -> Flow[Admission]:
        policy, hooks, origin_limit = self.policy, self._hooks, self._origin_limit
        origin, match = self.origins.of(request), find_route(policy.routes, request)
        route, arguments = match or (policy.routes.fallback, [])
        known = policy, self.now, hooks.refused, request, origin, route, arguments
        principal = plan = decision = claim = counted = None
        try:
            if route.exempt:
                return (yield from self._serve(Admission(*known)))
            if not self._store.ready:
                yield PING
            now = self.now()

            # 1. The origin. While it has requests to spare and its caller is known, it travels with step 3.
            if origin.denied:
                raise Refusal("origin_denied")
            preflight = request.method == "OPTIONS" and request.is_preflight
            if preflight or not match or origin.spent or policy.origin.limit.shadow:
                decision = counted = yield from origin_limit.count(origin, now)
                if not counted.allowed:
                    raise counted.refusal()
                hooks.report_shadows(Admission(*known), counted)
                if not match:
                    raise Refusal("ambiguous_path")
                if preflight:
                    return _answer_preflight(Admission(*known, None, None, counted))

            # 2. Authentication.
            credentials: Credentials = None
            if not route.public:
                credentials = (yield from identity_of(request, identify)) if identify else request.secret
                principal = self.authenticator.recall(credentials, now)
            visitor = (
                anonymous_entitlements(policy, route.anonymous)
                if route.anonymous and are_absent(credentials)
                else None
            )

            while True:
                if principal is None and not (route.public or visitor):
                    if counted is None:
                        decision = counted = yield from origin_limit.count(origin, now)
                        if not counted.allowed:
                            raise counted.refusal()
                    principal = yield from self.authenticator.look_up(credentials, now)

                # 3 and 4. Request limits, idempotency and quotas, as one decision.
                plan = self._plans[route, principal.entitlements if principal else visitor]
                refusal = None
                if (
                    plan.checks_headers
                    or b"idempotency-key" in request.headers
                    or (principal and principal.suspended)
                ):
                    refusal, claim = _check_headers(request, plan, principal, claim)
                meters = plan.meters_at(
                    now, refusal.cause if refusal else claim.purpose if claim else ORDINARY
                )
                subjects = [principal.subject if principal else own_subject(plan, None, origin)] * len(
                    meters.all
                )
                if plan.varying:
                    meters, subjects, refusal = _counted_for(
                        Admission(*known, principal, plan), meters, subjects, refusal
                    )
                decision = yield from decide(
                    meters,
                    subjects,
                    now,
                    self._background,
                    origin.subject if counted is None and not origin.unlimited else None,
                    principal.guard if principal else None,
                    claim.conditions(now) if claim and not refusal else (),
                )
                if counted is not None:
                    decision = structs.replace(decision, origin=counted.origin)
                elif decision.origin and not decision.origin.remaining:
                    origin.spent = Decision(not decision.origin.wait, now, [], (), decision.origin)
                counted = decision
                if decision.outdated:
                    principal = None
                elif refusal or not (claim and decision.seen) or claim.read(decision.seen, now):
                    break
            if not decision.allowed:
                raise decision.refusal()

            admission = Admission(
                *known, principal, plan, decision, not refusal, claim.key_as_sent if claim else None
            )
            if meters.shadows:
                hooks.report_shadows(admission, decision)

            # 5. The body, the application and settling.
            if meters.holds or claim or plan.body or route.costs:
                admission = self._with_exchange(admission, decision, None if refusal else claim)
            if refusal:
                return (yield from _refuse_admitted(admission, refusal))
            for hook in hooks.admitted:
                hook(admission)
            return (yield from self._serve(admission)) if route.serves else admission
        except Refusal as error:
            refusal = error
        except StoreUnavailable as error:
            refusal = self._outage(error)
        admission = Admission(*known, principal, plan, decision, False, claim.key_as_sent if claim else None)
        return structs.replace(admission, answer=admission.refuse(refusal))

    def _with_exchange(self, admission: Admission, decision: Decision, claim: Claim | None) -> Admission:
        on_used = partial(self._hooks.report_use, admission.principal) if admission.principal else None
        admission = structs.replace(
            admission, reservation=Reservation(decision, self._background, self.now, on_used)
        )
        return structs.replace(
            admission, exchange=Exchange(admission, claim, self._background, self._spool, self._hooks)
        )

    def _serve(self, admission: Admission) -> Flow[Admission]:
        if not admission.route.serves:
            return admission
        if admission.exchange:
            yield from admission.exchange.not_run()
        try:
            answer = yield from self._served[admission.route.serves](admission, self.now())
        except StoreUnavailable as error:
            answer = admission.refuse(self._outage(error))
        return structs.replace(admission, answer=answer, exchange=None)

    def _outage(self, error: StoreUnavailable) -> Refusal:
        if time.monotonic() - self._outage_logged_at > _LOG_OUTAGE_AFTER:
            self._outage_logged_at = time.monotonic()
            _log.error("Requests get 503 because the store cannot answer: %s", error)
        return Refusal("store_unavailable")


def _answer_preflight(admission: Admission) -> Admission:
    headers = cors.preflight_headers(admission.policy, admission.request)
    return structs.replace(admission, answer=admission.respond(204, headers)) if headers else admission


def _check_headers(
    request: Request, plan: RoutePlan, principal: Principal | None, claim: Claim | None
) -> tuple[Refusal | None, Claim | None]:
    """Whatever the headers alone can refuse. Such a request takes step 3 only."""
    route = plan.route
    try:
        if principal:
            if principal.suspended:
                raise Refusal("account_suspended")
            if route.scope and route.scope not in principal.caller.scopes:
                raise Refusal("insufficient_scope", scope=route.scope)
            if request.method in ("POST", "PATCH") and route.idempotency != "off":
                if (given := request.single(b"idempotency-key")) is not None:
                    claim = claim or Claim(plan, principal, request, given)
                elif route.idempotency == "required":
                    raise Refusal("idempotency_key_required")
        if plan.body or plan.fields or claim:
            check_declared_body(request, plan)
    except Refusal as refusal:
        return refusal, claim
    # A plan's own refusal is shared, so it is never raised: that would tie requests to its traceback.
    return None if claim and claim.purpose == REPLAY else plan.refusal, claim


def _counted_for(
    context: Admission, meters: Meters, subjects: list[str], refusal: Refusal | None
) -> tuple[Meters, list[str], Refusal | None]:
    """Gives each limit with a `per` its subject, and leaves out those that do not apply."""
    assert context.plan
    own = own_subject(context.plan, context.principal, context.origin)
    for place, limit in context.plan.varying:
        try:
            subjects[place] = subject_of(limit, context, own) or ""
        except Refusal as error:
            subjects[place], refusal = "", refusal or error
    if "" in subjects:
        meters, subjects = meters.only(tuple(map(bool, subjects))), list(filter(None, subjects))
    return meters, subjects, refusal


def _refuse_admitted(admission: Admission, refusal: Refusal) -> Flow[Admission]:
    if admission.exchange:
        yield from admission.exchange.not_run(refusal)
    return structs.replace(admission, answer=admission.refuse(refusal), exchange=None)
