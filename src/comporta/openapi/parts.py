"""The pieces that Comporta contributes to an OpenAPI document."""

import json
from copy import deepcopy
from datetime import UTC, datetime
from typing import Any

from comporta.dialects.writing import Dialect
from comporta.engine.usage import QuotaUsage, Usage

Json = dict[str, Any]

API_KEY_HEADER = "ComportaApiKey"
SECURITY_SCHEMES: dict[str, Json] = {
    "ComportaBearer": {"type": "http", "scheme": "bearer", "description": "An API key."},
    API_KEY_HEADER: {"type": "apiKey", "in": "header", "name": "X-API-Key", "description": "An API key."},
}
_ERROR = "ComportaError"

# Each with its type and its description.
_IETF_HEADERS = {
    "RateLimit-Policy": ("string", "Each allowance by name: `q` requests in `w` seconds."),
    "RateLimit": ("string", "Each allowance by name: `r` requests remain, and it resets in `t` seconds."),
}
_X_RATELIMIT_HEADERS = {
    "X-RateLimit-Limit": ("integer", "The requests allowed in one window."),
    "X-RateLimit-Remaining": ("integer", "The requests left in this window, after this one."),
    "X-RateLimit-Reset": ("integer", "The seconds until the window resets."),
}
_OTHER_HEADERS = {
    "Retry-After": ("integer", "The seconds to wait before trying again."),
    "WWW-Authenticate": ("string", "The scheme to authenticate with, or the scope that is missing."),
    "Idempotency-Key": ("string", "The request's idempotency key, if it had one."),
    "Idempotent-Replayed": ("string", "`true` if this is the stored answer to an earlier attempt."),
}


def components(dialect: Dialect, api_keys: bool) -> dict[str, Json]:
    headers = {
        name: {"description": description, "schema": {"type": kind}}
        for name, (kind, description) in (_limit_headers(dialect) | _OTHER_HEADERS).items()
    }
    sections = {"headers": headers, "schemas": {_ERROR: _error_schema(dialect)}}
    return sections | ({"securitySchemes": deepcopy(SECURITY_SCHEMES)} if api_keys else {})


def carries_api_key(scheme: Json) -> bool:
    """Whether a scheme that the application declared already says where the API key goes."""
    if scheme.get("type") == "apiKey":
        return (scheme.get("in"), scheme.get("name", "").lower()) == ("header", "x-api-key")
    return (scheme.get("type"), scheme.get("scheme", "").lower()) == ("http", "bearer")


def header_names(dialect: Dialect, status: str, idempotent: bool) -> list[str]:
    names = list(_limit_headers(dialect))
    if status in ("429", "503") or (idempotent and status == "409"):
        names.append("Retry-After")
    if status in ("401", "403"):
        names.append("WWW-Authenticate")
    if idempotent and status != "401":
        names += ("Idempotency-Key", "Idempotent-Replayed")
    return names


def idempotency_key(required: bool) -> Json:
    return {
        "name": "Idempotency-Key",
        "in": "header",
        "required": required,
        "description": "Unique to one operation. A repeat gets the first answer, and does not run again.",
        "schema": {"type": "string", "minLength": 1, "maxLength": 255},
    }


def error_with_codes(dialect: Dialect, codes: list[str]) -> Json:
    narrowed: Json = {"properties": {_code_member(dialect): {"enum": codes}}}
    if not dialect.problems:
        narrowed = {"properties": {"error": narrowed}}
    return {"allOf": [{"$ref": f"#/components/schemas/{_ERROR}"}, narrowed]}


def usage_operation(dialect: Dialect) -> Json:
    quota = QuotaUsage("reports", 50, "day", 47, datetime(2030, 1, 16, tzinfo=UTC), 3, 120)
    example = Usage("acme", "default", "live", "UTC", (quota,)).document(dialect.language)
    content = {"application/json": {"schema": _schema_like(example), "example": example}}
    return {
        "summary": "Usage",
        "operationId": "comporta_usage",
        "responses": {"200": {"description": "What the account has used of its quotas.", "content": content}},
    }


def _limit_headers(dialect: Dialect) -> dict[str, tuple[str, str]]:
    return _IETF_HEADERS if dialect.problems else _X_RATELIMIT_HEADERS


def _code_member(dialect: Dialect) -> str:
    return "codigo" if dialect.language == "pt" else "code"


def _error_schema(dialect: Dialect) -> Json:
    """Read off a real error, so that it cannot drift from what the dialect writes."""
    return _schema_like(json.loads(dialect.error_body("unauthenticated", ())))


def _schema_like(example: object) -> Json:
    if isinstance(example, dict):
        properties = {name: _schema_like(value) for name, value in example.items()}
        return {"type": "object", "properties": properties, "required": list(example)}
    if isinstance(example, list):
        return {"type": "array", "items": _schema_like(example[0])}
    return {"type": "integer" if isinstance(example, int) else "string"}
