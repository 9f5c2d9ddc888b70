"""`comporta serve --admin-port` and `comporta demo`, as real processes."""

import json
import re
import signal

import httpx
import pytest

from tests.admin.setting import AUTHORIZED, TOKEN
from tests.support.application import Application
from tests.support.edges import asgi_serving
from tests.support.processes import COMPORTA, Server, comporta_command, eventually, free_port, gateway_process


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "comporta.toml").write_text('[plans]\ndefault = "10/month"\n')
    return tmp_path / "comporta.toml"


@pytest.mark.parametrize(("workers", "store"), [(1, "memory://"), (2, None)])
def test_the_admin_port_manages_and_counts_every_worker(policy, cleanup, workers, store):
    port = free_port()
    upstream = cleanup.enter_context(asgi_serving(Application().asgi))
    options = "--admin-port", port, "--workers", workers
    gateway = gateway_process(policy, upstream, *options, store=store, env={"COMPORTA_ADMIN_TOKEN": TOKEN})
    cleanup.enter_context(gateway)
    admin = cleanup.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=AUTHORIZED))
    admin.post("/api/accounts", json={"name": "acme"})
    secret = admin.post("/api/account/keys?name=acme").json()["secret"]

    with httpx.Client(headers={"x-api-key": secret, "connection": "close"}, timeout=30) as caller:
        assert [caller.get(gateway.url).status_code for _ in range(14)] == [200] * 10 + [429] * 4
    expected = {
        'comporta_admitted_total{route="*"} 10.0',
        'comporta_refused_total{cause="account_limit",route="*",stage="admission",status="429"} 4.0',
    }
    eventually(lambda: expected <= set(admin.get("/metrics").text.splitlines()), "the metrics")

    policy.write_text('[plans]\ndefault = "10/month"\nnew = "5/second"\n')
    eventually(lambda: len(admin.get("/api/plans").json()["plans"]) == 2, "the new plan")
    gateway.process.send_signal(signal.SIGTERM)
    gateway.process.wait(30)
    log = gateway.log.read_text()
    lines = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    assert [(line["account"], line["status"]) for line in lines] == [("acme", 429)] * 4
    assert not re.search(f"{secret}|{TOKEN}|Traceback", log)


def test_the_admin_port_does_not_open_without_a_token(policy):
    words = "serve", "--policy", policy, "--upstream", "http://127.0.0.1:1", "--port", free_port()
    done = comporta_command(*words, "--admin-port", free_port(), check=False)
    assert done.returncode == 1
    assert done.stderr.startswith("comporta: The admin API needs a token")


@pytest.mark.parametrize("contract", ["signatures", "fiscal"])
def test_the_demo_links_to_a_console_with_sample_traffic(tmp_path, contract):
    port, admin_port = free_port(), free_port()
    command = [*COMPORTA, "demo", contract, "--traffic", "--port", port, "--admin-port", admin_port]
    with Server(command, port, tmp_path / "demo.log") as demo:
        link = eventually(lambda: re.search(rf"(\S+:{admin_port}/)#token=(\S+)\n", demo.log.read_text()))
        with httpx.Client(base_url=link[1], headers={"authorization": f"Bearer {link[2]}"}) as admin:
            assert eventually(
                lambda: sum(each["admitted"] for each in admin.get("api/traffic").json()["points"])
            )
        demo.process.send_signal(signal.SIGINT)
        assert demo.process.wait(30) == 0
