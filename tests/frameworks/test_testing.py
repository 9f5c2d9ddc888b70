"""`comporta.testing`, as an application's own tests would use it."""

import asyncio

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from flask import Flask, request

from comporta import StoreUnavailable, asgi, caller_of, wsgi
from comporta.testing import FakeClock, MemoryGate
from tests.support.processes import FISCAL, SIGNATURES


def test_a_429_and_an_outage_with_no_sleep(monkeypatch, tmp_path):
    monkeypatch.setenv("COMPORTA_STORE", f"sqlite:///{tmp_path}/real.db")
    gate = MemoryGate(SIGNATURES)
    client = TestClient(asgi.GateMiddleware(FastAPI(), gate=gate), headers={"x-api-key": gate.api_key()})
    assert [client.get("/x").status_code for _ in range(31)] == [404] * 30 + [429]
    gate.clock.advance(int(client.get("/x").headers["retry-after"]))
    with gate.outage():
        assert client.get("/x").status_code == 503
    assert client.get("/x").status_code == 404
    assert list(tmp_path.iterdir()) == []


def test_flasks_test_client_passes_through_the_gate():
    app, gate = Flask(__name__), MemoryGate(FISCAL)
    app.wsgi_app = wsgi.GateMiddleware(app.wsgi_app, gate=gate)
    app.post("/v1/empresas")(lambda: caller_of(request).environment)
    headers = {"x-api-key": gate.api_key(sandbox=True)}
    responses = [app.test_client().post("/v1/empresas", headers=headers) for _ in range(6)]
    assert [each.status_code for each in responses] == [200] * 5 + [429]
    assert responses[0].text == "sandbox"


def test_what_an_outage_left_unsettled_is_settled_as_it_ends():
    api, gate = FastAPI(), MemoryGate(FISCAL)
    outage = gate.outage()
    api.post("/v1/empresas")(lambda: outage.__enter__())
    client = TestClient(asgi.GateMiddleware(api, gate=gate), headers={"x-api-key": gate.api_key()})
    assert client.post("/v1/empresas").status_code == 200
    outage.__exit__(None, None, None)
    assert gate.usage("test").quotas[0].day == 1


def test_an_api_key_moves_its_account_only_if_a_plan_is_named():
    gate = MemoryGate(SIGNATURES)
    plans = []
    for options in ({}, {"plan": "business"}, {}):
        gate.api_key("acme", **options)
        plans.append(gate.accounts.get("acme").plan)
    assert plans == ["default", "business", "business"]


def test_waiting_for_a_turn_moves_the_clock():
    gate = MemoryGate()
    started_at = gate.clock()
    assert gate.wait("1/hour") and gate.wait("1/hour") and asyncio.run(gate.aio.wait("1/hour"))
    assert not gate.wait("1/hour", timeout=10)
    assert gate.clock() - started_at == 7200
    with gate.outage(), pytest.raises(StoreUnavailable):
        gate.wait("1/hour")


def test_a_time_needs_its_offset():
    assert FakeClock("1970-01-01T00:00:00-03:00")() == 3 * 3600
    with pytest.raises(ValueError, match="offset"):
        FakeClock("2030-01-15T12:00:00")
