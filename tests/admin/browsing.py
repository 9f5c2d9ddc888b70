from playwright.sync_api import expect

from tests.admin.setting import TOKEN

expect.set_options(timeout=20_000)


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def confirm(page, name):
    press(page.get_by_role("dialog"), name)
    expect(page.get_by_role("dialog")).to_have_count(0)


def refresh(page):
    """Make the page refresh as it does when its tab is shown again, so that a test need not wait."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def open_account(page, console, query="", token=TOKEN):
    page.goto(f"{console}#token={token}")
    page.goto(f"{console}#account?name=acme{query}")
    expect(page.get_by_role("heading", level=1)).to_have_text("acme")


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def fits(page):
    return page.locator("html").evaluate("root => root.scrollWidth <= root.clientWidth")


def download_csv(page):
    """Returns the name and the bytes of the file that the Billing page saves."""
    with page.expect_download() as started:
        press(page, "Download CSV")
    return started.value.suggested_filename, started.value.path().read_bytes()
