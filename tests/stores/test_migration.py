"""A store that version 0.2.0 filled for a hundred days has the same bills after its migration."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC
from itertools import count
from pathlib import Path

import pytest

from comporta import Gate, StoreUnavailable, migrations
from comporta.backup import load_backup, write_backup
from comporta.migrations.convert_accounts import convert_zone
from comporta.stores import open_store
from comporta.stores.flows import run
from comporta.stores.sqlite.store import SQLiteStore
from comporta.testing import FakeClock
from tests.stores import moved_west
from tests.stores.hundred_days import LAST_AT, POLICY, go_on, observe
from tests.support.processes import comporta_command

SAMPLE = Path(__file__).with_name("samples") / "hundred-days-2"
SEEN, SEEN_LATER = (json.loads((SAMPLE / name).read_text()) for name in ("seen.json", "seen-later.json"))


@pytest.fixture
def clock():
    return FakeClock(LAST_AT + 10)


@pytest.fixture
def old_store(tmp_path):
    numbers = count()
    return lambda: f"sqlite:///{shutil.copy(SAMPLE / 'store.sqlite', tmp_path / f'{next(numbers)}.db')}"


def format_of(url):
    with closing(open_store(url).of_any_format()) as store:
        return store.read_format()


def test_the_bills_are_the_same_and_the_month_goes_on_from_where_it_stood(old_store, clock):
    with Gate(POLICY, store=old_store(), clock=clock) as gate:
        assert observe(gate) == SEEN
        go_on(gate, clock)
        assert observe(gate) == SEEN_LATER


def test_every_credit_keeps_its_id_and_says_what_became_of_it(old_store, clock):
    with Gate(POLICY, store=old_store(), clock=clock) as gate:
        for name in ("pro", "daily", "prepaid", "restless"):
            credits = gate.credits.list(name)
            paid = sum(row[6] for row in SEEN["statements"] if row[0] == name)
            assert sum(each.amount - each.left - each.lost for each in credits) == paid
            assert not any(gate.credits.add(name, "tokens", each.amount, id=each.id).new for each in credits)
        ended = next(each for each in gate.credits.list("prepaid") if each.id == "ended today")
        assert (ended.state, ended.lost) == ("expired", 70)
        assert (gate.accounts.get("theirs").plan, gate.usage("theirs").plan) == (None, "pro")


def test_one_that_stops_at_any_write_can_be_run_again(old_store, clock, monkeypatch):
    apply_each = SQLiteStore.apply_each
    for last in count(1):
        url, trips = old_store(), count(1)

        def stopping(store, changes, trips=trips, last=last):
            if next(trips) == last:
                apply_each(store, changes[: len(changes) // 2])
                raise KeyboardInterrupt
            return apply_each(store, changes)

        with monkeypatch.context() as patch:
            patch.setattr(SQLiteStore, "apply_each", stopping)
            try:
                Gate(POLICY, store=url, clock=clock).close()
                break
            except KeyboardInterrupt:
                assert format_of(url) > 3
        with Gate(POLICY, store=url, clock=clock) as gate:
            assert observe(gate) == SEEN
    assert last > 5


def test_servers_that_start_at_once(old_store, clock):
    def start(url):
        with Gate(POLICY, store=url, clock=clock) as gate:
            return observe(gate)

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(start, [old_store()] * 3)) == [SEEN] * 3


def test_a_slow_second_migration_leaves_new_use_alone(old_store, clock):
    with Gate(POLICY, store=old_store(), clock=clock) as gate:
        go_on(gate, clock)
        gate.spend("theirs", "tokens", 900)
        before = observe(gate)
        migrations.convert(gate.store, gate.policy.timezone)
        assert observe(gate) == before


def test_a_server_that_started_in_an_outage_migrates_when_the_store_answers(old_store, clock, monkeypatch):
    def down(*_):
        raise StoreUnavailable("It is away.")

    with monkeypatch.context() as patch:
        patch.setattr(SQLiteStore, "_connect", down)
        gate = Gate(POLICY, store=old_store(), clock=clock)
    with gate:
        with pytest.raises(StoreUnavailable, match="yet to be migrated"):
            gate.accounts.get("pro")
        gate.housekeeper.run_now()
        assert observe(gate) == SEEN


def test_reading_and_exporting_leave_the_store_to_its_running_workers(old_store, clock, tmp_path):
    url = old_store()
    with Gate(POLICY, store=url, clock=clock, only_reads=True) as gate:
        assert observe(gate) == SEEN
    (tmp_path / "comporta.toml").write_text('quotas.tokens = { limit = "300/month", unit = "tokens" }')

    def run(line):
        return comporta_command(*line.split(), "--store", url, cwd=tmp_path).stdout

    assert "restless" in run("accounts list")
    assert "lasting" in run("credits list prepaid")
    assert json.loads(run("export").splitlines()[0])["format"] == 2
    assert format_of(url) == 2
    run("migrate")
    assert format_of(url) == 3


@pytest.mark.parametrize("into", ["sqlite", "redis", "cluster", "postgres", "the migrated store"])
def test_an_old_backup(old_store, clock, empty_store, into):
    with closing(open_store(old_store(), clock).of_any_format()) as old:
        write_backup(old, file := io.BytesIO(), version=2)
    is_empty = into != "the migrated store"
    with Gate(POLICY, store=empty_store(into) if is_empty else old_store(), clock=clock) as gate:
        if not is_empty:
            go_on(gate, clock)
        load_backup(gate.store, io.BytesIO(file.getvalue()), merge=not is_empty)
        assert observe(gate) == (SEEN if is_empty else SEEN_LATER)


@pytest.mark.parametrize("was_cut_short", [False, True])
def test_a_credit_that_is_valid_outlasts_an_earlier_move_of_the_time_zone(tmp_path, was_cut_short):
    sample, clock = SAMPLE.with_name("moved-west-2"), FakeClock(moved_west.LAST_AT)
    url = f"sqlite:///{shutil.copy(sample / 'store.sqlite', tmp_path / 'old.db')}"
    if was_cut_short:  # An earlier migration stopped after its first step.
        with closing(open_store(url, clock).of_any_format()) as old:
            run(convert_zone(UTC), old)
    before, after = json.loads((sample / "seen.json").read_text())
    with Gate(moved_west.POLICY, store=url, clock=clock) as gate:
        assert moved_west.observe(gate) == before
        moved_west.go_on(gate)
        assert moved_west.observe(gate) == after
