"""One small site in each ASGI framework, behind a gate.

/v1/nested/items/{id}  in a router within a router; answers with the caller's account
/mounted/ping          in a mounted application
/fail, /file, /stream  raise; send this file; stream around a wait for `released`
"""

import asyncio
import threading

import django.http
import litestar
import litestar.response
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.urls import clear_url_caches, include, path
from fastapi import APIRouter, FastAPI, Request
from starlette.applications import Starlette
from starlette.responses import FileResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Mount, Route

from comporta import caller_of
from comporta.asgi import GateMiddleware

BOTH = ["GET", "POST"]
urlpatterns = []


class Work:
    def __init__(self):
        self.runs, self.released = 0, threading.Event()

    async def wait(self):
        while not self.released.is_set():
            await asyncio.sleep(0.005)

    async def chunks(self):
        self.runs += 1
        yield b"first,"
        await self.wait()
        for _ in range(5):
            await asyncio.sleep(0)  # where a framework's cancellation would land
            yield b"more,"


async def _item(request: Request):
    return PlainTextResponse(caller_of(request).account)


async def _fail(request: Request):
    raise RuntimeError("planned")


async def _file(request: Request):
    return FileResponse(__file__)


def _starlette_routes(work):
    async def stream(request):
        return StreamingResponse(work.chunks())

    return [
        Mount("/mounted", Starlette(routes=[Route("/ping", _item)])),
        Route("/fail", _fail, methods=BOTH),
        Route("/file", _file, methods=BOTH),
        Route("/stream", stream, methods=BOTH),
    ]


def starlette(gate, work):
    nested = Mount("/v1", routes=[Mount("/nested", routes=[Route("/items/{id:int}", _item)])])
    return GateMiddleware(Starlette(routes=[nested, *_starlette_routes(work)]), gate=gate)


def bare_fastapi(work, **options):
    app, outer, inner = FastAPI(routes=_starlette_routes(work), **options), APIRouter(), APIRouter()
    inner.get("/items/{id}")(_item)
    outer.include_router(inner, prefix="/nested")
    app.include_router(outer, prefix="/v1")
    return app


def fastapi_wrapped(gate, work, **options):
    return GateMiddleware(bare_fastapi(work, **options), gate=gate)


def fastapi_added(gate, work, **options):
    app = bare_fastapi(work, **options)
    app.add_middleware(GateMiddleware, gate=gate)
    return app


def litestar_site(gate, work):
    @litestar.get("/items/{id:int}")
    async def item(request: litestar.Request) -> str:
        return caller_of(request).account

    @litestar.asgi("/mounted", is_mount=True, copy_scope=True)
    async def mounted(
        scope: litestar.types.Scope, receive: litestar.types.Receive, send: litestar.types.Send
    ) -> None:
        await PlainTextResponse(caller_of(scope).account)(scope, receive, send)

    @litestar.route("/fail", http_method=BOTH)
    async def fail() -> str:
        raise RuntimeError("planned")

    @litestar.route("/file", http_method=BOTH)
    async def file() -> litestar.response.File:
        return litestar.response.File(__file__)

    @litestar.route("/stream", http_method=BOTH)
    async def stream() -> litestar.response.Stream:
        return litestar.response.Stream(work.chunks())

    nested = litestar.Router("/v1", route_handlers=[litestar.Router("/nested", route_handlers=[item])])
    app = litestar.Litestar([nested, mounted, fail, file, stream], logging_config=None)
    return GateMiddleware(app, gate=gate)


def django_site(gate, work):
    async def item(request, id=None):
        return django.http.HttpResponse(caller_of(request).account)

    async def file(request):
        return django.http.FileResponse(open(__file__, "rb"))

    async def stream(request):
        return django.http.StreamingHttpResponse(work.chunks())

    configure_django()
    urlpatterns[:] = [
        path("v1/", include([path("nested/", include([path("items/<int:id>", item)]))])),
        path("mounted/", include([path("ping", item)])),
        path("fail", _fail),
        path("file", file),
        path("stream", stream),
    ]
    clear_url_caches()
    return GateMiddleware(get_asgi_application(), gate=gate)


def configure_django():
    if not settings.configured:
        settings.configure(
            ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], LOGGING_CONFIG=None, SECRET_KEY="for tests"
        )


SITES = [starlette, fastapi_wrapped, fastapi_added, litestar_site, django_site]
