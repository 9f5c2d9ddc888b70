"""The examples, on real workers. Only their windows are longer, so that no test straddles one."""

import http.client
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest

from comporta import Gate
from tests.frameworks.workers import serving
from tests.support.edges import code
from tests.support.processes import ROOT

RUNS = [
    ("fastapi", "app:app", "uvicorn"),
    ("flask", "app:app", "forked"),
    ("flask", "app:app", "preloaded"),
    ("flask", "app:app", "threaded"),
]


def copy_of(example, directory):
    shutil.copytree(
        ROOT / "examples" / example, directory, ignore=shutil.ignore_patterns("*.db*"), dirs_exist_ok=True
    )
    policy = (ROOT / "examples" / example / "comporta.toml").read_text()
    (directory / "comporta.toml").write_text(policy.replace("/minute", "/8000h").replace("/day", "/month"))
    return directory


@pytest.fixture(scope="module", params=RUNS, ids=lambda run: f"{run[0]}-{run[2]}")
def example(request, tmp_path_factory):
    name, target, workers = request.param
    directory = copy_of(name, tmp_path_factory.mktemp(name))
    with Gate.from_file(directory / "comporta.toml") as gate, serving(workers, target, directory) as server:
        yield SimpleNamespace(name=name, target=target, gate=gate, server=server)


@pytest.fixture
def client(example):
    """Calls as a new account, on a new connection each time, so that every worker gets a share."""
    account = uuid.uuid4().hex
    example.gate.accounts.create(account)
    secret = example.gate.keys.create(account, ["reports:write"]).secret
    options = {"timeout": 60, "verify": False, "trust_env": False}
    options["limits"] = httpx.Limits(max_keepalive_connections=0)
    with httpx.Client(
        base_url=example.server.url, headers={"authorization": f"Bearer {secret}"}, **options
    ) as made:
        made.account = account
        yield made


def at_once(count, call):
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(lambda _: call(), range(count)))


def test_a_handler_learns_its_caller(client):
    assert client.get("/v1/me").json() == {"account": client.account, "plan": "default"}
    client.headers["authorization"] = "Bearer wrong"
    assert (client.get("/v1/me").status_code, client.get("/health").status_code) == (401, 200)


def test_the_limit_is_exact_across_workers(client):
    responses = at_once(40, lambda: client.get("/v1/me"))
    assert sorted(each.status_code for each in responses) == [200] * 20 + [429] * 20
    remaining = {each.headers["ratelimit"].split(";")[1] for each in responses if each.is_success}
    assert remaining == {f"r={left}" for left in range(20)}


def test_the_quota_is_exact_and_counts_no_refusal(client):
    responses = at_once(15, lambda: client.post("/v1/reports"))
    assert sorted(each.status_code for each in responses) == [201] * 5 + [429] * 10
    assert code(client.post("/v1/reports")) == "monthly_quota_exceeded"
    assert client.get("/v1/me").headers["ratelimit"].startswith('"default";r=14;')


def test_one_idempotency_key_runs_once(client):
    def post(body=b"{}"):
        return client.post("/v1/reports", headers={"idempotency-key": "one"}, content=body)

    responses = at_once(8, post)
    assert {each.status_code for each in responses} <= {201, 409}
    replay = post()
    assert {each.json()["id"] for each in responses if each.is_success} == {replay.json()["id"]}
    assert replay.headers["idempotent-replayed"] == "true"
    assert '"reports";r=4;' in replay.headers["ratelimit"]
    assert code(post(b"[]")) == "idempotency_key_reused"


def test_a_body_of_exactly_the_cap_passes(client):
    assert client.post("/v1/uploads", content=bytes(1_000_000)).json() == {"size": 1_000_000}


def test_a_chunked_body_is_refused_as_it_crosses_the_cap(client):
    within, beyond = (
        client.post("/v1/uploads", content=iter([bytes(100_000)] * count)) for count in (10, 30)
    )
    assert within.json() == {"size": 1_000_000}
    assert (beyond.status_code, code(beyond)) == (413, "file_too_large")


def test_a_client_that_sends_all_before_it_reads_still_gets_the_early_413(client, example):
    connection = http.client.HTTPConnection("127.0.0.1", example.server.port, timeout=60)
    connection.request(
        "POST", "/v1/uploads", bytes(20_000_000), {"authorization": client.headers["authorization"]}
    )
    with connection.getresponse() as response:
        assert response.status == 413 and b"file_too_large" in response.read()
    connection.close()
