"""The official MCP client and server, with the gateway between them."""

import asyncio
import json

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import MCPServer

from comporta import Caller
from tests.support.edges import asgi_serving, code
from tests.support.processes import ROOT, free_port

MODELS = ROOT / "tests/support/models.toml"
AS_MCP_CLIENT = {"accept": "application/json, text/event-stream"}
TOOLS = """
[quotas]
searches = "1/day"

[routes."POST /mcp"]
choose_by = { field = "body.params.name", required = false }
cases.search.quotas = ["searches"]
cases.wipe.scope = "admin"
"""


def mcp_server():
    server = MCPServer("tools", log_level="CRITICAL")

    @server.tool()
    def search(words: str) -> str:
        return f"found {words}"

    @server.tool()
    def echo(words: str) -> str:
        return words

    @server.prompt(name="search")
    def search_prompt() -> str:
        return "Search well."

    return server.streamable_http_app()


@pytest.mark.parametrize("mode", ["auto", "legacy"])  # The older protocol has sessions, GET and DELETE.
def test_only_tool_calls_are_charged_and_a_spent_tool_blocks_nothing_else(make_api, cleanup, mode):
    api = make_api(MODELS, upstream=cleanup.enter_context(asgi_serving(mcp_server(), lifespan="on")))
    api.gate.credits.add("acme", "spend", 2500)
    answered = []

    async def note(response):
        answered.append((response.request.method, response.status_code))

    async def call(client, tool):
        try:
            return (await client.call_tool(tool, {"words": "cats"})).content[0].text
        except MCPError as error:
            return error.code, error.data["code"], error.message

    async def session():
        options = {"headers": {"x-api-key": api.secret}, "event_hooks": {"response": [note]}}
        async with (
            httpx2.AsyncClient(**options, trust_env=False) as http,
            Client(streamable_http_client(f"{api.base_url}/mcp", http_client=http), mode=mode) as client,
        ):
            assert [each.name for each in (await client.list_tools()).tools] == ["search", "echo"]
            await client.get_prompt("search")
            assert (api.used("searches"), api.used("spend")) == (0, 0)

            assert [await call(client, "search") for _ in range(2)] == ["found cats"] * 2
            status, error_code, message = await call(client, "search")
            assert (status, error_code) == (429, api.gate.policy.dialect.wordings["daily_quota"].code)
            assert "searches" in message
            assert [await call(client, "echo") for _ in range(2)] == ["cats"] * 2
            assert "spend" in (await call(client, "echo"))[2]

            assert (await client.get_prompt("search")).messages[0].content.text == "Search well."
            api.gate.credits.add("acme", "spend", 500)
            assert await call(client, "echo") == "cats"

    asyncio.run(asyncio.wait_for(session(), 30))
    assert (api.used("searches"), api.used("spend")) == (2, 3000)
    # Version 1 of the client ends its session at any HTTP error.
    assert max(status for _, status in answered) < 300
    assert {method for method, _ in answered} == ({"POST", "GET", "DELETE"} if mode == "legacy" else {"POST"})


def rpc(api, tool, headers=AS_MCP_CLIENT, secret=..., **members):
    message = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": tool}} | members
    return api.call("POST /mcp", headers, secret=secret, json=message)


def test_a_refused_call_is_an_error_of_that_call_on_every_edge(start_on_edge):
    api = start_on_edge(TOOLS)
    rpc(api, "search")
    plain, refused = rpc(api, "search", headers={}), rpc(api, "search", id='é"')
    assert (plain.status_code, code(plain)) == (429, "daily_quota_exceeded")
    assert (refused.status_code, refused.headers["content-type"]) == (200, "application/json")
    details = {"code": "daily_quota_exceeded", "retry_after": 43_200}
    error = {"code": 429, "message": plain.json()["detail"], "data": details}
    assert refused.json() == {"jsonrpc": "2.0", "id": 'é"', "error": error}
    assert refused.headers["retry-after"] == "43200"
    assert [rpc(api, tool, id=0).json()["error"]["code"] for tool in ("unknown", "wipe")] == [400, 403]
    assert len(api.app.calls) == 1


def test_a_call_past_the_plans_limit_is_an_error_of_that_call_and_spends_nothing(start_on_edge):
    api = start_on_edge(TOOLS)
    api.gate.accounts.set("acme", limit="1/minute")
    rpc(api, "search", method="prompts/get")
    refusals = []
    api.gate.hooks.refused.append(lambda context, refusal: refusals.append(refusal))
    refused, plain = rpc(api, "search"), rpc(api, "search", headers={})
    assert (refused.status_code, refused.json()["id"], refused.json()["error"]["code"]) == (200, 7, 429)
    for answer in (refused, plain):
        assert answer.headers["ratelimit"].startswith('"default";r=0;t=60')
        assert answer.headers["retry-after"] == "60"
    for members in ({"id": None}, {"padding": "x" * 40_000}):
        assert rpc(api, "search", **members).status_code == 429
    assert (len(refusals), len(api.app.calls), api.used("searches")) == (4, 1, 0)
    api.clock.advance(60)
    assert "error" not in rpc(api, "search").json()


@pytest.mark.parametrize("members", [{"id": None}, {"id": [1]}, {"id": True}, {"jsonrpc": "1.0"}])
def test_what_is_no_call_keeps_its_status(make_api, members):
    assert rpc(make_api(TOOLS), "unknown", **members).status_code == 400


def test_a_client_that_can_get_a_better_token_sees_the_status(make_api):
    api = make_api(TOOLS, "asgi", identify=lambda request: Caller("acme"))
    refused = rpc(api, "wipe")
    assert (refused.status_code, "insufficient_scope" in refused.headers["www-authenticate"]) == (403, True)


def test_an_upstream_that_is_down_fails_only_the_call(make_api):
    api = make_api(TOOLS, upstream=f"http://127.0.0.1:{free_port()}")
    assert (rpc(api, "search").json()["error"]["code"], api.used("searches")) == (502, 0)


@pytest.mark.parametrize(
    ("query", "methods"),
    [
        ("", '"method": "prompts/get", "method": "tools/call"'),
        ("", '"method": "tools/call", "Method": "prompts/get"'),
        ("", '"Method": "prompts/get"'),
        ("?method=prompts/get", '"method": "tools/call"'),
        ("?method=tools/call", '"method": "prompts/get"'),
    ],
)
def test_a_tool_call_cannot_pass_for_a_prompt(make_api, query, methods):
    api = make_api(TOOLS)
    body = f'{{"jsonrpc": "2.0", "id": 1, {methods}, "params": {json.dumps({"name": "search"})}}}'
    answer = api.call(f"POST /mcp{query}", {"content-type": "application/json"}, content=body)
    assert (answer.status_code, api.app.calls) == (400, [])
