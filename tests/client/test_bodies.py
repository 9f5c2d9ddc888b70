"""Request bodies that are sent twice, and response bodies that must not be held back."""

import asyncio
import io
import os
import threading

import anyio
import httpx
import pytest

from comporta.client import BodyNotRepeatable
from comporta.client.httpx import AsyncPacedTransport
from comporta.client.httpx_family import READ_AHEAD_BYTES
from tests.client.scripted_server import Server, answer, serving

DATA = os.urandom(200_000)
REFUSED_ONCE = answer(429, {"Retry-After": "1"}), answer()


def one_shot(kind):
    async def chunks():
        yield DATA

    return chunks() if kind.endswith("async") else iter([DATA])


@pytest.mark.parametrize("kind", ["httpx", "httpx2", "requests"])
def test_a_file_is_rewound(server, caller, tmp_path):
    (tmp_path / "upload").write_bytes(DATA)
    server.plays(*REFUSED_ONCE)
    with open(tmp_path / "upload", "rb") as file:
        caller.request("POST", server.url, content=file)
    assert [request.body for request in server.received] == [DATA, DATA]


@pytest.mark.parametrize("kind", ["httpx2", "requests"])  # httpx itself misstates the length of such a file
def test_a_file_is_rewound_to_where_it_stood(server, caller):
    file = io.BytesIO(DATA)
    file.seek(10)
    server.plays(*REFUSED_ONCE)
    caller.request("POST", server.url, content=file)
    assert [request.body for request in server.received] == [DATA[10:], DATA[10:]]


def test_an_async_file_is_rewound(server, clock):
    async def upload():
        async with httpx.AsyncClient(transport=AsyncPacedTransport(clock=clock)) as client:
            await client.post(server.url, content=anyio.wrap_file(io.BytesIO(DATA)))

    server.plays(*REFUSED_ONCE)
    asyncio.run(upload())
    assert [request.body for request in server.received] == [DATA, DATA]


def test_multipart_has_the_same_bytes_on_each_attempt(server, caller):
    server.plays(*REFUSED_ONCE)
    caller.request("POST", server.url, files={"a": ("a.pdf", io.BytesIO(DATA)), "b": ("b.txt", b"small")})
    first, second = server.received
    assert DATA in first.body
    assert (first.body, first.headers.items()) == (second.body, second.headers.items())


def test_a_one_shot_body_gives_a_clear_error_and_no_second_upload(server, kind, caller, clock):
    server.plays(*REFUSED_ONCE)
    with pytest.raises(BodyNotRepeatable, match="answered with 429 and its body cannot be sent again"):
        caller.request("POST", server.url, content=one_shot(kind))
    assert [request.body for request in server.received] == [DATA]
    assert clock.time == 0


@pytest.mark.parametrize("kind", ["httpx", "httpx2-async"])  # requests reads a multipart body into memory
def test_a_multipart_file_that_cannot_seek_is_not_sent_empty(server, caller):
    class Pipe:
        read = io.BytesIO(DATA).read

    server.plays(*REFUSED_ONCE)
    with pytest.raises(BodyNotRepeatable):
        caller.request("POST", server.url, files={"a": ("a.pdf", Pipe())})
    assert len(server.received) == 1


def test_a_one_shot_body_survives_a_failure_to_connect(kind, connect):
    class LateServer(Server):
        def server_activate(self):
            """Bound but not listening, so the first connection is refused."""

        def get_request(self):
            listening.wait()
            return super().get_request()

    def listen(wait):
        late.socket.listen()
        listening.set()

    listening = threading.Event()
    with serving(LateServer()) as late:
        connect(on_wait=listen).request("POST", late.url, content=one_shot(kind))
    assert [request.body for request in late.received] == [DATA]


def test_a_long_error_body_reaches_the_caller_whole(server, caller):
    body = b'{"padding": "%s"}' % (b"x" * 5 * READ_AHEAD_BYTES)
    server.plays(answer(409, body=body))
    assert caller.request("POST", server.url).content == body


@pytest.mark.parametrize("content_type", ["text/event-stream", "application/json"])
def test_a_streamed_response_is_not_buffered(server, kind, caller, content_type):
    first_chunk_seen = threading.Event()

    def stream(handler):
        handler.begin(200, {"Content-Type": content_type, "Transfer-Encoding": "chunked"})
        handler.wfile.write(b"5\r\nfirst\r\n")
        if first_chunk_seen.wait(10):
            handler.wfile.write(b"4\r\nlast\r\n")
        handler.wfile.write(b"0\r\n\r\n")

    def note(chunk):
        first_chunk_seen.set()
        return chunk

    async def read_async():
        async with caller.client.stream("GET", server.url) as response:
            return [note(chunk) async for chunk in response.aiter_bytes()]

    server.plays(stream)
    if kind == "requests":
        chunks = list(map(note, caller.client.get(server.url, stream=True).iter_content(None)))
    elif kind.endswith("async"):
        chunks = caller.runner.run(read_async())
    else:
        with caller.client.stream("GET", server.url) as response:
            chunks = list(map(note, response.iter_bytes()))
    assert chunks == [b"first", b"last"]
