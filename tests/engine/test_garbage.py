"""A request leaves nothing for the garbage collector, whose pauses would slow every caller."""

import asyncio
import gc
from contextlib import contextmanager

import pytest

from comporta.asgi import GateMiddleware
from comporta.engine.admission import Admission
from comporta.testing import MemoryGate
from tests.support.edges import as_policy
from tests.support.processes import eventually

POLICY = """
quotas.spend = { limit = "1000/month", unit = "cents" }
plans.default = "1000/hour"

[routes."POST /run"]
choose_by = "body.tool"
cases.cheap.costs.cents = 1
cases.rare.limits.calls = "1/hour"
"""


@contextmanager
def collector_off():
    gc.collect(0)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def admissions_of(gate):
    return [each for each in gc.get_objects(0) if isinstance(each, Admission) and each.policy is gate.policy]


async def application(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})


@pytest.mark.parametrize(
    ("settings", "body", "status"),
    [
        ("", b'{"tool": "cheap"}', 200),
        ("", b'{"tool": "rare"}', 429),
        ("", b'{"tool": "other"}', 400),
        ("", b"[]", 400),
        ('origin.limit = "1/hour"', b"{}", 429),
        ('origin.deny = "192.0.2.1"', b"{}", 403),
    ],
)
def test_a_request_is_freed_as_soon_as_it_ends(settings, body, status):
    gate = MemoryGate(as_policy(settings + POLICY))
    middleware, sent = GateMiddleware(application, gate=gate), []
    headers = [(b"x-api-key", gate.api_key().encode()), (b"content-type", b"application/json")]

    async def receive():
        return {"type": "http.request", "body": body}

    async def send(message):
        sent.append(message.get("status"))

    async def call(count):
        for _ in range(count):
            scope = {"type": "http", "method": "POST", "path": "/run", "headers": headers[:]}
            await middleware(scope | {"client": ("192.0.2.1", 1)}, receive, send)

    with collector_off():
        asyncio.run(call(5))
        assert (sent[-2], admissions_of(gate)) == (status, [])


@pytest.mark.parametrize("line", ["POST /plain", "POST /run", "POST /chat"])
@pytest.mark.parametrize("has_idempotency_key", [False, True])
def test_a_real_server_frees_it_too(make_api, edge, line, has_idempotency_key):
    """A server's own objects lead back to the scope or the environ, and so to the admission."""
    api = make_api(POLICY + '[routes."POST /chat"]\ncosts.cents = "openai"', edge)
    with collector_off():
        for number in range(6):
            idempotency_key = str(number) if has_idempotency_key else None
            answer = api.call(line, json={"tool": "cheap", "max_tokens": 1}, key=idempotency_key)
            assert answer.status_code == 200
        # The server's open connection may keep its first request and its last.
        eventually(lambda: len(admissions_of(api.gate)) <= 2)
