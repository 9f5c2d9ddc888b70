"""Whether a request ran, whatever happens to its caller, its upstream or the gateway."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.gateway.upstreams import OK, listening, scripted_upstream
from tests.support.edges import code, read_until
from tests.support.processes import eventually, free_port

ONE_AT_A_TIME = 'plans.default = "9999/minute"\nroutes."/a".limits.running.concurrency = 1\n'
QUOTA = 'quotas.q = "9/day"\nroutes."/a".quotas = "q"\n'


def test_a_slot_is_held_after_a_hang_up_until_the_upstream_answers(make_api):
    api = make_api(ONE_AT_A_TIME + 'routes."/slow".exempt = true\ntimeouts.headers = "300ms"')
    with api.connect("GET /a", "x-hold: 1"):
        api.app.wait_for_calls(1)
    with api.connect() as silent:  # by the time that this is dropped, the hang-up is long known
        assert read_until(silent) == b""
    assert api.call("GET /a").status_code == 429
    api.app.release()
    assert eventually(lambda: api.call("GET /a").status_code == 200)


def test_or_until_it_times_out(make_api):
    with scripted_upstream(b"", OK) as (url, heard):
        api = make_api(ONE_AT_A_TIME + 'timeouts.upstream = "500ms"', upstream=url)
        with api.connect("GET /a"):
            eventually(lambda: heard)
        assert eventually(lambda: api.call("GET /a").status_code == 200)


@pytest.mark.parametrize(
    ("policy", "line", "headers"),
    [("", "GET /a", []), (ONE_AT_A_TIME, "GET /a", []), (QUOTA, "POST /a", ["idempotency-key: k"])],
)
def test_the_hang_up_of_an_event_stream_is_passed_on_at_once(make_api, policy, line, headers):
    closed = []

    def converse(connection):
        read_until(connection, b"\r\n\r\n")
        connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: 1\n\n")
        closed.append(connection.recv(1))

    with listening(converse) as url:
        with make_api(policy, upstream=url).connect(line, *headers) as connection:
            read_until(connection, b"data: 1")
        assert eventually(lambda: closed, within=10) == [b""]


def test_a_get_that_cannot_be_sent_again_may_have_run(make_api):
    def converse(connection):
        read_until(connection, b"\r\n\r\n")
        connection.sendall(OK)
        read_until(connection, b"\r\n\r\n")
        upstream.__exit__(None, None, None)

    upstream = listening(converse)
    api = make_api(QUOTA, upstream=upstream.__enter__())
    assert (api.statuses(2, "GET /a"), api.used("q")) == ([200, 502], 2)


@pytest.mark.parametrize(("replies", "used"), [([None], 1), ([b"garbage\r\n\r\n"], 1), (None, 0)])
def test_a_handshake_that_was_sent_may_have_run(make_api, replies, used):
    with scripted_upstream(*replies or ()) as (url, _):
        api = make_api(QUOTA, upstream=url if replies else f"http://127.0.0.1:{free_port()}")
        with pytest.raises(InvalidStatus, match="502"):
            connect(
                f"ws://127.0.0.1:{api.base_url.port}/a",
                additional_headers={"x-api-key": api.secret},
                proxy=None,
            )
    assert api.used("q") == used


def test_a_body_that_never_arrived_whole_did_not_run(make_api):
    with scripted_upstream(None, OK) as (url, _):
        api = make_api(upstream=url)
        with api.connect("POST /a", "idempotency-key: k", "content-length: 900000", body=b"a") as connection:
            assert read_until(connection, b"}").startswith(b"HTTP/1.1 502")
        assert api.call("POST /a", key="k").text == "ok"


def test_a_large_body_that_was_sent_whole_may_have_run(make_api):
    with listening(lambda connection: read_until(connection, b"end")) as url:
        api = make_api(QUOTA, upstream=url)
        answers = [api.call("POST /a", key="k", content=bytes(900_000) + b"end") for _ in range(2)]
    assert ([code(each) for each in answers], api.used("q")) == (
        ["upstream_unavailable", "outcome_unknown"],
        1,
    )


@pytest.mark.parametrize("workers", [1, 2])
def test_requests_that_outlast_a_shutdown_get_the_dialects_error(serve, app, workers):
    gate, server = serve('timeouts.shutdown = "200ms"', workers)
    secret = {"x-api-key": gate.keys.create("acme").secret}

    def post(key, **options):
        return httpx.post(server.url + "/a", headers=secret | {"idempotency-key": key, **options}, timeout=60)

    head = f"POST /a HTTP/1.1\r\nhost: a\r\nx-api-key: {secret['x-api-key']}\r\nidempotency-key: unsent\r\n"
    with (
        ThreadPoolExecutor(1) as threads,
        socket.create_connection(("127.0.0.1", server.port), 20) as uploading,
    ):
        running = threads.submit(post, "running", **{"x-hold": "1"})
        uploading.sendall(head.encode() + b"expect: 100-continue\r\ncontent-length: 9\r\n\r\n")
        read_until(uploading, b"Continue\r\n\r\n")
        app.wait_for_calls(1)
        server.process.send_signal(signal.SIGTERM)
        assert (running.result().status_code, code(running.result())) == (504, "upstream_timeout")
        refusal = read_until(uploading)
    assert refusal.startswith(b"HTTP/1.1 503") and b"retry-after" in refusal and b"shutting_down" in refusal
    assert (server.process.wait(30), "Traceback" in server.log.read_text()) == (0, False)
    server.start()
    assert (code(post("running")), post("unsent").status_code) == ("outcome_unknown", 200)


def test_a_shutdown_tells_websockets_to_come_back(serve):
    _, server = serve("public = true", 1)
    with connect(server.url.replace("http", "ws"), proxy=None) as websocket:
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionClosed, match="1012"):
            websocket.recv(20)
