"""Comporta in FastAPI. In this directory:

comporta accounts create acme
comporta keys create acme --scope reports:write
uvicorn app:app --workers 2
"""

from pathlib import Path
from typing import Annotated
from uuid import uuid4

from fastapi import Depends, FastAPI, Request

import comporta.openapi
from comporta import Caller, Gate, caller_of
from comporta.asgi import GateMiddleware

gate = Gate.from_file(Path(__file__).with_name("comporta.toml"))
api = FastAPI(title="Reports")
comporta.openapi.install(api, gate)
app = GateMiddleware(api, gate=gate)


async def current_caller(request: Request) -> Caller:
    return caller_of(request)


CurrentCaller = Annotated[Caller, Depends(current_caller)]


@api.get("/health")
async def health() -> dict[str, str]:
    return {"status": "ok"}


@api.get("/v1/me")
async def me(caller: CurrentCaller) -> dict[str, str]:
    return {"account": caller.account, "plan": caller.plan}


@api.post("/v1/reports", status_code=201)
async def create_report(caller: CurrentCaller) -> dict[str, str]:
    return {"id": uuid4().hex, "owner": caller.account}


@api.post("/v1/uploads")
async def upload(request: Request) -> dict[str, int]:
    return {"size": len(await request.body())}
