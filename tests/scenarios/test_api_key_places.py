"""`also_in`: API keys from callers that cannot set a header."""

import base64
import logging

import pytest
from websockets.sync.client import connect

from comporta import Policy, PolicyError
from tests.support.issuer import ISSUER, SECRET, token
from tests.support.processes import program

POLICY = """
api_keys.also_in = ["basic", "query.api_key", "subprotocol"]
routes."GET /open".public = true
routes."GET /alive".exempt = true
"""
IMPORTED = "an+imported/secret=0123456789"


def basic(user, password=""):
    return {"authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


def test_no_other_place_is_read_unless_it_is_listed(make_api):
    api = make_api('api_keys.also_in = "query.key"')
    assert api.call(f"GET /?api_key={api.secret}", basic(api.secret), secret=None).status_code == 401
    assert api.call(f"GET /?key={api.secret}", secret=None).status_code == 200


def test_a_secret_in_the_query_goes_no_further(start_on_edge, caplog):
    caplog.set_level(logging.DEBUG, "comporta")
    api = start_on_edge(POLICY)
    api.gate.keys.import_secret("acme", IMPORTED)
    sent = {
        f"/a?x=%41+b&api_key={api.secret}&&y": "/a?x=%41+b&&y",
        f"/a?api%5Fkey={api.secret}&api_key=second": "/a",
        f"/a?api_key={IMPORTED}": "/a",
        f"/open?api_key={api.secret}&my_api_key=1": "/open?my_api_key=1",
        f"/alive?api_key={api.secret}": "/alive",
    }
    assert {each: api.call(f"GET {each}", secret=None).json()["target"] for each in sent} == sent
    assert api.call(f"GET /a?api_key={api.secret}x", secret=None).status_code == 401
    assert api.secret not in repr(api.app.calls) + caplog.text


def test_basic_carries_a_secret_as_the_name_or_the_password(start_on_edge):
    api = start_on_edge(POLICY)
    api.gate.keys.import_secret("acme", IMPORTED)
    right = basic(api.secret), basic(api.secret, "x"), basic("api", api.secret), basic("api", IMPORTED)
    assert [api.call("GET /a", each, secret=None).status_code for each in right] == [200] * 4
    assert api.call("GET /open", basic(api.secret), secret=None).status_code == 200
    assert not any({"authorization", "x-api-key"} & call.headers.keys() for call in api.app.calls)
    wrong = basic("api", "wrong"), basic(""), {"authorization": "Basic A"}, {"authorization": "Basic"}
    assert [api.call("GET /a", each, secret=None).status_code for each in wrong] == [401] * 4


def test_the_applications_own_basic_credentials_reach_it(start_on_edge):
    api, own = start_on_edge(POLICY), basic("ann", "her password")
    api.call("GET /open", own, secret=None)
    api.call("GET /a", own | {"x-api-key": api.secret}, secret=None)
    api.call(f"GET /a?api_key={api.secret}", own, secret=None)
    assert [call.headers["authorization"] for call in api.app.calls] == [own["authorization"]] * 3


def test_a_secret_is_no_part_of_a_fingerprint(start_on_edge):
    api = start_on_edge(POLICY)
    other = api.gate.keys.create("acme").secret
    answers = [
        api.call(f"POST /a?api_key={api.secret}&x=1", secret=None, key="k"),
        api.call(f"POST /a?x=1&api_key={other}", secret=None, key="k"),
        api.call("POST /a?x=1", basic(other), secret=None, key="k"),
        api.call("POST /a?x=1", key="k"),
    ]
    assert [each.json().get("call") for each in answers] == [1] * 4


def test_a_token_from_the_query_goes_on_as_a_header(start_on_edge, monkeypatch):
    monkeypatch.setenv("JWT_SECRET", SECRET)
    api = start_on_edge(
        POLICY + f'jwt = {{secret_env = "JWT_SECRET", issuer = "{ISSUER}", audience = "api"}}'
    )
    assert api.call(f"GET /a?api_key={token()}", secret=None).json()["target"] == "/a"
    assert api.app.calls[0].headers["authorization"] == f"Bearer {token()}"


@pytest.mark.parametrize("edge", ["asgi", "gateway"])
def test_a_handshake_chooses_one_of_the_subprotocols_offered(start_on_edge):
    api = start_on_edge(POLICY)
    url, chosen = f"ws://{api.base_url.netloc.decode()}/", []
    for offered in (
        ["bearer", api.secret],
        ["bearer", api.secret, "chat"],
        ["chat", api.secret],
        [api.secret],
    ):
        with connect(url, subprotocols=offered) as socket:
            chosen.append(socket.subprotocol)
            socket.send("echo")
            assert socket.recv(20) == "echo"
    assert chosen == ["bearer", "chat", "chat", api.secret]
    assert [call.headers.get("sec-websocket-protocol") for call in api.app.calls] == [
        None,
        "chat",
        "chat",
        None,
    ]


def test_a_browser_opens_a_websocket(make_api):
    from playwright.sync_api import sync_playwright

    script = """([url, offered]) => new Promise(resolve => {
        const socket = new WebSocket(url, offered);
        socket.onopen = () => socket.send("echo");
        socket.onmessage = event => resolve(event.data);
        socket.onerror = () => resolve("failed");
    })"""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        for edge in ("asgi", "gateway"):
            api = make_api(POLICY, edge)
            page.goto(f"{api.base_url}/open")
            url = f"ws://{api.base_url.netloc.decode()}/"
            offers = ["bearer", api.secret], [api.secret], ["bearer", "wrong"]
            assert [page.evaluate(script, [url, each]) for each in offers] == ["echo", "echo", "failed"]


@pytest.mark.parametrize("place", ["cookie", "query", "query.", "query.a&b", 1])
def test_an_unknown_place_is_named(place):
    with pytest.raises(PolicyError, match=r"api_keys\.also_in"):
        Policy(api_keys={"also_in": [place]})


def test_the_upstream_sees_an_api_key_in_no_header(make_api):
    api = make_api('routes."/open".public = true')
    imported = "an-imported-secret-of-another-form"
    api.gate.keys.import_secret("acme", imported)
    for line, secret in (("GET /", api.secret), ("GET /", imported), ("GET /open", api.secret)):
        twice = {"api-key": secret, "x_goog_api_key": secret, "x-auth": f"Token {secret}", "x-kept": "yes"}
        basic = {
            "x-api-key": secret,
            "authorization": "Basic " + base64.b64encode(f"{secret}:".encode()).decode(),
        }
        for headers in (twice, basic):
            assert api.call(line, headers, secret=secret).status_code == 200
    assert [
        name
        for call in api.app.calls
        for name, value in call.headers.items()
        if "key" in name or "auth" in name
    ] == []
    assert api.app.calls[0].headers["x-kept"] == "yes"


def test_an_api_key_may_be_in_a_header_that_the_policy_names(start_on_edge):
    api = start_on_edge('api_keys.also_in = ["header.Api-Key"]\nroutes."/open".public = true')
    assert api.call("GET /", {"api-key": api.secret}, secret=None).status_code == 200
    assert api.call("GET /", {"api-key": api.secret}).status_code == 200
    assert api.call("GET /", {"api-key": "wrong"}, secret=None).status_code == 401
    assert api.call("GET /open", {"api-key": "the application's own"}, secret=None).status_code == 200
    assert [call.headers.get("api-key") for call in api.app.calls] == [None, None, "the application's own"]
