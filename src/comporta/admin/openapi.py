"""The OpenAPI document, made from the endpoints' signatures."""

from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from msgspec import json

from comporta.admin.documents import Problem
from comporta.admin.endpoints import Endpoint

_REFERENCE = "#/components/schemas/{name}"
_ROLES = "Each operation names the least role that may call it: metrics, then viewer, then operator."


def openapi_document(endpoints: list[Endpoint], mounted_at: str) -> dict[str, Any]:
    types = [Problem, *(kind for each in endpoints for kind in (each.body, each.result) if kind)]
    references, schemas = json.schema_components(types, ref_template=_REFERENCE)
    reference_to = dict(zip(types, references, strict=True))
    metrics = {"200": {"description": "OK", "content": {"text/plain": {"schema": {"type": "string"}}}}}
    paths: dict[str, dict[str, Any]] = {
        "/metrics": {
            "get": {
                "operationId": "read_metrics",
                "summary": "Read Prometheus metrics.",
                "security": [{"adminToken": ["metrics"]}],
                "responses": metrics,
            }
        }
    }
    for endpoint in endpoints:
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = _operation(endpoint, reference_to)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Comporta admin API", "version": version("comporta")},
        "servers": [{"url": mounted_at or "/"}],
        "security": [{"adminToken": []}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"adminToken": {"type": "http", "scheme": "bearer", "description": _ROLES}},
        },
    }


def _operation(endpoint: Endpoint, reference_to: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    def content(kind: Any, media_type: str = "application/json") -> dict[str, Any]:
        return {"content": {media_type: {"schema": reference_to[kind]}}}

    operation = {
        "operationId": endpoint.function.__name__,
        "summary": endpoint.function.__doc__,
        "security": [{"adminToken": [endpoint.role]}],
        "parameters": _parameters(endpoint),
        "responses": {
            str(endpoint.status): {
                "description": HTTPStatus(endpoint.status).phrase,
                **content(endpoint.result),
            },
            "default": {"description": "An error", **content(Problem, "application/problem+json")},
        },
    }
    return operation | ({"requestBody": content(endpoint.body)} if endpoint.body else {})


def _parameters(endpoint: Endpoint) -> list[dict[str, Any]]:
    parameters: list[dict[str, Any]] = []
    if "{api_key_id}" in endpoint.path:
        parameters.append(
            {"name": "api_key_id", "in": "path", "required": True, "schema": {"type": "string"}}
        )
    if endpoint.query:
        query = json.schema(endpoint.query)["$defs"][endpoint.query.__name__]
        for name, schema in query["properties"].items():
            required = name in query["required"]
            parameters.append({"name": name, "in": "query", "required": required, "schema": schema})
    return parameters
