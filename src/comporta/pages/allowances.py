"""The sections that state the policy's figures: limits, quotas and sizes."""

import json
from collections.abc import Iterator
from datetime import datetime

from comporta.bodies import BodyRules
from comporta.engine.usage import QuotaUsage, Usage
from comporta.pages.document import Block, Code, Example, Text
from comporta.pages.voice import Figure, Voice
from comporta.policy import Policy
from comporta.policy.limits import Limit, Per
from comporta.policy.routes import Route


def limits(policy: Policy, say: Voice) -> Iterator[Block]:
    yield say.heading("limits")
    if has_accounts(policy):
        yield say.paragraph("limits.account", "limits.window")
        rows: list[list[Figure]] = []
        for name in policy.docs.plans:
            own, *others = zip(*policy.plans[name].limits, strict=True)
            rows.append([name, *map(say.limit, own)])
            for both in others:
                if not both[0].shadow:
                    rows.append(
                        [say("limits.named", plan=name, name=Code(both[0].name)), *map(say.limit, both)]
                    )
        yield say.by_environment("plan", rows)
        if policy.sandbox:
            divided = ["limits.divided"] * (policy.divide_by > 1)
            yield say.paragraph("limits.sandbox", *divided, divide_by=policy.divide_by)
    origin = policy.origin
    if not origin.limit.shadow:
        yield say.paragraph(
            "limits.origin", rate=say.limit(origin.limit), prefix=Code(f"/{origin.ipv6_prefix}")
        )


def has_accounts(policy: Policy) -> bool:
    return any(not route.public for route in (*policy.routes.routes, policy.routes.fallback))


def routes(policy: Policy, say: Voice) -> Iterator[Block]:
    listed = [route for route in policy.routes.routes if route.serves in (None, "usage")]
    yield say.heading("routes")
    if has_accounts(policy):
        yield say.paragraph(
            "routes.open" if policy.routes.fallback.public else "routes.closed", "routes.send"
        )
    else:
        yield say.paragraph("routes.all_open")
    if rows := [
        [Code(each.name), say.joined(rules, "; ")]
        for each in listed
        if (rules := [*_rules(each, policy, say)])
    ]:
        yield say.table("route rules", rows)
    limited = [
        [Code(route.name), Code(live.name), _counted(live, policy, say), say.limit(live), say.limit(sandbox)]
        for route in listed
        for live, sandbox in zip(*route.limits, strict=True)
        if not live.shadow
    ]
    if limited:
        yield say.paragraph("routes.limited")
        yield say.by_environment("route name counted", limited)


def _rules(route: Route, policy: Policy, say: Voice) -> Iterator[Text]:
    if route.public:
        yield say("routes.exempt" if route.exempt else "routes.public")
    elif policy.routes.fallback.public:
        yield say("routes.guarded")
    if route.scope:
        yield say("routes.scope", scope=Code(route.scope))
    yield from (say("routes.quota", name=Code(name)) for name in route.quotas)
    if route.costs_batch or route.cost > 1:
        yield say("routes.costs_batch" if route.costs_batch else "routes.cost", cost=route.cost)
    if route.account_cost > 1:
        yield say("routes.account_cost", cost=route.account_cost)
    if route.idempotency != "optional":
        yield say(f"routes.idempotency_{route.idempotency}")
    if route.on_unknown == "rerun":
        yield say("routes.rerun")


def _counted(limit: Limit, policy: Policy, say: Voice) -> Text:
    def each(per: Per) -> Text:
        kind, _, name = per.partition(".") if isinstance(per, str) else ("function", "", "")
        return say(f"per.{kind}", name=Code(name))

    counted = say.joined(map(each, limit.per), " + ") if limit.per else say("per.everyone")
    shared = limit.name in policy.limits and policy.limits[limit.name][0].owner == limit.owner
    return say("per.shared", counted=counted) if shared else counted


def quotas(policy: Policy, say: Voice) -> Iterator[Block]:
    spent = [name for name in policy.quotas if any(name in route.quotas for route in policy.routes.routes)]
    usage = next((route for route in policy.routes.routes if route.serves == "usage"), None)
    if not policy.quotas:
        return
    yield say.heading("quotas")
    yield say.paragraph("quotas.about", zone=Code(str(policy.timezone)))
    rows: list[list[Figure]] = []
    for name, both in policy.quotas.items():
        plans = [policy.plans[plan] for plan in policy.docs.plans]
        changed = any(name in plan.quotas for plan in plans)
        for plan in plans if changed else plans[:1]:
            figures = map(say.limit, plan.quotas.get(name, both))
            rows.append([Code(name), plan.name if changed else say("quotas.any_plan"), *figures])
    yield say.by_environment("quota plan", rows)
    for name, (quota, _) in policy.quotas.items():
        if quota.counts:
            codes = say.joined(map(Code, sorted(quota.counts)))
            closes = ["quotas.closes"] * (name in spent)
            yield say.paragraph("quotas.counts", *closes, name=Code(name), codes=codes)
    if usage:
        scoped = ["quotas.usage_scope"] * bool(usage.scope)
        yield say.paragraph("quotas.usage", *scoped, route=Code(usage.name), scope=Code(usage.scope or ""))
        yield _usage_example(policy)


def _usage_example(policy: Policy) -> Example:
    plan, name = policy.plans[policy.docs.plans[0]], next(iter(policy.quotas))
    quota = plan.quotas.get(name, policy.quotas[name])[0]
    resets_at = datetime(2030, 2, 1, tzinfo=policy.timezone)
    used = QuotaUsage(name, quota.count, quota.rate.span.unit, quota.count - 1, resets_at, 1, 1)
    document = Usage("acme", plan.name, "live", str(policy.timezone), (used,)).document(
        policy.dialect.language
    )
    return Example("json", json.dumps(document, indent=2, ensure_ascii=False))


def sizes(policy: Policy, say: Voice) -> Iterator[Block]:
    bodies = {route.name: route.body for route in policy.routes.routes if route.body}
    rows: list[list[Figure]] = [
        [Code(name), what, live, sandbox]
        for name, both in bodies.items()
        for (what, live), (_, sandbox) in zip(_caps(both[0], say), _caps(both[1], say), strict=True)
    ]
    if rows:
        yield say.heading("sizes")
        yield say.paragraph("sizes.about")
        yield say.by_environment("route what", rows)
        live_rules = [both[0] for both in bodies.values()]
        notes = ["multipart"] + ["plain"] * any(rules.inspects for rules in live_rules)
        notes += ["zip"] * any(rules.zip for rules in live_rules)
        notes += ["months"] * any(rules.period for rules in live_rules)
        yield say.bullets("sizes", notes)


def _caps(rules: BodyRules, say: Voice) -> Iterator[tuple[Text, Figure]]:
    """What is capped, and at how much."""
    plain, multipart = rules.content_cap(""), rules.content_cap("multipart/form-data")
    if multipart is not None:
        yield say("sizes.body"), say.size(multipart)
    if rules.zip:
        yield say("sizes.files"), rules.zip.file_cap
        yield say("sizes.expanded"), say.size(rules.zip.expanded_cap)
        if rules.zip.max_ratio:
            yield say("sizes.ratio"), say("sizes.times", ratio=rules.zip.max_ratio)
    if batch := rules.batch:
        yield (
            say("sizes.items" if batch.field else "sizes.items_of_body", field=Code(batch.field)),
            batch.max_items,
        )
    if period := rules.period:
        yield say("sizes.period", start=Code(period.start), end=Code(period.end)), period.max_months
    if (batch or period) and plain is not None:
        if rules.max_body is not None:
            yield say("sizes.json"), say.size(min(plain, rules.max_json))
        yield say("sizes.depth"), rules.max_depth
