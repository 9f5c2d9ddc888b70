"""Which server holds a partition. Discovery blocks, so it runs in a thread of its own."""

import logging
import threading
import time
from collections.abc import Iterable
from functools import cache
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.exceptions import RedisError, ResponseError
from redis.retry import Retry

from comporta.errors import StoreUnavailable, StoreUnfit
from comporta.stores.redis.node import describe, explain
from comporta.stores.redis.settings import Address, RedisSettings

_log = logging.getLogger("comporta")

_SLOTS = 16384
_ASK_FOR = 0.3  # seconds for one server to tell the topology
_REDISCOVER_AFTER = 1.0  # a primary can be replaced while it still answers us


@cache
def _slot_of(partition: str) -> int:
    return key_slot(partition.encode())


class Topology:
    """One server, whose address never changes."""

    def __init__(self, settings: RedisSettings) -> None:
        self._settings = settings
        self._primary: Address | None = settings.addresses[0]

    def locate(self, partition: str) -> Address | None:
        return self._primary

    def primaries(self) -> set[Address]:
        return {self._primary} if self._primary else set()

    def discover(self) -> None:
        """Learn the topology now."""

    def rediscover(self, urgent: bool = True) -> None:
        """Learn the topology in the background."""

    def after_fork(self) -> None:
        """Forget the parent's thread."""

    def close(self) -> None:
        """Drop the connections. They open again when needed."""


class _Discovered(Topology):
    """Asks one informant after another, until one knows."""

    def __init__(self, settings: RedisSettings, credentials: dict[str, Any]) -> None:
        super().__init__(settings)
        self._primary = None
        self._options: dict[str, Any] = {"socket_timeout": _ASK_FOR, "socket_connect_timeout": _ASK_FOR}
        self._options |= {"protocol": 2, "retry": Retry(NoBackoff(), 0), "driver_info": None, **credentials}
        if settings.tls is not None:
            self._options |= {"ssl": True, **settings.tls}
        self._informants: dict[Address, Any] = {}
        self._know(settings.addresses)
        self._discovered_at = 0.0
        self.after_fork()

    def after_fork(self) -> None:
        self._discovering = threading.Lock()

    def rediscover(self, urgent: bool = True) -> None:
        due = time.monotonic() - self._discovered_at > (0.02 if urgent else _REDISCOVER_AFTER)
        if due and self._discovering.acquire(blocking=False):
            threading.Thread(target=self._discover_quietly, name="comporta-topology", daemon=True).start()

    def _discover_quietly(self) -> None:
        try:
            self.discover()
        except StoreUnavailable as error:
            _log.debug("%s", error)  # the requests that fail for it are logged
        finally:
            self._discovered_at = time.monotonic()
            self._discovering.release()

    def discover(self) -> None:
        failures = []
        for address, client in self._informants.items():
            try:
                return self._learn(client, describe(address), address[0])
            except StoreUnavailable as error:
                failures.append(error)
            except RedisError as error:
                failures.append(explain(describe(address), error))
            others = {other: each for other, each in self._informants.items() if other != address}
            self._informants = {**others, address: client}  # ask it last
        raise next((each for each in failures if isinstance(each, StoreUnfit)), failures[0])

    def _learn(self, client: Any, where: str, host: str) -> None:
        raise NotImplementedError

    def _know(self, addresses: Iterable[Address]) -> None:
        """Keep these informants and no others. The dictionary is replaced, since threads share it."""
        wanted = dict.fromkeys(addresses)
        kept = {address: client for address, client in self._informants.items() if address in wanted}
        new = {address: redis.Redis(*address, **self._options) for address in wanted if address not in kept}
        self._informants = kept | new

    def close(self) -> None:
        for client in self._informants.values():
            client.connection_pool.disconnect(inuse_connections=False)


class SentinelTopology(_Discovered):
    def __init__(self, settings: RedisSettings) -> None:
        super().__init__(settings, settings.sentinel_credentials)

    def _learn(self, client: Any, where: str, host: str) -> None:
        # This names a promoted replica at once. SENTINEL MASTERS does only when the failover has ended.
        try:
            named = client.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._settings.service)
        except ResponseError as error:
            raise StoreUnfit(f"{where} did not answer as a sentinel: {error}") from error
        if not named:
            raise StoreUnfit(f"{where} knows no primary by the name in the store's URL.")
        self._primary = named[0].decode(), int(named[1])


class ClusterTopology(_Discovered):
    def __init__(self, settings: RedisSettings) -> None:
        super().__init__(settings, settings.credentials)
        self._owners: list[Address | None] = [None] * _SLOTS

    def locate(self, partition: str) -> Address | None:
        return self._owners[_slot_of(partition)]

    def primaries(self) -> set[Address]:
        return {address for address in set(self._owners) if address}

    def _learn(self, client: Any, where: str, host: str) -> None:
        try:
            ranges = client.execute_command("CLUSTER", "SLOTS")
        except ResponseError as error:
            raise StoreUnfit(f"{where} did not answer as a node of a Cluster: {error}") from error
        if not ranges:  # a node that came back empty must not erase what the others know
            raise StoreUnavailable(f"{where} knows of no slots.")
        owners: list[Address | None] = [None] * _SLOTS
        members = list(self._settings.addresses)
        for first, last, *nodes in ranges:
            addresses = [(name.decode() if name else host, port) for name, port, *_ in nodes]
            owners[first : last + 1] = addresses[:1] * (last + 1 - first)
            members += addresses
        self._owners = owners
        self._know(members)
