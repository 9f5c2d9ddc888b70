"""Gateways of version 0.1.0 and of this one, with two workers each, on one store under load."""

import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from comporta import Gate
from tests.alerts.conftest import receiver  # noqa: F401
from tests.support.application import Application
from tests.support.edges import asgi_serving
from tests.support.processes import ROOT, eventually, free_port, gateway_process, is_listening

pytestmark = pytest.mark.slow

RELEASE = "91cc41d"
TOKEN = "the-admin-token-of-the-rolling-upgrade"
POLICY = """
origin.limit = "1000000/minute"
plans.default = "1000000/month"
quotas = { work = "300/month", orders = "9999/month", errors = { limit = "40/month", counts = ["bad"] } }
routes."POST /work".quotas = ["work"]
routes."POST /orders".quotas = ["orders"]
routes."POST /errors".quotas = ["errors"]
routes."GET /fixed".limits.own = "150/month"
routes."GET /sliding".limits.own = { limit = "150/24h", algorithm = "sliding" }
routes."GET /gcra".limits.own = { limit = "150/24h", algorithm = "gcra" }
routes."GET /slots".limits.own = { concurrency = 3 }
"""
PAGES = ["accounts", "audit", "nearest", "traffic", "account/usage?name=acme", "account/traffic?name=acme"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The environment in which `python -m comporta` is the release."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder / "src")}


@pytest.mark.parametrize("kind", ["redis", "sqlite"])
def test_both_versions_share_a_store(kind, released, empty_store, receiver, cleanup, tmp_path):  # noqa: F811
    store, app, policy = empty_store(kind), Application(), tmp_path / "comporta.toml"
    policy.write_text(POLICY + receiver.endpoint())

    def old_command(*words):
        command = [sys.executable, "-m", "comporta", *words, "--policy", policy, "--store", store]
        return subprocess.run(command, env=os.environ | released, capture_output=True, text=True)

    assert old_command("--version").returncode == 2  # the release had no such option
    old_command("accounts", "create", "acme").check_returncode()
    secret = old_command("keys", "create", "acme").stdout.strip()
    upstream, gateways, admins = cleanup.enter_context(asgi_serving(app.asgi)), [], []
    for version in (released, {}):
        options = "--workers", 2, "--admin-port", (port := free_port())
        env = version | {"COMPORTA_ADMIN_TOKEN": TOKEN}
        gateways.append(
            cleanup.enter_context(gateway_process(policy, upstream, *options, store=store, env=env))
        )
        eventually(lambda port=port: is_listening(port))
        admins.append(f"http://127.0.0.1:{port}")
    gate = cleanup.enter_context(Gate(policy, store=store, serving=False))
    client = cleanup.enter_context(httpx.Client(timeout=30, trust_env=False))
    threads, statuses = cleanup.enter_context(ThreadPoolExecutor(24)), []

    def call(number, line, headers=()):
        method, path = line.split()
        headers = {"x-api-key": secret, **dict(headers)}
        answer = client.request(method, gateways[number % 2].url + path, headers=headers)
        statuses.append(answer.status_code)
        return answer

    def load(count, line, headers=lambda _: {}):
        return list(threads.map(lambda number: call(number, line, headers(number)), range(count)))

    def counted(answers):
        return Counter(each.status_code for each in answers)

    def admin(url, path):
        return client.get(f"{url}/{path}", headers={"authorization": f"Bearer {TOKEN}"}).raise_for_status()

    for algorithm in ("fixed", "sliding", "gcra"):
        assert counted(load(300, f"GET /{algorithm}")) == {200: 150, 429: 150}
    assert counted(load(200, "POST /work", lambda _: {"x-status": "500"})) == {500: 200}
    assert counted(load(500, "POST /work")) == {200: 300, 429: 200}
    assert counted(load(200, "POST /errors", lambda _: {"x-status": "422", "x-code": "bad"}))[422] == 40

    def idempotency_key(number):
        return {"idempotency-key": str(number // 4)}

    racing, later = load(800, "POST /orders", idempotency_key), load(800, "POST /orders", idempotency_key)
    assert set(counted(racing)) == {200, 409}
    assert counted(later) == {200: 800}
    runs = [each.headers["idempotency-key"] for each in app.calls if each.target == "/orders"]
    assert len(runs) == len(set(runs)) == len({each.content for each in later}) == 200

    calls = len(app.calls)
    held = [threads.submit(call, number, "GET /slots", {"x-hold": "1"}) for number in range(3)]
    app.wait_for_calls(calls + 3)
    assert counted(load(20, "GET /slots")) == {429: 20}
    app.release()
    assert counted(each.result() for each in held) == {200: 3}
    assert {each.name: each.month for each in gate.usage("acme").quotas} == {
        "work": 300,
        "orders": 200,
        "errors": 40,
    }

    def requests_in_metrics(url):
        lines = admin(url, "metrics").text.splitlines()
        totals = [each for each in lines if each.startswith(("comporta_admitted_t", "comporta_refused_t"))]
        return sum(float(each.split()[-1]) for each in totals if 'stage="late"' not in each)

    def requests_in_history(url, path):
        points = admin(url, path).json()["points"]
        return sum(count for point in points for name, count in point.items() if name != "starts_at")

    for url in admins:
        eventually(lambda url=url: requests_in_metrics(url) == len(statuses), "the metrics")
        assert requests_in_history(url, "api/traffic") == len(statuses)
        assert all(admin(url, f"api/{page}").json() for page in PAGES)
    eventually(lambda: requests_in_history(admins[1], "api/account/traffic?name=acme") == len(statuses))
    eventually(lambda: len(receiver.events()) >= 4, "the alerts")
    alerts = sorted((each["quota"], each["threshold"]) for each in receiver.events())
    assert alerts == [("errors", 80), ("errors", 100), ("work", 80), ("work", 100)]

    old_command("keys", "revoke", secret).check_returncode()
    assert counted(load(8, "GET /")) == {401: 8}
    secret = gate.keys.create("acme").secret
    assert counted(load(8, "GET /")) == {200: 8}
    gate.accounts.set("acme", suspended=True)
    assert counted(load(8, "GET /")) == {403: 8}
    gate.accounts.set("acme", suspended=False)
    for gateway in gateways:
        assert "Traceback" not in gateway.log.read_text()

    gate.credits.add("acme", "work", 5)
    assert "has format 2" in old_command("usage", "acme").stderr
    assert call(1, "POST /work").status_code == 200
    eventually(lambda: call(0, "GET /").status_code == 503)
