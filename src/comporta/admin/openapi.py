"""Builds the admin API's OpenAPI document from the signatures of its endpoints."""

from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from msgspec import json

from comporta.admin.endpoint import AdminEndpoint, CsvFile
from comporta.admin.problems import PROBLEM_MEDIA_TYPE, AdminProblem

JsonObject = dict[str, Any]

_SECURITY_SCHEME = {
    "type": "http",
    "scheme": "bearer",
    "description": "Each operation names the least role that may call it:"
    " metrics, then viewer, then operator.",
}
# The metrics are text and not a struct, so no signature describes them.
_METRICS_OPERATION = {
    "operationId": "read_metrics",
    "summary": "Read Prometheus metrics.",
    "security": [{"adminToken": ["metrics"]}],
    "responses": {"200": {"description": "OK", "content": {"text/plain": {"schema": {"type": "string"}}}}},
}
_IF_UNCHANGED = {
    "name": "if_unchanged",
    "in": "query",
    "required": False,
    "description": "The state that you saw, such as a preview's `state`. If it has moved, the answer is 409.",
    "content": {"application/json": {"schema": {"type": "object"}}},
}


def openapi_document(endpoints: list[AdminEndpoint], mounted_at: str) -> JsonObject:
    """Describe the endpoints. `mounted_at` is the path prefix of the admin application, or is empty."""
    structs: list[Any] = [AdminProblem]
    for endpoint in endpoints:
        if endpoint.body_type:
            structs.append(endpoint.body_type)
        if endpoint.result_type is not CsvFile:
            structs.append(endpoint.result_type)
    # msgspec returns a `$ref` for each struct, in the same order, and the schemas that those point to.
    references, schemas = json.schema_components(structs, ref_template="#/components/schemas/{name}")
    reference_to = dict(zip(structs, references, strict=True))

    paths: dict[str, JsonObject] = {"/metrics": {"get": _METRICS_OPERATION}}
    for endpoint in endpoints:
        operations = paths.setdefault(endpoint.path, {})
        operations[endpoint.method.lower()] = _operation(endpoint, reference_to)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Comporta admin API", "version": version("comporta")},
        "servers": [{"url": mounted_at or "/"}],
        "security": [{"adminToken": []}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"adminToken": _SECURITY_SCHEME}},
    }


def _operation(endpoint: AdminEndpoint, reference_to: dict[Any, JsonObject]) -> JsonObject:
    """Describe one endpoint. `reference_to` maps each struct to the `$ref` of its schema."""

    def content(struct: Any, media_type: str = "application/json") -> JsonObject:
        if struct is CsvFile:
            return {"text/csv": {"schema": {"type": "string"}}}
        return {media_type: {"schema": reference_to[struct]}}

    success = {"description": HTTPStatus(endpoint.status).phrase, "content": content(endpoint.result_type)}
    failure = {"description": "An error", "content": content(AdminProblem, PROBLEM_MEDIA_TYPE)}
    operation: JsonObject = {
        "operationId": endpoint.name,
        "summary": endpoint.summary,
        "security": [{"adminToken": [endpoint.role]}],
        "parameters": _parameters(endpoint),
        "responses": {str(endpoint.status): success, "default": failure},
    }
    if endpoint.body_type:
        operation["requestBody"] = {"content": content(endpoint.body_type)}
    return operation


def _parameters(endpoint: AdminEndpoint) -> list[JsonObject]:
    """Describe the parameters: the id in the path, if there is one, and each member of the query."""
    parameters: list[JsonObject] = []
    if "{api_key_id}" in endpoint.path:
        parameters.append(
            {"name": "api_key_id", "in": "path", "required": True, "schema": {"type": "string"}}
        )
    if endpoint.query_type:
        # msgspec puts a struct's schema under `$defs`, by the name of its class.
        definitions = json.schema(endpoint.query_type)["$defs"]
        query_schema = definitions[endpoint.query_type.__name__]
        for name, schema in query_schema["properties"].items():
            required = name in query_schema["required"]
            parameters.append({"name": name, "in": "query", "required": required, "schema": schema})
    if endpoint.makes_change:
        parameters.append(_IF_UNCHANGED)
    return parameters
