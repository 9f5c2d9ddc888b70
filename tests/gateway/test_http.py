"""What RFC 9110 and RFC 9112 ask of a gateway."""

import pytest

from tests.gateway.upstreams import OK, scripted_upstream
from tests.support.edges import code, read_until

HINTS = b"HTTP/1.1 103 Early Hints\r\nlink: </a.css>\r\n\r\n"
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\n"


def exchange(api, request, marker=None):
    with api.connect() as connection:
        connection.sendall(request)
        return read_until(connection, marker)


@pytest.mark.parametrize(
    "head",
    [
        b"GET /a HTTP/1.1\r\n",
        b"GET /a HTTP/1.1\r\nhost: a/b\r\n",
        b"GET /a HTTP/1.1\r\nhost: a b\r\n",
        b"GET http://user@a/a HTTP/1.1\r\nhost: a\r\n",
        b"GET /a HTTP/2.0\r\nhost: a\r\n",
        b"POST /a HTTP/1.0\r\ntransfer-encoding: chunked\r\n",
        b"CONNECT a:443 HTTP/1.1\r\nhost: a\r\n",
    ],
)
def test_a_head_that_is_not_valid_gets_400(make_api, head):
    api = make_api("public = true")
    assert exchange(api, head + b"\r\n", b"}").startswith(b"HTTP/1.1 400")
    assert api.app.calls == []


def test_a_whole_url_names_the_host_and_via_names_the_gateway(make_api):
    api = make_api("public = true")
    exchange(api, b"GET http://right.test:81/a?b HTTP/1.1\r\nhost: wrong.test\r\n\r\n", b"}")
    (call,) = api.app.calls
    assert (call.target, call.headers["host"], call.headers["via"]) == (
        "/a?b",
        "right.test:81",
        "1.1 comporta",
    )


def test_an_http_1_0_caller_gets_no_chunks_and_no_interim_response(make_api):
    with scripted_upstream(HINTS + CHUNKED + b"0\r\n\r\n", [CHUNKED]) as (url, heard):
        api = make_api("public = true", upstream=url)
        head, _, body = exchange(api, b"GET /a HTTP/1.0\r\n\r\n").partition(b"\r\n\r\n")
        assert (head[:12], b"transfer-encoding" in head, body) == (b"HTTP/1.1 200", False, b"ok")
        with pytest.raises(ConnectionResetError):  # or the cut body would look whole
            exchange(api, b"GET /a HTTP/1.0\r\n\r\n")
    assert b"\r\nvia: 1.0 comporta" in heard[0]


def test_early_hints_are_passed_on_before_the_answer(make_api):
    with scripted_upstream(HINTS) as (url, _), make_api(upstream=url).connect("GET /a") as connection:
        connection.settimeout(5)
        assert read_until(connection, b"\r\n\r\n") == HINTS


@pytest.mark.parametrize("coding", [b"gzip, chunked", b"gzip", b"gzip\r\ntransfer-encoding: chunked"])
def test_a_transfer_coding_that_nobody_asked_for_is_not_passed_on(make_api, coding):
    with scripted_upstream([CHUNKED.replace(b"chunked", coding) + b"0\r\n\r\n"]) as (url, _):
        assert make_api(upstream=url).call("GET /a").status_code == 502


def test_an_upstream_cannot_switch_protocols_unasked(make_api):
    switching = b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n"
    with scripted_upstream(switching) as (url, _):
        assert code(make_api(upstream=url).call("GET /a")) == "upstream_unavailable"


def test_max_forwards_counts_down(make_api):
    api = make_api('quotas.q = "9/day"\nroutes."/q".quotas = "q"')
    for line in ("OPTIONS /a", "TRACE /a", "GET /a"):
        api.call(line, {"max-forwards": "3"})
    assert api.call("OPTIONS /a", {"max-forwards": "0"}).status_code == 200
    assert api.call("TRACE /q", {"max-forwards": "0"}).text == "TRACE /q HTTP/1.1\r\n\r\n"
    assert [call.headers["max-forwards"] for call in api.app.calls] == ["2", "2", "3"]
    assert api.used("q") == 0


def test_100_continue_comes_only_once_the_request_is_admitted(make_api):
    api = make_api()
    with api.connect("POST /a", "expect: 100-continue", "content-length: 2") as connection:
        assert read_until(connection, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"ab")
        assert b"connection: close" not in read_until(connection, b"sha256")
    refused = exchange(
        api, b"POST /a HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: 2\r\n\r\n"
    )
    assert refused.startswith(b"HTTP/1.1 401") and b"connection: close" in refused


def test_a_refusal_of_head_has_no_body(make_api):
    answers = exchange(make_api(), b"HEAD /a HTTP/1.1\r\nhost: a\r\n\r\nHEAD /a HTTP/1.0\r\n\r\n")
    assert (answers.count(b"HTTP/1.1 401"), b"{" in answers) == (2, False)


def test_an_idle_connection_is_closed(make_api):
    with scripted_upstream(OK) as (url, _):
        api = make_api('timeouts.idle = "100ms"', upstream=url)
        with api.connect("GET /a") as connection:
            assert read_until(connection).endswith(b"ok")


def test_the_header_that_names_a_proxys_caller_is_no_callers_to_send(make_api):
    api = make_api('origin = { trusted_proxies = ["192.0.2.1"], address_header = "CF-Connecting-IP" }')
    api.call("GET /a", {"cf-connecting-ip": "203.0.113.9"})
    assert "cf-connecting-ip" not in api.app.calls[0].headers


def test_the_upstreams_own_limits_are_kept_after_ours(make_api):
    answer = make_api().call("GET /a", {"x-header": 'RateLimit: "theirs";r=1;t=2'})
    assert answer.headers["ratelimit"] == '"default";r=59;t=60, "theirs";r=1;t=2'


def test_a_challenge_says_what_was_wrong_with_the_token(make_api):
    api = make_api('routes."/a".scope = "write"')
    assert [api.call("GET /a", secret=each).headers["www-authenticate"] for each in (None, "wrong", ...)] == [
        "Bearer",
        'Bearer error="invalid_token"',
        'Bearer error="insufficient_scope", scope="write"',
    ]


def test_draft_12s_parameters_may_be_written_too(make_api):
    answer = make_api("draft_12_fields = true").call("GET /a")
    assert answer.headers["ratelimit"] == '"default";r=59;t=60;a=59;w=60'
