import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook

SECRET = "whsec_" + "c2Ft" * 8


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver = self.server
        status = receiver.status
        receiver.received.append((self.rfile.read(int(self.headers["content-length"])), dict(self.headers)))
        if self.path == "/trickle":
            with suppress(OSError):
                while not receiver.closing.wait(0.02):
                    self.wfile.write(b"H")
            return
        self.send_response(status)
        self.send_header("location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    status, secret = 204, SECRET

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.received, self.closing = [], threading.Event()

    def endpoint(self, name="ops", path="/hook"):
        url = json.dumps(f"http://127.0.0.1:{self.server_port}{path}")
        return f'[alerts.endpoints.{name}]\nurl = {url}\nsecret_env = "ALERTS_SECRET"\n'

    def events(self, secret=SECRET):
        return [Webhook(secret).verify(*each)["data"] for each in list(self.received)]

    def ids(self):
        return [headers["webhook-id"] for _, headers in list(self.received)]


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("ALERTS_SECRET", SECRET)
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()
