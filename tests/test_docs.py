"""Every code block of the README and the docs runs, and what they link to and list exists."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from comporta import Gate, Policy
from comporta.cli import main
from comporta.dialects.causes import CAUSES
from tests.support.application import Application
from tests.support.edges import asgi_serving
from tests.support.processes import (
    ROOT,
    Server,
    eventually,
    free_port,
    gateway_process,
    is_listening,
    redis_server,
)

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TOKEN = "a-token-for-the-documentation-tests"
RUN_TESTS = "\n[function() for name, function in list(globals().items()) if name.startswith('test_')]"


def blocks(language):
    return pytest.mark.parametrize(
        "block",
        [
            pytest.param(found[2], id=f"{page.stem}-{page.read_text().count(chr(10), 0, found.start()) + 1}")
            for page in PAGES
            for found in FENCE.finditer(page.read_text())
            if found[1] == language
        ],
    )


def start_project(directory):
    main(["init", "--policy", str(directory / "comporta.toml")])
    with Gate.from_file(directory / "comporta.toml") as gate:
        gate.accounts.create("acme", limit="9999/minute")
        return gate.keys.create("acme").secret


@pytest.fixture(scope="module")
def running_gateway(tmp_path_factory):
    directory, admin_port = tmp_path_factory.mktemp("docs"), free_port()
    settings = {"API_KEY": start_project(directory), "COMPORTA_ADMIN_TOKEN": TOKEN}
    with (
        asgi_serving(Application().asgi) as upstream,
        gateway_process(
            directory / "comporta.toml", upstream, "--admin-port", admin_port, env=settings
        ) as gateway,
    ):
        eventually(lambda: is_listening(admin_port))
        yield settings | {"API_URL": gateway.url, "ADMIN_URL": f"http://127.0.0.1:{admin_port}"}


@pytest.fixture
def shell(running_gateway, tmp_path):
    """The options of a process in a project that has the starter policy and the account acme."""
    start_project(tmp_path)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return {"cwd": tmp_path, "env": os.environ | running_gateway | {"PATH": path}}


def run(command, shell):
    done = subprocess.run(command, **shell, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_block_is_of_a_kind_that_is_checked_or_is_output():
    kinds = {found[1] for page in PAGES for found in FENCE.finditer(page.read_text())}
    assert kinds <= {"python", "toml", "sh", "json", "text", "http"}


@blocks("python")
def test_python(block, shell):
    (shell["cwd"] / "main.py").write_text(block + RUN_TESTS)
    run([sys.executable, "main.py"], shell)


@blocks("toml")
def test_toml(block):
    assert Policy.from_toml(block).plans


@blocks("json")
def test_json(block):
    assert json.loads(block)


@blocks("sh")
def test_sh(block, shell, cleanup, tmp_path_factory):
    if "comporta init" in block:
        shell["cwd"] = tmp_path_factory.mktemp("empty")
    if "REDIS_URL" in block:
        shell["env"]["REDIS_URL"] = cleanup.enter_context(redis_server(tmp_path_factory.mktemp("redis"))).url
    for target in re.findall(r"^make (\w+)", block, re.MULTILINE):  # one of these is running now
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    script = re.sub(r"^make .*", "", block, flags=re.MULTILINE)
    if "comporta serve" in script:  # it runs until it is stopped, on ports that are free here
        port = free_port()
        script = re.sub(r"--admin-port \d+", f"--admin-port {free_port()}", script)
        script = re.sub(r"(comporta serve[^#\n]*)", rf"\1 --port {port}", script)
        server = cleanup.enter_context(Server(["bash", "-ec", script], port, shell["cwd"] / "log", **shell))
        assert "Traceback" not in server.log.read_text()
    else:
        run(["bash", "-eo", "pipefail", "-c", script], shell)


def test_the_readmes_example_gives_the_readmes_429(make_api):
    found = dict(FENCE.findall(PAGES[0].read_text()))
    api = make_api(eval(re.search(r"Gate\((.*)\)", found["python"])[1]), "asgi")
    api.clock.advance(37)
    refused = [api.call("GET /") for _ in range(31)][-1]
    head, _, body = found["http"].partition("\n\n")
    status, *headers = head.splitlines()
    assert status == f"HTTP/1.1 {refused.status_code} {refused.reason_phrase}"
    assert set(headers) <= {f"{name}: {value}" for name, value in refused.headers.items()}
    assert body.strip() == refused.text


def test_the_table_of_codes_is_whole():
    listed = re.findall(
        r"^\| (\d{3}) \| `(\w+)` \| `(\w+)` \|", (ROOT / "docs/responses.md").read_text(), re.MULTILINE
    )
    assert set(listed) == {(str(cause.status), cause.en.code, cause.pt.code) for cause in CAUSES.values()}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())
        ):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"
