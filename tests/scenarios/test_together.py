"""Features that meet in one request."""

import asyncio
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import flask
import pytest

import comporta.flask
from comporta import Caller, Gate, asgi, caller_of
from tests.scenarios.test_outages import outage
from tests.support.edges import as_policy, code, read_until
from tests.support.fleet import Cluster
from tests.support.issuer import ISSUER, SECRET, token
from tests.support.model import UNTIL_HANG_UP, with_model
from tests.support.processes import eventually

JWT = f'secret_env = "JWT_SECRET", issuer = "{ISSUER}", audience = "api", account = "org"'
VISITORS = """
    plans.visitor = "9/hour"
    quotas.q = { limit = "2/month", overage = "unlimited" }
    routes."GET /search" = { anonymous = "visitor", quotas = ["q"] }
"""
PLANS_IN_THE_STORE = f"""
    on_store_down = "local"
    jwt = {{ {JWT} }}
    quotas.tokens = {{ limit = "10/month", unit = "tokens" }}
    plans.team = {{ limit = "99/minute", quotas.tokens = "500/month" }}
    routes."POST /a".costs.tokens = 3
"""
EVERYTHING = f"""
    jwt = {{ {JWT}, user = "sub" }}
    sandbox.divide_by = 2
    quotas.tokens = {{ limit = "600/month", unit = "tokens", overage = 200 }}
    quotas.items = "150/day"
    quotas.rejected = {{ limit = "40/day", counts = ["bad"] }}
    [plans.default]
    limit = "900/minute"
    limits.tpm = {{ limit = "1500/minute", unit = "tokens", algorithm = "gcra" }}
    limits.each_user = {{ limit = "40/minute", per = ["user"], algorithm = "sliding" }}
    limits.trial = {{ limit = "90/minute", unit = "tokens", shadow = true }}
    [routes."POST /work"]
    quotas = ["items", "rejected"]
    cost = "batch"
    batch = {{ field = "items", max_items = 4 }}
    costs.tokens.reserve = {{ field = "most", default = 10 }}
    limits.slots = {{ concurrency = 3, per = ["header.x-shop"] }}
    limits.by_shop = {{ limit = "900/minute", unit = "tokens", per = ["header.x-shop"] }}
    limits.failures = {{ limit = "6/hour", per = ["body.email"], counts = [401], lock_for = "1h" }}
"""


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("JWT_SECRET", SECRET)


@pytest.fixture
def gate_for(cleanup, clock):
    return lambda policy: cleanup.enter_context(Gate(as_policy(policy), store="memory://", clock=clock))


def held(gate):
    """How many leases are still in the store, long after their requests."""
    gate.housekeeper.run_now()
    return sum(map(len, gate.store._tables.leases.values()))


def scope_of(line, gate=None, **headers):
    if gate:
        gate.accounts.create("acme")
        headers["authorization"] = f"Bearer {gate.keys.create('acme').secret}"
    method, path = line.split()
    lines = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    return {"type": "http", "method": method, "path": path, "headers": lines, "client": ("192.0.2.1", 1)}


async def empty_body():
    return {"type": "http.request"}


@pytest.mark.parametrize("name", ["x-forwarded-user", "x-forwarded-client-cert", "x-request-signature"])
def test_an_answer_is_bound_to_a_credential_whose_name_is_like_a_proxys(make_api, name):
    api = make_api("", "asgi", identify=lambda headers: "acme" if dict(headers).get(name) else None)

    def post(user, attempt):
        passing = {"x-request-id": attempt, "x-forwarded-for": f"192.0.2.{attempt}"}
        return api.call("POST /a", {name: user, **passing}, secret=None, key="1")

    assert post("ann", "1").status_code == 200
    assert post("bob", "2").status_code == 422
    assert post("ann", "3").headers["idempotent-replayed"] == "true"


@pytest.mark.parametrize(
    "identify",
    [
        lambda headers: dict(headers).get("authorization") == "Bearer right" and "acme",
        lambda headers: headers["host"] and headers.get("authorization") == "Bearer right" and "acme",
    ],
    ids=["copies the headers", "reads the host"],
)
def test_a_visitor_is_served_whatever_else_identify_reads(make_api, identify):
    api = make_api(VISITORS, "asgi", identify=identify)
    got = [api.call("GET /search", {"x-app": "1"}, secret=each).status_code for each in (None, "right", "no")]
    assert got == [200, 200, 401]


def test_visitors_have_no_overage_since_nobody_is_billed_for_them(make_api):
    api = make_api(VISITORS, "asgi")
    assert api.statuses(3, "GET /search", secret=None) == [200, 200, 429]
    assert api.statuses(3, "GET /search") == [200, 200, 200]


def test_an_outage_tells_no_account_that_a_plan_which_the_worker_has_not_met_lacks_a_route(make_api):
    api = make_api(PLANS_IN_THE_STORE.replace("10/month", "0/month"), "asgi")
    api.gate.accounts.create("globex", plan="team")
    with outage(api):
        assert [api.call(each, secret=token()).status_code for each in ("GET /b", "POST /a")] == [200, 503]


def test_a_reload_that_rides_out_an_outage_knows_who_is_suspended(make_api):
    api = make_api(PLANS_IN_THE_STORE.replace('"local"', '"refuse"'), "asgi")
    api.gate.accounts.create("globex", suspended=True)
    assert api.call("GET /b", secret=token()).status_code == 403
    with outage(api):
        api.gate.reload(as_policy(PLANS_IN_THE_STORE))
        answers = [api.call("GET /b", secret=token(org=each)) for each in ("globex", "new")]
    assert [each.status_code for each in answers] == [403, 200]


def test_use_that_is_reported_after_an_outage_leaves_the_stored_plan_alone(make_api):
    api = make_api(PLANS_IN_THE_STORE, "asgi")
    api.gate.spend(Caller("globex"), "tokens", 0)  # records it, as a request to another worker would
    api.gate.accounts.set("globex", plan="team")
    with outage(api):
        assert api.call("POST /a", secret=token()).status_code == 200
    api.gate.housekeeper.run_now()
    assert (api.gate.usage("globex").plan, api.used("tokens", "globex")) == ("team", 3)


@pytest.mark.parametrize("account", ["acme", "globex"], ids=["API key", "token"])
def test_a_caller_that_a_job_has_kept_changes_nothing_of_its_account(make_api, account):
    callers = []

    async def app(scope, receive, send):
        callers.append(caller_of(scope))
        await api.app.asgi(scope, receive, send)

    api = make_api(PLANS_IN_THE_STORE, "asgi", app=app)
    secret = api.secret if account == "acme" else token()
    api.call("GET /", secret=secret)
    api.gate.accounts.set(account, quotas={"tokens": "20/month"}, overrides_end_at=api.clock() + 60)
    api.call("GET /", secret=secret)
    api.clock.advance(61)
    api.gate.accounts.set(account, plan="team")
    api.gate.spend(callers[-1], "tokens", 5)
    usage = api.gate.usage(account)
    assert (usage.plan, usage.quotas[0].limit, usage.quotas[0].remaining) == ("team", 500, 495)


def test_an_answer_is_replayed_after_its_quota_has_left_the_plan(make_api):
    policy = 'quotas.q = "0/month"\nplans.pro = { limit = "9/minute", quotas.q = "5/month" }\n'
    api = make_api(policy + 'routes."POST /a".quotas = ["q"]', "asgi")
    api.gate.accounts.set("acme", plan="pro")
    first = api.call("POST /a", key="1")
    api.gate.accounts.set("acme", plan="default")
    assert (api.call("POST /a", key="1").content, len(api.app.calls)) == (first.content, 1)
    assert [code(api.call("POST /a", key="2")) for _ in range(2)] == ["not_in_plan"] * 2
    api.gate.accounts.set("acme", plan="pro")
    assert (api.call("POST /a", key="2").status_code, api.used("q")) == (200, 2)


def test_a_shared_limit_per_origin_is_one_count_on_public_and_other_routes(make_api):
    policy = """
        limits.each = { limit = "3/minute", per = ["origin"] }
        routes."GET /open" = { public = true, shared_limits = ["each"] }
        routes."GET /closed".shared_limits = ["each"]
    """
    api = make_api(policy, "asgi")
    assert api.statuses(2, "GET /open") + api.statuses(2, "GET /closed") == [200, 200, 200, 429]


@pytest.mark.parametrize("line", ["POST /scoped", "POST /free", "GET /usage"])
@pytest.mark.parametrize("trip", range(1, 9))
def test_a_request_that_is_cancelled_at_any_trip_to_the_store_holds_nothing(gate_for, line, trip):
    gate = gate_for("""
        usage.path = "/usage"
        quotas.q = "5/day"
        quotas.rejected = { limit = "5/day", counts = ["insufficient_scope"], all_routes = true }
        plans.default.limit = "9/minute"
        plans.default.limits = { slots.concurrency = 1, guard = { limit = "5/hour", counts = [403] } }
        routes."POST /scoped".scope = "write"
        routes."POST /free".quotas = ["q"]
    """)
    scope, trips = scope_of(line, gate, idempotency_key="1"), []

    async def submit(change):
        trips.append(change)
        reply = gate.store.apply(change)
        if len(trips) == trip:
            raise asyncio.CancelledError
        return reply

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
        await send({"type": "http.response.body"})

    gate.store.submit = submit
    with suppress(asyncio.CancelledError):
        asyncio.run(asgi.GateMiddleware(app, gate=gate)(scope, empty_body, lambda _: asyncio.sleep(0)))
    assert held(gate) == 0


def test_a_hook_that_fails_leaves_nothing_held(gate_for):
    gate = gate_for('quotas.q = "5/day"\nroutes."POST /a" = { quotas = ["q"], limits.slots.concurrency = 1 }')
    gate.hooks.admitted.append(lambda _: 1 / 0)
    scope = scope_of("POST /a", gate, idempotency_key="1")
    with pytest.raises(ZeroDivisionError):
        asyncio.run(asgi.GateMiddleware(None, gate=gate)(scope, empty_body, None))
    assert (held(gate), gate.usage("acme").quotas[0].day) == (0, 0)


def test_trailers_follow_an_answer_that_waits_for_the_store(gate_for):
    gate, sent = gate_for(""), []
    kinds = ["http.response.start", "http.response.body", "http.response.trailers"]

    async def app(scope, receive, send):
        for kind in kinds:
            await send({"type": kind, "status": 200, "trailers": True})

    async def send(message):
        sent.append(message["type"])

    scope = scope_of("POST /a", gate, idempotency_key="1")
    asyncio.run(asgi.GateMiddleware(app, gate=gate)(scope, empty_body, send))
    assert sent == kinds


def test_limits_beside_the_code_hold_behind_middleware_that_is_a_generator(make_api):
    site = flask.Flask(__name__)

    @site.get("/a")
    @comporta.flask.limit(concurrency=1)
    @comporta.flask.limit("2/minute")
    def view():
        return "done"

    def lazy(environ, start_response):  # as Werkzeug's debugger is
        yield from site(environ, start_response)

    api = make_api("", "wsgi", app=lazy)
    answers = [api.call("GET /a") for _ in range(3)]
    assert [each.status_code for each in answers] == [200, 200, 429]
    assert (answers[1].text, code(answers[2]), held(api.gate)) == ("done", "rate_limit_exceeded", 0)


@pytest.mark.usefixtures("bodies_are_large")
def test_a_reservation_that_is_refused_after_its_day_has_ended_waits_a_second(make_api):
    policy = """
        quotas.items = "3/day"
        routes."POST /a" = { quotas = ["items"], cost = "batch", batch.max_items = 9 }
    """
    api = make_api(policy, "asgi")
    api.call("POST /a", json=[1, 2])
    api.clock.advance(12 * 3600 - 5)
    with api.connect("POST /a", "content-type: application/json", "content-length: 5", body=b"[1") as caller:
        eventually(lambda: api.used("items") == 3)
        api.clock.advance(10)
        caller.sendall(b",2]")
        answer = read_until(caller, b"}")
    assert answer.startswith(b"HTTP/1.1 429")
    assert b"retry-after: 1\r\n" in answer


def test_a_silent_stream_hears_of_a_hang_up_in_the_end(make_api, cleanup):
    policy = 'timeouts.upstream = "0.1s"\nroutes."POST /a".limits.slots.concurrency = 1'
    api = with_model(make_api, cleanup, policy, "asgi")
    api.model.plays(b"{}\n", UNTIL_HANG_UP, headers={"content-type": "application/x-ndjson"})
    with api.connect("POST /a", "idempotency-key: 1", "content-length: 0") as caller:
        read_until(caller, b"{}")
    eventually(lambda: api.clock.advance(1) or api.model.hung_up.is_set())
    eventually(lambda: held(api.gate) == 0)
    assert (api.call("POST /a", key="1").status_code, len(api.model.calls)) == (410, 1)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.mark.parametrize(
    ("edge", "store"),
    [
        ("asgi", "memory"),
        ("wsgi", "sqlite"),
        ("gateway", "redis"),
        ("gateway", "postgres"),
        pytest.param("asgi", "cluster", marks=pytest.mark.slow),
    ],
)
def test_what_is_billed_is_what_ran_when_all_features_meet(make_api, empty_store, edge, store):
    api, chance = make_api(EVERYTHING, edge, empty_store(store)), random.Random(1)
    api.gate.credits.add("acme", "tokens", 100)
    sandbox = api.gate.keys.create("acme", sandbox=True).secret
    secrets = {"live": api.secret, "sandbox": sandbox} | {each: token(org="acme", sub=each) for each in "ab"}

    def request(number):
        who = chance.choice([*secrets])
        (status, error) = chance.choice([(200, "")] * 4 + [(422, "bad"), (401, "")])
        items, tokens = chance.randint(1, 5), chance.randint(0, 30)
        headers = {
            "x-status": str(status),
            "x-shop": chance.choice("wxyz"),
            "x-who": who,
            "x-items": str(items),
        }
        headers |= {"x-code": error} if error else {"x-header": f"Comporta-Cost: tokens={tokens}"}
        body = {"items": [0] * items, "most": chance.randint(1, 30), "email": chance.choice("pqrs")}
        line = chance.choice(["POST /work", "POST /work.json", "POST /es/work"])
        return line, headers, {"secret": secrets[who], "key": str(number), "json": body}

    requests = [request(number) for number in range(150)] * 2
    chance.shuffle(requests)
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda each: api.call(each[0], each[1], **each[2]), requests))

    assert {200, 401, 413, 422, 429} == {each.status_code for each in answers} - {409}
    assert any("idempotent-replayed" in each.headers for each in answers)
    ran = [call.headers for call in api.app.calls]
    assert set(Counter(each["idempotency-key"] for each in ran if each["x-status"] != "401").values()) == {1}
    for is_sandbox in (False, True):
        own = [each for each in ran if (each["x-who"] == "sandbox") == is_sandbox]
        assert {each.name: each.day for each in api.gate.usage("acme", sandbox=is_sandbox).quotas} == {
            "tokens": sum(int(each["x-header"].partition("=")[2]) for each in own if "x-header" in each),
            "items": sum(int(each["x-items"]) for each in own if each["x-status"] == "200"),
            "rejected": sum("x-code" in each for each in own),
        }
    row = next(each for each in api.gate.statement("acme") if each.quota == "tokens")
    assert (row.included, row.credits, row.overage) == (600, 100, api.used("tokens") - 700)


@pytest.mark.parametrize("authorization", ["Token {}", "{}", "Basic eDp5"])
def test_credentials_of_another_scheme_do_not_pass_for_none(make_api, authorization):
    api = make_api(VISITORS, "asgi")
    headers = {"authorization": authorization.format(api.secret)}
    assert api.call("GET /search", headers, secret=None).status_code == 401


def test_an_outage_is_ridden_out_when_only_a_limit_beside_the_code_needs_the_store(make_api):
    site = flask.Flask(__name__)
    site.get("/a")(comporta.flask.limit("2/minute")(lambda: "done"))
    policy = 'on_store_down = "local"\norigin.unlimited = ["127.0.0.1"]\nroutes."GET /a".public = true'
    api = make_api(policy, "wsgi", app=site)
    with outage(api):
        assert api.statuses(3, "GET /a") == [200, 200, 429]


def test_an_account_made_by_hand_with_no_plan_shows_the_plan_of_its_requests(make_api):
    api = make_api(PLANS_IN_THE_STORE, "asgi", identify=lambda headers: Caller(headers["x-org"], "team"))
    api.gate.accounts.create("globex", None, limit="5/minute")
    for name in ("globex", "acme"):
        api.call("GET /", {"x-org": name})
    assert [api.gate.usage(name).plan for name in ("globex", "acme")] == ["team", "default"]
    assert api.gate.accounts.get("globex").limit == "5/minute"


def test_a_flask_limit_holds_above_the_route(make_api):
    site = flask.Flask(__name__)

    @comporta.flask.limit("2/minute", name="above")
    @site.get("/a")
    @comporta.flask.limit("9/minute", name="below")
    def view():
        return "done"

    api = make_api("", "wsgi", app=site)
    answers = [api.call("GET /a") for _ in range(3)]
    assert [each.status_code for each in answers] == [200, 200, 429]
    assert '"above";r=0;t=60, "below";r=7' in answers[1].headers["ratelimit"]


def test_a_lock_says_how_long_it_lasts(make_api, clock):
    api = make_api('routes."/a".limits.g = { limit = "1/hour", counts = [401], lock_for = "2h" }', "asgi")
    clock.advance(0.5)
    api.call("POST /a", {"x-status": "401"})
    assert api.call("POST /a").headers["retry-after"] == "7200"


@pytest.mark.parametrize("cors", ["", 'cors.origins = ["https://a.test", "https://b.test"]'])
def test_each_refusal_of_a_flood_has_its_own_id_site_and_wait(make_api, clock, cors):
    api = make_api(f'origin.limit = "1/minute"\n{cors}', "asgi")
    api.statuses(3, "GET /")
    for site, wait in (("https://a.test", 60), ("https://b.test", 60), ("https://a.test", 59)):
        clock.advance(60 - wait)
        headers = api.call("GET /", {"origin": site, "x-request-id": site[8:]}).headers
        assert (headers["x-request-id"], headers["retry-after"]) == (site[8:], str(wait))
        assert headers["ratelimit"] == f'"origin";r=0;t={wait}'
        assert headers.get("access-control-allow-origin") == (site if cors else None)


def test_a_refused_idempotent_request_takes_nothing_on_a_cluster(make_api, empty_store):
    limits = 'limits = { by_id = { limit = "3/hour", per = "path.id" }, own = "1/minute" }'
    api = make_api(f'routes."POST /a/{{id}}" = {{ {limits} }}', "asgi", empty_store("cluster"))
    statuses = []
    for minute in "abcd":
        statuses += [api.call("POST /a/1", key=minute + attempt).status_code for attempt in "12"]
        api.clock.advance(60)
    assert statuses == [200, 429] * 3 + [429, 429]
    api.clock.advance(3600)
    assert [api.call("POST /a/1", key="d1").status_code, len(api.app.calls)] == [200, 4]
