"""The order of checks. `Engine.admit` is the place to start reading."""

import logging
import time
from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from comporta.accounts.bookkeeping import close_books
from comporta.accounts.principals import Principal
from comporta.bodies import Spool
from comporta.engine import cors
from comporta.engine.action_request import ActionRequest, origin_of_actions
from comporta.engine.admission import Admission, Answer
from comporta.engine.auth.authentication import Authenticator, Credentials, are_absent
from comporta.engine.auth.identifying import Identify, identity_of
from comporta.engine.auth.secret_places import take_secret
from comporta.engine.auth.unidentified import look_up_or_pass, repeated_credentials
from comporta.engine.charging import what_to_decide
from comporta.engine.choosing import rules_by_head
from comporta.engine.exchange.mcp_calls import may_be_small_call
from comporta.engine.exchange.whole_body import WholeBody
from comporta.engine.hooks import Hooks
from comporta.engine.idempotency.claims import Claim
from comporta.engine.limits.decisions import Background, decide
from comporta.engine.limits.reservations import Reservation
from comporta.engine.limits.route_rules import RulesCache
from comporta.engine.limits.verdicts import Verdict
from comporta.engine.origin.addresses import Origins
from comporta.engine.origin.origin_limit import OriginLimit, OriginRefused
from comporta.engine.request import Refusal, Request
from comporta.engine.routing import find_route
from comporta.engine.small_bodies import SmallBodies
from comporta.errors import StoreUnavailable
from comporta.policy import Policy
from comporta.stores.base import PING, Store
from comporta.stores.flows import Flow

if TYPE_CHECKING:
    from comporta.engine.auth.jwt_verifier import TokenVerifier

Responder = Callable[[Admission, float], Flow[Answer]]
"""Writes the answer of a route that Comporta serves itself, such as the usage path."""

_log = logging.getLogger("comporta")
_LOG_OUTAGE_AFTER = 10  # the fewest seconds between two log lines about an outage
_CALLERS_PAGES = ("docs", "error_entry")  # the values of `Route.serves` that a refusal links to


class Engine:
    """One policy at work. A reload makes a new engine, and running requests finish under the old one."""

    def __init__(
        self,
        policy: Policy,
        store: Store,
        background: Background,
        spool: Spool,
        hooks: Hooks,
        served: Mapping[str, Responder],
        verifier: "TokenVerifier | None" = None,
    ) -> None:
        self.policy, self.now, self.store = policy, store.now, store
        self.background, self.spool, self.hooks = background, spool, hooks
        self.served, self.verifier = served, verifier
        self.origins = Origins(policy.origin, hooks.report_proxy)
        self.origin_limit = OriginLimit(policy, background)
        self._origin_of_actions = origin_of_actions(policy)
        self.authenticator = Authenticator(policy, verifier, self.close_books_later)
        self.rules = RulesCache(policy)
        self._small_bodies = SmallBodies(spool)
        self._outage_logged_at = -inf

    def admit(self, request: Request, identify: Identify | None) -> Flow[Admission]:
        """If the admission has an `answer`, the edge sends that. Otherwise it calls the application."""
        admission = self.find_origin_and_route(request)
        try:
            if admission.route.exempt:
                return (yield from self._serve(admission))
            if not self.store.ready:
                yield PING  # All times come from the store's clock, which the first reply brings.
            now = self.now()

            if self._must_count_origin_alone(admission):
                yield from self._count_origin_alone(admission, now)
                if request.is_preflight:
                    return _answer_preflight(admission)

            credentials: Credentials = None
            if identify and not admission.route.public:
                credentials = admission.identity = yield from identity_of(request, identify)
            elif not admission.route.public:
                credentials = request.secret
            refusal = yield from self._authenticate_and_decide(admission, credentials, now)
            if refusal:
                return (yield from _refuse_after_counting(admission, refusal))

            self._let_in(admission)
            return (yield from self._serve(admission)) if admission.route.serves else admission
        except Refusal as refusal:
            return (yield from self._refuse(admission, refusal))
        except StoreUnavailable as error:
            admission.verdict = None
            return (yield from self.without_store(admission, identify, error))

    def admit_action(self, request: ActionRequest) -> Flow[tuple[Admission, Refusal | None]]:
        """Decides an action as `admit` does a request. It reports no refusal, since the action may wait."""
        admission = self.start_action(request)
        try:
            if not self.store.ready:
                yield PING
            if refusal := (yield from self._authenticate_and_decide(admission, request.account, self.now())):
                admission.close()
                return admission, refusal
            self._let_in(admission)
            return admission, None
        except Refusal as refusal:
            return admission, refusal
        except StoreUnavailable as error:
            admission.verdict = None
            return (yield from self.action_without_store(admission, request, error))

    def start_action(self, request: ActionRequest) -> Admission:
        return Admission(
            self.policy, self.now, self.hooks.refused, request, self._origin_of_actions, request.route, []
        )

    def find_origin_and_route(self, request: Request) -> Admission:
        """Starts an admission. It also takes an API key out of any other place that the policy allows."""
        policy, origin = self.policy, self.origins.of(request)
        match = find_route(policy.routes, request)
        is_ambiguous = not match  # The application could take the request for either of two routes.
        route, arguments = match or (policy.routes.fallback, [])
        if policy.api_key_places:
            take_secret(request, policy.api_key_places, route.public)
        return Admission(
            policy, self.now, self.hooks.refused, request, origin, route, arguments, is_ambiguous
        )

    def _must_count_origin_alone(self, admission: Admission) -> bool:
        """Whether the origin's limit needs a decision of its own, before the caller is looked at.

        Usually the origin is counted in the same trip as the account. That does not suit a request that is
        likely to end before the account matters, nor a shadow limit, which must not stop the rest.
        """
        origin, request = admission.origin, admission.request
        return bool(
            origin.denied
            or origin.spent  # Its last verdict left it no request to spare.
            or admission.is_ambiguous
            or self.policy.origin.limit.shadow
            or (request.method == "OPTIONS" and request.is_preflight)
        )

    def _count_origin_alone(self, admission: Admission, now: float) -> Flow[None]:
        admission.verdict = yield from self.origin_limit.count(admission.origin, now)
        self.hooks.report_shadows(admission, admission.verdict)
        if admission.is_ambiguous:
            raise Refusal("ambiguous_path")

    def _authenticate_and_decide(
        self, admission: Admission, credentials: Credentials, now: float
    ) -> Flow[Refusal | None]:
        """Takes the request's limits, its quotas and its idempotency key in one all-or-nothing change.

        A refusal that takes nothing from the caller's limits, such as a 429, is raised. A refusal for the
        request's headers, such as a missing scope, is returned, because that request has still been counted.
        """
        request, route, origin = admission.request, admission.route, admission.origin
        # `recall` looks only in this worker's memory. If it finds nobody, the loop asks the store.
        principal = None if route.public else self.authenticator.recall(credentials, now)
        claim: Claim | None = None
        body: WholeBody | None = None
        has_peeked = False
        while True:  # It goes round again if the account or the idempotency key was not as assumed.
            if not (principal or route.public or _is_visitor(admission, credentials)):
                # What an earlier round worked out was for a caller that may now have other terms, or none.
                claim = body = admission.idempotency_key = None
                principal = yield from self._look_up_caller(admission, credentials, now)
            rules = self.rules[route, principal.entitlements if principal else None, None]
            if route.cases:
                rules = rules_by_head(rules, request)
            elif type(request) is ActionRequest:
                rules = request.with_own_costs(rules)
            admission.rules, admission.principal = rules, principal

            if principal and (rules.resizes or b"idempotency-key" in request.headers):
                if not has_peeked:
                    has_peeked = True
                    admission.small_body = yield from self._small_bodies.peek(request, principal, rules, now)
                body = yield from self._small_bodies.check(admission, rules)
                # Both steps may wait for long, and a lease that is dated from before them could have lapsed.
                began_at, now = now, self.now()
                if began_at < principal.until <= now:  # Its terms have ended meanwhile.
                    principal = admission.principal = None
                    continue

            meters, subjects, claim, claiming, refusal = what_to_decide(admission, rules, claim, body, now)
            if refusal and body:
                # A bad request must not spend what its body asks for, such as a whole batch. So we start
                # again as if the body were still unread.
                claim = body = admission.small_body = None
                continue
            origin_verdict = admission.verdict  # There is one if the origin has been counted already.
            uncounted_origin = "" if origin_verdict or origin.unlimited else origin.subject
            verdict = admission.verdict = yield from decide(
                meters,
                subjects,
                now,
                self.background,
                principal,
                claiming,
                uncounted_origin,
                origin_verdict.origin if origin_verdict else None,
                durable=claim is not None and claim.has_started,
            )
            if verdict.outdated:  # The account has changed since this worker read it.
                principal = admission.principal = None
            elif not (claim and verdict.seen) or claim.read(verdict.seen, now):
                break  # No idempotency key was checked, or it was as the claim assumed.

        if verdict.origin and not verdict.origin.remaining:
            self.origin_limit.note_spent(origin, verdict)
        if not verdict.allowed:
            if has_peeked and principal:
                self._small_bodies.note_refusal(principal, now)
            raise verdict.refusal()
        admission.admitted = refusal is None
        if meters.shadows:
            self.hooks.report_shadows(admission, verdict)
        # A request needs an exchange only if its body must be checked, or something settled after it.
        if meters.holds or claim or rules.body or rules.resizes or rules.route.costs:
            admission.reservation = Reservation(verdict, self.background, self.now, principal, self.hooks)
            admission.start_exchange(self.background, self.spool, self.hooks, claim, body)
        return refusal

    def _look_up_caller(
        self, admission: Admission, credentials: Credentials, now: float
    ) -> Flow[Principal | None]:
        """The origin is counted first, so that guessing API keys is limited too.

        Returns None for wrong credentials, if the route leaves those to the application.
        """
        if admission.verdict is None:
            admission.verdict = yield from self.origin_limit.count(admission.origin, now)
        if admission.route.passes_unidentified:
            return (yield from look_up_or_pass(self.authenticator, credentials, admission.request, now))
        return (yield from self.authenticator.look_up(credentials, now))

    def _let_in(self, admission: Admission) -> None:
        try:
            for hook in self.hooks.admitted:
                hook(admission)
        except BaseException:
            admission.close()  # No edge will get this admission, so its leases would be renewed for ever.
            raise

    def _serve(self, admission: Admission) -> Flow[Admission]:
        """Answers in the application's place, if the route is one that Comporta serves."""
        if not admission.route.serves:
            return admission
        try:
            if admission.exchange:  # The application will not run, so what the request holds is given back.
                yield from admission.exchange.not_run()
            answer = yield from self.served[admission.route.serves](admission, self.now())
        except StoreUnavailable as error:
            return admission.refused(self._outage(error))
        finally:
            admission.close()
        return admission.answered(answer)

    def _refuse(self, admission: Admission, refusal: Refusal) -> Flow[Admission]:
        if type(refusal) is OriginRefused:  # The answer's limit headers must show the origin's limit.
            admission.verdict = refusal.verdict
        route = admission.route
        # A refusal links to the callers' page, so a caller past its origin's limit must still get that page.
        if refusal.cause == "origin_limit" and route.serves in _CALLERS_PAGES and not route.limits:
            admission.verdict = None
            return (yield from self._serve(admission))
        verdict = admission.verdict
        if admission.rules and verdict and not verdict.allowed and may_be_small_call(admission):
            return self._refuse_once_read(admission, verdict, refusal)
        return admission.refused(refusal)

    def _refuse_once_read(self, admission: Admission, verdict: Verdict, refusal: Refusal) -> Admission:
        """Leaves the refusal of an MCP call to an exchange, which reads the call's id for the answer."""
        # The request took nothing, so its reservation holds nothing. The limit headers show the real verdict.
        admission.reservation = Reservation(verdict.showing([]), self.background, self.now)
        admission.reservation.verdict = verdict
        admission.start_exchange(self.background, self.spool, self.hooks).refusal = refusal
        return admission

    def without_store(
        self, admission: Admission, identify: Identify | None, error: StoreUnavailable
    ) -> Flow[Admission]:
        """The engine of a policy with `on_store_down = "local"` overrides this, and decides from memory."""
        yield from ()  # This makes the method a flow, though it needs no I/O.
        return admission.refused(self._outage(error))

    def action_without_store(
        self, admission: Admission, request: ActionRequest, error: StoreUnavailable
    ) -> Flow[tuple[Admission, Refusal | None]]:
        """The same as `without_store`, for an action."""
        yield from ()
        return admission, self._outage(error)

    def _outage(self, error: StoreUnavailable) -> Refusal:
        if time.monotonic() - self._outage_logged_at > _LOG_OUTAGE_AFTER:
            self._outage_logged_at = time.monotonic()
            _log.error("Requests get 503 because the store cannot answer: %s", error)
        return Refusal("store_unavailable")

    def close_books_later(self, account: str) -> None:
        self.background.later(partial(close_books, self.policy, account, self.now))


def _is_visitor(admission: Admission, credentials: Credentials) -> bool:
    """Whether the caller has no credentials, on a route that serves such callers."""
    route, request = admission.route, admission.request
    if route.passes_unidentified and request.repeated and repeated_credentials(credentials, request):
        return False
    serves_visitors = route.anonymous or route.passes_unidentified or route.is_action
    return bool(serves_visitors) and are_absent(credentials, request)


def _answer_preflight(admission: Admission) -> Admission:
    """A preflight that the policy's `[cors]` does not cover goes to the application."""
    if headers := cors.preflight_headers(admission.policy, admission.request):
        return admission.answered(admission.respond(204, headers))
    admission.withholds_body = not admission.route.public
    return admission


def _refuse_after_counting(admission: Admission, refusal: Refusal) -> Flow[Admission]:
    try:
        if admission.exchange:
            yield from admission.exchange.not_run(refusal)
    finally:
        admission.close()
    return admission.refused(refusal)
