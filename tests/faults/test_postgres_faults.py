import time
from contextlib import ExitStack, contextmanager, suppress
from statistics import median

import psycopg
import pytest

from tests.faults.rig import Rig
from tests.faults.trial import Trial
from tests.faults.upstream import CuttingProxy
from tests.support.postgres import PgBouncer, Postgres
from tests.support.processes import eventually

OUR_BACKENDS = "FROM pg_stat_activity WHERE usename = 'api'"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with Postgres("max_connections=30") as running:
        yield running


@pytest.fixture(scope="module", params=["direct", pytest.param("pgbouncer", marks=slow)])
def rig(request, server, tmp_path_factory):
    with ExitStack() as stack:
        front = server if request.param == "direct" else stack.enter_context(PgBouncer(server))
        yield stack.enter_context(Rig(tmp_path_factory.mktemp("rig"), front.url))


def assert_refused_within_a_second(trial):
    trial.wait_for_refusals()
    statuses = [trial.rig.statuses(line) for line in ("POST /exempt", "GET /live", "GET /ready")]
    assert statuses == [[200, 200], [200, 200], [503, 503]]
    # The median, because a busy machine can delay any one of them.
    refused = [each for answers in trial.answers.values() for each in answers if each.status == 503]
    assert median(each.answered_at - each.sent_at for each in refused) < 1


def test_postgres_stopped(trial, server):
    with trial.fault():
        server.stop()
        try:
            assert_refused_within_a_second(trial)
        finally:
            server.start()


@slow
def test_postgres_frozen(trial, server):
    with trial.fault(), server.frozen():
        assert_refused_within_a_second(trial)


@slow
def test_postgres_crashed_and_restarted(trial, server):
    with trial.fault():
        flushed_at = time.time() - 0.6
        server.kill()
        trial.may_lose_writes_since(flushed_at, claims=False)
        server.start()


@slow
def test_postgres_read_only(trial, server):
    with trial.fault():
        server.configure("default_transaction_read_only", "on")
        try:
            assert_refused_within_a_second(trial)
        finally:
            server.configure("default_transaction_read_only", "off")


@contextmanager
def every_connection_taken(server):
    with server.connect() as admin, ExitStack() as taken:

        def ours_are_gone():
            ours = admin.execute(f"SELECT pg_terminate_backend(pid, 1000) {OUR_BACKENDS}").fetchall()
            with suppress(psycopg.OperationalError):
                for _ in range(30):
                    taken.enter_context(server.connect())
            return not ours

        eventually(ours_are_gone)
        yield


@slow
def test_postgres_out_of_connections(trial, server):
    with trial.fault(), every_connection_taken(server):
        assert_refused_within_a_second(trial)


@slow
def test_postgres_replies_cut(server, tmp_path, record_property):
    with CuttingProxy(server.port) as proxy:
        url = server.url.replace(str(server.port), str(proxy.port))
        with Rig(tmp_path, url) as rig:
            trial = Trial(rig, record_property)
            with trial.fault(), proxy.doing("cut"):
                trial.wait_for_refusals()


@slow
@pytest.mark.parametrize("synchronous", [False, True], ids=["asynchronous", "synchronous"])
def test_postgres_failover(synchronous, tmp_path, record_property):
    with Postgres() as primary, Postgres(standby_of=primary) as standby:
        if synchronous:
            primary.configure("synchronous_standby_names", "*")
        both = primary.url.replace(f":{primary.port}", f":{primary.port},127.0.0.1:{standby.port}")
        with Rig(tmp_path, both) as rig:
            trial = Trial(rig, record_property)
            with trial.fault(loses_outcomes=not synchronous):
                replicated_at = time.time()
                primary.sql("CREATE TABLE mark ()")
                eventually(lambda: standby.sql("SELECT to_regclass('mark')") != [(None,)])
                primary.kill()
                trial.may_lose_writes_since(replicated_at, claims=not synchronous)
                assert_refused_within_a_second(trial)
                standby.sql("SELECT pg_promote()")
