"""Serves the endpoints, the metrics and the console's files over HTTP."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from comporta.admin import billing, managing, on_call, operators, watching
from comporta.admin.access import Access
from comporta.admin.documents import Bearer, Problem
from comporta.admin.endpoints import Endpoint
from comporta.admin.openapi import openapi_document
from comporta.errors import AccountError, AccountExists, NotFound, StoreUnavailable
from comporta.gate import Gate
from comporta.monitoring import prometheus

Handler = Callable[[Request, Bearer], Awaitable[Response]]

MAX_BODY = 65_536
ENDPOINTS = [
    *managing.endpoint,
    *billing.endpoint,
    *on_call.endpoint,
    *operators.endpoint,
    *watching.endpoint,
]

_CONSOLE = Path(__file__).with_name("console")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATUSES = {AccountExists: 409, NotFound: 404, AccountError: 422, StoreUnavailable: 503}
_HEADERS = {
    # Trusted Types, with no policy allowed, leaves the console no way to turn text into markup.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
    " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
    " require-trusted-types-for 'script'; trusted-types 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


def admin_app(gate: Gate, token: str | None = None) -> Starlette:
    """An ASGI application for any prefix. `token` is an operator's, by default COMPORTA_ADMIN_TOKEN."""
    access = Access(gate, token)

    def guarded(path: str, handlers: Mapping[str, tuple[str, Handler]]) -> Route:
        async def handle(request: Request) -> Response:
            role, handler = handlers["GET" if request.method == "HEAD" else request.method]
            bearer = await access.require(request, role)
            if not gate.housekeeper.running:  # it follows the policy's file
                gate.housekeeper.start()
            response = await handler(request, bearer)
            response.headers.update(_HEADERS)
            return response

        return Route(path, handle, methods=list(handlers))

    async def metrics(request: Request, bearer: Bearer) -> Response:
        return Response(await run_in_threadpool(_metrics, gate), media_type=prometheus.CONTENT_TYPE)

    async def openapi(request: Request, bearer: Bearer) -> Response:
        return JSONResponse(openapi_document(ENDPOINTS, request.scope.get("root_path", "")))

    paths: defaultdict[str, dict[str, tuple[str, Handler]]] = defaultdict(dict)
    paths["/metrics"]["GET"], paths["/api/openapi.json"]["GET"] = ("metrics", metrics), ("viewer", openapi)
    for endpoint in ENDPOINTS:
        paths[endpoint.path][endpoint.method] = endpoint.role, _handler(gate, endpoint)
    routes = [guarded(path, handlers) for path, handlers in paths.items()]
    routes += [_console_file(file) for file in _CONSOLE.iterdir() if file.suffix in _MEDIA_TYPES]
    handlers = dict.fromkeys([HTTPException, *_STATUSES], partial(_problem, gate))
    return Starlette(routes=routes, exception_handlers=handlers)


def _console_file(file: Path) -> Route:
    """These hold no data, so they need no token."""

    async def send(request: Request) -> Response:
        return FileResponse(file, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    return Route("/" if file.name == "index.html" else f"/console/{file.name}", send)


def _metrics(gate: Gate) -> bytes:
    with suppress(StoreUnavailable):  # the metrics say so themselves
        gate.monitor.flush()
    return prometheus.exposition(gate.store, gate.policy)


def _handler(gate: Gate, endpoint: Endpoint) -> Handler:
    async def handle(request: Request, bearer: Bearer) -> Response:
        # Of the path's parameters, only ours: the prefix that we are mounted under may have its own.
        arguments = {
            name: value for name, value in request.path_params.items() if f"{{{name}}}" in endpoint.path
        }
        if endpoint.takes_bearer:
            arguments["bearer"] = bearer
        if endpoint.query:
            arguments["query"] = _read_query(request, endpoint.query)
        if endpoint.body:
            arguments["body"] = await _read_body(request, endpoint.body)
        result = await run_in_threadpool(endpoint.function, gate, **arguments)
        return Response(msgspec.json.encode(result), endpoint.status, media_type="application/json")

    return handle


def _read_query(request: Request, kind: Any) -> Any:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise HTTPException(422, f"In the query: {error}") from None


async def _read_body(request: Request, kind: Any) -> Any:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY:
                raise HTTPException(413, f"A body may have up to {MAX_BODY} bytes.")
        return msgspec.json.decode(body or b"{}", type=kind)
    except msgspec.ValidationError as error:
        raise HTTPException(422, f"In the body: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, ClientDisconnect) as error:
        raise HTTPException(400, f"The body must be JSON in UTF-8. {error}") from None


async def _problem(gate: Gate, request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, dict(error.headers or {})
    else:
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        detail, headers = str(error), {"retry-after": "1"} if status == 503 else {}
        if status == 503 and prometheus.local_routes(gate.policy):
            detail = f"Local limits are in force: workers count requests in their own memory. {detail}"
    body = msgspec.json.encode(Problem(HTTPStatus(status).phrase, status, detail))
    return Response(body, status, _HEADERS | headers, "application/problem+json")
