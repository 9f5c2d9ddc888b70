"""What every form and dialog of the console does about warnings, stale pages and errors."""

import re

import pytest
from playwright.sync_api import expect

from tests.admin.browsing import confirm, open_account, press
from tests.admin.setting import TOKEN
from tests.support.processes import eventually


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


def expect_error_beside(control, text):
    expect(control).to_have_attribute("aria-invalid", "true")
    expect(control).to_be_focused()
    message = control.page.locator(f"#{control.get_attribute('aria-describedby')}")
    expect(message).to_contain_text(text)
    expect(message).to_be_in_viewport(ratio=1)
    expect(control).to_be_in_viewport()


def test_errors_are_in_view_beside_their_fields_on_a_phone(api, console, page):
    page.set_viewport_size({"width": 375, "height": 667})
    open_account(page, console)
    zone = page.get_by_label("Time zone")
    zone.fill("Lisbon/Europe")
    zone.evaluate("control => control.scrollIntoView({ block: 'end' })")
    page.keyboard.press("Enter")
    expect_error_beside(zone, "is not a time zone")
    zone.fill("")
    expect(zone).not_to_have_attribute("aria-invalid", "true")

    api.gate.credits.add("acme", "reports", 5, id="INV-1")
    press(page, "Add credits")
    expect(page.get_by_label("Id, such as")).to_have_value("")
    page.get_by_label("Id, such as").fill("inv-1")
    page.get_by_label("Amount").fill("50,000")
    expires = page.get_by_label("Expires")
    expires.press_sequentially("02012031")
    page.keyboard.press("Enter")
    expect_error_beside(expires, "Give both a date and a time")
    expires.fill("20310-02-01T10:00")
    page.keyboard.press("Enter")
    expect_error_beside(expires, "a year of four digits")
    expires.fill("2031-02-01T10:00")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("status")).to_contain_text("a credit with the id “INV-1”")
    confirm(page, "Add credits anyway")
    assert [each.amount for each in api.gate.credits.list("acme")] == [50_000, 5]


def test_one_override_is_changed_alone_and_a_stale_page_changes_nothing(api, console, page):
    accounts, dialog = api.gate.accounts, page.get_by_role("dialog")
    accounts.set("acme", limit="5000/hour")
    accounts.set("acme", limit="9000/hour", overrides_end_at=api.clock() + 86400.5)
    open_account(page, console)
    row = page.get_by_role("region", name="Overrides").get_by_role("row").filter(has_text="default")
    press(row, "Change")
    dialog.get_by_role("combobox").select_option("5000/hour")
    dialog.get_by_label("Rate", exact=True).fill("500/hour")
    expect(dialog).to_contain_text(
        "It will have 9000/hour until 16 Jan 2030, 09:00, then 500/hour with no end."
    )
    confirm(page, "Change")

    press(row, "Remove")
    expect(dialog).to_contain_text("It will have 500/hour with no end.")
    accounts.set("acme", limit="7/hour", replacing=None)
    press(dialog, "Remove")
    expect(dialog).to_contain_text("has changed since you saw it")
    expect(dialog).to_contain_text("It will have 7/hour with no end.")
    expect(row).to_contain_text("then 7/hour")
    confirm(page, "Remove")
    assert [each.rate for each in accounts.get("acme").living_overrides(api.clock())] == ["7/hour"]

    page.get_by_label("Time zone").fill("Asia/Tokyo")
    accounts.set("acme", timezone="Europe/Lisbon")
    press(page, "Save")
    expect(page.get_by_text("Its time zone is now Europe/Lisbon.")).to_be_visible()
    expect(page.get_by_label("Time zone")).to_have_value("Europe/Lisbon")


def test_a_double_click_a_closed_dialog_and_a_revoked_token(api, console, page):
    page.goto(f"{console}#token={api.gate.tokens.create('ana', 'operator').secret}")
    page.get_by_role("link", name="Accounts").click()
    page.get_by_label("Name", exact=True).fill("Acme")
    press(page, "Create account")
    expect(page.get_by_role("button", name="Create account anyway")).to_be_visible()
    page.get_by_role("button", name="Create account anyway").hover()
    page.mouse.down(click_count=2)  # This is the second half of a double click.
    page.mouse.up(click_count=2)

    held, released = [], []
    page.route(
        re.compile("/restore"), lambda request: request.continue_() if released else held.append(request)
    )
    press(page, "Restore")
    page.get_by_label("Name of the deleted account").fill("nobody")
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    eventually(lambda: page.title() and held)  # Any call lets Playwright run the handler.
    released.append(True)
    for request in held:
        request.continue_()
    banner = page.get_by_role("alert")
    expect(banner).to_contain_text("Bring a deleted account back: There is no deleted account 'nobody'.")
    page.clock.run_for(2000)
    press(banner, "Dismiss")
    assert [each.name for each in api.gate.accounts.find()] == ["acme"]

    api.gate.tokens.revoke("ana")
    page.get_by_label("Search by name").fill("a")
    expect(banner).to_have_text("You have been signed out. The admin token “ana” has been revoked.")
    page.get_by_label("Admin token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="acme")).to_be_visible()
