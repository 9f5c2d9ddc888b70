"""One view under any limits, in each framework. It answers with the status in its query."""

from contextlib import ExitStack
from types import ModuleType

import flask
import httpx
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.test import override_settings
from django.urls import path
from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.testclient import TestClient

import comporta
from tests.frameworks.asgi_sites import configure_django


def work(request, query, during):
    during()
    if "charge" in query:
        comporta.charge(request, "tokens", int(query["charge"]))
    if "fail" in query:
        raise RuntimeError("The view failed.")
    return int(query.get("status", 200))


def wsgi_client(app):
    return httpx.Client(transport=httpx.WSGITransport(app), base_url="http://testserver")


def django_project(gate, urls, middleware=(), **comporta_settings):
    """Settings with these URL patterns, and with this middleware before the gate."""
    configure_django()
    module = ModuleType("urls")
    module.urlpatterns = urls
    return override_settings(
        ROOT_URLCONF=module,
        MIDDLEWARE=[*middleware, "comporta.django.GateMiddleware"],
        COMPORTA={"gate": gate, **comporta_settings},
    )


def fastapi_site(stack: ExitStack, gate, limits, during, added=False):
    api, dependencies = FastAPI(), [Depends(comporta.fastapi.limit(rate, **more)) for rate, more in limits]
    for name in ("a", "b"):

        @api.post(f"/{name}/{{id}}", dependencies=dependencies, name=name)
        def view(request: Request):
            return JSONResponse({}, work(request, request.query_params, during))

    if added:
        api.add_middleware(comporta.asgi.GateMiddleware, gate=gate)
    app = api if added else comporta.asgi.GateMiddleware(api, gate=gate)
    return TestClient(app, raise_server_exceptions=False)


def flask_site(stack, gate, limits, during):
    app = flask.Flask(__name__)

    def view(id):
        return {}, work(flask.request, flask.request.args, during)

    for rate, more in reversed(limits):
        view = comporta.flask.limit(rate, **more)(view)
    for name in ("a", "b"):
        app.add_url_rule(f"/{name}/<id>", name, view, methods=["POST"])
    app.wsgi_app = comporta.wsgi.GateMiddleware(app.wsgi_app, gate=gate)
    return wsgi_client(app)


def django_site(stack, gate, limits, during, asgi=False, is_async=False):
    def sync_view(request, id):
        return JsonResponse({}, status=work(request, request.GET, during))

    async def async_view(request, id):
        return sync_view(request, id)

    view = async_view if is_async else sync_view
    for rate, more in reversed(limits):
        view = comporta.django.limit(rate, **more)(view)
    stack.enter_context(django_project(gate, [path(f"{name}/<id>", view, name=name) for name in ("a", "b")]))
    return TestClient(get_asgi_application()) if asgi else wsgi_client(get_wsgi_application())


SITES = {
    "fastapi": fastapi_site,
    "fastapi-added": lambda *given: fastapi_site(*given, added=True),
    "flask": flask_site,
    "django-wsgi": django_site,
    "django-wsgi-async": lambda *given: django_site(*given, is_async=True),
    "django-asgi": lambda *given: django_site(*given, asgi=True),
    "django-asgi-async": lambda *given: django_site(*given, asgi=True, is_async=True),
}
