from contextlib import ExitStack, closing

import pytest

from tests.client.callers import KINDS, open_caller
from tests.client.fake_clock import FakeClock
from tests.client.scripted_server import Server, serving


@pytest.fixture
def server():
    with serving(Server()) as server:
        yield server


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def waits():
    return []


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def connect(kind, clock, waits):
    """Opens a caller on the fake clock. One slot, so that a slot that is never given back fails the test."""
    with ExitStack() as stack:

        def connect(**options):
            options = {"clock": clock, "on_wait": waits.append, "max_concurrency": 1, **options}
            return stack.enter_context(closing(open_caller(kind, **options)))

        yield connect


@pytest.fixture
def caller(connect):
    return connect()
