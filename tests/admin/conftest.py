import re

import pytest
from playwright.sync_api import sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from comporta.admin import admin_app
from tests.admin.setting import AUTHORIZED, POLICY, TOKEN
from tests.support.edges import asgi_serving
from tests.support.processes import program


@pytest.fixture
def store():
    return "memory://"


@pytest.fixture
def api(make_api, store):
    return make_api(POLICY, "asgi", store)


@pytest.fixture
def admin(api):
    with TestClient(admin_app(api.gate, TOKEN), headers=AUTHORIZED) as client:
        yield client


@pytest.fixture(scope="package")
def mount():
    """One server for all tests, because stopping one takes a fifth of a second. Yields its route and URL."""
    route = Mount("/ops", Starlette())
    with asgi_serving(Starlette(routes=[route])) as url:
        yield route, f"{url}/ops/"


@pytest.fixture
def console(api, mount):
    route, url = mount
    route.app = admin_app(api.gate, TOKEN)
    return url


# Playwright keeps an event loop running in this thread, so it must stop before another folder's tests start.
@pytest.fixture(scope="package")
def tab():
    """One browser tab for all tests. Each of them loads the console afresh."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=["--disable-gpu"])
        page = browser.new_page(timezone_id="America/Sao_Paulo", permissions=["clipboard-read"])
        page.clock.install()
        yield page


@pytest.fixture
def page(tab, console):
    faults, asked_for = [], re.compile(r"status of (4|503)|INCOMPLETE_CHUNKED.*/statement\.csv").search

    def check(line):
        # Breaches of the content security policy arrive as errors, and so do the failures that tests ask for.
        if line.type == "error" and not asked_for(f"{line.text} {line.location['url']}"):
            faults.append(line)

    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": check,
        "request": lambda request: request.url.startswith(console) or faults.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1280, "height": 720})
    yield tab
    if tab.url.startswith(console):
        tab.evaluate("sessionStorage.clear()")
    tab.goto("about:blank")
    tab.unroute_all()
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults
