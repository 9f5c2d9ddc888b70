import json
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from comporta import Gate
from comporta.alerts.delivery import RECLAIM_AFTER, RETRY_AFTER
from comporta.alerts.outbox import KEPT_FOR, Delivery
from comporta.cli import main
from comporta.errors import PolicyError
from comporta.policy import Policy
from tests.support.edges import as_policy
from tests.support.processes import eventually, gateway_process

QUOTA = """
[sandbox]
divide_by = 5
[quotas]
reports = "5/day"
[routes."POST /reports"]
quotas = ["reports"]
"""


def sent(gate, receiver):
    gate.alerts.run_now()
    return [event["threshold"] for event in receiver.events()]


def delivery(gate, endpoint="ops"):
    (event,) = gate.alerts.outbox.recent()
    return event.deliveries[endpoint]


def queue(gate, *endpoints):
    gate.alerts.outbox.add("evt_1", json.dumps({"data": {"threshold": 80}}), endpoints or ["ops"])


@pytest.fixture
def open_gate(cleanup, clock):
    return lambda policy, store="memory://": cleanup.enter_context(
        Gate(as_policy(policy), store=store, clock=clock)
    )


def test_one_event_for_each_threshold_environment_and_period(make_api, store_url, receiver):
    api = make_api(QUOTA + receiver.endpoint(), "asgi", store_url)
    api.statuses(3, "POST /reports")
    assert sent(api.gate, receiver) == []
    api.call("POST /reports")
    eventually(lambda: sent(api.gate, receiver))
    assert receiver.events() == [
        {
            "account": "acme",
            "plan": "default",
            "environment": "live",
            "quota": "reports",
            "period": "2030-01-15",
            "threshold": 80,
            "used": 4,
            "limit": 5,
            "resets_at": "2030-01-16T00:00:00+00:00",
        }
    ]
    assert api.statuses(3, "POST /reports") == [200, 429, 429]
    api.call("POST /reports", secret=api.gate.keys.create("acme", sandbox=True).secret)
    api.clock.advance(86400)
    api.statuses(4, "POST /reports")
    eventually(lambda: len(sent(api.gate, receiver)) >= 5)
    assert sorted(sent(api.gate, receiver)) == [80, 80, 80, 100, 100]
    assert len(set(receiver.ids())) == 5


@pytest.mark.parametrize(("status", "expected"), [("500", []), ("200", [80])])
def test_a_held_unit_counts_only_once_it_is_kept(make_api, receiver, status, expected):
    api = make_api(QUOTA + receiver.endpoint(), "asgi")
    with api.holding(1, "POST /reports", {"x-status": status}):
        api.app.wait_for_calls(1)
        api.statuses(3, "POST /reports")
        assert sent(api.gate, receiver) == []
    eventually(lambda: sent(api.gate, receiver) == expected)


def test_a_refusal_makes_up_for_events_that_were_never_queued(make_api, receiver):
    api = make_api(QUOTA, "asgi")
    api.statuses(5, "POST /reports")
    api.gate.reload(as_policy(QUOTA + receiver.endpoint()))
    assert api.call("POST /reports").status_code == 429
    assert sorted(sent(api.gate, receiver)) == [80, 100]


def test_a_fleet_queues_and_sends_each_event_once(open_gate, redis_url, receiver):
    policy = '[quotas.bad]\nlimit = "10/day"\ncounts = ["bad"]\n' + receiver.endpoint()
    gates = [open_gate(policy, f"{redis_url}?prefix=alerts:") for _ in range(4)]
    gates[0].accounts.create("acme")

    def work(gate):
        for _ in range(3):
            gate.record_rejection("acme", "bad")
        gate.alerts.run_now()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, gates))
    for gate in gates:
        gate.alerts.run_now()
    assert sorted(sent(gates[0], receiver)) == [80, 100]


def test_retries_back_off_follow_no_redirect_and_end(open_gate, store_url, receiver, clock):
    gate, receiver.status = open_gate(receiver.endpoint(), store_url), 307
    queue(gate)
    for attempts, retry_after in enumerate(RETRY_AFTER, 1):
        assert len(sent(gate, receiver)) == attempts
        clock.advance(retry_after * 0.8)
        assert len(sent(gate, receiver)) == attempts
        clock.advance(retry_after * 0.21)
    gate.alerts.run_now()
    assert delivery(gate) == Delivery("failed", 11, None, "HTTP 307")
    receiver.status = 200
    gate.alerts.outbox.resend("evt_1", ["ops"])
    gate.alerts.run_now()
    assert (delivery(gate).state, receiver.ids()) == ("delivered", ["evt_1"] * 12)


def test_a_dead_workers_attempt_is_made_again(open_gate, receiver, clock):
    gate = open_gate(receiver.endpoint())
    queue(gate)
    waiting, claimed = delivery(gate), Delivery("pending", 1, clock() + RECLAIM_AFTER)
    assert [gate.alerts.outbox.move("evt_1", "ops", waiting, claimed) for _ in range(2)] == [True, False]
    assert sent(gate, receiver) == []
    clock.advance(RECLAIM_AFTER)
    assert sent(gate, receiver) == [80]


def test_old_events_expire(open_gate, store_url, receiver, clock):
    gate = open_gate(receiver.endpoint(), store_url)
    queue(gate)
    clock.advance(KEPT_FOR + 1)
    assert (sent(gate, receiver), list(gate.alerts.outbox.recent())) == ([], [])


def test_an_answer_that_trickles_is_cut_off(open_gate, receiver):
    gate = open_gate('[alerts]\ntimeout = "200ms"\n' + receiver.endpoint(path="/trickle"))
    queue(gate)
    gate.alerts.run_now()
    assert (delivery(gate).state, delivery(gate).result) == ("pending", "timeout")


def test_an_endpoint_that_hangs_holds_up_nothing_else(open_gate, receiver):
    gate = open_gate(
        '[alerts]\ntimeout = "60s"\n' + receiver.endpoint("slow", "/trickle") + receiver.endpoint()
    )
    queue(gate, "slow", "ops")
    gate.housekeeper.start()
    eventually(lambda: len(receiver.received) == 2 and delivery(gate).state == "delivered")
    gate.housekeeper.run_now()
    assert delivery(gate, "slow").result == ""


def test_two_secrets_both_sign(open_gate, receiver, monkeypatch):
    newer = "whsec_" + "bmV3" * 8
    monkeypatch.setenv("ALERTS_SECRET", f"{receiver.secret} {newer}")
    queue(gate := open_gate(receiver.endpoint()))
    assert sent(gate, receiver) == [80]
    assert receiver.events(newer) == receiver.events()


def test_what_is_missing_stops_a_start_or_a_reload(open_gate, receiver, monkeypatch):
    running = open_gate(QUOTA)
    monkeypatch.setenv("ALERTS_SECRET", "hunter2")
    with pytest.raises(PolicyError, match="ALERTS_SECRET holds no valid secret") as raised:
        running.reload(as_policy(receiver.endpoint()))
    assert "hunter2" not in str(raised.value)
    assert running.policy.quotas
    monkeypatch.delenv("ALERTS_SECRET")
    with pytest.raises(PolicyError, match="ALERTS_SECRET is not set"):
        open_gate(receiver.endpoint())
    monkeypatch.setitem(sys.modules, "standardwebhooks", None)
    with pytest.raises(PolicyError, match=r"comporta\[gateway\]"):
        open_gate(receiver.endpoint())


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({}, "endpoints"),
        ({"thresholds": [0.8]}, "thresholds"),
        ({"endpoints": {"a": {"url": "http://u:hunter2@127.0.0.1", "secret_env": "A"}}}, "endpoints.a.url"),
        (
            {"endpoints": {"a": {"url": "http://127.0.0.1", "secret_env": "hunter2"}}},
            "endpoints.a.secret_env",
        ),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is_repeated(settings, named):
    with pytest.raises(PolicyError, match=f"^alerts.{named}: (?!.*hunter2)"):
        as_policy({"alerts": settings})


def test_delivery_after_a_restart_and_the_commands(tmp_path, receiver, monkeypatch, capsys, servers):
    async def upstream(scope, receive, send):
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    def command(*words):
        main(["--policy", str(policy), *words])
        return capsys.readouterr().out

    policy = tmp_path / "comporta.toml"
    policy.write_text(
        QUOTA.replace("5/day", "1/month") + "[alerts]\nthresholds = 100\n" + receiver.endpoint()
    )
    with Gate(store="memory://") as unused:
        servers.mount("gateway", unused, upstream)
    gateway = gateway_process(policy, servers.urls["upstream"])
    monkeypatch.delenv("ALERTS_SECRET")  # the commands need none
    command("accounts", "create", "acme")
    headers = {"x-api-key": command("keys", "create", "acme").strip()}
    receiver.status = 503
    with gateway:
        assert httpx.post(f"{gateway.url}/reports", headers=headers, trust_env=False).status_code == 204
        eventually(lambda: "HTTP 503" in command("alerts", "list"))
    receiver.status = 200
    with gateway:
        eventually(lambda: "delivered" in command("alerts", "list"))
        assert [event["used"] for event in receiver.events()] == [1, 1]  # the library verifies both attempts
        (listed,) = json.loads(command("alerts", "list", "--json"))
        receiver.received.clear()
        command("alerts", "resend", listed["id"])
        eventually(receiver.ids)
    assert (receiver.ids(), receiver.events()) == ([listed["id"]], [listed["data"]])
    assert receiver.secret not in gateway.log.read_text()
    with pytest.raises(SystemExit, match="There is no alert"):
        command("alerts", "resend", "evt_0")


@pytest.mark.parametrize("remedy", ["resend", "new url"])
def test_an_endpoint_that_is_gone_is_left_alone_until_it_is_taken_up_again(
    open_gate, store_url, receiver, clock, remedy
):
    gate, body = open_gate(receiver.endpoint(), store_url), json.dumps({"data": {"threshold": 80}})
    receiver.status = 410
    for event_id in ("evt_1", "evt_2"):
        gate.alerts.outbox.add(event_id, body, ["ops"])
        gate.alerts.run_now()
        clock.advance(3600)
    assert receiver.ids() == ["evt_1"]
    results = [event.deliveries["ops"].result for event in gate.alerts.outbox.recent()]
    assert results == ["endpoint gone", "HTTP 410"]

    receiver.status = 204
    if remedy == "resend":
        gate.alerts.outbox.resend("evt_2", ["ops"])
    else:
        gate.reload(Policy.from_toml(receiver.endpoint(path="/moved")))
    gate.alerts.outbox.add("evt_3", body, ["ops"])
    gate.alerts.run_now()
    assert sorted(receiver.ids()) == ["evt_1", *["evt_2"] * (remedy == "resend"), "evt_3"]
