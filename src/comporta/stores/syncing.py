"""Syncs a file to disk off the event loop, once for all who are waiting."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from comporta.errors import StoreUnavailable
from comporta.stores.base import TIMEOUT


class _Round:
    """One sync. It serves every commit made before it begins."""

    def __init__(self, sync: Callable[[], None], thread: ThreadPoolExecutor) -> None:
        self.loop, self.begun = asyncio.get_running_loop(), False
        self.waiting: list[asyncio.Future[None]] = []
        self._timer = self.loop.call_later(TIMEOUT, self._finish, f"The disk did not sync in {TIMEOUT} s.")
        self.loop.run_in_executor(thread, self._run, sync).add_done_callback(
            lambda done: self._finish(done.result())
        )

    def _run(self, sync: Callable[[], None]) -> str | None:
        self.begun = True
        try:
            sync()
        except StoreUnavailable as error:
            return str(error)
        return None

    def _finish(self, problem: str | None) -> None:
        self.begun = True
        self._timer.cancel()
        for future in self.waiting:
            if future.done():
                continue
            if problem:
                future.set_exception(StoreUnavailable(problem))
            else:
                future.set_result(None)


class Syncer(threading.local):
    _round: _Round | None = None

    def __init__(self, sync: Callable[[], None], thread: ThreadPoolExecutor) -> None:
        self._sync, self._thread = sync, thread

    def synced(self) -> asyncio.Future[None]:
        """Done once all that was committed before the call is on disk."""
        coming = self._round
        if coming is None or coming.begun or not coming.loop.is_running():
            coming = self._round = _Round(self._sync, self._thread)
        future = coming.loop.create_future()
        coming.waiting.append(future)
        return future
