"""The applications under load. Each limiter checks the origin, the account and the route, and sets headers.

Imports are local because the peers run in another environment.
"""

import os

PLENTY = "100000000/minute"


def policy(routes: int = 5, origin: str = PLENTY, **item: object) -> dict:
    rules = {"limits": {"items": PLENTY}, **item}
    others = {f"GET /v1/kind{number}/{{id}}": rules for number in range(routes - 1)}
    return {
        "origin": {"limit": origin},
        "plans": {"default": PLENTY},
        "quotas": {"daily": "100000000/day"},
        "routes": {"GET POST /v1/items/{id}": rules, **others},
    }


def _gate():
    import json

    from comporta import Gate

    gate = Gate(policy(**json.loads(os.environ.get("BENCH_POLICY", "{}"))))
    if os.environ.get("BENCH_UNMONITORED"):
        gate.hooks.admitted.clear()
        gate.hooks.refused.clear()
    return gate


def bare_asgi(limited=lambda handler: handler):
    from fastapi import FastAPI, Request
    from fastapi.responses import JSONResponse

    app = FastAPI()

    @app.api_route("/v1/{kind}/{id}", methods=["GET", "POST"])
    @limited
    async def item(request: Request, id: str):
        return JSONResponse({"id": id})

    return app


def comporta_asgi():
    from comporta.asgi import GateMiddleware

    return GateMiddleware(bare_asgi(), gate=_gate())


def slowapi_asgi():
    from slowapi import Limiter, _rate_limit_exceeded_handler
    from slowapi.errors import RateLimitExceeded
    from slowapi.util import get_remote_address

    def account(request):
        return request.headers["x-api-key"]

    limiter = Limiter(
        get_remote_address, headers_enabled=True, storage_uri=os.environ["PEER_STORE"], key_style="endpoint"
    )
    by_origin = limiter.shared_limit(PLENTY, "origin")
    by_account = limiter.shared_limit(PLENTY, "account", key_func=account)
    by_route = limiter.limit(PLENTY, key_func=account)
    app = bare_asgi(lambda handler: by_origin(by_account(by_route(handler))))
    app.state.limiter = limiter
    app.add_exception_handler(RateLimitExceeded, _rate_limit_exceeded_handler)
    return app


def bare_wsgi(limited=lambda app: lambda handler: handler):
    from flask import Flask

    app = Flask(__name__)

    @app.route("/v1/items/<id>", methods=["GET", "POST"])
    @limited(app)
    def item(id):
        return {"id": id}

    return app


def comporta_wsgi():
    from comporta.wsgi import GateMiddleware

    return GateMiddleware(bare_wsgi(), gate=_gate())


def flask_limiter_wsgi():
    from flask import request
    from flask_limiter import Limiter
    from flask_limiter.util import get_remote_address

    def account():
        return request.headers["x-api-key"]

    def limited(app):
        limiter = Limiter(
            get_remote_address, app=app, headers_enabled=True, storage_uri=os.environ["PEER_STORE"]
        )
        by_origin = limiter.shared_limit(PLENTY, "origin")
        by_account = limiter.shared_limit(PLENTY, "account", key_func=account)
        by_route = limiter.limit(PLENTY, key_func=account)
        return lambda handler: by_origin(by_account(by_route(handler)))

    return bare_wsgi(limited)
