"""What `comporta explain` prints: each rule that one request would meet, and where the rule comes from."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from comporta.accounts.entitlements import Entitlements
from comporta.accounts.model import Account, ApiKey, Override
from comporta.describe.describing import describe_route
from comporta.describe.description import LimitEntry, RouteDescription
from comporta.describe.text.wording import cap_words, cost_words, credentials_words, limit_words
from comporta.dialects.causes import CAUSES
from comporta.engine.request import Refusal
from comporta.engine.usage import QuotaUsage
from comporta.management.credits import Credit
from comporta.policy import Policy
from comporta.policy.limits import Limit, divided
from comporta.policy.routes.route import Route

_STATED_FOR_SANDBOX = "stated for the sandbox"


class ExplainedCaller(NamedTuple):
    """Who sends the request. With the defaults, this is a caller with no credentials and no plan."""

    entitlements: Entitlements | None = None
    # The caller's entitlements outside the sandbox. A sandbox caller's figures are compared with them.
    live_entitlements: Entitlements | None = None
    account: Account | None = None
    overrides: Sequence[Override] = ()
    credits: Sequence[Credit] = ()
    quota_usage: Sequence[QuotaUsage] = ()
    api_key: ApiKey | None = None  # Both entitlements have its caps.
    api_key_state: str = "active"


class ExplainedRule(NamedTuple):
    """One row of the explanation. The fields are also the members of its JSON."""

    kind: str
    name: str
    rule: str
    source: str  # This is a `RuleSource`, or "account" for credits.
    detail: str = ""  # This names the plan, or says when an override or a credit ends.
    sandbox: str = ""  # This says how the sandbox's figure follows from the live one.
    case: str = ""  # This names the case that adds the rule. It is empty if every request meets the rule.

    def cells(self) -> list[str]:
        source = self.source
        if self.detail:
            source += f" {self.detail}"
        if self.sandbox:
            source += f", {self.sandbox}"
        return [self.kind, self.name, self.rule, source]


class Explanation:
    """The rules that a caller meets with one method on one route, or in one action."""

    def __init__(
        self, policy: Policy, route: Route, method: str, caller: ExplainedCaller, value: str | None = None
    ) -> None:
        """`value` chooses one of the route's cases. If it chooses none, every case is listed."""
        self._policy = policy
        self._method = method
        self._caller = caller
        # A command cannot see the application's `identify`. An account that no operator created hints at one,
        # unless tokens explain it.
        self._may_have_identify = bool(caller.account and caller.account.external and not policy.jwt)
        self._description = describe_route(policy, route, caller.entitlements)
        self._live_description = describe_route(policy, route, caller.live_entitlements)
        self.route_name = None if route is policy.routes.fallback else route.name
        self.chooser = self._description.chooser

        self._value = value
        case = route.cases.for_value(value) if route.cases and value is not None else None
        self.case_name = case.name if case else None
        if case:
            self._description = self._description.in_case(case.name)
            self._live_description = self._live_description.in_case(case.name)

    def document(self) -> dict[str, object]:
        return {
            **self._about_caller(),
            "route": self.route_name,
            "choose_by": str(self.chooser) if self.chooser else None,
            "case": self.case_name,
            "shadow": self._policy.shadow,
            "rules": [rule._asdict() for rule in self.rules()],
            "notes": list(self.notes()),
        }

    def caller_line(self) -> str:
        """Introduce the caller, as in "acme: plan pro, live, UTC"."""
        about = self._about_caller()
        nobody = "Work for no account" if self._description.is_action else "A caller with no credentials"
        name = about["account"] or nobody
        plan = f"plan {about['plan']}" if about["plan"] else "no plan"
        line = f"{name}: {plan}, {about['environment']}, {about['timezone']}"
        if about["api_key_id"]:
            line += f", API key {about['api_key_id']}"
        if about["billing_day"] != 1:
            line += f", billing day {about['billing_day']}"
        return line

    def _about_caller(self) -> dict[str, object]:
        account = self._caller.account
        entitlements = self._caller.entitlements
        return {
            "account": account.name if account else None,
            "api_key_id": self._caller.api_key.id if self._caller.api_key else None,
            "plan": entitlements.plan.name if entitlements else None,
            "environment": "sandbox" if entitlements and entitlements.sandbox else "live",
            "timezone": str(entitlements.calendar.zone if entitlements else self._policy.timezone),
            "billing_day": account.billing_day if account else 1,
        }

    def notes(self) -> Iterator[str]:
        """Say what the rules do not show, such as why the request is certain to be refused."""
        account = self._caller.account
        description = self._description
        if self._policy.shadow:
            yield "The policy is in shadow mode. A limit or a quota that is marked (shadow) refuses nothing."
        if description.is_action and not account:
            yield "These are only the action's own rules. Name an account to see its plan's, and its quotas."
        if description.is_unidentified:
            yield "The application answers this caller, who has no account and so spends no quota."
        if account and not description.access.public:
            if account.suspended:
                yield "The account is suspended, so this request gets 403."
            if self._caller.api_key_state != "active":
                yield f"The API key is {self._caller.api_key_state}, so it identifies nobody."
            if account.plan and account.plan != description.plan_name:
                gone = account.plan
                yield f"The account's plan {gone} is gone from the policy, so it has the default plan."
        if self.chooser and self._value is not None and not self.case_name:
            yield f"This request gets {self._refusal_words(Refusal('unknown_case', field=self.chooser.name))}"
        elif refusal := description.certain_refusal:
            what = "action" if description.is_action else "request"
            yield f"This {what} gets {self._refusal_words(refusal)}"
        else:
            yield from self._refusals_of_cases()

    def _refusals_of_cases(self) -> Iterator[str]:
        """Name the cases that are certain to be refused, with one note for each reason."""
        names_by_refusal: dict[str, list[str]] = {}
        for each in self._description.cases:
            if each.case and each.certain_refusal:
                names_by_refusal.setdefault(self._refusal_words(each.certain_refusal), []).append(
                    each.case.name
                )
        for words, names in names_by_refusal.items():
            yield f"A request in the case {' or '.join(names)} gets {words}"

    def _refusal_words(self, refusal: Refusal) -> str:
        return (
            f"{CAUSES[refusal.cause].status}: {self._policy.dialect.message(refusal.cause, refusal.figures)}"
        )

    def rules(self) -> Iterator[ExplainedRule]:
        """List the rules in the order in which a request meets them."""
        description = self._description
        access = description.access
        if access.exempt:
            yield ExplainedRule("access", "", "exempt from every check", access.source)
        else:
            if not description.is_action:
                yield from self._access()
            yield from self._choice()
            yield from self._case_rules(description)
            limits_and_quotas = list(self._limits_and_quotas(description, self._live_description))
            yield from (rule for rule in limits_and_quotas if rule.kind == "limit")
            yield from self._idempotency()
            for rule in limits_and_quotas:
                if rule.kind == "quota":
                    yield rule
                    yield from self._credits(rule.name)
            yield from _unit_costs(description)
            yield from self._sizes()
            yield from self._outage()
        yield from self._upstream()
        yield from self._rules_of_each_case()

    def _choice(self) -> Iterator[ExplainedRule]:
        if self.chooser:
            otherwise = "400" if self.chooser.required else "only the route's own rules"
            words = f"chooses the case; a request with no value gets {otherwise}"
            yield ExplainedRule("choice", str(self.chooser), words, "policy")

    def _rules_of_each_case(self) -> Iterator[ExplainedRule]:
        """List what each case adds to the route. A quota's credits are listed only the first time."""
        listed_quotas = {entry.limit.name for entry in self._description.limits if entry.limit.is_quota}
        for of_case, live in zip(self._description.cases, self._live_description.cases, strict=True):
            for rule in (
                *self._case_rules(of_case),
                *self._limits_and_quotas(of_case, live),
                *_unit_costs(of_case),
            ):
                if not rule.case:
                    continue
                yield rule
                if rule.kind == "quota" and rule.name not in listed_quotas:
                    listed_quotas.add(rule.name)
                    yield from (each._replace(case=rule.case) for each in self._credits(rule.name))

    def _access(self) -> Iterator[ExplainedRule]:
        origin = self._description.origin
        yield ExplainedRule("origin", "origin", f"{origin.limit} per address", origin.source)

        access = self._description.access
        credentials = credentials_words(self._policy)
        if self._may_have_identify:
            credentials = f"what `identify` accepts ({credentials}, if you have no `identify`)"
        if access.anonymous_plan:
            words = f"takes {credentials}, or no credentials on the plan {access.anonymous_plan}"
        elif access.public:
            words = "public"
        elif access.passes_unidentified:
            words = f"takes {credentials}, and passes any other caller on to the application"
        else:
            words = f"needs {credentials}"
        yield ExplainedRule("access", "", words, access.source)

        if access.scope:
            yield self._scope_rule(access.scope)

    def _scope_rule(self, scope: str) -> ExplainedRule:
        holder = "API key or JWT" if self._policy.jwt else "API key"
        words = "must be among the caller's scopes" if self._may_have_identify else f"must be on the {holder}"
        return ExplainedRule("scope", scope, words, "policy")

    def _case_rules(self, description: RouteDescription) -> Iterator[ExplainedRule]:
        """A row that says which values choose the described case, and one for any scope that it needs."""
        case = description.case
        if case is None:
            return
        if case.name == "*":
            words = "any other value"
        elif case.name.endswith("*"):
            words = f"values that start with {case.name[:-1]}, in any letter case"
        else:
            words = "that value, in any letter case"
        yield ExplainedRule("case", case.name, words, "policy", case=case.name)
        if case.scope:
            yield self._scope_rule(case.scope)._replace(case=case.name)

    def _limits_and_quotas(
        self, description: RouteDescription, live: RouteDescription
    ) -> Iterator[ExplainedRule]:
        """A row for each limit and quota. Its live version explains a sandbox figure."""
        for entry, live_entry in zip(description.limits, live.limits, strict=True):
            kind = "quota" if entry.limit.is_quota else "limit"
            if entry.source == "override":
                detail = _until(self._end_of_override(kind, entry.limit.name))
            else:
                detail = self._plan_behind(entry.source)
            yield ExplainedRule(
                kind,
                entry.limit.name,
                self._limit_words(entry),
                entry.source,
                detail=detail,
                sandbox=self._sandbox_words(entry.limit, live_entry.limit),
                case=description.case.name if description.case and entry.of_case else "",
            )

    def _limit_words(self, entry: LimitEntry) -> str:
        """State a limit, and what the request costs in it if that is not 1."""
        words = limit_words(entry.limit, self._description)
        if "user" in (entry.limit.per or ()):
            words += (
                ", counted by origin" if self._description.is_unidentified else ", if the caller names one"
            )
        if entry.limit.unit:  # A cost in a unit has a row of its own.
            return words
        if entry.sized_by:  # With no unit, only a batch can decide the cost.
            words += ", cost 1 for each item"
        elif entry.cost > 1:
            words += f", cost {entry.cost}"
        return words

    def _end_of_override(self, kind: str, name: str) -> float | None:
        """When an override ends. An override that the application stated is not stored, and has no end."""
        by_name = {override.name: override for override in self._caller.overrides if override.kind == kind}
        return by_name[name].ends_at if name in by_name else None

    def _plan_behind(self, source: str) -> str:
        """The name of the caller's plan if the plan is the source of a figure, and otherwise nothing."""
        plan_name = self._description.plan_name
        return plan_name if plan_name and source == "plan" else ""

    def _sandbox_words(self, limit: Limit, live_limit: Limit) -> str:
        """Say how a sandbox figure came about: stated outright, or divided. Empty if it is the live one."""
        if limit.capped:  # A cap is never divided.
            return ""
        divide_by = self._policy.divide_by
        if self._description.in_sandbox and limit.rate != divided(live_limit.rate, divide_by):
            return _STATED_FOR_SANDBOX
        if limit.rate != live_limit.rate:
            return f"{live_limit.count} divided by {divide_by} for the sandbox"
        return ""

    def _idempotency(self) -> Iterator[ExplainedRule]:
        if self._description.honours_idempotency_keys(self._method):
            idempotency = self._description.idempotency
            words = f"idempotency key {idempotency.mode}"
            if idempotency.reruns:
                words += ", run again if its answer is lost"
            yield ExplainedRule("idempotency", "", words, idempotency.source)

    def _credits(self, quota_name: str) -> Iterator[ExplainedRule]:
        """A row for each active credit of a quota, and one for any debt, which is a negative balance."""
        for credit in self._caller.credits:
            if credit.quota == quota_name and credit.state == "active":
                words = f"{credit.left} left of {credit.amount}"
                yield ExplainedRule("credits", quota_name, words, "account", detail=_until(credit.expires_at))
        for usage in self._caller.quota_usage:
            if usage.name == quota_name and usage.credits is not None and usage.credits < 0:
                words = f"{-usage.credits} owed"
                yield ExplainedRule(
                    "credits", quota_name, words, "account", detail="the next credit repays it"
                )

    def _sizes(self) -> Iterator[ExplainedRule]:
        """A row for each cap on the body. A cap that differs from the live one was stated for the sandbox."""
        body = self._description.body
        live_words = {cap.setting: words for cap, words in cap_words(self._live_description.body.caps)}
        for cap, words in cap_words(body.caps):
            sandbox = "" if words == live_words.get(cap.setting) else _STATED_FOR_SANDBOX
            detail = self._plan_behind(cap.source)
            yield ExplainedRule("size", cap.setting, words, cap.source, detail=detail, sandbox=sandbox)
        # A body with no cap of its own is bounded by the room in which Comporta keeps it.
        if body.spool_cap:
            for cap, words in cap_words((body.spool_cap,)):
                yield ExplainedRule("size", cap.setting, words, cap.source)

    def _outage(self) -> Iterator[ExplainedRule]:
        outage = self._description.outage
        if outage.is_served:
            yield ExplainedRule("outage", "", "counted in each worker while the store is down", outage.source)

    def _upstream(self) -> Iterator[ExplainedRule]:
        if upstream := self._description.upstream:
            words = ", ".join(upstream.urls)
            if upstream.chosen_by == "default":
                words += ", unless --upstream is given"
            yield ExplainedRule("upstream", upstream.name, words, upstream.source)


def _unit_costs(description: RouteDescription) -> Iterator[ExplainedRule]:
    for entry in description.unit_costs:
        case_name = description.case.name if description.case and entry.of_case else ""
        yield ExplainedRule("cost", entry.cost.unit, cost_words(entry.cost), entry.source, case=case_name)


def _until(ends_at: float | None) -> str:
    if not ends_at:
        return ""
    return f"until {datetime.fromtimestamp(ends_at, UTC).isoformat(timespec='seconds')}"
