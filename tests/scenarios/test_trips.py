"""A small body is read before its request is decided. That saves a trip, and must change nothing else."""

import asyncio
import io
import json
import random
import time
from pathlib import Path

import pytest

from comporta import StoreUnavailable, asgi, wsgi
from comporta.engine import small_bodies
from comporta.engine.exchange.whole_body import WholeBody
from comporta.engine.request import SMALL_BODY
from tests.scenarios.test_together import empty_body, scope_of
from tests.support.edges import code, read_until
from tests.support.model import with_model
from tests.support.processes import eventually
from tests.support.trips import trips_of

MODELS = Path(__file__).parents[1] / "support/models.toml"
CHAT = "POST /v1/chat/completions"
METERED = """
    quotas.tokens = { limit = "100000/month", unit = "tokens" }
    plans.default = { limit = "99/minute", limits.tpm = { limit = "50000/minute", unit = "tokens" } }
    routes."POST /v1/chat/completions".costs.tokens = "openai"
"""
JSON = "content-type: application/json"


def chat(size=1000, **members):
    return {
        "model": "small",
        "messages": [{"role": "user", "content": "x" * size}],
        "max_tokens": 50,
    } | members


@pytest.fixture
def start_model(make_api, cleanup):
    return lambda policy, edge="gateway", store="memory://": with_model(
        make_api, cleanup, policy, edge, store
    )


def trips(api, line, keyed=False, **options):
    assert (
        api.call(line, key="first" if keyed else None, **options).status_code == 200
    )  # It loads the account.
    with trips_of(api.gate) as changes:
        assert api.call(line, key="second" if keyed else None, **options).status_code == 200
    return changes


def test_a_small_metered_request_makes_two_trips_and_a_large_one_three(start_model, edge, store_url):
    api = start_model(METERED, edge, store_url)
    api.model.uses(300)
    assert len(trips(api, CHAT, json=chat())) == 2
    assert len(trips(api, CHAT, json=chat(SMALL_BODY))) == 3
    assert api.used("tokens") == 1200


def test_a_small_request_that_is_priced_by_its_model_makes_two_trips(start_model, edge):
    api = start_model(MODELS, edge)
    api.gate.accounts.set("acme", plan="pro")
    api.model.answers({"usage": {"prompt_tokens": 100, "completion_tokens": 50}})
    assert len(trips(api, CHAT, json=chat())) == 2
    assert [record.amount for record in api.gate.records("acme")] == [30, 30]


@pytest.mark.parametrize("body", [b"", b"x" * 1000], ids=["empty", "small"])
def test_a_small_idempotent_request_makes_two_durable_trips(start, body):
    api = start()
    assert [change.durable for change in trips(api, "POST /orders", keyed=True, content=body)] == [True, True]
    assert api.call("POST /orders", key="second", content=body).headers["idempotent-replayed"] == "true"
    assert code(api.call("POST /orders", key="second", content=b"another")) == "idempotency_key_reused"
    assert [call.body for call in api.app.calls] == [body, body]


def test_a_slot_is_freed_in_the_trip_that_bills(start_model):
    policy = METERED + 'routes."POST /v1/chat/completions".limits.slots.concurrency = 1'
    assert len(trips(start_model(policy), CHAT, json=chat())) == 2


def test_a_small_body_that_follows_its_head_is_waited_for(start_model, edge):
    api = start_model(METERED, edge)
    api.call(CHAT, json=chat())
    body = json.dumps(chat()).encode()
    with trips_of(api.gate) as changes, api.connect(CHAT, JSON, f"content-length: {len(body)}") as caller:
        for piece in (body[:10], body[10:]):
            time.sleep(0.01)  # The pieces must not share a packet.
            caller.sendall(piece)
        assert read_until(caller, b"{}").startswith(b"HTTP/1.1 200")
    assert len(changes) == 2


@pytest.mark.parametrize("head", [f"content-length: {SMALL_BODY + 1}", "transfer-encoding: chunked"])
def test_a_refused_caller_need_not_send_a_large_body(start_on_edge, head):
    api = start_on_edge(METERED)
    api.gate.accounts.set("acme", limit="1/minute")
    api.call(CHAT, json=chat())
    with api.connect(CHAT, JSON, head) as caller:
        assert read_until(caller, b"\r\n").startswith(b"HTTP/1.1 429")


def test_a_caller_that_floods_past_its_limit_has_its_bodies_left_unread(start_on_edge):
    api = start_on_edge(METERED)
    api.gate.accounts.set("acme", limit="1/minute")
    assert api.statuses(2, CHAT, json=chat()) == [200, 429]
    with api.connect(CHAT, JSON, "content-length: 9") as caller:
        assert read_until(caller, b"\r\n").startswith(b"HTTP/1.1 429")


def test_a_suspended_account_need_not_send_even_a_small_body(start_on_edge):
    api = start_on_edge(METERED)
    api.gate.accounts.set("acme", suspended=True)
    with api.connect(CHAT, JSON, "content-length: 9") as caller:
        assert read_until(caller, b"\r\n").startswith(b"HTTP/1.1 403")


def test_a_small_body_that_is_declared_to_be_over_its_cap_is_refused_unread(start_on_edge):
    api = start_on_edge('routes."POST /a".max_body = 100')
    with api.connect("POST /a", "idempotency-key: 1", "content-length: 101") as caller:
        assert read_until(caller, b"\r\n").startswith(b"HTTP/1.1 413")


def test_a_stranger_need_not_send_even_a_small_body(start_on_edge):
    api = start_on_edge(METERED)
    api.secret = "wrong"
    with api.connect(CHAT, JSON, "content-length: 9") as caller:
        assert read_until(caller, b"\r\n").startswith(b"HTTP/1.1 401")


def test_a_concurrency_limit_bounds_the_threads_that_wait_for_small_bodies(make_api):
    api = make_api('routes."POST /a".limits.slots.concurrency = 1', "wsgi")
    admitted = []
    api.gate.hooks.admitted.append(admitted.append)
    with api.connect("POST /a", "idempotency-key: 1", "content-length: 9"):
        eventually(lambda: admitted)
        with api.connect("POST /a", "idempotency-key: 2", "content-length: 9") as second:
            assert read_until(second, b"\r\n").startswith(b"HTTP/1.1 429")


def test_a_small_body_that_breaks_off_costs_nothing_and_frees_its_idempotency_key(start_on_edge):
    api = start_on_edge(METERED)
    refused = []
    api.gate.hooks.refused.append(lambda _, refusal: refused.append(refusal.cause))
    api.connect(CHAT, JSON, "idempotency-key: 1", "content-length: 99", body=b"{").close()
    eventually(lambda: refused == ["incomplete_body"])
    assert (api.used("tokens"), api.reserved("tokens"), api.app.calls) == (0, 0, [])
    assert api.call(CHAT, key="1", json=chat()).status_code == 200


def test_a_small_body_that_ends_in_the_next_month_has_that_months_terms(make_api):
    api = make_api(METERED.replace("100000/month", "0/month"), "asgi")
    api.gate.credits.add("acme", "tokens", 1000)
    api.clock.advance(16.5 * 86400 - 1)
    api.gate.spend("acme", "tokens", 990)
    api.call("GET /loads-the-account")
    body = json.dumps(chat()).encode()

    async def arriving_in_february():
        api.clock.advance(2)
        return {"type": "http.request", "body": body}

    headers = {"authorization": f"Bearer {api.secret}", "content_length": str(len(body))}
    assert status_of(api.gate, scope_of(CHAT, **headers), arriving_in_february) == 422


def test_a_request_is_decided_at_the_time_when_its_body_has_been_checked(make_api, monkeypatch):
    api = make_api('routes."POST /a" = { batch = { max_items = 9 }, on_unknown = "rerun" }', "asgi")
    check = WholeBody.check

    def waiting_for_a_thread(body, spool):
        monkeypatch.setattr(WholeBody, "check", check)
        api.clock.advance(60)  # That is longer than a lease lasts.
        return check(body, spool)

    api.gate.housekeeper.stop()  # It would soon renew the lease.
    monkeypatch.setattr(api.gate.housekeeper, "start", lambda: None)
    monkeypatch.setattr(WholeBody, "check", waiting_for_a_thread)
    with api.holding(1, "POST /a", key="1", json=[1]):
        api.app.wait_for_calls(1)
        assert api.call("POST /a", key="1", json=[1]).status_code == 409


def test_a_body_is_not_priced_by_the_plan_that_its_account_has_just_left(start_model):
    policy = """
        plans.default = { limit = "99/minute", limits.tpm = { limit = "400/minute", unit = "tokens" } }
        plans.pro = { limit = "99/minute" }
        routes."POST /v1/chat/completions".costs.tokens = "openai"
    """
    api = start_model(policy)
    api.model.uses(300)
    assert api.call(CHAT, json=chat()).status_code == 200
    api.gate.accounts.set("acme", plan="pro")
    assert api.call(CHAT, json=chat()).status_code == 200


@pytest.mark.parametrize("size", [10, SMALL_BODY], ids=["small", "large"])
def test_a_revoked_api_key_that_is_passed_on_keeps_nothing_of_its_account(make_api, size):
    api = make_api('on_unidentified = "pass"' + METERED, "asgi")
    assert api.call(CHAT, key="1", json=chat(size)).json()["call"] == 1
    api.gate.keys.revoke(api.secret)
    answer = api.call(CHAT, key="1", json=chat(size))
    assert answer.json()["call"] == 2
    assert "idempotency-key" not in answer.headers
    assert "tokens" not in answer.headers["ratelimit"]


def test_a_wsgi_body_with_no_length_reaches_the_application(make_api):
    """A middleware that decompresses a body takes its length away, and ends the stream instead."""
    api = make_api("", "wsgi")

    def echo(environ, start_response):
        start_response("200 OK", [])
        return [environ["wsgi.input"].read()]

    environ = {
        "REQUEST_METHOD": "POST",
        "HTTP_X_API_KEY": api.secret,
        "HTTP_IDEMPOTENCY_KEY": "1",
        "wsgi.input": io.BufferedReader(io.BytesIO(b"rice")),
        "wsgi.input_terminated": True,
    }
    answer = wsgi.GateMiddleware(echo, gate=api.gate)(environ, lambda *_: io.BytesIO().write)
    assert b"".join(answer) == b"rice"


def status_of(gate, scope, receive):
    sent = []

    async def app(_scope, _receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
        await send({"type": "http.response.body"})

    async def send(message):
        sent.append(message)

    asyncio.run(asgi.GateMiddleware(app, gate=gate)(scope, receive, send))
    return sent[0]["status"]


def test_work_that_never_ran_is_not_reported_as_lost_after_a_lost_reply(make_api, store_url):
    api = make_api("", "asgi", store_url)
    gate = api.gate
    scope = scope_of("POST /a", authorization=f"Bearer {api.secret}", idempotency_key="1")

    async def losing_the_start(change):
        reply = gate.store.apply(change)
        if change.durable:
            raise StoreUnavailable("The reply was lost.")
        return reply

    gate.store.submit = losing_the_start
    assert status_of(gate, dict(scope), empty_body) == 503
    del gate.store.submit
    gate.housekeeper.run_now()
    assert api.call("POST /a", key="1").status_code == 200


SIZES = pytest.mark.parametrize("size", [0, SMALL_BODY], ids=["small", "large"])
BATCHES = """
    [routes."POST /a"]
    cost = "batch"
    batch = { field = "items", max_items = 12 }
    limits.items = { limit = "12/minute", algorithm = "sliding" }
    limits.each = { limit = "99/minute", per = ["account", "query.doc"] }
"""


@SIZES
@pytest.mark.parametrize("key", [None, "1"])
def test_a_batch_that_is_refused_for_its_query_counts_as_one_request(make_api, size, key):
    api, batch = make_api(BATCHES, "asgi"), {"items": [1] * 9, "padding": "x" * size}
    assert api.call("POST /a?doc=1&doc=2", key=key, json=batch).status_code == 400
    assert '"items";r=2;' in api.call("POST /a?doc=1", key=key, json=batch).headers["ratelimit"]


@SIZES
def test_a_batch_fits_a_sliding_limit_after_its_retry_after(make_api, size):
    api, batch = make_api(BATCHES, "asgi"), {"items": [1] * 9, "padding": "x" * size}
    assert api.call("POST /a", json=batch).status_code == 200
    api.clock.advance(10)
    assert api.call("POST /a", json=batch).headers["retry-after"] == "90"
    api.clock.advance(90)
    assert api.call("POST /a", json=batch).status_code == 200


@SIZES
def test_a_low_balance_is_no_rejection(make_api, size):
    policy = """
        quotas.spend = { limit = "0/month", unit = "tokens" }
        quotas.rejected = { limit = "1/day", counts = ["cost_exceeds_allowance"] }
        routes."POST /v1/chat/completions" = { costs.tokens = "openai", quotas = ["rejected"] }
    """
    api = make_api(policy, "asgi")
    api.gate.credits.add("acme", "spend", 300)
    assert [api.call(CHAT, json=chat(size, max_tokens=750)).status_code for _ in range(3)] == [422] * 3
    assert api.used("rejected") == 0


def test_an_application_that_reads_the_body_itself_gets_no_timeout_of_ours(make_api):
    api = make_api('on_unidentified = "pass"', "asgi")
    api.call("GET /loads-the-account")
    api.gate.keys.revoke(api.secret)
    arrivals, received = [TimeoutError(), {"type": "http.request", "body": b"{}"}], []

    async def arriving_late():
        if isinstance(arrival := arrivals.pop(0), Exception):
            raise arrival
        return arrival

    async def application(scope, receive, send):
        received.extend([(await receive())["body"] for _ in range(2)])

    headers = {"authorization": f"Bearer {api.secret}", "content_length": "2", "idempotency_key": "1"}
    middleware = asgi.GateMiddleware(application, gate=api.gate)
    asyncio.run(middleware(scope_of("POST /a", **headers), arriving_late, None))
    assert b"".join(received) == b"{}"


MIXED = """
    quotas.spend = { limit = "3000/day", unit = "cents", keep_records = "9d" }
    [plans.default]
    limit = "12/minute"
    limits.tpm = { limit = "2000/minute", unit = "tokens", algorithm = "%s" }
    [routes."POST /v1/chat/completions"]
    choose_by = "body.model"
    costs.tokens = "openai"
    limits.each = { limit = "6/minute", per = ["account", "body.user"] }
    cases.small.costs.cents = { settle = "openai", weights = { input = 0.1, output = 0.4 } }
    cases.big = { limits.calls = "2/minute", costs.cents = "openai" }
    cases.secret.scope = "secret"
"""


@pytest.mark.parametrize("algorithm", ["fixed", "sliding", "gcra"])
def test_reading_first_gives_the_same_answers_and_the_same_bill(start_model, clock, monkeypatch, algorithm):
    reading_first, reading_later = (start_model(MIXED % algorithm, edge) for edge in ("gateway", "asgi"))
    chance, statuses = random.Random(algorithm), set()

    def outcome(api, most, used, **options):
        monkeypatch.setattr(small_bodies, "SMALL_BODY", most)
        api.model.uses(used)
        answer = api.call(CHAT, **options)
        # A refusal may name another limit, because one decision sees all that are spent.
        limits = answer.headers["ratelimit"] if answer.status_code == 200 else None
        return answer.status_code, limits, api.used("spend"), len(api.model.calls)

    for _ in range(80):
        model = chance.choice(["small"] * 5 + ["big", "big", "secret", "unknown"])
        body = chat(99, model=model, max_tokens=chance.choice([9, 300, 900, 9000]), user=chance.choice("ab"))
        options = {
            "json": body,
            "key": chance.choice([None, None, None, "1", "2"]),
            "used": chance.randrange(600),
        }
        first = outcome(reading_first, SMALL_BODY, **options)
        assert first == outcome(reading_later, -1, **options)
        statuses.add(first[0])
        clock.advance(chance.choice([0, 1, 9, 30]))
    assert statuses == {200, 400, 403, 422, 429}
