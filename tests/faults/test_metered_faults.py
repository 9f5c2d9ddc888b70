"""What is billed under metered load, against what the upstream says that it did."""

import json
import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from comporta.cli import main
from tests.faults import rig as rigs
from tests.faults import upstream
from tests.faults.rig import Rig, call
from tests.support.processes import eventually, redis_server

pytestmark = pytest.mark.slow

METERED = """
quotas.tokens = { limit = "1000000000/month", unit = "tokens" }
plans.metered = { limit = "1000000/minute", limits.tpm = { limit = "1000000000/minute", unit = "tokens" } }
[routes."POST /chat".costs.tokens]
reserve = { field = "max_tokens", default = 1000, per_byte = 0.5 }
settle = "openai"
"""
CALLERS, MOST_REQUESTS = 6, 2000


class Model(upstream._Work):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        tokens = random.Random(self.headers["x-id"]).randrange(2, 3000)
        self.server.runs.setdefault(self.headers["x-id"], []).append(tokens)
        time.sleep(0.03)  # so that a fault finds requests in flight
        body = json.dumps({"usage": {"total_tokens": tokens}}).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.fixture(scope="module")
def rig(server, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rigs, "POLICY", rigs.POLICY + METERED)
        running = Rig(tmp_path_factory.mktemp("rig"), server.url, workers=2).__enter__()
    running.upstream.RequestHandlerClass, running.store_url = Model, server.url
    yield running
    running.close()


class Load:
    """Each caller has an account of its own, so that few lost outcomes share a statement."""

    def __init__(self, rig, capsys):
        self.rig, self._capsys, self.answers = rig, capsys, {}
        names = [uuid.uuid4().hex[:12] for _ in range(CALLERS)]
        self._secrets = {name: self._secret(name) for name in names}

    def _secret(self, name):
        self.answers[name] = []
        self.rig.gate.accounts.create(name, "metered")
        return self.rig.gate.keys.create(name).secret

    def wait_for(self, status, count=CALLERS * 3):
        since = time.time()

        def seen():
            answers = (each for mine in self.answers.values() for each in list(mine))
            return sum(each.status == status and each.answered_at > since for each in answers) >= count

        eventually(seen, f"{count} answers of {status}", within=60)

    @contextmanager
    def running(self):
        stopped = threading.Event()

        def keep_calling(number, name):
            for _ in range(MOST_REQUESTS):
                self.answers[name].append(call(self.rig.ports[number % 2], "POST /chat", self._secrets[name]))
                if stopped.wait(0.005):
                    return

        with ThreadPoolExecutor(CALLERS) as threads:
            callers = [threads.submit(keep_calling, *each) for each in enumerate(self._secrets)]
            try:
                self.wait_for(200)
                yield
                self.wait_for(200)
            finally:
                stopped.set()
        for caller in callers:
            caller.result()

    def billed(self, name):
        self._capsys.readouterr()
        main(["statement", name, "--json", "--policy", str(self.rig.policy), "--store", self.rig.store_url])
        return next(
            row["used"] for row in json.loads(self._capsys.readouterr().out) if row["quota"] == "tokens"
        )

    def possible_totals(self, name):
        """A request whose worker died may have been settled. Otherwise it costs nothing."""
        totals = {0}
        for answer in self.answers[name]:
            runs = self.rig.upstream.runs.get(answer.id, [])
            assert len(runs) <= (answer.status != 503), answer
            costs = {sum(runs)} if answer.status in (200, 503) else {0, *runs}
            totals = {total + cost for total in totals for cost in costs}
        return totals

    def check(self):
        for name in self.answers:
            possible = self.possible_totals(name)
            with suppress(AssertionError):
                eventually(lambda name=name, possible=possible: self.billed(name) in possible, within=15)
            assert self.billed(name) in possible

    def statuses(self):
        return {each.status for mine in self.answers.values() for each in mine}


def test_a_frozen_store_bills_exactly_what_the_upstream_did(rig, server, capsys):
    load = Load(rig, capsys)
    with load.running():
        for _ in range(3):
            with server.frozen():
                load.wait_for(503, CALLERS)
            load.wait_for(200)
    assert load.statuses() == {200, 503}
    load.check()


def test_killed_workers_bill_no_reservation(rig, capsys):
    load = Load(rig, capsys)
    with load.running():
        for _ in range(2):
            for worker in eventually(lambda: len(found := rig.workers()) == 2 and found):
                worker.kill()
            eventually(lambda: call(rig.ports[0], "GET /ready").status == 200, "new workers", within=60)
            load.wait_for(200)
    assert None in load.statuses()
    load.check()
