"""The console in real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from comporta.engine.origin.proxy_notices import ProxyNotice
from comporta.monitoring.notices import Notices
from tests.admin.browsing import confirm, fits, open_account, press, refresh
from tests.admin.setting import AWKWARD_NAMES, TOKEN
from tests.support.processes import eventually, redis_server


@pytest.fixture
def store(request, tmp_path):
    if "store_url" in request.fixturenames:
        return request.getfixturevalue("store_url")
    if "own_redis" in request.fixturenames:
        return request.getfixturevalue("own_redis").url
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def own_redis(tmp_path):
    with redis_server(tmp_path) as server:
        yield server


def override_row(page, name):
    return page.get_by_role("region", name="Overrides").get_by_role("row").filter(has_text=name)


def override(page, name, rate, ends=""):
    press(override_row(page, name), "Override")
    page.get_by_label("Rate", exact=True).fill(rate)
    page.get_by_label("Ends").fill(ends)
    confirm(page, "Override")


def total(page, card, outcome):
    return page.get_by_role("region", name=card).get_by_title(outcome, exact=True)


@pytest.mark.parametrize("store_url", ["redis"], indirect=True)
def test_from_signing_in_to_a_raised_limit(store_url, api, console, page):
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
    page.clock.run_for(2000)
    expect(total(page, "Last hour", "Limited (429)")).to_have_text("2")  # with no reload
    page.get_by_role("link", name="Overview").click()
    expect(total(page, "Traffic", "Admitted")).to_have_text("4")
    expect(total(page, "Traffic", "Limited (429)")).to_have_text("2")
    page.get_by_role("row").filter(has_text="4 of 4").get_by_role("link", name="Blue Harbor").click()

    press(override_row(page, "default"), "Override")
    page.get_by_label("Rate", exact=True).fill("1.200/minute")
    press(page.get_by_role("dialog"), "Override")
    expect(page.get_by_text("is ambiguous")).to_be_visible()
    confirm(page, "Cancel")
    override(page, "default", "120/minute", "2030-01-15T10:00")
    expect(page.get_by_text("4 of 120")).to_be_visible()
    assert api.statuses(3, "GET /", secret=secret) == [200] * 3
    assert api.gate.accounts.get("Blue Harbor").overrides_at(api.clock()).change_at == api.clock() + 3600

    press(page, "Sign out")
    page.reload()
    expect(page.get_by_label("Admin token")).to_be_visible()


@pytest.mark.parametrize("store_url", ["sqlite", "redis"], indirect=True)
def test_ending_api_keys_resetting_and_suspending(store_url, api, console, page):
    api.statuses(2, "POST /reports")
    ends_at = api.gate.keys.expire(api.secret, api.clock() + 9000).expires_at
    page.goto(f"{console}#token={TOKEN}")
    page.get_by_role("link", name="acme").click()
    assert TOKEN not in page.url
    expect(page.get_by_text("2 in all")).to_be_visible()
    press(page, "Reset")
    page.get_by_label("And of its quotas").check()
    confirm(page, "Reset")
    assert (api.used("reports"), api.gate.usage("acme").quotas[0].remaining) == (2, 2)

    press(page, "Rotate")
    page.get_by_label("still works for").select_option("No longer")
    confirm(page, "Rotate")
    secret = page.locator("#secret").inner_text()
    assert (api.call("GET /").status_code, api.call("GET /", secret=secret).status_code) == (401, 200)
    assert api.gate.keys.get(secret).expires_at == ends_at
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
    names = [*AWKWARD_NAMES, "M" * 200]
    for name in [*(f"shop {number:02}" for number in range(60)), *names]:
        api.gate.accounts.create(name)
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(f"{console}#token={TOKEN}")
    expect(page.get_by_role("heading", name="Traffic")).to_be_visible()
    assert fits(page)
    page.get_by_role("link", name="Accounts").click()
    addresses = {
        name: page.get_by_role("link", name=name, exact=True).get_attribute("href") for name in names
    }
    for name, address in addresses.items():
        page.goto(console + address)
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
        assert fits(page)
    page.get_by_role("link", name="Audit log").click()
    expect(page.get_by_text("Created the account").first).to_be_visible()
    assert fits(page)

    page.get_by_role("link", name="Accounts").click()
    page.get_by_role("link", name="Next page").click()
    expect(page.get_by_role("link", name="shop 59")).to_be_visible()
    page.get_by_role("link", name="Previous page").click()
    expect(page.get_by_role("link", name="shop 00")).to_be_visible()
    page.get_by_label("Search by name").fill("acai")
    expect(page.locator("tbody a")).to_have_text([AWKWARD_NAMES[3]])
    page.get_by_label("Search by name").fill("<IMG")
    expect(page.locator("tbody a")).to_have_text([AWKWARD_NAMES[4]])
    expect(page.locator("main img")).to_have_count(0)
    assert fits(page)


def test_each_override_has_its_own_end_and_the_audit_log_tells_the_story(api, console, page, clock):
    api.account("other")
    open_account(page, console)
    for change in (
        ("default", "500/hour"),
        ("reports", "9/day", "2030-01-22T09:00"),
        ("default", "900/hour", "2030-01-16T09:00"),
    ):
        clock.advance(1)
        override(page, *change)
    expect(override_row(page, "default")).to_contain_text("900/hour until 16 Jan 2030, 09:00, then 500/hour")
    clock.advance(86400)
    press(override_row(page, "reports"), "Remove")
    confirm(page, "Remove")
    assert [each.rate for each in api.gate.accounts.get("acme").living_overrides(clock())] == ["500/hour"]

    page.get_by_role("link", name="Its changes").click()
    newest = page.get_by_role("region", name="Audit log").locator("tbody tr").first
    expect(newest).to_contain_text("quota reports: 9/day until 22 Jan 2030, 09:00 → none")
    expect(newest).to_contain_text("COMPORTA_ADMIN_TOKEN")
    expect(page.get_by_role("link", name="other")).to_have_count(0)


def test_mistakes_are_named_before_saving(api, console, page):
    open_account(page, console, "&environment=sandbox")
    press(page, "Create API key")
    dialog = page.get_by_role("dialog")
    page.get_by_label("Expires").fill("2020-01-01T00:00")
    press(dialog, "Create API key")
    expect(dialog).to_contain_text("That time has passed")
    page.get_by_label("Expires").fill("")
    page.get_by_label("Scopes").fill("private:raed")
    press(dialog, "Create API key")
    expect(dialog).to_contain_text("No route asks for private:raed")
    assert len(list(api.gate.keys.find())) == 1
    confirm(page, "Create API key anyway")
    assert api.gate.keys.get(page.locator("#secret").inner_text()).sandbox

    page.get_by_role("link", name="Accounts").click()
    for name, says in (
        ("acme ", "The account 'acme' already exists."),
        ("Acme", "There is already an account named “acme”."),
    ):
        page.get_by_label("Name", exact=True).fill(name)
        press(page, "Create account")
        expect(page.get_by_role("status")).to_have_text(says)
    press(page, "Create account anyway")
    press(page, "Delete")
    page.get_by_label("Type its name").fill("acme")
    press(dialog, "Delete")
    expect(dialog).to_contain_text("not this account's name")
    page.get_by_label("Type its name").fill("Acme")
    confirm(page, "Delete")
    expect(page.locator("tbody a")).to_have_text(["acme"])


def test_a_form_shows_what_is_stored(api, console, page):
    open_account(page, console)
    page.get_by_label("Time zone").fill("europe/lisbon")
    api.gate.accounts.set("acme", plan="business", suspended=True)
    refresh(page)
    expect(page.get_by_label("Suspended")).to_be_checked()
    expect(page.get_by_role("combobox", name="Plan")).to_have_value("business")
    press(page, "Save")
    expect(page.get_by_text("Saved.")).to_be_visible()
    expect(page.get_by_label("Time zone")).to_have_value("Europe/Lisbon")
    api.gate.accounts.set("acme", timezone=None)
    refresh(page)
    expect(page.get_by_label("Time zone")).to_have_value("")
    expect(page.get_by_text("Saved.")).to_have_count(0)


def test_an_outage_is_said_plainly_and_ends_by_itself(own_redis, api, console, page):
    open_account(page, console)
    alert = page.get_by_role("alert")
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)  # so that only Retry retries
    with own_redis.frozen():
        refresh(page)
        expect(alert).to_contain_text(re.compile(r"The store is unavailable.* is from .*\d\d:\d\d:\d\d"))
        expect(page.locator("main.stale h1")).to_have_text("acme")
    press(alert, "Retry")
    expect(alert).to_be_hidden()
    page.clock.resume()
    own_redis.kill()
    page.get_by_role("link", name="Accounts").click()
    expect(page.get_by_role("heading", name="This page could not be loaded")).to_be_visible()
    own_redis.start()
    # Nobody presses Retry. The page's own timer is only made to fire sooner.
    eventually(lambda: page.clock.run_for(2000) or page.get_by_role("link", name="acme").is_visible())
    expect(page.get_by_role("link", name="acme")).to_be_visible()
    expect(alert).to_be_hidden()


def test_by_keyboard_alone_on_a_phone(api, console, page, clock):
    focused = page.locator(":focus")

    def go_to(role, name, then="Enter"):
        target = page.get_by_role(role, name=name, exact=True).first
        expect(target).to_be_visible()
        for _ in range(40):
            if target.evaluate("element => element === document.activeElement"):
                return page.keyboard.press(then)
            page.keyboard.press("Tab")
        pytest.fail(f"Tab does not reach {name}")

    api.statuses(5, "GET /")
    api.gate.monitor.flush()
    clock.advance(60)
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(console)
    expect(page.get_by_label("Admin token")).to_be_focused()
    page.keyboard.insert_text(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Traffic")).to_be_visible()
    go_to("link", "Accounts")
    go_to("link", "acme")
    go_to("slider", "Requests per minute", "ArrowLeft")
    api.call("GET /")
    refresh(page)
    expect(total(page, "Last hour", "Admitted")).to_have_text("5")
    expect(focused).to_have_attribute("aria-valuetext", "09:00: Admitted 4, Limited (429) 1")

    go_to("button", "Revoke")
    expect(focused).to_have_text("Cancel")
    page.keyboard.press("Enter")
    expect(focused).to_have_text("Revoke")
    go_to("button", "Create API key")
    page.keyboard.press("Enter")
    expect(focused).to_have_text("Copy")
    expect(page.locator("#secret")).to_be_in_viewport(ratio=1)
    page.keyboard.press("Enter")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert (api.statuses(1, "GET /", secret=copied), api.statuses(1, "GET /"), fits(page)) == (
        [200],
        [200],
        True,
    )


def test_a_viewer_is_offered_no_change_and_leaves_when_revoked(api, console, page):
    page.goto(f"{console}#token={TOKEN}")
    page.get_by_role("link", name="Tokens").click()
    press(page, "Create token")
    page.get_by_label("Name", exact=True).fill("support")
    confirm(page, "Create token")
    open_account(page, console, token=page.locator("#secret").inner_text())
    expect(page.get_by_role("banner")).to_contain_text("support (viewer)")
    expect(page.get_by_role("button")).to_have_text(["Sign out", "Look up"])
    expect(page.get_by_label("Suspended")).to_be_disabled()
    api.gate.tokens.revoke("support")
    refresh(page)
    expect(page.get_by_label("Admin token")).to_be_visible()


def test_the_overview_warns_of_a_proxy_that_is_not_trusted(api, console, page):
    notices = Notices(api.gate.store)
    notices.proxy_noticed(ProxyNotice("100.64.0.9", "X-Forwarded-For", True, False))
    notices.send()
    page.goto(f"{console}#token={TOKEN}")
    expect(page.locator(".warning")).to_contain_text("100.64.0.9")


def test_an_unlimited_quota_and_one_of_nothing(api, console, page):
    open_account(page, console)
    override(page, "reports", "unlimited")
    assert api.statuses(3, "POST /reports") == [200] * 3
    refresh(page)
    expect(page.get_by_text("3 used")).to_be_visible()
    override(page, "reports", "0/month")
    expect(page.get_by_text("3 of 0")).to_be_visible()


def test_credits_and_a_billing_day(api, console, page):
    open_account(page, console)
    press(page, "Add credits")
    page.get_by_label("Amount").fill("1.000")
    press(page.get_by_role("dialog"), "Add credits")
    expect(page.get_by_role("dialog")).to_contain_text("no separators")
    page.get_by_label("Amount").fill("1000")
    page.get_by_label("Id, such as").fill("paid 2030-01-02T03:04:05Z")
    confirm(page, "Add credits")
    assert api.statuses(3, "POST /reports") == [200] * 3
    page.get_by_label("Billing day").fill("17")
    press(page, "Save")
    expect(page.get_by_role("region", name="Settings")).to_contain_text("from 1 Jan 2030 to 16 Feb 2030")
    expect(page.get_by_role("status").filter(has_text="That month will have 47 days")).to_be_visible()
    press(page, "Save anyway")
    statement = page.get_by_role("region", name="Statement")
    expect(statement.get_by_role("cell")).to_contain_text(["1 Jan to 16 Feb", "3", "2", "1", "0"])
    expect(page.get_by_role("region", name="Credits").locator(".amount")).to_have_text(["1,000", "1", "999"])
    expect(page.locator(".parts > *")).to_have_text(["Included", "2 of 2", "Credits", "1 used, 999 left"])
    expect(page.get_by_text("999 left in all")).to_be_visible()
    page.get_by_role("link", name="Its changes").click()
    expect(page.get_by_role("region", name="Audit log")).to_contain_text("id: paid 2030-01-02T03:04:05Z")


def test_voiding_a_credit_and_restoring_an_account(api, console, page):
    api.gate.credits.add("acme", "reports", 500_000, id="<b>typo</b>", reason="<i>invoice</i>")
    assert api.statuses(3, "POST /reports") == [200] * 3
    open_account(page, console)
    press(page, "Void")
    expect(page.get_by_role("dialog")).to_contain_text(
        "“acme” will lose the 499,999 of reports that “<b>typo</b>” has left."
    )
    page.get_by_label("Reason (optional)").fill("meant 50,000")
    confirm(page, "Void")
    cells = page.get_by_role("region", name="Credits").get_by_role("cell")
    history = (
        "Added 15 Jan 2030, 09:00<i>invoice</i>Voided 15 Jan 2030, 09:00, with 499,999 unspentmeant 50,000"
    )
    voided = ["<b>typo</b>reports", "voided", "500,000", "1", "0", history, ""]
    expect(cells).to_have_text(voided)
    assert api.call("POST /reports").status_code == 429

    api.gate.accounts.delete("acme")
    page.get_by_role("link", name="Accounts").click()
    press(page, "Restore")
    page.get_by_label("Name of the deleted account").fill("acme")
    confirm(page, "Restore")
    expect(cells).to_have_text(voided)
