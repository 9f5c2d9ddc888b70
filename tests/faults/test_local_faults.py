"""Faults of the SQLite file, the workers, the upstream, the callers and the policy file."""

import socket
import sqlite3
import time
from contextlib import closing
from itertools import cycle

import psutil
import pytest

from tests.faults.rig import POLICY, call
from tests.faults.trial import BROKEN_CONNECTION, UNKNOWN
from tests.faults.upstream import reset
from tests.support.processes import eventually


@pytest.fixture
def rig(sqlite_rig):
    eventually(lambda: len(sqlite_rig.workers()) == 2, "both workers", within=60)
    return sqlite_rig


def another_writer(rig, timeout):
    return closing(sqlite3.connect(rig.gate.store.path, timeout=timeout, isolation_level=None))


def test_sqlite_locked(trial, rig):
    with trial.fault(), another_writer(rig, 30) as database:
        database.execute("BEGIN IMMEDIATE")
        trial.wait_for_refusals()
        assert rig.statuses("GET /live") + rig.statuses("GET /ready") == [200, 200, 503, 503]


def test_sqlite_disk_full(trial, rig):
    """A limit on the size of files makes each write fail, and needs no root."""
    limits = {process: process.rlimit(psutil.RLIMIT_FSIZE) for process in rig.processes()}
    with trial.fault():
        try:
            for process, (_, hard) in limits.items():
                process.rlimit(psutil.RLIMIT_FSIZE, (0, hard))
            trial.wait_for(503, trial.began_at)
            assert rig.statuses("GET /ready") == [503, 503]
        finally:
            for process, limit in limits.items():
                process.rlimit(psutil.RLIMIT_FSIZE, limit)


def test_worker_killed_in_mid_request(trial, rig, cleanup):
    with trial.fault(BROKEN_CONNECTION, loses_outcomes=True), rig.upstream.doing("hang"):
        cleanup.enter_context(begin(trial, "doomed", body=b"{}"))
        eventually(lambda: f"{trial.name}-doomed" in rig.upstream.runs)
        for worker in rig.workers():
            worker.kill()
    again = settled(trial, "doomed")
    assert ((again.status, again.code), again.id in rig.upstream.runs) == (UNKNOWN, False)


@pytest.mark.parametrize(("fault", "status"), [("hang", 504), ("reset", 502), ("garbage", 502)])
def test_upstream(trial, rig, fault, status):
    with trial.fault((502, "upstream_unavailable"), loses_outcomes=True), rig.upstream.doing(fault):
        trial.wait_for(status, trial.began_at, "brisk")


def begin(trial, name, *headers, body=b"", length=2, ending="\r\n\r\n"):
    """A connection on which some or all of a request has been sent."""
    lines = ["POST /work HTTP/1.1", "host: api.test", f"x-api-key: {trial.secrets['default']}", *headers]
    lines += [
        f"x-id: {trial.name}-{name}",
        f"idempotency-key: {trial.name}-{name}",
        f"content-length: {length}",
    ]
    connection = socket.create_connection(("127.0.0.1", trial.rig.ports[0]), timeout=30)
    connection.sendall(("\r\n".join(lines) + ending).encode() + body)
    return connection


def settled(trial, name):
    def final():
        answer = call(trial.rig.ports[1], "POST /work", trial.secrets["default"], f"{trial.name}-{name}")
        return answer.status not in (409, 503) and answer

    return eventually(final)


def test_callers_hang_up(trial, rig):
    with trial.fault(loses_outcomes=True):
        reset(begin(trial, "headers", ending=""))
        reset(begin(trial, "body", body=b"{"))
        reset(begin(trial, "long-body", body=b"x" * 300_000, length=900_000))
        with rig.upstream.doing("hang"):
            waiting = begin(trial, "waiting", body=b"{}")
            eventually(lambda: f"{trial.name}-waiting" in rig.upstream.runs)
            reset(waiting)
        reading = begin(trial, "reading", "x-size: 900000", body=b"{}")
        reading.recv(10)
        reset(reading)
    for stage in ("headers", "body", "long-body", "waiting", "reading"):
        again = settled(trial, stage)
        assert (f"{trial.name}-{stage}" in rig.upstream.runs) + (again.id in rig.upstream.runs) == 1, stage


def test_policy_reloaded_then_broken(trial, rig, cleanup):
    def write(text):
        rig.policy.with_suffix(".new").write_text(text)
        rig.policy.with_suffix(".new").replace(rig.policy)

    def logged(text):
        return [gateway.log.read_text().count(text) for gateway in rig.gateways]

    cleanup.callback(write, POLICY)
    with trial.fault():
        assert rig.statuses("POST /new") == [401, 401]
        write(POLICY + 'routes."POST /new".public = true')
        # Requests may all reach one worker, so only the log shows that each has the new policy.
        eventually(lambda: logged("Reloaded the policy") == [len(rig.workers()), 1])
        assert rig.statuses("POST /new") == [200, 200]
        write(POLICY + 'plans.other = "1.200/minute"')
        eventually(lambda: all(logged("The running policy stays in force")))
        assert all(logged("plans.other"))
        assert rig.statuses("POST /new") == [200, 200]


@pytest.mark.slow
def test_worker_killed_in_mid_write(trial, rig):
    def caught_writing():
        worker = next(workers)
        worker.suspend()
        try:
            database.execute("BEGIN IMMEDIATE").execute("ROLLBACK")
        except sqlite3.OperationalError:
            return worker
        return worker.resume()

    with trial.fault(BROKEN_CONNECTION, loses_outcomes=True), another_writer(rig, 0.5) as database:
        workers = cycle(rig.workers())
        writer = eventually(caught_writing, "a worker that holds the write lock", within=90)
        trial.began_at = time.time()
        writer.kill()
    with another_writer(rig, 30) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
