"""A connection to Redis, for a thread or for an event loop. hiredis writes and reads the protocol.

A client library would send a command again after a lost reply, which would count it twice.
"""

import asyncio
import os
import socket
import ssl
from collections.abc import Generator
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from hiredis import ProtocolError, Reader, pack_command

from comporta.errors import StoreUnavailable, StoreUnfit
from comporta.stores.redis.settings import Address, Tls

T = TypeVar("T")
Command = tuple[Any, ...]
# Yields commands and is sent their replies, with no I/O of its own. An error arrives as a reply.
Pipeline: TypeAlias = Generator[list[Command], list[Any], T]

_KEEPALIVE_AFTER = 30  # a load balancer forgets a silent connection and tells neither end
_CLOSED = "the server closed the connection"


class Connection:
    _socket: socket.socket | None = None

    def __init__(self, address: Address, tls: Tls | None, timeout: float) -> None:
        self._timeout, self._reader = timeout, Reader()
        self._socket = socket.create_connection(address, timeout)
        _tune(self._socket)
        if tls:
            self._socket = _tls_context(tls).wrap_socket(self._socket, server_hostname=address[0])

    def is_open(self) -> bool:
        """Finds a connection that the server closed before sending, when trying again is still safe."""
        assert self._socket
        self._socket.settimeout(0)
        try:
            self._socket.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
        finally:
            self._socket.settimeout(self._timeout)
        return False

    def execute(self, pipeline: Pipeline[T]) -> T:
        peer, reader = self._socket, self._reader
        assert peer
        try:
            commands = next(pipeline)
            while True:
                peer.sendall(b"".join(map(pack_command, commands)))
                replies: list[Any] = []
                while len(replies) < len(commands):
                    if not (data := peer.recv(65536)):
                        raise ConnectionError(_CLOSED)
                    reader.feed(data)
                    while (reply := reader.gets()) is not False:
                        replies.append(reply)
                commands = pipeline.send(replies)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._socket:
            self._socket.close()  # with no shutdown, which after a fork would end the parent's too

    __del__ = close


class AsyncConnection(asyncio.Protocol):
    is_open = False
    _transport: asyncio.Transport
    _answered: asyncio.Future[None] | None = None

    def __init__(self) -> None:
        self._loop, self._reader = asyncio.get_running_loop(), Reader()
        self._replies: list[Any] = []
        self._expected = 0

    async def open(self, address: Address, tls: Tls | None) -> None:
        context = _tls_context(tls) if tls else None
        self._transport, _ = await self._loop.create_connection(lambda: self, *address, ssl=context)
        self.is_open = not self._transport.is_closing()
        if self.is_open:
            _tune(self._transport.get_extra_info("socket"))

    async def execute(self, pipeline: Pipeline[T]) -> T:
        try:
            commands = next(pipeline)
            while self.is_open:
                self._replies, self._expected = [], len(commands)
                self._answered = self._loop.create_future()
                self._transport.write(b"".join(map(pack_command, commands)))
                await self._answered
                commands = pipeline.send(self._replies)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        raise ConnectionError(_CLOSED)

    def data_received(self, data: bytes) -> None:
        try:
            self._reader.feed(data)
            while (reply := self._reader.gets()) is not False:
                self._replies.append(reply)
        except ProtocolError as error:
            self.connection_lost(error)
        if len(self._replies) >= self._expected and self._answered and not self._answered.done():
            self._answered.set_result(None)

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, error: Exception | None) -> None:
        self.close()
        if self._answered and not self._answered.done():
            self._answered.set_exception(error or ConnectionError(_CLOSED))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._transport.abort()


def describe(address: Address) -> str:
    return f"Redis at {address[0]}:{address[1]}"


def explain(where: str, error: BaseException) -> BaseException:
    """The store's error for a failure of the connection. Any other is returned as it is."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return StoreUnfit(
            f"{where} has a certificate that is not trusted: {error.verify_message.rstrip('.')}."
            " See ssl_ca_certs and ssl_check_hostname in the store's URL."
        )
    return StoreUnavailable(f"{where}: {error}") if isinstance(error, OSError | ProtocolError) else error


def _tune(peer: socket.socket) -> None:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_AFTER)


def _tls_context(tls: Tls) -> ssl.SSLContext:
    """Loading the system's authorities is slow, so it is done again only for a renewed certificate."""
    files = filter(None, (tls.ca_certs, tls.certfile, tls.keyfile))
    return _load_tls_context(tls, tuple(os.stat(file).st_mtime_ns for file in files))


@lru_cache(maxsize=8)
def _load_tls_context(tls: Tls, modified_at: tuple[int, ...]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.check_hostname = tls.verify and tls.check_hostname
    context.verify_mode = ssl.CERT_REQUIRED if tls.verify else ssl.CERT_NONE
    if tls.ca_certs:
        context.load_verify_locations(tls.ca_certs)
    if tls.certfile:
        context.load_cert_chain(tls.certfile, tls.keyfile)
    return context
