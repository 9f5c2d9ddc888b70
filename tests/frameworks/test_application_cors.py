"""Our refusals never pass the application's CORS middleware, and its sites can still read them."""

import asyncio

import httpx
import pytest
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.test import override_settings
from fastapi import FastAPI
from flask import Blueprint, Flask
from flask_cors import CORS, cross_origin
from litestar import Litestar
from litestar.config.cors import CORSConfig
from starlette.middleware.cors import CORSMiddleware

from comporta import Gate, asgi, wsgi
from tests.frameworks.asgi_sites import configure_django

SITE, OTHER = "https://app.example", "https://other.example"
STARLETTE = {"allow_origins": [SITE], "allow_credentials": True}
FLASK = {"origins": [SITE], "supports_credentials": True}


def fastapi_wrapped(gate):
    api = FastAPI()
    app = asgi.GateMiddleware(api, gate=gate)
    api.add_middleware(CORSMiddleware, **STARLETTE)
    return app


def fastapi_added(gate):
    api = FastAPI()
    api.add_middleware(CORSMiddleware, **STARLETTE)
    api.add_middleware(asgi.GateMiddleware, gate=gate)
    return api


def litestar(gate):
    return asgi.GateMiddleware(Litestar(cors_config=CORSConfig(**STARLETTE), logging_config=None), gate=gate)


def django_asgi(gate):
    return asgi.GateMiddleware(get_asgi_application(), gate=gate)


def django_wsgi(gate):
    return wsgi.GateMiddleware(get_wsgi_application(), gate=gate)


def flask_extension(gate):
    app = Flask(__name__)
    CORS(app, resources="/api/*", **FLASK)
    app.wsgi_app = wsgi.GateMiddleware(app.wsgi_app, gate=gate)
    return app


def flask_blueprint(gate):
    app, blueprint = Flask(__name__), Blueprint("api", __name__)
    blueprint.get("/api/items")(lambda: "")
    CORS(blueprint, **FLASK)
    app.register_blueprint(blueprint)
    return wsgi.GateMiddleware(app, gate=gate)


def flask_decorator(gate):
    app = Flask(__name__)
    CORS(app, resources="/api/*", origins=[OTHER])  # the view's own list decides alone
    app.get("/api/items")(cross_origin(**FLASK)(lambda: ""))
    return wsgi.GateMiddleware(app, gate=gate)


BY_PATH = [django_asgi, django_wsgi, flask_extension, flask_blueprint, flask_decorator]


def get(app, path, site):
    if isinstance(app, Flask | wsgi.GateMiddleware):
        return httpx.WSGITransport(app).handle_request(request_from(site, path))
    return asyncio.run(httpx.ASGITransport(app).handle_async_request(request_from(site, path)))


def request_from(site, path):
    return httpx.Request("GET", f"http://testserver{path}", headers={"origin": site})


@pytest.fixture
def gate(clock):
    configure_django()
    with (
        override_settings(
            MIDDLEWARE=["corsheaders.middleware.CorsMiddleware"],
            CORS_ALLOWED_ORIGINS=[SITE],
            CORS_ALLOW_CREDENTIALS=True,
            CORS_URLS_REGEX="^/api/",
        ),
        Gate({"origin": {"limit": "1/minute"}}, store="memory://", clock=clock) as made,
    ):
        yield made


@pytest.mark.parametrize("make", [fastapi_wrapped, fastapi_added, litestar, *BY_PATH])
def test_only_the_sites_that_the_application_allows_can_read_a_refusal(gate, make):
    app = make(gate)
    for status in (401, 429):
        response = get(app, "/api/items", SITE)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, SITE)
    assert response.headers["access-control-allow-credentials"] == "true"
    assert response.headers["vary"] == "Origin"
    exposed = set(response.headers["access-control-expose-headers"].split(", "))
    assert exposed == {"retry-after", "ratelimit", "ratelimit-policy", "x-request-id"}
    assert not [name for name in get(app, "/api/items", OTHER).headers if name.startswith("access-control")]


@pytest.mark.parametrize("make", BY_PATH)
def test_paths_that_the_application_does_not_open_stay_shut(gate, make):
    assert "access-control-allow-origin" not in get(make(gate), "/private", SITE).headers


def test_an_application_with_no_cors_opens_nothing(gate):
    for app in (asgi.GateMiddleware(FastAPI(), gate=gate), wsgi.GateMiddleware(Flask(__name__), gate=gate)):
        assert "access-control-allow-origin" not in get(app, "/api/items", SITE).headers
