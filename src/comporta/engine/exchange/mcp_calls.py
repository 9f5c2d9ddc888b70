"""What a route with cases must know of the Model Context Protocol (MCP), which sends JSON-RPC over HTTP.

An MCP client takes an HTTP error for a fault of the connection. Version 1 of the official Python client ends
its whole session, and version 2 drops our message. So a refused call gets a 200 that holds a JSON-RPC error,
which fails that call alone.
"""

import json

from comporta import bodies
from comporta.bodies import BodyRefused
from comporta.bodies.byte_range import ByteRange
from comporta.engine.context import Answer, Context
from comporta.engine.request import Refusal, Request
from comporta.policy.routes.cases import Chooser

CallId = str | int

_TOOL_NAME = "params.name"
# A caller that is past a limit gets no more of the worker's time than it takes to read a body of this size.
_MAX_READ_WHEN_REFUSED = 32 * 1024


def is_from_mcp_client(request: Request) -> bool:
    """MCP has its clients accept both of these types. Other callers of JSON-RPC keep the HTTP statuses."""
    accepted = request.headers.get(b"accept", b"")
    return b"text/event-stream" in accepted and b"application/json" in accepted


def may_be_small_call(context: Context) -> bool:
    """Whether a request that a limit has refused is worth reading for the id of an MCP call."""
    cases, request = context.route.cases, context.request
    if not (cases and cases.are_chosen_by_body and context.principal and is_from_mcp_client(request)):
        return False
    try:
        return 0 < (request.declared_length or 0) <= _MAX_READ_WHEN_REFUSED
    except Refusal:
        return False


def id_of_call(body: ByteRange, content_type: str, max_json: int) -> CallId | None:
    """The id of the JSON-RPC call in the body. It is None for a notification, a reply or any other body."""
    try:
        members = bodies.field_values(body, content_type, ("jsonrpc", "id", "method"), max_json=max_json)
    except BodyRefused:
        return None
    call_id = members.get("id")
    if members.get("jsonrpc") != "2.0" or "method" not in members or isinstance(call_id, bool | float):
        return None
    return call_id


def may_name_a_prompt(chooser: Chooser) -> bool:
    """Whether the route chooses by MCP's name of a tool. `prompts/get` puts a prompt's name there too."""
    return chooser.name == _TOOL_NAME and not chooser.required


def as_failed_call(answer: Answer, call_id: CallId, context: Context) -> Answer:
    """Rewrites a refusal as the JSON-RPC error of the call. The error's code is the HTTP status."""
    refusal, principal = answer.refusal, context.principal
    assert refusal
    # A client answers these two by getting a better token, but only if it sees the status. An API key's
    # scopes cannot grow in that way.
    has_api_key = principal is not None and principal.caller.api_key_id
    if answer.status == 401 or (refusal.cause == "insufficient_scope" and not has_api_key):
        return answer

    dialect = context.policy.dialect
    details: dict[str, object] = {"code": dialect.wordings[refusal.cause].code}
    if refusal.retry_after:
        details["retry_after"] = refusal.retry_after
    message = dialect.message(refusal.cause, refusal.figures)
    error = {"code": answer.status, "message": message, "data": details}
    body = json.dumps({"jsonrpc": "2.0", "id": call_id, "error": error}).encode()
    of_body = {b"content-type": b"application/json", b"content-length": b"%d" % len(body)}
    kept = [header for header in answer.headers if header[0] not in of_body]
    return Answer(200, [*of_body.items(), *kept], body, refusal)
