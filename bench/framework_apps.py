"""The applications of `bench.frameworks`. Imports are local because the peers run in another environment."""

import os

from bench.apps import PLENTY, bare_asgi

# The peers have no limit on the origin, so ours is lifted for the load's address.
POLICY = {"public": True, "origin": {"unlimited": ["127.0.0.1"]}}
urlpatterns = []


def comporta_fastapi(policy=POLICY):
    from fastapi import Depends, FastAPI, Request
    from fastapi.responses import JSONResponse

    import comporta

    app = FastAPI()

    @app.get("/v1/{kind}/{id}", dependencies=[Depends(comporta.fastapi.limit(PLENTY))])
    async def item(request: Request, id: str):
        return JSONResponse({"id": id})

    return comporta.asgi.GateMiddleware(app, gate=comporta.Gate(policy))


def comporta_fastapi_with_accounts():
    return comporta_fastapi({"origin": {"limit": PLENTY}, "plans": {"default": PLENTY}})


def slowapi_fastapi():
    from slowapi import Limiter
    from slowapi.util import get_remote_address

    limiter = Limiter(
        get_remote_address, headers_enabled=True, storage_uri=os.environ["PEER_STORE"], key_style="endpoint"
    )
    app = bare_asgi(limiter.limit(PLENTY))
    app.state.limiter = limiter
    return app


def _project(make_view, **more):
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.urls import path

    rest = {"UNAUTHENTICATED_USER": None, "DEFAULT_AUTHENTICATION_CLASSES": []}
    rest["DEFAULT_RENDERER_CLASSES"] = ["rest_framework.renderers.JSONRenderer"]
    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], REST_FRAMEWORK=rest, **more)
    app = get_wsgi_application()
    urlpatterns.append(path("v1/items/<id>", make_view()))
    return app


def _with_comporta(make_view):
    from comporta.django import limit

    middleware = ["comporta.django.GateMiddleware"]
    return _project(
        lambda: make_view(limit(PLENTY, per="path.id")), MIDDLEWARE=middleware, COMPORTA={"policy": POLICY}
    )


def _with_cache(make_view):
    cache = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": os.environ["PEER_STORE"]}
    return _project(make_view, CACHES={"default": cache})


def _plain_view(limited=lambda view: view):
    from django.http import JsonResponse

    return limited(lambda request, id: JsonResponse({"id": id}))


def _drf_view(limited=lambda view: view):
    from rest_framework.decorators import api_view
    from rest_framework.response import Response

    return api_view(["GET"])(limited(lambda request, id: Response({"id": id})))


def bare_django():
    return _project(_plain_view)


def comporta_django():
    return _with_comporta(_plain_view)


def peer_django():
    from django_ratelimit.decorators import ratelimit

    def item(group, request):
        return request.resolver_match.kwargs["id"]

    return _with_cache(lambda: _plain_view(ratelimit(key=item, rate="100000000/m")))


def bare_drf():
    return _project(_drf_view)


def comporta_drf():
    return _with_comporta(_drf_view)


def peer_drf():
    def throttled():
        from rest_framework.decorators import throttle_classes
        from rest_framework.throttling import AnonRateThrottle

        class Throttle(AnonRateThrottle):
            rate = PLENTY

            def get_ident(self, request):
                return request.resolver_match.kwargs["id"]

        return _drf_view(throttle_classes([Throttle]))

    return _with_cache(throttled)
