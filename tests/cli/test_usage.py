import csv
import io
import json
from functools import partial

import pytest

from comporta import Gate
from comporta.cli import common, main
from tests.support.edges import as_policy

POLICY = """
timezone = "America/Sao_Paulo"
[sandbox]
[quotas.bad]
limit = "100/month"
counts = ["bad"]
"""


@pytest.fixture
def gate(tmp_path, clock, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "comporta.toml").write_text(POLICY)
    monkeypatch.setattr(common, "open_store_of", partial(common.open_store_of, clock=clock))
    with Gate(as_policy(POLICY), clock=clock) as gate:
        gate.accounts.create("acme")
        yield gate


@pytest.fixture
def export(gate, capsys):
    def rows(*words):
        main(["usage", "--csv", *words])
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out.encode().decode("utf-8-sig"))))

    return rows


def days(rows):
    return {row["date"]: int(row["used"]) for row in rows}


def test_days_are_the_accounts_own_and_add_up_to_its_usage(gate, clock, export):
    for at in (
        "2030-02-01T02:00:00Z",
        "2030-02-01T03:00:00Z",
        "2030-02-03T12:00:00Z",
        "2030-02-03T13:00:00Z",
    ):
        clock.set(at)
        gate.record_rejection("acme", "bad")
    gate.record_rejection("acme", "bad", sandbox=True)
    assert days(export()) == {"2030-02-01": 1, "2030-02-03": 2}
    assert sum(days(export("acme")).values()) == gate.usage("acme").quotas[0].month
    assert days(export("--month", "2030-01")) == {"2030-01-31": 1}
    assert days(export("--from", "2030-01-31", "--to", "2030-02-02")) == {"2030-01-31": 1, "2030-02-01": 1}
    assert days(export("--from", "2030-02-02", "--to", "9999-12-31")) == {"2030-02-03": 2}
    assert [list(row.values()) for row in export("--sandbox")] == [
        ["acme", "default", "sandbox", "bad", "2030-02-03", "America/Sao_Paulo", "1"]
    ]


def test_what_a_reset_gave_back_stays_on_record(gate, clock, export):
    gate.record_rejection("acme", "bad")
    clock.advance(86400)
    gate.accounts.reset("acme", quotas=True)
    gate.record_rejection("acme", "bad")
    assert days(export()) == {"2030-01-15": 1, "2030-01-16": 1}
    assert gate.usage("acme").quotas[0].remaining == 99


def test_names_stay_text_across_many_reads(gate, export):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\N{FULLWIDTH EQUALS SIGN}1", "'quoted"]
    plain = ["São João", 'a";=1,b', *(f"account {number}" for number in range(70))]
    for name in formulas + plain:
        gate.accounts.create(name)
        gate.record_rejection(name, "bad")
    assert sorted(row["account"] for row in export()) == sorted([*plain, *(f"'{each}" for each in formulas)])


def test_the_file_declares_its_encoding_even_with_no_rows(gate, capsys):
    main(["usage", "--csv"])
    assert capsys.readouterr().out == "\ufeffaccount,plan,environment,quota,date,timezone,used\r\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Name an account"),
        ("acme --month 2030-01", "go with --csv"),
        ("--csv --json", "not both"),
        ("--csv nobody", "no account"),
        ("--csv --month 2030-13", "Write a month as 2030-01"),
        ("--csv --from 2029-02-30", "--from: '2029-02-30'"),
        ("--csv --month 2030-01 --to 2030-01-02", "not both"),
        ("--csv --from 2030-01-09 --to 2030-01-02", "is after --to"),
        ("--csv --month 2030-03", "in the future"),
        ("--csv --month 2020-01", "kept for 400 days"),
    ],
)
def test_a_mistake_is_explained_before_any_output(gate, capsys, words, message):
    with pytest.raises(SystemExit, match=message):
        main(["usage", *words.split()])
    assert capsys.readouterr().out == ""


def test_credits_a_billing_day_and_the_statement(gate, clock, capsys, export, tmp_path):
    def run(line):
        main(line.split())
        return capsys.readouterr().out

    policy = 'quotas.tokens = { limit = "100/month", unit = "tokens", overage = "unlimited" }'
    (tmp_path / "comporta.toml").write_text(policy)
    gate.record_rejection("acme", "bad")
    gate.reload(as_policy(policy))
    gate.housekeeper.run_now()
    run("accounts create =sum --billing-day 10")
    added = [json.loads(run("credits add =sum tokens 50 --expires 90d --id a --json")) for _ in range(2)]
    assert [each["new"] for each in added] == [True, False]
    gate.spend("=sum", "tokens", 120)
    assert json.loads(run("credits list =sum --json"))[0]["left"] == 30
    clock.advance(20 * 86400)
    gate.spend("=sum", "tokens", 45)
    assert run("usage =sum").splitlines()[2].split()[:8] == [
        "tokens",
        "100/month",
        "tokens",
        "unlimited",
        "45",
        "165",
        "0",
        "15",
    ]
    (row,) = gate.statement("=sum")
    assert run("statement =sum --csv").splitlines() == [
        "\ufeffaccount,quota,from,to,used,included,credits,overage,unit,estimated,final,id",
        f'"\'=sum","tokens","2030-01-10","2030-02-09",165,100,50,15,"tokens",0,"false","{row.id}"',
    ]
    previous = json.loads(run("statement acme --previous --json"))
    assert [(each["quota"], each["used"]) for each in previous] == [("tokens", 0), ("bad", 1)]
    assert days(export("=sum")) == {"2030-02-04": 45}
    assert [(row["quota"], row["used"]) for row in export("--month", "2030-01")] == [
        ("tokens", "120"),
        ("bad", "1"),
    ]


def test_a_void_an_overdraft_and_a_restore(gate, clock, capsys, tmp_path):
    def run(*words):
        main(words)
        return capsys.readouterr()

    policy = 'timezone = "Asia/Tokyo"\nquotas.tokens = { limit = "0/month", unit = "tokens" }'
    policy += '\nroutes."GET /".costs.tokens = 1'
    (tmp_path / "comporta.toml").write_text(policy)
    gate.reload(as_policy(policy))
    run("accounts", "set", "acme", "--timezone", "America/Los_Angeles")
    run(
        "credits",
        "add",
        "acme",
        "tokens",
        "500000",
        "--id",
        "a",
        "--reason",
        "=invoice",
        "--expires",
        "2030-01-20",
    )
    clock.set("2030-01-21T07:00:00Z")  # it is still the 20th for the account
    gate.spend("acme", "tokens", 70)
    voided = json.loads(run("credits", "void", "acme", "a", "--reason", "a typo", "--json").out)
    assert [voided[each] for each in ("state", "left", "lost", "void_reason")] == [
        "voided",
        0,
        499_930,
        "a typo",
    ]
    gate.spend("acme", "tokens", 5)
    listed = run("credits", "list", "acme")
    assert listed.out.splitlines()[1].split()[6:] == ["voided", "499930", "=invoice;", "a", "typo"]
    assert "owes 5 of tokens" in listed.err
    assert "5 owed" in run("explain", "acme", "GET /").out

    run("accounts", "delete", "acme")
    with pytest.raises(SystemExit, match="comporta accounts restore NAME"):
        run("accounts", "create", "acme")
    assert json.loads(run("accounts", "restore", "acme", "--json").out)["timezone"] == "America/Los_Angeles"
    assert gate.usage("acme").quotas[0].credits == -5
