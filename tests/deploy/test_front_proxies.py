"""The files in deploy/, on the real nginx and Caddy, in front of a gateway."""

import hashlib
import os
import socket
from contextlib import suppress

import httpx
import pytest
from websockets.exceptions import InvalidStatus

from tests.deploy.fronts import caddy, echo_over_websocket, nginx
from tests.frameworks.raw import request_head
from tests.support.edges import code, read_until
from tests.support.processes import eventually, free_port

POLICY = """
[origin]
trusted_proxies = ["127.0.0.1"]
[routes."POST /login"]
public = true
limits.attempts = "2/minute"
[routes."POST /small"]
max_body = "1MB"
[routes."POST /scoped"]
scope = "write"
[routes."GET /once"]
limits.once = "1/minute"
"""


@pytest.fixture(scope="module", params=[nginx, caddy])
def front(request, servers, tmp_path_factory):
    gateway = servers.urls["gateway"].removeprefix("http://")
    with request.param(tmp_path_factory.mktemp("front"), free_port(), {"127.0.0.1:8080": gateway}) as server:
        yield server


@pytest.fixture
def api(make_api):
    return make_api(POLICY)


@pytest.fixture
def caller(front, api, cleanup):
    """Makes a client of the front proxy, with the API key, at a loopback address of its own."""

    def make(address="127.0.0.2"):
        transport = httpx.HTTPTransport(local_address=address, verify=front.tls or False)
        headers = {"authorization": f"Bearer {api.secret}"}
        client = httpx.Client(base_url=front.url, transport=transport, headers=headers, timeout=30)
        return cleanup.enter_context(client)

    return make


def raw(front, api, line, *headers):
    """A socket to the front proxy, on which a request with the API key has been begun."""
    plain = socket.create_connection(("127.0.0.1", front.port), timeout=20)
    connection = front.tls.wrap_socket(plain, server_hostname="127.0.0.1") if front.tls else plain
    connection.sendall(request_head(line, api.secret, *headers))
    return connection


def test_each_caller_is_counted_by_its_own_address(caller, api):
    first, second = caller("127.0.0.2"), caller("127.0.0.3")
    assert [first.post("/login").status_code for _ in range(3)] == [200, 200, 429]
    assert [second.post("/login").status_code for _ in range(3)] == [200, 200, 429]
    assert [call.headers["x-forwarded-for"] for call in api.app.calls] == ["127.0.0.2"] * 2 + [
        "127.0.0.3"
    ] * 2


def test_forged_forwarding_headers_change_nothing(caller, api, front):
    client = caller()
    forged = {f"x-forwarded-{name}": "forged" for name in ("proto", "host", "port", "prefix")}
    forged |= {"x-real-ip": "forged", "forwarded": "for=forged", "comporta-account": "forged"}
    statuses = [
        client.post("/login", headers=forged | {"x-forwarded-for": claimed}).status_code
        for claimed in ("192.0.2.1", "192.0.2.2, 127.0.0.1", "192.0.2.3")
    ]
    assert statuses == [200, 200, 429]
    for call in api.app.calls:
        assert call.headers["x-forwarded-for"] == "127.0.0.2"
        assert call.headers["x-forwarded-proto"] == front.url.partition(":")[0]
        assert "forged" not in str(call.headers)


def test_answers_and_refusals_are_those_of_the_gateway(caller, api):
    def conversation(client, account):
        secret = {"authorization": f"Bearer {api.account(account)}"}
        keyed = secret | {"idempotency-key": "one"}
        responses = [
            client.get("/once", headers=secret | {"x-code": "fine"}),
            client.get("/once", headers=secret),
            client.post("/scoped", headers=secret),
            client.post("/small", headers=secret, content=bytes(1_000_001)),
            client.post("/x", headers=keyed | {"x-code": "made"}),
            client.post("/x", headers=keyed),
            client.get("/x", headers={"authorization": "Bearer wrong"}),
        ]
        return [
            (
                each.status_code,
                each.content,
                {name: each.headers[name] for name in set(each.headers) - per_hop},
            )
            for each in responses
        ]

    per_hop = {"date", "server", "connection", "via", "x-request-id"}
    direct = conversation(api, "direct")
    assert [each[0] for each in direct] == [200, 429, 403, 413, 200, 200, 401]
    assert conversation(caller(), "proxied") == direct


@pytest.mark.parametrize(
    "target", ["/a//b/", "/a%2Fb/%7Ec?q=%2F&r=a+b", "/a/../b/./c", "/Caf%C3%A9;v=1", "/a%2fb%252F"]
)
def test_a_path_arrives_as_it_came(caller, target):
    assert caller().get("/", extensions={"target": target.encode()}).json()["target"] == target


def test_a_large_upload_arrives_whole(caller):
    body = os.urandom(1_000_000) * 12
    assert caller().post("/x", content=body).json()["sha256"] == hashlib.sha256(body).hexdigest()


@pytest.mark.parametrize("chunked", [False, True])
def test_an_upload_reaches_the_application_before_it_ends(front, make_api, chunked):
    received = bytearray()

    async def app(scope, receive, send):
        more = True
        while more:
            message = await receive()
            received.extend(message["body"])
            more = message["more_body"]
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    half = b"%x\r\n%b\r\n" % (500_000, bytes(500_000)) if chunked else bytes(500_000)
    framing = "transfer-encoding: chunked" if chunked else "content-length: 1000000"
    with raw(front, make_api(POLICY, app=app), "POST /x", framing) as connection:
        connection.sendall(half)
        eventually(lambda: len(received) > 250_000, "the first half")
        connection.sendall(half + b"0\r\n\r\n" * chunked)
        assert read_until(connection, b"\r\n\r\n").startswith(b"HTTP/1.1 204")
    assert len(received) == 1_000_000


def test_a_declared_size_over_the_cap_is_refused_before_the_body_ends(front, api):
    with raw(front, api, "POST /small", "content-length: 400000000") as connection:
        received = b""
        connection.settimeout(0.05)
        for _ in range(600):  # a tenth of the body at most; Caddy answers only a caller that keeps sending
            with suppress(TimeoutError):
                connection.send(bytes(65536))
            with suppress(TimeoutError):
                received += connection.recv(65536)
            if b"file_too_large" in received:
                break
    assert received.startswith(b"HTTP/1.1 413") and b"file_too_large" in received


def test_a_chunked_body_is_refused_as_it_crosses_the_cap(caller, api):
    refused = caller().post("/small", content=iter([bytes(100_000)] * 11))
    assert (refused.status_code, code(refused), api.app.calls) == (413, "file_too_large", [])


def test_server_sent_events_arrive_one_by_one(front, make_api):
    async def app(scope, receive, send):
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"data: first\n\n", "more_body": True})
        while (await receive())["type"] != "http.disconnect":
            pass
        hang_ups.append(scope["path"])

    hang_ups = []
    with raw(front, make_api(POLICY, app=app), "GET /events") as connection:
        received = read_until(connection, b"data: first")
    assert b"data: first" in received and b'ratelimit: "default";r=59' in received.lower()
    assert eventually(lambda: hang_ups) == ["/events"]


def test_websockets_are_admitted_and_carried(front, api):
    assert echo_over_websocket(front, "hello", {"x-api-key": api.secret}) == "hello"
    with pytest.raises(InvalidStatus) as refused:
        echo_over_websocket(front, "hello")
    assert refused.value.response.status_code == 401


def test_a_long_token_and_large_cookies_pass(caller):
    answer = caller().get("/x", headers={"x-token": "t" * 16_000, "x-header": "set-cookie: a=" + "c" * 5000})
    assert (answer.status_code, len(answer.headers["set-cookie"])) == (200, 5002)
