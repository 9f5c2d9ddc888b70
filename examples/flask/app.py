"""Comporta in Flask. In this directory:

comporta accounts create acme
comporta keys create acme --scope reports:write
gunicorn app:app --workers 2 --threads 4
"""

from pathlib import Path
from uuid import uuid4

from flask import Flask, request

from comporta import Gate, caller_of
from comporta.wsgi import GateMiddleware

gate = Gate.from_file(Path(__file__).with_name("comporta.toml"))
app = Flask(__name__)
app.wsgi_app = GateMiddleware(app.wsgi_app, gate=gate)  # type: ignore[method-assign]


@app.get("/health")
def health() -> dict[str, str]:
    return {"status": "ok"}


@app.get("/v1/me")
def me() -> dict[str, str]:
    caller = caller_of(request)
    return {"account": caller.account, "plan": caller.plan}


@app.post("/v1/reports")
def create_report() -> tuple[dict[str, str], int]:
    return {"id": uuid4().hex, "owner": caller_of(request).account}, 201


@app.post("/v1/uploads")
def upload() -> dict[str, int]:
    return {"size": len(request.get_data())}
