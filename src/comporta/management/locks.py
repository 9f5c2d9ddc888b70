"""Ends the lock that a guard on failures has put on someone, such as a user who mistyped a password."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from comporta.accounts.entitlements import Entitlements, entitlements_of
from comporta.accounts.loading import read_with_api_key
from comporta.accounts.terms import principal_of
from comporta.engine.limits.decisions import Meters, decide
from comporta.engine.limits.meter import Meter, Reading
from comporta.engine.limits.route_rules import RouteRules, demands_of, is_counted_for_caller, rules_for
from comporta.engine.origin.addresses import Origin
from comporta.engine.subjects import is_within_account, own_subject
from comporta.errors import AccountError, NotFound
from comporta.management.lookup import read_account
from comporta.management.registry import Registry, checked
from comporta.policy import Policy
from comporta.policy.limits import Limit
from comporta.policy.routes.route import Route
from comporta.policy.routes.templates import parse_route
from comporta.policy.values import suggestion
from comporta.runtime.folding import as_guessed
from comporta.stores.flows import run
from comporta.stores.stored_names import subject_across_accounts, subject_within


class GuardedRoute(NamedTuple):
    route: str
    # For each of the route's guards, what the values of `unlock` stand for, such as ("body.email",).
    values: list[tuple[str, ...]]


class Locks(Registry):
    def guarded_routes(self) -> list[GuardedRoute]:
        """The routes that have a guard on failures."""
        policy = self._policy()
        routes = (*policy.routes.routes, policy.routes.fallback)
        listed = (GuardedRoute(route.name, _values_of_guards(policy, route)) for route in routes)
        return [each for each in listed if each.values]

    def end(self, route_name: str, values: Sequence[object]) -> bool:
        """Ends the lock and clears the failures in each of the route's guards that `values` suit.

        Returns False if there was nothing to clear.
        """
        policy, texts = self._policy(), [str(value) for value in values]
        route = _route_named(policy, route_name)
        expected = _values_of_guards(policy, route)
        if not expected:
            raise AccountError(f"The route {route.name!r} has no limit with `counts` or `lock_for`.")
        counts = dict(self._counts_named(route, texts))
        if not counts:
            ways = " Or give ".join(f"{' and then '.join(names) or 'no value'}." for names in expected)
            raise AccountError(f"These values suit no guard of {route.name!r}. Give {ways}")

        now = self._store.now()
        meters, subjects = Meters(counts.values()), [subject for subject, _ in counts]
        readings = run(decide(meters, subjects, now, peek=True), self._store).readings
        spent = [each for each in readings if each.remaining < each.limit.count]
        self._require_unchanged("The lock", {})
        self._stop_if_previewing({}, lambda: _effects_of_ending(route, spent))
        if not spent:
            return False
        clearing = [operation for each in spent for operation in each.meter.clear(each.subject, now)]
        # The values may be personal, such as an email address, so the audit log does not get them.
        details = {"route": route.name, "limits": sorted({each.limit.name for each in spent})}
        return self._write(None, "lock.end", details, clearing)

    def _counts_named(self, route: Route, values: list[str]) -> Iterator[tuple[tuple[str, str], Meter]]:
        """Each count that the values name, as its subject and counter, with a meter that only reads it."""
        policy, now = self._policy(), self._store.now()
        for rules, guard in _guards(policy, route, _kinds_of_caller(policy, route)):
            names = _value_names(rules, guard)
            if len(names) != len(values):
                continue
            given = dict(zip(names, values, strict=True))
            if "origin" in given and not Origin(given["origin"].strip(), policy.origin).known:
                continue
            if "account" in given:
                yield from self._counts_of_account(route, guard.name, given)
            else:
                origin = Origin(given.get("origin", "").strip(), policy.origin)
                subject = _subject(rules, guard, given, own_subject(rules, None, origin))
                yield (subject, guard.counter), rules.meter(guard, 0, now)

    def _counts_of_account(
        self, route: Route, guard_name: str, given: dict[str, str]
    ) -> Iterator[tuple[tuple[str, str], Meter]]:
        """The account's own plan, overrides and calendar say which counter its guard uses."""
        policy, now = self._policy(), self._store.now()
        try:
            stored, account = read_account(self._store, given["account"])
        except NotFound:  # The values may be meant for another of the route's guards.
            return
        principal = principal_of(policy, account, stored.last, now)
        if "api_key" in given:  # After a rotation, an API key is still counted under the first one's id.
            _, api_key = run(read_with_api_key(account.name, given["api_key"].strip()), self._store)
            given = {**given, "api_key": api_key.counted_as} if api_key else given
        for rules, guard in _guards(policy, route, [principal.entitlements]):
            if guard.name == guard_name and _value_names(rules, guard) == tuple(given):
                subject = _subject(rules, guard, given, principal.subject)
                yield (subject, guard.counter), rules.meter(guard, 0, now)


def _effects_of_ending(route: Route, spent: list[Reading]) -> Iterator[str]:
    if not spent:
        yield f"These values have no lock and no failed attempt on {route.name}."
    for reading in spent:
        limit = reading.limit
        present = (
            f"has {reading.remaining} of {limit.count} attempts left" if reading.remaining else "is locked"
        )
        yield f"On {route.name}, the guard {limit.name} {present} for these values. It will count from zero."


def _route_named(policy: Policy, name: str) -> Route:
    methods, template = checked("route", parse_route, name)
    for route in (*policy.routes.routes, policy.routes.fallback):
        if set(route.methods) == set(methods) and route.template.shape == template.shape:
            return route
    known = [route.name for route in policy.routes.routes]
    raise NotFound(f"The policy has no route {name!r}. {suggestion(name, known)}")


def _kinds_of_caller(policy: Policy, route: Route) -> list[Entitlements | None]:
    """The entitlements of each plan, and None for a caller with no account, if the route serves those."""
    if route.public:
        return [None]
    on_plans = [entitlements_of(policy, plan, False, policy.calendar) for plan in policy.plans.values()]
    return [*on_plans, None] if route.anonymous or route.passes_unidentified else [*on_plans]


def _guards(
    policy: Policy, route: Route, callers: list[Entitlements | None]
) -> Iterator[tuple[RouteRules, Limit]]:
    cases_with_guards = [case for case in route.cases or () if any(limit.statuses for limit in case.limits)]
    for entitlements in callers:
        for case in (None, *cases_with_guards):
            rules = rules_for(policy, route, entitlements, case)
            yield from ((rules, each.limit) for each in demands_of(rules) if each.limit.statuses)


def _values_of_guards(policy: Policy, route: Route) -> list[tuple[str, ...]]:
    guards = _guards(policy, route, _kinds_of_caller(policy, route))
    return list(dict.fromkeys(_value_names(rules, guard) for rules, guard in guards))


def _value_names(rules: RouteRules, guard: Limit) -> tuple[str, ...]:
    """What an operator gives to name one of the guard's counts. That is its `per`, after any account."""
    per = [
        each if isinstance(each, str) else f"function {place}" for place, each in enumerate(guard.per or ())
    ]
    if guard.per is not None and not is_within_account(guard):
        return tuple(per)
    if rules.entitlements and not rules.entitlements.anonymous:
        return tuple(per) if "account" in per else ("account", *per)
    # A caller with no account is counted by its origin, and has no user and no API key.
    return ("origin", *(each for each in per if each not in ("origin", "account", "user", "api_key")))


def _subject(rules: RouteRules, guard: Limit, given: dict[str, str], own: str) -> str:
    """The subject of a request with the `given` values. `own` is that of its account or origin."""
    if is_counted_for_caller(guard, rules.entitlements):
        return own
    per_values = []
    for place, per in enumerate(guard.per or ()):
        if not isinstance(per, str):
            per_values.append(given[f"function {place}"])
        elif per == "origin":
            per_values.append(Origin(given[per].strip(), rules.policy.origin).subject)
        elif per in ("user", "api_key"):
            per_values.append(given.get(per, ""))
        else:  # The account is in `own` already.
            per_values.append("" if per == "account" else as_guessed(given[per]))
    if is_within_account(guard):
        return subject_within(own, per_values)
    return subject_across_accounts("live", per_values)
