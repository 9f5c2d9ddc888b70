"""`comporta explain`."""

import tomllib
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from comporta.cli.common import iso, open_gate, print_json, print_table
from comporta.cli.rules import body_caps, counted_per
from comporta.engine.principals import Principal, principal_of
from comporta.engine.records import Account, Override
from comporta.errors import ComportaError
from comporta.openapi.refusals import honours_idempotency_keys
from comporta.policy import read_policy_file
from comporta.policy.limits import Limit, divided
from comporta.policy.routes import Route


class Rule(NamedTuple):
    kind: str
    name: str
    rule: str
    source: str  # "default" where the policy is silent; else "policy", "plan" or "override"
    detail: str = ""  # which plan, or until when
    sandbox: str = ""  # how the sandbox's number follows from the live one

    @property
    def origin_of_number(self) -> str:
        source = " ".join(filter(None, (self.source, self.detail)))
        return f"{source}, {self.sandbox}" if self.sandbox else source


def explain(arguments: Namespace) -> None:
    method, path = _read_request(arguments.request)
    with open_gate(arguments) as gate:
        policy, account, now = gate.policy, gate.accounts.get(arguments.account), gate.store.now()
    if arguments.sandbox and policy.sandbox is None:
        raise ComportaError("The policy has no [sandbox] table, so sandbox API keys get 401.")
    match = policy.routes.match(method, unquote(path), path.encode())
    if match is None:
        raise ComportaError(f"{method} {path} gets 400: this path can be read in more than one way.")
    route, stated = match[0], tomllib.loads(read_policy_file(arguments.policy))
    live, principal = (principal_of(policy, account, now, each) for each in (False, arguments.sandbox))
    rules = list(_Explainer(stated, account.overrides_in_force(now), live, principal, route).rules(method))
    notes = list(_notes(account, principal, route))
    about = {
        "account": account.name,
        "plan": principal.plan.name,
        "environment": principal.caller.environment,
        "timezone": str(principal.zone),
    }
    name = None if route is policy.routes.fallback else route.name
    if arguments.json:
        return print_json(
            {**about, "route": name, "rules": [rule._asdict() for rule in rules], "notes": notes}
        )
    print("{account}: plan {plan}, {environment}, {timezone}".format(**about))
    print(f"{method} {path} matches {f'the route {name}' if name else 'no route of the policy'}.\n")
    print_table(["kind", "name", "rule", "from"], ([*rule[:3], rule.origin_of_number] for rule in rules))
    for note in notes:
        print(f"\n{note}")
    return None


def _read_request(text: str) -> tuple[str, str]:
    words = text.split(maxsplit=1)
    if len(words) != 2 or not words[0].isalpha() or not words[1].startswith("/"):
        raise ComportaError(
            f'Write the request as a method and a path, such as "POST /v1/items", not {text!r}.'
        )
    return words[0].upper(), words[1].strip().partition("?")[0]


def _notes(account: Account, principal: Principal, route: Route) -> Iterator[str]:
    if route.public:
        return
    if account.suspended:
        yield "The account is suspended, so this request gets 403."
    if account.plan != principal.plan.name:
        yield f"The account's plan {account.plan} is gone from the policy, so it has the default plan."


class _Explainer:
    """Lists the rules in the order of checks. `stated` is the policy as its file has it."""

    def __init__(
        self,
        stated: Mapping[str, Any],
        overrides: list[Override],
        live: Principal,
        principal: Principal,
        route: Route,
    ) -> None:
        self._stated, self._overrides, self._route = stated, overrides, route
        self._live, self._principal, self._policy = live, principal, principal.policy
        self._sandbox = principal.caller.sandbox and not route.public  # a public route reads no API key

    def rules(self, method: str) -> Iterator[Rule]:
        route = self._route
        if route.exempt:
            yield Rule("access", "", "exempt from every check", "policy")
            return
        yield Rule(
            "origin", "origin", f"{self._policy.origin.limit} per address", self._source("origin", "limit")
        )
        is_stated = "policy" in (self._source("public"), self._of_route("public"))
        access = "public" if route.public else "needs an API key"
        yield Rule("access", "", access, "policy" if is_stated else "default")
        if route.scope:
            yield Rule("scope", route.scope, "must be on the API key", "policy")
        if not route.public:
            yield from self._account_limits()
        for live, limit in zip(route.limits[0], route.limits[self._sandbox], strict=True):
            rule = f"{limit} {counted_per(limit)}{self._cost(limit)}"
            yield Rule("limit", limit.name, rule, "policy", "", self._division(live, limit))
        if honours_idempotency_keys(route, method):
            yield Rule(
                "idempotency", "", f"idempotency key {route.idempotency}", self._of_route("idempotency")
            )
        yield from map(self._quota, route.quotas)
        if route.body:
            live_caps = body_caps(route.body[0])
            for name, cap in body_caps(route.body[self._sandbox]).items():
                sandbox = "" if cap == live_caps.get(name) else "stated for the sandbox"
                yield Rule("size", name, cap, self._of_route(*name.split(".")), "", sandbox)

    def _account_limits(self) -> Iterator[Rule]:
        principal, cost = self._principal, self._route.account_cost
        for live, limit in zip(self._live.limits, principal.limits, strict=True):
            source = "plan", principal.plan.name
            if limit.name in principal.entitlements.own_limits:
                source = self._override("limit", limit.name)
            elif self._source("plans", principal.plan.name) == "default":
                source = "default", ""
            rule = f"{limit} per account" + f", cost {cost}" * (cost > 1 and limit.algorithm != "concurrency")
            yield Rule("limit", limit.name, rule, *source, self._division(live, limit))

    def _quota(self, name: str) -> Rule:
        principal, quota = self._principal, self._principal.quota(name)
        source = ("plan", principal.plan.name) if name in principal.plan.quotas else ("policy", "")
        source = self._override("quota", name) if name in principal.entitlements.own_quotas else source
        rule = (
            f"{quota}, counting {', '.join(sorted(quota.counts))}"
            if quota.counts
            else f"{quota}{self._cost(quota)}"
        )
        return Rule("quota", name, rule, *source, self._division(self._live.quota(name), quota))

    def _cost(self, limit: Limit) -> str:
        route = self._route
        if limit.algorithm == "concurrency":
            return ""
        return ", cost 1 for each item" if route.costs_batch else f", cost {route.cost}" * (route.cost > 1)

    def _override(self, kind: str, name: str) -> tuple[str, str]:
        ends_at = iso(
            next(each.ends_at for each in self._overrides if (each.kind, each.name) == (kind, name))
        )
        return "override", f"until {ends_at}" if ends_at else ""

    def _division(self, live: Limit, limit: Limit) -> str:
        divide_by = self._policy.divide_by
        if not self._sandbox:
            return ""
        if limit.rate != divided(live.rate, divide_by):
            return "stated for the sandbox"
        return f"{live.count} divided by {divide_by} for the sandbox" if divide_by > 1 else ""

    def _of_route(self, *setting: str) -> str:
        return self._source("routes", self._route.name, *setting)

    def _source(self, *setting: str) -> str:
        table: Any = self._stated
        for name in setting:
            if name not in table:
                return "default"
            table = table[name]
        return "policy"
