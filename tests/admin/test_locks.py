"""Ending a lock, through the admin API and in the console."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.admin.browsing import confirm, press
from tests.admin.setting import TOKEN

EXISTING = (Path(__file__).parents[1] / "support" / "existing.toml").read_text()
SECOND_GUARD = """
[routes."POST /pin"]
limits.pins = { limit = "1/hour", per = ["account", "query.card"], counts = [403], lock_for = "15m" }
"""
ANA = "<b>ana</b>@example.com"


@pytest.fixture
def api(make_api):
    return make_api(EXISTING + SECOND_GUARD, "asgi")


def log_in(api, times=1):
    return api.statuses(times, "POST /login", {"x-status": "401"}, json={"email": ANA})


def test_an_operator_ends_a_lock_and_the_audit_log_does_not_get_the_value(api, admin):
    assert admin.get("/api/guards").json()["guards"] == [
        {"route": "POST /login", "values": ["body.email"]},
        {"route": "POST /pin", "values": ["account", "query.card"]},
        {"route": "POST /pin", "values": ["origin", "query.card"]},
    ]
    assert log_in(api, 4) == [401, 401, 401, 429]
    body = {"route": "POST /login", "values": [ANA]}
    viewer = {"authorization": f"Bearer {api.gate.tokens.create('support', 'viewer')[0]}"}
    assert admin.post("/api/locks/end", json=body, headers=viewer).status_code == 403
    assert log_in(api) == [429]

    assert (
        "is locked for these values" in admin.post("/api/preview/locks/end", json=body).json()["effects"][0]
    )
    assert log_in(api) == [429]

    api.clock.advance(1)
    assert admin.post("/api/locks/end", json=body).json() == {"unlocked": True}
    assert admin.post("/api/locks/end", json=body).json() == {"unlocked": False}
    assert log_in(api) == [401]
    entry = admin.get("/api/audit").json()["entries"][0]
    assert (entry["action"], entry["actor"], entry["who"]) == ("lock.end", "admin", "COMPORTA_ADMIN_TOKEN")
    assert "example.com" not in repr(list(api.gate.store.dump()))


@pytest.mark.parametrize(
    ("route", "values", "status"),
    [
        ("POST /logon", [ANA], 404),
        ("login", [ANA], 422),
        ("/static/*", [ANA], 422),
        ("POST /login", [], 422),
        ("POST /login", [ANA, ANA], 422),
        ("POST /login", ANA, 422),
        ("POST /pin", [ANA, "1"], 422),
        ("POST /pin", ["\0" + ANA * 100, ""], 422),
    ],
)
def test_bad_input_gets_an_error_that_does_not_repeat_the_values(admin, route, values, status):
    answer = admin.post("/api/locks/end", json={"route": route, "values": values})
    assert answer.status_code == status
    assert "example.com" not in answer.text


def test_unlocking_in_the_console_on_a_phone(api, page, console):
    log_in(api, 4)
    assert api.statuses(2, "POST /pin?card=7", {"x-status": "403"}) == [403, 429]
    api.clock.advance(1)
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{console}#token={TOKEN}")
    page.get_by_role("link", name="Refusals").click()
    outcome = page.get_by_role("region", name="Locks", exact=True).get_by_role("status")

    press(page, "Unlock")
    page.get_by_label("email (body)").fill("anna@example.com")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("There was no lock")
    page.get_by_label("email (body)").fill(ANA)
    confirm(page, "Unlock")
    expect(outcome).to_contain_text("Ended any lock on POST /login")
    expect(outcome).to_be_focused()
    assert log_in(api) == [401]

    press(page, "Unlock")
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("combobox").select_option(label="POST /pin, by account and card (query)")
    dialog.get_by_label("account", exact=True).fill("acme")
    dialog.get_by_label("card (query)", exact=True).fill("7")
    confirm(page, "Unlock")
    assert api.call("POST /pin?card=7").status_code == 200
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    page.get_by_role("link", name="Audit log").click()
    expect(page.get_by_role("row").filter(has_text="Ended a lock")).to_have_count(2)
    assert not [url for url in urls if "example.com" in url]
