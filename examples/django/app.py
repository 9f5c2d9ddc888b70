"""Comporta in Django, for an application with accounts of its own. In this directory:

export SECRET_KEY=$(openssl rand -hex 32)
python app.py acme  # prints a token, to send as Authorization: Bearer
gunicorn app:application --workers 2  # or: uvicorn app:asgi_application
"""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from uuid import uuid4

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.signing import BadSignature, Signer
from django.core.wsgi import get_wsgi_application
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.http import require_GET, require_POST

from comporta import Caller, Gate, asgi, caller_of, wsgi

settings.configure(
    SECRET_KEY=os.environ["SECRET_KEY"], ROOT_URLCONF=__name__, ALLOWED_HOSTS=["localhost", "127.0.0.1"]
)
tokens = Signer(salt="api")


def identify(headers: Mapping[str, str]) -> Caller | None:
    try:
        account = tokens.unsign(headers.get("authorization", "").removeprefix("Bearer "))
    except BadSignature:
        return None
    return Caller(account, scopes=["reports:write"])


@require_GET
def health(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"status": "ok"})


@require_GET
def me(request: HttpRequest) -> JsonResponse:
    caller = caller_of(request)
    return JsonResponse({"account": caller.account, "plan": caller.plan})


@require_POST
def create_report(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"id": uuid4().hex, "owner": caller_of(request).account}, status=201)


@require_POST
def upload(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"size": len(request.body)})


urlpatterns = [
    path("health", health),
    path("v1/me", me),
    path("v1/reports", create_report),
    path("v1/uploads", upload),
]

# In a project, these lines go in wsgi.py or in asgi.py.
gate = Gate.from_file(Path(__file__).with_name("comporta.toml"), identify=identify)
application = wsgi.GateMiddleware(get_wsgi_application(), gate=gate)
asgi_application = asgi.GateMiddleware(get_asgi_application(), gate=gate)

if __name__ == "__main__":
    print(tokens.sign(sys.argv[1]))
