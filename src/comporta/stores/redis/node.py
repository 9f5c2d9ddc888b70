"""The connections to one Redis server.

These are redis-py's bare connections. Its clients send a command again after a lost reply, which
would count it twice.
"""

import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any, TypeVar

import hiredis
import redis
import redis.asyncio
from redis.exceptions import AuthenticationError, RedisError, ResponseError

from comporta.errors import StoreUnavailable, StoreUnfit
from comporta.operations import Change, Reply
from comporta.stores.base import TIMEOUT
from comporta.stores.grouping import Deliver, Groupers
from comporta.stores.redis.dialogue import Command, Dialogue, ServerClock
from comporta.stores.redis.settings import Address, RedisSettings

T = TypeVar("T")

_SURELY_OPEN_FOR = 0.002  # no server restarts this fast, so a connection in steady use is spared the check


class Node:
    def __init__(
        self,
        address: Address,
        settings: RedisSettings,
        greet: Callable[["Node"], Dialogue[None]],
        deliver: Callable[[list[Change], "Node"], Dialogue[list[Reply | Exception]]],
        on_failure: Callable[[], None],
    ) -> None:
        self.where = describe(address)
        self.clock = ServerClock()
        self._greet, self._deliver, self._on_failure = greet, deliver, on_failure
        self._tls = settings.tls is not None
        self._options = {"host": address[0], "port": address[1], "db": settings.db, "protocol": 2}
        self._options |= {"driver_info": None, **settings.credentials, **(settings.tls or {})}
        self._idle: list[tuple[redis.Connection, float]] = []  # with when each was last used
        self.submit = Groupers(self._make_async_deliver, lanes=2).submit

    def apply(self, change: Change) -> Reply:
        (result,) = self.converse(self._deliver, [change], self)
        if isinstance(result, Exception):
            raise result
        return result

    def converse(self, dialogue: Callable[..., Dialogue[T]], *arguments: object) -> T:
        try:
            connection, used_at = self._idle.pop()
        except IndexError:
            used_at = -inf
            kind: Any = redis.SSLConnection if self._tls else redis.Connection
            connection = kind(socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT, **self._options)
        try:
            now = monotonic()
            if now - used_at > _SURELY_OPEN_FOR and not _is_open(connection):
                connection.disconnect()  # type: ignore[no-untyped-call]
                _converse(connection, self._greet(self))
            result = _converse(connection, dialogue(*arguments))
        except BaseException as error:
            connection.disconnect()  # type: ignore[no-untyped-call]
            raise self._explain(error) from None
        self._idle.append((connection, now))
        return result

    def _make_async_deliver(self) -> Deliver:
        kind: Any = redis.asyncio.SSLConnection if self._tls else redis.asyncio.Connection
        connection = kind(socket_timeout=None, socket_connect_timeout=None, **self._options)

        async def until_the_loop_ends() -> AsyncIterator[None]:
            try:  # a loop closes its async generators, and offers no other notice
                while True:
                    yield
            finally:
                await connection.disconnect(nowait=True)

        lifetime = until_the_loop_ends()

        async def deliver(changes: list[Change]) -> list[Reply | Exception]:
            try:
                if not await _is_open_async(connection):
                    await anext(lifetime, None)
                    await connection.disconnect(nowait=True)
                    await _converse_async(connection, self._greet(self))
                return await _converse_async(connection, self._deliver(changes, self))
            except BaseException as error:
                await connection.disconnect(nowait=True)
                raise self._explain(error) from None

        return deliver

    def _explain(self, error: BaseException) -> BaseException:
        self._on_failure()
        return explain(self.where, error) if isinstance(error, RedisError | OSError) else error

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].disconnect()  # type: ignore[no-untyped-call]


def describe(address: Address) -> str:
    return f"Redis at {address[0]}:{address[1]}"


def explain(where: str, error: Exception) -> StoreUnavailable:
    if isinstance(error, AuthenticationError):
        return StoreUnfit(f"{where} refused the credentials in the store's URL: {error}")
    if isinstance(cause := error.__context__, ssl.SSLCertVerificationError):
        return StoreUnfit(
            f"{where} has a certificate that is not trusted: {cause.verify_message.rstrip('.')}."
            " See ssl_ca_certs and ssl_check_hostname in the store's URL."
        )
    return StoreUnavailable(f"{where}: {error}")


def _pack(commands: list[Command]) -> list[bytes]:
    return [b"".join(map(hiredis.pack_command, commands))]  # type: ignore[arg-type]


def _is_open(connection: redis.Connection) -> bool:
    """A connection that the server closed is found before sending, when trying again is still safe."""
    with suppress(RedisError):
        return bool(connection.is_connected) and not connection.can_read()
    return False


async def _is_open_async(connection: redis.asyncio.Connection) -> bool:
    with suppress(RedisError):
        return connection.is_connected and not await connection.can_read()
    return False


def _converse(connection: Any, dialogue: Dialogue[T]) -> T:
    try:
        commands = next(dialogue)
        while True:
            connection.send_packed_command(_pack(commands), False)
            replies = []
            for _ in commands:
                try:
                    replies.append(connection.read_response())
                except ResponseError as error:
                    replies.append(error)
            commands = dialogue.send(replies)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]


async def _converse_async(connection: Any, dialogue: Dialogue[T]) -> T:
    try:
        commands = next(dialogue)
        while True:
            await connection.send_packed_command(_pack(commands), False)
            replies = []
            for _ in commands:
                try:
                    replies.append(await connection.read_response())
                except ResponseError as error:
                    replies.append(error)
            commands = dialogue.send(replies)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
