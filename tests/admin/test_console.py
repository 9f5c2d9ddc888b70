"""The console in real Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

from comporta.admin import admin_app
from tests.admin.setting import AWKWARD_NAMES, TOKEN
from tests.support.edges import asgi_serving
from tests.support.processes import program

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def console(api):
    with asgi_serving(Starlette(routes=[Mount("/ops", admin_app(api.gate, TOKEN))])) as url:
        yield f"{url}/ops/"


@pytest.fixture
def page(browser, console):
    faults = []
    with browser.new_context(timezone_id="America/Sao_Paulo") as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        # Breaches of the content security policy arrive as errors, and so do the 4xx that tests ask for.
        page.on(
            "console", lambda line: line.type != "error" or "status of 4" in line.text or faults.append(line)
        )
        page.on("request", lambda request: request.url.startswith(console) or faults.append(request.url))
        yield page
    assert not faults


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def confirm(page, name):
    press(page.get_by_role("dialog"), name)
    expect(page.get_by_role("dialog")).to_have_count(0)


def total(page, card, outcome):
    return page.get_by_role("region", name=card).get_by_title(outcome, exact=True)


def test_from_signing_in_to_a_raised_limit(api, console, page):
    page.goto(console)
    page.get_by_label("Admin token").fill("wrong")
    press(page, "Sign in")
    expect(page.get_by_role("status")).to_have_text("That is not the admin token.")
    page.get_by_label("Admin token").fill(TOKEN)
    press(page, "Sign in")

    page.get_by_role("link", name="Accounts").click()
    page.get_by_label("Name", exact=True).fill("Blue Harbor")
    press(page, "Create account")
    press(page, "Create API key")
    confirm(page, "Create API key")
    secret = page.locator("#secret").inner_text()

    assert api.statuses(6, "GET /", secret=secret) == [200] * 4 + [429] * 2
    expect(total(page, "Last hour", "Limited (429)")).to_have_text("2")  # with no reload
    page.get_by_role("link", name="Overview").click()
    expect(total(page, "Traffic", "Admitted")).to_have_text("4")
    expect(total(page, "Traffic", "Limited (429)")).to_have_text("2")
    page.get_by_role("row").filter(has_text="4 of 4").get_by_role("link", name="Blue Harbor").click()

    page.get_by_label("Limit override").fill("1.200/minute")
    press(page, "Save")
    expect(page.get_by_text("is ambiguous")).to_be_visible()
    page.get_by_label("Limit override").fill("120/minute")
    page.get_by_label("Overrides end").fill("2030-01-15T10:00")
    press(page, "Save")
    expect(page.get_by_text("4 of 120")).to_be_visible()
    assert api.statuses(3, "GET /", secret=secret) == [200] * 3
    assert api.gate.accounts.get("Blue Harbor").overrides_end_at == api.clock() + 3600

    press(page, "Sign out")
    page.reload()
    expect(page.get_by_label("Admin token")).to_be_visible()


def test_ending_api_keys_resetting_and_suspending(api, console, page):
    api.statuses(2, "POST /reports")
    page.goto(f"{console}#token={TOKEN}")
    page.get_by_role("link", name="acme").click()
    assert TOKEN not in page.url
    expect(page.get_by_text("2 in all")).to_be_visible()
    press(page, "Reset")
    page.get_by_label("And of its quotas").check()
    confirm(page, "Reset")
    assert api.used("reports") == 0

    press(page, "Rotate")
    page.get_by_label("still works for").select_option("No longer")
    confirm(page, "Rotate")
    secret = page.locator("#secret").inner_text()
    assert (api.call("GET /").status_code, api.call("GET /", secret=secret).status_code) == (401, 200)
    press(page, "Set expiry")
    page.get_by_label("Expires").fill("2030-01-16T09:00")
    confirm(page, "Set expiry")
    assert api.gate.keys.get(secret).expires_at == api.clock() + 86400
    press(page, "Revoke")
    confirm(page, "Revoke")
    assert api.call("GET /", secret=secret).status_code == 401

    api.gate.accounts.set("acme", limit="7/minute")  # by someone else, after the page was loaded
    page.get_by_label("Suspended").check()
    press(page, "Save")
    expect(page.get_by_text("Saved.")).to_be_visible()
    account = api.gate.accounts.get("acme")
    assert (account.suspended, account.limit) == (True, "7/minute")


def test_names_stay_text_and_pages_fit_a_phone(api, console, page):
    def fits():
        return page.locator("html").evaluate("root => root.scrollWidth <= root.clientWidth")

    names = [*AWKWARD_NAMES, "W" * 200]
    for name in [*(f"shop {number:02}" for number in range(60)), *names]:
        api.gate.accounts.create(name)
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(f"{console}#token={TOKEN}")
    expect(page.get_by_role("heading", name="Traffic")).to_be_visible()
    assert fits()
    for name in names:
        page.get_by_role("link", name="Accounts").click()
        page.get_by_role("link", name=name, exact=True).dispatch_event("click")
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
        assert fits()
    page.get_by_role("link", name="Audit log").click()
    expect(page.get_by_text("account.create").first).to_be_visible()
    assert fits()

    page.get_by_role("link", name="Accounts").click()
    page.get_by_role("link", name="Next page").click()
    expect(page.get_by_role("link", name="shop 59")).to_be_visible()
    page.get_by_label("Search by name").fill("<IMG")
    expect(page.locator("tbody a")).to_have_text([AWKWARD_NAMES[4]])
    expect(page.locator("main img")).to_have_count(0)
    assert fits()
