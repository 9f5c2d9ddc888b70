"""Which route a request belongs to."""

from comporta.engine.request import Request
from comporta.policy.matching import Match, RouteTable


def find_route(routes: RouteTable, request: Request) -> Match | None:
    """None if that depends on how the application reads the request."""
    also = ""
    if request.method == "POST":  # many frameworks let a POST stand for another method
        headers = request.headers
        override = headers.get(b"x-http-method-override") or headers.get(b"x-http-method")
        also = (override or headers.get(b"x-method-override", b"")).decode("latin-1").strip().upper()
    match = routes.match(request.method, request.path, request.raw_path, also)
    if request.mounted_at and match and match[0] is routes.fallback:
        return routes.match(request.method, request.mounted_at + request.path, None, also)
    return match
