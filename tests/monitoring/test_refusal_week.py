"""Refusals are kept for seven days, within a bound, and no caller can push out another's."""

import random
from zoneinfo import ZoneInfo

import pytest

from comporta import AccountError, Gate
from comporta.monitoring.refusal_history import BY_HOUR, BY_MINUTE
from comporta.monitoring.trimming import trim
from comporta.monitoring.why import why
from comporta.stores.operations import UNBOUNDED, Put, as_record_value
from comporta.stores.stored_names import account_subject
from comporta.testing import MemoryGate
from tests.monitoring.support import ROOMY, a_second_passes, admit, refuse, rows

HOUR, DAY = 3600, 86400
PRIVATE = ROOMY | {"routes": {"GET /private": {"scope": "private"}}}


def ask(gate, asked="acme", **options):
    gate.monitor.flush()
    return why(gate.store, gate.policy, asked, **options)


def test_workers_that_come_and_go_leave_a_week_of_refusals(store_url, clock, cleanup):
    reader = cleanup.enter_context(Gate(PRIVATE, store=store_url, clock=clock))
    store = reader.store if store_url == "memory://" else store_url
    began_at = clock()
    request_ids = []
    for count in (1, 10):
        with (
            Gate(PRIVATE, store=store, clock=clock) as one,
            Gate(PRIVATE, store=store, clock=clock) as other,
        ):
            for worker in (one, other):
                worker.housekeeper.start()
                request_ids.append(refuse(worker, count))
        clock.advance(DAY)

    assert ask(reader).refusals == []
    counts = {
        span: ask(reader, span=span).refused for span in ("today", "yesterday", "2030-01-15", "24h", "auto")
    }
    assert counts == {"today": 0, "yesterday": 20, "2030-01-15": 2, "24h": 20, "auto": 22}
    (week,) = ask(reader, span="7d").refusals
    assert (week.route, week.count, week.first_at, week.last_at) == (
        "GET /private",
        22,
        began_at,
        began_at + DAY,
    )
    assert ask(reader, "", span="7d").refusals == [week]
    (by_id,) = reader.why(request_ids[0]).refusals
    assert (by_id.account, by_id.origin, by_id.first_at) == ("acme", "192.0.2.1", began_at)

    clock.advance(5 * DAY + HOUR - 1)
    assert ask(reader, span="7d").refused == 22
    clock.advance(1)
    assert ask(reader, span="7d").refused == 20


def test_a_day_is_one_of_the_policys_zone_unless_another_is_given(clock):
    gate = MemoryGate(PRIVATE | {"timezone": "America/Sao_Paulo"}, clock=clock)
    clock.advance(14 * HOUR + 45 * 60)  # It is 02:45 on the 16th in UTC, and 23:45 on the 15th in São Paulo.
    refuse(gate, 3)
    clock.advance(HOUR)
    refuse(gate, 1)
    assert [ask(gate, span=day).refused for day in ("yesterday", "today")] == [3, 1]
    assert [ask(gate, span=day, zone=ZoneInfo("UTC")).refused for day in ("yesterday", "today")] == [0, 4]
    assert ask(gate, span="auto").span == "1h"


@pytest.mark.parametrize(
    ("span", "message"),
    [
        ("2030-01-08", "choose a day from 2030-01-09 to 2030-01-15. For older ones, read the refusal log"),
        ("2030-01-16", "choose a day from"),
        ("0001-01-01", "choose a day from"),
        ("30d", "Use 1h, 24h, 7d, today, yesterday, or a date such as 2030-01-15"),
    ],
)
def test_a_span_that_is_not_kept_is_an_error_and_not_an_empty_list(clock, span, message):
    with pytest.raises(AccountError, match=message):
        ask(MemoryGate(clock=clock), "", span=span)


def test_a_noisy_account_loses_its_own_rows_and_none_of_its_neighbours():
    routes = {f"GET /{number}": {"scope": "private"} for number in range(300)}
    gate = MemoryGate(ROOMY | {"routes": routes})

    def shard_of(name):
        return BY_HOUR.of_accounts.shard_of(account_subject(name) + "\n")

    quiet = next(name for number in range(999) if shard_of(name := f"quiet {number}") == shard_of("noisy"))
    for number in range(300):
        refuse(gate, 2, "noisy", f"/{number}")
        # The worker then has room for more ids.
        if number % 50 == 49:
            gate.clock.advance(10)
    gate.monitor.flush()
    quiet_ids = [refuse(gate, 1, quiet, f"/{number}") for number in range(5)]

    for span in ("1h", "7d"):
        of_quiet, of_noisy = ask(gate, quiet, span=span), ask(gate, "noisy", span=span)
        assert (of_quiet.total, of_quiet.refused, of_quiet.complete) == (5, 5, True)
        assert 50 < of_noisy.total < 300
        assert not of_noisy.complete
    gate.clock.advance(DAY)
    assert [gate.why(each).refusals[0].account for each in quiet_ids] == [quiet] * 5


def test_a_flood_of_origins_hides_no_account_and_the_week_expires():
    gate = MemoryGate(PRIVATE)
    request_id = refuse(gate)
    for number in [*range(1500)] * 2:
        admit(gate, None, peer=f"10.0.{number >> 8}.{number & 255}")
    a_second_passes(gate.clock, gate)
    gate.clock.advance(DAY)

    of_account = ask(gate, span="7d")
    assert (rows(of_account), of_account.complete) == (
        [(None, "GET /private", "insufficient_scope", 1)],
        True,
    )
    assert gate.why(request_id).refusals[0].account == "acme"
    of_all = ask(gate, "", span="7d")
    assert "acme" in {each.account for each in of_all.refusals}
    assert not of_all.complete
    assert not ask(gate, "10.0.5.219", span="7d").complete

    def records():
        return [each for each in gate.store.dump() if isinstance(each, Put) and ":3600:" in each.name]

    for table in BY_HOUR:
        sizes = [len(each.value) for each in records() if f"}}{table.name}:" in each.name]
        assert max(sizes) <= table.max_bytes
    gate.clock.advance(7 * DAY)
    gate.housekeeper.run_now()
    assert records() == []


def test_the_tables_are_as_large_as_the_manual_says():
    def megabytes(tables):
        return sum(each.resolution.points * each.shards * each.max_bytes for each in tables) / 1e6

    assert megabytes(BY_MINUTE) <= 105
    assert megabytes(BY_HOUR) <= 117


@pytest.mark.parametrize("seed", range(5))
def test_a_full_record_fits_its_bytes_and_accounts_for_every_dropped_count(seed):
    chance = random.Random(seed)
    sharers = [f"{number}{'é' * chance.choice([1, 9, 200])}\n" for number in range(4**seed)]
    record, added = {}, dict.fromkeys(sharers, 0)
    for _ in range(20):
        for _ in range(50):
            sharer, count = chance.choice(sharers), chance.randrange(1, 1000)
            row = f"{sharer}route {chance.randrange(300)}"
            record[row] = record.get(row, 0) + count
            added[sharer] += count
        trim(record, UNBOUNDED, 4000, lambda row: row.partition("\n")[0] + "\n")
        assert len(as_record_value(record).encode()) <= 4000
    assert sum(record.values()) == sum(added.values())
    for sharer, count in added.items():
        kept = sum(each for row, each in record.items() if row.startswith(sharer))
        assert kept == count or "" in record or f"-{sharer}" in record


def test_when_too_many_accounts_are_refused_the_largest_counts_stay():
    record = {f"{number:02}\nroute": number for number in range(1, 21)}
    trim(record, 5, UNBOUNDED, lambda row: row[:3])
    assert record == {f"{number}\nroute": number for number in range(16, 21)} | {"": sum(range(16))}
