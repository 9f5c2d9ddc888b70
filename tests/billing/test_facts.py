"""Bills follow from each day's use and terms, and from credits and their voids."""

import dataclasses
import json
import uuid
from datetime import date

import pytest
from starlette.testclient import TestClient

from comporta import AccountError, AccountExists, Caller, Gate, NotFound, PolicyError
from comporta.admin import admin_app
from comporta.backup import BackupError
from comporta.engine.request import Request
from comporta.stores.flows import run
from comporta.testing import MemoryGate
from tests.billing.own_accounts import month, open_gate, serve
from tests.billing.shop import DAY, RESERVED, policy
from tests.billing.simulation import fleet
from tests.billing.test_restoring import backup_of
from tests.monitoring.support import admit
from tests.support.edges import as_policy

HOUR = 3600
PLANS = """
    origin.limit = "99999/minute"
    quotas.calls = { limit = "5/month", all_routes = true, overage = 10 }
    plans.default = "unlimited"
    plans.pro = { limit = "unlimited", quotas.calls = { limit = "1000/month", overage = 0 } }
"""


def stating(gate, *plans):
    for plan in plans:
        gate.identify = lambda _, plan=plan: Caller("acme", plan)
        serve(gate)


def with_api_key(gate, secret):
    """The admission of a request that is left running."""
    return run(
        gate.engine.admit(
            Request("GET", "/", None, b"", [(b"x-api-key", secret.encode())], "192.0.2.1"), None
        ),
        gate.store,
    )


def test_two_plans_on_one_day_give_the_larger_included_amount(clock):
    stating(gate := open_gate(clock, policy=PLANS), "pro", "default", "pro", "default", *["pro"] * 101)
    assert month(gate) == (105, 0, 0)
    clock.advance(DAY)
    stating(gate, "default")
    assert month(gate) == (105, 0, 1)


def test_one_token_with_no_plan_among_a_customers_requests_bills_no_overage(make_api, monkeypatch):
    monkeypatch.setenv(fleet.SECRET_NAME, fleet.SECRET)
    jwt = f'jwt = {{ secret_env = "{fleet.SECRET_NAME}", issuer = "us", audience = "api", plan = "plan" }}'
    api = make_api(PLANS + jwt)
    api.gate.accounts.set("acme", plan="pro")
    assert api.statuses(101, "GET /") == [200] * 101
    assert [api.call("GET /", secret=fleet.token(plan)).status_code for plan in (None, "default")] == [
        200
    ] * 2
    assert month(api.gate) == (103, 0, 0)


def test_but_each_request_is_admitted_under_its_own_plan(clock):
    stating(gate := open_gate(clock, policy=PLANS), *["pro"] * 40)
    workers = [gate, Gate(as_policy(PLANS), store=gate.store, serving=False)]
    answers = [admit(workers[number // 3 % 2], Caller("acme", "default")).answer for number in range(12)]
    assert [each and each.status for each in answers] == [None] * 10 + [429] * 2
    assert (gate.usage(Caller("acme", "default")).quotas[0].remaining, month(gate)) == (0, (50, 0, 0))


@pytest.mark.parametrize("change", ["plan", "override"])
def test_terms_that_ended_before_the_days_first_request_still_count(clock, change):
    gate = open_gate(clock, "", PLANS)
    if change == "plan":
        gate.accounts.create("acme", "pro")
    else:
        gate.accounts.create("acme", quotas={"calls": "50/month"}, overrides_end_at=clock() + DAY - HOUR)
    clock.advance(DAY)
    gate.accounts.set("acme", plan="default")
    serve(gate, 8)
    assert month(gate) == (8, 0, 0)


def test_a_request_never_changes_an_account(clock):
    stating(gate := open_gate(clock, policy=PLANS), "default")
    created = gate.accounts.get("acme")
    gate.identify = lambda _: Caller(
        "acme", "pro", limit="9/hour", quotas={"calls": "7/day"}, timezone="Asia/Tokyo"
    )
    serve(gate)
    assert (gate.accounts.get("acme"), created.plan, gate.accounts.audit_log()) == (created, None, [])


def test_the_order_in_which_a_plan_is_looked_for(clock, store_url):
    with Gate(as_policy(PLANS), store=store_url, clock=clock) as gate:

        def plans():
            named, by_api_key = admit(gate, "acme"), with_api_key(gate, secret)
            return named.principal.plan.name, by_api_key.principal.plan.name, gate.usage("acme").plan

        admit(gate, "acme")
        secret = gate.keys.create("acme").secret
        assert plans() == ("default", "default", "default")
        for stated in ("pro", "default", "pro"):
            admit(gate, Caller("acme", stated))
            assert plans() == ("default", stated, stated)
        gate.accounts.set("acme", plan="default")
        assert (plans(), admit(gate, Caller("acme", "pro")).principal.plan.name) == (("default",) * 3, "pro")
        gate.accounts.set("acme", plan="pro")
        admit(gate, Caller("acme", "default"))
        assert plans() == ("pro",) * 3


def test_a_worker_states_its_plan_again_after_another_worker_stated_another(clock):
    one = open_gate(clock, "pro", PLANS)
    other = Gate(as_policy(PLANS), store=one.store, serving=False)
    serve(one, 2)
    admit(other, Caller("acme", "default"))
    for _ in range(3):
        assert one.usage("acme").plan == "default"
        serve(one)
        assert one.usage("acme").plan == "pro"
        admit(other, Caller("acme", "default"))
        other.housekeeper.run_now()
        clock.advance(2000)


def test_a_caller_is_a_plain_value():
    caller = Caller(uuid.UUID(int=7), "pro", {"b", "a"}, quotas={"calls": "9/day"}, user=42)
    assert Caller(**json.loads(json.dumps(dataclasses.asdict(caller)))) == caller
    assert (caller.account, caller.user, Caller("acme").plan) == (str(uuid.UUID(int=7)), "42", "")


@pytest.mark.parametrize("chosen_by", ["operator", "application"])
def test_a_job_from_before_a_downgrade_brings_no_plan_back(clock, chosen_by):
    gate = open_gate(clock, policy=PLANS + 'quotas.pages = { limit = "9/month", unit = "pages" }')

    def choose(plan):
        if chosen_by == "operator":
            admit(gate, "acme")
            gate.accounts.set("acme", plan=plan)
        return admit(gate, Caller("acme", plan * (chosen_by == "application"))).principal.caller

    queued = choose("pro")
    choose("default")
    gate.spend(dataclasses.replace(queued, user="bo"), "pages", 1)
    assert (queued.plan, gate.usage("acme").plan) == ("pro", "default")


def test_a_job_from_before_an_upgrade_bills_no_overage(open_shop, clock):
    gate = open_shop().gate
    gate.accounts.set("acme", plan="small")
    admit(gate, Caller("acme", "default"))
    clock.advance(DAY)
    gate.spend(Caller("acme", "daily"), "tokens", 45)
    assert next(gate.statement("acme")).overage == 0


def test_an_overdraft_is_owed_and_the_next_credit_repays_it(open_shop, store_url, clock):
    shop = open_shop(store_url, quotas={"tokens": "0/month"})
    shop.gate.credits.add("acme", "tokens", 1100)
    assert (shop.call(5000), shop.call(1)) == (True, False)
    assert (shop.month(), shop.gate.usage("acme").quotas[0].credits) == ((5000, 0, 5000, 0), -3900)
    clock.advance(40 * DAY)
    shop.gate.credits.add("acme", "tokens", 3905)
    assert not shop.call(1)
    shop.gate.credits.add("acme", "tokens", 6095)
    usage = shop.gate.usage("acme").quotas[0]
    assert (usage.credits, usage.remaining, shop.balance(), shop.call(1)) == (6100, 6100, 6100, True)


def test_a_void_ends_what_is_left_and_what_it_paid_for_stays_paid(open_shop, store_url, clock):
    shop = open_shop(store_url, quotas={"tokens": "0/month"})
    credits = shop.gate.credits
    credits.add("acme", "tokens", 500_000, id="typo", reason="invoice 7")
    assert shop.call(30)
    clock.advance(DAY)
    assert shop.call(12)
    voided = credits.void("acme", "typo", reason="meant 50,000")
    assert (voided.state, voided.left, voided.lost, shop.call(1)) == ("voided", 0, 499_958, False)
    credits.add("acme", "tokens", 50, id="right", expires_at=clock() + HOUR)
    assert shop.call(5)
    clock.advance(70 * DAY)
    assert credits.void("acme", "typo") == voided
    assert [(each.id, each.state, each.lost) for each in credits.list("acme")] == [
        ("right", "expired", 45),
        ("typo", "voided", 499_958),
    ]
    assert shop.month(on=date(2030, 1, 15)) == (47, 0, 47, 0)
    logged = [entry.details for _, entry in shop.gate.accounts.audit_log() if entry.action == "credits.void"]
    assert logged == [{"id": "typo", "quota": "tokens", "lost": 499_958, "reason": "meant 50,000"}]
    with pytest.raises(AccountError, match="because it is expired"):
        credits.void("acme", "right")
    with pytest.raises(NotFound):
        credits.void("acme", "other")


def test_a_credit_pays_for_whole_days(open_shop, clock):
    shop = open_shop(plan="pro")
    assert shop.call(170)
    shop.gate.credits.add("acme", "tokens", 50, expires_at=clock() + DAY)
    clock.set("2030-01-17T02:59:00Z")
    assert shop.call(10)
    clock.advance(60)
    assert shop.call(3)
    assert shop.month() == (183, 150, 30, 3)


def test_a_reservation_counts_against_what_remains_and_is_never_billed(open_shop, store_url):
    shop = open_shop(store_url)
    finish = shop.begin(3)
    usage = shop.gate.usage("acme").quotas[0]
    assert (shop.month()[0], usage.month, usage.remaining) == (0, 0, 100 - RESERVED)
    finish()
    assert shop.call("cut")
    (row,) = shop.gate.statement("acme")
    assert (row.used, row.unit, row.estimated) == (3 + RESERVED, "tokens", 0)  # a fixed cost is a price


def test_an_answer_with_no_figure_is_marked_as_estimated(make_api):
    api = make_api(
        """
        quotas.pages = { limit = "99/month", unit = "pages" }
        routes."GET /".costs.pages = { reserve = 7, settle = "header.X-Pages" }
        """
    )
    api.call("GET /"), api.call("GET /", {"x-header": "x-pages: 2"})
    assert [(row.used, row.estimated) for row in api.gate.statement()] == [(9, 7)]


@pytest.mark.parametrize(("seconds", "months"), [(HOUR - 1, (8, 0)), (HOUR, (0, 8))])
def test_a_month_is_final_an_hour_after_it_ends(open_shop, store_url, clock, seconds, months):
    shop = open_shop(store_url)
    clock.set("2030-02-01T02:59:59Z")
    finish, (before,) = shop.begin(8), shop.gate.statement("acme")
    clock.advance(1 + seconds)
    finish()
    (january,), (february,) = (shop.gate.statement("acme", previous=each) for each in (True, False))
    assert ((january.used, february.used), january.final) == (months, seconds == HOUR)
    assert january.id == before.id != february.id


def test_an_outages_use_that_arrives_after_that_is_booked_on_its_day_of_arrival(clock):
    gate = open_gate(clock)
    clock.set("2030-01-31T23:50:00Z")
    with gate.outage():
        serve(gate, 4)
        clock.advance(2 * HOUR)
    assert (month(gate, previous=True), month(gate)) == ((0, 0, 0), (4, 0, 0))


def test_a_job_with_a_known_id_and_another_amount_is_an_error(open_shop):
    gate = open_shop().gate
    assert [gate.spend("acme", "tokens", 5, id="job") for _ in range(2)] == [True, False]
    with pytest.raises(AccountError, match="has been used, for 5 tokens"):
        gate.spend("acme", "tokens", 6, id="job")


def in_cents():
    return as_policy('quotas.tokens = { limit = "9/month", unit = "cents" }')


@pytest.mark.parametrize("fact", ["use", "credit"])
def test_a_quota_keeps_its_unit_once_it_has_use_or_credits(open_shop, store_url, fact):
    gate = open_shop(store_url).gate
    gate.reload(in_cents())
    gate.reload(policy())
    gate.spend("acme", "tokens", 1) if fact == "use" else gate.credits.add("acme", "tokens", 1)
    gate.accounts.delete("acme")
    for adopt in (gate.reload, lambda changed: Gate(changed, store=gate.store)):
        with pytest.raises(
            PolicyError, match=r"quotas.tokens.unit: .* counted tokens.* Give the quota a new name"
        ):
            adopt(in_cents())
    assert gate.policy.quota_units == {"tokens": "tokens"}


def test_nor_does_an_outage_or_a_backup_let_it_change(clock):
    with MemoryGate(policy(), clock=clock) as gate, MemoryGate(in_cents(), clock=clock) as other:
        gate.spend(Caller("acme"), "tokens", 1)
        with gate.outage():
            with pytest.raises(PolicyError, match="new name"):
                gate.reload(in_cents())
            started = Gate(in_cents(), store=gate.store, serving=False)
        started.housekeeper.run_now()
        assert admit(started).answer.status == 503
        with pytest.raises(BackupError, match="counts tokens in the backup, and cents in the store"):
            backup_of(gate)(other)


@pytest.mark.parametrize("fact", ["use", "credit", None])
def test_a_deleted_name_is_not_inherited(open_shop, store_url, fact):
    shop = open_shop(store_url, plan="pro")
    gate = shop.gate
    if fact:
        shop.call(7) if fact == "use" else gate.credits.add("acme", "tokens", 7)
    gate.accounts.delete("acme")
    if not fact:
        assert gate.accounts.create("acme").plan == "default"
        return
    for take in (lambda: gate.accounts.create("acme"), lambda: gate.spend(Caller("acme"), "tokens", 1)):
        with pytest.raises(AccountExists, match="comporta accounts restore NAME"):
            take()
    assert admit(gate, "acme").answer.status == 403
    assert (gate.accounts.restore("acme").plan, list(gate.keys.find("acme"))) == ("pro", [])
    assert (admit(gate, "acme").answer, shop.month()[0] + shop.balance()) == (None, 7)
    with pytest.raises(AccountExists, match="nothing to restore"):
        gate.accounts.restore("acme")


@pytest.mark.parametrize("period", ["day", "month"])
def test_a_deleted_name_is_taken_while_its_first_work_runs(period):
    quotas = {"tokens": {"limit": f"900/{period}", "unit": "tokens"}}
    with MemoryGate({"quotas": quotas, "actions": {"job": {"costs": {"tokens": 500}}}}) as gate:
        gate.accounts.create("acme", billing_day=5)
        with gate.action("job", "acme"):
            gate.accounts.delete("acme")
            with pytest.raises(AccountExists, match="restore"):
                gate.accounts.create("acme")
        assert [row.used for row in gate.statement()] == [500]


def test_a_backup_from_before_a_restore_does_not_undo_it(open_shop, clock):
    gate = open_shop().gate
    gate.credits.add("acme", "tokens", 7)
    with_its_api_key = backup_of(gate)
    clock.advance(1)
    gate.accounts.delete("acme")
    deleted = backup_of(gate)
    clock.advance(1)
    gate.accounts.restore("acme")
    deleted(gate), with_its_api_key(gate)
    assert (gate.usage("acme").quotas[0].credits, list(gate.keys.find("acme"))) == (7, [])


def test_a_balance_outlasts_the_days_that_it_was_spent_on(open_shop, clock):
    shop = open_shop(quotas={"tokens": "0/month"})
    shop.gate.credits.add("acme", "tokens", 20, id="spent")
    shop.gate.credits.add("acme", "tokens", 50, id="lasting")
    assert shop.call(45)
    old = backup_of(shop.gate)
    for _ in range(12):  # the account makes no request
        clock.advance(50 * DAY)
        shop.gate.housekeeper.run_now()
    assert not any(":quota:" in each.name for each in shop.gate.store.dump())
    old(shop.gate)
    assert [(each.id, each.left) for each in shop.gate.credits.list("acme")] == [("lasting", 25)]
    assert not shop.gate.credits.add("acme", "tokens", 20, id="spent").new


def test_a_chart_agrees_with_its_bill_after_a_move_to_where_it_is_still_yesterday(open_shop, clock):
    shop = open_shop(timezone="Asia/Tokyo")
    clock.set("2030-01-15T16:00:00Z")
    shop.gate.accounts.set("acme", timezone="America/Los_Angeles")
    assert shop.call(7)
    token = "an-admin-token-that-is-long-enough-to-pass"
    admin = TestClient(admin_app(shop.gate, token), headers={"authorization": f"Bearer {token}"})
    assert sum(admin.get("/api/account/usage?name=acme").json()["days"]["tokens"].values()) == 7


@pytest.mark.parametrize("plan", ["default", "pro"])
def test_terms_cost_a_request_no_trip(open_shop, clock, monkeypatch, plan):
    shop = open_shop(plan=plan)
    assert shop.call(1)
    shop.gate.housekeeper.stop()
    shop.gate.housekeeper.running, apply, trips = True, shop.gate.store.apply, []
    monkeypatch.setattr(shop.gate.store, "apply", lambda change: trips.append(change) or apply(change))
    clock.set("2030-01-16T03:00:00Z")  # a new day
    assert shop.call(1) and shop.call(1)
    assert len(trips) == 4  # each decides and settles
