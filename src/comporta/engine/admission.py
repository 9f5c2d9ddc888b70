"""What was decided about one request, and the headers and answers that follow from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from comporta.clock import Clock
from comporta.dialects.causes import CAUSES
from comporta.dialects.writing import Header
from comporta.engine import cors
from comporta.engine.figures import LimitHeaders
from comporta.engine.hooks import Hooks
from comporta.engine.meters import SHORT_WAIT, Meter
from comporta.engine.origins import Origin
from comporta.engine.principals import Caller, Principal
from comporta.engine.request import CallerGone, Headers, Refusal, Request
from comporta.policy import Policy
from comporta.policy.routes import Route

if TYPE_CHECKING:
    from comporta.engine.exchange import Exchange

ADMISSION = "comporta.admission"  # where the ASGI scope and the WSGI environ carry it


class Answer(NamedTuple):
    """A whole response that Comporta gives itself."""

    status: int
    headers: list[Header]
    body: bytes


@dataclass(frozen=True, slots=True)
class RequestInfo:
    """What a function in a limit's `per` is given."""

    method: str
    path: str
    query: str
    headers: Mapping[str, str]
    path_parameters: Mapping[str, str]
    origin: str
    caller: Caller | None


class Admission:
    principal: Principal | None = None
    meters: Sequence[Meter] = ()  # those that the headers show; `left` has their figures
    # Set by a tariff, whose meters are shared and hold no one request's figures.
    remaining: tuple[int, ...] | None = None
    limit_headers: LimitHeaders | None = None
    idempotency_key: bytes | None = None  # as it was sent
    _as_of = 0
    tallied = False  # as admitted, so that a later refusal overturns that
    answer: Answer | None = None  # if set, the application is not called
    exchange: Exchange | None = None  # if set, the body or the outcome matters

    def __init__(
        self,
        policy: Policy,
        hooks: Hooks,
        request: Request,
        origin: Origin,
        route: Route,
        arguments: list[str],
        now: Clock,
    ) -> None:
        self.policy, self.hooks, self.request, self.origin = policy, hooks, request, origin
        self.route, self.arguments, self._now = route, arguments, now

    @property
    def path_parameters(self) -> dict[str, str]:
        return dict(zip(self.route.template.parameters, self.arguments, strict=False))

    def info(self) -> RequestInfo:
        request, caller = self.request, self.principal.caller if self.principal else None
        query, headers = request.query.decode("latin-1"), Headers(request.headers)
        return RequestInfo(
            request.method, request.path, query, headers, self.path_parameters, self.origin.address, caller
        )

    def left(self) -> tuple[int, ...]:
        """What remains on each of the `meters`."""
        return self.remaining or tuple([meter.remaining for meter in self.meters])

    def judge_origin(self, meter: Meter, now: float) -> None:
        self.meters = [meter]
        if meter.fits:
            return
        if meter.limit.shadow:
            for hook in self.hooks.shadowed:
                hook(self, meter)
            return
        if meter.limit.algorithm == "fixed":
            self.origin.spent = int(now), meter
        raise meter.refusal()

    def response_headers(self, given: Iterable[Header]) -> list[Header]:
        """The application's headers with ours, which replace any of the same name."""
        dialect, ours = self.policy.dialect, []
        if self.meters:
            writer = self.limit_headers or LimitHeaders(dialect, self.meters)
            ours = writer.at(self._as_of or int(self._now()), self.remaining or self.left())
        dropped = dialect.replaced_headers if ours else (b"comporta-outcome",)
        if self.idempotency_key is not None:
            ours.append((b"idempotency-key", self.idempotency_key))
            dropped += (b"idempotency-key",)
        headers = []
        for header in given:
            if header[0].lower() not in dropped:
                headers.append(header)
        headers += ours
        if self.policy.cors is not None:
            headers += cors.response_headers(self.policy, self.request, headers)
        return headers

    def respond(self, status: int, headers: list[Header], body: bytes = b"") -> Answer:
        if status not in (204, 304):
            headers = [*headers, (b"content-length", b"%d" % len(body))]
        return Answer(status, self.response_headers(headers), body)

    def refuse(self, refusal: Refusal, headers: Iterable[Header] = ()) -> Answer:
        for hook in () if isinstance(refusal, CallerGone) else self.hooks.refused:
            hook(self, refusal)
        cause, dialect = refusal.cause, self.policy.dialect
        status = CAUSES[cause].status
        headers = [(b"content-type", dialect.content_type), (b"cache-control", b"no-store"), *headers]
        if refusal.retry_after or status == 503:
            headers.append((b"retry-after", b"%d" % (refusal.retry_after or SHORT_WAIT)))
        if status == 429 and self.meters:  # the figures stay those that Retry-After goes with
            self._as_of = self.meters[0].second
        if status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        if cause == "store_unavailable":
            self.meters, self.remaining, self.limit_headers = (), None, None
        return self.respond(status, headers, dialect.error_body(cause, tuple(refusal.figures.items())))
