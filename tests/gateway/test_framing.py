"""Callers and upstreams that do not keep to HTTP."""

import httpx
import pytest

from comporta.gateway.parsing import MAX_HEAD
from tests.gateway.upstreams import OK, scripted_upstream
from tests.support.edges import code, read_until
from tests.support.processes import eventually, free_port

HIDDEN = b"GET /hidden HTTP/1.1\r\nhost: a\r\n\r\n"
QUOTAS = """
    quotas = { q = "9/day", rejected = { limit = "9/day", counts = "bad" } }
    routes."POST /a".quotas = ["q", "rejected"]
"""


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (["content-length: 40", "transfer-encoding: chunked"], b"0\r\n\r\n"),
        (["transfer-encoding: chunked", "content-length: 0"], b"0\r\n\r\n"),
        (["content-length: 0", "content-length: 33"], b""),
        (["content-length: +0"], b""),
        (["content-length : 0"], b""),
        (["transfer-encoding: gzip, chunked"], b"21\r\n"),
        (["transfer-encoding: xchunked"], b""),
        (["transfer-encoding:", " chunked"], b"0\r\n\r\n"),
        (["x: a\ntransfer-encoding: chunked"], b"0\r\n\r\n"),
        (["transfer-encoding: chunked"], b"0x0\r\n\r\n"),
        (["transfer-encoding: chunked"], b"1;a\nb\r\n0\r\n\r\n"),
        (["host: other", "content-length: 33"], b""),
    ],
)
def test_malformed_framing_is_refused_and_reaches_no_handler(make_api, headers, body):
    api = make_api("public = true")
    with api.connect("POST /a", *headers, body=body + HIDDEN) as connection:
        answer = read_until(connection, b"invalid_request")
    assert answer.startswith(b"HTTP/1.1 400")
    assert api.call("GET /next").json()["call"] == 1


@pytest.mark.parametrize(
    "headers",
    [
        ["connection: content-length"],
        ["connection: upgrade", "upgrade: h2c"],
        ["connection: upgrade", "upgrade: websocket"],
    ],
)
def test_a_body_stays_a_body(make_api, headers):
    api = make_api("public = true")
    with api.connect("POST /a", f"content-length: {len(HIDDEN)}", *headers, body=HIDDEN) as connection:
        read_until(connection, b"sha256")
    assert [(call.target, call.body) for call in api.app.calls] == [("/a", HIDDEN)]


def test_trailers_do_not_become_headers(make_api):
    api = make_api()
    with api.connect(
        "POST /a", "transfer-encoding: chunked", body=b"1\r\na\r\n0\r\nx-status: 500\r\n\r\n"
    ) as connection:
        assert read_until(connection, b"sha256").startswith(b"HTTP/1.1 200")


def test_pipelined_requests_are_each_checked(make_api):
    api = make_api()
    with api.connect("GET /a", body=HIDDEN + b"garbage\r\n\r\n") as connection:
        assert read_until(connection).startswith(b"HTTP/1.1 200")
    with api.connect("GET /a", body=HIDDEN) as connection:
        assert b"HTTP/1.1 401" in read_until(connection, b"unauthenticated")
    assert [call.target for call in api.app.calls] == ["/a", "/a"]


def test_headers_have_a_cap(make_api):
    api = make_api()
    assert api.call("GET /a", {"x-pad": "p" * (MAX_HEAD - 1000)}).status_code == 200
    assert code(api.call("GET /a", {"x-pad": "p" * MAX_HEAD})) == "headers_too_large"
    with api.connect() as connection:
        connection.sendall(b"GET /" + b"a" * 2 * MAX_HEAD)
        assert read_until(connection).startswith(b"HTTP/1.1 431")


def test_slow_and_silent_callers_are_dropped(make_api):
    api = make_api('timeouts = { headers = "100ms", body = "100ms" }\nroutes."/a".limits.n.concurrency = 1')
    with api.connect() as silent, api.connect() as slow:
        slow.sendall(b"GET /a HTTP/1.1\r\nhost")
        assert (read_until(silent), read_until(slow)[:12]) == (b"", b"HTTP/1.1 408")
    with api.connect("GET /a", "x-size: 30000000", "x-stream: 1"):  # and never reads
        api.app.wait_for_calls(1)
        assert eventually(lambda: api.call("GET /a").status_code == 200)


def test_an_unreachable_upstream_spends_no_quota_and_the_key_runs_again(make_api):
    api = make_api(QUOTAS, upstream=f"http://127.0.0.1:{free_port()}")
    for _ in range(2):
        refused = api.call("POST /a", key="k")
        assert (refused.status_code, code(refused)) == (502, "upstream_unavailable")
    assert refused.headers["ratelimit"].startswith('"default";r=58;t=60, "q";r=9;')


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        (b"", 504),
        (None, 502),
        (b"garbage\r\n\r\n", 502),
        (b"HTTP/1.1 999 ?\r\n\r\n", 502),
        (b"HTTP/1.1 200 OK\r\nx: " + b"y" * 600_000, 502),
    ],
    ids=["hangs", "closes", "garbage", "status", "endless"],
)
def test_a_lost_answer_keeps_the_unit_and_is_never_sent_again(make_api, reply, status):
    with scripted_upstream(OK, reply) as (url, heard):
        api = make_api(QUOTAS + f'timeouts.upstream = "{1 if status == 504 else 20}s"', upstream=url)
        api.call("GET /warm")
        assert api.call("POST /a", key="k").status_code == status
        assert code(api.call("POST /a", key="k")) == "outcome_unknown"
    assert (len(heard), api.used("q"), api.used("rejected")) == (2, 1, 0)


def test_a_get_that_meets_a_closing_connection_is_sent_again(make_api):
    with scripted_upstream(OK, None, OK) as (url, _):
        assert make_api(upstream=url).statuses(2, "GET /a") == [200, 200]


def test_every_way_to_end_a_response(make_api):
    chunked = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\n"
    replies = [
        [b"HTTP/1.0 200 OK\r\n\r\nok"],
        b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n" + OK,
        chunked + b"0\r\nx-trailer: 1\r\n\r\n",
        OK + OK.replace(b"ok", b"no"),
        OK,
    ]
    with scripted_upstream(*replies, [chunked], [OK[:-1]]) as (url, _):
        api = make_api(upstream=url)
        assert [api.call("POST /a").text for _ in replies] == ["ok"] * 5
        for _ in range(2):
            with pytest.raises(httpx.TransportError):
                api.call("POST /a")
