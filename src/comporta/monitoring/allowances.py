"""The limits that apply to an account besides those of the whole account: its routes', and its users'."""

from typing import NamedTuple

from comporta.engine.meters import Reading
from comporta.engine.plans import plan_for
from comporta.engine.principals import Principal
from comporta.engine.usage import account_limits, read_limits
from comporta.flow import Flow
from comporta.policy.limits import Limit


class OtherLimit(NamedTuple):
    limit: Limit
    routes: list[str]  # empty for a limit of the plan, which is on them all
    per: list[str]  # what has a count of its own, unless the account has one count
    reading: Reading | None  # of that one count


def read_other_limits(principal: Principal, now: float) -> Flow[list[OtherLimit]]:
    policy, whole = principal.policy, account_limits(principal)
    found: dict[str, tuple[Limit, list[str]]] = {
        limit.counter: (limit, []) for limit in principal.limits if limit not in whole
    }
    for route in (*policy.routes.routes, policy.routes.fallback):
        if route.public or route.exempt:
            continue
        plan = plan_for(policy, route, principal.entitlements)
        for limit, _, _ in (*plan.charges, *plan.charges_by_body):
            if limit.algorithm != "quota" and limit not in principal.limits:
                found.setdefault(limit.counter, (limit, []))[1].append(route.name)
    own = [limit for limit, _ in found.values() if not _per(limit)]
    readings = {each.limit.counter: each for each in (yield from read_limits(principal, own, now))}
    return [
        OtherLimit(limit, routes, _per(limit), readings.get(name)) for name, (limit, routes) in found.items()
    ]


def _per(limit: Limit) -> list[str]:
    if limit.per in (None, ("account",)):
        return []
    return [each if isinstance(each, str) else "a function's value" for each in limit.per or ()]
