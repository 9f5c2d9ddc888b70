"""Reads a small body before its request is decided, which saves a trip to the store.

A metered request must reserve what its body asks for, and an idempotent one must record its body's
fingerprint. If the body is known, the decision can do both. Otherwise the exchange does them later, in a trip
of its own. Only an authenticated caller's body is read this early.
"""

from io import BytesIO

from comporta.bodies import BodyRefused, Spool
from comporta.engine.context import Context
from comporta.engine.exchange.whole_body import WholeBody, is_packed
from comporta.engine.idempotency.claims import takes_idempotency_key
from comporta.engine.limits.route_rules import RouteRules
from comporta.engine.limits.verdicts import never_fitting
from comporta.engine.request import SMALL_BODY, Refusal, Request
from comporta.stores.flows import Call, Flow


def peek_at_small_body(request: Request, rules: RouteRules) -> Flow[bytes | None]:
    """The whole body, or None if it is not small or does not arrive. The edge can still read it again."""
    if request.peek_body is None or request.method in ("GET", "HEAD", "OPTIONS"):
        return None
    # A caller that sends Expect wants to hear of a refusal before it sends the body.
    if not (rules.resizes or takes_idempotency_key(rules.route, request)) or b"expect" in request.headers:
        return None
    # A concurrency limit must bound the threads that wait for one caller's bodies, so its slot comes first.
    if rules.has_slots and request.reading_blocks:
        return None
    try:
        size = request.declared_length
    except Refusal:
        return None
    if (size is None and request.may_have_body) or (size or 0) > SMALL_BODY or is_packed(rules, request):
        return None
    body: bytes | None = yield Call(request.peek_body)
    return body if body is not None and len(body) == (size or 0) else None


def check_small_body(context: Context, rules: RouteRules, spool: Spool) -> Flow[WholeBody | None]:
    """Returns None if there is no small body, or if it must be refused.

    A request with a bad body must still count against its limits. So it is decided as if its body were large,
    and the exchange then finds the same fault.
    """
    if (body := context.small_body) is None:
        return None
    whole = WholeBody(context, rules, BytesIO(body), len(body))
    try:
        yield from whole.check(spool)
    except (Refusal, BodyRefused):
        return None
    if once_read := whole.rules.once_read:
        for _, demand in once_read.sized:
            if never_fitting(demand.limit, whole.cost_of(demand)):
                return None
    return whole
