"""Adds what a policy enforces to an OpenAPI document."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from comporta.describe.describing import describe_for_each_caller, describe_posted_form
from comporta.describe.description import with_their_cases
from comporta.describe.possible_refusals import causes_of
from comporta.gate import Gate
from comporta.openapi import operations, parts
from comporta.openapi.parts import Json
from comporta.policy import Policy
from comporta.policy.routes.templates import METHODS

__all__ = ["describe", "install"]


def install(app: Any, gate: Gate, *, api_keys: bool | None = None, prefix: str = "") -> None:
    """Add the gate's policy to a FastAPI application's document. The document follows reloads of the policy.

    `describe` explains the options. By default, `api_keys` is true unless the gate or its middleware has
    `identify`.
    """
    declared_document = app.openapi

    def openapi() -> Json:
        # This is decided each time, because the middleware may be made after this call.
        with_api_keys = _takes_api_keys(app, gate) if api_keys is None else api_keys
        return describe(declared_document(), gate.policy, api_keys=with_api_keys, prefix=prefix)

    app.openapi = openapi


def _takes_api_keys(app: Any, gate: Gate) -> bool:
    # Starlette makes what `add_middleware` names only at the first request, so the gate may not know of it.
    for added in getattr(app, "user_middleware", ()):
        options = getattr(added, "kwargs", {})
        if options.get("gate") is gate:
            return not (options.get("identify") or gate.identify)
    return gate.takes_api_keys


def describe(document: Mapping[str, Any], policy: Policy, *, api_keys: bool = True, prefix: str = "") -> Json:
    """Copy `document`, and add the policy's security, headers and errors. All that it declares is kept.

    Pass `api_keys=False` if the application has its own accounts and describes its own security.
    Pass `prefix="/api"` if the policy says `/api/items` where the document says `/items`, as happens with
    a mounted application.
    """
    described = deepcopy(dict(document))
    components = described.setdefault("components", {})
    paths = described.setdefault("paths", {})
    schemes = parts.security_schemes(policy) if api_keys else {}
    # Where a name is in both, the application's component wins over Comporta's.
    for section, ours in parts.components(policy.dialect, schemes).items():
        components[section] = ours | components.get(section, {})
    _add_usage_endpoint(described, policy, prefix)

    for path, path_item in paths.items():
        for method in METHODS:
            if path_item.get(method.lower()) is not None:
                _complete_operation(described, path_item, method, prefix + path, policy, list(schemes))
    return described


def _add_usage_endpoint(document: Json, policy: Policy, prefix: str) -> None:
    """Add the usage endpoint. Comporta answers it itself, so the application's document does not have it."""
    for route in policy.routes.routes:
        if route.serves == "usage" and route.template.path.startswith(prefix + "/"):
            path_item = document["paths"].setdefault(route.template.path.removeprefix(prefix), {})
            path_item.setdefault("get", parts.usage_operation(policy.dialect, document["openapi"]))


def _complete_operation(
    document: Json, path_item: Json, method: str, path: str, policy: Policy, scheme_names: list[str]
) -> None:
    """Add the rules of the policy's route to one operation of the document."""
    operation = path_item[method.lower()]
    # A path such as /items/{id} is matched as it is written. No fixed text in a route equals "{id}", so the
    # path finds the route that any ordinary id would find.
    route, _ = policy.routes.match(method, path) or (policy.routes.fallback, [])
    if route.exempt:
        return
    descriptions = describe_for_each_caller(policy, route)
    # A form can meet more refusals, because Comporta may check its `_method` field.
    if method == "POST" and operations.takes_form(document, operation):
        descriptions += describe_posted_form(policy, path)

    # Of all that is added below, only the refusals differ between callers. The first description will do
    # for everything else.
    description = descriptions[0]
    if scheme_names and not description.access.public:
        operations.add_security(document, operation, description.access, scheme_names)
    idempotent = description.honours_idempotency_keys(method)
    if idempotent:
        required = description.idempotency.mode == "required"
        operations.add_idempotency_key(document, path_item, operation, required)
    if description.unit_costs:
        operation.setdefault("x-comporta-costs", parts.costs_extension(description))
    if description.chooser:
        operation.setdefault("x-comporta-cases", parts.cases_extension(description))
    if description.outage.is_served:
        operation.setdefault("x-comporta-on-store-down", "local")
    # The limit headers leave out shadow limits, so with no other limit there are no such headers.
    entries = (entry for each in with_their_cases(descriptions) for entry in (each.origin, *each.limits))
    shows_limits = any(not entry.limit.shadow for entry in entries)
    causes = causes_of(descriptions, method)
    operations.add_responses(
        document, operation, policy.dialect, causes, idempotent=idempotent, shows_limits=shows_limits
    )
    if description.chooser:
        operations.add_refusals_of_choosing(operation, policy.dialect, description.chooser)
