"""The application of `bench.identity`."""

import os

from bench import apps
from comporta import Caller, Gate
from comporta.asgi import GateMiddleware

_JWT = {
    "secret_env": "BENCH_JWT_SECRET",
    "issuer": "bench",
    "audience": "api",
    "account": "org",
    "user": "sub",
}


def app():
    def identify(headers):
        return Caller(headers["x-api-key"], user="ann")

    async def identify_async(headers):
        return identify(headers)

    by = os.environ["BENCH_BY"]
    policy = apps.policy() | ({"jwt": _JWT} if by == "token" else {})
    gate = Gate(policy, identify={"async": identify_async, "sync": identify}.get(by))
    return GateMiddleware(apps.bare_asgi(), gate=gate)
