"""Sends the changes of one turn of the event loop to the store as one *group*.

A round trip or a commit costs far more than a decision, so sharing it is what makes a busy worker fast. No
timer is involved. The first change starts a sender task, and all the changes that are submitted before the
loop runs that task go with it. The changes that arrive while a group is on its way form the next group.

This code runs for every request, so it avoids calls and allocations where it can.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence

from comporta.errors import StoreUnavailable
from comporta.stores.base import TIMEOUT
from comporta.stores.operations import Change, Reply

# A store supplies this function. It sends one group, and returns a reply or an error for each change.
Deliver = Callable[[list[Change]], Awaitable[Sequence[Reply | Exception]]]

MAX_GROUP = 256
MAX_WAITING = 10_000

# A *lane* carries one group at a time. While one lane is busy, a second lane starts only once this many
# changes wait. For fewer changes, the extra round trip costs more than it saves.
_WORTH_A_LANE = 24

# A caller that has just had its reply needs this many turns of the loop to submit its next change.
_TURNS_TO_RETURN = 2
_MOST_TURNS_TO_GATHER = 8

# The timeout is counted in ticks of a timer. See `Grouper._tick`.
_TICK_AFTER = 0.1
_TICKS_ALLOWED = round(TIMEOUT / _TICK_AFTER)


class _GroupLane:
    """A way to the store, such as one connection, that carries one group at a time."""

    sender: asyncio.Task[None] | None = None  # This is None while the lane is free.
    ticks_left = _TICKS_ALLOWED

    def __init__(self, deliver: Deliver) -> None:
        self.deliver = deliver


class Grouper:
    """Collects the changes of one event loop, and sends them in groups. Each of `delivers` is one lane.

    With two lanes, the server works on one group while this process handles the replies to the other.
    A sender waits a few turns of the loop for a group of `gather_up_to` changes. See `_gather`.
    """

    def __init__(self, delivers: list[Deliver], gather_up_to: int = 0) -> None:
        self._gather_up_to = gather_up_to
        self.loop = asyncio.get_running_loop()
        self._lanes = [_GroupLane(deliver) for deliver in delivers]
        self._free_lanes = self._lanes[::-1]  # Lanes are taken from the end, so the first is used first.
        # These two lists run in step: each waiting change has a future for its reply.
        self._changes: list[Change] = []
        self._futures: list[asyncio.Future[Reply]] = []
        # When this many changes wait, `submit` calls `_start_sender`. While every lane is busy, the threshold
        # is MAX_WAITING + 1, and reaching it makes `_start_sender` raise. So `submit` needs no second
        # comparison to bound the queue.
        self._threshold = 1
        self._groups_in_flight = 0
        self._ticking = False

    def submit(self, change: Change) -> asyncio.Future[Reply]:
        waiting = len(self._changes) + 1
        if waiting >= self._threshold:
            self._start_sender(waiting)
        future = self.loop.create_future()
        self._changes.append(change)
        self._futures.append(future)
        return future

    def _start_sender(self, waiting: int) -> None:
        """Start a sender on a free lane, or raise StoreUnavailable if too many changes are waiting."""
        if waiting > MAX_WAITING:
            raise StoreUnavailable(f"{MAX_WAITING} decisions are already waiting on the store.")
        lane = self._free_lanes.pop()
        lane.sender = self.loop.create_task(self._send(lane))
        lane.ticks_left = _TICKS_ALLOWED
        # This many changes must wait before `submit` calls us again: enough to be worth another lane, or, if
        # no lane is free, enough to be refused.
        self._threshold = _WORTH_A_LANE if self._free_lanes else MAX_WAITING + 1
        if not self._ticking:
            self._ticking = True
            self.loop.call_later(_TICK_AFTER, self._tick)

    async def _send(self, lane: _GroupLane) -> None:
        """Send one group after another on a lane until no change waits, and then free the lane."""
        futures: list[asyncio.Future[Reply]] = []
        try:
            while self._changes:
                # Gathering helps only if there are several callers. `futures` still holds the previous group,
                # and its callers count too, because they may be about to submit again.
                if self._gather_up_to and len(futures) + len(self._changes) > 1:
                    await self._gather(lane)

                waiting = len(self._changes)
                # If many changes wait and no group is on its way, leave half of them for the other lane.
                leaves_half = (
                    len(self._lanes) > 1 and waiting >= 2 * _WORTH_A_LANE and self._groups_in_flight == 0
                )
                size = min(waiting // 2 if leaves_half else waiting, MAX_GROUP)
                changes = self._changes[:size]
                futures = self._futures[:size]
                del self._changes[:size], self._futures[:size]
                if leaves_half and self._free_lanes:
                    self._start_sender(waiting=0)  # These changes are queued already, so no bound applies.

                lane.ticks_left = _TICKS_ALLOWED
                self._groups_in_flight += 1
                try:
                    results = await lane.deliver(changes)
                finally:
                    self._groups_in_flight -= 1

                for future, result in zip(futures, results, strict=True):
                    if future.done():  # Its request was cancelled.
                        continue
                    if isinstance(result, Exception):
                        future.set_exception(result)
                    else:
                        future.set_result(result)
        except asyncio.CancelledError:  # `_tick` cancels a sender whose time is up.
            self._fail(futures, StoreUnavailable, f"The store gave no answer in {TIMEOUT} s.")
            raise
        except StoreUnavailable as error:
            self._fail(futures, type(error), str(error))
        except Exception as error:
            self._fail(futures, StoreUnavailable, repr(error))
        finally:
            lane.sender = None
            self._free_lanes.append(lane)
            # With every lane free, the next change must start a sender. Otherwise a busy lane will take it,
            # unless enough changes wait to be worth this lane too.
            self._threshold = 1 if len(self._free_lanes) == len(self._lanes) else _WORTH_A_LANE

    async def _gather(self, lane: _GroupLane) -> None:
        """Let the event loop turn until the group is full or no more changes arrive, but only a few times.

        This suits a store that has one lane and holds locks during each trip, where few large groups are
        cheaper than many small ones.
        """
        lane.ticks_left = _TICKS_ALLOWED
        for turn in range(_MOST_TURNS_TO_GATHER):
            waiting = len(self._changes)
            if waiting >= self._gather_up_to:
                return
            await asyncio.sleep(0)
            # The first turns may be quiet only because the last group's callers have yet to submit again.
            if turn >= _TURNS_TO_RETURN and len(self._changes) == waiting:
                return

    def _fail(self, sent: list[asyncio.Future[Reply]], kind: type[StoreUnavailable], message: str) -> None:
        """Fail the sent changes. Fail the waiting changes too, or they would wait through two timeouts."""
        for future in sent + self._futures:
            if not future.done():
                future.set_exception(kind(message))
        self._changes.clear()
        self._futures.clear()

    def _tick(self) -> None:
        """Count down the time of each busy lane, and cancel a sender that has none left.

        The timeout counts ticks instead of reading a clock. If the application blocks the loop for five
        seconds, that is only one tick, so the store is not blamed for the delay.
        """
        self._ticking = len(self._free_lanes) < len(self._lanes)
        if self._ticking:
            self.loop.call_later(_TICK_AFTER, self._tick)
        for lane in self._lanes:
            if lane.sender:
                lane.ticks_left -= 1
                if lane.ticks_left < 0:
                    lane.sender.cancel()


class Groupers(threading.local):
    """Keeps one Grouper for each thread, and replaces it when the thread has a new event loop."""

    _grouper: Grouper | None = None

    def __init__(self, make_deliver: Callable[[], Deliver], lanes: int = 1, gather_up_to: int = 0) -> None:
        self._make_deliver = make_deliver
        self._lanes = lanes
        self._gather_up_to = gather_up_to

    def submit(self, change: Change) -> asyncio.Future[Reply]:
        grouper = self._grouper
        # If the grouper's loop is running, it is this thread's current loop. Asking `get_running_loop`
        # instead would cost a system call in Python 3.11.
        if grouper is None or not grouper.loop.is_running():
            delivers = [self._make_deliver() for _ in range(self._lanes)]
            grouper = self._grouper = Grouper(delivers, self._gather_up_to)
        return grouper.submit(change)
