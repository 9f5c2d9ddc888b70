"""An upstream that notes each request, and two ways for a connection to go wrong."""

import socket
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port, self.fault, self.healthy = self.server_address[1], None, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Broken connections are what these servers are for."""

    @contextmanager
    def doing(self, fault):
        self.healthy.clear()
        self.fault = fault
        try:
            yield
        finally:
            self.fault = None
            self.healthy.set()


class Upstream(_Server):
    """Its faults are "hang", "reset" and "garbage". They strike after the work is done."""

    def __init__(self):
        super().__init__(_Work)
        self.runs = {}  # the x-id of each request that arrived whole: when, and with which idempotency key


class _Work(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        length, server = int(self.headers.get("content-length", 0)), self.server
        if len(self.rfile.read(length)) < length:
            self.close_connection = True
            return
        run = time.time(), self.headers.get("idempotency-key")
        server.runs.setdefault(self.headers["x-id"], []).append(run)
        fault, size = server.fault, int(self.headers.get("x-size", 2))
        if fault == "hang":
            server.healthy.wait(60)
        if fault == "reset":
            self.close_connection = True
            reset(self.connection)
        elif fault == "garbage":
            self.wfile.write(b"\x00\xff this is not HTTP\r\n\r\n")
        else:
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (size, b"x" * size))


class CuttingProxy(_Server):
    """While its fault is "cut", every third reply stops half-way, after the server has done the work."""

    def __init__(self, port):
        super().__init__(_Forward)
        self.target, self.replies = ("127.0.0.1", port), 0


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        proxy = self.server
        with socket.create_connection(proxy.target) as behind:
            threading.Thread(target=self._send_commands, args=(behind,), daemon=True).start()
            while reply := behind.recv(65536):
                proxy.replies += 1
                if proxy.fault and proxy.replies % 3 == 0:
                    self.request.sendall(reply[: len(reply) // 2])
                    return
                self.request.sendall(reply)

    def _send_commands(self, behind):
        with suppress(OSError):
            while commands := self.request.recv(65536):
                behind.sendall(commands)
            behind.shutdown(socket.SHUT_WR)
