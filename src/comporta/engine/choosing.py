"""Chooses a request's case, and so the rules that it is decided under.

A header or a query parameter chooses before the request is decided. A field of the body chooses when the body
is checked. Unless the body is small, that is after the decision, so that a refused caller costs no reading.
"""

from dataclasses import replace

from comporta import bodies
from comporta.bodies import BodyRefused
from comporta.engine.limits.route_rules import RouteRules
from comporta.engine.request import Refusal, Request, refusal_of_body
from comporta.policy.routes.route import Route


def rules_by_head(rules: RouteRules, request: Request) -> RouteRules:
    """The rules of the case that the request's head chooses. If it chooses none, they refuse the request."""
    cases = rules.route.cases
    assert cases
    if cases.are_chosen_by_body:
        return rules
    place, name, _ = cases.chooser
    try:
        value = bodies.choice_in_query(request.query, name) if place == "query" else _in_header(request, name)
        return rules_by_value(rules, value)
    except BodyRefused as error:
        refusal = refusal_of_body(error)
    except Refusal as error:
        refusal = error.with_traceback(None)  # A traceback would keep these frames alive.
    return replace(rules, refusal=refusal, checks_headers=True)


def rules_by_value(rules: RouteRules, value: str | None) -> RouteRules:
    """The rules of the case that `value` chooses. Raises a Refusal if it should choose one and does not."""
    cases = rules.route.cases
    assert cases
    # An application may take an empty value for none and run its default, which may cost more than "*".
    if cases.chooser.required and not (value and value.strip()):
        raise Refusal("missing_case", field=cases.chooser.name)
    if value is None:
        return rules
    case = cases.for_value(value)
    if case is None:
        raise Refusal("unknown_case", field=cases.chooser.name)
    return rules.for_case(case)


def choosing_header(route: Route, request: Request) -> bytes | None:
    """The value of the header that chooses the route's case. None if no header chooses it."""
    if route.cases and route.cases.chooser.place == "header":
        return request.headers.get(route.cases.chooser.name.lower().encode())
    return None


def _in_header(request: Request, name: str) -> str | None:
    """The header's value. Raises a Refusal if the application might see another value, or none."""
    wanted = name.lower().encode()
    value = request.single(wanted)
    has_twin = any(each != wanted and each.replace(b"_", b"-") == wanted for each in request.headers)
    dropped_by_proxies = map(bytes.strip, request.headers.get(b"connection", b"").lower().split(b","))
    # WSGI reads `X_Model` as `X-Model`, and joins repeated headers with commas.
    if has_twin or wanted in dropped_by_proxies or b"," in (value or b""):
        raise Refusal("unclear_case", field=name)
    return None if value is None else value.strip().decode(errors="replace")
