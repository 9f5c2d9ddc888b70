"""Reads a small body before its request is decided, which saves a trip to the store.

A metered request must reserve what its body asks for, and an idempotent one must record its body's
fingerprint. If the body is known, the decision can do both. Otherwise the exchange does them later, in a trip
of its own. Only an authenticated caller's body is read this early.
"""

from io import BytesIO

from comporta.accounts.principals import Principal
from comporta.bodies import BodyRefused, Spool
from comporta.engine.context import Context
from comporta.engine.exchange.declared_body import check_size
from comporta.engine.exchange.whole_body import WholeBody, is_packed
from comporta.engine.idempotency.claims import takes_idempotency_key
from comporta.engine.limits.route_rules import RouteRules
from comporta.engine.limits.verdicts import never_fitting
from comporta.engine.request import SMALL_BODY, Refusal, Request
from comporta.runtime.bounded_cache import BoundedCache
from comporta.stores.flows import Call, Flow

# For this many seconds after a limit has refused an account, its requests are decided before their bodies
# are read. So a caller that floods past its limit makes the worker parse next to nothing.
_DISTRUSTED_FOR = 5
_MOST_DISTRUSTED = 10_000


class SmallBodies:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._distrusted_until: BoundedCache[str, float] = BoundedCache(_MOST_DISTRUSTED)  # by subject

    def note_refusal(self, principal: Principal, now: float) -> None:
        self._distrusted_until.keep(principal.subject, now + _DISTRUSTED_FOR)

    def peek(
        self, request: Request, principal: Principal, rules: RouteRules, now: float
    ) -> Flow[bytes | None]:
        """The whole body, or None if it is left for later. The edge can still read it again."""
        is_distrusted = principal.suspended or now < self._distrusted_until.get(principal.subject, 0)
        if request.peek_body is None or is_distrusted:
            return None
        size = _size_if_worth_reading(request, rules)
        if size is None:
            return None
        body: bytes | None = yield Call(request.peek_body)
        return body if body is not None and len(body) == size else None

    def check(self, context: Context, rules: RouteRules) -> Flow[WholeBody | None]:
        """Returns None if there is no small body, or if it must be refused.

        A request with a bad body must still count against its limits. So it is decided as if its body were
        large, and the exchange then finds the same fault.
        """
        if (body := context.small_body) is None:
            return None
        whole = WholeBody(context, rules, BytesIO(body), len(body))
        try:
            yield from whole.check(self._spool)
        except (Refusal, BodyRefused):
            return None
        if once_read := whole.rules.once_read:
            for _, demand in once_read.sized:
                if never_fitting(demand.limit, whole.cost_of(demand)):
                    return None
        return whole


def _size_if_worth_reading(request: Request, rules: RouteRules) -> int | None:
    if request.method in ("GET", "HEAD", "OPTIONS"):
        return None
    if not (rules.resizes or takes_idempotency_key(rules.route, request)):
        return None
    if b"expect" in request.headers:  # The caller wants to hear of a refusal before it sends the body.
        return None
    # A concurrency limit must bound the threads that wait for one caller's bodies, so its slot comes first.
    if rules.has_slots and request.reading_blocks:
        return None
    if is_packed(rules, request):  # A small body may unpack to a large one.
        return None
    try:
        size = request.declared_length
        if size and rules.body:  # A body that is over its cap is refused unread.
            check_size(rules.body, request.content_type, size)
    except Refusal:
        return None
    if size is None:
        return None if request.may_have_body else 0
    return size if size <= SMALL_BODY else None
