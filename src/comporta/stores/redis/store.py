"""The Redis store, for one server or the primary that the sentinels name."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from comporta.clock import Clock
from comporta.errors import StoreUnavailable, StoreUnfit
from comporta.operations import ABSENT, FOREVER, PARTITION_LENGTH, Advance, Change, Put, Reply
from comporta.stores.base import FORMAT_VERSION, Store
from comporta.stores.redis import dialogue
from comporta.stores.redis.dialogue import FORMAT_RECORD, Command, Dialogue, NotHere, ServerClock
from comporta.stores.redis.node import Node
from comporta.stores.redis.settings import Address, RedisSettings
from comporta.stores.redis.topology import Topology

T = TypeVar("T")

_CHECK_AFTER = 10  # settings and the format can change under open connections
_STATE_FORMAT = Change([Put(FORMAT_RECORD, ABSENT, "format", str(FORMAT_VERSION))])


class RedisStore(Store):
    ready = False
    by_partition = False

    def __init__(self, settings: RedisSettings, topology: type[Topology], clock: Clock | None) -> None:
        self._settings = settings
        self._topology = topology(settings)
        self._server_clock = ServerClock()
        self._next_check_at = 0.0
        self._unfit: str | None = None
        self._nodes: dict[Address, Node] = {}
        super().__init__(clock or (lambda: time.monotonic() + self._server_clock.offset))

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._nodes = {}
            self._topology.after_fork()

    def apply(self, change: Change) -> Reply:
        return self._node_for(change).apply(change)

    def submit(self, change: Change) -> Awaitable[Reply]:
        return self._node_for(change).submit(change)

    def _node_for(self, change: Change) -> Node:
        if self._unfit:
            raise StoreUnfit(self._unfit)
        address = self._topology.locate(change.operations[0].name[:PARTITION_LENGTH])
        if address is None:
            self._topology.rediscover()
            raise NotHere("No Redis server is known to hold this partition.")
        return self._nodes.get(address) or self._node_at(address)

    def _node_at(self, address: Address) -> Node:
        node = Node(address, self._settings, self._greet, self._deliver, self._topology.rediscover)
        return self._nodes.setdefault(address, node)

    def _greet(self, node: Node) -> Dialogue[None]:
        yield from dialogue.greet(node.where, self._settings.prefix, self.by_partition, node.clock)
        if not self.ready:
            self._server_clock = node.clock
            self._clock.start_over()
            self.ready = True

    def _deliver(self, changes: list[Change], node: Node) -> Dialogue[list[Reply | Exception]]:
        """Called only once the node has been greeted, so that its time is known."""
        self._server_clock = node.clock
        return dialogue.deliver([changes], self._settings.prefix, self.now, node.clock)

    def _primaries(self) -> list[Node]:
        if not self._topology.primaries():
            self._topology.discover()
        return [self._node_at(address) for address in self._topology.primaries()]

    def _ask_primaries(
        self, question: Callable[[Node], Dialogue[T]]
    ) -> tuple[dict[Node, T], StoreUnavailable | None]:
        """The replies of the primaries that answer, and the failure of one that does not."""
        replies, outage = {}, None
        for node in self._primaries():
            try:
                replies[node] = node.converse(question, node)
            except StoreUnfit:
                raise
            except StoreUnavailable as error:
                outage = error
        return replies, outage

    def check(self) -> None:
        """What one shard says holds for the whole store, until a later check finds it mended."""
        try:
            _, outage = self._ask_primaries(self._greet)
        except StoreUnfit as error:
            self._unfit = str(error)
            raise
        self._unfit = None
        if outage:
            raise outage
        self.apply(_STATE_FORMAT)

    def require_durability(self) -> None:
        if self._settings.volatile:
            return
        infos, outage = self._ask_primaries(lambda _: _ask([("INFO",)], strict=False))
        if outage and not infos:  # one dead shard must not stop a revocation on another
            raise outage
        for node, (info,) in infos.items():
            facts = dialogue.read_info(info)
            if facts.get("aof_enabled") == "0" and facts.get("connected_slaves") == "0":
                raise StoreUnfit(
                    f"{node.where} has neither an append-only file nor a replica, so a restart would lose"
                    " accounts and API keys. Set `appendonly yes`, or end the URL in ?volatile=true."
                )

    def tend(self) -> None:
        self._topology.rediscover(urgent=False)
        if self._unfit or time.monotonic() >= self._next_check_at:
            self._next_check_at = time.monotonic() + _CHECK_AFTER
            self.check()

    def dump(self) -> Iterator[Advance | Put]:
        # No script runs here, so a Redis that is full or read-only can still be backed up.
        for node in self._primaries():
            for kind in ("string", "hash"):
                cursor = 0
                while True:
                    cursor, entries = node.converse(self._scan, kind, cursor)
                    yield from entries
                    if not cursor:
                        break

    def _scan(self, kind: str, cursor: int) -> Dialogue[tuple[int, list[Advance | Put]]]:
        prefix = self._settings.prefix
        ((cursor, keys),) = yield from _ask(
            [("SCAN", cursor, "MATCH", prefix + "{*", "COUNT", 200, "TYPE", kind)]
        )
        commands: list[Command] = []
        for key in keys:
            commands += [("PTTL", key), ("GET", key) if kind == "string" else ("HMGET", key, "tag", "value")]
        replies = (yield from _ask(commands)) if commands else []
        entries: list[Advance | Put] = []
        for key, life, stored in zip(keys, replies[::2], replies[1::2], strict=True):
            name = key.decode().removeprefix(prefix)
            expires_at = FOREVER if life == -1 else math.ceil(self.now() + life / 1000)
            if kind == "string" and stored:
                entries.append(Advance(name, int(stored), expires_at=expires_at))
            elif kind == "hash" and stored[0] and name != FORMAT_RECORD:
                entries.append(Put(name, None, stored[0].decode(), stored[1].decode(), expires_at))
        return int(cursor), entries

    def close(self) -> None:
        self._topology.close()
        for node in list(self._nodes.values()):
            node.close()


def _ask(commands: list[Command], strict: bool = True) -> Dialogue[list[Any]]:
    replies = yield commands
    for reply in replies:
        if strict and isinstance(reply, Exception):
            raise reply
    return replies
