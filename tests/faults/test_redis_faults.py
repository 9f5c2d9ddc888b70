import pytest

from tests.faults.rig import Rig
from tests.faults.trial import Trial
from tests.faults.upstream import CuttingProxy
from tests.support.fleet import redis_client
from tests.support.processes import eventually, redis_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.fixture(scope="module")
def rig(server, tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig"), server.url) as running:
        yield running


def assert_only_what_needs_no_store_answers(trial):
    trial.wait_for_refusals()
    statuses = [trial.rig.statuses(line) for line in ("POST /exempt", "GET /live", "GET /ready")]
    assert statuses == [[200, 200], [200, 200], [503, 503]]


def test_redis_stopped(trial, server):
    with trial.fault():
        server.process.terminate()
        server.process.wait()
        try:
            assert_only_what_needs_no_store_answers(trial)
        finally:
            server.start()
    assert trial.rig.statuses("GET /ready") == [200, 200]


def test_redis_frozen(trial, server):
    with trial.fault(), server.frozen():
        assert_only_what_needs_no_store_answers(trial)


def test_redis_killed_and_restarted(trial, server):
    with trial.fault():
        server.kill()
        server.start()


def test_redis_scripts_flushed(trial, server):
    with trial.fault():
        redis_client(server).script_flush()


@pytest.mark.parametrize(
    ("cause", "cure"),
    [
        pytest.param("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", id="out of memory"),
        pytest.param("REPLICAOF 127.0.0.1 {port}", "REPLICAOF NO ONE", id="read-only"),
    ],
)
def test_redis_refuses_writes(trial, server, cause, cure):
    client = redis_client(server)
    with trial.fault():
        client.execute_command(*cause.format(port=server.port).split())  # its own replica never syncs
        try:
            assert_only_what_needs_no_store_answers(trial)
        finally:
            client.execute_command(*cure.split())


def test_redis_filled_by_a_neighbours_cache(tmp_path, record_property):
    options = ("--maxmemory", "12mb", "--maxmemory-policy", "volatile-ttl")  # what ends soonest goes first
    with redis_server(tmp_path, *options) as server, Rig(tmp_path, server.url) as rig:
        trial, neighbour = Trial(rig, record_property), redis_client(server)
        with trial.fault():
            # Counters and records only, since a lease that is released goes away by itself.
            spent = {entry.name for entry in rig.gate.store.dump() if "spent-" in entry.name}
            for number in range(3000):
                neighbour.set(f"cache:{number}", b"x" * 10_000, ex=500 * 86400)
            assert neighbour.info("stats")["evicted_keys"] > 1500
            assert neighbour.info("keyspace")["db0"]["expires"] == len(neighbour.keys("cache:*"))
            assert spent and spent <= {entry.name for entry in rig.gate.store.dump()}


def test_redis_replies_cut(server, tmp_path, record_property):
    with CuttingProxy(server.port) as proxy, Rig(tmp_path, f"redis://127.0.0.1:{proxy.port}") as rig:
        trial = Trial(rig, record_property)
        with trial.fault(), proxy.doing("cut"):
            enough = proxy.replies + 300
            eventually(lambda: proxy.replies > enough)
            trial.wait_for_refusals()
