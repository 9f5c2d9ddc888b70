"""Logic is written once, as generators that yield what they need done. These two drivers do it."""

import asyncio
from asyncio import sleep as sleep_async
from collections.abc import Awaitable, Callable, Generator
from inspect import isawaitable
from time import sleep
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from comporta.operations import Change, Reply

T = TypeVar("T")


class Call(NamedTuple):
    """Call a function that is quick, or that is asynchronous wherever the driver is."""

    function: Callable[[], Any]


class Blocking(NamedTuple):
    """Call a function that must stay off the event loop."""

    function: Callable[[], Any]


class Sleep(NamedTuple):
    seconds: float


Flow: TypeAlias = Generator[Change | Call | Blocking | Sleep, Any, T]


class Target(Protocol):
    def apply(self, change: Change) -> Reply: ...

    def submit(self, change: Change) -> Awaitable[Reply]: ...


def run(flow: Flow[T], store: Target) -> T:
    try:
        command = next(flow)
        while True:
            result: Any = None
            try:
                if isinstance(command, Change):
                    result = store.apply(command)
                elif isinstance(command, Sleep):
                    sleep(command.seconds)
                elif isawaitable(result := command.function()):
                    result = asyncio.run(_awaited(result))
            except BaseException as error:
                command = flow.throw(error)
            else:
                command = flow.send(result)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]


async def run_async(flow: Flow[T], store: Target) -> T:
    try:
        command = next(flow)
        while True:
            result: Any = None
            try:
                if isinstance(command, Change):
                    result = await store.submit(command)
                elif isinstance(command, Sleep):
                    await sleep_async(command.seconds)
                elif isinstance(command, Blocking):
                    result = await asyncio.to_thread(command.function)
                elif isawaitable(result := command.function()):
                    result = await result
            except BaseException as error:  # cancellation too, so that a flow can give back what it holds
                command = flow.throw(error)
            else:
                command = flow.send(result)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]


async def _awaited(pending: Awaitable[T]) -> T:
    return await pending
