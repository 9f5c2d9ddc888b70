import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from comporta import Gate, NotFound
from comporta.cli import main
from comporta.monitoring import counts
from comporta.monitoring import why as asking
from comporta.monitoring.refusal_history import BY_HOUR, BY_MINUTE
from comporta.stores.operations import Put
from comporta.testing import MemoryGate
from tests.monitoring.support import a_second_passes, admit, history, rows, samples
from tests.support.application import Application
from tests.support.edges import asgi_serving, code
from tests.support.processes import eventually, gateway_process

POLICY = """
origin = { limit = "12/minute" }
plans.default = "5/minute"
sandbox.divide_by = 5
routes."GET /search".limits.searches = "2/minute"
routes."GET /search".limits.trial = { limit = "1/minute", shadow = true }
routes."GET /private".scope = "private"
"""


def test_each_refusal_goes_to_its_account_or_its_origin(make_api, store_url, clock):
    api = make_api(POLICY, "asgi", store_url)
    began_at = clock()
    assert api.statuses(4, "GET /search") == [200, 200, 429, 429]
    assert api.call("GET /private").status_code == 403
    assert api.statuses(5, "GET /other") == [200, 200, 429, 429, 429]
    assert api.statuses(2, "GET /search", secret="wrong") == [401, 401]
    assert api.statuses(3, "GET /other") == [429] * 3
    clock.advance(180)
    api.statuses(6, "GET /other")
    why = api.gate.why("acme")
    assert rows(why) == [
        ("default", "*", "rate_limit_exceeded", 4),
        ("searches", "GET /search", "rate_limit_exceeded", 2),
        (None, "GET /private", "insufficient_scope", 1),
        ("trial", "GET /search", "rate_limit_exceeded", 1),
    ]
    assert [each.shadow for each in why.refusals] == [False, False, False, True]
    assert (why.refusals[0].first_at, why.refusals[0].last_at, why.complete) == (
        began_at,
        began_at + 180,
        True,
    )
    assert rows(api.gate.why(" ::ffff:127.0.0.1 ")) == [
        ("origin", "*", "rate_limit_exceeded", 3),
        (None, "GET /search", "unauthenticated", 2),
    ]
    most = api.gate.why(limit=2).refusals
    assert [(each.account, each.origin, each.count) for each in most] == [
        ("acme", None, 4),
        (None, "127.0.0.1", 3),
    ]
    clock.advance(3600 - 120)
    assert rows(api.gate.why("acme")) == [("default", "*", "rate_limit_exceeded", 1)]


def test_names_are_kept_apart_and_shown_whole():
    gate = MemoryGate({"plans": {"default": "1/minute"}})
    names = ["a", "a:live:", 'a\n"b', "Açaí/%41", "192.0.2.9"]
    for count, name in enumerate(names, 2):
        for _ in range(count):
            admit(gate, name)
    admit(gate, None, peer="2001:db8:0:7::1")
    for count, name in enumerate(names, 1):
        assert [(each.account, each.count) for each in gate.why(name).refusals] == [(name, count)]
    for spelling in ("2001:DB8:0:7::ff", "2001:db8:0:7::/64", "2001:db8:0:7::1/128"):
        assert [each.origin for each in gate.why(spelling).refusals] == ["2001:db8:0:7::/64"]
    assert gate.why("2001:db8:0:8::1").refusals == []
    for unknown in ("nobody", "\n", "192.0.2.0/24"):
        with pytest.raises(NotFound):
            gate.why(unknown)


def test_a_refusal_carries_an_id_that_leads_back_to_it(start_on_edge):
    api = start_on_edge('plans.default = "1/minute"')
    assert "x-request-id" not in api.call("GET /").headers
    given = ["ticket-42", "", "two words", "x" * 129, '"\\', "--json"]
    ids = [api.call("GET /", {"x-request-id": each}).headers["x-request-id"] for each in given]
    assert ids[0] == "ticket-42"
    assert all(re.fullmatch("[0-9a-f]{24}", each) for each in ids[1:])
    for each in ids:
        (found,) = api.gate.why(each).refusals
        assert (found.account, found.origin, found.limit, found.count) == ("acme", "127.0.0.1", "default", 1)


def test_a_flood_stays_within_its_bounds_and_hides_neither_an_account_nor_a_loud_origin():
    gate = MemoryGate({"plans": {"default": "1/minute"}})
    admit(gate)
    for second in range(2):
        for number in range(3000):
            admit(gate, None, peer=f"10.{second}.{number >> 8}.{number & 255}")
        for _ in range(5):
            admit(gate, None, peer="198.51.100.1")
        for _ in range(2 * counts.IDS_PER_CALLER):
            admit(gate, "loud")
        request_id = dict(admit(gate).answer.headers)[b"x-request-id"].decode()
        a_second_passes(gate.clock, gate)
    assert rows(gate.why("acme")) == [("default", "*", "rate_limit_exceeded", 2)]
    assert gate.why(request_id).refusals[0].account == "acme"
    loud = gate.why("198.51.100.1")
    assert (loud.refusals[0].count, loud.complete) == (10, False)
    records = [each for each in gate.store.dump() if isinstance(each, Put) and "origin_refusals" in each.name]
    for table in (BY_MINUTE.of_origins, BY_HOUR.of_origins):
        stored = [each.value for each in records if f"refusals:{table.resolution.seconds}:" in each.name]
        assert max(map(len, stored)) <= table.max_bytes
        assert sum(sum(json.loads(each).values()) for each in stored) == 6010


def test_the_command(tmp_path, capsys):
    (policy := tmp_path / "comporta.toml").write_text('plans.default = "1/day"')
    with Gate.from_file(policy) as gate:
        for _ in range(3):
            admit(gate, "a\x1b[2J")
        gate.monitor.flush()

    def printed(*words):
        main(["--policy", str(policy), "why", *words])
        return capsys.readouterr()

    (row,) = json.loads(printed("a\x1b[2J", "--json").out)
    assert [row[name] for name in ("limit", "route", "code", "count")] == [
        "default",
        "*",
        "rate_limit_exceeded",
        2,
    ]
    assert printed().out.splitlines()[1].split()[:5] == [
        r"'a\x1b[2J'",
        "default",
        "*",
        "rate_limit_exceeded",
        "2",
    ]
    assert printed("192.0.2.1").err.startswith("No refusals")
    assert printed("192.0.2.1", "--json").out == "[]\n"
    with pytest.raises(SystemExit, match="not an account or an address"):
        printed("nobody")


@pytest.mark.parametrize("kind", ["sqlite", "redis", pytest.param("postgres", marks=pytest.mark.slow)])
def test_two_workers_give_the_known_counts_everywhere_and_both_follow_a_block(tmp_path, empty_store, kind):
    (policy := tmp_path / "comporta.toml").write_text(
        """
        origin = { limit = "100/day", trusted_proxies = ["127.0.0.1"], unlimited = ["192.0.2.200"] }
        plans.default = "20/day"
        routes."GET /search".limits.searches = "5/day"
        routes."GET /search".limits.trial = { limit = "2/day", shadow = true }
        routes."POST /batch".batch = { max_items = 1 }
        """
    )
    store, quiet = empty_store(kind), [f"quiet {number}" for number in range(15)]
    with Gate.from_file(policy, store=store) as gate, asgi_serving(Application().asgi) as upstream:
        secrets = {
            name: gate.keys.create(gate.accounts.create(name).name).secret for name in ["loud", *quiet]
        }
        load = [("loud", "GET /", "192.0.2.1")] * 90 + [(None, "GET /", "198.51.100.1")] * 130
        for number, name in enumerate(quiet):
            load += [(name, line, f"203.0.113.{number}") for line in ["GET /search"] * 6 + ["POST /batch"]]
        with (
            gateway_process(policy, upstream, "--workers", 2, store=store) as gateway,
            httpx.Client(base_url=gateway.url, headers={"connection": "close"}, trust_env=False) as client,
            ThreadPoolExecutor(8) as threads,
        ):

            def call(request):
                account, line, address = request
                headers = {"x-api-key": secrets.get(account, "wrong"), "x-forwarded-for": address}
                return client.request(*line.split(), headers=headers, json=[1, 2] if "POST" in line else None)

            assert Counter(each.status_code for each in threads.map(call, load)) == {
                200: 95,
                429: 115,
                401: 100,
                413: 15,
            }
            gate.blocks.add("192.0.2.0/24")
            blocked = [("loud", "GET /", "192.0.2.200")] * 16
            seen = Counter()

            def charted(account=None):
                return sum(map(Counter, history(gate, "1h", account)), Counter())

            def counted():
                refused = sum(each.count for each in gate.why().refusals if not each.shadow)
                return refused + charted()["admitted"]

            def all_are_blocked():
                seen.update(codes := [code(each) for each in threads.map(call, blocked)])
                return set(codes) == {"address_not_allowed"}

            eventually(all_are_blocked)
            eventually(lambda: counted() == len(load) + seen.total(), "the running workers' counts")
            gateway.process.terminate()  # so that a flush which has begun is not cut short
            gateway.process.wait(30)
        late, denied = seen["rate_limit_exceeded"], seen["address_not_allowed"]
        assert rows(gate.why("loud")) == [("default", "*", "rate_limit_exceeded", 70 + late)]
        assert ("block", "*", "address_not_allowed", denied) in rows(gate.why("192.0.2.200"))
        assert rows(gate.why("198.51.100.1")) == [
            (None, "*", "unauthenticated", 100),
            ("origin", "*", "rate_limit_exceeded", 30),
        ]
        for name in quiet:
            assert set(rows(gate.why(name))) == {
                ("trial", "GET /search", "rate_limit_exceeded", 3),
                ("searches", "GET /search", "rate_limit_exceeded", 1),
                (None, "POST /batch", "batch_too_large", 1),
            }
            assert charted(name) == {"admitted": 5, "limited": 1, "refused": 1}
        for asked in ("", "loud", "198.51.100.1", *quiet):
            assert rows(asking.why(gate.store, gate.policy, asked, span="7d")) == rows(gate.why(asked))
        assert charted() == {"admitted": 95, "limited": 115 + late, "refused": 115 + denied}
        assert {name: count for name, count in samples(gate).items() if "total" in name} == {
            "admitted_total *": 20,
            "admitted_total GET /search": 75,
            "admitted_total POST /batch": 15,
            "refused_total account_limit * admission 429": 70 + late,
            "refused_total batch_too_large POST /batch late 413": 15,
            "refused_total origin_denied * admission 403": denied,
            "refused_total origin_limit * admission 429": 30,
            "refused_total route_limit GET /search admission 429": 15,
            "refused_total unauthenticated * admission 401": 100,
            "shadowed_total trial GET /search": 45,
        }


def test_a_shadow_limit_on_a_plain_call_is_found_by_its_subject(make_api):
    gate = make_api('limits.sms = { limit = "1/minute", shadow = true }').gate
    assert all(gate.take("sms", subject) for subject in ["ana@example.com"] * 3 + ["acme"] * 2)
    assert gate.peek("sms", "acme")

    def found(asked):
        return [
            (each.limit, each.route, each.shadow, each.count, each.origin)
            for each in gate.why(asked).refusals
        ]

    assert found("ana@example.com") == [("sms", "plain call", True, 2, None)]
    assert found("acme") == [("sms", "plain call", True, 1, None)]
    assert found("") == found("ana@example.com") + found("acme")
