"""What a request's headers say of its body, and the checks that need no more than that."""

from comporta import bodies
from comporta.bodies import BodyRules
from comporta.engine.limits.route_rules import RouteRules
from comporta.engine.request import Refusal, Request


def check_declared_body(request: Request, rules: RouteRules) -> None:
    """Refuses a body that its headers already show to be unacceptable, before any of it is read."""
    declared, body_rules = request.declared_length or 0, rules.body
    if body_rules or rules.fields:
        request.single(b"content-type")  # This refuses a repeated header.
    if body_rules:
        check_size(body_rules, request.content_type, declared)
    # Comporta does not decompress a body in order to parse it.
    is_parsed = rules.fields or (body_rules and body_rules.parses)
    if is_parsed and content_encoding(request):
        raise Refusal("unsupported_encoding")
    if rules.fields and declared > max_json(body_rules) and bodies.is_json(request.content_type):
        raise Refusal("json_too_large", limit=max_json(body_rules))


def max_json(rules: BodyRules | None) -> int:
    """The size of the largest JSON body in which Comporta looks for a field."""
    if rules is None:
        return bodies.MAX_JSON_FOR_A_FIELD
    return rules.max_json if rules.parses else max(bodies.MAX_JSON_FOR_A_FIELD, rules.max_body or 0)


def content_encoding(request: Request) -> str:
    """The body's Content-Encoding, which is empty if the body is not compressed."""
    named = request.headers.get(b"content-encoding")
    if named is None:
        return ""
    named = named.strip().lower()
    return "" if named == b"identity" else named.decode("latin-1")


def check_size(rules: BodyRules, content_type: str, size: int) -> None:
    cap = rules.wire_cap(content_type)
    if cap is not None and size > cap:
        raise Refusal("body_too_large", limit=rules.content_cap(content_type))
