import pytest
from playwright.sync_api import expect

from comporta import Caller
from tests.admin.browsing import open_account, press

POLICY = """
quotas.tokens = { limit = "9000/month", unit = "tokens", keep_records = "35d" }
quotas.pages = { limit = "9000/month", unit = "pages" }
routes."POST /run" = { choose_by = "query.model", cases.big.costs.tokens = 7 }
"""
USER = "<b>ana</b>"


@pytest.fixture
def api(make_api):
    return make_api(POLICY, "asgi")


def test_an_accounts_records_are_summed_and_listed(api, page, console):
    for number in range(51):
        api.gate.spend(Caller("acme", user=USER), "tokens", 20, id=f"job-{number}")
    open_account(page, console)
    card = page.get_by_role("region", name="Usage records")
    expect(card.get_by_role("row").last).to_contain_text("1,020")
    expect(card).to_contain_text("A record names its model only if its route has cases")

    card.get_by_label("Records").select_option("user")
    expect(card.get_by_role("row")).to_have_count(0)
    press(card, "Show")
    expect(card.get_by_role("cell").first).to_have_text(USER)

    card.get_by_label("Records").select_option("")
    press(card, "Show")
    expect(card.get_by_role("row")).to_have_count(51)
    press(card, "Later charges")
    expect(card.get_by_role("row")).to_have_count(2)
    expect(card.get_by_role("row").last).to_contain_text("job-50")

    card.get_by_label("From").fill("2030-01-16")
    press(card, "Show")
    expect(card).to_contain_text("There are no records on those days.")


def test_a_statements_row_leads_to_its_records_by_api_key_and_by_model(api, admin, page, console):
    secret = api.gate.keys.create("acme", name=USER).secret
    assert api.statuses(2, "POST /run?model=big", secret=secret) == [200, 200]
    api.gate.spend("acme", "pages", 1)  # This quota keeps no records, so its row gets no button.
    api.clock.set("2030-02-02T12:00:00Z")
    sums = "/api/account/records/sums?name=acme&at_most="
    assert [admin.get(f"{sums}{most}").status_code for most in (1, 2)] == [422, 200]
    open_account(page, console)
    card = page.get_by_role("region", name="Usage records")
    expect(card).to_contain_text("There are no records on those days.")
    press(page.get_by_role("region", name="Statement"), "Records")
    expect(card.get_by_label("From")).to_have_value("2030-01-01")
    expect(card).to_contain_text("Records of tokens are kept for 35 d. Older use is in the statement")
    api_key = USER + api.gate.keys.get(secret).id
    for title, first_cell in (("API key", api_key), ("Model or case", "big")):
        cells = card.get_by_role("group", name=title).get_by_role("cell")
        expect(cells).to_have_text([first_cell, "tokens", "14", "0", "2"])
