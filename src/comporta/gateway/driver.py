"""Runs a request's flow from the event loop's callbacks.

A flow is a generator that yields commands, such as a change to the store, and is sent their results. An
asyncio task could run it too, but each step would then cost the request another turn of the loop.
"""

import asyncio
import logging
from collections.abc import Generator
from inspect import isawaitable
from typing import Any, TypeAlias, TypeVar

from comporta.stores.bulk import Bulk
from comporta.stores.flows import Blocking, Sleep, StoreLike
from comporta.stores.operations import Change

_log = logging.getLogger("comporta")

T = TypeVar("T")

Steps: TypeAlias = Generator[Any, Any, T]
"""A flow that may also yield None, which suspends it until `Driver.wake` is called.

A wake does not say what has changed, so the flow must yield in a loop that checks its condition again.
"""

NOT_YET = object()
"""What the function of a `Call` returns while it has no result. The driver calls it again at each wake."""


class Driver:
    """Runs one flow. Between callbacks, the flow waits either for a future or for `wake`."""

    __slots__ = ("_awaits_wake", "_call_to_retry", "_steps", "_stopped", "_store")

    def __init__(self, steps: Steps[None], store: StoreLike) -> None:
        self._steps = steps
        self._store = store
        self._awaits_wake = True
        self._stopped = False
        self._call_to_retry: Any = None  # a `Call` whose function returned NOT_YET

    def wake(self) -> None:
        """Start or resume the flow. This does nothing while the flow is running or waits for a future."""
        if self._awaits_wake:
            self._awaits_wake = False
            command, self._call_to_retry = self._call_to_retry, None
            self._run(command, None, None)

    def stop(self) -> None:
        """Close the flow when it next waits for `wake`, or at once if it is waiting for `wake` already."""
        self._stopped = True
        if self._awaits_wake:
            self._awaits_wake = False
            self._steps.close()

    def _resume(self, future: "asyncio.Future[Any]") -> None:
        try:
            result = future.result()
        except BaseException as error:
            self._run(None, None, error)
        else:
            self._run(None, result, None)

    def _run(self, command: Any, result: Any, failure: BaseException | None) -> None:
        """Run the flow until it ends or must wait. This is one loop with no helpers, for speed.

        If `command` is given, it is carried out first. Otherwise the flow resumes with `result` or `failure`.
        """
        while True:
            # Get the flow's next command.
            if command is None:
                try:
                    command = self._steps.send(result) if failure is None else self._steps.throw(failure)
                except (StopIteration, asyncio.CancelledError):
                    return
                except Exception:
                    _log.exception("The gateway failed on a request.")
                    return
                if command is None:  # A bare `yield` waits for `wake`.
                    break

            # Carry the command out. If its result is a future, `_resume` continues from there.
            try:
                if isinstance(command, Change):
                    result = self._store.submit(command)
                elif isinstance(command, Sleep):
                    result = asyncio.sleep(command.seconds)
                elif isinstance(command, Blocking):
                    result = command.start()
                elif isinstance(command, Bulk):
                    result = self._store.bulk.submit(command)
                else:  # The command is a `Call`.
                    result = command.function()
                    if result is NOT_YET:
                        break
                    # If the result is ready, the flow resumes with it at once. `isawaitable` is slow.
                    if type(result) in (bytes, tuple) or not isawaitable(result):
                        command = None
                        failure = None
                        continue
                # `ensure_future` is skipped for a plain future, to save a call.
                future = result if type(result) is asyncio.Future else asyncio.ensure_future(result)
                future.add_done_callback(self._resume)
                return
            except Exception as error:  # The next round throws the error into the flow.
                command = None
                failure = error

        # The flow has yielded None, or its `Call` has no result yet.
        self._call_to_retry = command
        self._awaits_wake = True
        if self._stopped:  # `stop` was called while the flow was busy, and can close it only now.
            self.stop()
