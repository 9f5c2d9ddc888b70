"""Our client and other people's, against `comporta serve` on the real clock."""

import asyncio
import json
import os
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import pytest
import urllib3

from comporta import Gate
from comporta.client import QuotaExhausted, read_error
from comporta.client.httpx import AsyncPacedTransport
from tests.client.callers import open_caller
from tests.client.scripted_server import Server, serving
from tests.client.unreliable_proxy import ODDS, UnreliableProxy
from tests.support.application import Application
from tests.support.edges import asgi_serving
from tests.support.processes import ROOT, gateway_process, program

POLICY = """
dialect = "{dialect}"

[origin]
limit = "1000000/minute"

[plans.default]
limit = "100000/minute"

[plans.paced]
limit = "20/1s"

[plans.tight]
limit = "1/1s"

[quotas.reports]
limit = "3/day"

[routes."POST /reports"]
quotas = ["reports"]

[routes."GET /polled/{{id}}"]
limits.polling = {{ limit = "5/1s", per = ["account", "path.id"] }}
"""


class Gateway:
    def __init__(self, process, gate, application):
        self.url, self.port, self._gate, self._application = process.url, process.port, gate, application

    def new_account(self, plan="default"):
        """Returns its API key."""
        self._account = uuid.uuid4().hex
        self._gate.accounts.create(self._account, plan=plan)
        return self._gate.keys.create(self._account).secret

    def effects(self):
        """The bodies that reached the application from the newest account."""
        calls = self._application.calls
        return [call.body for call in calls if call.headers["comporta-account"] == self._account]


@contextmanager
def running_gateway(folder, dialect):
    policy, application = folder / "comporta.toml", Application()
    policy.write_text(POLICY.format(dialect=dialect))
    with (
        asgi_serving(application.asgi) as upstream,
        gateway_process(policy, upstream) as process,
        Gate.from_file(policy) as gate,
    ):
        yield Gateway(process, gate, application)


@pytest.fixture(scope="module")
def gateways(tmp_path_factory):
    with (
        running_gateway(tmp_path_factory.mktemp("ietf"), "ietf-pt-br") as ietf,
        running_gateway(tmp_path_factory.mktemp("x"), "x-ratelimit") as x_ratelimit,
    ):
        yield {"ietf-pt-br": ietf, "x-ratelimit": x_ratelimit}


@pytest.fixture
def gateway(gateways):
    return gateways["ietf-pt-br"]


def in_threads(kind, concurrency, api_key, urls):
    """Returns the statuses, and the waits that followed a response."""
    waits = []
    with (
        closing(open_caller(kind, on_wait=waits.append)) as caller,
        ThreadPoolExecutor(concurrency) as pool,
    ):
        responses = pool.map(lambda url: caller.request("GET", url, headers={"X-API-Key": api_key}), urls)
        return [response.status_code for response in responses], [wait for wait in waits if wait.status]


def test_a_thousand_posts_across_an_unreliable_proxy_have_a_thousand_effects(gateway):
    headers, proxy = {"X-API-Key": gateway.new_account()}, UnreliableProxy(gateway.port)
    options = {"server_deduplicates": True, "first_retry_after": 0.01, "max_retries": 20}

    async def post_all(url):
        transport = AsyncPacedTransport(max_concurrency=16, **options)
        async with httpx.AsyncClient(transport=transport, headers=headers, timeout=0.5) as client:
            return await asyncio.gather(*(client.post(url, content=str(number)) for number in range(1000)))

    with serving(Server()) as server:
        server.plays(proxy)
        responses = asyncio.run(post_all(f"{server.url}/envelopes"))
    assert sorted(map(int, gateway.effects())) == list(range(1000))
    assert len({response.json()["call"] for response in responses}) == 1000
    assert proxy.faults.keys() == ODDS.keys()
    assert proxy.replays >= proxy.faults["drop_reply"] / 2


@pytest.mark.parametrize(
    ("dialect", "kind", "concurrency"),
    [("ietf-pt-br", "httpx", 1), ("x-ratelimit", "httpx2", 10), ("ietf-pt-br", "requests", 50)],
)
def test_pacing_from_a_cold_start_draws_no_refusal(gateways, dialect, kind, concurrency):
    gateway = gateways[dialect]
    urls = [f"{gateway.url}/items/{number}" for number in range(50)]
    assert in_threads(kind, concurrency, gateway.new_account("paced"), urls) == ([200] * 50, [])


def test_pacing_keeps_to_a_limit_per_path_parameter(gateway):
    urls = [f"{gateway.url}/polled/{number}" for number in range(4)] * 8
    assert in_threads("requests", 32, gateway.new_account(), urls) == ([200] * 32, [])


@pytest.mark.parametrize(
    ("dialect", "quota_code", "other_code"),
    [
        ("ietf-pt-br", "cota_diaria_excedida", "nao_autenticado"),
        ("x-ratelimit", "DAILY_QUOTA_EXCEEDED", "UNAUTHENTICATED"),
    ],
)
def test_a_spent_quota_raises_and_leaves_replays_and_other_routes_open(
    gateways, dialect, quota_code, other_code
):
    gateway = gateways[dialect]
    headers, url = {"X-API-Key": gateway.new_account()}, f"{gateway.url}/reports"
    with closing(open_caller("httpx")) as caller:
        accepted = [caller.request("POST", url, headers=headers) for _ in range(3)]
        with pytest.raises(QuotaExhausted) as caught:
            caller.request("POST", url, headers=headers)
        again = {**headers, "Idempotency-Key": accepted[0].headers["Idempotency-Key"]}
        assert caller.request("POST", url, headers=again).json() == accepted[0].json()
        assert caller.request("GET", f"{gateway.url}/other", headers=headers).status_code == 200
        assert read_error(caller.request("GET", url)).code == other_code
    assert (caught.value.code, caught.value.reset_at.hour) == (quota_code, 0)


# At one call a second, three in a row span at most one turn of the window, so one of them is refused.


def test_curl_retry_gets_through(gateway, tmp_path):
    command = [program("curl"), "--fail", "--retry", "5", "--no-progress-meter", "--output", tmp_path / "out"]
    command += ["--header", f"X-API-Key: {gateway.new_account('tight')}", "--data", "a", gateway.url]
    warnings = [subprocess.run(command, check=True, capture_output=True).stderr for _ in range(3)]
    assert b"Will retry in 1 second" in b"".join(warnings)
    assert gateway.effects() == [b"a"] * 3


def test_urllib3_retry_gets_through(gateway):
    with urllib3.PoolManager(headers={"X-API-Key": gateway.new_account("tight")}) as pool:
        responses = [pool.request("GET", gateway.url, retries=urllib3.Retry(5)) for _ in range(3)]
    assert [response.status for response in responses] == [200] * 3
    assert {attempt.status for response in responses for attempt in response.retries.history} == {429}


def test_the_javascript_example_gets_through(gateway):
    environment = {**os.environ, "API_URL": gateway.url, "API_KEY": gateway.new_account("tight")}
    command = [program("node"), ROOT / "examples/javascript/create-envelopes.mjs", "3"]
    done = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["200"] * 3
    assert "waiting 1 s after 429" in done.stderr
    assert [json.loads(body)["number"] for body in gateway.effects()] == [1, 2, 3]
