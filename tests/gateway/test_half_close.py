"""A caller that closes its half of the connection, as `nc` does, and one that hangs up."""

import http.client
import socket
import threading

import pytest

from tests.gateway.upstreams import listening
from tests.support.edges import read_until


def test_a_whole_request_is_answered(make_api):
    api = make_api()
    with api.connect("POST /a", "content-length: 2", "x-hold: 1", body=b"hi") as connection:
        connection.shutdown(socket.SHUT_WR)
        api.app.wait_for_calls(1)
        api.app.release()
        answer = read_until(connection)
    assert answer.startswith(b"HTTP/1.1 200 OK\r\n") and b'"size": 2' in answer


def test_each_pipelined_request_is_answered(make_api):
    api = make_api("public = true")
    with api.connect() as connection:
        connection.sendall(b"GET /a HTTP/1.1\r\nhost: a\r\n\r\n" * 3 + b"GET /unfinished")
        connection.shutdown(socket.SHUT_WR)
        answers = read_until(connection)
    assert answers.startswith(b"HTTP/1.1 200") and answers.count(b"HTTP/1.1 200 OK\r\n") == 3


def test_a_stream_that_has_begun_is_finished(make_api):
    api = make_api()
    with api.connect("GET /a", "x-stream: 1", "x-hold: 1", "x-size: 100") as connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        first = response.read(5)
        connection.shutdown(socket.SHUT_WR)
        response.fp.peek(3)
        api.app.release()
        assert first + response.read() == bytes(range(100))


def test_half_of_a_request_does_not_run(make_api):
    api = make_api()
    with api.connect("POST /a", "content-length: 9", body=b"hi") as connection:
        connection.shutdown(socket.SHUT_WR)
        assert (read_until(connection), api.app.calls) == (b"", [])


@pytest.mark.parametrize("begun", [b"", b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\n"])
def test_a_hang_up_still_reaches_a_silent_upstream(make_api, begun):
    asked, closed = threading.Event(), threading.Event()

    def converse(connection):
        read_until(connection, b"\r\n\r\n")
        connection.sendall(begun)
        asked.set()
        read_until(connection)
        closed.set()

    with listening(converse) as upstream:
        with make_api(upstream=upstream).connect("GET /a") as connection:
            assert asked.wait(20)
            if begun:
                read_until(connection, b"ok\r\n")
        assert closed.wait(20)
