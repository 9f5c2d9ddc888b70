"""A relayed answer has headers about the seller's own account with the vendor. No caller may see them."""

import pytest

from comporta.dialects.writing import DIALECTS

SELLERS = [
    *("x-ratelimit-limit-requests", "X-RateLimit-Remaining-Tokens", "OpenAI-Organization", "openai-project"),
    *("anthropic-ratelimit-output-tokens-limit", "anthropic-priority-input-tokens-limit"),
    *("anthropic-fast-input-tokens-limit", "anthropic-organization-id", "anthropic-workspace-id"),
]
HARMLESS = ["openai-poll-after-ms", "openai-version", "retry-after"]
HEADERS = [(name, "777") for name in (*SELLERS, *HARMLESS)]
POLICY = """
quotas.tokens = { limit = "900000/month", unit = "tokens" }
[routes]
"POST /openai".costs.tokens = "openai"
"POST /anthropic".costs.tokens = "anthropic"
"POST /cases" = { choose_by = "body.model", cases.big.costs.tokens = "openai" }
"POST /own".costs.tokens = 5
"""


async def asgi_relay(_scope, _receive, send):
    headers = [(name.encode(), value.encode()) for name, value in HEADERS]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body"})


def wsgi_relay(_environ, start_response):
    start_response("200 OK", list(HEADERS))
    return [b""]


def relayed(api, line, **options):
    answer = api.call(line, json={"model": "big"}, **options)
    assert answer.status_code == 200
    return [name for name, value in answer.headers.multi_items() if value == "777"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_route_whose_cost_names_a_vendor_hides_them(start_on_edge, edge, dialect):
    api = start_on_edge(f'dialect = "{dialect}"\n{POLICY}', app=wsgi_relay if edge == "wsgi" else asgi_relay)
    for line in ("POST /openai", "POST /anthropic", "POST /cases", "POST /openai.json"):
        assert relayed(api, line) == HARMLESS
    assert relayed(api, "POST /openai", key="k") == relayed(api, "POST /openai", key="k") == HARMLESS


def test_our_own_headers_of_the_same_family_are_still_sent(make_api):
    api = make_api(f'dialect = "x-ratelimit"\n{POLICY}', app=asgi_relay)
    assert api.call("POST /openai", json={}).headers["x-ratelimit-remaining"] == "59"


@pytest.mark.parametrize(("dialect", "passed"), [("ietf", SELLERS), ("openai", []), ("anthropic", [])])
def test_only_a_vendors_dialect_hides_them_on_other_routes(make_api, dialect, passed):
    api = make_api(f'dialect = "{dialect}"\n{POLICY}', app=asgi_relay)
    for line in ("POST /own", "POST /unlisted"):
        assert relayed(api, line) == [name.lower() for name in (*passed, *HARMLESS)]
