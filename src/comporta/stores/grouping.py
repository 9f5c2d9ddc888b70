"""Sends the changes of one turn of the event loop to the store together."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence

from comporta.errors import StoreUnavailable
from comporta.operations import Change, Reply
from comporta.stores.base import TIMEOUT

Deliver = Callable[[list[Change]], Awaitable[Sequence[Reply | Exception]]]

MAX_GROUP = 256
MAX_WAITING = 10_000

_WATCH_AFTER = 0.1


class Grouper:
    """One group is on its way at a time, and what arrives meanwhile forms the next."""

    def __init__(self, deliver: Deliver) -> None:
        self.loop = asyncio.get_running_loop()
        self._deliver = deliver
        self._changes: list[Change] = []
        self._futures: list[asyncio.Future[Reply]] = []
        self._sender: asyncio.Task[None] | None = None
        self._watching = False
        self._patience = 0

    def submit(self, change: Change) -> asyncio.Future[Reply]:
        if len(self._changes) >= MAX_WAITING:
            raise StoreUnavailable(f"{MAX_WAITING} decisions are already waiting on the store.")
        future = self.loop.create_future()
        self._changes.append(change)
        self._futures.append(future)
        if self._sender is None:
            self._sender = self.loop.create_task(self._send())
            self._patience = round(TIMEOUT / _WATCH_AFTER)
            if not self._watching:
                self._watching = True
                self.loop.call_later(_WATCH_AFTER, self._watch)
        return future

    async def _send(self) -> None:
        try:
            while self._changes:
                self._patience = round(TIMEOUT / _WATCH_AFTER)
                results = await self._deliver(self._changes[:MAX_GROUP])
                for future, result in zip(self._futures, results, strict=False):
                    if future.done():
                        continue
                    if isinstance(result, Exception):
                        future.set_exception(result)
                    else:
                        future.set_result(result)
                del self._changes[: len(results)], self._futures[: len(results)]
        except asyncio.CancelledError:
            self._fail(StoreUnavailable, f"The store gave no answer in {TIMEOUT} s.")
            raise
        except StoreUnavailable as error:
            self._fail(type(error), str(error))
        except Exception as error:
            self._fail(StoreUnavailable, repr(error))
        finally:
            self._sender = None

    def _fail(self, kind: type[StoreUnavailable], message: str) -> None:
        """Fail those that were not sent too: behind a failing store they would wait over a second."""
        for future in self._futures:
            if not future.done():
                future.set_exception(kind(message))
        self._changes.clear()
        self._futures.clear()

    def _watch(self) -> None:
        # Ticks are counted, not time: a loop that the application blocked is no fault of the store.
        self._watching = self._sender is not None
        if self._sender is not None:
            self._patience -= 1
            if self._patience < 0:
                self._sender.cancel()
            self.loop.call_later(_WATCH_AFTER, self._watch)


class Groupers(threading.local):
    """A Grouper for the event loop of each thread."""

    _grouper: Grouper | None = None

    def __init__(self, make_deliver: Callable[[], Deliver]) -> None:
        self._make_deliver = make_deliver

    def submit(self, change: Change) -> asyncio.Future[Reply]:
        grouper = self._grouper
        # `is_running` stands in for `get_running_loop`, which costs a system call in Python 3.11.
        if grouper is None or not grouper.loop.is_running():
            grouper = self._grouper = Grouper(self._make_deliver())
        return grouper.submit(change)
