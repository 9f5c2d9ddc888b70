"""A relay on loopback that stands for the network between a worker and its store."""

import socket
import threading
import time
from contextlib import contextmanager, suppress


class SlowLink:
    """Each connection has the whole of `bytes_per_second` to itself."""

    def __init__(self, port, round_trip=0.0, bytes_per_second=None):
        self.round_trip, self.bytes_per_second = round_trip, bytes_per_second
        self.sent = 0  # bytes towards the store
        self._target, self._is_cut, self._sockets = port, False, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self._close_all()

    @contextmanager
    def cut(self):
        self._is_cut = True
        self._close_all()
        try:
            yield
        finally:
            self._is_cut = False

    def _close_all(self):
        while self._sockets:
            with suppress(OSError), self._sockets.pop() as each:
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                worker, _ = self._listener.accept()
                if self._is_cut:
                    worker.close()
                    continue
                store = socket.create_connection(("127.0.0.1", self._target))
                self._sockets += worker, store
                for ends in ((worker, store, True), (store, worker, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target, to_store):
        with suppress(OSError):
            while data := source.recv(2**20):
                self.sent += len(data) if to_store else 0
                delay = self.round_trip / 2 + (
                    len(data) / self.bytes_per_second if self.bytes_per_second else 0
                )
                time.sleep(delay)
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
