"""Workers that disagree about the time add no allowance."""

import time

import pytest

from comporta import Gate, StoreUnavailable
from comporta.stores.server_clock import ServerClock
from comporta.testing import FakeClock
from tests.support.fleet import redis_client


def redis_time(server):
    seconds, microseconds = redis_client(server).time()
    return seconds + microseconds / 1e6


def taken(gate, count, limit="5/minute"):
    return sum(gate.take(limit).allowed for _ in range(count))


@pytest.mark.parametrize("error", [-10, 10])
@pytest.mark.parametrize("away_at_first", [False, True])
def test_on_redis_a_worker_goes_by_the_servers_clock(error, away_at_first, own_redis, monkeypatch):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + error)
    if away_at_first:
        own_redis.kill()
    with Gate(store=own_redis.url) as gate:
        gate.store.now()
        if away_at_first:
            with pytest.raises(StoreUnavailable):
                gate.take("5/minute")
            own_redis.start()
        for step in (0, -3600):
            error += step
            assert gate.take("5/minute").allowed
            # A reply that was slow to come leaves its own delay as the error, and that is under a second.
            assert redis_time(own_redis) - 1 < gate.store.now() < redis_time(own_redis) + 1


@pytest.mark.parametrize("step", [-10, 10])
def test_a_worker_follows_a_server_whose_clock_steps(step):
    clock = ServerClock()
    sent_at = time.monotonic()
    server_time = sent_at + clock.offset + step
    clock.correct(server_time, sent_at)
    assert sent_at + clock.offset <= server_time + 1e-6 <= time.monotonic() + clock.offset + 2e-6


@pytest.mark.parametrize("kind", ["sqlite", "redis", "cluster", "postgres"])
def test_uncorrected_workers_ten_seconds_apart_share_each_window(kind, empty_store):
    url, clocks = empty_store(kind), [FakeClock(), FakeClock()]
    clocks[1].advance(10)
    admitted = {}
    with Gate(store=url, clock=clocks[0]) as slow, Gate(store=url, clock=clocks[1]) as fast:
        for _ in range(36):
            for gate, clock in zip((slow, fast), clocks, strict=True):
                admitted[clock() // 60] = admitted.get(clock() // 60, 0) + taken(gate, 6)
                clock.advance(5)
    assert list(admitted.values()) == [5] * 4


def test_a_step_backwards_reopens_no_window(store_url, clock):
    with Gate(store=store_url, clock=clock) as gate:
        clock.advance(55)
        assert taken(gate, 1) == 1
        clock.advance(10)
        assert taken(gate, 9) == 5
        gate.housekeeper.run_now()
        clock.advance(-10)
        assert taken(gate, 9) == 0


@pytest.mark.parametrize("kind", ["sqlite", "redis", "postgres"])
def test_a_worker_that_starts_after_the_step_finds_the_old_window_spent(kind, empty_store, clock):
    url = empty_store(kind)
    clock.advance(55)
    with Gate(store=url, clock=clock) as gate:
        assert taken(gate, 9) == 5
        clock.advance(50)
        gate.housekeeper.run_now()
    clock.advance(-50)
    with Gate(store=url, clock=clock) as gate:
        assert taken(gate, 9) == 0
