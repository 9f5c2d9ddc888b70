"""Each algorithm beside a naive model that works in exact fractions, on every store."""

import random
from collections import Counter
from fractions import Fraction
from itertools import count

import pytest

from comporta import Gate


class Fixed:
    def __init__(self, limit, seconds, burst):
        self.limit, self.seconds, self.taken = limit, seconds, Counter()

    def room(self, now):
        return self.limit - self.taken[now // self.seconds]

    def take(self, now, cost):
        self.taken[now // self.seconds] += cost


class Sliding(Fixed):
    def room(self, now):
        covered = 1 - now % self.seconds / self.seconds
        return super().room(now) - self.taken[now // self.seconds - 1] * covered


class Bucket:
    def __init__(self, limit, seconds, burst):
        self.rate, self.burst, self.tokens, self.at = Fraction(limit, seconds), burst, burst, 0

    def room(self, now):
        return min(self.burst, self.tokens + (now - self.at) * self.rate)

    def take(self, now, cost):
        self.tokens, self.at = self.room(now) - cost, now


@pytest.mark.parametrize(("algorithm", "kind"), [("fixed", Fixed), ("sliding", Sliding), ("gcra", Bucket)])
@pytest.mark.parametrize(("limit", "seconds", "burst"), [(5, 10, 3), (1, 1, 1), (40, 60, 55)])
def test_an_algorithm_agrees_with_its_model(store_url, clock, algorithm, kind, limit, seconds, burst):
    rule = {"limit": f"{limit}/{seconds}s", "algorithm": algorithm} | (
        {"burst": burst} if kind is Bucket else {}
    )
    model, chance, outcomes = kind(limit, seconds, burst), random.Random(limit), Counter()
    with Gate({"limits": {"n": rule}}, store=store_url, clock=clock) as gate:
        for _ in range(500):
            clock.advance(
                chance.choice([0, 0, 0.125, 0.875, 1, seconds / 8, chance.choice([0, 0, 0, 2 * seconds])])
            )
            now, cost = Fraction(clock()), chance.randint(1, max(1, min(limit, burst) // 3))
            wait = next(wait for wait in count() if model.room(now + wait) >= cost)
            if not wait:
                model.take(now, cost)
            decision = gate.take("n", cost=cost)
            assert (decision.allowed, decision.retry_after) == (not wait, wait)
            assert decision.remaining == max(0, int(model.room(now)))
            outcomes[decision.allowed] += 1
    assert min(outcomes[True], outcomes[False]) > 20


@pytest.mark.parametrize("algorithm", ["fixed", "sliding", "gcra"])
def test_retry_after_is_enough_and_one_second_less_is_not(store_url, clock, algorithm):
    chance = random.Random(5)
    with Gate(
        {"limits": {"n": {"limit": "7/30s", "algorithm": algorithm}}}, store=store_url, clock=clock
    ) as gate:
        for _ in range(60):
            clock.advance(chance.uniform(0, 40))
            while refused := gate.take("n"):
                pass
            clock.advance(refused.retry_after - 1)
            assert not gate.take("n")
            clock.advance(1)
            assert gate.take("n")
