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
from tests.support.manual import FENCE, Reader, shows
from tests.support.processes import (
    ROOT,
    Server,
    eventually,
    free_port,
    gateway_process,
    is_listening,
    redis_server,
)

README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"  # test_tutorial.py follows the second
RECIPES = [*sorted((ROOT / "docs/recipes").glob("*.md")), ROOT / "docs/existing.md"]
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = [page for page in PAGES if page not in (README, TUTORIAL, *RECIPES)]
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
TOKEN = "a-token-for-the-documentation-tests"
RUN_TESTS = "\n[function() for name, function in list(globals().items()) if name.startswith('test_')]"


def walk_through(page):
    """The part of a page that is followed from top to bottom. Each block after it stands alone.

    That is the whole of a recipe. On a reference page it is the opening, if that shows what it prints.
    """
    text = page.read_text()
    if page in RECIPES:
        return text
    opening = text.partition("\n## ")[0]
    return opening if "```sh" in opening and "```text" in opening else ""


def blocks(language):
    return pytest.mark.parametrize(
        "block",
        [
            pytest.param(found[2], id=f"{page.stem}-{page.read_text().count(chr(10), 0, found.start()) + 1}")
            for page in REFERENCE
            for found in FENCE.finditer(page.read_text(), len(walk_through(page)))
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
    return {"cwd": tmp_path, "env": os.environ | running_gateway | {"PATH": PATH}}


def run(command, shell):
    done = subprocess.run(command, **shell, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stdout + done.stderr


def without_make(text):
    for target in re.findall(r"^make (\w+)", text, re.MULTILINE):  # one of these is running now
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    return re.sub(r"^make .*", "", text, flags=re.MULTILINE)


def test_every_block_is_of_a_kind_that_is_checked_or_is_output():
    kinds = {found[1] for page in REFERENCE for found in FENCE.finditer(page.read_text())}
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
    script = without_make(block)
    if "comporta serve" in script:  # it runs until it is stopped, on ports that are free here
        port = free_port()
        script = re.sub(r"--admin-port \d+", f"--admin-port {free_port()}", script)
        script = re.sub(r"(comporta serve[^#\n]*)", rf"\1 --port {port}", script)
        server = cleanup.enter_context(Server(["bash", "-ec", script], port, shell["cwd"] / "log", **shell))
        assert "Traceback" not in server.log.read_text()
    else:
        run(["bash", "-eo", "pipefail", "-c", script], shell)


@pytest.mark.parametrize("page", [*filter(walk_through, RECIPES + REFERENCE)], ids=lambda page: page.stem)
def test_walk_through(page, running_gateway, cleanup, tmp_path):
    text, env = walk_through(page), os.environ | {"PATH": PATH}
    if "API_KEY" in text:
        env |= running_gateway
    elif "API_URL" in text:
        env["API_URL"] = cleanup.enter_context(asgi_serving(Application().asgi))
    if "STRIPE_SECRET" in text:  # test_stripe_recipe.py bills through it
        env |= {"STRIPE_SECRET": "sk_test_fake", "STRIPE_API_BASE": f"http://127.0.0.1:{free_port()}"}
    if "REDIS_URL" in text:
        env["REDIS_URL"] = cleanup.enter_context(redis_server(tmp_path)).url
    with Reader(tmp_path, env) as reader:
        reader.follow(text)


def test_the_readmes_example_works_and_starts_again(tmp_path):
    with Reader(tmp_path, os.environ | {"PATH": PATH}) as reader:
        reader.follow(without_make(README.read_text()))
        port = reader.port(8081)
        reader.type(f"kill %uvicorn\nuvicorn main:app --port {port}")
        calls = f'curl -si -w "\\n" -H "X-API-Key: $(cat api-key)" "http://127.0.0.1:{port}/?[1-61]"'
        assert shows(reader.type(calls), '"Hello"\nHTTP/1.1 429 Too Many Requests\nretry-after: …')


def test_output_must_hold_the_pages_lines_whole_and_in_order():
    assert shows("a  1\nb\nc 2", "a …\n\nc 2")
    assert not any(shows("a 1\nc 2", page) for page in ("c 2\na 1", "a", "a 1\na 1", "a ."))


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in README.read_text()] == []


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
