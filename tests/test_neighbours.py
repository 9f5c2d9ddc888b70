"""Comporta beside an application's own libraries. `make lowest` runs this on old versions of them."""

import httpx
import redis
from fastapi import FastAPI, Request

from comporta import Gate, caller_of
from comporta.asgi import GateMiddleware
from tests.support.edges import asgi_serving


def test_fastapi_and_redis_py_share_a_process_and_a_server_with_the_middleware(
    empty_store, redis_url, clock, cleanup
):
    policy = {"plans": {"default": "2/minute"}, "docs": {"path": "/limits"}}
    gate = cleanup.enter_context(Gate(policy, store=empty_store("redis"), clock=clock))
    cache, app = cleanup.enter_context(redis.Redis.from_url(redis_url)), FastAPI()
    app.add_middleware(GateMiddleware, gate=gate)
    cache.delete("visits:acme")

    @app.post("/visits")
    def visit(request: Request):
        return cache.incr(f"visits:{caller_of(request).account}")

    gate.accounts.create("acme")
    headers = {"x-api-key": gate.keys.create("acme").secret, "idempotency-key": "k"}
    with asgi_serving(app) as url, httpx.Client(base_url=url, trust_env=False) as client:
        first, again, refused = (client.post("/visits", headers=headers) for _ in range(3))
        assert (first.json(), again.json(), refused.status_code) == (1, 1, 429)
        assert "<table" in client.get("/limits", headers={"accept": "text/html"}).text
