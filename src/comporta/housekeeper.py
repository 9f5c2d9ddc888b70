"""A worker's background thread. It runs even while the application blocks the event loop."""

import asyncio
import atexit
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from comporta.errors import StoreUnavailable
from comporta.flow import Flow, run, run_async
from comporta.forking import after_each_fork
from comporta.operations import Change, Extend, Lease
from comporta.stores import Store

_log = logging.getLogger("comporta")

ROUND_AFTER = 0.25
MAX_RETRIES = 10_000  # beyond it the oldest is dropped, and its lease lapses as a dead worker's does
_AT_ONCE = 2000
_STOP_AFTER = 1.0  # how long stopping goes on trying a store that fails


class Housekeeper:
    """Renews leases, retries settling, and runs the periodic `jobs`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.jobs: list[Callable[[], None]] = []
        self.last_jobs: list[Callable[[], None]] = []  # run once, on stopping
        self.after_fork()
        _housekeepers.add(self)

    def after_fork(self) -> None:
        self.running = False
        self._leases: dict[str, tuple[Lease, float]] = {}
        self._work: deque[Callable[[], Flow[None]]] = deque(maxlen=MAX_RETRIES)
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._starting = threading.Lock()

    def renew(self, lease: Lease, seconds: float) -> None:
        self._leases[lease.owner] = lease, seconds

    def forget(self, lease: Lease) -> None:
        self._leases.pop(lease.owner, None)

    def retry(self, change: Change) -> None:
        def apply() -> Flow[None]:
            yield change

        # Each 503 of an outage gives back what it most likely never took. Those must not crowd out
        # the outcomes of requests that ran, whose leases are the ones being renewed.
        ran = any(isinstance(each, Extend) and each.owner in self._leases for each in change.operations)
        if ran or len(self._work) < MAX_RETRIES // 2:
            self.later(apply)

    def later(self, work: Callable[[], Flow[None]]) -> None:
        """Run a flow in the background, and again until the store answers."""
        self._work.append(work)

    def start(self) -> None:
        with self._starting:
            if not self.running:
                self.running, self._stopped = True, threading.Event()
                arguments = weakref.ref(self), self._stopped  # a gate that is dropped takes its thread along
                threading.Thread(
                    target=_keep, args=arguments, name="comporta-housekeeper", daemon=True
                ).start()

    def stop(self) -> None:
        """Stop the thread, after one more try at what is unsettled."""
        with self._starting:
            was_running, self.running = self.running, False
            self._stopped.set()
        with self._lock:
            self._run_jobs(self.last_jobs if was_running else [])
            gives_up_at, failure = time.monotonic() + _STOP_AFTER, None
            for _ in range(len(self._work)):
                work = self._work.popleft()
                try:
                    run(work(), self._store)
                except StoreUnavailable as error:  # the next may be for a shard that answers
                    failure = error
                    self._work.append(work)
                    if time.monotonic() > gives_up_at:
                        break
            if failure:
                _log.error("%d requests are left unsettled: %s", len(self._work), failure)

    def run_now(self) -> None:
        """Do one round and wait for it. With a fake clock, this stands in for time passing."""

        def one_round() -> None:
            with asyncio.Runner() as runner:
                self._round(runner)

        with ThreadPoolExecutor(1) as thread:  # this thread may be running an event loop
            thread.submit(one_round).result()

    def _round(self, runner: asyncio.Runner) -> None:
        with self._lock:
            now = self._store.now()
            due = [each for each in list(self._leases.values()) if each[0].until - now < each[1] * 2 / 3]
            if due or self._work:
                runner.run(self._catch_up(due, now))
            self._run_jobs([self._store.tend, *self.jobs])

    async def _catch_up(self, due: list[tuple[Lease, float]], now: float) -> None:
        # All at once, so that they share round trips and a dead shard holds up no other.
        work = [self._work.popleft() for _ in range(min(len(self._work), _AT_ONCE))]
        await asyncio.gather(*map(self._attempt, work))
        for start in range(0, len(due), _AT_ONCE):
            await asyncio.gather(
                *(self._extend(lease, now + seconds) for lease, seconds in due[start : start + _AT_ONCE])
            )

    async def _attempt(self, work: Callable[[], Flow[None]]) -> None:
        try:
            await run_async(work(), self._store)
        except StoreUnavailable:
            self._work.append(work)
        except Exception:
            _log.exception("Background work failed.")

    async def _extend(self, lease: Lease, until: float) -> None:
        with suppress(StoreUnavailable):
            await self._store.submit(Change([Extend(lease.name, lease.owner, until)]))
            lease.until = until

    def _run_jobs(self, jobs: list[Callable[[], None]]) -> None:
        for job in jobs:
            try:
                job()
            except StoreUnavailable as error:
                _log.debug("%s", error)  # the requests that fail for it are logged
            except Exception:
                _log.exception("Background work failed.")


def _keep(reference: "weakref.ref[Housekeeper]", stopped: threading.Event) -> None:
    with asyncio.Runner() as runner:
        while not stopped.wait(ROUND_AFTER) and (housekeeper := reference()):
            housekeeper._round(runner)
            del housekeeper


_housekeepers = after_each_fork(Housekeeper.after_fork)


@atexit.register
def _stop_all() -> None:
    for housekeeper in list(_housekeepers):
        housekeeper.stop()
