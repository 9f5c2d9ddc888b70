"""`comporta serve --decide`, asked directly."""

import httpx
import pytest

from comporta.gateway.capacity import Connections
from comporta.gateway.decide import Decider
from tests.support.edges import code
from tests.support.processes import COMPORTA, FISCAL, Server, comporta_command, eventually, free_port


@pytest.fixture
def decider(make_api, servers):
    def start(policy=""):
        api = make_api(policy)
        servers.gateway.service = Decider(api.gate)
        return api

    return start


def about(line):
    return dict(zip(("x-forwarded-method", "x-forwarded-uri"), line.split(" ", 1), strict=True))


def test_an_admitted_request_gets_the_limit_and_account_headers(decider):
    api = decider('quotas.q = "2/day"\nroutes."POST /a".quotas = "q"')
    answers = [api.call("GET /", about("POST /a?x=1"), key="k") for _ in range(3)]
    assert [each.status_code for each in answers] == [200, 200, 429]
    assert answers[0].headers["ratelimit"].startswith('"default";r=59;t=60, "q";r=1;')
    assert (answers[0].headers["comporta-account"], answers[0].content) == ("acme", b"")
    assert (code(answers[2]), answers[2].headers["retry-after"]) == ("daily_quota_exceeded", "43200")
    assert not any("idempotency-key" in each.headers for each in answers)
    assert (api.used("q"), api.app.calls) == (2, [])


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"x-forwarded-uri": "/a"},
        {"x-forwarded-method": "GET"},
        about("GET /a b"),
        about("GET /a#/../b"),
        about("G:T /a"),
        [*about("GET /a").items(), ("x-forwarded-uri", "/b")],
    ],
)
def test_a_question_that_is_unclear_admits_nothing(decider, headers):
    api = decider("public = true")
    assert code(api.call("GET /a", headers)) == "invalid_request"
    assert code(api.call("GET /.comporta/answer", {"comporta-answer": "AAAA"})) == "invalid_request"


def test_a_question_that_is_refused_is_counted_under_its_request_id(decider):
    api = decider()
    answer = api.call("GET /", {"x-original-uri": "/a", "x-request-id": "mine-1"})
    assert answer.headers["x-request-id"] == "mine-1"
    assert [each.code for each in api.gate.why("mine-1").refusals] == ["invalid_request"]


def test_only_trusted_proxies_and_this_machine_may_ask(decider, monkeypatch):
    def arriving_from_afar(self, connection, add=Connections.add):
        connection.peer = "192.0.2.7"
        add(self, connection)

    monkeypatch.setattr(Connections, "add", arriving_from_afar)
    api = decider('probes.ready = "/ready"')
    assert code(api.call("GET /", about("GET /a"))) == "address_not_allowed"
    assert api.call("GET /ready").status_code == 200
    assert decider('origin.trusted_proxies = ["192.0.2.0/24"]').call("GET /", about("GET /a")).is_success


def test_a_policy_that_needs_bodies_or_answers_stops_the_start(tmp_path):
    (tmp_path / "comporta.toml").write_text("""
        plans.default = { limit = "9/minute", limits.running.concurrency = 2 }
        quotas.bad = { limit = "9/day", counts = "bad" }
        routes."POST /a".idempotency = "required"
        routes."POST /b" = { max_body = "1MB", quotas = "bad" }
        routes."POST /c".limits.n.concurrency = 1
        routes."POST /d".limits.n = { limit = "5/minute", counts = [401], per = "body.email" }
        quotas.tokens = { limit = "9/day", unit = "tokens" }
        routes."POST /e".costs.tokens = { reserve = { per_byte = 0.5 }, settle = "openai" }
        sandbox.upstream = "http://127.0.0.1:1"
        routes."POST /fine" = { limits.n = "1/minute", costs.tokens = 2 }
    """)
    done = comporta_command("serve", "--decide", cwd=tmp_path, check=False)
    assert (done.returncode, done.stderr.split("\n  ")[1:]) == (
        1,
        [
            "sandbox.upstream: the proxy would send sandbox requests to the live API",
            "the plan default: concurrency",
            "POST /a: required idempotency keys",
            "POST /b: body checks, counts",
            "POST /c: concurrency",
            "POST /d: a limit per field of the body, counts",
            "POST /e: a cost read from the body, settle\n",
        ],
    )


def test_such_a_policy_is_not_reloaded_either(tmp_path):
    (policy := tmp_path / "comporta.toml").write_text("public = true")
    port = free_port()
    with Server(
        [*COMPORTA, "serve", "--decide", "--port", port], port, tmp_path / "log", cwd=tmp_path
    ) as server:
        policy.write_text(FISCAL.read_text())
        eventually(lambda: "cannot enforce" in server.log.read_text())
        assert httpx.get(server.url, headers=about("GET /a")).status_code == 200


@pytest.mark.parametrize("path", ["/usage", "/limits", "/live"])
def test_a_page_of_our_own_is_no_leave_to_a_proxy_that_takes_any_2xx_for_it(decider, path):
    api = decider('usage.path = "/usage"\ndocs.path = "/limits"\nprobes.live = "/live"')
    refused = api.call("GET /", about(f"GET {path}"))
    assert (refused.status_code, code(refused)) == (403, "answer_not_relayed")
    assert api.call("GET /.comporta/relay", about(f"GET {path}")).status_code == 200
