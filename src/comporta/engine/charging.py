"""Works out what one request asks of the store: which meters, for whom, and which idempotency key."""

from collections.abc import Mapping, Sequence

from comporta.engine.choosing import choosing_header
from comporta.engine.context import Context
from comporta.engine.exchange.declared_body import check_declared_body
from comporta.engine.exchange.whole_body import WholeBody
from comporta.engine.idempotency.claims import Claim, takes_idempotency_key
from comporta.engine.limits.decisions import Meters
from comporta.engine.limits.route_rules import FIRST_ATTEMPT, ORDINARY, REPLAY, RouteRules
from comporta.engine.request import Refusal
from comporta.engine.subjects import own_subject, subject_of
from comporta.stores.operations import Operation

_NO_FIELDS: Mapping[str, object] = {}


def what_to_decide(
    context: Context, rules: RouteRules, claim: Claim | None, body: WholeBody | None, now: float
) -> tuple[Meters, list[str], Claim | None, Sequence[Operation], Refusal | None]:
    """A request may be decided more than once. `claim` is the claim that the previous call returned, if any.

    `body` is a small body that has passed its checks. The meters then take all that the body asks for.

    The result is a plain tuple for speed. It has:
    - the meters, and the subject of each;
    - the claim on the request's idempotency key, and the operations that take it;
    - the refusal that the request's headers deserve, if any. Such a request still spends its limits. It
      spends a quota only if that quota counts the refusal's error code.
    """
    principal = context.principal
    refusal: Refusal | None = None
    claiming: Sequence[Operation] = ()
    purpose = ORDINARY  # The purpose decides what each limit costs. A replay, for one, spends no quota.
    if (  # Most requests have nothing for `_check_headers` to check, and skip it for speed.
        rules.checks_headers
        or b"idempotency-key" in context.request.headers
        or (principal and principal.suspended)
    ):
        refusal, claim = _check_headers(context, rules, claim)
        if claim:
            context.idempotency_key, purpose = claim.key_as_sent, claim.purpose
            if not refusal:
                claiming = claim.conditions(now, body is not None)
        # `rules.refusal` is set if the plan can never pay for this route. A stored answer is still replayed.
        if purpose != REPLAY:
            refusal = refusal or rules.refusal
        if refusal:
            purpose = refusal.cause

    fields = _NO_FIELDS
    # The body decides nothing if the request is a retry or is being refused.
    if body and (once_read := body.rules.once_read) and purpose in (ORDINARY, FIRST_ATTEMPT):
        rules = context.rules = once_read
        fields = body.facts.fields
        costs = [(place, body.cost_of(demand)) for place, demand in rules.sized]
        meters = rules.meters_at(now, purpose).costing(costs)
    else:
        meters = rules.meters_at(now, purpose)
    # Each limit counts for the caller, except the `varying` ones, which count per user, header and so on.
    own = principal.subject if principal else own_subject(rules, None, context.origin)
    subjects = [own] * len(meters.all)
    for place, limit in rules.varying:
        try:
            subjects[place] = subject_of(limit, context, own, fields) or ""
        except Refusal as error:
            subjects[place], refusal = "", refusal or error
    if rules.varying and "" in subjects:  # A limit with no subject does not apply to this request.
        meters = meters.only(tuple(map(bool, subjects)))
        subjects = list(filter(None, subjects))
    return meters, subjects, claim, claiming, refusal


def _check_headers(
    context: Context, rules: RouteRules, claim: Claim | None
) -> tuple[Refusal | None, Claim | None]:
    """Checks suspension, scope, the idempotency key and the declared body. Not every request gets here."""
    request, principal, route = context.request, context.principal, rules.route
    try:
        if principal and principal.suspended:
            raise Refusal("account_suspended")
        context.require_scopes(rules.scopes)
        if principal and takes_idempotency_key(route, request):
            idempotency_key = request.single(b"idempotency-key")
            if idempotency_key is not None:
                choice = choosing_header(context.route, request)
                claim = claim or Claim(rules, principal, request, idempotency_key, choice, context.small_body)
            elif route.idempotency == "required":
                raise Refusal("idempotency_key_required")
        if rules.body or rules.fields or claim:
            check_declared_body(request, rules)
    except Refusal as refusal:
        return refusal, claim
    return None, claim
