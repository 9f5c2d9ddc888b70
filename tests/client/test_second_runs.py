"""What may have run is sent once, what a server advises is obeyed, and callers are kept apart."""

import json
import socket
from contextlib import suppress

import pytest

from comporta.client import QuotaExhausted
from tests.client.scripted_server import Server, answer, serving
from tests.client.test_javascript import post, run_calls

OK = answer()
SECONDARY_LIMIT = json.dumps(
    {"documentation_url": "https://docs.github.com/rest/overview/rate-limits#about-secondary-rate-limits"}
).encode()
GITHUB = {"X-RateLimit-Remaining": "4000", "X-RateLimit-Reset": "900", "X-RateLimit-Resource": "core"}
DAILY_QUOTA = answer(429, {"Retry-After": "57600"}, code="daily_quota_exceeded")

# The answer to every attempt at a POST, and how many attempts there are.
ATTEMPTS = [
    (answer(503), 1),
    (answer(503, {"Retry-After": "soon"}), 1),
    (answer(503, {"Idempotency-Key": "another"}), 1),
    (answer(503, echo=True), 6),
    (answer(503, {"Retry-After": "1"}), 6),
    (answer(503, {"retry-after-ms": "20"}), 6),
    (answer(503, {"Retry-After": "1", "x-should-retry": "false"}), 1),
    (answer(429, {"x-should-retry": "false"}), 1),
    (answer(500, {"x-should-retry": "true"}), 6),
    (answer(409, {"x-should-retry": "true"}), 6),
    (answer(200, {"x-should-retry": "true"}), 1),
    (answer(500, {"x-should-retry": "true", "Idempotent-Replayed": "true"}), 1),
    (answer(403, GITHUB), 1),
    (answer(403, {"Retry-After": "5"}, code="not_in_plan"), 1),
    (answer(403, {"Retry-After": "5"}, code="fora_do_plano"), 1),
]
WAITS = [
    (answer(429, {"retry-after-ms": "250", "Retry-After": "1"}), 0.25),
    (answer(429, {"retry-after-ms": "-1", "Retry-After": "3"}), 3),
    (answer(403, GITHUB, body=SECONDARY_LIMIT), 60),
    (answer(429, GITHUB, body=SECONDARY_LIMIT), 60),
    (answer(403, GITHUB | {"Retry-After": "7"}, body=SECONDARY_LIMIT), 7),
]


@pytest.fixture(params=["httpx", "requests"])
def kind(request):
    return request.param


@pytest.mark.parametrize(("step", "attempts"), ATTEMPTS)
def test_how_often_a_post_is_sent(server, caller, step, attempts):
    server.plays(step)
    caller.request("POST", server.url)
    assert len(server.received) == attempts


@pytest.mark.parametrize(("step", "attempts"), ATTEMPTS)
def test_how_often_javascript_sends_a_post(server, step, attempts):
    server.plays(step)
    post(server)
    assert len(server.received) == attempts


def test_a_bare_503_is_repeated_when_that_is_safe(server, connect):
    for method, options in [("GET", {}), ("POST", {"server_deduplicates": True})]:
        server.plays(answer(503), OK)
        assert connect(**options).request(method, server.url).status_code == 200


@pytest.mark.parametrize(("step", "wait"), WAITS)
def test_the_wait_that_a_server_asks_for(server, caller, clock, step, wait):
    server.plays(step, OK, step, OK)
    assert (caller.request("POST", server.url).status_code, clock.time) == (200, wait)
    assert post(server) == [200, [wait]]


@pytest.mark.parametrize(
    "as_user",
    [
        lambda name: {"params": {"api_key": name}},
        lambda name: {"params": {"key": name}},
        lambda name: {"headers": {"Cookie": f"session={name}"}},
        lambda name: {"headers": {"X-Goog-Api-Key": name}},
        lambda name: {"headers": {"Authorization": "shared", "OpenAI-Project": name}},
    ],
)
def test_an_echo_or_a_refusal_holds_only_for_its_caller(server, caller, as_user):
    server.plays(answer(echo=True), answer(500), DAILY_QUOTA, OK)
    caller.request("POST", server.url, **as_user("ana"))
    assert caller.request("POST", server.url, **as_user("bia")).status_code == 500
    for _ in range(2):
        with pytest.raises(QuotaExhausted):
            caller.request("POST", server.url, **as_user("ana"))
    assert caller.request("POST", server.url, **as_user("bia")).status_code == 200
    assert len(server.received) == 4


@pytest.mark.parametrize(("method", "place"), [("POST", "json"), ("GET", "params")])
def test_a_limit_on_one_value_of_a_field_does_not_refuse_another(server, caller, method, place):
    server.plays(answer(429, {"Retry-After": "900"}, code="rate_limit_exceeded"), OK)
    with pytest.raises(QuotaExhausted):
        caller.request(method, server.url, **{place: {"email": "ana"}})
    assert caller.request(method, server.url, **{place: {"email": "bia"}}).status_code == 200


def test_a_redirected_post_is_not_repeated_for_what_goes_wrong_afterwards(server, caller):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        for location in ("/result", f"http://127.0.0.1:{not_listening.getsockname()[1]}"):
            for send in (lambda: post(server), lambda: caller.request("POST", server.url)):
                server.received.clear()
                server.plays(answer(303, {"Location": location}), answer(429, {"Retry-After": "1"}), OK)
                with suppress(caller.failure):
                    send()
                methods = [request.method for request in server.received]
                assert methods == (["POST", "GET", "GET"] if location == "/result" else ["POST"])


def test_javascript_keeps_callers_apart(server):
    server.plays(answer(echo=True), answer(500), answer(500), OK)
    calls = [{"method": "POST", "headers": {"X-API-Key": name}} for name in ("ana", "bia", "ana")]
    assert run_calls(server.url, calls) == [200, 500, 200]


def test_javascript_takes_the_body_but_no_credential_to_another_origin(server):
    with serving(Server()) as other:
        server.plays(answer(307, {"Location": other.url}))
        assert run_calls(server.url, [{"method": "POST", "body": "a", "headers": {"X-API-Key": "k"}}]) == [
            200
        ]
    [request] = other.received
    assert (request.method, request.body, request.headers["X-API-Key"]) == ("POST", b"a", None)
