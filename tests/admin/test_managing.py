import pytest
from starlette.testclient import TestClient

from comporta import Caller
from comporta.admin import admin_app
from tests.admin.setting import AUTHORIZED, AWKWARD_NAMES, POLICY, TOKEN

ACME = {"name": "acme"}


@pytest.fixture
def store(store_url):
    return store_url


def test_any_printable_name_can_be_managed(api, admin):
    for name in AWKWARD_NAMES:
        assert admin.post("/api/accounts", json={"name": name, "limit": "1/minute"}).status_code == 201
        secret = admin.post("/api/account/keys", params={"name": name}).json()["secret"]
        assert api.statuses(2, "GET /", secret=secret) == [200, 429]
        assert admin.get("/api/account", params={"name": name}).json()["name"] == name
        latest = admin.get("/api/account/traffic", params={"name": name}).json()["points"][-1]
        assert (latest["admitted"], latest["limited"]) == (1, 1)
    assert [each["account"] for each in admin.get("/api/nearest").json()["accounts"]] == sorted(AWKWARD_NAMES)


def test_search_and_paging(api, admin):
    for number in range(7):
        api.gate.accounts.create(f"Shop {number}")
    pages, after = [], ""
    while after is not None:
        page = admin.get("/api/accounts", params={"search": "HOP", "limit": 3, "after": after}).json()
        pages.append([each["name"][-1] for each in page["accounts"]])
        after = page["next"]
    assert pages == [["0", "1", "2"], ["3", "4", "5"], ["6"]]


def test_an_override_applies_until_its_end(api, admin, clock):
    change = {"limit": "6 per minute", "quotas": {"reports": "9/day"}}
    account = admin.patch(
        "/api/account", params=ACME, json=change | {"overrides_end_at": "2030-01-15T10:00:00-03:00"}
    ).json()
    assert (account["effective_limit"], account["overrides_end_at"]) == ("6/minute", "2030-01-15T13:00:00Z")
    assert api.statuses(7, "POST /reports") == [200] * 6 + [429]
    clock.advance(3600)
    account = admin.get("/api/account", params=ACME).json()
    assert (account["effective_limit"], account["limit"], account["quotas"]) == ("4/minute", None, {})


def test_suspension_and_a_change_of_plan(api, admin):
    admin.patch("/api/account", params=ACME, json={"suspended": True})
    assert api.call("GET /").status_code == 403
    admin.patch("/api/account", params=ACME, json={"suspended": False, "plan": "business"})
    assert "q=100" in api.call("GET /").headers["ratelimit-policy"]
    plans = admin.get("/api/plans").json()
    assert plans["plans"][1] == {
        "name": "business",
        "limits": {"default": "100/minute"},
        "quotas": {"reports": "20/day"},
    }
    assert (plans["scopes"], plans["sandbox"]) == (["private:read"], True)


def test_the_life_of_an_api_key(api, admin, clock):
    old = admin.post("/api/account/keys", params=ACME, json={"scopes": ["private:read"]}).json()
    new = admin.post(f"/api/keys/{old['id']}/rotate", json={"old_expires_after": 60}).json()

    def statuses():
        return [api.call("GET /private", secret=each["secret"]).status_code for each in (old, new)]

    assert statuses() == [200, 200]
    clock.advance(60)
    assert statuses() == [401, 200]
    admin.patch(f"/api/keys/{old['id']}", json={"expires_at": None})
    assert admin.post(f"/api/keys/{new['id']}/revoke").json()["state"] == "revoked"
    assert statuses() == [200, 401]
    shown = admin.get("/api/account/keys", params=ACME).text + admin.get("/api/audit").text
    assert new["id"] in shown
    assert new["secret"] not in shown
    assert api.gate.keys.get(new["id"]).digest not in shown


def test_usage_and_reset(api, admin, clock):
    def used(**query):
        usage = admin.get("/api/account/usage", params=ACME | query).json()
        return [(each["used"], each["capacity"]) for each in usage["allowances"]]

    api.call("POST /reports")
    clock.advance(86400)
    api.statuses(2, "POST /reports")
    days = admin.get("/api/account/usage", params=ACME | {"days": 3}).json()["days"]
    assert days == {"reports": {"2030-01-14": 0, "2030-01-15": 1, "2030-01-16": 2}}
    assert (used(), used(environment="sandbox")) == ([(2, 4), (2, 2)], [(0, 2), (0, 1)])
    admin.post("/api/account/reset", params=ACME)
    assert used() == [(0, 4), (2, 2)]
    admin.post("/api/account/reset", params=ACME, json={"quotas": True})
    assert used() == [(0, 4), (2, 4)]


def test_the_audit_log_pages_through_changes_from_every_source(admin, clock):
    clock.advance(1)
    admin.patch("/api/account", params=ACME, json={"limit": "9/minute"})
    first = admin.get("/api/audit?limit=1").json()
    assert first["entries"] == [
        {
            "at": "2030-01-15T12:00:01Z",
            "actor": "admin",
            "who": "COMPORTA_ADMIN_TOKEN",
            "action": "account.set",
            "account": "acme",
            "details": {"limit": "9/minute"},
            "before": {"limit": None},
        }
    ]
    rest = admin.get("/api/audit", params={"after": first["next"]}).json()
    assert ([each["actor"] for each in rest["entries"]], rest["next"]) == (["python", "python"], None)


def test_the_nearest_accounts_are_read_afresh(api, admin, clock):
    def nearest():
        accounts = admin.get("/api/nearest").json()["accounts"]
        return [(each["account"], each["allowance"]["name"], each["allowance"]["used"]) for each in accounts]

    api.statuses(3, "GET /")
    api.call("GET /", secret=api.account("calm"))
    api.statuses(2, "POST /reports", secret=api.account("reporter"))
    assert nearest() == [("reporter", "reports", 2), ("acme", "default", 3)]
    clock.advance(60)
    assert nearest() == [("reporter", "reports", 2)]
    admin.patch("/api/account?name=reporter", json={"plan": "business"})
    assert nearest() == []


def test_accounts_that_the_application_keeps_can_be_nearest(make_api, store):
    api = make_api(POLICY, "asgi", store, identify=lambda _: Caller("theirs", scopes={"a"}, limit="2/minute"))
    api.statuses(2, "GET /")
    (found,) = (
        TestClient(admin_app(api.gate, TOKEN)).get("/api/nearest", headers=AUTHORIZED).json()["accounts"]
    )
    assert (found["account"], found["stored"], found["allowance"]["rate"]) == ("theirs", False, "2/minute")


def test_a_rotation_keeps_the_end_unless_one_is_given(admin):
    old = admin.post("/api/account/keys", params=ACME, json={"expires_at": "2031-01-01T00:00:00Z"}).json()
    bodies = {}, {"expires_at": "2032-01-01T00:00:00Z"}, {"expires_at": None}
    ends = [admin.post(f"/api/keys/{old['id']}/rotate", json=body).json()["expires_at"] for body in bodies]
    assert ends == ["2031-01-01T00:00:00Z", "2032-01-01T00:00:00Z", None]


def test_each_override_has_its_own_end(admin, clock):
    admin.patch("/api/account", params=ACME, json={"limit": "500/hour"})
    dated = {"overrides_end_at": "2030-01-15T13:00:00Z"}
    admin.patch("/api/account", params=ACME, json={"quotas": {"reports": "9/day"}} | dated)
    assert admin.patch("/api/account", params=ACME, json={"quotas": {"reports": None}} | dated).is_success
    clock.advance(3600)
    assert admin.get("/api/account", params=ACME).json()["effective_limit"] == "500/hour"


def test_names_are_found_and_ordered_as_a_person_would(api, admin):
    ordered = ["acme", "Água", "Bjørn", "João", "shop 9", "Shop 10", "zeta"]
    for name in ordered[:0:-1]:
        api.gate.accounts.create(name)

    def page(**query):
        found = admin.get("/api/accounts", params={"order": "natural", "limit": 3} | query).json()
        return found["previous"], [each["name"] for each in found["accounts"]], found["next"]

    assert page() == page(before="João") == (None, ordered[:3], "Bjørn")
    assert page(after="Bjørn") == page(before="zeta") == ("João", ordered[3:6], "Shop 10")
    assert page(after="Shop 10") == ("zeta", ["zeta"], None)
    assert (page(search="joao")[1], page(search="BJORN ")[1]) == (["João"], ["Bjørn"])
    assert admin.get("/api/accounts/look-alikes", params={"name": " SHOP  9"}).json() == {"names": ["shop 9"]}


def test_the_audit_log_of_one_account_outlives_it(api, admin, clock):
    api.account("other")
    for change in ({"plan": "business"}, {"plan": "default"}):
        clock.advance(1)
        admin.patch("/api/account", params=ACME, json=change)
    clock.advance(1)
    assert admin.delete("/api/account", params=ACME).is_success
    assert admin.get("/api/account", params=ACME).status_code == 404
    entries = admin.get("/api/audit?account=acme").json()["entries"]
    assert [each["account"] for each in entries] == ["acme"] * 5
    assert (entries[1]["before"], entries[1]["details"]) == ({"plan": "business"}, {"plan": "default"})


def test_credits_and_a_statement_in_pages(api, admin):
    for name in ("beta", "gone"):
        api.call("POST /reports", secret=api.account(name))
    admin.delete("/api/account?name=gone")
    credit = {"quota": "reports", "amount": 5, "id": "invoice-42"}
    assert [admin.post("/api/account/credits", params=ACME, json=credit).json()["new"] for _ in range(2)] == [
        True,
        False,
    ]
    assert api.statuses(3, "POST /reports") == [200] * 3
    quota = admin.get("/api/account/usage", params=ACME).json()["allowances"][-1]
    assert (quota["used"], quota["remaining"], quota["credits"]) == (3, 4, 4)
    first = admin.get("/api/statement?limit=2").json()
    days = {"from": "2030-01-01", "to": "2030-01-31"}
    assert first["rows"][0] == {
        "account": "acme",
        "quota": "reports",
        **days,
        "used": 3,
        "included": 2,
        "credits": 1,
        "overage": 0,
        "unit": None,
        "estimated": 0,
        "final": False,
        "id": next(api.gate.statement("acme")).id,
        "final_at": "2030-02-01T01:00:00Z",
        "timezone": "UTC",
        "deleted": False,
    }
    voiding = {"id": "invoice-42", "reason": "refunded"}
    voided = admin.post("/api/account/credits/void", params=ACME, json=voiding).json()
    assert (voided["state"], voided["lost"], api.call("POST /reports").status_code) == ("voided", 4, 429)
    assert admin.post("/api/account/credits/void", params=ACME, json={"id": "other"}).status_code == 404
    rest = admin.get("/api/statement", params={"after": first["next"]}).json()
    assert ([each["account"] for each in rest["rows"]], rest["next"]) == (["gone"], None)
    assert "accounts restore" in admin.post("/api/accounts", json={"name": "gone"}).text
    assert admin.post("/api/account/restore", params={"name": "gone"}).json()["name"] == "gone"


def test_looking_at_the_nearest_accounts_changes_none_of_them(make_api, store, clock):
    api = make_api(POLICY, "asgi", store, identify=lambda headers: Caller("theirs", headers["x-plan"]))
    accounts, admin = api.gate.accounts, TestClient(admin_app(api.gate, TOKEN), headers=AUTHORIZED)

    def nearest():
        return [each["allowance"]["rate"] for each in admin.get("/api/nearest").json()["accounts"]]

    api.call("GET /", {"x-plan": "default"})
    accounts.set("theirs", limit="3/minute")
    api.call("GET /", {"x-plan": "default"})
    accounts.set("theirs", limit=None)
    assert (nearest(), accounts.get("theirs").limit) == (["4/minute"], None)
    api.call("GET /", {"x-plan": "business"})
    clock.advance(20)
    shown = admin.get("/api/account", params={"name": "theirs"}).json()
    assert (nearest(), shown["plan"], shown["plan_source"]) == ([], "business", "application")
    accounts.delete("theirs")
    assert (nearest(), list(accounts.find("theirs"))) == ([], [])


def test_an_error_names_a_member_that_is_missing_or_unknown(admin):
    for body, field in (({}, "name"), ({"name": "new", "plann": "business"}, "plann")):
        assert admin.post("/api/accounts", json=body).json()["field"] == field


def test_a_deleted_account_is_told_apart_from_an_unknown_one(api, admin):
    api.gate.accounts.delete("acme")
    assert "It was deleted" in admin.get("/api/account?name=acme").json()["detail"]
    assert admin.get("/api/account?name=other").json()["detail"] == "There is no account 'other'."
