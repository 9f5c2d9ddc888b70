"""Keeps a worker's connections within its limit on open files, and any one origin within a share."""

from __future__ import annotations

import logging
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from comporta.engine.origins import Origins
from comporta.policy import Policy

if TYPE_CHECKING:
    from comporta.gateway.protocol import CallerConnection

_log = logging.getLogger("comporta")

MAX_FILES = 65_536
MAX_FOR_AN_ORIGIN = 10_000
_LOG_AFTER = 10


def raise_file_limit() -> int:
    """Returns how many files the gateway may open."""
    if sys.platform == "win32":
        return 500  # what `select` can watch
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_FILES)
    for attempt in (wanted, min(wanted, 10_240)):  # macOS allows less than its hard limit says
        with suppress(ValueError, OSError):
            if 0 <= soft < attempt:
                resource.setrlimit(resource.RLIMIT_NOFILE, (attempt, hard))
                soft = attempt
    return min(soft, MAX_FILES) if soft > 0 else MAX_FILES


class _Share:
    """One origin's connections."""

    def __init__(self, subject: str) -> None:
        self.subject, self.count = subject, 0
        self.idle: OrderedDict[CallerConnection, None] = OrderedDict()


class Connections:
    """A connection is idle while it has no request to be served. The idlest is the first to go."""

    def __init__(self, files: int, policy: Callable[[], Policy]) -> None:
        self.open: dict[CallerConnection, _Share] = {}
        self.to_upstreams = 0
        self._sockets = files - max(files // 16, min(files // 4, 64))  # the store and the spool need some
        self._for_an_origin = min(self._sockets // 2, MAX_FOR_AN_ORIGIN)
        self._policy, self._rules = policy, policy().origin
        self._origins = Origins(self._rules)
        self._shares: dict[str, _Share] = {}
        self._idle: OrderedDict[CallerConnection, None] = OrderedDict()
        self._logged_at = -1e9

    def add(self, connection: CallerConnection) -> None:
        if (rules := self._policy().origin) is not self._rules:
            self._rules, self._origins = rules, Origins(rules)
        origin = self._origins.at(connection.peer)
        share = self._shares.get(origin.subject) or self._shares.setdefault(
            origin.subject, _Share(origin.subject)
        )
        self.open[connection] = share
        share.count += 1
        self.note_idle(connection)
        connection.may_ask = origin.is_proxy or connection.peer == "::1" or connection.peer.startswith("127.")
        # With `trusted_hops` alone, every peer is a proxy.
        speaks_for_many = (
            origin.is_proxy or origin.unlimited or (rules.trusted_hops and not rules.trusted_proxies)
        )
        if share.count > self._for_an_origin and not speaks_for_many:
            self._close_first(share.idle, f"{origin.address} has {self._for_an_origin} connections open")
        else:
            self.make_room()

    def make_room(self) -> None:
        if len(self.open) + self.to_upstreams > self._sockets and self._idle:
            self._close_first(
                self._idle, f"{self._sockets} sockets are all that the limit on open files allows"
            )

    def _close_first(self, idle: OrderedDict[CallerConnection, None], reason: str) -> None:
        connection = next(iter(idle))
        self.remove(connection)
        connection.transport.abort()
        if time.monotonic() - self._logged_at > _LOG_AFTER:
            self._logged_at = time.monotonic()
            _log.warning("%s, so the idlest are being closed.", reason)

    def remove(self, connection: CallerConnection) -> None:
        self.note_busy(connection)
        if share := self.open.pop(connection, None):
            share.count -= 1
            if not share.count:
                del self._shares[share.subject]

    def note_idle(self, connection: CallerConnection) -> None:
        if share := self.open.get(connection):
            self._idle[connection] = share.idle[connection] = None

    def note_busy(self, connection: CallerConnection) -> None:
        if connection in self._idle:
            del self._idle[connection], self.open[connection].idle[connection]
