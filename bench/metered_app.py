"""One handler that reports its usage, on a plain route and on metered ones."""

import json

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from bench.apps import PLENTY
from comporta import Gate, Policy
from comporta.asgi import GateMiddleware

POLICY = f"""
origin.limit = "{PLENTY}"
plans.default = {{ limit = "{PLENTY}", limits.tpm = {{ limit = "100000000000/minute", unit = "tokens" }} }}
quotas.tokens = {{ limit = "100000000000/month", unit = "tokens" }}
routes."POST /plain" = {{}}
routes."POST /fixed".costs.tokens = {{ reserve = 100, settle = "openai" }}
[routes."POST /body".costs.tokens]
reserve = {{ field = "quantity", default = 1000, per_byte = 0.25 }}
settle = "openai"
"""


def application():
    app = FastAPI()

    @app.post("/{kind}")
    async def complete(request: Request, kind: str):
        asked = json.loads(await request.body() or "{}")
        return JSONResponse({"text": asked.get("name"), "usage": {"total_tokens": 42}})

    return GateMiddleware(app, gate=Gate(Policy.from_toml(POLICY, "bench")))
