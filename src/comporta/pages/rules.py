"""The route plans that the page prints, and what follows from them all."""

from comporta.dialects.causes import CAUSES
from comporta.engine.deciding.causes import OF_ANY_REQUEST, causes_of, charges_of, plans_of, plans_of_form
from comporta.engine.deciding.plans import RoutePlan
from comporta.policy import Policy


class Rules:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        every = {route: plans_of(policy, route) for route in (*policy.routes.routes, policy.routes.fallback)}
        shown = {route: list(filter(self._is_shown, plans)) for route, plans in every.items()}
        self.listed = {
            route: shown[route] for route in policy.routes.routes if route.serves in (None, "usage")
        }
        self.plans = [plan for plans in shown.values() for plan in plans]
        self.limits = list(dict.fromkeys(each.limit for plan in self.plans for each in charges_of(plan)))
        self.has_accounts = any(plan.entitlements for plan in self.plans)
        # Callers on a private plan, or with values of their own, follow a problem's `type` too.
        causes = {*OF_ANY_REQUEST, *causes_of(plan for plans in every.values() for plan in plans)}
        causes.update(
            causes_of(plan for route in every for plan in plans_of_form(policy, route.template.path))
        )
        if not causes.isdisjoint(("daily_quota", "monthly_quota")):
            causes |= {"daily_quota", "monthly_quota", "not_in_plan"}
        self.causes = [cause for cause in CAUSES if cause in causes]

    def _is_shown(self, plan: RoutePlan) -> bool:
        caller = plan.entitlements
        return caller is None or caller.anonymous or caller.plan.name in self.policy.docs.plans
