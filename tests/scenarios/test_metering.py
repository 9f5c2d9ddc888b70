"""Units: what is reserved, and what it settles to."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from wsgiref.util import setup_testing_defaults

import httpx
import pytest
from websockets.sync.client import connect

import comporta
from comporta import Gate, wsgi
from tests.support.edges import code
from tests.support.model import FAIL, JSON, Charge, event, with_model
from tests.support.processes import eventually, free_port

LLM = Path(__file__).with_name("llm_by_field.toml")
CHAT, EMBED = "POST /v1/chat/completions", "POST /v1/embeddings"
# Here an answer with no figure costs its reservation, which shows what that was.
BY_PATH = LLM.read_text().replace('settle = "openai"', 'settle = "response.usage.total_tokens"')
PAGES = """
quotas.pages = { limit = "100/month", unit = "pages" }
quotas.seconds = { limit = "100/month", unit = "seconds" }
routes."POST /fixed".costs.pages = 7
routes."POST /scan".costs = { pages = { reserve = 10, settle = "header.X-Pages" }, seconds = 20 }
routes."POST /each" = { costs.pages = "batch", batch = { field = "items", max_items = 500 } }
routes."GET /live".costs.pages = { reserve = 10 }
"""


@pytest.fixture
def on_edge(make_api, cleanup, edge):
    return lambda policy=BY_PATH, **options: with_model(make_api, cleanup, policy, edge, **options)


@pytest.fixture
def on_store(make_api, cleanup, store_url):
    return lambda policy=BY_PATH: with_model(make_api, cleanup, policy, "asgi", store_url)


@pytest.fixture
def api(make_api, cleanup):
    return with_model(make_api, cleanup, BY_PATH, "asgi")


def chat(api, tokens, **options):
    """A request of 40 bytes, which reserves `tokens` in all."""
    return api.call(CHAT, JSON, content=json.dumps({"max_tokens": tokens - 10}).ljust(40), **options)


def left(response):
    entries = (each.split(";") for each in response.headers["ratelimit"].split(", "))
    return {name.strip('"'): int(remaining[2:]) for name, remaining, *_ in entries}


@contextmanager
def running(api, tokens, reservations):
    """Requests that turn out to use `tokens` each, once the block ends."""
    release, calls = threading.Event(), len(api.model.calls)
    api.model.uses(tokens, release)
    with ThreadPoolExecutor(len(reservations)) as threads:
        try:
            futures = [threads.submit(chat, api, each) for each in reservations]
            eventually(
                lambda: len(api.model.calls) - calls + sum(each.done() for each in futures) == len(futures)
            )
            api.model.uses(tokens)
            yield futures
        finally:
            release.set()


def test_the_llm_policy_whole(make_api, cleanup, edge, store_url):
    api = with_model(make_api, cleanup, LLM, edge, store_url)
    api.model.uses(812)
    assert left(chat(api, 2000)) == {"default": 599, "tpm": 19188, "tokens": 9188}
    assert left(api.call(EMBED)) == {"default": 598, "tpm": 18376, "tokens": 8376}
    api.model.answers({"usage": {"input_tokens": 300, "output_tokens": 76}})
    assert left(api.call("POST /v1/messages", json={"max_tokens": 100}))["tokens"] == 8000
    assert left(api.call("GET /v1/models")) == {"default": 596}
    refused = api.call("POST /v1/images")
    assert (refused.status_code, code(refused)) == (403, "not_in_plan")

    api.gate.accounts.set("acme", plan="pro")
    assert api.call("POST /v1/images").status_code == 200
    api.model.uses(21_000)
    assert left(chat(api, 23_000))["tokens"] == 2000
    assert code(chat(api, 2001)) == "monthly_quota_exceeded"
    tokens, images = api.call("GET /v1/usage").json()["quotas"]
    assert (tokens["used"]["month"], tokens["remaining"], tokens["overage"]) == (23_000, 2000, 3000)
    assert (images["used"]["month"], images["limit"], images["remaining"]) == (1, None, None)


@pytest.mark.parametrize(
    ("body", "asked"),
    [
        ('{"max_tokens": 50}', 50),
        ('{"max_tokens": 50, "max_completion_tokens": 70}', 70),
        ('{"max_tokens": 70, "max_completion_tokens": 50}', 70),
        ('{"max_tokens": 50, "max_completion_tokens": null}', 50),
        ('{"max_tokens": 5e1}', 50),
        ('{"max_tokens": 0}', 0),
        ('{"max_\\u0074okens": 2000}', 2000),
        ('{"messages": [{"max_tokens": 1}]}', 1000),
        ('\ufeff{\r\n\t"max_tokens": 50, "text": "ação"\r\n}\r\n', 50),
        ("", 1000),
    ],
)
def test_a_reservation_is_the_field_or_the_default_plus_the_bytes(api, body, asked):
    assert api.call(CHAT, JSON, content=body.encode()).status_code == 200
    assert api.used("tokens") == asked + (len(body.encode()) + 3) // 4


def test_a_chunked_body_is_counted_as_it_came(on_edge):
    api = on_edge()
    api.call(CHAT, JSON, content=iter([b'{"max_tok', b'ens": 5}', b" " * 983]))
    assert api.used("tokens") == 255


def test_a_field_that_is_no_whole_number_gets_400(api):
    for value in ("-1", "1.5", "true", '"9"', '"lots"', '""', "[1]", '{"a": 1}', "NaN", "1e999", "-1e30"):
        refused = api.call(CHAT, JSON, content=f'{{"max_tokens": {value}}}')
        assert (value, refused.status_code) == (value, 400)
    assert api.call(CHAT, JSON, content='{"max_tokens": 9000, "max_tokens": 1}').status_code == 400
    assert (api.used("tokens"), api.model.calls) == (0, [])


def test_only_the_json_body_can_lower_a_reservation(api):
    """A stream with no figure costs its reservation, and the model reads none of these."""
    hidden = '{"max_tokens": 9000, "text": "&max_completion_tokens=1&"}'
    as_form = {"content-type": "application/x-www-form-urlencoded"}
    assert api.call(CHAT + "?max_completion_tokens=1", json={"max_tokens": 9000}).status_code == 400
    assert api.call(CHAT, as_form, content=hidden).status_code == 400
    for text in ("", "x" * 35_000):
        body = {"max_tokens": 900, "MAX_COMPLETION_TOKENS": 1, "text": text}
        assert api.call(CHAT, json=body).status_code == 400


def test_what_could_never_fit_gets_422(on_edge):
    api = on_edge()
    for tokens in (10_001, 2**53, 2**63, 10**25):
        refused = chat(api, tokens)
        assert (refused.status_code, code(refused)) == (422, "cost_exceeds_allowance")
        assert "retry-after" not in refused.headers
    assert api.call(CHAT, json={"text": "x" * 400_000}).status_code == 422
    assert (api.used("tokens"), api.model.calls) == (0, [])
    assert left(chat(api, 10_000))["tpm"] == 10_000


def test_what_does_not_fit_gets_429_and_spends_nothing(on_store):
    api = on_store()
    before = left(chat(api, 9000))
    for _ in range(3):
        refused = chat(api, 1001, key="again")
        assert (code(refused), left(refused)) == ("monthly_quota_exceeded", before)
    assert left(chat(api, 1000, key="again")) == {"default": 598, "tpm": 10_000, "tokens": 0}


@pytest.mark.parametrize(
    ("settings", "partly", "wholly"),
    [
        ("", "needs 1001 and the quota tokens has only 1000 left this month", "allows 10000 per month"),
        ('dialect = "ietf-pt-br"', "precisa de 1001 e a cota tokens só tem 1000", "permite 10000 por mês"),
        ('errors.monthly_quota.message = "Buy {name}."', "Buy tokens.", "Buy tokens."),
    ],
)
def test_a_refusal_tells_too_little_from_nothing_left(make_api, cleanup, settings, partly, wholly):
    api = with_model(make_api, cleanup, f"{settings}\n{BY_PATH}", "asgi")
    _, too_little, _, nothing = (chat(api, tokens) for tokens in (9000, 1001, 1000, 1001))
    assert (too_little.status_code, code(too_little)) == (429, code(nothing))
    assert partly in too_little.json()["detail"] and wholly in nothing.json()["detail"]


def test_the_true_cost_is_recorded_past_the_allowance(on_store):
    api = on_store()
    api.model.uses(30_000)
    assert left(chat(api, 100)) == {"default": 599, "tpm": 0, "tokens": 0}
    assert (api.used("tokens"), code(chat(api, 10))) == (30_000, "monthly_quota_exceeded")
    assert api.call("GET /v1/models").status_code == 200


def test_requests_at_once_reserve_no_more_than_there_is(on_store):
    api = on_store()
    with running(api, 100, [3000] * 8) as futures:
        assert (api.used("tokens"), api.reserved("tokens")) == (0, 9000)
        refused = chat(api, 3000)
        assert (code(refused), refused.headers["retry-after"]) == ("rate_limit_exceeded", "1")
    assert sorted(each.result().status_code for each in futures) == [200] * 3 + [429] * 5
    assert api.used("tokens") == 300


def test_an_error_gives_the_reservation_back_unless_it_has_a_figure(on_edge):
    api = on_edge()
    api.model.answers({"error": "no"}, status=400)
    assert left(chat(api, 500)) == {"default": 599, "tpm": 20_000, "tokens": 10_000}
    api.model.answers({}, headers=[("comporta-outcome", "not-run")])
    chat(api, 500)
    api.model.plays(FAIL)
    assert (chat(api, 500).status_code, api.used("tokens")) == (500, 0)
    api.model.uses(12, status=500)
    chat(api, 500)
    assert api.used("tokens") == 12


def test_a_lost_outcome_costs_nothing(make_api, cleanup):
    api = with_model(make_api, cleanup, 'timeouts.upstream = "0.1s"\n' + LLM.read_text(), "gateway")
    api.model.uses(5, threading.Event())
    assert (chat(api, 500).status_code, api.used("tokens")) == (504, 0)


def test_an_upstream_that_was_never_reached_costs_nothing(make_api):
    api = make_api(LLM, upstream=f"http://127.0.0.1:{free_port()}")
    assert (chat(api, 500).status_code, api.used("tokens")) == (502, 0)


def test_a_replay_costs_nothing_and_needs_no_room(on_store):
    api = on_store()
    api.model.uses(10_000, headers=[("comporta-cost", "tokens=10500")])
    first, again = chat(api, 500, key="one"), chat(api, 500, key="one")
    assert (again.content, again.headers["idempotent-replayed"]) == (first.content, "true")
    assert "comporta-cost" not in again.headers
    assert (api.used("tokens"), len(api.model.calls)) == (10_500, 1)


def test_a_hang_up_before_a_whole_answer_still_pays_its_cost(on_edge):
    api, release = on_edge(), threading.Event()
    api.model.uses(812, release)
    with api.connect(EMBED, "content-length: 0"):
        eventually(lambda: api.model.calls)
    api.call("GET /v1/usage")  # by now the hang-up has been seen
    release.set()
    eventually(lambda: api.used("tokens") == 812)


@pytest.mark.usefixtures("bodies_are_large")
def test_a_body_that_breaks_off_costs_nothing(on_edge):
    api = on_edge()
    with api.connect(CHAT, "content-length: 100", body=b'{"max_tokens": 5'):
        eventually(lambda: api.reserved("tokens") == 1)
    eventually(lambda: api.reserved("tokens") == 0)
    assert api.used("tokens") == 0
    assert api.model.calls == []


def test_costs_that_are_known_beforehand(on_edge):
    api = on_edge(PAGES)
    assert left(api.call("POST /fixed")) == {"default": 59, "pages": 93}
    assert left(api.call("POST /each", json={"items": [0] * 90})) == {"default": 58, "pages": 3}
    assert [api.call("POST /each", json={"items": [0] * n}).status_code for n in (4, 101)] == [429, 422]
    api.call("POST /each", json={"items": []})
    assert (api.call("POST /fixed").status_code, api.used("pages"), api.used("seconds")) == (429, 97, 0)


@pytest.mark.parametrize(
    ("headers", "pages", "seconds"),
    [
        ([("X-Pages", "3")], 3, 20),
        ([("X-Pages", "0")], 0, 20),
        ([("X-Pages", "3"), ("Comporta-Cost", "pages=4, seconds=2.1")], 4, 3),
        ([("Comporta-Cost", "pages=4"), ("Comporta-Cost", "seconds =\t5")], 4, 5),
    ],
)
def test_costs_in_headers(on_edge, headers, pages, seconds):
    api = on_edge(PAGES)
    api.model.answers({}, headers=headers)
    assert "comporta-cost" not in api.call("POST /scan").headers
    assert (api.used("pages"), api.used("seconds")) == (pages, seconds)


def test_a_bad_figure_is_logged_once_and_keeps_the_reservation(api, caplog):
    texts = ["tokens=-5", "tokens=nan", "tokens=1e3", "tokens=", "tokens=" + "9" * 13, "pages=1", "12"]
    for text in texts:
        api.model.answers({}, headers=[("comporta-cost", text)])
        assert api.call(EMBED).status_code == 200
    figures = [-5, float("nan"), float("inf"), 10**13, "12", True, [1]]
    for figure in figures:
        api.model.uses(figure)
        assert api.call(EMBED).status_code == 200
    api.model.plays(event({"usage": {"total_tokens": -5}}), FAIL)
    with suppress(httpx.TransportError):
        api.call(EMBED)
    assert api.used("tokens") == 100 * (len(texts) + len(figures) + 1)
    assert caplog.text.count("A cost on POST /v1/embeddings is ignored.") == len(texts) + len(figures) + 1


def test_a_caller_cannot_state_the_cost(on_edge):
    api = on_edge()
    api.call(EMBED, {"comporta-cost": "tokens=0"})
    assert api.used("tokens") == 100


@pytest.mark.parametrize("edge", ["asgi", "wsgi"])
def test_charges_add_up_until_the_answer_ends_and_win(on_edge):
    api = on_edge()
    api.model.uses(5000, Charge("tokens", 800), Charge("tokens", 11.2))
    assert left(api.call(EMBED))["tokens"] == 9188
    api.model.plays(Charge("tokens", 1), event({"usage": {"total_tokens": 5000}}), Charge("tokens", 7))
    api.call(EMBED)
    api.model.plays(Charge("tokens", 80), FAIL)
    assert (api.call(EMBED).status_code, api.used("tokens")) == (500, 900)


def test_charges_are_rounded_up_once(api):
    api.model.uses(5000, *[Charge("tokens", 0.1)] * 30)
    assert left(api.call(EMBED))["tokens"] == 9997


def test_a_bad_or_late_charge_raises_and_frees_nothing(make_api):
    outcomes, answered = [], threading.Event()

    def attempt(scope, *charge):
        with pytest.raises(ValueError, match=r"A cost must be|has no cost in|gate\.spend") as caught:
            comporta.charge(scope, *charge)
        outcomes.append(caught)

    async def app(scope, receive, send):
        for amount in (-1, float("nan"), float("inf"), 10**13, "5", None, True):
            attempt(scope, "tokens", amount)
        attempt(scope, "pages", 1)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})
        await asyncio.to_thread(answered.wait, 20)
        attempt(scope, "tokens", 1)

    api = make_api(LLM, "asgi", app=app)
    api.call(EMBED)
    answered.set()
    eventually(lambda: len(outcomes) == 9)
    assert api.used("tokens") == 100


def per_minute(algorithm):
    return LLM.read_text().replace('"20000/minute"', f'"6000/minute", algorithm = "{algorithm}"')


@pytest.mark.parametrize("algorithm", ["fixed", "sliding", "gcra"])
def test_a_limit_in_tokens_settles_both_ways_and_says_how_long_to_wait(on_store, algorithm):
    api = on_store(per_minute(algorithm))
    api.model.uses(1000)
    assert left(chat(api, 6000))["tpm"] == 5000
    api.model.uses(5600)
    assert left(chat(api, 100))["tpm"] == 0
    refused = chat(api, 3000)
    assert (code(refused), api.used("tokens")) == ("rate_limit_exceeded", 6600)
    api.clock.advance(int(refused.headers["retry-after"]) - 1)
    assert chat(api, 3000).status_code == 429
    api.clock.advance(1)
    assert chat(api, 3000).status_code == 200


@pytest.mark.parametrize(("used", "remaining"), [(100, 4900), (3500, 4400)])
def test_across_a_windows_turn_only_the_excess_falls_in_the_new_one(on_store, used, remaining):
    api = on_store(per_minute("fixed"))
    with running(api, used, [3000]):
        api.clock.advance(60)
        api.model.uses(1000)
        chat(api, 1000)
    api.model.uses(100)
    assert left(chat(api, 100))["tpm"] == remaining


def test_a_request_is_billed_in_the_month_where_it_began(on_store):
    api = on_store()
    api.clock.advance(16 * 86400 + 43_199)
    with running(api, 4000, [100]):
        api.clock.advance(2)
    assert api.gate.usage("acme").quotas[0].month == 0
    assert [row.used for row in api.gate.statement("acme", previous=True) if row.quota == "tokens"] == [4000]


def test_an_accounts_own_limit_in_tokens(api):
    api.gate.accounts.set("acme", limits={"tpm": "500/minute"})
    assert [chat(api, each).status_code for each in (501, 500, 10)] == [422, 200, 429]
    api.gate.accounts.set("acme", limits={"tpm": "unlimited"}, quotas={"tokens": "unlimited"})
    assert left(chat(api, 10**6)).keys() == {"default"}
    assert api.used("tokens") == 10**6 + 500


def test_the_sandbox_has_its_own_share(on_edge):
    api = on_edge("sandbox.divide_by = 10\n" + LLM.read_text())
    secret = api.gate.keys.create("acme", sandbox=True).secret
    api.model.uses(300)
    assert left(chat(api, 1000, secret=secret)) == {"default": 59, "tpm": 1700, "tokens": 700}
    api.gate.spend("acme", "tokens", 5, sandbox=True)
    assert chat(api, 1001, secret=secret).status_code == 422
    assert (api.used("tokens"), api.used("tokens", sandbox=True)) == (0, 305)


def test_a_quota_over_all_routes_and_a_plans_own_values(on_edge):
    api = on_edge("""
        usage.path = "/usage"
        quotas.calls = { limit = "4/day", all_routes = true }
        routes."POST /a" = { limits.a = "1/minute", max_body = 20, batch = {field = "items", max_items = 1} }
        routes."GET /open".public = true
        [plans.big]
        limit = "60/minute"
        routes."POST /a" = { limits.a = "2/minute", max_body = 40, batch.max_items = 9 }
    """)
    body, big = {"items": [0] * 9}, api.account("big", plan="big")
    assert api.statuses(2, "POST /a", json=body) == [413, 429]
    assert api.statuses(3, "POST /a", json=body, secret=big) == [200, 200, 429]
    assert api.statuses(3, "GET /b", secret=big) == [200, 200, 429]
    assert [api.call(line, secret=big).status_code for line in ("GET /open", "GET /usage")] == [200, 200]


def test_spend_counts_once_for_each_id(on_store):
    api = on_store()
    spend = api.gate.spend
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(lambda _: spend("acme", "tokens", 500, id="job-7"), range(8))) == 1
    assert not asyncio.run(api.gate.aio.spend("acme", "tokens", 500, id="job-7"))
    assert asyncio.run(api.gate.aio.spend("acme", "tokens", 0.5, id="job-8"))
    api.account("other")
    assert spend("other", "tokens", 1, id="job-7")
    assert left(api.call(EMBED)) == {"default": 599, "tpm": 19_399, "tokens": 9399}
    assert [spend("acme", "tokens", 6000), spend("acme", "tokens", 6000)] == [True, True]
    assert (api.used("tokens"), api.call(EMBED).status_code) == (12_601, 429)


def test_spend_in_the_sandbox_is_not_billed_when_a_caller_names_the_account():
    with Gate(LLM, store="memory://") as gate:
        gate.spend(comporta.Caller("acme"), "tokens", 5, sandbox=True)
        assert [gate.usage("acme", sandbox=each).quotas[0].month for each in (False, True)] == [0, 5]


def test_spend_counts_in_a_users_own_limit(make_api):
    policy = """
        plans.default.limit = "99/day"
        plans.default.limits.each = { limit = "100/day", unit = "tokens", per = "user" }
        routes."POST /a".costs.tokens = 60
    """
    api = make_api(policy, "asgi", identify=lambda headers: comporta.Caller("acme", user=headers["x-user"]))
    api.gate.spend(comporta.Caller("acme", user="ana"), "tokens", 50)
    assert [api.call("POST /a", {"x-user": each}).status_code for each in ("ana", "bo")] == [429, 200]


@pytest.mark.parametrize(
    ("status", "location", "used"),
    [(307, "/fixed/", 0), (301, "/fixed/", 0), (307, "/other", 7), (303, "/fixed/", 7)],
)
def test_a_routers_redirect_to_the_other_slash_costs_nothing(start_on_edge, status, location, used):
    api = start_on_edge(PAGES)
    api.call("POST /fixed", {"x-status": str(status), "x-header": f"Location: {location}"})
    assert api.used("pages") == used


def test_spend_refuses_what_it_cannot_record():
    with Gate(LLM, store="memory://") as gate:
        gate.accounts.create("acme")
        for amount in (-1, float("nan"), 10**13, "5"):
            with pytest.raises(ValueError, match="A cost must be"):
                gate.spend("acme", "tokens", amount, id="job")
        with pytest.raises(ValueError, match="tokens"):
            gate.spend("acme", "token", 1)
        with pytest.raises(comporta.NotFound):
            gate.spend("nobody", "tokens", 1)
        assert gate.spend("acme", "tokens", 1, id="job")


@pytest.mark.parametrize(("edge", "cost"), [("asgi", 6), ("gateway", 10)])
def test_a_websocket_settles_when_it_closes(make_api, edge, cost):
    async def app(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] == "websocket.receive":
            if edge == "asgi":
                comporta.charge(scope, "pages", 3)
            await send({**message, "type": "websocket.send"})

    api = make_api(PAGES, edge, app=app)
    url = f"ws://127.0.0.1:{api.base_url.port}/live"
    with connect(url, additional_headers={"x-api-key": api.secret}, proxy=None) as socket:
        for word in "ab":
            socket.send(word)
            assert socket.recv(20) == word
        assert (api.used("pages"), api.reserved("pages")) == (0, 10)
    eventually(lambda: api.used("pages") == cost)


def test_an_endless_answer_through_write_is_stopped_some_time_after_a_hang_up(make_api, clock):
    api, written = (
        make_api('routes."/".limits.t = { limit = "99/day", unit = "t" }\nroutes."/".costs.t = 5'),
        [],
    )

    def application(_, start_response):
        write = start_response("200 OK", [])
        for _ in range(9):
            write(b"more")
            written.append(clock.advance(api.gate.policy.timeouts.upstream * 0.6))
        return []

    def hung_up(_):
        raise BrokenPipeError

    environ = {"HTTP_X_API_KEY": api.secret}
    setup_testing_defaults(environ)
    with pytest.raises(BrokenPipeError):
        wsgi.GateMiddleware(application, gate=api.gate)(environ, lambda *_: hung_up)
    assert len(written) == 2


@pytest.mark.parametrize(("running_for", "room"), [(15, 450), (45, 150), (59, 10)])
def test_gcra_gives_back_no_part_of_a_reservation_that_time_has_freed(make_api, running_for, room):
    policy = """
        routes."POST /".limits.t = { limit = "600/minute", algorithm = "gcra", unit = "t" }
        routes."POST /".costs.t.reserve = { field = "n", default = 1 }
    """
    api = make_api(policy, "asgi")
    with api.holding(1, "POST /", {"x-status": "500"}, json={"n": 600}):
        api.app.wait_for_calls(1)
        api.clock.advance(running_for)
        assert api.call("POST /", json={"n": 600 - room}).status_code == 200
    assert [api.call("POST /", json={"n": n}).status_code for n in (room + 1, room)] == [429, 200]
