"""Why a caller was refused, and acting on it: the admin API, and the console in real Chromium."""

import re
import threading

import pytest
from playwright.sync_api import expect

from comporta import Policy, StoreUnavailable
from tests.admin.browsing import confirm, open_account, press, refresh
from tests.admin.setting import AWKWARD_NAMES, POLICY, TOKEN
from tests.monitoring.test_acting import lose_an_outcome
from tests.support.edges import code, read_until
from tests.support.processes import eventually

LIMITS = """
[routes."GET /search".limits]
searches = "2/minute"
trial = { limit = "1/minute", shadow = true }
terms = { limit = "9/hour", per = "query.q" }
slots = { concurrency = 3 }

[routes."POST /batch"]
batch = { max_items = 1 }
"""

on_two_stores = pytest.mark.parametrize("kind", ["sqlite", "redis"])


@pytest.fixture
def kind():
    return "memory"


@pytest.fixture
def api(make_api, empty_store, kind):
    return make_api(POLICY + LIMITS, "asgi", empty_store(kind))


def region(page, name):
    return page.get_by_role("region", name=name)


def test_every_limit_of_an_account_is_listed_with_its_own_values(api, admin):
    api.call("GET /search")
    with api.holding(1, "GET /search?q=a"):
        eventually(lambda: len(api.app.calls) == 2)
        limits = admin.get("/api/account/limits?name=acme").json()["limits"]
    assert {each["name"]: (each["used"], each["capacity"], each["per"]) for each in limits} == {
        "searches": (2, 2, []),
        "trial": (1, 1, []),
        "terms": (None, 9, ["query.q"]),
        "slots": (1, 3, []),
    }
    sandbox = admin.get("/api/account/limits?name=acme&environment=sandbox").json()["limits"][0]
    assert (sandbox["routes"], sandbox["used"], sandbox["capacity"]) == (["GET /search"], 0, 1)


def test_bad_input_to_the_endpoints(admin):
    assert admin.get("/api/refusals?of=nobody").status_code == 404
    assert admin.post("/api/blocks", json={"address": "0.0.0.0/0"}).status_code == 422
    assert admin.post("/api/blocks", json={"address": "192.0.2.1", "duration": "0s"}).status_code == 422
    assert admin.delete("/api/blocks?address=192.0.2.1").status_code == 404
    assert admin.delete("/api/account/idempotency?name=acme&idempotency_key=k").status_code == 404
    assert admin.get("/api/account/idempotency?name=acme&idempotency_key=é").status_code == 422


@on_two_stores
def test_from_the_overview_to_the_limit_that_refuses_an_account(api, page, console):
    name = AWKWARD_NAMES[4]
    api.statuses(5, "GET /search", secret=api.account(name))
    page.goto(f"{console}#token={TOKEN}")
    first = region(page, "Most refused").get_by_role("row").nth(1)
    refusal = ["searches", "GET /search", "429 rate_limit_exceeded", "3", "09:00", "09:00"]
    expect(first.get_by_role("cell")).to_have_text([name, *refusal])
    first.get_by_role("link").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    rows = region(page, "Refusals").get_by_role("row")
    expect(rows.nth(1).get_by_role("cell")).to_have_text(refusal)
    shadowed = region(page, "Refusals").get_by_role("group", name="Would have been refused")
    expect(shadowed.get_by_role("row").nth(1)).to_contain_text("shadow")
    limits = region(page, "Other limits").get_by_role("row")
    expect(limits.filter(has_text="searches")).to_contain_text("2 of 2")
    expect(limits.filter(has_text="terms")).to_contain_text("counted per query.q")


@on_two_stores
def test_from_a_request_id_to_a_block_by_keyboard_on_a_phone(api, page, console):
    request_id = api.call("GET /", secret="wrong").headers["x-request-id"]
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{console}#token={TOKEN}")
    page.get_by_role("link", name="Refusals").press("Enter")
    for asked, shown in (("nobody", "is not an account or an address"), (request_id, "401 unauthenticated")):
        page.get_by_label("Account, address or request id").fill(asked)
        page.keyboard.press("Enter")
        expect(region(page, "Refusals")).to_contain_text(shown)
    page.get_by_role("link", name="127.0.0.1").press("Enter")
    expect(page.get_by_label("Account, address or request id")).to_have_value("127.0.0.1")
    page.get_by_role("button", name="Block", exact=True).press("Enter")
    expect(page.get_by_label("Address or network")).to_have_value("127.0.0.1")
    page.keyboard.press("Enter")
    expect(region(page, "Blocks").get_by_role("row").last).to_contain_text("15 Jan 2030, 10:00")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    api.gate.housekeeper.run_now()
    assert code(api.call("GET /")) == "address_not_allowed"
    press(page, "Unblock")
    confirm(page, "Unblock")
    expect(region(page, "Blocks")).to_contain_text("No address is blocked.")
    page.get_by_role("link", name="Audit log").click()
    expect(page.get_by_role("row").filter(has_text="Ended a block")).to_contain_text("COMPORTA_ADMIN_TOKEN")


def test_a_page_that_loads_late_leaves_the_focus_where_the_operator_has_put_it(page, console):
    held = []
    page.route(re.compile("/api/me"), lambda request: held.append(request))
    page.goto(f"{console}#token={TOKEN}")
    link = page.get_by_role("link", name="Refusals")
    link.focus()
    eventually(lambda: page.title() and held)[0].continue_()  # Any call lets Playwright run the handler.
    expect(region(page, "Most refused")).to_be_visible()
    expect(link).to_be_focused()
    page.keyboard.press("Enter")
    expect(region(page, "Blocks")).to_be_visible()
    expect(page.get_by_role("main")).to_be_focused()


def look_up(page, console, idempotency_key):
    open_account(page, console)
    card = region(page, "Idempotency keys")
    card.get_by_label("Idempotency key").fill(idempotency_key)
    press(card, "Look up")
    return card


def test_settling_a_lost_outcome(api, page, console):
    lose_an_outcome(api)
    card = look_up(page, console, "k")
    expect(card).to_contain_text("Outcome unknown")
    press(card, "Forget")
    confirm(page, "Forget")
    assert api.call("POST /a", key="k").json()["call"] == 2


@on_two_stores
def test_a_refusal_that_crosses_a_bar_is_drawn_once(api, page, console, clock):
    admitted = threading.Event()
    api.gate.hooks.admitted.append(lambda _: admitted.set())
    with api.connect("POST /batch", "content-type: application/json", "content-length: 5") as connection:
        assert admitted.wait(20)
        open_account(page, console)
        hour = region(page, "Last hour").filter(has=page.get_by_role("slider"))
        expect(hour.locator("dd")).to_have_text(["1", "0", "0", "0"])
        clock.advance(60)
        connection.sendall(b"[1,2]")
        assert b" 413 " in read_until(connection, b"\r\n")
    refresh(page)
    expect(hour.locator("dd")).to_have_text(["0", "0", "1", "0"])
    expect(hour.locator(".figures")).to_have_text("09:01: Other 4xx 1")
    hour.get_by_role("slider").press("ArrowLeft")
    expect(hour.locator(".figures")).to_have_text("09:00: no requests")


def test_an_outage_under_local_limits_says_so(api, page, console, monkeypatch):
    def fail(change):
        raise StoreUnavailable("It is switched off.")

    api.gate.reload(Policy(on_store_down="local"))
    open_account(page, console)
    with monkeypatch.context() as patch:
        patch.setattr(api.gate.store, "apply", fail)
        refresh(page)
        expect(page.get_by_role("alert")).to_contain_text("Local limits are in force")


def test_forgetting_names_its_idempotency_key_and_typing_clears_the_result(api, page, console):
    api.call("POST /a", key="order-A")
    card = look_up(page, console, "order-A")
    expect(card.get_by_role("row").filter(has_text="Finished")).to_contain_text("order-A")
    press(card, "Forget")
    expect(page.get_by_role("dialog")).to_contain_text("“order-A”? Its request has finished")
    press(page.get_by_role("dialog"), "Cancel")
    card.get_by_label("Idempotency key").fill("order-B")
    expect(card.get_by_role("button", name="Forget")).to_have_count(0)


def test_an_idempotency_key_that_has_finished_since_it_was_looked_up_is_not_forgotten(api, page, console):
    lose_an_outcome(api)
    card = look_up(page, console, "k")
    expect(card).to_contain_text("Outcome unknown")
    api.gate.idempotency.forget("acme", "k")  # another operator settles it, and the caller tries again
    assert api.call("POST /a", key="k").status_code == 200
    press(card, "Forget")
    press(page.get_by_role("dialog"), "Forget")
    expect(page.get_by_role("dialog")).to_contain_text("is now finished")
    assert api.call("POST /a", key="k").headers["idempotent-replayed"] == "true"
