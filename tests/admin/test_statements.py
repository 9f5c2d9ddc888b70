"""Statements by calendar month, in the admin API and in the command."""

import csv
import io
from functools import partial
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from comporta import Caller, StoreUnavailable
from comporta.admin import admin_app, pacing
from comporta.admin.api import statements
from comporta.cli import common, main
from comporta.documents import spreadsheets
from tests.admin.setting import AUTHORIZED, AWKWARD_NAMES, TOKEN

POLICY = """
quotas.tokens = { limit = "100/month", unit = "tokens", overage = "unlimited" }
[sandbox]
"""


@pytest.fixture
def api(make_api, tmp_path):
    return make_api(POLICY, "asgi", f"sqlite:///{tmp_path}/comporta.db")


@pytest.fixture
def command(api, tmp_path, clock, monkeypatch, capsysbinary):
    """Runs `comporta statement` on the same store, and returns the bytes that it prints."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "comporta.toml").write_text(POLICY)
    monkeypatch.setattr(common, "open_store_of", partial(common.open_store_of, clock=clock))

    def run(*words):
        main(["statement", *words])
        return capsysbinary.readouterr().out

    return run


def pages(admin, path, **query):
    after = ""
    while after is not None:
        page = admin.get(f"/api/{path}", params=query | {"after": after}).json()
        yield page
        after = page["next"]


def rows(admin, *members, **query):
    listed = [row for page in pages(admin, "statement", **query) for row in page["rows"]]
    return [tuple(row[member] for member in members) for row in listed]


def test_each_month_of_an_account_is_in_exactly_one_calendar_month(api, admin, clock):
    gate = api.gate
    gate.accounts.create("short", billing_day=5)
    gate.spend("short", "tokens", 1)
    gate.spend("acme", "tokens", 2)
    gate.accounts.set("acme", billing_day=17)  # January has use, so it lasts until 16 February.
    clock.set("2030-02-10T12:00:00Z")
    gate.accounts.set("short", billing_day=20)  # This month has no use yet, so it ends on 19 February.
    gate.spend("short", "tokens", 4)
    clock.set("2030-04-01T12:00:00Z")

    def month(name):
        return rows(admin, "account", "from", "to", "used", month=name)

    assert month("2030-01") == []
    assert month("2030-02") == [
        ("acme", "2030-01-01", "2030-02-16", 2),
        ("short", "2030-01-05", "2030-02-04", 1),
        ("short", "2030-02-05", "2030-02-19", 4),
    ]
    assert month("2030-03") == [
        ("acme", "2030-02-17", "2030-03-16", 0),
        ("short", "2030-02-20", "2030-03-19", 0),
    ]


def test_a_month_is_final_once_it_is_in_every_time_zone(api, admin, clock):
    def verdict():
        (totals,) = pages(admin, "statement/totals", month="2030-01")
        return totals["accounts"], totals["open_accounts"], totals["final"], totals["final_at"]

    api.gate.accounts.set("acme", billing_day=17)
    clock.set("2030-01-20T12:00:00Z")
    assert verdict() == (1, 0, False, "2030-02-01T01:00:00Z")  # A new account can still join January.
    api.gate.accounts.create("west", timezone="America/Los_Angeles")
    clock.set("2030-02-01T08:59:59Z")
    assert rows(admin, "final", "final_at", "timezone", month="2030-01") == [
        (True, "2030-01-17T01:00:00Z", "UTC"),
        (False, "2030-02-01T09:00:00Z", "America/Los_Angeles"),
    ]
    assert verdict() == (2, 1, False, "2030-02-01T09:00:00Z")
    clock.advance(1)
    assert verdict() == (2, 0, True, "2030-02-01T09:00:00Z")


@pytest.mark.parametrize("created_by", ["an operator", "a job"])
def test_a_new_account_in_the_west_cannot_add_use_to_a_final_month(api, admin, clock, created_by):
    gate = api.gate
    for name, instant in (("in time", "2030-02-01T00:59:59Z"), ("late", "2030-02-01T01:00:00Z")):
        clock.set(instant)
        caller = Caller(name, timezone="America/Los_Angeles")
        if created_by == "an operator":
            gate.accounts.create(name, timezone=caller.timezone)
        gate.spend(caller, "tokens", 130)
    assert rows(admin, "account", "used", "final", month="2030-01") == [
        ("acme", 0, True),
        ("in time", 130, False),
        ("late", 0, True),
    ]
    assert rows(admin, "used", "final_at", month="2030-02", account="late") == [(130, "2030-03-01T09:00:00Z")]


def test_a_month_is_not_final_while_an_account_with_no_rows_could_still_use_it(api, admin, clock):
    api.gate.accounts.create("west", timezone="America/Los_Angeles")
    api.gate.accounts.delete("west")
    clock.set("2030-02-01T02:00:00Z")
    (totals,) = pages(admin, "statement/totals", month="2030-01")
    assert (totals["final"], totals["final_at"]) == (False, "2030-02-01T09:00:00Z")


def test_pages_pass_over_accounts_with_no_rows_and_miss_none(api, admin, clock, monkeypatch):
    monkeypatch.setattr(statements, "MOST_ACCOUNTS_READ", 3)
    for name in ("Açaí", "gone", "zed"):
        api.gate.spend(api.gate.accounts.create(name).name, "tokens", 130)
    api.gate.spend("zed", "tokens", 40, sandbox=True)
    api.gate.accounts.delete("gone")
    clock.set("2030-02-15T12:00:00Z")
    for number in range(7):
        api.gate.accounts.create(f"late {number}")

    january = [("Açaí", False, 30), ("acme", False, 0), ("gone", True, 30), ("zed", False, 30)]
    for limit in (1, 2, 3, 50):
        assert rows(admin, "account", "deleted", "overage", month="2030-01", limit=limit) == january
    assert rows(admin, "account", month="2030-01", search=" ACAI") == [("Açaí",)]
    assert rows(admin, "account", month="2030-01", search="ON") == [("gone",)]
    totals = list(pages(admin, "statement/totals", month="2030-01"))
    assert [page["accounts"] for page in totals] == [3, 0, 0, 1]
    assert sum(quota["used"] for page in totals for quota in page["quotas"]) == 390


@pytest.mark.parametrize(
    ("query", "options"),
    [
        ("", []),
        ("month=2030-01", ["--month", "2030-01"]),
        ("previous=true", ["--previous"]),
        ("on=2030-01-20&account=acme", ["acme", "--on", "2030-01-20"]),
        ("month=2029-06", ["--month", "2029-06"]),
    ],
)
def test_the_download_is_what_the_command_prints(api, admin, command, clock, monkeypatch, query, options):
    for name in [*AWKWARD_NAMES, '=HYPERLINK("x")', "a;b,c"]:
        api.gate.spend(api.gate.accounts.create(name).name, "tokens", 130)
    api.gate.accounts.delete("a;b,c")
    clock.set("2030-02-15T12:00:00Z")
    printed = command("--csv", *options)
    monkeypatch.setattr(spreadsheets, "_CHUNK_SIZE", 200)
    answer = admin.get(f"/api/statement.csv?{query}")
    assert answer.content == printed
    assert answer.headers["content-type"] == "text/csv; charset=utf-8"
    assert "content-length" not in answer.headers
    if query == "month=2030-01":
        names = [row["account"] for row in csv.DictReader(io.StringIO(printed.decode("utf-8-sig")))]
        assert len(names) == 9
        assert {'\'=HYPERLINK("x")', "a;b,c", "Açaí 株式会社"} <= set(names)


def test_every_listed_month_can_be_read_and_no_other(api, admin, command):
    months = admin.get("/api/statement/months").json()["months"]
    assert (months[0], months[-1], len(months)) == ("2030-01", "2029-01", 13)
    assert all(admin.get(f"/api/statement?month={month}").is_success for month in months)
    for query, says in (
        ("month=2028-12", "from 2029-01 to 2030-01"),
        ("month=2030-02", "from 2029-01 to 2030-01"),
        ("month=0001-01", "from 2029-01 to 2030-01"),
        ("month=9999-12", "from 2029-01 to 2030-01"),
        ("month=2030-13", "such as 2030-01"),
        ("month=2030-01&previous=true", "alone"),
        ("month=2030-01&on=2030-01-02", "alone"),
    ):
        for path in ("statement", "statement/totals", "statement.csv"):
            answer = admin.get(f"/api/{path}?{query}")
            assert (answer.status_code, says in answer.json()["detail"]) == (422, True), (path, query)
    assert admin.get("/api/statement.csv?account=nobody").status_code == 404
    with pytest.raises(SystemExit, match="Write a month as 2030-01"):
        command("--month", "January")


def test_a_store_that_fails_before_the_first_row_gets_a_status_and_no_file(api, admin, monkeypatch):
    def fail(*_):
        raise StoreUnavailable("It is switched off.")

    monkeypatch.setattr(statements.lookup, "_all_billed_accounts", lambda *_: map(fail, [1]))
    assert admin.get("/api/statement.csv").status_code == 503


def test_a_download_by_http_1_0_is_whole_or_fails(api, monkeypatch):
    app = admin_app(api.gate, TOKEN)

    async def behind_a_proxy(scope, receive, send):
        await app(scope | {"http_version": "1.0"}, receive, send)

    def break_off(_):
        yield "account,quota\r\n"
        raise StoreUnavailable("Connection refused")

    proxy = TestClient(behind_a_proxy, headers=AUTHORIZED)
    whole = proxy.get("/api/statement.csv")
    assert (whole.text.count("\r\n"), int(whole.headers["content-length"])) == (2, len(whole.content))
    monkeypatch.setattr(statements, "statement_csv", break_off)
    broken = proxy.get("/api/statement.csv")
    assert (broken.status_code, broken.json()["detail"]) == (503, "Connection refused.")


def test_a_long_read_rests_for_as_long_as_it_has_worked(api, clock, monkeypatch):
    rests = []
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=clock, sleep=rests.append))
    store = pacing.PacedStore(api.gate.store)
    for work in (0, 0.004, 0, 60):
        clock.advance(work)
        store.values(["a name"])
    assert rests == pytest.approx([0.004, 0.02], abs=1e-5)
