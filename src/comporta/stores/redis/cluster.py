"""The Redis Cluster store.

A Cluster hashes each partition to a *slot*, and spreads the slots over its shards. (This is Redis's word, and
has nothing to do with concurrency limits.) A script may touch only one slot, so a change is atomic only
within one partition. A change that spans partitions is split into *parts*, which are applied in turn.
"""

from collections.abc import Awaitable
from contextlib import suppress
from itertools import groupby
from time import sleep
from typing import Any

from msgspec.structs import replace

from comporta.errors import StoreUnavailable
from comporta.stores.base import PING
from comporta.stores.flows import Flow, Sleep, run, run_async
from comporta.stores.operations import Advance, Change, Extend, Get, Lease, Put, Reply, reverse_of
from comporta.stores.redis.protocol import SlotUnavailable
from comporta.stores.redis.server import RedisServer
from comporta.stores.redis.store import RedisStore
from comporta.stores.redis.topology import numbered_partition
from comporta.stores.stored_names import PARTITION_LENGTH, ping_name

# A part whose slot is moving is tried this many times, with this pause in between.
_ATTEMPTS = 20
_RETRY_AFTER = 0.025

# A ping looks among these partitions for one on each shard.
_PING_PARTITIONS = [numbered_partition(number) for number in range(64)]

_Result = Reply | StoreUnavailable


class ClusterStore(RedisStore):
    # This is the partition that answered the previous ping. The next ping tries it first.
    _last_answered = _PING_PARTITIONS[0]

    def apply(self, change: Change) -> Reply:
        return run(self._apply_in_parts(change), _Shards(self))

    def submit(self, change: Change) -> Awaitable[Reply]:
        return run_async(self._apply_in_parts(change), _Shards(self))

    def apply_each(self, changes: list[Change]) -> list[_Result]:
        """Apply the changes in rounds. Each round sends the next part of every change, in one trip per shard.

        The dicts below identify a change by its index in `changes`.
        """
        flows = [self._apply_in_parts(change) for change in changes]
        results: dict[int, _Result] = {}
        # Each unfinished flow is resumed with the result of its last part, or with None if it sent none.
        resume_with: dict[int, _Result | None] = dict.fromkeys(range(len(flows)))
        # These shards have failed during this call, each with its error.
        down: dict[RedisServer, StoreUnavailable] = {}
        while resume_with:
            parts = {}
            sleeping = []
            for index, outcome in sorted(resume_with.items()):
                flow = flows[index]
                try:
                    step = flow.throw(outcome) if isinstance(outcome, Exception) else flow.send(outcome)
                except StopIteration as finished:
                    results[index] = finished.value
                except StoreUnavailable as error:
                    results[index] = error
                else:
                    # A flow yields its next part, or a Sleep while its slot is moving.
                    if isinstance(step, Change):
                        parts[index] = step
                    else:
                        sleeping.append(index)
            resume_with = {**dict.fromkeys(sleeping), **self._apply_by_shard(parts, down)}
            if sleeping:
                sleep(_RETRY_AFTER)
        return [results[index] for index in range(len(changes))]

    def _apply_by_shard(
        self, parts: dict[int, Change], down: dict[RedisServer, StoreUnavailable]
    ) -> dict[int, _Result]:
        """Send each part to its shard. A shard that fails is added to `down`, and later rounds skip it."""
        results: dict[int, _Result] = {}
        indexes_by_server: dict[RedisServer, list[int]] = {}
        for index, part in parts.items():
            try:
                indexes_by_server.setdefault(self._server_for(part), []).append(index)
            except StoreUnavailable as error:
                results[index] = error
        # A shard that failed last time goes last, so that the healthy ones do not wait for its timeout.
        for server in sorted(indexes_by_server, key=lambda each: each.failed):
            indexes = indexes_by_server[server]
            if server in down:
                results |= dict.fromkeys(indexes, down[server])
                continue
            its_results = server.apply_each([parts[index] for index in indexes])
            results.update(zip(indexes, its_results, strict=True))
            # When a server fails, all its remaining changes get the error, so the last result has it.
            last_result = its_results[-1]
            if server.failed and isinstance(last_result, StoreUnavailable):
                down[server] = last_result
        return results

    def _apply_in_parts(self, change: Change) -> Flow[Reply]:
        """Apply each partition's part in turn. If one fails, give back what the earlier parts took.

        Until they are given back, those units look spent. So a Cluster may briefly refuse a request that
        would have fitted, but it never admits too much.

        Nothing of an ordered change is given back. `_is_ordered` says why that is safe.
        """
        operations = change.operations
        lead = change.lead
        if len({operation.name[:PARTITION_LENGTH] for operation in operations}) == 1:
            if change is PING:
                return (yield from self._ping())
            return (yield from self._apply_part(change))

        seen: dict[int, Any] = {}  # What each operation saw is kept under the operation's index.
        # The first `lead` operations are decided on their own, and stay written even if the rest fail.
        if lead:
            reply = yield from self._apply_in_parts(replace(change, operations=operations[:lead], lead=0))
            if not reply.applied:
                return reply
            seen.update(enumerate(reply.seen))

        written: list[Change] = []
        conditions_hold = True
        try:
            for indexes in _split(change):
                # After a condition has failed, the remaining parts only peek: they write nothing.
                # They still run, so that the reply says what every operation saw.
                peek = change.peek or not conditions_hold
                part = replace(change, operations=[operations[index] for index in indexes], lead=0, peek=peek)
                reply = yield from self._apply_part(part)
                seen.update(zip(indexes, reply.seen, strict=True))
                conditions_hold = conditions_hold and reply.applied
                if conditions_hold and not peek:
                    written.append(part)
        except StoreUnavailable as error:
            if _is_ordered(change) and written:
                raise StoreUnavailable(f"Part of the change was written, and then: {error}") from error
            yield from self._give_back(written)
            raise
        if not conditions_hold and not _is_ordered(change):
            yield from self._give_back(written)
        return Reply(conditions_hold, [seen[index] for index in range(len(operations))])

    def _give_back(self, parts: list[Change]) -> Flow[None]:
        """Undo the parts' counter steps and leases. If the store fails, the units stay taken."""
        for part in parts:
            # A negative step is not reversed, because a counter stops at 0. A step of -5 takes a counter
            # from 2 to 0, and adding 5 back would leave it too high.
            took = [each for each in part.operations if not isinstance(each, Advance) or each.step > 0]
            if undo := reverse_of(took):
                with suppress(StoreUnavailable):
                    yield from self._apply_part(Change(undo))

    def _ping(self) -> Flow[Reply]:
        """Succeed if any shard answers. Otherwise one dead shard would take every worker out of service."""
        # Choose one partition on each shard, so that no shard is tried twice.
        partition_by_shard: dict[object, str] = {}
        for partition in (self._last_answered, *_PING_PARTITIONS):
            partition_by_shard.setdefault(self._topology.locate(partition), partition)
        for partition in partition_by_shard.values():
            try:
                reply = yield from self._apply_part(Change([Get(ping_name(partition))]))
            except StoreUnavailable as error:
                failure = error
            else:
                self._last_answered = partition
                return reply
        raise failure

    def _apply_part(self, change: Change) -> Flow[Reply]:
        """Apply a change that lies in one partition. If its slot is moving, wait until the move has ended.

        Other clients reach a moving slot with Redis's ASKING command. That cannot help us, because our script
        names keys that may not exist yet.
        """
        for _ in range(_ATTEMPTS):
            try:
                reply: Reply = yield change
                return reply
            except SlotUnavailable:
                self._topology.rediscover()
            yield Sleep(_RETRY_AFTER)
        raise StoreUnavailable("The Redis Cluster slot that holds this partition is moving or has no server.")


def _is_ordered(change: Change) -> bool:
    """Whether the change's author has ordered its operations so that stopping after any of them is safe.

    That is so for a durable change, which writes records that cannot be given back. But one that takes a
    lease is a request's decision, and must take all or nothing.
    """
    return change.durable and not any(isinstance(each, Lease) for each in change.operations)


def _split(change: Change) -> list[list[int]]:
    """Split the operations after the lead into parts, in the order in which to apply them.

    Each part is returned as the indexes of its operations.
    """
    indexes = range(change.lead, len(change.operations))
    partitions = [operation.name[:PARTITION_LENGTH] for operation in change.operations]
    if _is_ordered(change):  # We keep its order, and group only neighbours.
        return [list(part) for _, part in groupby(indexes, key=lambda index: partitions[index])]

    parts: dict[str, list[int]] = {}
    for index in indexes:
        parts.setdefault(partitions[index], []).append(index)
    # A Put or an Extend cannot be undone, so the parts that have one go last.
    irreversible = {
        partitions[index] for index in indexes if isinstance(change.operations[index], Put | Extend)
    }
    return [parts[partition] for partition in sorted(parts, key=irreversible.__contains__)]


class _Shards:
    """Acts as the store for the flow of `_apply_in_parts`. It sends each part straight to its server."""

    def __init__(self, store: ClusterStore) -> None:
        self._store = store
        self.bulk = store.bulk

    def apply(self, change: Change) -> Reply:
        return self._store._server_for(change).apply(change)

    def submit(self, change: Change) -> Awaitable[Reply]:
        return self._store._server_for(change).submit(change)
