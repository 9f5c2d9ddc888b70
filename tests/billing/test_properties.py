"""Seeded histories of one account, checked against what its application did."""

import random
from collections import Counter
from datetime import date, datetime, timedelta
from math import inf
from zoneinfo import ZoneInfo

import pytest

from tests.billing.shop import DAY, RESERVED, policy

ZONE = ZoneInfo("America/Sao_Paulo")


def today(clock):
    return datetime.fromtimestamp(clock(), ZONE).date()


def outcome_and_cost(chance):
    outcome = chance.choice(["error", "cut", 0, 3, 10, 17, 45])
    return outcome, {"error": 0, "cut": RESERVED}.get(outcome, outcome)


def all_months(shop):
    rows, day = [], today(shop.clock)
    while day >= date(2030, 1, 15):
        (row,) = shop.gate.statement("acme", on=day)
        assert row.first_day <= day <= row.last_day
        assert not rows or row.last_day == day
        rows.append(row)
        day = row.first_day - timedelta(days=1)
    return rows


class Books:
    """The rules, kept the slow way: each unit is assigned as it is used."""

    def __init__(self):
        self.months, self.credits = {}, []

    def room(self, month, included, overage, now):
        self.credits = sorted((each for each in self.credits if each[0] > now), key=lambda each: each[0])
        paid = self.months.setdefault(month, Counter())
        return (
            max(included + paid["returned"] - paid["included"], 0),
            sum(left for _, left in self.credits),
            max(overage - paid["overage"], 0),
        )

    def use(self, month, included, overage, now, amount):
        for _ in range(amount):
            in_plan, in_credits, _ = self.room(month, included, overage, now)
            source = (
                "included" if in_plan else "credits" if in_credits else "overage" if overage else "included"
            )
            self.months[month][source] += 1
            if source == "credits":
                next(each for each in self.credits if each[1])[1] -= 1


@pytest.mark.parametrize("seed", range(12))
def test_each_unit_is_paid_for_as_the_rules_say(open_shop, clock, seed):
    shop, chance, books = open_shop(), random.Random(seed), Books()
    gate, plan, plans = shop.gate, "default", {"default": (100, 0), "small": (40, 0), "pro": (150, 60)}
    for _ in range(250):
        (row,) = gate.statement("acme")
        terms = row.first_day, *plans[plan], clock()
        room = sum(books.room(*terms))
        match chance.choices(range(9), [30, 4, 3, 3, 1, 1, 1, 5, 2])[0]:
            case 0:
                outcome, cost = outcome_and_cost(chance)
                assert shop.call(outcome) == (room >= RESERVED)
                books.use(*terms, cost * (room >= RESERVED))
            case 1:
                gate.spend("acme", "tokens", amount := chance.randint(1, 30))
                books.use(*terms, amount)
            case 2:
                expires_at = chance.choice([None, clock() + chance.randint(1, 40) * DAY + 1])
                gate.credits.add("acme", "tokens", amount := chance.randint(1, 80), expires_at=expires_at)
                books.credits.append([expires_at or inf, amount])
            case 3:
                gate.accounts.set("acme", plan=(plan := chance.choice(list(plans))))
            case 4:
                plans["default"] = chance.choice([0, 60, 200]), 0
                gate.reload(policy(f"{plans['default'][0]}/month"))
            case 5:
                gate.accounts.set("acme", billing_day=chance.choice([1, 2, 17, 28, 30, 31]))
            case 6:
                gate.accounts.reset("acme", quotas=True)
                books.months[row.first_day]["returned"] = books.months[row.first_day]["included"]
            case 7:
                clock.advance(chance.randint(1, 9) * DAY)
            case 8:
                assert gate.usage("acme").quotas[0].remaining == room
    for row in all_months(shop):
        paid = books.months.get(row.first_day, Counter())
        assert (row.included, row.credits, row.overage) == (
            paid["included"],
            paid["credits"],
            paid["overage"],
        )
    assert shop.balance() == sum(left for ends_at, left in books.credits if ends_at > clock())


@pytest.mark.parametrize("seed", range(12))
def test_no_unit_is_lost_or_billed_twice_and_closed_months_stand(open_shop, clock, seed):
    shop, chance = open_shop(), random.Random(seed)
    gate, reported, running, closed, bought = shop.gate, Counter(), [], {}, 0

    def begin():
        outcome, cost = outcome_and_cost(chance)
        if finish := shop.begin(outcome):
            reported[today(clock)] += cost
            running.append(finish)

    def finish_all():
        chance.shuffle(running)
        while running:
            running.pop()()

    for _ in range(250):
        match chance.choices(range(10), [24, 12, 3, 3, 3, 1, 1, 1, 4, 4])[0]:
            case 0:
                begin()
            case 1 if running:
                running.pop(chance.randrange(len(running)))()
            case 2:
                gate.spend("acme", "tokens", amount := chance.randint(1, 30))
                reported[today(clock)] += amount
            case 3:
                bought += gate.credits.add("acme", "tokens", chance.randint(1, 80)).credit.amount
            case 4:
                gate.accounts.set("acme", plan=chance.choice(["default", "small", "pro", "daily"]))
            case 5:
                gate.reload(policy(chance.choice(["0/month", "20/day", "200/month"])))
            case 6:
                finish_all()
                gate.accounts.set("acme", billing_day=chance.randint(1, 31))
            case 7:
                gate.accounts.reset("acme", quotas=True)
            case 8 if today(clock) < date(2030, 12, 1):  # or the first months would no longer be kept
                # Requests run across the end of a day or a month.
                finish_all()
                (row,) = gate.statement("acme")
                last = row.last_day if chance.random() < 0.3 else today(clock)
                clock.set(datetime(last.year, last.month, last.day, 23, 59, 59, tzinfo=ZONE))
                begin(), begin()
                clock.advance(2)
            case 9:
                finish_all()
                for row in all_months(shop)[1:]:
                    assert closed.setdefault(row.first_day, row) == row
    finish_all()
    rows = all_months(shop)
    for row in rows:
        assert row.used == sum(cost for day, cost in reported.items() if row.first_day <= day <= row.last_day)
        assert min(row.included, row.credits, row.overage) >= 0
        assert closed.get(row.first_day, row) == row
    assert sum(row.credits for row in rows) + shop.balance() == bought
