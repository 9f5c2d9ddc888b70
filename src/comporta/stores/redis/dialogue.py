"""What is said to one Redis server, with no I/O: a dialogue yields commands and is sent their replies."""

import hashlib
import time
from collections.abc import Generator
from importlib.resources import files
from typing import Any, Literal, TypeAlias, TypeVar

from msgspec import msgpack
from redis.exceptions import AskError, NoScriptError, TryAgainError

from comporta.clock import Clock
from comporta.errors import StoreUnavailable, StoreUnfit
from comporta.operations import SHARED, Change, Put, Reply
from comporta.stores.base import TIMEOUT, require_known_format

T = TypeVar("T")
Command = tuple[str | bytes | int, ...]
Dialogue: TypeAlias = Generator[list[Command], list[Any], T]  # an error arrives as a reply

FORMAT_RECORD = SHARED + "format"

_SCRIPT = files(__package__).joinpath("operations.lua").read_bytes()
_SCRIPT_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(tuple[float, list[Reply] | Literal[False]]).decode


class NotHere(StoreUnavailable):
    """Nothing was done, and the same change may succeed in a moment: its slot is moving or has moved."""


class ServerClock:
    """The server's time, carried forward by our monotonic clock, so that our own date does not matter."""

    def __init__(self) -> None:
        self.offset = time.time() - time.monotonic()

    def correct(self, server_time: float, sent_at: float) -> None:
        # The server read its clock between our two readings. Move no more than that requires.
        self.offset = min(max(self.offset, server_time - time.monotonic()), server_time - sent_at)


def read_info(reply: bytes | Exception) -> dict[str, str]:
    """The fields of an INFO reply. None where the server does not let us ask."""
    lines = [] if isinstance(reply, Exception) else reply.decode().splitlines()
    return {name: value for name, _, value in (line.partition(":") for line in lines)}


def greet(where: str, prefix: str, by_partition: bool, clock: ServerClock) -> Dialogue[None]:
    """Vet a new connection's server and learn its time."""
    sent_at = time.monotonic()
    server_time, info, version = yield [("TIME",), ("INFO",), ("HGET", prefix + FORMAT_RECORD, "value")]
    facts = read_info(info)
    if int(facts.get("redis_version", "7").partition(".")[0]) < 7:
        raise StoreUnfit(f"{where} is version {facts['redis_version']}. Comporta needs Redis 7 or later.")
    if facts.get("cluster_enabled") == "1" and not by_partition:
        raise StoreUnfit(f"{where} is a node of a Cluster. Start the store's URL with redis+cluster://.")
    if (policy := facts.get("maxmemory_policy", "noeviction")) != "noeviction":
        raise StoreUnfit(
            f"{where} may evict counters and API keys (maxmemory-policy {policy})."
            " Set `maxmemory-policy noeviction`."
        )
    if isinstance(version, bytes):  # on a Cluster, the other shards answer MOVED
        require_known_format(int(version), where)
    if isinstance(server_time, Exception):
        raise server_time
    clock.correct(int(server_time[0]) + int(server_time[1]) / 1e6, sent_at)


def deliver(
    groups: list[list[Change]], prefix: str, now: Clock, clock: ServerClock
) -> Dialogue[list[Reply | Exception]]:
    """Carry out changes in one round trip, with a script call for each group."""
    sent_at = time.monotonic()
    preamble, calls = (prefix, now(), sent_at + clock.offset + TIMEOUT), []
    for group in groups:
        calls.append(_script_call(group, preamble))
    answers = yield calls

    results: list[Reply | Exception] = []
    for place, answer in enumerate(answers):
        if isinstance(answer, NoScriptError):
            (answer,) = yield [("EVAL", _SCRIPT, *calls[place][2:])]
        if isinstance(answer, Exception):
            moving = isinstance(answer, AskError | TryAgainError)  # MOVED is a kind of ASK
            kind = NotHere if moving else StoreUnavailable
            results += [kind(f"Redis said: {answer}") for _ in groups[place]]
        else:
            server_time, replies = _decode(answer)
            clock.correct(server_time, sent_at)
            results += replies or [StoreUnavailable("Redis was reached too late.") for _ in groups[place]]
    return results


def _script_call(changes: list[Change], preamble: tuple[str, float, float]) -> Command:
    prefix, keys = preamble[0], set()
    for change in changes:
        for operation in change.operations:
            keys.add(prefix + operation.name)
            if type(operation) is Put and "/" in operation.name:
                collection = prefix + operation.name[: operation.name.index("/")]
                keys.update((collection + "/", collection + ":expiries"))
    return ("EVALSHA", _SCRIPT_SHA, len(keys), *keys, _encode((*preamble, changes)))
