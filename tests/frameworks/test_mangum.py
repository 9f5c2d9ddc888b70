"""On AWS Lambda, Mangum runs a whole lifespan around each call."""

import asyncio
from contextlib import closing

import redis
from fastapi import FastAPI
from mangum import Mangum

from comporta import Gate
from comporta.asgi import GateMiddleware
from tests.support.processes import redis_server

EVENT = {
    "version": "2.0",
    "headers": {},
    "requestContext": {"http": {"method": "GET", "path": "/", "sourceIp": "203.0.113.1"}},
}


def test_calls_share_their_connections(tmp_path):
    with (
        redis_server(tmp_path) as server,
        redis.Redis(port=server.port) as observer,
        closing(asyncio.new_event_loop()) as loop,
        Gate(store=server.url, identify=lambda _: "acme") as gate,
    ):
        asyncio.set_event_loop(loop)
        handler, connections = Mangum(GateMiddleware(FastAPI(), gate=gate)), []
        for _ in range(5):
            assert handler(EVENT, None)["statusCode"] == 404
            connections.append(observer.info("stats")["total_connections_received"])
        loop.run_until_complete(asyncio.to_thread(gate.close))
        asyncio.set_event_loop(None)
    assert connections[-1] == connections[0]
