"""Waits for the messages of a request's body."""

import asyncio
from collections.abc import Awaitable, Generator
from typing import Any, Generic, TypeVar

from comporta.asgi.messages import Message, Receive
from comporta.engine.request import SMALL_BODY

T = TypeVar("T")


class _Begun(Generic[T]):
    """The rest of an awaitable that has been run up to its first wait."""

    def __init__(self, steps: Generator[Any, None, T], awaited: Any) -> None:
        self._steps, self._awaited = steps, awaited

    def __await__(self) -> Generator[Any, None, T]:
        """Repeats the wait that the awaitable had reached, and then runs the rest of it."""
        while True:
            try:
                yield self._awaited
            except BaseException as error:  # A cancellation is passed on to the awaitable.
                try:  # It may catch the error and wait for something else, so the loop goes on.
                    self._awaited = self._steps.throw(error)
                except StopIteration as finished:
                    return finished.value  # type: ignore[no-any-return]
            else:
                return (yield from self._steps)


async def within(seconds: float, pending: Awaitable[T]) -> T:
    """Does what `asyncio.wait_for` does, but sets a timer only if `pending` really has to wait.

    This is for speed. Most bodies arrive with their headers, and the timer would cost more than the read.
    """
    # Run `pending` by hand up to its first wait. If it finishes with no wait, StopIteration has its result.
    steps = pending.__await__()
    try:
        awaited = next(steps)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    async with asyncio.timeout(seconds):
        return await _Begun(steps, awaited)


class Peeking:
    """Lets the engine see a small body, and then gives the same messages to whoever reads it next."""

    __slots__ = ("_receive", "_timeout", "kept")

    def __init__(self, receive: Receive, timeout: float) -> None:
        self._receive, self._timeout = receive, timeout
        # This has the body so far as one message, and then any hang-up or timeout.
        self.kept: list[Message | TimeoutError] = []

    async def peek_body(self) -> bytes | None:
        """See `Request.peek_body`."""
        body, more = b"", True
        ending: list[Message | TimeoutError] = []
        while more and not ending and len(body) <= SMALL_BODY:
            try:
                message = await within(self._timeout, self.receive())
            except TimeoutError:
                ending.append(TimeoutError())  # The next reader must not wait for the caller all over again.
                break
            if message["type"] == "http.request":
                body, more = body + message.get("body", b""), message.get("more_body", False)
            else:
                ending.append(message)
        self.kept = [{"type": "http.request", "body": body, "more_body": more}, *ending]
        return None if more else body

    def forget_timeout(self) -> None:
        """Only Comporta's own readers expect a TimeoutError. An application waits for the rest instead."""
        self.kept = [each for each in self.kept if not isinstance(each, TimeoutError)]

    async def receive(self) -> Message:
        if not self.kept:
            return await self._receive()
        message = self.kept.pop(0)
        if isinstance(message, TimeoutError):
            raise TimeoutError
        return message
