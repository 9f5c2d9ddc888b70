"""Previews of changes, and the refusal of a change whose target has moved since it was seen."""

import json

import pytest
from starlette.testclient import TestClient

from comporta.admin import admin_app
from comporta.admin.api import ENDPOINTS
from comporta.cli import main
from comporta.management.review import StateChanged
from tests.admin.setting import AUTHORIZED, POLICY, TOKEN

DAY = 86400
ACME = "/account?name=acme"
IN_A_WEEK = "2030-01-22T12:00:00Z"
IN_TWO_WEEKS = "2030-01-29T12:00:00Z"


@pytest.fixture
def ask(api, admin):
    """Sends a line such as "POST /keys/ID/revoke" to the admin API. ID stands for acme's API key."""
    api_key_id = api.gate.keys.get(api.secret).id

    def send(line, body=None, *, preview=False, seen=None):
        method, target = line.replace("ID", api_key_id).split()
        path, _, query = target.partition("?")
        params = dict(each.split("=") for each in query.split("&") if each)
        if seen is not None:
            params["if_unchanged"] = json.dumps(seen)
        return admin.request(method, f"/api{'/preview' * preview}{path}", params=params, json=body)

    return send


@pytest.fixture
def preview(ask):
    def send(line, body=None):
        answer = ask(line, body, preview=True)
        assert answer.status_code == 200, answer.text
        return answer.json()

    return send


@pytest.fixture
def furnished(api):
    gate = api.gate
    gate.credits.add("acme", "reports", 50, id="INV-1")
    gate.accounts.set("acme", limit="500/hour")
    gate.blocks.add("192.0.2.1", "30d")
    gate.tokens.create("ana", "viewer")
    gate.accounts.create("gone")
    gate.accounts.delete("gone")
    assert api.call("POST /reports", key="k").status_code == 200


def stored(api):
    return sorted(map(repr, api.gate.store.dump()))


def rates(api):
    return [each.rate for each in api.gate.accounts.get("acme").living_overrides(api.clock())]


def use_again(api):
    api.gate.idempotency.forget("acme", "k")
    api.clock.advance(5)
    api.call("POST /reports", key="k")


def reissue_token(api):
    api.gate.tokens.revoke("ana")
    api.clock.advance(5)
    api.gate.tokens.create("ana", "viewer")


def setting(**settings):
    return lambda api: api.gate.accounts.set("acme", **settings)


def adding_a_credit(api):
    api.gate.credits.add("acme", "reports", 1)


def rotating(api):
    api.gate.keys.rotate(api.secret)


# Each is a change, with something that another operator does between its preview and its write.
CHANGES = [
    (f"PATCH {ACME}", {"plan": "default"}, setting(plan="business")),
    (f"PATCH {ACME}", {"suspended": False}, setting(suspended=True)),
    (f"PATCH {ACME}", {"timezone": "Asia/Tokyo"}, setting(timezone="Europe/Lisbon")),
    (f"PATCH {ACME}", {"billing_day": 17}, setting(billing_day=9)),
    (f"PATCH {ACME}", {"limit": None}, setting(limit="600/hour")),
    (f"PATCH {ACME}", {"limit": None, "replacing": None}, setting(limit=None)),
    (f"DELETE {ACME}", None, adding_a_credit),
    (f"DELETE {ACME}", None, lambda api: api.gate.keys.create("acme")),
    (
        "POST /account/reset?name=acme",
        {"quotas": True},
        lambda api: api.gate.accounts.reset("acme", quotas=True),
    ),
    ("POST /account/credits?name=acme", {"quota": "reports", "amount": 5}, adding_a_credit),
    (
        "POST /account/credits/void?name=acme",
        {"id": "INV-1"},
        lambda api: api.gate.credits.void("acme", "INV-1"),
    ),
    (
        "PATCH /keys/ID",
        {"quotas": {"reports": "9/day"}},
        lambda api: api.gate.keys.set(api.secret, quotas={"reports": "1/day"}),
    ),
    ("PATCH /keys/ID", {"name": "ci", "expires_at": IN_A_WEEK}, rotating),
    ("PATCH /keys/ID", {"expires_at": None}, rotating),
    ("POST /keys/ID/rotate", {}, rotating),
    ("POST /keys/ID/revoke", None, lambda api: api.gate.keys.revoke(api.secret)),
    ("POST /blocks", {"address": "192.0.2.1"}, lambda api: api.gate.blocks.add("192.0.2.1", "90d")),
    ("DELETE /blocks?address=192.0.2.1", None, lambda api: api.gate.blocks.add("192.0.2.1", "90d")),
    ("DELETE /account/idempotency?name=acme&idempotency_key=k", None, use_again),
    ("POST /tokens/revoke", {"name": "ana"}, reissue_token),
]
CREATIONS = [
    ("POST /accounts", {"name": "new"}),
    ("POST /account/restore?name=gone", None),
    ("POST /account/keys?name=acme", {}),
    ("POST /tokens", {"name": "bia", "role": "viewer"}),
]


def test_every_change_has_a_preview_that_writes_nothing(api, furnished, preview):
    tried = {"POST /api/locks/end"}  # test_locks.py has a policy with a guard.
    before = stored(api)
    for line, body, *_ in CHANGES + CREATIONS:
        assert preview(line, body)["effects"] or body in ({"plan": "default"}, {"suspended": False})
        tried.add(line.partition("?")[0].replace(" ", " /api").replace("ID", "{api_key_id}"))
    assert stored(api) == before
    changes = [each for each in ENDPOINTS if each.method != "GET" and not each.is_preview]
    assert tried == {f"{each.method} {each.path}" for each in changes}


@pytest.mark.parametrize(("line", "body", "meddle"), CHANGES)
def test_a_change_is_refused_if_its_state_has_moved(api, furnished, ask, preview, line, body, meddle):
    seen = preview(line, body)["state"]
    meddle(api)
    entries = api.gate.accounts.audit_log()
    refusal = ask(line, body, seen=seen)
    assert (refusal.status_code, refusal.json()["code"]) == (409, "state_changed")
    assert "has changed since you saw it, so nothing was done. Its " in refusal.json()["detail"]
    assert api.gate.accounts.audit_log() == entries


@pytest.mark.parametrize(("line", "body"), [each[:2] for each in CHANGES])
def test_serving_requests_refuses_no_change(api, furnished, ask, preview, line, body):
    seen = preview(line, body)["state"]
    api.clock.advance(1000)
    assert api.statuses(3, "POST /reports") == [200] * 3
    assert ask(line, body, seen=seen).is_success


@pytest.mark.parametrize(
    ("line", "body", "meddle"), [each for each in CHANGES if each[2] is not reissue_token]
)
def test_the_check_is_atomic_with_the_write(api, furnished, ask, preview, monkeypatch, line, body, meddle):
    seen = preview(line, body)["state"]
    apply = api.gate.store.apply

    def meddling_before_the_write(change):
        if change.durable:
            monkeypatch.undo()
            meddle(api)
        return apply(change)

    monkeypatch.setattr(api.gate.store, "apply", meddling_before_the_write)
    assert ask(line, body, seen=seen).status_code == 409
    assert api.gate.keys.get(api.secret).account == "acme"


def test_a_block_is_checked_on_every_store(make_api, store_url):
    blocks = make_api(POLICY, "asgi", store_url).gate.blocks
    blocks.if_unchanged({"ends_at": None}).add("192.0.2.1", "7d")
    with pytest.raises(StateChanged, match=f"Its end is now {IN_A_WEEK}"):
        blocks.if_unchanged({"ends_at": None}).add("192.0.2.1", "1h")
    blocks.if_unchanged({"ends_at": IN_A_WEEK}).add("192.0.2.1", "14d")
    blocks.if_unchanged({"ends_at": IN_TWO_WEEKS}).remove("192.0.2.1")
    assert blocks.find() == []


def test_a_billing_day_says_when_the_month_ends_and_holds_to_it(api, ask, preview):
    change = f"PATCH {ACME}", {"billing_day": 28}
    unused = preview(*change)
    assert unused["effects"][0] == "The present month of “acme” will run from 1 Jan 2030 to 27 Jan 2030."
    api.call("POST /reports")
    assert "Its resulting month end is now 2030-02-27." in ask(*change, seen=unused["state"]).json()["detail"]
    assert preview(*change)["warnings"] == ["That month will have 58 days, with the quotas of one month."]


def test_what_an_operator_may_not_expect_is_a_warning(api, furnished, preview):
    def warnings(line, body=None):
        return " ".join(preview(line, body)["warnings"])

    credits = "POST /account/credits?name=acme"
    assert "the id “INV-1”" in warnings(credits, {"quota": "reports", "amount": 7, "id": "inv-1"})
    assert "the same amount" in warnings(credits, {"quota": "reports", "amount": 50})
    assert not warnings(credits, {"quota": "reports", "amount": 7, "id": "INV-2"})
    assert "lasted until 2030-02-14T12:00:00Z" in warnings("POST /blocks", {"address": "192.0.2.1"})
    assert not warnings("POST /blocks", {"address": "192.0.2.1", "duration": "31d"})
    for_a_week = {"overrides_end_at": IN_A_WEEK}
    assert "500/hour comes back" in warnings(f"PATCH {ACME}", {"limit": "50/hour", **for_a_week})
    assert not warnings(f"PATCH {ACME}", {"limit": "50/minute", **for_a_week})
    deletion = preview(f"DELETE {ACME}")
    assert "lose its 1 active API key " in deletion["effects"][0]
    assert "50 of reports in credits" in deletion["effects"][-1]
    assert deletion["warnings"] == ["“acme” has unspent credits."]

    assert not warnings("POST /keys/ID/rotate", {"old_expires_after": 7 * DAY})
    replacement = api.gate.keys.rotate(api.secret, 3600).api_key.id
    again = warnings("POST /keys/ID/rotate", {"old_expires_after": 7 * DAY})
    assert f"already replaced by {replacement}" in again
    assert "shorter than you chose, because this API key already ends 2030-01-15T13:00:00Z" in again


def test_one_override_is_replaced_or_removed_alone(api, ask, preview):
    def change(limit, **members):
        return f"PATCH {ACME}", {"limit": limit, **members}

    ask(*change("5000/hour"))
    correction = change("500/hour", replacing=None, overrides_end_at=IN_TWO_WEEKS)
    assert preview(*correction)["effects"] == [
        "For the limit default, “acme” has 5000/hour with no end.",
        f"It will have 500/hour until {IN_TWO_WEEKS}, then its usual 4/minute.",
    ]
    ask(*correction)
    ask(*change("900/hour", overrides_end_at=IN_A_WEEK))
    ask(*change("400/hour", replacing=IN_TWO_WEEKS))
    assert rates(api) == ["400/hour", "900/hour"]

    hidden = ask(*change("400/hour", replacing=IN_TWO_WEEKS, overrides_end_at="2030-01-17T00:00:00Z")).json()
    assert (hidden["status"], hidden["field"]) == (422, "overrides_end_at")
    assert IN_TWO_WEEKS in ask(*change(None, replacing=None)).json()["detail"]
    assert ask(f"PATCH {ACME}", {"replacing": IN_A_WEEK}).json()["field"] == "replacing"
    ask(*change(None, replacing=IN_A_WEEK))
    assert rates(api) == ["400/hour"]
    api.clock.advance(14 * DAY)
    assert rates(api) == []


def test_an_error_names_its_field_in_plain_words(ask):
    credit = {"quota": "reports", "amount": 5}
    for line, body, field, says in (
        (f"PATCH {ACME}", {"timezone": "Lisbon/Europe"}, "timezone", "is not a time zone"),
        (f"PATCH {ACME}", {"billing_day": 32}, "billing_day", "from 1 to 31"),
        (f"PATCH {ACME}", {"quotas": {"reports": "50,000/month"}}, "quotas.reports", "such as 50000"),
        (f"PATCH {ACME}", {"overrides_end_at": "2030-02-01"}, "overrides_end_at", "write a date, a time"),
        ("PATCH /keys/ID", {"expires_at": "20300-02-01T00:00:00Z"}, "expires_at", "write a date, a time"),
        ("PATCH /keys/ID", {"limit": "unlimited"}, "limit", "a cap only narrows"),
        ("POST /account/credits?name=acme", credit | {"amount": 0}, "amount", "from 1 to 1,000,000,000,000"),
        ("POST /blocks", {"address": "192.0.2.1", "duration": "5"}, "duration", "a number and a unit"),
        ("GET /account/records?name=acme&from=20300-01-01", None, "from", "such as 2030-12-31"),
    ):
        problem = ask(line, body).json()
        assert (problem["status"], problem["field"]) == (422, field)
        assert says in problem["detail"]
    assert "It can check: plan" in ask(f"PATCH {ACME}", {"plan": None}, seen={"plam": 1}).json()["detail"]
    assert ask(f"PATCH {ACME}", {"plan": None}, seen=[]).json()["field"] == "if_unchanged"


def test_included_use_credits_and_overage_are_told_apart(make_api):

    policy = POLICY.replace(
        'reports = "2/day"', 'reports = { limit = "2/day", overage = 10 }\nscans = "0/month"'
    )
    api = make_api(policy.replace("4/minute", "40/minute"), "asgi")
    api.gate.credits.add("acme", "reports", 3)
    assert api.statuses(9, "POST /reports") == [200] * 9
    api.gate.accounts.reset("acme", quotas=True)
    admin = TestClient(admin_app(api.gate, TOKEN), headers=AUTHORIZED)
    parts = {
        each["name"]: each["parts"] for each in admin.get("/api/account/usage?name=acme").json()["allowances"]
    }
    assert parts["default"] is None
    credit = admin.post("/api/preview/account/credits?name=acme", json={"quota": "reports", "amount": 50})
    assert credit.json()["effects"][1:] == [
        "A credit holds from the start of its day, so it pays for 2 of today's use.",
        "Its balance will be 48.",
    ]
    assert set(parts["scans"].values()) == {0}
    assert parts["reports"] == {
        "included": 4,
        "included_used": 4,
        "credits_used": 3,
        "overage_allowed": 10,
        "overage_used": 2,
    }


def test_the_commands_preview_check_and_replace(tmp_path, monkeypatch, capsys):
    def run(line, *more):
        main([*line.split(), *more])
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    (tmp_path / "comporta.toml").write_text(POLICY)
    run("accounts create acme --limit 500/hour")
    run("accounts set acme --limit 900/hour --until 2099-01-01")
    removal = "accounts set acme --limit none --replacing 2099-01-01"
    assert "It will have 500/hour with no end." in run(removal, "--preview").out
    seen = json.dumps(json.loads(run(removal, "--preview", "--json").out)["state"])
    assert "then 400/hour" in run("accounts set acme --limit 400/hour --replacing none").out
    with pytest.raises(SystemExit, match="has changed since you saw it"):
        run(removal, "--if-unchanged", seen)
    assert "400/hour (override)" in run(removal).out

    run("credits add acme reports 5 --id INV-1")
    assert "Warning: It already has" in run("credits add acme reports 5 --id inv-1 --preview").out
    assert "looks like 'INV-1'" in run("credits add acme reports 5 --id inv-1").err
    with pytest.raises(SystemExit):
        run("credits add acme reports 50,000")
    assert "no separators" in capsys.readouterr().err


def test_the_gate_previews_and_checks(api):
    accounts = api.gate.accounts
    preview = accounts.preview(lambda each: each.set("acme", plan="business"))
    assert preview.effects == [
        "“acme” will go from the plan default to business.",
        "Its limit default will be 100/minute.",
        "Its quota reports will be 20/day.",
    ]
    assert accounts.if_unchanged(preview.state).set("acme", plan="business").plan == "business"
    with pytest.raises(StateChanged, match="Its plan is now business"):
        accounts.if_unchanged(preview.state).set("acme", plan="default")


def test_a_first_credit_warns_that_it_makes_todays_overdraft_a_debt(make_api):
    api = make_api('quotas.tokens = { limit = "1000/month", unit = "tokens" }', "asgi")
    api.gate.spend("acme", "tokens", 5000)

    def preview():
        return api.gate.credits.preview(lambda credits: credits.add("acme", "tokens", 500))

    assert (preview().effects[-1], len(preview().warnings)) == ("It will still owe 3,500.", 1)
    assert "makes it a debt" in preview().warnings[0]
    api.clock.advance(86400)
    assert (preview().effects[-1], preview().warnings) == ("Its balance will be 500.", [])
