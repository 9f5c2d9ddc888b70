"""The application of `bench.overload`."""

import os

from comporta import Gate
from comporta.asgi import GateMiddleware

NOISE = os.urandom(2**20 - 16)  # the worst for a store, which can neither compress it nor keep it as ASCII


async def application(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    body = os.urandom(16) + NOISE if scope["path"] == "/large" else b"ok"
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]}
    )
    await send({"type": "http.response.body", "body": body})


def upstream():
    return application


def guarded():
    return GateMiddleware(application, gate=Gate.from_file())
