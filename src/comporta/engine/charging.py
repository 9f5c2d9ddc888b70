"""Steps 3 and 4 for one request: what its headers alone refuse, and whom each limit is counted for."""

from comporta.engine.claims import Claim
from comporta.engine.context import Context
from comporta.engine.decisions import Meters
from comporta.engine.plans import RoutePlan
from comporta.engine.principals import Principal
from comporta.engine.request import Refusal, Request
from comporta.engine.request_body import check_declared_body
from comporta.engine.subjects import subject_of


def check_headers(
    request: Request, plan: RoutePlan, principal: Principal | None, claim: Claim | None
) -> tuple[Refusal | None, Claim | None]:
    """A request that is refused here takes step 3 only. `claim` is that of an earlier try, if any."""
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
    return plan.refusal, claim  # shared, so never raised: its traceback would keep requests alive


def counted_for(context: Context, meters: Meters, own: str) -> tuple[Meters, list[str], Refusal | None]:
    """Gives each limit its subject, and leaves out those that do not apply."""
    assert context.plan
    subjects, refusal = [own] * len(meters.all), None
    for place, limit in context.plan.varying:
        try:
            subjects[place] = subject_of(limit, context, own) or ""
        except Refusal as error:
            subjects[place], refusal = "", error
    if "" in subjects:
        return meters.only(tuple(map(bool, subjects))), list(filter(None, subjects)), refusal
    return meters, subjects, refusal
