"""The Billing page, and the bills on an account's page, in real Chromium."""

import re
import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from comporta import StoreUnavailable
from comporta.admin.api import statements
from comporta.documents import spreadsheets
from comporta.management import statements as reading
from tests.admin.browsing import download_csv, fits, open_account, press, refresh, region
from tests.admin.setting import AWKWARD_NAMES, TOKEN
from tests.support.edges import as_policy

POLICY = """
[quotas.tokens]
limit = "100/month"
unit = "tokens"
overage = "unlimited"
[sandbox]
"""
PREPAID = 'quotas.tokens = { limit = "0/month", unit = "tokens", low_balance = 500 }'
MARKUP = AWKWARD_NAMES[4]


@pytest.fixture
def api(make_api):
    return make_api(POLICY, "asgi")


def test_a_viewer_closes_a_month_on_a_phone(api, admin, page, console, clock, monkeypatch):
    monkeypatch.setattr(statements, "MOST_ACCOUNTS_READ", 7)  # The page must add up several calls.
    gate = api.gate
    gate.accounts.create("Mercado Ipê", timezone="America/Los_Angeles")
    for name in [MARKUP, *(f"shop {number:02}" for number in range(20))]:
        gate.spend(gate.accounts.create(name).name, "tokens", 130)
    gate.credits.add(MARKUP, "tokens", 20)
    gate.accounts.delete(MARKUP)
    clock.set("2030-02-01T02:00:00Z")

    page.set_viewport_size({"width": 375, "height": 667})
    page.goto(f"{console}#token={gate.tokens.create('books', 'viewer').secret}")
    page.goto(f"{console}#billing?month=2028-01")
    summary, listing = region(page, "All accounts"), region(page, "Statements")
    expect(summary).to_contain_text("Choose a month from 2029-01 to 2030-02.")
    page.get_by_label("Month").select_option(label="January 2030")
    expect(summary).to_contain_text(
        "Still open for 1 of 23 accounts. All will be final on 1 Feb 2030, 06:00."
    )
    expect(summary.get_by_role("cell")).to_have_text(["tokens", "2,730", "2,100", "20", "610", "0"])
    expect(summary).to_contain_text("Sandbox use is never billed.")
    rows = listing.locator("tbody tr")
    expect(rows).to_have_count(20)
    deleted = [f"{MARKUP} deleted", "tokens", "1 Jan to 31 Jan final", "130", "100", "20", "10", "0"]
    expect(rows.first.get_by_role("cell")).to_have_text(deleted)
    expect(rows.nth(1)).to_contain_text("openin America/Los_Angelesfinal on 1 Feb 2030, 06:00")
    assert fits(page)

    press(listing, "Next")
    expect(rows.get_by_role("link")).to_have_text(["shop 17", "shop 18", "shop 19"])
    expect(listing.get_by_role("button", name="Next")).to_be_focused()
    press(listing, "Previous")
    expect(rows).to_have_count(20)
    page.get_by_label("Search by name").fill("MERCADO ipe")
    expect(rows.get_by_role("link")).to_have_text(["Mercado Ipê"])

    clock.set("2030-02-01T09:00:00Z")
    refresh(page)
    expect(summary).to_contain_text("The month is final for 23 accounts.")
    expect(rows).to_contain_text("31 Jan final")
    whole = admin.get("/api/statement.csv?month=2030-01").content
    assert download_csv(page) == ("statement-2030-01.csv", whole)


def test_an_open_month_turns_final_while_the_operator_waits(api, page, console, clock, request):
    clock.set("2030-02-01T00:30:00Z")
    page.clock.set_system_time("2030-02-01T00:30:00Z")
    request.addfinalizer(lambda: page.clock.set_system_time(time.time()))  # The next test has the same tab.
    page.goto(f"{console}#token={TOKEN}")
    page.goto(f"{console}#billing?month=2030-01")
    summary, rows = region(page, "All accounts"), region(page, "Statements").locator("tbody tr")
    expect(summary).to_contain_text("Still open for 1 of 1 account.")
    expect(rows).to_contain_text("31 Jan open")

    clock.set("2030-02-01T01:00:00Z")
    page.clock.fast_forward("30:00")
    expect(summary).to_contain_text("The month is final for 1 account.")
    expect(rows).to_contain_text("31 Jan final")


def test_a_total_is_exact_however_large(api, page, console, monkeypatch):
    monkeypatch.setattr(statements, "MOST_ACCOUNTS_READ", 3)
    read_rows, most = reading._read_rows, 2**53 - 1
    monkeypatch.setattr(
        reading, "_read_rows", lambda *given: (replace(row, used=most) for row in read_rows(*given))
    )
    for name in "bcde":
        api.gate.accounts.create(name)
    page.goto(f"{console}#token={TOKEN}")
    page.goto(f"{console}#billing")
    expect(region(page, "All accounts").locator(".amount").first).to_have_text(f"{5 * most:,}")


def test_a_download_that_breaks_off_saves_no_file(api, page, console, monkeypatch):
    api.gate.accounts.create("other")
    page.goto(f"{console}#token={TOKEN}")
    page.goto(f"{console}#billing")
    expect(region(page, "All accounts")).to_contain_text("Still open for 2 of 2 accounts.")
    expect(page.get_by_role("link", name="other")).to_be_visible()
    read_rows, saved = reading._read_rows, []
    page.once("download", lambda file: saved.append(file))

    def read_one_row(*arguments):
        yield next(read_rows(*arguments))
        raise StoreUnavailable("It is switched off.")

    with monkeypatch.context() as patch:
        patch.setattr(reading, "_read_rows", read_one_row)
        patch.setattr(spreadsheets, "_CHUNK_SIZE", 1)
        press(page, "Download CSV")
        expect(page.get_by_text("The download broke off, so no file was saved.")).to_be_visible()
        refresh(page)
        expect(page.get_by_text(re.compile("The store is unavailable"))).to_have_count(2)
    press(region(page, "All accounts"), "Retry")
    expect(region(page, "All accounts")).to_contain_text("Still open for 2 of 2 accounts.")
    assert not saved
    assert download_csv(page)[1].count(b"\r\n") == 3


def test_an_accounts_credits_tell_their_history_and_a_low_balance_is_pointed_out(api, page, console, clock):
    gate = api.gate
    gate.reload(as_policy(PREPAID))
    gate.credits.add("acme", "tokens", 300, id="trial", expires_at=clock() + 3600)
    gate.spend("acme", "tokens", 100)
    clock.advance(86400)
    gate.credits.add("acme", "tokens", 1000, id="INV-1", reason="top-up")
    gate.spend("acme", "tokens", 500)
    open_account(page, console)
    credits, warning = region(page, "Credits"), page.locator(".warning")
    active = ["INV-1tokens", "active", "1,000", "500", "500", "Added 16 Jan 2030, 09:00top-upNever expires"]
    history = "Added 15 Jan 2030, 09:00Expired 15 Jan 2030, 10:00, with 200 unspent"
    expired = ["trialtokens", "expired", "300", "100", "0", history]
    expect(credits.get_by_role("cell")).to_have_text([*active, "Void", *expired, ""])
    expect(credits).to_contain_text("The balance of tokens is 500.")
    expect(warning).to_have_count(0)
    expect(region(page, "Use by day")).to_contain_text("16 Jan: 500")
    expect(region(page, "Usage records")).to_contain_text('add keep_records = "35d" under [quotas.tokens]')

    gate.spend("acme", "tokens", 1)
    refresh(page)
    expect(warning).to_contain_text("is 499. That is below the policy's low_balance of 500.")
    gate.spend("acme", "tokens", 4399)
    refresh(page)
    expect(warning).to_contain_text("The account owes 3,900 of tokens.")
    expect(credits.get_by_role("cell")).to_contain_text(["INV-1", "spent", "1,000", "1,000", "0"])
