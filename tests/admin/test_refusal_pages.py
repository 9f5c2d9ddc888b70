"""The console's lists of refusals and its searches, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.admin.browsing import open_account, press, refresh
from tests.admin.setting import TOKEN
from tests.monitoring.support import admit, refuse
from tests.monitoring.test_looking_up import POLICY

ROUTES = "".join(f'routes."GET /r{number}".scope = "private"\n' for number in range(3))


@pytest.fixture
def api(make_api):
    return make_api(POLICY + ROUTES, "asgi")


def look_up(page, text):
    page.get_by_label("Account, address or request id").fill(text)
    page.keyboard.press("Enter")


def test_yesterdays_refusals_are_found_by_any_spelling_and_shadow_ones_stand_apart(api, page, console, clock):
    api.account("Mercado Ipê")
    request_id = refuse(api.gate, 2, "Mercado Ipê")
    for _ in range(377):
        admit(api.gate, "Mercado Ipê", "/search")
    refuse(api.gate, 7)
    clock.advance(86400)
    refuse(api.gate)

    page.goto(f"{console}#token={TOKEN}")
    page.get_by_role("link", name="Look up a caller").click()
    look_up(page, "mercado ipe")
    card = page.get_by_role("region", name="Refusals in the last 7 days")
    expect(card).to_contain_text("The account that matches is “Mercado Ipê”.")
    expect(card.locator("table").first.locator("tbody tr")).to_contain_text(["15 Jan 2030, 09:00"])
    shadowed = card.get_by_role("group", name="Would have been refused")
    expect(shadowed).to_contain_text("would have refused 376 times")
    expect(card).not_to_contain_text("429")

    look_up(page, f"X-Request-Id: {request_id}")
    expect(card.get_by_role("link", name="192.0.2.1")).to_be_visible()

    open_account(page, console)
    count = page.get_by_role("region", name="Refusals").locator("[data-title=Count]")
    expect(count).to_have_text("1")
    page.get_by_label("When").select_option(label="Yesterday")
    expect(page.get_by_role("region", name="Refusals on 15 Jan")).to_be_visible()
    expect(count).to_have_text("7")

    page.goto(f"{console}#audit?account=MERCADO")
    expect(page.get_by_role("main")).to_contain_text("These are the changes to 'Mercado Ipê'.")
    expect(page.get_by_role("row").last).to_contain_text("Mercado Ipê")


def test_many_refused_callers_are_paged_and_the_keyboard_keeps_its_place(api, page, console):
    for number in range(120):
        refuse(api.gate, account=f"shop {number}")
    for number in range(3):
        refuse(api.gate, 5 - number, path=f"/r{number}")
    page.set_viewport_size({"width": 375, "height": 667})
    page.goto(f"{console}#token={TOKEN}")
    expect(page.get_by_role("region", name="Most refused")).to_contain_text("Showing 5 of 123, page 1 of 25")
    page.goto(f"{console}#refusals")
    card = page.get_by_role("region", name="Refusals in the last hour")

    # Three rows have the same link. The focused one moves up, from the third place to the second.
    row = card.get_by_role("row").filter(has_text="GET /r2")
    row.get_by_role("link").focus()
    refuse(api.gate, 2, path="/r2")
    refresh(page)
    expect(row.locator("[data-title=Count]")).to_have_text("5")
    expect(row.get_by_role("link")).to_be_focused()
    page.keyboard.press("Tab")
    expect(card.get_by_role("row").filter(has_text="GET /r1").get_by_role("link")).to_be_focused()

    card.get_by_role("button", name="Next").focus()
    for _ in range(13):
        page.keyboard.press("Enter")
    expect(card).to_contain_text("Showing 3 of 123, page 13 of 13")
    expect(card.get_by_role("button", name="Next")).to_be_focused()
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    press(page, "Go to Blocks")
    expect(page.get_by_role("button", name="Block", exact=True)).to_be_in_viewport()


def test_the_accounts_nearest_their_limits_are_paged_and_found_by_any_spelling(api, page, console):
    for name in ["Bjørn & João", *(f"shop {number}" for number in range(11))]:
        api.account(name, limit="1/hour")
        admit(api.gate, name)
    page.goto(f"{console}#token={TOKEN}")
    card = page.get_by_role("region", name="Nearest their limits")
    press(card, "Next")
    expect(card).to_contain_text("Showing 2 of 12, page 2 of 2")
    card.get_by_label("Filter by account").fill("BJORN joao")
    expect(card.get_by_role("link")).to_have_text(["Bjørn & João"])
