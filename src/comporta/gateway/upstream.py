"""An upstream, and the pool of connections to it."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from urllib.parse import urlsplit

from comporta.engine.request import Refusal
from comporta.gateway.connection import Connection
from comporta.policy.sections import Timeouts

_log = logging.getLogger("comporta")

# Shorter than any common server's keep-alive, so that a POST is not sent into a closing connection.
_IDLE_FOR = 1.0
_SWEEP_AFTER = 0.1


class Upstream:
    def __init__(self, url: str, timeouts: Callable[[], Timeouts]) -> None:
        parts = urlsplit(url)
        self.tls = ssl.create_default_context() if parts.scheme == "https" else None
        self.host, self.port = parts.hostname or "", parts.port or (443 if self.tls else 80)
        self.authority = parts.netloc.rpartition("@")[2].encode()
        self.prefix = parts.path.rstrip("/").encode()
        self._timeouts = timeouts
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._sweeping = False
        self._reachable = True

    def host_header(self, callers: bytes | None) -> bytes:
        """The caller's, so that links lead back here. Over TLS it must match the certificate."""
        return self.authority if self.tls or not callers else callers

    def reuse(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if not connection.closed:
                connection.reused = True
                self._busy.add(connection)
                return connection
        return None

    async def connect(self) -> Connection:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(self._timeouts().connect):
                _, connection = await loop.create_connection(Connection, self.host, self.port, ssl=self.tls)
        except OSError as error:
            if self._reachable:
                _log.error("Cannot reach the upstream at %s:%d: %r", self.host, self.port, error)
            self._reachable = False
            raise Refusal("upstream_unavailable") from None
        self._reachable = True
        self._busy.add(connection)
        if not self._sweeping:
            self._sweeping = True
            loop.call_later(_SWEEP_AFTER, self._sweep)
        return connection

    def release(self, connection: Connection) -> None:
        self._busy.discard(connection)
        connection.on_slow = None
        if connection.reusable:
            connection.quiet_for = 0
            self._idle.append(connection)
        else:
            connection.abort()

    def _sweep(self) -> None:
        """One timer for all connections costs less than one for each request."""
        patience = self._timeouts().upstream
        for connection in list(self._busy):
            if on_slow := connection.on_slow:
                connection.on_slow = None
                on_slow()
            if connection.is_awaited:
                if connection.quiet_for >= patience:
                    connection.fail("upstream_timeout")
                connection.quiet_for += _SWEEP_AFTER
        for connection in self._idle:
            connection.quiet_for += _SWEEP_AFTER
            if connection.quiet_for > _IDLE_FOR:
                connection.closed = True
                connection.transport.close()
        self._idle = [connection for connection in self._idle if not connection.closed]
        self._sweeping = bool(self._busy or self._idle)
        if self._sweeping:
            asyncio.get_running_loop().call_later(_SWEEP_AFTER, self._sweep)
