"""Upstreams on plain sockets, which need not keep to HTTP."""

import socket
import threading
from contextlib import contextmanager, suppress

from tests.support.edges import read_until

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"


@contextmanager
def listening(converse, port=0):
    """Calls `converse` with each connection, in a thread. Yields the URL."""

    def attend(connection):
        with connection, suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            converse(connection)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=attend, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", port), backlog=1024) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)


@contextmanager
def scripted_upstream(*replies, port=0):
    """Answers each request with the next reply. None closes the connection, and so does a reply in a list."""
    heard, script = [], list(replies)

    def converse(connection):
        while request := read_until(connection, b"\r\n\r\n"):
            heard.append(request)
            reply = script.pop(0)
            connection.sendall(reply[0] if isinstance(reply, list) else reply or b"")
            if not isinstance(reply, bytes):
                return

    with listening(converse, port) as url:
        yield url, heard
