"""Stores and backups of each format open whole, and a store is marked as soon as 0.1.0 would misread it."""

import io
import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from comporta import Caller, Gate
from comporta.backup import load_backup, write_backup
from comporta.stores.base import FORMAT_RECORD, FORMAT_VERSION
from comporta.testing import FakeClock
from tests.stores.full_sample import POLICY, SAMPLES, WRITTEN_AT, Site, observe
from tests.support.fleet import redis_client

each_format = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


def narrowed(now, then):
    """Without the members that later versions have added."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: narrowed(now[name], then[name]) for name in then if name in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(narrowed, now, then))
    return now


def assert_behaves_as_when_written(url, version):
    stored = json.loads((SAMPLES / f"full-{version}/seen.json").read_text())
    site = Site(url, FakeClock(WRITTEN_AT), stored["secrets"])
    with site.gate:
        assert narrowed(observe(site, version), stored["seen"]) == stored["seen"]
        assert format_of(site.gate.store) in (version, None)


def format_of(store):
    """Where version 0.1.0 looks for it."""
    if hasattr(store, "path"):
        with closing(sqlite3.connect(store.path)) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]
    return next(map(int, store.values([FORMAT_RECORD])), None)


@each_format
def test_a_sqlite_file(version, tmp_path):
    copy = shutil.copy(SAMPLES / f"full-{version}/store.sqlite", tmp_path)
    assert_behaves_as_when_written(f"sqlite:///{copy}", version)


@each_format
@pytest.mark.parametrize("eviction", ["noeviction", "volatile-lru"])
def test_a_redis(version, eviction, own_redis):
    with redis_client(own_redis) as client:
        client.config_set("maxmemory-policy", eviction)
        for line in (SAMPLES / f"full-{version}/redis.jsonl").read_text().splitlines():
            life, *words = json.loads(line)
            command, name, *rest = (str(word).encode("latin-1") for word in words)
            client.execute_command(command.decode(), name, *rest)
            if life > 0:
                client.expire(name, life)
    assert_behaves_as_when_written(own_redis.url, version)


@each_format
@pytest.mark.parametrize("kind", ["sqlite", "redis", "cluster", "postgres"])
def test_a_backup(version, kind, empty_store, opened):
    with (SAMPLES / f"full-{version}/backup.jsonl").open("rb") as file:
        load_backup(opened(url := empty_store(kind), FakeClock(WRITTEN_AT)), file)
    assert_behaves_as_when_written(url, version)


@pytest.fixture(params=["sqlite", "redis"])
def gate(request, empty_store, clock):
    with Gate(POLICY, store=empty_store(request.param), clock=clock, serving=False) as gate:
        gate.accounts.create("acme", "pro")
        yield gate


def suspend_an_identified_account(gate):
    site = Site(gate.store, None)
    with site.gate:
        assert site.call("POST /work", "own").status_code == 200
    assert format_of(gate.store) == 1
    gate.accounts.set("own", suspended=True)


NEED_FORMAT_2 = {
    "credits": lambda gate: gate.credits.add("acme", "daily", 1),
    "billing day": lambda gate: gate.accounts.set("acme", billing_day=9),
    "dated override": lambda gate: gate.accounts.set("acme", limit="1/hour", overrides_end_at=2e9),
    "named limit": lambda gate: gate.accounts.set("acme", limits={"steady": "1/hour"}),
    "unlimited": lambda gate: gate.accounts.set("acme", limit="unlimited"),
    "not in plan": lambda gate: gate.accounts.set("acme", quotas={"daily": "0/day"}),
    "reset quotas": lambda gate: gate.accounts.reset("acme", quotas=True),
    "block": lambda gate: gate.blocks.add("198.51.100.7"),
    "identified account": suspend_an_identified_account,
}


@pytest.mark.parametrize("change", NEED_FORMAT_2)
def test_what_format_1_cannot_say_marks_the_store_and_any_copy(gate, change, opened, empty_store, clock):
    assert format_of(gate.store) == 1
    NEED_FORMAT_2[change](gate)
    write_backup(gate.store, file := io.BytesIO())
    load_backup(copy := opened(empty_store("sqlite"), clock), io.BytesIO(file.getvalue()))
    assert (format_of(gate.store), format_of(copy)) == (2, 2)


def test_everyday_changes_leave_a_store_open_to_older_workers(gate):
    with (SAMPLES / "full-1/backup.jsonl").open("rb") as file:
        load_backup(gate.store, file, merge=True)
    gate.accounts.set("dated", suspended=True, plan="pro", timezone="Asia/Tokyo")
    gate.accounts.set("acme", limit="5/hour", quotas={"daily": "10/day"})
    gate.keys.revoke(gate.keys.rotate(gate.keys.create("acme").secret).secret)
    gate.accounts.reset("acme")
    gate.record_rejection(Caller("own"), "invalid")
    gate.tokens.create("dashboard", "viewer")
    gate.accounts.delete("acme")
    assert format_of(gate.store) == 1


def test_a_backup_always_has_the_latest_format(gate):
    write_backup(gate.store, file := io.BytesIO())
    assert json.loads(file.getvalue().splitlines()[0])["format"] == 2
