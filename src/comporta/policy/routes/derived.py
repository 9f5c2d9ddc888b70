"""Derived routes, for a request that an application could send to more than one handler.

A *derived* route is a copy of one of the policy's routes, with rules added.

Throughout this file, `own` is the route that the request matches as written, and `other` is a route whose
handler it might reach instead. For `GET /v1/audit.json`, they could be `/v1/*` and `GET /v1/audit`.

The functions loop over the fields of `Route`, so a new field counts as a rule unless `_NOT_RULES` lists it.
Two different values of a rule conflict, unless `_stricter` can choose between them.
"""

from dataclasses import fields, replace
from typing import Any, TypeVar

from comporta.bodies import BodyRules
from comporta.policy.routes.route import Openness, Route
from comporta.policy.routes.templates import Segment

# How many derived routes one cache keeps. The engine compiles the rules of each route object that it
# sees, so a derived route must be made once and then reused.
MAX_DERIVED = 16_384

RouteOrBody = TypeVar("RouteOrBody", Route, BodyRules)

# The fields that `_stated_rules` skips. Some only describe a route. Others, such as `public`, are handled
# separately in `adds_rules` and `combined`.
_NOT_RULES = (
    *("name", "methods", "template", "serves", "in_sandbox", "names_vendor"),
    *("public", "exempt", "waives_scope", "passes_unidentified"),
)
# The fields that a request never gains from `other`, because they relax a rule or change the upstream.
_ONLY_FROM_OWN = ("anonymous", "on_store_down", "on_unknown", "upstream")


class _Conflict(Exception):
    """Two routes have values for a rule, and neither value is the stricter."""


def adds_rules(other: Route, own: Route) -> bool:
    """Whether a request under `own` would escape some rule by reaching the handler of `other`."""
    if other.serves:  # Comporta answers that route, so the application has no handler for it
        return False
    # Two routes can be alike for live callers and still differ in the sandbox.
    if other.in_sandbox and adds_rules(other.in_sandbox, own.for_environment(sandbox=True)):
        return True
    # A lower `openness` asks more of a caller. Exempt is the highest, then public, then anonymous.
    if other.openness < own.openness:
        return True
    if _needs_credentials(other) and not _needs_credentials(own):
        return True
    # Otherwise, look for a rule that `other` states and that `own` lacks or has with another value.
    own_rules = _stated_rules(own)
    other_rules = _stated_rules(_without_leniency(other, own))
    return any(value != own_rules.get(name) for name, value in other_rules.items())


def combined(own: Route, other: Route) -> Route | None:
    """A copy of `other` with the rules of both routes, or None if rules conflict, as different scopes do.

    If a limit of `own` counts by a path parameter, the copy's template has the parameters of `own` first.
    A match of the copy must then list the arguments of `own` before those of `other`.
    """
    # Each route carries its sandbox version. Those are combined too, and must not conflict either.
    in_sandbox = None
    if own.in_sandbox or other.in_sandbox:
        in_sandbox = combined(own.for_environment(sandbox=True), other.for_environment(sandbox=True))
        if in_sandbox is None:
            return None
    # The costs of a case have been checked only against those of its own route.
    if (own.cases and other.costs) or (other.cases and own.costs):
        return None
    try:
        route = _with_rules_of_both(own, _without_leniency(other, own))
    except _Conflict:
        return None

    template = other.template
    if counts_by_path(own):
        own_parameters = tuple(Segment("", name) for name in own.template.parameters)
        template = replace(template, segments=own_parameters + template.segments)
    # Access is settled here: the copy is open to a caller with no credentials only if both routes are.
    return replace(
        route,
        template=template,
        public=own.public and other.public,
        exempt=False,
        passes_unidentified=min(own.openness, other.openness) == Openness.PASSES_UNIDENTIFIED,
        anonymous=None if _needs_credentials(other) else route.anonymous,
        in_sandbox=in_sandbox,
    )


def refusing_methods(route: Route, methods: frozenset[str]) -> Route:
    """A copy of a POST's route that refuses a body whose `_method` names one of these methods."""
    body = route.body or BodyRules()
    body = replace(body, refused_methods=methods | body.refused_methods)
    in_sandbox = refusing_methods(route.in_sandbox, methods) if route.in_sandbox else None
    return replace(route, body=body, in_sandbox=in_sandbox)


def counts_by_path(route: Route) -> bool:
    """Whether one of the route's limits has a setting such as `per = "path.id"`."""
    limits = [*route.limits, *(limit for case in route.cases or () for limit in case.limits)]
    return any(str(per).startswith("path.") for limit in limits for per in limit.per or ())


def _needs_credentials(route: Route) -> bool:
    return route.openness == Openness.NEEDS_CREDENTIALS


def _stated_rules(holder: Route | BodyRules) -> dict[str, Any]:
    """The rules whose values are not the default, by the name of their field."""
    stated = {}
    for field in fields(holder):
        value = getattr(holder, field.name)
        if field.name not in _NOT_RULES and value != field.default:
            stated[field.name] = value
    return stated


def _without_leniency(other: Route, own: Route) -> Route:
    """A copy of `other` that has the values of `own` for every setting that could loosen a route."""
    from_own = {name: getattr(own, name) for name in _ONLY_FROM_OWN}
    if other.idempotency == "off":
        from_own["idempotency"] = own.idempotency
    return replace(other, **from_own)


def _with_rules_of_both(own: RouteOrBody, other: RouteOrBody) -> RouteOrBody:
    """A copy of `other` that also has the rules of `own`. Where both state a rule, the stricter holds."""
    other_rules = _stated_rules(other)
    changes = _stated_rules(own)
    for name, own_value in changes.items():
        if name in other_rules and other_rules[name] != own_value:
            changes[name] = _stricter(name, own_value, other_rules[name])
    return replace(other, **changes)


def _stricter_body(own: BodyRules, other: BodyRules) -> BodyRules:
    """A route that parses JSON has caps on it even if it states none, so those defaults count too."""
    body = _with_rules_of_both(own, other)
    capping = [body, *(each for each in (own, other) if each.parses)]
    return replace(
        body,
        max_json=min(each.max_json for each in capping),
        max_depth=min(each.max_depth for each in capping),
    )


def _stricter(name: str, own_value: Any, other_value: Any) -> Any:
    """A value for the field `name` that is at least as strict as both of these different values."""
    if name in ("limits", "quotas"):
        return tuple(dict.fromkeys(other_value + own_value))  # those of both routes, each once
    if name == "body":
        return _stricter_body(own_value, other_value)
    if name == "idempotency":
        return "required"  # neither value is the default, so one is "required" and the other "off"
    if name.startswith("max_"):
        return min(own_value, other_value)
    if name.endswith("cost"):
        return max(own_value, other_value)
    raise _Conflict
