"""Which server holds a partition. Discovery blocks, so it runs in a thread of its own."""

import logging
import threading
import time
from functools import cache
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.exceptions import AuthenticationError, RedisError
from redis.retry import Retry

from comporta.errors import StoreUnavailable, StoreUnfit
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


class _Discovered(Topology):
    def __init__(self, settings: RedisSettings) -> None:
        super().__init__(settings)
        self._primary = None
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

    def _client_options(self, credentials: dict[str, Any]) -> dict[str, Any]:
        tls = self._settings.tls
        options = {"socket_timeout": _ASK_FOR, "socket_connect_timeout": _ASK_FOR, "protocol": 2}
        security = credentials if tls is None else {**credentials, **tls, "ssl": True}
        return {**options, **security, "retry": Retry(NoBackoff(), 0), "driver_info": None}


class SentinelTopology(_Discovered):
    def __init__(self, settings: RedisSettings) -> None:
        super().__init__(settings)
        options = self._client_options(settings.sentinel_credentials)
        self._sentinels: Any = redis.Sentinel(settings.addresses, sentinel_kwargs=options)

    def discover(self) -> None:
        try:
            self._primary = self._sentinels.discover_master(self._settings.service)
        except RedisError as error:
            raise StoreUnavailable(f"The sentinels name no primary: {error}") from error


class ClusterTopology(_Discovered):
    def __init__(self, settings: RedisSettings) -> None:
        super().__init__(settings)
        self._owners: list[Address | None] = [None] * _SLOTS
        self._informants = {address: self._client(address) for address in settings.addresses}

    def _client(self, address: Address) -> Any:
        return redis.Redis(*address, **self._client_options(self._settings.credentials))

    def locate(self, partition: str) -> Address | None:
        return self._owners[_slot_of(partition)]

    def primaries(self) -> set[Address]:
        return {address for address in set(self._owners) if address}

    def discover(self) -> None:
        failure = None
        for informant, client in list(self._informants.items()):
            try:
                return self._learn(client.execute_command("CLUSTER", "SLOTS"), informant)
            except (AuthenticationError, redis.ResponseError) as error:
                raise StoreUnfit(f"Redis at {informant[0]}:{informant[1]} gave no slots: {error}") from error
            except RedisError as error:
                failure = error
                self._informants[informant] = self._informants.pop(informant, client)  # ask it last
        raise StoreUnavailable(f"No node of the Redis Cluster answered: {failure}")

    def _learn(self, ranges: list[Any], informant: Address) -> None:
        owners: list[Address | None] = [None] * _SLOTS
        for first, last, *nodes in ranges:
            addresses = [(host.decode() if host else informant[0], port) for host, port, *_ in nodes]
            owners[first : last + 1] = addresses[:1] * (last + 1 - first)
            for address in addresses:
                if address not in self._informants:
                    self._informants[address] = self._client(address)
        self._owners = owners
