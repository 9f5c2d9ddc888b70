import posixpath
import random
import re
from urllib.parse import unquote

import pytest

from comporta import Policy

ROUTES = {
    "/v1/*": {},
    "GET /v1/items/{id}": {},
    "GET /v1/items/{id}.pdf": {},
    "GET /v1/items/new": {},
    "/v1/items/new": {},
    "PUT PATCH /v1/{kind}/{id}/tags/{rest:path}": {},
    "POST /Ação/": {},
}


@pytest.mark.parametrize(
    ("line", "route", "arguments"),
    [
        ("GET /v1/items/new", "GET /v1/items/new", []),
        ("HEAD /v1/items/new", "GET /v1/items/new", []),
        ("POST /v1/items/new", "/v1/items/new", []),
        ("GET /v1/items/7", "GET /v1/items/{id}", ["7"]),
        ("GET /v1/items/7.pdf", "GET /v1/items/{id}.pdf", ["7"]),
        ("POST /v1/items/7", "/v1/*", ["items/7"]),
        (
            "PATCH /v1/items/new/tags/a/b",
            "PUT PATCH /v1/{kind}/{id}/tags/{rest:path}",
            ["items", "new", "a/b"],
        ),
        ("POST /a%C3%A7%C3%A3o", "POST /Ação/", []),
        ("GET /v2", "*", []),
    ],
)
def test_the_most_specific_route_applies(line, route, arguments):
    method, path = line.split()
    found = Policy(routes=ROUTES).routes.match(method, unquote(path), path.encode())
    assert (found[0].name, found[1]) == (route, arguments)


def test_a_path_that_could_reach_two_routes_has_none():
    assert Policy(routes=ROUTES).routes.match("GET", "/v1/items/NEW") is None


def _tidy(path):
    return posixpath.normpath(re.sub("/+", "/", path))


READERS = [
    lambda raw: raw,
    unquote,
    lambda raw: unquote(raw).lower().rstrip("/"),
    lambda raw: _tidy(unquote(raw)),
    lambda raw: unquote(_tidy(raw)),
    lambda raw: _tidy(unquote(re.sub(";[^/]*", "", raw))),
    lambda raw: _tidy(unquote(raw).replace("\\", "/")).lower(),
]
HANDLERS = {"/open/*": "/open/.+", "/paid/{id}": "/paid/[^/]+", "/paid": "/paid", "/ok": "/ok"}
PIECES = [
    "/",
    "/",
    "/",
    "/",
    "open",
    "paid",
    "PAID",
    "ok",
    "%6fk",
    "x",
    ".",
    "..",
    "%2e",
    "%2F",
    "%5c",
    "\\",
    ";",
    ";a",
    "%3B",
    "%",
]


def test_whatever_an_application_makes_of_a_path_it_gets_that_routes_rules():
    routes = Policy(
        routes={"/open/*": {"public": True}, "/paid/{id}": {}, "/paid": {}, "/ok": {"exempt": True}}
    ).routes
    chance, reached = random.Random(3), set()
    for _ in range(30_000):
        raw = chance.choice(["/", "/open/", "/paid", "/ok"]) + "".join(
            chance.choices(PIECES, k=chance.randint(0, 7))
        )
        if match := routes.match("GET", unquote(raw), raw.encode()):
            for read in READERS:
                handler = next(
                    (name for name, shape in HANDLERS.items() if re.fullmatch(shape, read(raw))), None
                )
                assert handler == match[0].name or (handler is None and not match[0].public), raw
                reached.add(handler)
    assert reached == {*HANDLERS, None}


def test_a_trailing_slash_is_open_where_both_of_its_readings_are():
    def route_of(*opened):
        found = Policy(routes={name: {"exempt": True} for name in opened}).routes.match("GET", "/admin/")
        return found and found[0].name

    assert route_of("/admin/*", "/admin") == "/admin/*"
    assert route_of("/admin/*", "/admin/") == "/admin/"
    assert route_of("/admin/*") is None
