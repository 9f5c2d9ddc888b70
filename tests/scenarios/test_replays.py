"""Whose a stored answer is, what form it is replayed in, and when work counts as done."""

import threading
import time

import pytest
from starlette.responses import StreamingResponse

from comporta import Caller
from comporta.engine.exchange.request_body import READ_AHEAD
from tests.support.edges import code, read_until
from tests.support.processes import eventually


def post(api, headers, **options):
    return api.call("POST /a", headers, key="1", json={}, **options)


@pytest.mark.parametrize(
    "read",
    [lambda headers: headers.get("X-Session"), lambda headers: dict(headers).get("x-session")],
    ids=["by name", "from a copy"],
)
def test_two_sessions_of_one_account_do_not_share_an_answer(start, read):
    api = start(identify=lambda headers: read(headers) and "acme")
    assert post(api, {"x-session": "ana", "x-request-id": "1"}).json()["call"] == 1
    assert code(post(api, {"x-session": "bia"})) == "idempotency_key_reused"
    assert post(api, {"x-session": "ana", "x-request-id": "2"}).headers["idempotent-replayed"] == "true"
    assert len(api.app.calls) == 1


def test_users_have_idempotency_keys_of_their_own_whatever_their_session(start_on_edge):
    api = start_on_edge(identify=lambda headers: Caller("acme", user=headers["x-session"][:3]))
    calls = [post(api, {"x-session": each}).json()["call"] for each in ("ana-1", "bia-1", "ana-2")]
    assert calls == [1, 2, 1]


def test_an_authorization_beside_the_api_key_tells_callers_apart_and_api_keys_do_not(start_on_edge):
    api = start_on_edge()
    ours, other = {"x-api-key": api.secret}, api.gate.keys.create("acme").secret
    assert post(api, ours, secret="ana").json()["call"] == 1
    assert {post(api, ours, secret=each).status_code for each in ("bia", None)} == {422}
    assert post(api, {"x-api-key": other}, secret="ana").json()["call"] == 1
    calls = [api.call("POST /b", key="2", secret=each).json()["call"] for each in (api.secret, other)]
    assert calls == [2, 2]


def test_a_bare_503_is_replayed(start):
    api = start()
    first, again = post(api, {"x-status": "503"}), post(api, {})
    assert (again.status_code, again.content, len(api.app.calls)) == (503, first.content, 1)


def test_work_is_on_record_before_the_handler_has_read_a_large_body(start):
    api, body = start(), b"x" * (READ_AHEAD * 4)
    lines = "idempotency-key: k", f"content-length: {len(body)}", "x-unread: 1", "x-hold: 1"
    with api.connect("POST /a", *lines, body=body[: READ_AHEAD * 2]):
        api.app.wait_for_calls(1)
        api.gate.housekeeper._leases.clear()  # nobody renews it, as after kill -9
        api.clock.advance(30)
        assert code(api.call("POST /a", key="k", content=body)) == "outcome_unknown"
    assert len(api.app.calls) == 1


def test_a_rerun_that_is_refused_leaves_the_first_attempt_unknown(start_on_edge):
    api = start_on_edge('routes."POST /a".on_unknown = "rerun"')
    with api.holding(1, "POST /a", key="k"):
        api.app.wait_for_calls(1)
        api.gate.housekeeper._leases.clear()
        api.clock.advance(30)
        assert api.call("POST /a", {"x-status": "429"}, key="k").status_code == 429
        assert code(api.call("POST /a", key="k", content=b"another")) == "idempotency_key_reused"


def test_a_hang_up_on_an_event_stream_is_passed_on(make_api, edge):
    produced, stopped = [], threading.Event()

    def events():
        try:
            for number in range(2000):
                produced.append(number)
                yield b"data: %d\n\n" % number
                time.sleep(0.005)
        finally:
            stopped.set()

    async def asgi(scope, receive, send):
        await StreamingResponse(events(), media_type="text/event-stream")(scope, receive, send)
        stopped.set()

    def wsgi(environ, start_response):
        start_response("200 OK", [("content-type", "text/event-stream")])
        return events()

    api = make_api('plans.default = "9999/minute"', edge, app=wsgi if edge == "wsgi" else asgi)
    with api.connect("POST /a", "idempotency-key: k") as connection:
        read_until(connection, b"data: 1\n")
    assert stopped.wait(30)
    again = eventually(lambda: (answer := api.call("POST /a", key="k")).status_code != 409 and [answer])[0]
    assert (again.status_code, produced.count(0)) == (410, 1)
    assert len(produced) < 1000


@pytest.mark.parametrize(
    ("accepted", "coding"),
    [
        ("identity", None),
        ("", None),
        ("br, gzip;q=0", None),
        ("*;q=0.0", None),
        ("GZIP;q=0.5", "gzip"),
        ("*", "gzip"),
    ],
)
def test_a_replay_comes_in_a_coding_that_the_caller_takes(start_on_edge, accepted, coding):
    api = start_on_edge()
    first, again = post(api, {"x-gzip": "1"}), post(api, {"accept-encoding": accepted})
    assert (again.headers.get("content-encoding"), again.content) == (coding, first.content)


def test_a_replay_to_another_site_has_that_sites_cors_headers(start_on_edge):
    api = start_on_edge('cors.origins = ["https://a.test", "https://b.test"]')
    post(api, {"origin": "https://a.test", "x-header": "Access-Control-Allow-Origin: https://a.test"})
    for site, allowed in (("a", ["https://a.test"]), ("b", ["https://b.test"]), ("c", [])):
        headers = post(api, {"origin": f"https://{site}.test"}).headers
        assert headers.get_list("access-control-allow-origin") == allowed


@pytest.mark.parametrize(
    ("location", "runs"),
    [("https://api.test/a/?q=1", True), ("/a?q=1", False), ("/a/7?q=1", False), ("/a/?id=7", False)],
)
def test_a_routers_redirect_leaves_the_key_to_the_request_that_follows_it(start_on_edge, location, runs):
    api = start_on_edge()
    api.call("POST /a?q=1", {"x-status": "307", "x-header": f"Location: {location}"}, key="k")
    statuses = [api.call(f"POST {path}?q=1", key="k").status_code for path in ("/a/", "/a", "/a/")]
    assert statuses == [200 if runs else 307] * 3
    assert len(api.app.calls) == 1 + runs
