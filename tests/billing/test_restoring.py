"""`import --merge` into a store that was lost, and has served requests since."""

import io
from datetime import date

import pytest

from comporta import Caller, ComportaError, StoreUnavailable
from comporta.backup import importing, load_backup, write_backup
from tests.billing.own_accounts import POLICY, month, open_gate, serve
from tests.billing.shop import DAY


def backup_of(gate):
    write_backup(gate.store, file := io.BytesIO())
    return lambda target: load_backup(target.store, io.BytesIO(file.getvalue()), merge=True)


def test_a_closed_month_keeps_its_overage(clock):
    serve(lost := open_gate(clock), 70)
    restore = backup_of(lost)
    clock.advance(31 * DAY)
    serve(gate := open_gate(clock))
    restore(gate)
    assert (month(gate, previous=True), month(gate)) == ((10, 0, 60), (1, 0, 0))


def test_a_new_credit_does_not_pay_for_a_closed_month(clock):
    serve(lost := open_gate(clock))
    lost.credits.add("acme", "calls", 5)
    serve(lost, 69)
    restore = backup_of(lost)
    clock.advance(31 * DAY)
    serve(gate := open_gate(clock))
    gate.credits.add("acme", "calls", 40)
    restore(gate)
    assert month(gate, previous=True) == (10, 5, 55)
    assert sum(each.left for each in gate.credits.list("acme")) == 40


def test_an_old_backup_brings_no_old_terms_back_for_a_closed_month(clock):
    serve(gate := open_gate(clock))
    restore = backup_of(gate)
    gate.accounts.set("acme", quotas={"calls": "500/month"})
    for _ in range(4):
        serve(gate, 30)
        clock.advance(31 * DAY)
    restore(gate)
    assert month(gate, on=date(2030, 1, 15)) == (31, 0, 0)


def test_an_account_that_a_request_made_again_gets_its_settings_back(clock):
    serve(lost := open_gate(clock))
    lost.accounts.set("acme", billing_day=17, timezone="Asia/Tokyo", quotas={"calls": "20/month"})
    clock.advance(40 * DAY)
    serve(lost, 30)
    restore, before = backup_of(lost), list(lost.statement())
    clock.advance(60)
    serve(gate := open_gate(clock))
    gate.accounts.set("acme", timezone="Asia/Seoul")
    restore(gate)
    account = gate.accounts.get("acme")
    assert (account.billing_day, account.timezone, account.quotas) == (
        17,
        "Asia/Seoul",
        {"calls": "20/month"},
    )
    assert list(gate.statement()) == before
    logged = [entry.details for _, entry in gate.accounts.audit_log() if entry.action == "backup.merge"]
    assert any(each.get("billing_day") == 17 for each in logged)

    gate.accounts.set("acme", quotas={"calls": None})
    restore(gate)
    assert gate.accounts.get("acme").quotas == {}


@pytest.mark.parametrize("created_again_by", ["a request", "an operator"])
@pytest.mark.parametrize(("old_day", "new_day"), [(17, 17), (17, 5), (1, 17)])
def test_a_billing_day_that_was_set_after_the_loss_moves_no_invoiced_month(
    clock, old_day, new_day, created_again_by
):
    def rows(gate):
        return [row for number in range(1, 9) for row in gate.statement(month=date(2030, number, 1))]

    (lost := open_gate(clock)).accounts.create("acme", billing_day=old_day)
    for _ in range(3):
        serve(lost, 30)
        clock.advance(25 * DAY)
    restore = backup_of(lost)
    invoiced = [
        row for number in (1, 2, 3) for row in lost.statement(month=date(2030, number, 1)) if row.final
    ]
    assert sum(row.overage for row in invoiced) >= 40

    clock.advance(40 * DAY)
    gate = open_gate(clock)
    if created_again_by == "an operator":
        gate.accounts.create("acme", billing_day=new_day)
    serve(gate, 7)
    gate.accounts.set("acme", billing_day=new_day)
    restore(gate)
    assert gate.accounts.get("acme").billing_day == new_day
    clock.set("2030-08-01T12:00:00Z")
    gate.accounts.set("acme", billing_day=25)
    merged_once = rows(gate)
    assert merged_once[: len(invoiced)] == invoiced
    assert sum(row.used for row in merged_once) == 97
    restore(gate)
    assert rows(gate) == merged_once


@pytest.mark.parametrize("deleted_in", [["backup"], ["store"], ["backup", "store"]], ids=" and ".join)
def test_a_deleted_account_keeps_its_invoiced_months_in_a_merge(clock, deleted_in):
    (lost := open_gate(clock)).accounts.create("acme", billing_day=17)
    serve(lost, 30)
    clock.advance(40 * DAY)
    invoiced = list(lost.statement(month=date(2030, 1, 1)))
    if "backup" in deleted_in:
        lost.accounts.delete("acme")
    restore = backup_of(lost)
    clock.advance(60)
    serve(gate := open_gate(clock), 7)
    if "store" in deleted_in:
        gate.accounts.delete("acme")
    for _ in range(2):
        restore(gate)
        assert list(gate.statement(month=date(2030, 1, 1))) == invoiced
        assert [(row.first_day, row.used) for row in gate.statement()] == [(date(2030, 2, 17), 7)]


def test_a_namesake_that_inherited_nothing_keeps_its_own_months_in_a_merge(clock):
    (gate := open_gate(clock)).accounts.create("acme", billing_day=17)
    clock.advance(DAY)
    gate.accounts.set("acme", plan="pro")  # This records the day's terms, and no use.
    gate.accounts.delete("acme")
    restore = backup_of(gate)
    clock.advance(DAY)
    serve(gate := open_gate(clock), 7)
    before = list(gate.statement())
    restore(gate)
    assert list(gate.statement()) == before


def with_an_override(gate, clock):
    gate.accounts.set("acme", quotas={"calls": "500/month"})
    serve(gate, 69)
    gate.accounts.set("acme", quotas={"calls": None})
    clock.advance(DAY)
    serve(gate)


def with_a_credit_that_has_expired(gate, clock):
    gate.credits.add("acme", "calls", 90, expires_at=clock() + 60)
    serve(gate, 69)
    clock.advance(DAY)
    serve(gate)


@pytest.mark.parametrize(
    ("history", "billed"), [(with_an_override, (70, 1, 1)), (with_a_credit_that_has_expired, (10, 61, 1))]
)
def test_a_month_that_both_have_has_the_days_of_both(clock, history, billed):
    serve(lost := open_gate(clock))
    history(lost, clock)
    restore = backup_of(lost)
    clock.advance(DAY)
    serve(gate := open_gate(clock))
    gate.credits.add("acme", "calls", 40)
    for _ in range(2):
        restore(gate)
        assert (month(gate), gate.credits.list("acme")[0].left) == (billed, 39)


@pytest.mark.parametrize("into_the_other", [False, True])
def test_use_on_a_plan_with_no_ledger_stays_included(clock, into_the_other):
    serve(plain := open_gate(clock, "pro"), 45)
    serve(other := open_gate(clock), 2)
    source, target = (plain, other) if into_the_other else (other, plain)
    backup_of(source)(target)
    assert month(target) == (45, 0, 0)


@pytest.mark.parametrize(
    ("before", "after", "billed"), [("10/month", "10/day", (11, 0, 60)), ("10/day", "10/month", (10, 0, 61))]
)
def test_a_quota_may_have_changed_its_period_since_the_backup(clock, before, after, billed):
    serve(lost := open_gate(clock, policy=POLICY.replace("10/month", before)), 70)
    restore = backup_of(lost)
    clock.advance(DAY)
    serve(gate := open_gate(clock, policy=POLICY.replace("10/month", after)))
    restore(gate)
    assert month(gate) == billed


@pytest.mark.parametrize("writes", [1, 2])
def test_a_request_and_a_repeated_webhook_may_come_in_the_middle_of_an_import(clock, monkeypatch, writes):
    serve(lost := open_gate(clock))
    lost.credits.add("acme", "calls", 50, id="invoice")
    serve(lost, 99)
    restore, gate, add, done = backup_of(lost), open_gate(clock), importing._add, []

    def stop(*arguments):
        done.append(None)
        if len(done) == writes:
            raise StoreUnavailable("down")
        add(*arguments)

    with monkeypatch.context() as patch, pytest.raises(ComportaError, match="part of the way"):
        patch.setattr(importing, "_add", stop)
        restore(gate)
    serve(gate)
    gate.credits.add("acme", "calls", 50, id="invoice")
    restore(gate)
    assert month(gate) == (10, 50, 40)
    assert sum(each.left for each in gate.credits.list("acme")) == 0


def test_a_day_with_terms_and_no_use_in_the_backup_counts_in_the_stores_month(clock):
    policy = 'quotas.calls = { limit = "10/month", unit = "t", overage = 100 }'
    gate, other = open_gate(clock, policy=policy), open_gate(clock, policy=policy)
    gate.accounts.create("acme", billing_day=10)
    gate.spend("acme", "t", 30)
    clock.advance(1)
    other.spend(Caller("acme"), "t", 0)
    other.accounts.set("acme", quotas={"calls": "25/month"}, overrides_end_at=clock() + 60)
    other.spend("acme", "t", 0)
    backup_of(other)(gate)
    clock.advance(3 * DAY)
    assert month(gate) == (25, 0, 5)
