"""Lets all the threads and event loops of a process share one connection, in groups."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from comporta.errors import StoreUnavailable
from comporta.stores.base import TIMEOUT
from comporta.stores.grouping import MAX_GROUP, Groupers
from comporta.stores.operations import Change, Reply
from comporta.stores.postgres.connection import PostgresConnection
from comporta.stores.postgres.schema import Schema
from comporta.stores.postgres.transaction import MAX_WEIGHT, Transaction

Result = Reply | StoreUnavailable
# The store supplies this function, which runs one transaction. The float is the time allowed, in seconds.
Commit = Callable[[PostgresConnection, Transaction, float], list[Reply]]

_LEAST_PATIENCE = 0.25  # A transaction gets at least this long, however long its changes waited in the queue.


class _WaitingThread:
    """A thread inside `apply_each`. It waits until it has a result for each of its changes."""

    def __init__(self, change_count: int) -> None:
        self.change_count = change_count
        self.results: list[Result] = []
        self.waiting_since = time.monotonic()


class PostgresLane:
    """One connection, and the queue of changes that wait for it.

    A thread adds its changes to the queue. If the connection is free, that thread commits a transaction with
    as many queued changes as fit, including other threads' changes. Otherwise it waits for its results or for
    its turn. An event loop takes part through one helper thread.
    """

    def __init__(self, connection: PostgresConnection, schema: Schema, commit: Commit) -> None:
        self.connection = connection
        self._schema = schema
        self._commit = commit
        self._waiting: deque[tuple[Change, _WaitingThread]] = deque()
        self._turn = threading.Condition(threading.Lock())
        self._busy = False
        self._thread = ThreadPoolExecutor(1, "comporta-postgres")
        self.submit = Groupers(lambda: self._deliver, gather_up_to=MAX_GROUP).submit

    async def _deliver(self, changes: list[Change]) -> list[Result]:
        # The transaction runs in a thread. On the event loop, an application that blocked the loop would
        # leave the transaction holding locks that other workers wait for.
        results = await asyncio.get_running_loop().run_in_executor(self._thread, self.apply_each, changes)
        if isinstance(results[0], StoreUnavailable):
            raise results[0]  # Raising makes the grouper also fail the changes that wait behind this group.
        return results

    def apply_each(self, changes: list[Change]) -> list[Result]:
        """Queue the changes, and block until each has a result.

        While another thread is committing, this one waits, because that commit may include its changes. When
        the connection is free and results are still missing, this thread commits the next transaction.
        """
        caller = _WaitingThread(len(changes))
        with self._turn:
            self._waiting += [(change, caller) for change in changes]
        while True:
            with self._turn:
                while self._busy and len(caller.results) < caller.change_count:
                    self._turn.wait()
                if len(caller.results) == caller.change_count:
                    return caller.results
                self._busy = True
            self._commit_next()

    def _commit_next(self) -> None:
        """Commit one transaction from the front of the queue, hand out its results, and end the turn."""
        callers: list[_WaitingThread] = []  # This has the caller of each change in the transaction.
        replies: list[Reply] = []
        # The callers get this error if anything other than StoreUnavailable ends the attempt.
        failure = StoreUnavailable("The thread that carried this change was interrupted.")
        try:
            transaction = Transaction(self._schema)
            while self._waiting:
                change, caller = self._waiting[0]
                if not transaction.add(change):
                    break
                self._waiting.popleft()
                callers.append(caller)
            # One very large change, as in an import, can exceed MAX_WEIGHT. It gets more time in proportion.
            patience = TIMEOUT * max(transaction.weight / MAX_WEIGHT, 1)
            # The time that the first caller has spent in the queue counts against that allowance.
            waited = time.monotonic() - callers[0].waiting_since
            replies = self._commit(self.connection, transaction, max(patience - waited, _LEAST_PATIENCE))
        except StoreUnavailable as error:
            failure = error
        finally:
            with self._turn:
                if replies:
                    for caller, reply in zip(callers, replies, strict=True):
                        caller.results.append(reply)
                    # The last caller may have more changes in the queue. Their time starts now.
                    callers[-1].waiting_since = time.monotonic()
                else:
                    # The queued changes fail too, because they would wait too long for a failing store.
                    for caller in callers + [caller for _, caller in self._waiting]:
                        caller.results.append(type(failure)(str(failure)))
                    self._waiting.clear()
                self._busy = False
                self._turn.notify_all()
