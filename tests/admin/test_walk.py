"""One operator's day in the console, against `comporta serve` with two workers and the real clock."""

import subprocess
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from playwright.sync_api import expect

from comporta import Gate
from comporta.testing import FakeClock
from tests.admin.browsing import confirm, download_csv, press, region
from tests.admin.setting import TOKEN
from tests.support.application import Application
from tests.support.edges import asgi_serving
from tests.support.processes import COMPORTA, eventually, free_port, gateway_process, is_listening

POLICY = """
timezone = "{zone}"
quotas.reports = {{ limit = "3/month", overage = 2 }}
quotas.tokens = {{ limit = "100/month", unit = "tokens", overage = "unlimited" }}
routes."POST /reports".quotas = ["reports"]
"""


@pytest.fixture
def admin_port():
    return free_port()


@pytest.fixture
def console(admin_port):
    return f"http://127.0.0.1:{admin_port}/"


@pytest.fixture
def policy(tmp_path):
    # It is about noon in this zone, so no day ends during the test.
    zone = f"Etc/GMT{datetime.now(UTC).hour - 12:+}"
    (tmp_path / "comporta.toml").write_text(POLICY.format(zone=zone))
    return tmp_path / "comporta.toml"


def use_an_earlier_month(policy, store):
    """Returns the secret of acme's API key, and a month that is final."""
    then = (datetime.now(UTC) - timedelta(days=60)).replace(day=15)
    with Gate.from_file(policy, store=store, clock=FakeClock(then.isoformat()), serving=False) as gate:
        for name, used in (("acme", 130), ("=gone", 1100)):
            gate.accounts.create(name)
            gate.spend(name, "tokens", used)
        gate.accounts.delete("=gone")
        return gate.keys.create("acme").secret, f"{then:%Y-%m}"


@pytest.mark.parametrize("kind", ["sqlite", "redis", pytest.param("postgres", marks=pytest.mark.slow)])
def test_from_a_refusal_to_a_closed_month(kind, empty_store, policy, admin_port, cleanup, console, page):
    store = empty_store(kind)
    secret, month = use_an_earlier_month(policy, store)
    upstream = cleanup.enter_context(asgi_serving(Application().asgi))
    options = "--admin-port", admin_port, "--workers", 2
    gateway = gateway_process(policy, upstream, *options, store=store, env={"COMPORTA_ADMIN_TOKEN": TOKEN})
    cleanup.enter_context(gateway)
    # Each request has a connection of its own, so either worker may get it.
    caller = cleanup.enter_context(
        httpx.Client(headers={"x-api-key": secret, "connection": "close"}, timeout=30)
    )
    answers = [caller.post(f"{gateway.url}/reports") for _ in range(7)]
    assert [answer.status_code for answer in answers] == [200] * 5 + [429] * 2
    eventually(lambda: is_listening(admin_port))

    page.goto(console)
    page.get_by_label("Admin token").fill(TOKEN)
    press(page, "Sign in")
    page.get_by_role("navigation").get_by_role("link", name="Refusals").click()
    page.get_by_label("Account, address or request id").fill("ACME")
    press(page, "Look up")
    expect(page.get_by_text("The account that matches is “acme”.")).to_be_visible()
    refusal = page.get_by_role("row").filter(has_text="POST /reports")
    # Each worker writes its refusals within a second.
    count = refusal.locator("[data-title=Count]")
    eventually(lambda: page.clock.run_for(2000) or count.all_inner_texts() == ["2"])
    expect(refusal.get_by_role("cell")).to_contain_text(["acme", "reports", "POST /reports", "429"])
    refusal.get_by_role("link", name="acme").click()

    press(page, "Add credits")
    page.get_by_label("Amount").fill("10")
    expect(page.get_by_role("dialog")).to_contain_text("it pays for 2 of today's use")
    confirm(page, "Add credits")
    assert [caller.post(f"{gateway.url}/reports").status_code for _ in range(4)] == [200] * 4

    def printed(*options):
        words = [*COMPORTA, "statement", "--csv", *options, "--policy", policy, "--store", store]
        return subprocess.run(words, capture_output=True, check=True, timeout=60).stdout

    page.get_by_role("link", name="Billing").click()
    listing = region(page, "Statements")
    reports = listing.get_by_role("row").filter(has_text="reports")
    expect(reports.locator(".amount")).to_contain_text(["9", "3", "6", "0", "0"])
    assert download_csv(page) == ("statement-current.csv", printed())

    page.get_by_label("Month").select_option(month)
    summary = region(page, "All accounts")
    expect(summary).to_contain_text("The month is final for 2 accounts.")
    expect(summary.get_by_role("cell")).to_contain_text(["tokens", "1,230", "200", "0", "1,030", "0"])
    expect(listing.get_by_role("cell").first).to_have_text("=gone deleted")
    name, content = download_csv(page)
    assert (name, content) == (f"statement-{month}.csv", printed("--month", month))
    assert b'\r\n"\'=gone","tokens",' in content
