"""What ties a request to the operator's other tools: its id, and its trace."""

import random
import re
from collections.abc import Callable

from comporta.engine.request import Request
from comporta.runtime.forking import after_each_fork

REQUEST_ID = b"x-request-id"

# A caller's request id is kept only if it is safe in a header, a log and a shell's command line.
_is_sane = re.compile(rb"[\w+/][\w.:=+/@-]{0,127}").fullmatch

# An id is no secret, so it needs no slow source of randomness. The generator is our own, because the
# application may seed the one in `random`.
_random = random.Random()
_generators = after_each_fork(random.Random.seed)
_generators.add(_random)


def given_request_id(request: Request) -> bytes | None:
    given = request.headers.get(REQUEST_ID)
    return given if given and _is_sane(given) else None


def request_id_of(request: Request) -> bytes:
    """The caller's request id if it is safe to use. Otherwise a new id, which is kept in the headers."""
    if not request.id:
        request.id = given_request_id(request) or b"%024x" % _random.getrandbits(96)
        request.headers[REQUEST_ID] = request.id
    return request.id


class Tracing:
    """Holds the tracing hook. A process has only one, just as it has one OpenTelemetry provider."""

    __slots__ = ("on_answer",)

    def __init__(self) -> None:
        # It is called with the context and any refusal, as the answer begins. It is None if nobody traces.
        self.on_answer: Callable[..., None] | None = None


TRACING = Tracing()
