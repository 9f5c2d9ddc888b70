import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from comporta import Gate, StoreUnavailable
from comporta.engine.request import Request
from comporta.flow import run
from comporta.monitoring import ledger, nearest, tally
from comporta.monitoring.history import SPANS, read_history
from comporta.monitoring.prometheus import exposition
from comporta.operations import PARTITION_LENGTH, SHARED
from comporta.testing import MemoryGate

ROOMY = {"origin": {"limit": "1000000/minute"}, "plans": {"default": "1000000/minute"}}


def admit(gate, account="acme", path="/", peer="192.0.2.1"):
    request = Request("GET", path, None, b"", [], peer)
    return run(gate.engine.admit(request, lambda _: account), gate.store)


def samples(gate):
    families = text_string_to_metric_families(exposition(gate.store, gate.policy).decode())
    return {
        " ".join([sample.name.removeprefix("comporta_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def history(gate, span="1h", account=None):
    subject = run(gate.principal(account), gate.store).subject if account else ""
    points = read_history(gate.store, SPANS[span], subject).values()
    return [{name: count for name, count in each.items() if count} for each in points if any(each.values())]


def a_second_passes(clock, *gates):
    clock.advance(1)
    for gate in gates:
        gate.housekeeper.run_now()


def test_each_request_is_counted_by_its_route_and_outcome(start_on_edge, clock):
    api = start_on_edge(
        """
        plans.default = "3/minute"
        routes."GET /items/{id}".limits.trial = { limit = "1/minute", shadow = true }
        routes."POST /search".batch = { max_items = 1 }
        routes."GET /alive".exempt = true
        """
    )
    assert api.call("POST /search", json=[1, 2]).status_code == 413
    assert api.statuses(3, "GET /items/7") == [200, 200, 429]
    api.call("GET /chosen/by/a/caller", secret=None)
    api.call("GET /alive")
    a_second_passes(clock, api.gate)
    assert samples(api.gate) == {
        "store_up": 1,
        "admitted_total *": 0,
        "admitted_total GET /items/{id}": 2,
        "admitted_total POST /search": 1,
        "refused_total account_limit GET /items/{id} admission 429": 1,
        "refused_total batch_too_large POST /search late 413": 1,
        "refused_total unauthenticated * admission 401": 1,
        "shadowed_total trial GET /items/{id}": 1,
    }
    for span in SPANS:
        assert history(api.gate, span) == [{"admitted": 2, "limited": 1, "refused": 2}]
    for span in ("1h", "30d"):
        assert history(api.gate, span, "acme") == [{"admitted": 2, "limited": 1, "refused": 1}]


def test_workers_and_threads_add_up(store_url, clock, cleanup):
    first = cleanup.enter_context(Gate(ROOMY, store=store_url, clock=clock))
    gates = [first, Gate(ROOMY, store=first.store)]
    cleanup.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(1e-5)

    def work(number):
        admit(gates[number % 2])
        if number % 25 == 0:
            gates[number % 2].monitor.flush()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(600)))
    a_second_passes(clock, *gates)
    assert samples(first)["admitted_total *"] == 600


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_counts_its_own_requests_only(tmp_path, clock):
    with Gate(ROOMY, store=f"sqlite:///{tmp_path}/store.db", clock=clock) as gate:
        admit(gate)
        if not (child := os.fork()):
            try:
                for _ in range(10):
                    admit(gate)
                gate.monitor.flush()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        gate.monitor.flush()
        assert samples(gate)["admitted_total *"] == 11


def test_a_worker_that_stops_leaves_its_counts():
    with MemoryGate() as gate:
        gate.housekeeper.start()
        admit(gate)
    assert samples(gate)["admitted_total *"] == 1


def test_an_outage_is_counted_afterwards_in_the_minutes_that_it_took():
    gate = MemoryGate()
    with gate.outage():
        for count in (3, 2):
            assert [admit(gate).answer.status for _ in range(count)] == [503] * count
            a_second_passes(gate.clock, gate)
            gate.clock.advance(60)
        assert samples(gate) == {"store_up": 0}
    a_second_passes(gate.clock, gate)
    assert samples(gate)["refused_total store_unavailable * admission 503"] == 5
    assert history(gate) == [{"failed": 3}, {"failed": 2}]


def test_a_flush_whose_reply_is_lost_counts_once(store_url, clock, monkeypatch):
    with Gate(ROOMY, store=store_url, clock=clock) as gate:
        apply = gate.store.apply

        def lose_the_reply(change):
            apply(change)
            raise StoreUnavailable

        for _ in range(3):
            admit(gate)
            with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
                patch.setattr(gate.store, "apply", lose_the_reply)
                gate.monitor.flush()
        gate.monitor.flush()
        assert samples(gate)["admitted_total *"] == 3
        assert history(gate) == [{"admitted": 3}]


def test_a_crowd_of_accounts_takes_bounded_memory_and_bounded_flushes(monkeypatch):
    monkeypatch.setattr(tally, "MAX_WAITING_ACCOUNTS", 500)
    gate = MemoryGate(ROOMY | {"plans": {"default": "1/hour"}}, identify=lambda _: None)
    for number in range(1000):
        admit(gate, f"account {number}")
    before = len(list(gate.store.dump()))
    a_second_passes(gate.clock, gate)
    assert len(list(gate.store.dump())) - before < 2 * ledger.ACCOUNTS_PER_FLUSH + 10
    assert history(gate) == [{"admitted": 1000}]
    assert len(nearest.read_candidates(gate.store)[1]) == nearest.MAX_CANDIDATES
    for _ in range(10):
        a_second_passes(gate.clock, gate)
    assert history(gate, account="account 499") == [{"admitted": 1}]
    assert history(gate, account="account 500") == []


def test_a_flood_leaves_nothing_for_each_origin_and_history_expires():
    gate = MemoryGate()
    for number in range(1000):
        admit(gate, None, f"/{number}", f"2001:db8:{number:x}::1")
    a_second_passes(gate.clock, gate)
    gate.clock.advance(31 * 86400)
    gate.housekeeper.run_now()
    assert len(list(gate.store.dump())) == 2  # the total, and its name in the index
    assert samples(gate)["refused_total unauthenticated * admission 401"] == 1000


def test_a_flush_stays_in_one_partition_so_that_a_cluster_takes_it_whole():
    gate = MemoryGate({"plans": {"default": "1/minute"}})
    for name in ("one", "one", "two/{2}"):
        admit(gate, name)
    before = {each.name for each in gate.store.dump()}
    gate.monitor.flush()
    written = {each.name for each in gate.store.dump()} - before
    assert {name[:PARTITION_LENGTH] for name in written} == {SHARED}


def test_workers_share_the_list_of_nearest_accounts(clock):
    first = MemoryGate({"plans": {"default": "2/minute"}}, clock=clock)
    second = Gate(first.policy, store=first.store)
    admit(first, "one")
    admit(second, "two")
    a_second_passes(clock, first, second)
    assert {each.caller.account for each in nearest.read_candidates(first.store)[1].values()} == {
        "one",
        "two",
    }
    clock.advance(61)
    assert nearest.read_candidates(first.store)[1] == {}
