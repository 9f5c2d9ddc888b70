"""Which scope a route needs, and who may have a stored answer."""

import pytest

from comporta import Caller, Policy
from tests.support.edges import code

ADMIN = {"/admin/*": {"scope": "admin"}}
LIMITED = {"limits": {"few": "9/minute"}}


def test_a_rule_on_one_route_does_not_open_it(start_on_edge):
    api = start_on_edge({"routes": ADMIN | {"POST /admin/wipe": {"limits": {"few": "2/minute"}}}})
    assert code(api.call("POST /admin/wipe")) == "insufficient_scope"
    assert api.statuses(3, "POST /admin/wipe", secret=api.account("root", "admin")) == [200, 200, 429]


@pytest.mark.parametrize(
    ("routes", "line", "scope"),
    [
        (ADMIN | {"POST /admin/{id}": LIMITED}, "POST /admin/7", "admin"),
        (ADMIN | {"POST /Admin/wipe/": LIMITED}, "POST /Admin/wipe/", "admin"),
        (ADMIN | {"GET /admin": LIMITED}, "HEAD /admin", "admin"),
        (ADMIN | {"POST /admin/*": LIMITED}, "POST /admin/wipe", "admin"),
        (ADMIN | {"/admin/db/*": LIMITED, "POST /admin/db/wipe": {}}, "POST /admin/db/wipe", "admin"),
        (ADMIN | {"/admin/db/*": {"scope": "db"}, "POST /admin/db/wipe": {}}, "POST /admin/db/wipe", "db"),
        (
            {"/{org}/admin/{rest:path}": {"scope": "admin"}, "/acme/admin/wipe": {}},
            "GET /acme/admin/wipe",
            "admin",
        ),
        ({"/*": {"scope": "api"}, "/items": {}}, "GET /items", "api"),
        (ADMIN | {"POST /admin/wipe": {"scope": "wipe"}}, "POST /admin/wipe", "wipe"),
        (ADMIN | {"POST /admin/wipe": {"scope": False}}, "POST /admin/wipe", None),
        (ADMIN | {"/admin/help/*": {"scope": False}, "/admin/help/me": {}}, "GET /admin/help/me", None),
        (ADMIN | {"POST /admin/login": {"public": True}}, "POST /admin/login", None),
        (ADMIN | {"GET /admin/ping": {"exempt": True}}, "GET /admin/ping", None),
        (ADMIN | {"GET /admin/news": {"anonymous": "default"}}, "GET /admin/news", None),
        (ADMIN | {"GET /administrators": {}}, "GET /administrators", None),
        ({"*": {"scope": "api"}, "/items": {}}, "GET /items", None),
    ],
)
def test_a_route_keeps_the_scope_of_the_nearest_wildcard(routes, line, scope):
    assert Policy(routes=routes).routes.match(*line.split())[0].scope == scope


@pytest.mark.parametrize("name", ["/files/{id}", "GET, POST, PUT, DELETE /files/{id}"])
def test_each_method_keeps_the_scope_of_its_own_wildcard(make_api, name):
    routes = {"GET /files/*": {"scope": "read"}, "POST, PUT /files/*": {"scope": "write"}}
    api = make_api(
        {"routes": routes | {name: {"limits": {"few": "3/minute"}}, "PUT /files/new": {"scope": False}}}
    )
    needed = {
        method: api.gate.policy.routes.match(method, "/files/7")[0].scope
        for method in ("GET", "HEAD", "POST", "PUT", "DELETE")
    }
    assert needed == {"GET": "read", "HEAD": "read", "POST": "write", "PUT": "write", "DELETE": None}
    reader = api.account("reader", "read")
    statuses = [
        api.call(f"{each} /files/7", secret=reader).status_code for each in ("GET", "POST", "DELETE", "GET")
    ]
    assert statuses == [200, 403, 200, 429]  # they share one count


def test_a_public_policy_does_not_open_a_route_under_a_closed_wildcard(make_api):
    closed = {"/admin/*": {"public": False, "scope": "admin"}, "/me/*": {"public": False}}
    api = make_api(
        {"public": True, "routes": closed | {"POST /admin/wipe": LIMITED, "GET /me/bills": LIMITED}}
    )
    assert [api.call(line, secret=None).status_code for line in ("POST /admin/wipe", "GET /me/bills")] == [
        401
    ] * 2
    assert [api.call(line).status_code for line in ("POST /admin/wipe", "GET /me/bills")] == [403, 200]


@pytest.mark.parametrize(("stated", "status"), [({}, 403), ({"scope": False}, 200)])
def test_the_usage_path_keeps_a_wildcards_scope_too(make_api, stated, status):
    api = make_api({"routes": ADMIN, "usage": {"path": "/admin/usage", **stated}})
    assert api.call("GET /admin/usage").status_code == status


def test_a_replay_needs_every_scope_that_the_first_api_key_had(start_on_edge):
    api = start_on_edge()
    writer, wider = (api.gate.keys.create("acme", each).secret for each in (["write"], ["write", "read"]))
    first = api.call("POST /a", secret=writer, key="k")
    assert code(api.call("POST /a", key="k")) == "idempotency_key_reused"
    assert (api.call("POST /a", secret=wider, key="k").content, len(api.app.calls)) == (first.content, 1)


def test_a_users_weaker_credential_gets_no_replay(start_on_edge):
    api = start_on_edge(identify=lambda headers: Caller("acme", user="ana", scopes=headers["x-scopes"]))
    statuses = [
        api.call("POST /a", {"x-scopes": each}, key="k").status_code for each in ("write", "read", "write")
    ]
    assert (statuses, len(api.app.calls)) == ([200, 422, 200], 1)


@pytest.mark.parametrize(("written", "asked"), [("/api/items/", "/api/items"), ("/api/items", "/api/items/")])
def test_the_other_slash_under_a_wildcard_gets_the_rules_of_both(start_on_edge, written, asked):
    wide = {"scope": "api", "limits": {"wide": "9/minute"}}
    api = start_on_edge({"routes": {"/api/*": wide, f"POST {written}": {"limits": {"own": "2/minute"}}}})
    secret, redirect = api.account("able", "api"), {"x-status": "307", "x-header": f"location: {written}"}
    assert api.call(f"POST {asked}").status_code == 403
    answer = api.call(f"POST {asked}", redirect, secret=secret)
    assert (
        answer.status_code,
        answer.headers["ratelimit"].count('"own"'),
        '"wide"' in answer.headers["ratelimit"],
    ) == (307, 1, True)
    assert api.statuses(2, f"POST {asked}", secret=secret) == [200, 429]


def test_the_other_slash_of_a_public_route_is_not_opened(make_api):
    api = make_api({"routes": {"/api/*": LIMITED, "POST /api/login/": {"public": True}}})
    assert [api.call(f"POST {path}", secret=None).status_code for path in ("/api/login", "/api/login/")] == [
        401,
        200,
    ]
