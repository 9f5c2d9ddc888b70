"""The route descriptions that the callers' page prints, and what follows from all of them together."""

from comporta.describe.describing import describe_for_each_caller, describe_posted_form
from comporta.describe.description import RouteDescription, with_their_cases
from comporta.describe.possible_refusals import CAUSES_OF_ANY_REQUEST, causes_of
from comporta.describe.setup import PLAIN_SETUP, Setup
from comporta.dialects.causes import CAUSES
from comporta.policy import Policy
from comporta.policy.routes.route import Route


class PageFacts:
    """What the page's sections need to know of a policy.

    A *private* plan is one that `docs.plans` leaves out. Only `causes` takes such plans into account.
    """

    def __init__(self, policy: Policy, setup: Setup = PLAIN_SETUP) -> None:
        self.policy, self.setup = policy, setup
        routes = (*policy.routes.routes, policy.routes.fallback)
        for_all_callers = {
            route: list(map(setup.enforced_part_of, describe_for_each_caller(policy, route)))
            for route in routes
        }
        shown = {route: list(filter(_is_shown, for_all_callers[route])) for route in routes}

        # The routes that the page lists: the application's routes and the usage endpoint, by name.
        # Each has a description for each kind of caller. A sandbox caller's is never the first.
        self.listed_routes = {
            route.name: shown[route] for route in policy.routes.routes if route.serves in (None, "usage")
        }
        # This describes the requests that match no route.
        self.fallback = shown[policy.routes.fallback][0]
        self.descriptions = [description for route in routes for description in shown[route]]
        # Callers are shown no shadow limit or quota, because their clients would obey it.
        entries = (entry for each in with_their_cases(self.descriptions) for entry in each.limits)
        self.limits = list(dict.fromkeys(entry.limit for entry in entries if not entry.limit.shadow))
        self.quotas = {name: quota for name, quota in policy.quotas.items() if not quota.shadow}
        self.has_accounts = any(not description.access.public for description in self.descriptions)
        self.causes = _possible_causes(policy, setup, for_all_callers)
        # Every route that honours idempotency keys can bring about this cause, and no other route can.
        self.honours_idempotency_keys = "request_in_progress" in self.causes


def _is_shown(description: RouteDescription) -> bool:
    """Whether the page shows this caller's figures. It hides the plans that `docs.plans` leaves out."""
    return not description.has_account or description.plan_name in description.policy.docs.plans


def _possible_causes(
    policy: Policy, setup: Setup, descriptions: dict[Route, list[RouteDescription]]
) -> list[str]:
    """Every cause for which any caller can be refused.

    An error's `type` links to its entry on the page. Callers on a private plan or with overrides follow
    that link too, so their errors need entries as well.
    """
    causes = set(CAUSES_OF_ANY_REQUEST)
    for route, of_route in descriptions.items():
        causes.update(causes_of(of_route))
        # A posted form can be refused for more causes, since its `_method` field may be checked.
        of_form = describe_posted_form(policy, route.template.path)
        causes.update(causes_of(map(setup.enforced_part_of, of_form)))
    if "daily_quota" in causes or "monthly_quota" in causes:
        # An override can make a daily quota monthly, make a monthly quota daily, or set either to 0.
        causes |= {"daily_quota", "monthly_quota", "not_in_plan"}
        if policy.sandbox:
            causes.add("not_in_sandbox")
        # An account with a quota of 0 may live on credits, and those can run out.
        causes.add("balance_empty")
        if "cost_never_fits" in causes:
            causes.add("balance_too_low")
    return [cause for cause in CAUSES if cause in causes and setup.can_refuse_for(cause)]
