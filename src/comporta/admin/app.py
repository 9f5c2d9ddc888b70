"""Serves the admin API, the metrics and the console's files over HTTP."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from comporta.admin.access import Access, Bearer
from comporta.admin.api import ENDPOINTS
from comporta.admin.endpoint import AdminEndpoint, CsvFile
from comporta.admin.openapi import openapi_document
from comporta.admin.operator import Operator
from comporta.admin.problems import EXPECTED_ERRORS, bad_input, problem_response
from comporta.errors import StoreUnavailable
from comporta.gate import Gate
from comporta.management.review import BadValue, Previewed
from comporta.monitoring import prometheus

MAX_BODY = 65_536  # The most bytes that a request's body may have.

_CONSOLE_FOLDER = Path(__file__).with_name("console")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_SECURITY_HEADERS = {
    # Together, `require-trusted-types-for` and `trusted-types 'none'` make the browser refuse to turn any
    # string into markup. So a hostile account name cannot inject a script into the console.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
    " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
    " require-trusted-types-for 'script'; trusted-types 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


class _MethodHandler(NamedTuple):
    """Answers one method of one path, for an admin token that has at least `role`."""

    role: str
    answer: Callable[[Request, Bearer], Awaitable[Response]]


def admin_app(gate: Gate, token: str | None = None) -> Starlette:
    """Return an ASGI application that you can mount under any prefix.

    `token` is an admin token with the role operator. It defaults to the value of COMPORTA_ADMIN_TOKEN.
    """
    access = Access(gate, token)

    # Each path gets one route, with a handler for each of its methods. A handler names the role it needs.
    handlers_by_path: defaultdict[str, dict[str, _MethodHandler]] = defaultdict(dict)
    handlers_by_path["/metrics"]["GET"] = _MethodHandler("metrics", partial(_send_metrics, gate))
    handlers_by_path["/api/openapi.json"]["GET"] = _MethodHandler("viewer", _send_openapi)
    for endpoint in ENDPOINTS:
        answer = partial(_call_endpoint, gate, endpoint)
        handlers_by_path[endpoint.path][endpoint.method] = _MethodHandler(endpoint.role, answer)

    routes = [_guarded_route(gate, access, path, handlers) for path, handlers in handlers_by_path.items()]
    routes += [_console_route(file) for file in _CONSOLE_FOLDER.iterdir() if file.suffix in _MEDIA_TYPES]
    error_handlers = dict.fromkeys(EXPECTED_ERRORS, partial(_send_problem, gate))
    return Starlette(routes=routes, exception_handlers=error_handlers)


def _guarded_route(gate: Gate, access: Access, path: str, handlers: Mapping[str, _MethodHandler]) -> Route:
    """Return a route that checks the admin token, and then calls the handler of the request's method."""

    async def handle(request: Request) -> Response:
        handler = handlers["GET" if request.method == "HEAD" else request.method]
        bearer = await access.require(request, handler.role)
        # The housekeeper reloads the policy when its file changes. A process that serves only admin
        # requests has nothing else that would start the housekeeper.
        if not gate.housekeeper.running:
            gate.housekeeper.start()
        response = await handler.answer(request, bearer)
        response.headers.update(_SECURITY_HEADERS)
        return response

    return Route(path, handle, methods=list(handlers))


def _console_route(file: Path) -> Route:
    """Return the route of one of the console's files. The files hold no data, so they need no token."""
    # A page loads some thirty small files. From memory, none of them needs a thread.
    content = file.read_bytes()

    async def send(request: Request) -> Response:
        return Response(content, headers=_SECURITY_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    return Route("/" if file.name == "index.html" else f"/console/{file.name}", send)


async def _send_metrics(gate: Gate, request: Request, bearer: Bearer) -> Response:
    return Response(await run_in_threadpool(_read_metrics, gate), media_type=prometheus.CONTENT_TYPE)


def _read_metrics(gate: Gate) -> bytes:
    # An outage must not fail the scrape, because the metrics themselves report that the store is down.
    with suppress(StoreUnavailable):
        gate.monitor.flush()
    return prometheus.exposition(gate.store, gate.policy)


async def _send_openapi(request: Request, bearer: Bearer) -> Response:
    return JSONResponse(openapi_document(ENDPOINTS, mounted_at=request.scope.get("root_path", "")))


async def _send_problem(gate: Gate, request: Request, error: Exception) -> Response:
    response = problem_response(error, gate.policy)
    response.headers.update(_SECURITY_HEADERS)
    return response


async def _call_endpoint(gate: Gate, endpoint: AdminEndpoint, request: Request, bearer: Bearer) -> Response:
    """Read from the request what the endpoint's function asks for, and run the function in a thread."""
    # This application may be mounted under a prefix with parameters, such as `/{tenant}/admin`. The
    # function gets only the parameters of the endpoint's own path.
    arguments = {name: value for name, value in request.path_params.items() if f"{{{name}}}" in endpoint.path}
    if endpoint.takes_bearer:
        arguments["bearer"] = bearer
    query = dict(request.query_params)
    if endpoint.makes_change:
        seen = _read_seen(query.pop("if_unchanged", "{}"))
        arguments["operator"] = Operator(bearer.name, seen, wants_preview=endpoint.is_preview)
    if endpoint.query_type:
        arguments["query"] = _read_query(query, endpoint.query_type)
    if endpoint.body_type:
        arguments["body"] = await _read_body(request, endpoint.body_type)
    try:
        result = await run_in_threadpool(endpoint.function, gate, **arguments)
    except Previewed as stopped:
        result = stopped.preview
    if isinstance(result, CsvFile):
        return await _send_file(request, result)
    return Response(msgspec.json.encode(result), endpoint.status, media_type="application/json")


async def _send_file(request: Request, file: CsvFile) -> Response:
    """Send a file as it is read. An error half way breaks the connection, so no part passes for the whole."""
    headers = {"content-disposition": f'attachment; filename="{file.name}"'}
    # In HTTP/1.0, which proxies often speak, a broken connection looks like the end of a streamed file.
    if request.scope.get("http_version") == "1.0":
        return Response(await run_in_threadpool("".join, file.chunks), headers=headers, media_type="text/csv")
    # The first chunk is read before the status is sent, so that most errors still get a proper answer.
    first_chunk = await run_in_threadpool(lambda: next(file.chunks))
    return StreamingResponse(chain([first_chunk], file.chunks), headers=headers, media_type="text/csv")


def _read_seen(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        message = 'In the query: if_unchanged is a JSON object, such as {"plan": "default"}.'
        raise BadValue(message, "if_unchanged") from None


def _read_query(query: dict[str, str], query_type: Any) -> Any:
    try:
        # Every value in a query is text. `strict=False` lets msgspec turn it into a number, a date or a bool.
        return msgspec.convert(query, query_type, strict=False)
    except msgspec.ValidationError as error:
        raise bad_input("query", error) from None


async def _read_body(request: Request, body_type: Any) -> Any:
    """Decode the JSON body as `body_type`. An empty body counts as `{}`, so all members get defaults."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY:
                raise HTTPException(413, f"A body may have up to {MAX_BODY} bytes.")
        return msgspec.json.decode(body or b"{}", type=body_type)
    except msgspec.ValidationError as error:
        # The body is JSON, but its members are not those that the endpoint takes.
        raise bad_input("body", error) from None
    except (msgspec.DecodeError, UnicodeDecodeError, ClientDisconnect) as error:
        raise HTTPException(400, f"The body must be JSON in UTF-8. {error}") from None
