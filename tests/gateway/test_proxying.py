"""What crosses the gateway, in both directions."""

import gzip
import hashlib
import random

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from comporta import Caller
from tests.gateway.upstreams import scripted_upstream
from tests.support.application import Application
from tests.support.edges import asgi_serving, read_until
from tests.support.processes import eventually

OPEN = 'routes."/open".public = true\nroutes."/live".exempt = true'
FORGED = {
    "Comporta-Account": "root",
    "comporta_plan": "gold",
    "X-Forwarded-For": "203.0.113.9",
    "X_Forwarded_For": "203.0.113.9",
    "X-Real-IP": "203.0.113.9",
    "Forwarded": "for=203.0.113.9",
    "X-Forwarded-Host": "evil.test",
    "Connection": "x-private, comporta-account",
    "X-Private": "1",
    "Keep-Alive": "timeout=5",
    "Content_Encoding": "gzip",
}


def added(api):
    usual = ("host", "accept", "accept-encoding", "user-agent", "x-forwarded-proto", "via")
    return {name: value for name, value in api.app.calls[-1].headers.items() if name not in usual}


def test_the_upstream_learns_the_caller_from_us_alone(make_api):
    api = make_api(OPEN)
    api.call("GET /x", FORGED | {"X-Own": "kept"}, secret=api.account("José\u00b7100%"))
    assert added(api) == {
        "x-own": "kept",
        "x-forwarded-for": "127.0.0.1",
        "comporta-account": "Jos%C3%A9%C2%B7100%25",
        "comporta-plan": "default",
        "comporta-environment": "live",
    }
    for path in ("/open", "/live"):
        api.call(f"GET {path}", FORGED)
        assert added(api) == {"x-forwarded-for": "127.0.0.1"}


def test_only_api_keys_are_taken_out_of_the_credentials(make_api):
    api = make_api(OPEN)
    api.gate.keys.import_secret("acme", "an-old-secret-of-theirs")
    api.call("GET /x", secret="an-old-secret-of-theirs")
    assert "authorization" not in added(api)
    api.call("GET /x", {"x-api-key": api.secret}, secret="session")
    assert (added(api)["authorization"], added(api).get("x-api-key")) == ("Bearer session", None)


def test_a_trusted_proxys_word_is_passed_on(make_api):
    api = make_api('origin.trusted_proxies = ["127.0.0.0/8"]')
    api.call("GET /x", {"x-forwarded-for": "1.1.1.1, 203.0.113.9", "x-forwarded-proto": "https"})
    assert (added(api)["x-forwarded-for"], api.app.calls[0].headers["x-forwarded-proto"]) == (
        "203.0.113.9",
        "https",
    )


@pytest.mark.parametrize("target", ["/a//b/../%2e%2F%zz;x?q=%41+b&&=", "/A/{b}|c", "/caf%C3%A9/"])
def test_the_path_is_forwarded_as_it_came(make_api, target):
    assert make_api().call(f"GET {target}").json()["target"] == target


def test_answers_come_back_unaltered(make_api):
    api = make_api()
    assert api.call("GET /x", {"x-status": "302", "x-header": "Location: /y"}).headers["location"] == "/y"
    api.call("GET /x", {"x-header": "Set-Cookie: s=1"})
    with api.connect("GET /x", "x-gzip: 1", "x-size: 500", "connection: close") as connection:
        assert len(gzip.decompress(read_until(connection).partition(b"\r\n\r\n")[2])) == 500
    assert "cookie" not in added(api)
    assert api.call("HEAD /x", {"x-size": "77"}).headers["content-length"] == "77"
    assert api.statuses(2, "DELETE /x", {"x-status": "204"}) == [204, 204]
    assert len(api.app.calls) == 6


def test_large_bodies_stream_both_ways(make_api):
    api, data = make_api(), random.Random(1).randbytes(20_000_000)
    for content in (data, iter([data[:9], data[9:]])):
        assert api.call("PUT /x", content=content).json()["sha256"] == hashlib.sha256(data).hexdigest()
    assert api.call("GET /x", {"x-size": "20480000", "x-stream": "1"}).content == bytes(range(256)) * 80_000


def test_sandbox_api_keys_may_have_an_upstream_of_their_own(make_api):
    sandbox = Application()
    with asgi_serving(sandbox.asgi) as url:
        api = make_api(f'sandbox.upstream = "{url}/base/"')
        api.call("GET /x", secret=api.gate.keys.create("acme", sandbox=True).secret)
        api.call("GET /y")
    assert [
        (call.target, call.headers["comporta-environment"]) for call in sandbox.calls + api.app.calls
    ] == [
        ("/base/x", "sandbox"),
        ("/y", "live"),
    ]


@pytest.mark.parametrize("edge", ["asgi", "gateway"])
def test_websockets_are_limited_and_carried(start_on_edge, edge):
    api = start_on_edge('plans.default = "4/minute"\nroutes."/ws".limits.open = { concurrency = 1 }')

    def opened(secret=api.secret, **headers):
        url = f"ws://127.0.0.1:{api.base_url.port}/ws"
        return connect(
            url, additional_headers={"x-api-key": secret, **headers}, subprotocols=["chat"], proxy=None
        )

    def refusal(*secret, **headers):
        try:
            with opened(*secret, **headers):
                return None
        except InvalidStatus as refused:
            return refused.response

    assert refusal("wrong").status_code == 401
    with opened() as socket:
        assert (socket.subprotocol, socket.response.headers["ratelimit"]) == ("chat", '"default";r=3;t=60')
        for message in ("olá", b"\x00\xff"):
            socket.send(message)
            assert socket.recv() == message
        assert refusal().headers["retry-after"] == "1"
        socket.send("close")
        with pytest.raises(ConnectionClosed) as closed:
            socket.recv()
    assert (closed.value.rcvd.code, closed.value.rcvd.reason) == (4321, "asked")
    assert eventually(lambda: refusal(**{"x-status": "403"}).status_code == 403)
    assert ("x-api-key" in api.app.calls[0].headers) == (edge == "asgi")


@pytest.mark.parametrize("edge", ["asgi", "gateway"])
def test_the_code_of_a_denied_handshake_counts(make_api, edge):
    async def app(scope, receive, send):
        await send({"type": "websocket.http.response.start", "status": 422, "headers": []})
        await send({"type": "websocket.http.response.body", "body": b'{"code": "bad"}'})

    api = make_api('quotas.q = { limit = "9/day", counts = "bad" }\nroutes."/ws".quotas = "q"', edge, app=app)
    with pytest.raises(InvalidStatus, match="422"):
        connect(
            f"ws://127.0.0.1:{api.base_url.port}/ws", additional_headers={"x-api-key": api.secret}, proxy=None
        )
    assert api.used("q") == 1


def test_the_upstream_learns_of_users_and_of_anonymous_callers(make_api):
    def identify(headers):
        return Caller("acme", user=headers["x-user"]) if "x-user" in headers else None

    api = make_api('plans.guest = "5/minute"\nroutes."/a".anonymous = "guest"', identify=identify)
    api.call("GET /a", {"x-user": "u%17"}, secret=None)
    assert (added(api)["comporta-account"], added(api)["comporta-user"]) == ("acme", "u%2517")
    api.call("GET /a", {"comporta-user": "forged"}, secret=None)
    assert added(api) == {"x-forwarded-for": "127.0.0.1", "comporta-plan": "guest"}


def test_a_426_keeps_the_protocols_that_it_asks_for(make_api):
    reply = b"HTTP/1.1 %d No\r\nconnection: upgrade\r\nupgrade: websocket\r\ncontent-length: 0\r\n\r\n"
    with scripted_upstream(reply % 426, reply % 200) as (url, _):
        api = make_api(upstream=url)
        answers = [api.call("GET /").headers for _ in range(2)]
    assert [(each.get("upgrade"), each.get("connection")) for each in answers] == [
        ("websocket", "upgrade"),
        (None, None),
    ]
