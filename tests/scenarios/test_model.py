"""Random policies, overrides and requests get the answers of a short model, on every edge and store."""

import random
from collections import Counter
from fractions import Fraction
from math import ceil, floor

import pytest

SECONDS = {"10s": 10, "minute": 60, "day": 86400}


class Allowance:
    """One limit or quota, in exact arithmetic. Its count and period may change under it."""

    def __init__(self, rate, algorithm="fixed", burst=None):
        self.algorithm, self.burst, self.used, self.free_at = algorithm, burst, Counter(), Counter()
        self.set(rate)

    def set(self, rate):
        count, period = rate.split("/")
        self.count, self.seconds = int(count), SECONDS[period]

    def left(self, now):
        seconds, turn = self.seconds, now // self.seconds
        if self.algorithm == "gcra":
            owed = max(self.free_at[seconds] - now, 0)
            return floor((self.burst or self.count) - owed / Fraction(seconds, self.count))
        faded = Fraction(self.used[seconds, turn - 1] * (seconds - now % seconds), seconds)
        return self.count - self.used[seconds, turn] - ceil(faded) * (self.algorithm == "sliding")

    def wait(self, cost, now):
        """Whole seconds. Past a minute, only the end of a day can matter."""
        waits = [*range(400), 86400 - now % 86400]
        return next(wait for wait in sorted(waits) if self.left(now + wait) >= cost)

    def spend(self, cost, now):
        self.used[self.seconds, now // self.seconds] += cost
        self.free_at[self.seconds] = max(self.free_at[self.seconds], now) + Fraction(
            cost * self.seconds, self.count
        )


class Model:
    def __init__(self, policy):
        plan, self.route = policy["plans"]["default"], policy["routes"]["POST /a"]
        self.allowances = {
            "default": Allowance(*plan.values()),
            "n": Allowance(*self.route["limits"]["n"].values()),
        }
        self.allowances["q"] = Allowance(policy["quotas"]["q"])
        self.stored = {}

    def answer(self, path, key, status, now):
        """The status, the wait and what remains."""
        route, known = self.route, self.stored.get(key)
        costs = {"default": route["account_cost"], "n": route["cost"], "q": route["cost"]}
        costs = costs if path == "/a" else {"default": 1}
        charged = {name: self.allowances[name] for name in costs}
        fitting = {name: min(costs[name], each.burst or each.count) for name, each in charged.items()}
        if known and known[2] > now:
            costs, status, key = fitting | {"q": 0}, known[1] if known[0] == path else 422, None
        elif fitting != costs:
            costs, status, key = {"default": 1, "n": 1, "q": 0}, 422, None
        wait = max(each.wait(costs[name], now) for name, each in charged.items() if costs[name])
        for name, each in () if wait else charged.items():
            if costs[name] and (name != "q" or status < 400):
                each.spend(costs[name], now)
        if key and not wait and status != 403:
            self.stored[key] = path, status, now + 86400
        return 429 if wait else status, wait, [max(each.left(now), 0) for each in charged.values()]


def random_rate(chance):
    return f"{chance.choice([2, 4, 5, 10, 20])}/{chance.choice(['10s', 'minute'])}"


def random_limit(chance):
    limit = {"limit": random_rate(chance), "algorithm": chance.choice(["fixed", "sliding", "gcra"])}
    return limit | ({"burst": chance.choice([2, 5, 9])} if limit["algorithm"] == "gcra" else {})


@pytest.mark.parametrize("seed", range(5))
def test_the_engine_agrees_with_the_model(start, edge, store_url, seed):
    chance = random.Random(f"{seed} {edge} {store_url.partition(':')[0]}")
    route = {"limits": {"n": random_limit(chance)}, "quotas": ["q"]}
    route |= {"cost": chance.choice([1, 1, 2, 3]), "account_cost": chance.choice([1, 1, 2, 3])}
    policy = {
        "plans": {"default": random_limit(chance)},
        "quotas": {"q": "12/day"},
        "routes": {"POST /a": route},
    }
    api, model = start(policy), Model(policy)
    for step in range(60):
        api.clock.advance(chance.choice([0, 0, 0, 0, 1, 1, 3, 7, 45, 40_000]))
        if chance.random() < 0.1:
            rate, quota = random_rate(chance), f"{chance.choice([2, 6, 30])}/day"
            api.gate.accounts.set("acme", limit=rate, quotas={"q": quota})
            model.allowances["default"].set(rate)
            model.allowances["q"].set(quota)
        path, key = chance.choice(["/a", "/a", "/b"]), chance.choice([None, None, f"k{chance.randrange(12)}"])
        status = chance.choice([200, 200, 201, 403, 500])
        answer = api.call(f"POST {path}", {"x-status": str(status)}, key=key)
        remaining = [int(each.split(";")[1][2:]) for each in answer.headers["ratelimit"].split(", ")]
        got = answer.status_code, int(answer.headers.get("retry-after", 0)), remaining
        assert got == model.answer(path, key, status, int(api.clock())), (step, policy)


def test_a_fast_rate_of_tokens_refills_at_that_rate(make_api):
    api = make_api("""
        plans.default.limit = "99/minute"
        plans.default.limits.tpm = { limit = "90000000/minute", unit = "t", algorithm = "gcra" }
        routes."/a".costs.t = 45_000_000
    """)
    assert api.statuses(2, "GET /a") == [200, 200]
    assert api.call("GET /a").headers["retry-after"] == "30"
