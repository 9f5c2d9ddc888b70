"""`on_store_down = "local"` on two gateway processes, while a real Redis is away."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.faults import rig as rigs
from tests.support.processes import eventually, redis_server


@contextmanager
def stopped(server):
    server.process.terminate()
    server.process.wait()
    yield
    server.start()


@pytest.mark.parametrize("outage", [stopped, pytest.param(lambda server: server.frozen(), id="frozen")])
def test_use_during_an_outage_arrives_exactly_once(tmp_path, monkeypatch, outage):
    monkeypatch.setattr(rigs, "POLICY", 'on_store_down = "local"\n' + rigs.POLICY)
    with (
        redis_server(tmp_path) as server,
        rigs.Rig(tmp_path, server.url) as rig,
        ThreadPoolExecutor(4) as threads,
    ):
        secrets = {}
        for plan in ("default", "spent"):
            secrets[plan] = rig.gate.keys.create(rig.gate.accounts.create(plan, plan).name).secret
            assert rig.statuses("POST /work", secrets[plan]) == [200, 200]
        answers, done = [], []

        def keep_calling(port):
            while not done and len(answers) < 20_000:
                answers.append(rigs.call(port, "POST /work", secrets["default"]))
                time.sleep(0.01)

        def wait_for_more():
            since = time.time()
            for port in rig.ports:
                eventually(
                    lambda port=port: sum(each.port == port and each.sent_at > since for each in answers) > 30
                )

        callers = [threads.submit(keep_calling, port) for port in rig.ports * 2]
        try:
            wait_for_more()
            with outage(server):
                wait_for_more()
                assert rig.statuses("POST /work", secrets["default"], "idempotent") == [503, 503]
                assert rig.statuses("GET /ready") == [200, 200]
                admitted = [status for _ in range(9) for status in rig.statuses("POST /x", secrets["spent"])]
                assert 6 <= admitted.count(200) <= 12  # each worker's own three, twice if the hour turns
            eventually(lambda: rig.statuses("POST /x", "never-issued") == [401, 401], "the outage to end")
            wait_for_more()
        finally:
            done.append(True)
        assert [each.result() for each in callers] == [None] * 4
        assert {each.status for each in answers} == {200}
        assert {len(rig.upstream.runs[each.id]) for each in answers} == {1}
        eventually(lambda: rig.gate.usage("default").quotas[0].month == len(answers) + 2, "the exact use")
