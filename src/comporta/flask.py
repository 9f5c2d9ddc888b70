"""A decorator for the views of a Flask application that is under `comporta.wsgi.GateMiddleware`."""

from collections.abc import Callable, Mapping
from functools import wraps
from io import BytesIO
from typing import Any, TypeVar, Unpack, cast

import flask

from comporta.engine.code_limits import CodeLimit, Framework, Settings, View
from comporta.flow import run
from comporta.handlers import GATE, admission_in, as_form, qualified_name

__all__ = ["limit"]

F = TypeVar("F", bound=Callable[..., Any])

_limited_views: dict[int, Callable[..., Any]] = {}  # by the id of the function inside


def limit(rate: str | Mapping[str, str] | None = None, /, **settings: Unpack[Settings]) -> Callable[[F], F]:
    """`@limit("5/minute")` goes above or below the view's route."""
    code_limit = CodeLimit(_FLASK, rate, settings)

    def decorate(function: F) -> F:
        name = qualified_name(function)

        @wraps(function)
        def limited(*arguments: Any, **keywords: Any) -> Any:
            request = cast(Any, flask.request)._get_current_object()
            environ, endpoint = request.environ, request.endpoint or ""
            admission, gate, view = admission_in(environ), environ[GATE], View(f"{name} {endpoint}", endpoint)
            if not run(code_limit.enforce(admission, gate, environ, view, request), gate.store):
                return flask.Response(status=429)
            return flask.current_app.ensure_sync(function)(*arguments, **keywords)

        _limited_views[id(function)] = limited
        return cast(F, limited)

    return decorate


@flask.request_started.connect
def _use_limited_view(app: flask.Flask, **_: object) -> None:
    """A limit above the route wraps a view that Flask has registered already."""
    endpoint = flask.request.endpoint or ""
    while limited := _limited_views.get(id(app.view_functions.get(endpoint))):
        app.view_functions[endpoint] = limited


def _body(request: flask.Request) -> tuple[str, bytes]:
    if request.mimetype != "multipart/form-data":  # an upload stays out of memory
        request.stream = BytesIO(request.get_data())  # the view may still want the bytes, for a signature
    if request.mimetype in ("application/x-www-form-urlencoded", "multipart/form-data"):
        return as_form(request.form.items(multi=True))
    return request.content_type or "", request.get_data()


_FLASK = Framework[flask.Request](lambda request: request.view_args or {}, _body)
