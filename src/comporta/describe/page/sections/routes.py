"""The section on credentials, and on the rules and limits of each route."""

from collections.abc import Iterator

from comporta.describe.description import RouteDescription
from comporta.describe.page.document import Block, Code, Text
from comporta.describe.page.facts import PageFacts
from comporta.describe.page.phrases import Figure, Translator
from comporta.describe.page.sections.route_rows import own_limits, rows_by_route
from comporta.policy import Policy


def section(facts: PageFacts, say: Translator) -> Iterator[Block]:
    """Say who needs credentials, and then show a table of routes' rules and a table of their limits."""
    yield say.heading("routes")
    if facts.has_accounts:
        # `fallback` describes the paths that the policy does not list.
        access = facts.fallback.access
        if access.passes_unidentified:
            yield say.paragraph("routes.all_passed", "routes.send_if_any")
        else:
            yield say.paragraph("routes.open" if access.public else "routes.closed", "routes.send")
        if not facts.setup.with_identify:
            yield from _other_credentials(facts.policy, say)
    else:
        yield say.paragraph("routes.all_open")

    rule_rows: list[list[Figure]] = []
    for route_name, descriptions in facts.listed_routes.items():
        # These rules are the same on every plan, so any description will do.
        rules = list(_rules(descriptions[0], facts, say))
        if rules:
            rule_rows.append([Code(route_name), say.joined(rules, "; ")])
    if rule_rows:
        yield say.table(["route", "rules"], rule_rows)

    limit_rows = rows_by_route(facts, lambda description: own_limits(description, say), say)
    if limit_rows:
        yield say.paragraph("routes.limited")
        yield say.table_by_environment(["route", "name", "counted"], limit_rows)


def _other_credentials(policy: Policy, say: Translator) -> Iterator[Block]:
    """Explain the ways to authenticate besides an API key in one of the two usual headers."""
    if jwt := policy.jwt:
        issuers = say.joined(map(Code, jwt.issuers))
        audiences = say.joined(map(Code, jwt.audiences))
        yield say.paragraph("routes.jwt", issuers=issuers, audiences=audiences)
    if places := policy.api_key_places:
        texts = [say("routes.basic")] if places.basic else []
        texts += [say("routes.query", name=Code(name)) for name in places.parameters]
        texts += [say("routes.header", name=Code(name.decode())) for name in places.headers]
        if places.subprotocol:
            texts.append(say("routes.subprotocol"))
        yield say.paragraph("routes.also_in", places=say.joined(texts, "; "))


def _rules(description: RouteDescription, facts: PageFacts, say: Translator) -> Iterator[Text]:
    """State a route's rules, apart from its limits, its costs in units and its size caps."""
    fallback = facts.fallback
    yield from _access_rules(description, fallback, say)
    yield from _spending_rules(description, say)
    if description.chooser:
        yield say("routes.cases", field=Code(description.chooser.name))
    # A gate that only decides leaves every idempotency key to the API, which may honour it or not.
    if description.idempotency.mode != "optional" and not facts.setup.only_deciding:
        yield say(f"routes.idempotency_{description.idempotency.mode}")
    if description.idempotency.reruns:
        yield say("routes.rerun")
    # What happens in an outage is stated only where it differs from unlisted routes (`fallback`).
    if description.outage.is_served != fallback.outage.is_served and not description.access.exempt:
        yield say("routes.outage_local" if description.outage.is_served else "routes.outage_refuse")


def _access_rules(
    description: RouteDescription, fallback: RouteDescription, say: Translator
) -> Iterator[Text]:
    access = description.access
    if access.public:
        yield say("routes.exempt" if access.exempt else "routes.public")
    elif access.anonymous_plan:
        account_limit = description.policy.plans[access.anonymous_plan].limits[0]
        phrase = "routes.anonymous_uncounted" if account_limit.shadow else "routes.anonymous"
        yield say(phrase, plan=access.anonymous_plan, rate=say.limit(account_limit))
    elif access.passes_unidentified:
        if not fallback.access.passes_unidentified:
            yield say("routes.passed")
    elif fallback.access.public or fallback.access.passes_unidentified:
        # Needing credentials is worth saying only if unlisted routes (`fallback`) need none.
        yield say("routes.guarded")
    # `by_method` is filled only if the route's methods differ in access. It then replaces `scope`.
    if access.scope and not access.by_method:
        yield say("routes.scope", scope=Code(access.scope))
    for group in access.by_method:
        if group.scope:
            yield say("routes.scope_for", scope=Code(group.scope), methods=", ".join(group.methods))


def _spending_rules(description: RouteDescription, say: Translator) -> Iterator[Text]:
    """Name the route's quotas, and say if one request counts as several."""
    for entry in description.limits:
        if entry.limit.is_quota and not (entry.limit.all_routes or entry.limit.shadow):
            yield say("routes.quota", name=Code(entry.limit.name))
    request_cost = description.request_cost
    if request_cost.per_item:
        yield say("routes.costs_batch")
    elif request_cost.in_route_limits > 1:
        yield say("routes.cost", cost=request_cost.in_route_limits)
    if request_cost.in_account_limit > 1:
        yield say("routes.account_cost", cost=request_cost.in_account_limit)
