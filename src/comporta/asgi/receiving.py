"""Waits for an ASGI message, with a timer only if it has not arrived yet."""

import asyncio
from collections.abc import Awaitable, Generator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Begun(Generic[T]):
    """The rest of an awaitable that has been run up to its first wait."""

    def __init__(self, steps: Generator[Any, None, T], awaited: Any) -> None:
        self._steps, self._awaited = steps, awaited

    def __await__(self) -> Generator[Any, None, T]:
        while True:
            try:
                yield self._awaited
            except BaseException as error:  # a cancellation, which is the awaitable's to handle
                try:
                    self._awaited = self._steps.throw(error)
                except StopIteration as finished:
                    return finished.value  # type: ignore[no-any-return]
            else:
                return (yield from self._steps)


async def within(seconds: float, pending: Awaitable[T]) -> T:
    """Like `asyncio.wait_for`. Most bodies come with their headers, and a timer costs more than the rest."""
    steps = pending.__await__()
    try:
        awaited = next(steps)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    async with asyncio.timeout(seconds):
        return await Begun(steps, awaited)
