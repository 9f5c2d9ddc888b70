"""One handler that reports its usage, on a plain route and on metered ones."""

import json

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from bench.chat_policy import ANSWER, POLICY
from comporta import Gate, Policy
from comporta.asgi import GateMiddleware

_FIXED = '[routes."POST /fixed"]\ncosts.tokens = { reserve = 100, settle = "openai" }'


def application():
    app = FastAPI()

    @app.post("/{kind}")
    async def complete(request: Request, kind: str):
        asked = json.loads(await request.body())
        return JSONResponse(ANSWER | {"model": asked["model"]})

    return GateMiddleware(app, gate=Gate(Policy.from_toml(POLICY + _FIXED, "bench")))
