"""Carries out the core's steps, in a thread or in a task."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import TypeVar

from comporta.client.core import Call, Core, Sleep, Steps
from comporta.client.exchange import Failure, Reply

Response = TypeVar("Response")
# None for an error that no retry can mend, such as an invalid URL.
Classify = Callable[[Exception], Failure | None]


def run(
    core: Core,
    call: Call,
    send: Callable[[], tuple[Response, Reply]],
    discard: Callable[[Response], None],
    classify: Classify,
) -> Response:
    sleeper = core.clock.thread_sleeper()
    with closing(core.steps(call, sleeper.wake)) as steps:
        while True:
            while isinstance(step := next(steps), Sleep):
                sleeper.sleep(step.wake_after)
            try:
                response, reply = send()
            except Exception as error:
                if _is_final(steps, classify(error)):
                    raise
                continue
            is_final = False
            try:
                if is_final := _is_final(steps, reply):
                    return response
            finally:
                if not is_final:
                    discard(response)


async def run_async(
    core: Core,
    call: Call,
    send: Callable[[], Awaitable[tuple[Response, Reply]]],
    discard: Callable[[Response], Awaitable[None]],
    classify: Classify,
) -> Response:
    sleeper = core.clock.task_sleeper()
    with closing(core.steps(call, sleeper.wake)) as steps:
        while True:
            while isinstance(step := next(steps), Sleep):
                await sleeper.sleep(step.wake_after)
            try:
                response, reply = await send()
            except Exception as error:
                if _is_final(steps, classify(error)):
                    raise
                continue
            is_final = False
            try:
                if is_final := _is_final(steps, reply):
                    return response
            finally:
                if not is_final:
                    await discard(response)


def _is_final(steps: Steps, outcome: Reply | Failure | None) -> bool:
    if outcome is None:
        return True
    try:
        steps.send(outcome)
    except StopIteration:
        return True
    return False
