"""All that is known of one request, and the headers and the answers that follow from it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec import Struct, structs

from comporta.accounts.principals import Principal
from comporta.dialects.vendor_headers import SELLERS_HEADERS
from comporta.dialects.writing import REPORT_HEADERS, Header
from comporta.engine import cors
from comporta.engine.auth.identifying import Identity, Rejection
from comporta.engine.correlation import REQUEST_ID, TRACING, request_id_of
from comporta.engine.limits.reservations import Reservation
from comporta.engine.limits.route_rules import RouteRules
from comporta.engine.limits.verdicts import Verdict, shown_limit_of
from comporta.engine.origin.addresses import Origin
from comporta.engine.refused import status_of, wait_of
from comporta.engine.request import CallerGone, Refusal, Request
from comporta.policy import Policy
from comporta.policy.routes.route import Route
from comporta.runtime.clock import Clock


class Answer(NamedTuple):
    """A whole response that Comporta gives itself."""

    status: int
    headers: list[Header]
    body: bytes
    refusal: Refusal | None = None  # It is set if the answer is a refusal.


class Context(Struct):
    policy: Policy
    now: Clock
    on_refusal: list[Callable[["Context", Refusal], None]]
    request: Request
    origin: Origin
    route: Route
    arguments: list[str]  # the values of the route's path parameters
    is_ambiguous: bool = False  # The application could take the request for either of two routes.

    # `Engine.admit` fills these in as it learns them.
    identity: Identity | None = None  # what the application's `identify` returned, if it was called
    principal: Principal | None = None
    rules: RouteRules | None = None
    small_body: bytes | None = None  # the whole body, if it was read before the request was decided
    verdict: Verdict | None = None
    admitted: bool = False  # The request passed its limits. Its body or its upstream may yet bring a refusal.
    idempotency_key: bytes | None = None  # This is the header's value as the caller sent it.
    reservation: Reservation | None = None  # Once it is set, `reservation.verdict` is newer than `verdict`.

    @property
    def path_parameters(self) -> dict[str, str]:
        return dict(zip(self.route.template.parameters, self.arguments))  # noqa: B905

    @property
    def latest_verdict(self) -> Verdict | None:
        """Unlike `verdict`, it has what the body has added since admission, such as the quotas of a case."""
        return self.reservation.verdict if self.reservation else self.verdict

    @property
    def case(self) -> str | None:
        """The policy's name for the request's case, once one has been chosen."""
        case = self.rules and self.rules.route.case
        return case.name if case else None

    def require_scopes(self, scopes: Iterable[str]) -> None:
        for scope in scopes:
            if self.principal is None:  # An anonymous caller has asked for a case that needs a scope.
                raise Refusal("unauthenticated")
            if scope not in self.principal.caller.scopes:
                raise Refusal("insufficient_scope", scope=scope)

    @property
    def owner(self) -> str:
        """The account or the origin whose share of the worker's spool and threads this request uses."""
        return f"account:{self.principal.caller.account}" if self.principal else self.origin.subject

    def response_headers(self, given: Iterable[Header], as_of: float | None = None) -> list[Header]:
        """The `given` headers with ours added. Ours replace any of the same name.

        Times in the limit headers count from `as_of`, or else from now. This runs for every answer, so it
        is one function for speed.
        """
        if (trace := TRACING.on_answer) and self.admitted:
            trace(self, None)
        dialect = self.policy.dialect
        verdict = self.reservation.verdict if self.reservation else self.verdict  # `latest_verdict`, inline

        ours: list[Header] = []
        dropped = REPORT_HEADERS  # The application's reports to Comporta never reach the caller.
        if verdict is not None:
            readings = verdict.readings
            write = dialect.limit_headers(verdict.shown_limits)  # It turns readings into headers.
            if write is None and verdict.origin:  # With no other limit to show, the origin's is shown.
                readings = [verdict.origin]
                write = dialect.limit_headers((shown_limit_of(verdict.origin.meter),))
            if write is not None:
                ours = write(readings, int(as_of or self.now()))
                dropped = dialect.replaced_headers
        if self.idempotency_key is not None:
            ours.append((b"idempotency-key", self.idempotency_key))
            dropped |= {b"idempotency-key"}
        may_be_from_vendor = dialect.hides_sellers_headers
        if self.route.costs or self.route.cases:
            may_be_from_vendor = may_be_from_vendor or self.route.names_vendor
            if self.admitted:  # A usage record has the same id.
                ours.append((REQUEST_ID, request_id_of(self.request)))
                dropped |= {REQUEST_ID}

        if may_be_from_vendor:
            given = _without_sellers_headers(given)
        headers = []
        for header in given:
            name = header[0].lower()
            if name not in dropped:
                headers.append(header)
            elif name in dialect.list_headers and header[1].startswith(b'"'):
                # This header is a list of quoted names, so the application's limits can follow ours.
                ours.append(header)
        headers += ours
        if self.policy.cors is not None:
            headers += cors.response_headers(self.policy, self.request, headers)
        return headers

    def respond(
        self, status: int, headers: list[Header], body: bytes = b"", as_of: float | None = None
    ) -> Answer:
        if status not in (204, 304):
            headers = [*headers, (b"content-length", b"%d" % len(body))]
        return Answer(status, self.response_headers(headers, as_of), body)

    def refuse(self, refusal: Refusal, headers: Iterable[Header] = ()) -> Answer:
        """Tells the hooks of a refusal, and writes its answer in the policy's dialect."""
        if self.identity is not None and refusal.cause == "unauthenticated":
            refusal.figures["with_identify"] = True  # The usual message names headers that it may not read.
        if not isinstance(refusal, CallerGone):
            for hook in self.on_refusal:
                hook(self, refusal)
        if trace := TRACING.on_answer:
            trace(self, refusal)

        shared = refusal.shared  # Identical refusals reuse one answer, and differ only in the request id.
        if shared is None or self.policy.cors:  # CORS headers differ from caller to caller
            status, lines, body = self._answer_to(refusal, headers)[:3]
        else:
            shared.answer = shared.answer or self._answer_to(refusal, headers)[:3]
            status, lines, body = shared.answer
        request_id = request_id_of(self.request)
        lines = [*lines, (REQUEST_ID, request_id)]
        if name := self.policy.dialect.style.request_id_header:
            lines.append((name, request_id))
        # A traceback leads back to this request, and only the garbage collector could free such a circle.
        refusal.__traceback__ = refusal.__context__ = None
        return Answer(status, lines, body, refusal)

    def _answer_to(self, refusal: Refusal, headers: Iterable[Header]) -> Answer:
        """Writes the whole answer to a refusal, except for the request id."""
        cause, dialect = refusal.cause, self.policy.dialect
        status = status_of(refusal)
        ours = {b"content-type": dialect.content_type, b"cache-control": b"no-store"}
        if challenge := self._challenge(refusal):
            ours[b"www-authenticate"] = challenge
        if isinstance(refusal, Rejection):  # `identify` raised an HTTP exception.
            ours |= _headers_kept_from(refusal)
        if wait := wait_of(refusal):
            ours.setdefault(b"retry-after", b"%d" % wait)
        ours |= dialect.refusal_headers(cause, refusal.retry_after)
        body = dialect.error_body(cause, tuple(refusal.figures.items()), status)

        # The limit headers of a 429 must count from the same instant as its Retry-After.
        verdict = self.latest_verdict
        as_of = verdict.at if verdict is not None and status == 429 else None
        # For an admitted request, `response_headers` would trace and add the request id. `refuse` does both.
        shown = structs.replace(self, admitted=False) if self.admitted else self
        if cause == "store_unavailable":  # Nobody knows the counts, so there are no limit headers.
            shown = structs.replace(shown, verdict=None, reservation=None)
        return shown.respond(status, [*ours.items(), *headers], body, as_of)

    def _challenge(self, refusal: Refusal) -> bytes | None:
        """The value of WWW-Authenticate, in the words of RFC 6750."""
        if refusal.cause == "insufficient_scope":
            return b'Bearer error="insufficient_scope", scope="%b"' % refusal.figures["scope"].encode()
        if refusal.cause == "unauthenticated":
            return b'Bearer error="invalid_token"' if self.request.secret else b"Bearer"
        return None


def _without_sellers_headers(headers: Iterable[Header]) -> list[Header]:
    return [header for header in headers if not header[0].lower().startswith(SELLERS_HEADERS)]


def _headers_kept_from(rejection: Rejection) -> dict[bytes, bytes]:
    """The headers that reach the caller from an HTTP exception that `identify` has raised."""
    return {
        name.lower().encode(): str(value).encode("latin-1", "replace")
        for name, value in rejection.headers.items()
        if name.lower() in ("www-authenticate", "retry-after", "location") and str(value).isprintable()
    }
