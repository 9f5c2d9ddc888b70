"""The package as users get it, and the demo."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.support.edges import code
from tests.support.processes import COMPORTA, ROOT, Server, eventually, free_port

IN_EXTRAS = ["uvicorn", "redis", "starlette", "jinja2", "prometheus_client", "http_sf", "httpx", "requests"]
IN_EXTRAS += ["psycopg", "hiredis", "jwt"]


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    sources = (
        path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts
    )
    assert {str(path.relative_to(ROOT / "src")) for path in sources} <= set(zipfile.ZipFile(wheel).namelist())


def test_the_middleware_and_the_account_commands_need_no_extra(tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys({IN_EXTRAS}))
import comporta.asgi, comporta.wsgi, comporta.testing
from comporta.cli import main
for line in ("init", "check", "accounts create a", "keys create a", "usage a", "serve --upstream http://a"):
    main(line.split())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr.endswith("Install Comporta with the extra `gateway`.\n")
    assert "a: plan default" in done.stdout


@pytest.mark.parametrize(
    ("contract", "refusal"), [("signatures", "RATE_LIMIT_EXCEEDED"), ("fiscal", "limite_excedido")]
)
def test_the_demos_curl_line_works_until_the_limit(tmp_path, contract, refusal):
    port = free_port()
    command = [*COMPORTA, "demo", contract, "--port", port, "--admin-port", free_port()]
    with Server(command, port, tmp_path / "log", cwd=tmp_path) as demo:
        line = eventually(lambda: re.search(r"curl -i -H 'Authorization: (.+)' (\S+)", demo.log.read_text()))
        assert subprocess.check_output(line[0], shell=True).startswith(b"HTTP/1.1 200")
        with httpx.Client(headers={"authorization": line[1]}) as client:
            answers = (client.get(line[2]) for _ in range(121))  # two windows' worth, in case one ends
            assert code(next(answer for answer in answers if answer.is_error)) == refusal
        demo.process.terminate()
        assert demo.process.wait(30) == 0
    assert [path.name for path in Path(tmp_path).iterdir()] == ["log"]
