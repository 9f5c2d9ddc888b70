"""Named admin tokens."""

import io

import pytest
from starlette.testclient import TestClient

from comporta.admin import admin_app
from comporta.backup import load_backup, write_backup
from comporta.testing import MemoryGate
from tests.admin.setting import AUTHORIZED, TOKEN


def bearing(admin, role, name=None):
    secret = admin.post("/api/tokens", json={"name": name or role, "role": role}).json()["secret"]
    return {"authorization": f"Bearer {secret}"}


@pytest.mark.parametrize("role", ["metrics", "viewer", "operator"])
def test_each_role_on_every_operation(admin, role):
    headers, paths = bearing(admin, role), admin.get("/api/openapi.json").json()["paths"]
    served = {route.path for route in admin.app.routes if not route.path.startswith("/console/")}
    assert served == {"/", "/api/openapi.json", *paths}
    paths["/api/openapi.json"] = {"get": {"security": [{"adminToken": ["viewer"]}]}}
    for path, operations in paths.items():
        for method, operation in operations.items():
            reads = method == "get" and path != "/api/tokens"
            allowed = ["metrics"] * (path == "/metrics") + ["viewer"] * reads + ["operator"]
            assert operation["security"] == [{"adminToken": allowed[:1]}]
            for verb in [method] + ["head"] * (method == "get"):
                status = admin.request(verb, path, headers=headers).status_code
                assert status in ((200, 404, 422) if role in allowed else (403,)), (verb, path)


def test_the_life_of_a_token(api, admin, clock):
    ana = bearing(admin, "operator", "ana")
    assert admin.post("/api/tokens", json={"name": "Ana", "role": "viewer"}).status_code == 409
    clock.advance(1)
    admin.patch("/api/account?name=acme", json={"suspended": True}, headers=ana)
    assert admin.get("/api/audit").json()["entries"][0]["who"] == "ana"
    assert ana["authorization"][-40:] not in repr(list(api.gate.store.dump()))
    admin.post("/api/tokens/revoke", json={"name": "ana"})
    again = bearing(admin, "viewer", "ana")
    assert admin.get("/api/me", headers=ana).status_code == 401
    assert admin.get("/api/me", headers=again).json() == {"name": "ana", "role": "viewer"}


def test_prometheus_is_told_of_an_outage_and_nobody_else_gets_in():
    with MemoryGate() as gate, TestClient(admin_app(gate, TOKEN), headers=AUTHORIZED) as admin:
        prometheus, operator = bearing(admin, "metrics"), bearing(admin, "operator")
        assert all(admin.get("/metrics", headers=each).is_success for each in (prometheus, operator))
        with gate.outage():
            assert "comporta_store_up 0" in admin.get("/metrics", headers=prometheus).text
            assert admin.get("/api/plans", headers=operator).status_code == 503
            assert admin.get("/metrics", headers={"authorization": "Bearer cmp_admin_0"}).status_code == 503


def test_a_merged_revocation_ends_a_token(api, admin, clock):
    def merge(source, target):
        write_backup(source.store, file := io.BytesIO())
        load_backup(target.store, io.BytesIO(file.getvalue()), merge=True)

    viewer = bearing(admin, "viewer")
    with MemoryGate(clock=clock) as copy:
        merge(api.gate, copy)
        TestClient(admin_app(copy, TOKEN)).post(
            "/api/tokens/revoke", json={"name": "viewer"}, headers=AUTHORIZED
        )
        merge(copy, api.gate)
    assert admin.get("/api/me", headers=viewer).status_code == 401
