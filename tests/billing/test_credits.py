import io
from concurrent.futures import ThreadPoolExecutor

import pytest

from comporta import AccountError
from comporta.backup import load_backup, write_backup
from comporta.testing import MemoryGate
from tests.billing.shop import DAY, RESERVED, policy


def merge(source, target):
    write_backup(source.store, file := io.BytesIO())
    load_backup(target.store, io.BytesIO(file.getvalue()), merge=True)


def test_the_plan_then_credits_then_overage_exactly_under_concurrency(open_shop, store_url):
    shop = open_shop(store_url, plan="pro")
    shop.gate.credits.add("acme", "tokens", 30)
    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(shop.call, [10] * 40)) == 24
    assert shop.month() == (240, 150, 30, 60)


def test_an_id_is_added_once_even_by_many_at_once(open_shop, store_url):
    gate = open_shop(store_url).gate
    with ThreadPoolExecutor(8) as threads:
        added = list(
            threads.map(lambda n: gate.credits.add("acme", "tokens", 5, id=f"invoice-{n % 3}"), range(12))
        )
    assert (sum(each.new for each in added), gate.usage("acme").quotas[0].credits) == (3, 15)
    assert [entry.action for _, entry in gate.accounts.audit_log()].count("credits.add") == 3
    with pytest.raises(AccountError, match="has been used, for 5 of tokens"):
        gate.credits.add("acme", "tokens", 6, id="invoice-0")


def test_an_id_stays_used_after_its_credit_has_expired(open_shop, clock):
    shop, expires_at = open_shop(), clock() + DAY
    shop.gate.credits.add("acme", "tokens", 50, expires_at=expires_at, id="a")
    assert shop.call(120)
    clock.advance(2 * DAY)
    assert not shop.call(1)
    assert not shop.gate.credits.add("acme", "tokens", 50, expires_at=expires_at, id="a").new
    assert (shop.month(), shop.balance()) == ((120, 100, 20, 0), 0)


@pytest.mark.parametrize("amount", [0, -5, 1.5, True, "7", 10**13])
def test_an_amount_is_a_whole_positive_number(open_shop, amount):
    with pytest.raises(AccountError, match="amount"):
        open_shop().gate.credits.add("acme", "tokens", amount)


def test_a_cost_past_the_allowance_takes_nothing_from_a_later_days_first_credit(open_shop, clock):
    shop = open_shop()
    assert (shop.call(130), shop.call(1)) == (True, False)
    clock.advance(DAY)
    shop.gate.credits.add("acme", "tokens", 20)
    assert shop.call(15)
    assert (shop.month(), shop.balance()) == ((145, 130, 15, 0), 5)


def test_a_move_between_daily_and_monthly_plans_bills_nothing_twice(open_shop):
    shop = open_shop(plan="small")
    shop.gate.credits.add("acme", "tokens", 100)
    for plan, cost in (("small", 50), ("daily", 10), ("small", 10)):
        shop.gate.accounts.set("acme", plan=plan)
        assert shop.call(cost)
    assert (shop.month(), shop.balance()) == ((70, 40, 30, 0), 70)


def test_a_merge_brings_later_credits_and_gives_up_none(open_shop, clock):
    shop = open_shop()
    shop.gate.credits.add("acme", "tokens", 10, id="first")
    with MemoryGate(policy(), clock=clock) as copy:
        merge(shop.gate, copy)
        assert [shop.call(110), shop.call(1)] == [True, False]
        clock.advance(1)
        copy.credits.add("acme", "tokens", 20, id="second")
        merge(copy, shop.gate)
        assert shop.call(10)
        assert (shop.month(), shop.balance()) == ((120, 100, 20, 0), 10)
        clock.advance(1)
        shop.gate.credits.add("acme", "tokens", 5, id="third")
        merge(copy, shop.gate)
        assert shop.balance() == 15


@pytest.mark.parametrize(
    ("plan", "change", "month"),
    [
        ("pro", lambda gate: gate.credits.add("acme", "tokens", 50), (171, 150, 21, 0)),
        ("pro", lambda gate: gate.accounts.set("acme", quotas={"tokens": "900/month"}), (171, 171, 0, 0)),
        ("pro", lambda gate: gate.accounts.set("acme", quotas={"tokens": "900/day"}), (171, 171, 0, 0)),
        ("pro", lambda gate: gate.accounts.reset("acme", quotas=True), (171, 171, 0, 0)),
        (
            "default",
            lambda gate: gate.accounts.set("acme", plan="pro", quotas={"tokens": None}),
            (171, 171, 0, 0),
        ),
    ],
    ids=["credit", "raised", "daily", "reset", "lowered"],
)
def test_a_running_request_is_paid_for_under_the_best_terms_of_its_day(open_shop, plan, change, month):
    shop = open_shop(plan=plan, quotas={"tokens": "900/month"} if plan == "default" else {})
    assert shop.call(150)
    finish = shop.begin(1)
    change(shop.gate)
    assert shop.gate.usage("acme").quotas[0].month == 150
    finish()
    assert shop.call(20)
    assert shop.month() == month


def test_what_was_included_stays_so_and_the_next_day_meets_the_lower_plan(open_shop, store_url, clock):
    shop = open_shop(store_url, quotas={"tokens": "unlimited"})
    assert shop.call(200) and shop.call(RESERVED)
    shop.gate.accounts.set("acme", plan="pro", quotas={"tokens": None})
    assert shop.call(5)
    clock.advance(DAY)
    assert shop.call(7)
    assert shop.month() == (222, 215, 0, 7)


def test_credits_that_last_months_request_gives_back_can_soon_be_spent(open_shop, clock):
    shop = open_shop(quotas={"tokens": "0/month"})
    shop.gate.credits.add("acme", "tokens", 15)
    clock.set("2030-02-01T02:59:59Z")
    finish = shop.begin(1)
    clock.advance(1)
    assert not shop.call(1)
    finish()
    clock.advance(1)
    assert shop.call(2)
    assert (shop.month(previous=True), shop.month(), shop.balance()) == ((1, 0, 1, 0), (2, 0, 2, 0), 12)


def test_a_job_that_is_repeated_after_a_deletion_is_billed_once(open_shop):
    shop = open_shop()
    assert shop.gate.spend("acme", "tokens", 5, id="job-7")
    shop.gate.accounts.delete("acme")
    shop.gate.accounts.restore("acme")
    assert (shop.gate.spend("acme", "tokens", 5, id="job-7"), shop.month()) == (False, (5, 5, 0, 0))
