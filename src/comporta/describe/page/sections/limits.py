"""The section on the limits of plans and of origins, and on outages."""

from collections.abc import Iterator

from comporta.describe.page.document import Block, Code
from comporta.describe.page.facts import PageFacts
from comporta.describe.page.phrases import EnvironmentRow, Translator
from comporta.policy import Policy


def section(facts: PageFacts, say: Translator) -> Iterator[Block]:
    blocks = list(_blocks(facts, say))
    if blocks:  # In shadow mode, there may be nothing to say.
        yield say.heading("limits")
        yield from blocks


def _blocks(facts: PageFacts, say: Translator) -> Iterator[Block]:
    if facts.has_accounts:
        yield from _plans(facts, say)
    origin = facts.policy.origin
    if not (origin.limit.shadow or origin.limit.unlimited):
        prefix = Code(f"/{origin.ipv6_prefix}")
        yield say.paragraph("limits.origin", rate=say.limit(origin.limit), prefix=prefix)
    if any(description.outage.is_served for description in facts.descriptions):
        # `fallback` describes unlisted routes. If those are served in an outage, serving is the rule.
        which_routes = "limits.outage_all" if facts.fallback.outage.is_served else "limits.outage_some"
        yield say.paragraph(which_routes, "limits.outage")


def _plans(facts: PageFacts, say: Translator) -> Iterator[Block]:
    """Show a table of each plan's limits, with notes on limits per user and on the sandbox."""
    policy = facts.policy
    rows = [row for plan_name in policy.docs.plans for row in _plan_rows(policy, plan_name, say)]
    if not rows:
        return
    yield say.paragraph("limits.account", "limits.window")
    yield say.table_by_environment(["plan"], rows)
    if not facts.setup.with_identify:
        yield say.paragraph("limits.caps")
    if any("user" in (limit.per or ()) for limit in facts.limits):
        yield say.paragraph("limits.users")
    if policy.sandbox:
        phrases = ["limits.sandbox"]
        if policy.divide_by > 1:
            phrases.append("limits.divided")
        yield say.paragraph(*phrases, divide_by=policy.divide_by)


def _plan_rows(policy: Policy, plan_name: str, say: Translator) -> Iterator[EnvironmentRow]:
    """A row for the account's limit, and one for each named limit. Shadow limits get none."""
    account_limit, *named_limits = policy.plans[plan_name].limits
    sandbox_account_limit, *sandbox_named_limits = policy.environment(sandbox=True).plans[plan_name].limits
    if not account_limit.shadow:
        yield EnvironmentRow([plan_name], say.limit(account_limit), say.limit(sandbox_account_limit))
    for limit, sandbox_limit in zip(named_limits, sandbox_named_limits, strict=True):
        if limit.shadow:
            continue
        phrase = "limits.named" if limit.per in (None, ("account",)) else "limits.named_per"
        title = say(phrase, plan=plan_name, name=Code(limit.name), counted=say.counted_per(limit, policy))
        yield EnvironmentRow([title], say.limit(limit), say.limit(sandbox_limit))
