"""Stores that the released versions have filled, migrated by processes that are killed or start together."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from comporta import Gate
from tests.stores import hundred_days
from tests.support.application import Application
from tests.support.edges import asgi_serving
from tests.support.processes import ROOT, eventually, gateway_process

pytestmark = pytest.mark.slow

RELEASES = {"0.1.0": "91cc41d", "0.2.0": "d983c54"}
KILLED_HALF_WAY = """
import os, signal, sys
from comporta import migrations
from tests.stores import hundred_days

def half(store, flows, run_all=migrations._run_all, calls=[]):
    calls.append(flows := list(flows))
    run_all(store, flows if len(calls) == 1 else flows[: len(flows) // 2])
    if len(calls) == 2:
        os.kill(os.getpid(), signal.SIGKILL)

migrations._run_all = half
hundred_days.main(sys.argv[1])
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """By version, the environment in which `comporta` is that release."""
    environments = {}
    for version, commit in RELEASES.items():
        folder = tmp_path_factory.mktemp("released")
        archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
        environments[version] = {"PYTHONPATH": str(folder / "src")}
    return environments


def seen_after(environment, url, *steps):
    command = [sys.executable, hundred_days.__file__, url, *steps]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout or "null")


@pytest.mark.parametrize("how", ["killed half way", "two at once"])
@pytest.mark.parametrize(
    ("version", "kind"),
    [("0.1.0", "sqlite"), ("0.1.0", "redis"), ("0.2.0", "sqlite"), ("0.2.0", "redis"), ("0.2.0", "postgres")],
)
def test_the_statements_are_the_same(version, kind, how, released, empty_store):
    url, twin = empty_store(kind), empty_store(kind)
    for each in (url, twin):
        seen_after(released[version], each, "fill" if version == "0.2.0" else "fill_format_1")
    # Version 0.1.0 has no statements, and 0.2.0 reads its stores as they are.
    before, later = seen_after(released["0.2.0"], twin), seen_after(released["0.2.0"], twin, "go_on")
    assert any(row[4] for row in before["statements"])

    if how == "killed half way":
        assert subprocess.run([sys.executable, "-c", KILLED_HALF_WAY, url], cwd=ROOT).returncode == -9
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda _: seen_after({}, url), range(2))) == [before] * 2
    assert seen_after({}, url, "go_on") == later


@pytest.mark.parametrize("kind", ["sqlite", "redis", "postgres"])
def test_a_worker_of_the_last_release_stops_with_its_message(kind, released, empty_store, cleanup, tmp_path):
    url, policy = empty_store(kind), tmp_path / "comporta.toml"
    policy.write_text('public = true\norigin.limit = "9999/minute"')
    upstream = cleanup.enter_context(asgi_serving(Application().asgi))
    old = cleanup.enter_context(gateway_process(policy, upstream, store=url, env=released["0.2.0"]))
    assert httpx.get(old.url, trust_env=False).status_code == 200
    Gate(policy, store=url).close()
    eventually(lambda: httpx.get(old.url, trust_env=False).status_code == 503)
    assert "Upgrade Comporta" in old.log.read_text()
