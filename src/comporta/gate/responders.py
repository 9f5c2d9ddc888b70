"""What answers those of Comporta's own routes that describe the policy, and so are beyond the engine."""

from functools import lru_cache, partial

from comporta.engine.admit import Responder
from comporta.engine.served import answer_usage
from comporta.policy import Policy


# `Gate.clear` adopts the same policy again before each test, and rendering the page takes a while.
@lru_cache(maxsize=8)
def responders_for(
    policy: Policy, serving: bool, with_identify: bool, only_deciding: bool
) -> dict[str, Responder]:
    """The responders that this policy needs, by `Route.serves`. Each is imported only if it is needed."""
    responders: dict[str, Responder] = {}
    if policy.docs.path is not None:
        from comporta.describe.page.serving import ServedPage
        from comporta.describe.setup import Setup

        page = ServedPage(policy, Setup(with_identify, only_deciding))
        responders["docs"] = responders["error_entry"] = page
        if serving:
            # The page is rendered now, so that a missing library stops the start and does not fail a request.
            _ = page.as_html
    if _has_cases_or_weights(policy):
        from comporta.describe.prices import price_documents

        responders["usage"] = partial(answer_usage, prices_for=price_documents)
    return responders


def _has_cases_or_weights(policy: Policy) -> bool:
    return any(route.cases or any(cost.weights for cost in route.costs) for route in policy.routes.routes)
