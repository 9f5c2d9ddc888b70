"""Finds the framework's application inside its wrappers, and how it reads a path under a prefix."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

_FRAMEWORKS = {
    ("fastapi", "FastAPI"): "starlette",
    ("starlette", "Starlette"): "starlette",
    ("starlette", "Router"): "starlette",
    ("litestar", "Litestar"): "litestar",
    ("flask", "Flask"): "flask",
    ("werkzeug", "DispatcherMiddleware"): "dispatcher",
    ("django", "BaseHandler"): "django",
}
# Where wrappers keep what they wrap. `__self__` leads from Flask's `wsgi_app` to the application.
_INNER = ("app", "application", "asgi_app", "wsgi_app", "wsgi_application", "__wrapped__", "__self__")

Locate = Callable[[str, str], tuple[str, str]]
"""From a path and the server's root path, to the path that the application routes and its prefix."""


def find_framework(app: Any) -> tuple[str, Any]:
    """The outermost application of a known framework, after that framework's name. Else an empty name."""
    layers = [app]
    for layer in layers:
        for kind in type(layer).__mro__:  # by name, so that no framework is imported
            if name := _FRAMEWORKS.get((kind.__module__.partition(".")[0], kind.__name__)):
                return name, layer
        for inner in (getattr(layer, attribute, None) for attribute in _INNER):
            if callable(inner) and inner not in layers and len(layers) < 100:
                layers.append(inner)
    return "", app


def own_root_path(app: Any) -> str:
    """A prefix that the application strips by itself, so that the server's scope does not show it."""
    framework, inner = find_framework(app)
    if framework == "django":
        return import_module("django.conf").settings.FORCE_SCRIPT_NAME or ""
    return getattr(inner, "root_path", "") if framework == "starlette" else ""


def locator_for(app: Any) -> Locate:
    return _after_root if find_framework(app)[0] == "litestar" else _below_root


def _below_root(path: str, root: str) -> tuple[str, str]:
    root = root.rstrip("/")
    if path.startswith(root) and path[len(root) :][:1] in "/":
        return path[len(root) :] or "/", root
    return path, root


def _after_root(path: str, root: str) -> tuple[str, str]:
    """Litestar drops all up to the root path, wherever in the path that is."""
    return "/" + path.split(root, 1)[-1].removeprefix("/"), root.rstrip("/")
