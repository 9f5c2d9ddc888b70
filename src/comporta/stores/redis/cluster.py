"""The Redis Cluster store, where a change is atomic only within one partition."""

from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from comporta.errors import StoreUnavailable
from comporta.flow import Flow, Sleep, run, run_async
from comporta.operations import PARTITION_LENGTH, Change, Reply, undoing
from comporta.stores.redis.dialogue import NotHere
from comporta.stores.redis.store import RedisStore

_ATTEMPTS = 20
_RETRY_AFTER = 0.025


class ClusterStore(RedisStore):
    by_partition = True

    def apply(self, change: Change) -> Reply:
        return run(self._spread(change), _Shards(self))

    def submit(self, change: Change) -> Awaitable[Reply]:
        return run_async(self._spread(change), _Shards(self))

    def _spread(self, change: Change) -> Flow[Reply]:
        """Apply each partition's part in turn. If one fails, give back what the earlier ones took.

        Until then those units look spent, so this may refuse too much but never admits too much.
        """
        operations, lead = change.operations, change.lead
        if len({operation.name[:PARTITION_LENGTH] for operation in operations}) == 1:
            return (yield from self._follow(change))
        seen: dict[int, Any] = {}
        if lead:
            reply = yield from self._spread(Change(operations[:lead], peek=change.peek))
            if not reply.applied:
                return reply
            seen.update(enumerate(reply.seen))
        parts: dict[str, list[int]] = {}
        for place in range(lead, len(operations)):
            parts.setdefault(operations[place].name[:PARTITION_LENGTH], []).append(place)

        taken, applied = [], False
        try:
            holds = True
            for places in parts.values():
                part = Change([operations[place] for place in places], peek=change.peek or not holds)
                reply = yield from self._follow(part)
                seen.update(zip(places, reply.seen, strict=True))
                holds = holds and reply.applied
                if holds and not part.peek:
                    taken.append(part)
            applied = holds
        except StoreUnavailable:
            yield from self._give_back(taken)
            raise
        if not applied:
            yield from self._give_back(taken)
        return Reply(applied, [seen[place] for place in range(len(operations))])

    def _give_back(self, parts: list[Change]) -> Flow[None]:
        for part in parts:
            if undo := undoing(part.operations):
                with suppress(StoreUnavailable):
                    yield from self._follow(Change(undo))

    def _follow(self, change: Change) -> Flow[Reply]:
        """Wait out a moving slot. ASKING is no use: a script may name keys that do not exist yet."""
        for _ in range(_ATTEMPTS):
            try:
                reply: Reply = yield change
                return reply
            except NotHere:
                self._topology.rediscover()
            yield Sleep(_RETRY_AFTER)
        raise StoreUnavailable("The Redis Cluster slot that holds this partition is moving or has no server.")


class _Shards:
    """Sends a change of one partition to the server that holds it."""

    def __init__(self, store: ClusterStore) -> None:
        self._store = store

    def apply(self, change: Change) -> Reply:
        return self._store._node_for(change).apply(change)

    def submit(self, change: Change) -> Awaitable[Reply]:
        return self._store._node_for(change).submit(change)
