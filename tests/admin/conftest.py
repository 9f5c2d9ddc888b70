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
    faults, asked_for = [], re.compile("status of (4|503)").search
    with browser.new_context(timezone_id="America/Sao_Paulo", permissions=["clipboard-read"]) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        # Breaches of the content security policy arrive as errors, and so do the statuses that tests ask for.
        page.on("console", lambda line: line.type != "error" or asked_for(line.text) or faults.append(line))
        page.clock.install()
        page.on("request", lambda request: request.url.startswith(console) or faults.append(request.url))
        yield page
    assert not faults
