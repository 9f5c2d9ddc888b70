"""Use is paid for under the terms of its own request, whatever else happens to the account."""

import pytest

from comporta import Caller, Gate
from comporta.testing import MemoryGate
from tests.billing.own_accounts import POLICY, month, open_gate, serve
from tests.billing.shop import DAY
from tests.monitoring.support import admit
from tests.support.edges import as_policy


def test_reading_an_account_under_a_draft_policy_changes_nothing(clock):
    serve(gate := open_gate(clock))
    stored = list(gate.store.dump())
    draft = Gate(as_policy(POLICY.replace("10/month", "2/month")), store=gate.store, serving=False)
    assert draft.usage("acme").quotas[0].limit == 2
    assert [each for each in gate.store.dump() if "acme" in each.name] == [
        each for each in stored if "acme" in each.name
    ]
    serve(gate, 9)
    assert month(gate) == (10, 0, 0)


@pytest.mark.parametrize("job", ["usage", "spend"])
def test_a_job_on_the_stored_plan_leaves_requests_on_theirs(clock, job):
    gate = open_gate(clock, "pro", POLICY + 'quotas.pages = { limit = "9/month", unit = "pages" }')
    gate.api_key("acme")  # so its stored plan stays the default
    gate.credits.add("acme", "calls", 100)
    serve(gate)
    gate.usage("acme") if job == "usage" else gate.spend("acme", "pages", 1)
    serve(gate, 39)
    assert [(row.included, row.credits) for row in gate.statement() if row.quota == "calls"] == [(40, 0)]


def test_a_new_billing_day_does_not_renew_a_users_monthly_limit(clock):
    plan = {"limit": "unlimited", "limits": {"seat": {"limit": "2/month", "per": "user"}}}
    gate, ana = MemoryGate({"plans": {"default": plan}}, clock=clock), Caller("acme", user="ana")
    assert [admit(gate, ana).answer for _ in range(2)] == [None, None]
    gate.accounts.set("acme", billing_day=15)
    assert admit(gate, ana).answer.status == 429


def test_use_in_an_outage_belongs_to_the_day_of_an_account_that_the_worker_had_not_met(clock):
    gate = open_gate(clock)
    gate.accounts.create("acme", timezone="America/Sao_Paulo")
    clock.set("2030-02-01T02:50:00Z")
    with gate.outage():
        serve(gate, 2)
        clock.advance(1200)
        serve(gate, 3)
    assert (month(gate, previous=True), month(gate)) == ((2, 0, 0), (3, 0, 0))


@pytest.mark.parametrize("others_came_first", [False, True])
def test_a_credit_that_expires_in_an_outage_pays_for_its_use(clock, others_came_first):
    serve(gate := open_gate(clock), 10)
    gate.credits.add("acme", "calls", 4, expires_at=clock() + 60)
    gate.credits.add("acme", "calls", 20, expires_at=clock() + 600)
    clock.advance(120)
    serve(gate)
    with gate.outage():
        serve(gate, 25)
        clock.advance(900)
        if others_came_first:
            gate.store.down = False
            gate.credits.add("acme", "calls", 1, expires_at=clock() + DAY)
    assert month(gate) == ((10, 25, 1) if others_came_first else (10, 24, 2))


@pytest.mark.parametrize(
    ("before", "during", "billed"), [("default", "pro", (45, 0, 0)), ("pro", "default", (10, 0, 35))]
)
def test_use_in_an_outage_is_billed_on_the_plan_that_its_requests_stated(clock, before, during, billed):
    serve(gate := open_gate(clock, before), 5)
    gate.identify = lambda _: Caller("acme", during)
    clock.advance(DAY)
    with gate.outage():
        serve(gate, 40)
    assert month(gate) == billed


def test_a_month_that_was_used_only_in_an_outage_keeps_its_overage(clock):
    gate = open_gate(clock)
    clock.set("2030-01-31T23:50:00Z")
    with gate.outage():
        serve(gate, 50)
        clock.advance(1200)
    assert month(gate, previous=True) == (10, 0, 40)
