import pytest
from fastapi import FastAPI
from openapi_schema_validator import OAS31Validator
from openapi_spec_validator import validate
from starlette.testclient import TestClient

from comporta import ComportaError
from comporta.admin import admin_app
from comporta.admin.app import MAX_BODY
from comporta.testing import MemoryGate
from tests.admin.setting import AUTHORIZED, TOKEN


@pytest.mark.parametrize("token", [None, "", "short", "with spaces " * 5, "é" * 40])
def test_it_does_not_start_without_a_good_token(token):
    with pytest.raises(ComportaError, match="export COMPORTA_ADMIN_TOKEN="):
        admin_app(MemoryGate(), token)


def test_the_token_comes_from_the_environment(api, monkeypatch):
    monkeypatch.setenv("COMPORTA_ADMIN_TOKEN", TOKEN + "\n")
    assert TestClient(admin_app(api.gate)).get("/api/plans", headers=AUTHORIZED).status_code == 200


def test_every_operation_needs_the_token_in_its_header(api, admin):
    paths = admin.get("/api/openapi.json").json()["paths"] | {"/api/openapi.json": ["get"]}
    stranger = TestClient(admin.app, cookies={"token": TOKEN})
    wrong = [
        b"",
        b"Bearer",
        b"Bearer \xff",
        *(f"Bearer {each}".encode() for each in (TOKEN[:-1], api.secret)),
    ]
    for path, methods in paths.items():
        for method in methods:
            for given in wrong:
                response = stranger.request(
                    method, f"{path}?token={TOKEN}", headers={b"authorization": given}
                )
                assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


def test_another_site_gets_no_permission_to_send_the_token(admin):
    asks = {"origin": "https://other.example", "access-control-request-method": "POST"}
    response = TestClient(admin.app).options("/api/accounts", headers=asks)
    assert response.status_code == 405
    assert not [name for name in response.headers if name.startswith("access-control-")]


def test_the_console_is_served_with_a_strict_policy_and_no_token(admin):
    stranger = TestClient(admin.app)
    assert "default-src 'none'" in stranger.get("/").headers["content-security-policy"]
    assert stranger.get("/console/main.js").headers["content-type"].startswith("text/javascript")
    assert stranger.get("/console/%2e%2e/app.py").status_code == 404


@pytest.mark.parametrize(
    ("line", "body", "status", "says"),
    [
        ("POST /api/accounts", b"{", 400, "JSON"),
        ("POST /api/accounts", b"name=acme", 400, "JSON"),
        ("POST /api/accounts", b'{"name": "\xff"}', 400, "UTF-8"),
        ("POST /api/accounts", b'{"name": "\\ud800"}', 400, "JSON"),
        ("POST /api/accounts", b"[" * 50_000, 422, "object"),
        ("POST /api/accounts", b" " * (MAX_BODY + 1), 413, "bytes"),
        ("POST /api/accounts", b"", 422, "`name`"),
        ("POST /api/accounts", b'{"name": 7}', 422, "name"),
        ("POST /api/accounts", b'{"name": "a\\nb"}', 422, "printable"),
        ("POST /api/accounts", b'{"name": "acme"}', 409, "exists"),
        ("POST /api/accounts", b'{"name": "b", "plan": "busines"}', 422, "business"),
        ("PATCH /api/account?name=acme", b"{}", 422, "what to change"),
        ("PATCH /api/account?name=acme", b'{"limt": "5/minute"}', 422, "limt"),
        ("PATCH /api/account?name=acme", b'{"limit": "1.200/minute"}', 422, "ambiguous"),
        ("PATCH /api/account?name=acme", b'{"quotas": {"other": "1/day"}}', 422, "reports"),
        ("PATCH /api/account?name=acme", b'{"timezone": "../\\u0000"}', 422, "time zone"),
        ("PATCH /api/account?name=acme", b'{"overrides_end_at": "2031-01-01T00:00:00"}', 422, "timezone"),
        ("PATCH /api/account?name=acme", b'{"overrides_end_at": "2020-01-01T00:00:00Z"}', 422, "future"),
        ("POST /api/account/keys?name=acme", b'{"expires_at": "9999-12-31T23:00:00-03:00"}', 422, "year"),
        ("POST /api/account/keys?name=acme", b'{"scopes": ["two words"]}', 422, "scope"),
        ("GET /api/account", b"", 422, "`name`"),
        ("GET /api/account?name=%00%ff", b"", 404, "no account"),
        ("GET /api/account/usage?name=acme&days=401", b"", 422, "days"),
        ("GET /api/accounts?limit=0", b"", 422, "limit"),
        ("GET /api/traffic?span=1y", b"", 422, "span"),
        ("POST /api/keys/key_00000000000000000000/revoke", b"", 404, "no API key"),
        ("POST /api/keys/cmp_live_secret/revoke", b"", 404, "not the id"),
        ("DELETE /api/accounts", b"", 405, "Not Allowed"),
        ("GET /api/other", b"", 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_gets_a_problem_that_says_what_is_wrong(admin, line, body, status, says):
    response = admin.request(*line.split(), content=body)
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert says in response.json()["detail"]


def test_a_store_outage_is_a_503():
    with MemoryGate() as gate, gate.outage():
        response = TestClient(admin_app(gate, TOKEN)).get("/api/accounts", headers=AUTHORIZED)
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")


def test_it_can_be_mounted_under_a_prefix(api):
    app = FastAPI()
    app.mount("/{region}/ops", admin_app(api.gate, TOKEN))
    client = TestClient(app, headers=AUTHORIZED)
    assert client.get("/eu/ops").url.path == "/eu/ops/"
    assert client.get("/eu/ops/api/account?name=acme").json()["plan"] == "default"
    assert client.get("/eu/ops/api/openapi.json").json()["servers"] == [{"url": "/eu/ops"}]


def test_the_openapi_document_is_valid_and_describes_the_answers(api, admin):
    document = admin.get("/api/openapi.json").json()
    validate(document)
    api.statuses(3, "POST /reports")
    api.call("POST /reports", key="k", secret=api.account("other"))
    api.gate.blocks.add("192.0.2.1")
    for path, operations in document["paths"].items():
        if path.startswith("/api/") and "get" in operations:
            named = any(each["name"] == "name" for each in operations["get"]["parameters"])
            target = path.format(api_key_id=api.gate.keys.get(api.secret).id) + "?name=acme" * named
            if path.endswith("/idempotency"):
                target = f"{path}?name=other&idempotency_key=k"
            answer = admin.get(target)
            media_type = answer.headers["content-type"].partition(";")[0]
            schema = operations["get"]["responses"]["200"]["content"][media_type]["schema"]
            body = answer.text if path.endswith(".csv") else answer.json()
            OAS31Validator(schema | {"components": document["components"]}).validate(body)
