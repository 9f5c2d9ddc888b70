"""A server on loopback that plays a script and records what it was sent."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Received(NamedTuple):
    method: str
    path: str
    headers: object
    body: bytes


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # clients hang up on purpose here
            super().handle()

    def play(self):
        self.received = Received(self.command, self.path, self.headers, self._read_body())
        self.server.play(self)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = play

    def begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        """Keeps the test output clean."""

    def _read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received = []
        self.script = [answer()]

    def plays(self, *script):
        """The last step is repeated for ever."""
        self.script = list(script)

    def play(self, handler):
        self.received.append(handler.received)
        (self.script.pop(0) if len(self.script) > 1 else self.script[0])(handler)

    def idempotency_keys(self):
        return [request.headers.get("Idempotency-Key") for request in self.received]


@contextmanager
def serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.005,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


def answer(status=200, headers=None, *, code=None, body=None, echo=False):
    content = json.dumps({"code": code} if code else {}).encode() if body is None else body

    def step(handler):
        echoed = {"Idempotency-Key": handler.headers["Idempotency-Key"]} if echo else {}
        framing = {"Content-Type": "application/json", "Content-Length": len(content)}
        handler.begin(status, {**framing, **echoed, **(headers or {})})
        handler.wfile.write(content)

    return step


def hang_up(handler):
    handler.close_connection = True


def break_off_the_body(handler):
    handler.begin(200, {"Content-Type": "application/json", "Content-Length": 100})
    handler.wfile.write(b"{")
    hang_up(handler)


def never_answer(handler):
    handler.rfile.read()  # returns when the client gives up
    hang_up(handler)
