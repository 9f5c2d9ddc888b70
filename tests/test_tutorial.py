"""The tutorial, as typed, in an empty folder and a new virtual environment."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.manual import Reader
from tests.support.processes import ROOT, eventually, is_listening, program


@pytest.fixture
def source(tmp_path):
    """A wheel of this tree. Set TUTORIAL_SOURCE to try a git URL instead."""
    if "TUTORIAL_SOURCE" in os.environ:
        return os.environ["TUTORIAL_SOURCE"]
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    return next(tmp_path.glob("*.whl")).as_uri()


@pytest.mark.timeout(300)  # it downloads the dependencies
def test_the_tutorial(source, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "COMPORTA"))}
    env |= {"COMPORTA_SOURCE": source, "PIP_COMPILE": "false"}
    env["PATH"] = f"{Path(sys.base_prefix, 'bin')}:{os.defpath}"  # no `comporta` but the one that it installs
    steps, ending = (ROOT / "docs/tutorial.md").read_text().split("When you are done")

    with Reader(tmp_path, env) as reader:
        reader.follow(steps)
        token = reader.type('echo "$COMPORTA_ADMIN_TOKEN"').strip()
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
            page.goto(f"http://127.0.0.1:{reader.port(8081)}/")
            page.get_by_label("token").fill(token)
            page.keyboard.press("Enter")
            page.get_by_role("link", name="Refusals", exact=True).click()
            refusals = page.get_by_role("region", name="Refusals in the last hour")
            expect(refusals).to_contain_text("daily_quota_exceeded")
            expect(refusals).to_contain_text("rate_limit_exceeded")
            page.get_by_role("link", name="Accounts", exact=True).click()
            expect(refusals).to_be_hidden()
            page.get_by_role("link", name="acme").click()
            expect(page.locator("main")).to_contain_text("2 of 2")

        reader.follow(ending)
        eventually(lambda: not any(is_listening(reader.port(port)) for port in (8000, 8080)), "both to stop")
