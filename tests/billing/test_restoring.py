"""`import --merge` into a store that was lost, and has served requests since."""

import io
from datetime import date

from comporta.backup import load_backup, write_backup
from tests.billing.own_accounts import month, open_gate, serve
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
