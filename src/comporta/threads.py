"""Threads for a sync `identify`, which runs on every request and may wait for a database.

`asyncio.to_thread` costs several times as much for each call, and its few threads also inspect uploads.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from queue import SimpleQueue
from typing import Any

from comporta.forking import after_each_fork

MAX_THREADS = 40  # as many as Starlette has for sync handlers

_Outcome = asyncio.Future[tuple[Any, BaseException | None]]


class Threads:
    def __init__(self) -> None:
        self.forget()
        _in_use.add(self)

    def forget(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Context, _Outcome]] = SimpleQueue()
        self._idle: deque[None] = deque(maxlen=MAX_THREADS)  # an entry for each thread with no job
        self._started = 0

    async def call(self, function: Callable[[], Any]) -> Any:
        outcome: _Outcome = asyncio.get_running_loop().create_future()
        try:
            self._idle.pop()
        except IndexError:
            if self._started < MAX_THREADS:
                threading.Thread(target=self._work, name="comporta-identify", daemon=True).start()
                self._started += 1
        self._jobs.put((function, copy_context(), outcome))
        result, error = await outcome
        if error is not None:
            raise error
        return result

    def _work(self) -> None:
        while True:
            _run(*self._jobs.get())
            self._idle.append(None)


def _run(function: Callable[[], Any], context: Context, outcome: _Outcome) -> None:
    if outcome.cancelled():
        return
    result = error = None
    try:
        result = context.run(function)
    except BaseException as raised:
        error = raised
    with suppress(RuntimeError):  # the loop has closed
        outcome.get_loop().call_soon_threadsafe(_deliver, outcome, result, error)


def _deliver(outcome: _Outcome, result: Any, error: BaseException | None) -> None:
    if not outcome.cancelled():
        outcome.set_result((result, error))


_in_use = after_each_fork(Threads.forget)
in_thread = Threads().call
