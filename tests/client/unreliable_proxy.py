"""A step for the scripted server that forwards to a gateway, and goes wrong on purpose."""

import random
import socket
import threading
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection

from tests.client.scripted_server import answer, hang_up, never_answer

ODDS = {"none": 80, "drop_reply": 6, "delay_reply": 2, "deliver_late": 4, "inject_429": 4, "inject_503": 4}


class UnreliableProxy:
    def __init__(self, gateway_port):
        self.faults = Counter()
        self.replays = 0
        self._gateway_port = gateway_port
        self._random = random.Random(0)
        self._lock = threading.Lock()

    def __call__(self, handler):
        with self._lock:
            (fault,) = self._random.choices(list(ODDS), list(ODDS.values()))
            self.faults[fault] += 1
        getattr(self, fault)(handler)

    def none(self, handler):
        response, body = self._forward(handler)
        handler.begin(response.status, dict(response.headers))
        handler.wfile.write(body)

    def drop_reply(self, handler):
        self._forward(handler)
        hang_up(handler)

    def delay_reply(self, handler):
        """Until the client has timed out."""
        self._forward(handler)
        never_answer(handler)

    def deliver_late(self, handler):
        """The request goes on after its caller has lost the connection, and so races the retry."""
        handler.connection.shutdown(socket.SHUT_RDWR)
        self.drop_reply(handler)

    def inject_429(self, handler):
        answer(429, {"Retry-After": "0.01"})(handler)

    def inject_503(self, handler):
        answer(503)(handler)

    def _forward(self, handler):
        method, path, headers, body = handler.received
        with closing(HTTPConnection("127.0.0.1", self._gateway_port, timeout=30)) as connection:
            connection.request(method, path, body, dict(headers))
            response = connection.getresponse()
            with self._lock:
                self.replays += "Idempotent-Replayed" in response.headers
            return response, response.read()
