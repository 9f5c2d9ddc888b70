"""What only a real WSGI server shows: hang-ups, sendfile, failures and SCRIPT_NAME."""

import uuid
from pathlib import Path

import httpx
import pytest

from comporta import Gate
from tests.frameworks.raw import begin
from tests.frameworks.workers import serving
from tests.support.edges import code, read_until
from tests.support.processes import eventually

POLICY = """
[plans.default]
limit = "100000/8000h"
[quotas.streams]
limit = "5/month"
[routes."POST /stream"]
quotas = ["streams"]
[routes."PUT /file"]
scope = "files:write"
"""
# With an idempotency key the gate follows the whole answer. Without, it only adds headers.
BOTH_PATHS = pytest.mark.parametrize("headers", [{}, {"idempotency-key": "one"}], ids=["passed", "followed"])


@pytest.fixture(scope="module", params=["forked", "threaded"])
def server(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gunicorn")
    (directory / "comporta.toml").write_text(POLICY)
    running = serving(request.param, "tests.frameworks.flask_site:app", directory)
    with Gate.from_file(directory / "comporta.toml") as gate, running:
        running.gate, running.directory = gate, directory
        yield running


@pytest.fixture
def client(server):
    account = server.gate.accounts.create(uuid.uuid4().hex).name
    headers = {"x-api-key": server.gate.keys.create(account).secret}
    with httpx.Client(
        base_url=server.url, headers=headers, timeout=60, verify=False, trust_env=False
    ) as made:
        yield made


def test_a_stream_is_finished_and_replayed_after_its_caller_hangs_up(server, client):
    with begin(client, "POST /stream", "idempotency-key: one") as connection:
        assert b"first," in read_until(connection, b"first,")
    (server.directory / "released").touch()

    def replay():
        response = client.post("/stream", headers={"idempotency-key": "one"})
        return response.status_code != 409 and response

    replayed = eventually(replay)
    assert replayed.content == b"first," + b"more," * 100_000
    assert '"streams";r=4;' in replayed.headers["ratelimit"]
    assert (server.directory / "runs").read_text() == "x"


@BOTH_PATHS
@pytest.mark.parametrize("path", ["/fail/handler", "/fail/stream", "/plain/fail"])
def test_a_failure_before_the_body_is_our_500_alone(client, path, headers):
    response = client.post(path, headers=headers)
    assert (response.status_code, code(response)) == (500, "internal_error")
    assert response.headers["ratelimit"].count('"default";r=99999;') == 1
    assert "x-own" not in response.headers


@BOTH_PATHS
def test_files_and_the_write_callable_pass(client, headers):
    assert (
        client.post("/file", headers=headers).content
        == Path(__file__).with_name("flask_site.py").read_bytes()
    )
    written = client.post("/plain/write", headers=dict.fromkeys(headers, "two"))
    assert written.text == "written" and '"default";r=99998;' in written.headers["ratelimit"]


def test_a_404_is_limited(client):
    response = client.get("/nowhere")
    assert response.status_code == 404 and '"default";r=99999;' in response.headers["ratelimit"]


def test_rules_apply_below_script_name(client):
    client.headers["SCRIPT_NAME"] = "/api"  # gunicorn believes it from 127.0.0.1
    assert client.get("/api/file").status_code == 200
    assert code(client.put("/api/file")) == "insufficient_scope"
    assert code(client.put("/apifile")) == "invalid_request"
