"""A route's cases: the value that chooses one, the rules that it adds, and its weighted prices."""

import json
from pathlib import Path

import pytest

from comporta import Policy, PolicyError
from tests.support.edges import as_policy, code, read_until
from tests.support.processes import eventually

MODELS = Path(__file__).parents[1] / "support" / "models.toml"
CHAT = "POST /v1/chat/completions"
JSON = {"content-type": "application/json"}

TOOLS = """
[quotas.spend]
limit = "1000/month"
unit = "cents"
keep_records = "35d"

[quotas.searches]
limit = "2/day"

[plans]
default = "20/minute"
pro = { limit = "20/minute", routes."POST /run".cases."SEARCH*".limits.calls = "3/hour" }

[sandbox]
divide_by = 2

[routes."POST /run"]
choose_by = "%s"
costs.cents = 1
cases.search = { quotas = ["searches"], costs.cents = 100 }
cases."search*".limits.calls = { limit = { live = "2/hour", sandbox = "1/hour" } }
cases."search-deep*".costs.cents = 50
cases.wipe = { scope = "admin", limits.running = { concurrency = 1 } }
cases."*".costs.cents = 2
"""


def run(api, tool, place="body", headers=None, **options):
    if place == "body":
        return api.call("POST /run", headers, json={"tool": tool}, **options)
    if place == "query":
        return api.call(f"POST /run?tool={tool}", headers, **options)
    return api.call("POST /run", {"tool": tool, **(headers or {})}, **options)


def test_a_case_adds_its_rules_and_a_refusal_by_it_spends_nothing(start):
    api = start(TOOLS % "body.tool")
    answers = [run(api, "search") for _ in range(3)]
    assert [each.status_code for each in answers] == [200, 200, 429]
    assert code(answers[2]) == "daily_quota_exceeded"
    assert '"searches";r=0' in answers[1].headers["ratelimit"]
    other = run(api, "fetch")
    assert '"default";r=17' in other.headers["ratelimit"]
    assert "searches" not in other.headers["ratelimit"]
    assert (api.used("searches"), api.used("spend"), api.reserved("spend")) == (2, 2 * 101 + 3, 0)
    sums = api.gate.usage_by("acme", "case")
    assert {each["case"]: each["amount"] for each in sums} == {"search": 202, "*": 3}


@pytest.mark.parametrize("place", ["body", "query", "header"])
def test_an_exact_name_wins_and_then_the_longest_in_any_letter_case(start_on_edge, place):
    api = start_on_edge(TOOLS % f"{place}.tool")
    for tool in ("SEARCH", "Search-Deep-2", "search-dee", "sear"):
        assert run(api, tool, place).status_code == 200
    records = [(each.case, each.amount) for each in api.gate.records("acme")]
    assert records == [("search", 101), ("search-deep*", 51), ("search*", 1), ("*", 3)]
    assert code(api.call("POST /run", json={})) == "invalid_request"
    assert len(api.app.calls) == 4


@pytest.mark.parametrize("place", ["body", "query"])
def test_plans_overrides_and_the_sandbox_change_the_limit_of_a_case(make_api, place):
    api = make_api(TOOLS % f"{place}.tool")
    secrets = {
        2: api.secret,
        3: api.account("paying", plan="pro"),
        1: api.gate.keys.create("acme", sandbox=True).secret,
        4: api.account("special"),
    }
    api.gate.accounts.set("special", limits={"calls": "4/hour"})
    for allowed, secret in secrets.items():
        statuses = [run(api, f"search{n}", place, secret=secret).status_code for n in range(5)]
        assert statuses == [200] * allowed + [429] * (5 - allowed)


@pytest.mark.parametrize("place", ["body", "query"])
def test_a_case_needs_its_scope_and_holds_its_slot(start_on_edge, place):
    api = start_on_edge(TOOLS % f"{place}.tool")
    assert code(run(api, "wipe", place)) == "insufficient_scope"
    admin = api.account("root", "admin")
    with api.holding(1, "POST /run?tool=wipe", json={"tool": "wipe"}, secret=admin):
        api.app.wait_for_calls(1)
        assert run(api, "wipe", place, secret=admin).status_code == 429
        assert run(api, "fetch", place, secret=admin).status_code == 200
    assert run(api, "wipe", place, secret=admin).status_code == 200


def test_an_anonymous_caller_gets_no_case_that_needs_a_scope(make_api):
    api = make_api((TOOLS % "body.tool") + 'anonymous = "default"\n')
    assert run(api, "fetch", secret=None).status_code == 200
    assert run(api, "wipe", secret=None).status_code == 401


def test_a_replay_spends_nothing_of_its_case_and_a_refused_attempt_frees_its_idempotency_key(start_on_edge):
    api = start_on_edge(TOOLS % "body.tool")
    assert [run(api, "search", key=each).status_code for each in "aabc"] == [200, 200, 200, 429]
    assert (len(api.app.calls), api.used("searches"), api.used("spend")) == (2, 2, 202)
    api.clock.advance(86400)
    assert run(api, "search", key="c").status_code == 200


def test_a_rejected_call_gives_back_the_quota_and_the_cost_of_its_case(start_on_edge):
    api = start_on_edge(TOOLS % "body.tool")
    assert run(api, "search", headers={"x-status": "500"}).status_code == 500
    assert (api.used("searches"), api.used("spend")) == (0, 0)


def test_a_caller_with_no_credentials_is_refused_before_its_body_is_read(start_on_edge):
    api = start_on_edge(TOOLS % "body.tool")
    api.secret = "wrong"
    with api.connect("POST /run", "content-type: application/json", "content-length: 9000") as connection:
        assert b" 401 " in connection.recv(100)


FORM = {"content-type": "application/x-www-form-urlencoded"}
PADDING = '"pad": "' + "x" * 40_000 + '"'
SEARCH = '"params": {"name": "search"}'


@pytest.mark.parametrize(
    ("query", "headers", "body"),
    [
        ("", JSON, '{"params": {"name": "free", "name": "search"}}'),
        ("", JSON, f'{{"params": {{"name": "free"}}, {SEARCH}}}'),
        ("", JSON, f'{{"params": null, {PADDING}, {SEARCH}}}'),
        ("", JSON, '{"params": {"NAME": "free"}}'),
        ("", JSON, '{"Params": {"name": "free"}}'),
        ("", JSON, f"[{{{SEARCH}}}]"),
        ("", JSON, f"[{{{PADDING}, {SEARCH}}}]"),
        ("", JSON, f"{{}}\n{{{SEARCH}}}"),
        ("", JSON, json.dumps(f"{{{SEARCH}}}")),
        ("", JSON, '{"params": ["search"]}'),
        ("", JSON, '{"params": {"name": ["search"]}}'),
        ("", JSON, '{"params": {"name": 4.0}}'),
        ("", JSON, '{"params": {"name": " search"}}'),
        ("", JSON, '{"params": {"name": "séarch"}}'),
        ("", JSON, '{"params": {"name": "search\\u0000x"}}'),
        ("", JSON, "{params: {name: search}}"),
        ("?params.name=free", JSON, f"{{{SEARCH}}}"),
        ("?params.name=free", JSON, "{}"),
        ("?params[name]=search", JSON, '{"params": {"name": "free"}}'),
        ("", FORM, '{"x": "&params.name=free&"}'),
        ("", FORM, "params.name=free&params.name=search"),
        ("", FORM, "PARAMS.name=free"),
    ],
)
def test_a_body_that_applications_could_read_in_two_ways_is_refused(make_api, query, headers, body):
    api = make_api(MODELS)
    api.gate.credits.add("acme", "spend", 5000)
    assert api.call(f"POST /mcp{query}", headers, content=body).status_code == 400
    assert api.app.calls == []


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (JSON, '{"params": {"n\\u0061me": "se\\u0061rch"}}'),
        (JSON, f"{{{PADDING}, {SEARCH}}}"),
        (JSON, f"{{{SEARCH}}}".encode("utf-16")),
        (JSON, f"{{{SEARCH}}}".encode("utf-8-sig")),
        ({"content-type": "text/plain"}, f"{{{SEARCH}}}"),
        (FORM, f"{{{SEARCH}}}"),
        ({}, f"{{{SEARCH}}}"),
        (FORM, "params.name=search"),
    ],
    ids=range(8),
)
def test_any_other_spelling_gets_the_case(make_api, headers, body):
    api = make_api(MODELS)
    assert api.call("POST /mcp", headers, content=body).status_code == 200
    assert api.used("searches") == 1


@pytest.mark.parametrize(
    ("place", "query", "headers"),
    [
        ("query", "?tool=fetch&tool=search", []),
        ("query", "?tool=fetch&Tool=search", []),
        ("query", "?tool=fetch&tool[]=search", []),
        ("query", "?tool=fetch&a=1;tool=search", []),
        ("query", "?tool=search%20", []),
        ("header", "", [("x-tool", "fetch"), ("x-tool", "search")]),
        ("header", "", [("x-tool", "fetch, search")]),
        ("header", "", [("x-tool", "fetch"), ("x_tool", "search")]),
        ("header", "", [("x-tool", "fetch"), ("connection", "X-Tool")]),
    ],
)
def test_a_head_that_applications_could_read_in_two_ways_is_refused(make_api, place, query, headers):
    api = make_api(TOOLS % {"query": "query.tool", "header": "header.X-Tool"}[place], "asgi")
    assert api.call(f"POST /run{query}", headers).status_code == 400
    assert (api.app.calls, api.used("spend")) == ([], 0)


@pytest.mark.parametrize("place", ["body", "query", "header"])
def test_an_empty_value_does_not_get_the_case_of_any_other_value(make_api, place):
    api = make_api(TOOLS % f"{place}.tool", "asgi")
    assert run(api, "", place).json()["detail"] == "The request must give tool."


def test_an_upload_chooses_by_a_field_and_never_by_a_file(start_on_edge):
    api, audio = start_on_edge(TOOLS % "body.tool"), {"file": ("a.wav", bytes(300_000))}
    assert api.call("POST /run", data={"tool": "search"}, files=audio).status_code == 200
    assert api.call("POST /run", files={"tool": ("a.txt", b"fetch"), **audio}).status_code == 400
    assert (len(api.app.calls), api.used("spend")) == (1, 101)


def test_a_get_chooses_by_its_query_and_never_by_a_body(start_on_edge):
    api = start_on_edge((TOOLS % "body.tool").replace("POST /run", "GET /run"))
    assert api.call("GET /run?tool=search").status_code == 200
    assert api.call("GET /run", json={"tool": "fetch"}).status_code == 400
    assert (len(api.app.calls), api.used("spend")) == (1, 101)


@pytest.mark.parametrize("place", ["body", "query", "header"])
def test_an_idempotency_key_cannot_be_used_again_for_another_value(make_api, place):
    api = make_api(TOOLS % f"{place}.tool")
    statuses = [run(api, tool, place, key="a").status_code for tool in ("fetch", "fetch", "shout", "search")]
    assert (statuses, len(api.app.calls)) == ([200, 200, 422, 422], 1)


PREPAID = """
quotas.spend = { limit = "0/month", unit = "cents", keep_records = "35d" }
plans.default = "20/minute"
plans.pro = { limit = "20/minute", quotas.spend = { limit = "10/month", overage = "unlimited" } }
routes."POST /run" = { choose_by = "body.tool", cases.fetch.costs.cents = 100 }
"""
PREPAID_WITH_NO_CASES = PREPAID.replace(
    'choose_by = "body.tool", cases.fetch.costs.cents = 100', "costs.cents.reserve.per_byte = 1"
)


def status_across_the_end_of_january(api, seconds):
    """The request's head arrives in January's last second, and its body this many seconds later."""
    api.clock.advance(16.5 * 86400 - 1)
    body, admitted = b'{"tool": "fetch"}', []
    api.gate.hooks.admitted.append(admitted.append)
    with api.connect("POST /run", "content-type: application/json", f"content-length: {len(body)}") as sent:
        eventually(lambda: admitted, "the request's admission")
        api.clock.advance(seconds)
        sent.sendall(body)
        return int(read_until(sent, b"\r\n").split()[1])


@pytest.mark.parametrize(
    ("policy", "seconds", "status"),
    [(PREPAID, 2, 422), (PREPAID, 4000, 408), (PREPAID_WITH_NO_CASES, 4000, 408)],
    ids=["a case", "a case once January is final", "a route once January is final"],
)
@pytest.mark.usefixtures("bodies_are_large")
def test_a_slow_body_cannot_spend_last_months_credits_again(make_api, policy, seconds, status):
    api = make_api(policy, "asgi")
    api.gate.credits.add("acme", "spend", 1000)
    api.gate.spend("acme", "cents", 990)
    assert (status_across_the_end_of_january(api, seconds), api.app.calls) == (status, [])


@pytest.mark.usefixtures("bodies_are_large")
def test_a_case_is_billed_in_the_month_in_which_its_request_began(make_api):
    api = make_api(PREPAID, "asgi")
    api.gate.accounts.set("acme", plan="pro")
    assert status_across_the_end_of_january(api, 2) == 200
    (row,) = api.gate.statement("acme", previous=True)
    assert (row.used, row.overage, api.used("spend")) == (100, 90, 0)


def test_a_request_with_no_value_gets_the_rules_of_its_route_if_none_is_required(start_on_edge):
    api = start_on_edge(MODELS)
    for body in ({"method": "tools/list"}, {"params": {"clientInfo": {"name": "search"}}}, {"params": None}):
        assert api.call("POST /mcp", json=body).status_code == 200
    assert (api.used("searches"), api.used("spend")) == (0, 0)


def test_a_new_model_is_never_free(make_api):
    api = make_api(MODELS)
    assert api.call(CHAT, json={"model": "huge"}).status_code == 400
    assert api.call(CHAT, json={"messages": []}).status_code == 400
    assert api.app.calls == []


def answering(usage):
    async def app(scope, receive, send):
        await receive()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        answer = {"choices": [{"message": {"content": "x" * 40}}], "usage": usage}
        await send({"type": "http.response.body", "body": json.dumps(answer).encode()})

    return app


def tokens(input, output, cached=0):
    return {
        "prompt_tokens": input,
        "completion_tokens": output,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


@pytest.mark.parametrize(
    ("model", "usage", "price", "is_estimated"),
    [
        ("big", tokens(1000, 100, cached=400), 600 * 2.5 + 400 * 0.25 + 100 * 10, False),
        ("big", tokens(2, 0, cached=1), 3, False),  # 2.5 and 0.25 are rounded up together
        ("small", tokens(30, 5), 5, False),  # in floats, 30 * 0.1 + 5 * 0.4 is just over 5
        ("big", None, 100 * 2.5 + 10 * 10, True),
        ("big", {"total_tokens": 130}, 100 * 2.5 + 30 * 10, True),
    ],
)
def test_weights_price_each_kind_of_token(make_api, model, usage, price, is_estimated):
    api = make_api(MODELS, "asgi", app=answering(usage))
    api.gate.credits.add("acme", "spend", 100_000)
    body = {"model": model, "messages": [{"content": "x" * 400}]}
    assert api.call(CHAT, json=body).status_code == 200
    (record,) = api.gate.records("acme")
    assert (record.amount, record.estimated, api.used("spend")) == (price, is_estimated, price)


def test_weights_price_the_reservation(start_on_edge):
    api = start_on_edge(MODELS)
    api.gate.credits.add("acme", "spend", 100_000)
    body = {"model": "big-2", "messages": [{"content": "x" * 400}], "max_tokens": 50, "n": 2}
    with api.holding(1, CHAT, json=body):
        api.app.wait_for_calls(1)
        assert api.reserved("spend") == 100 * 2.5 + 2 * 50 * 10


ROUTE = '[quotas.spend]\nlimit = "9/month"\nunit = "cents"\n[routes."POST /a"]\n'
CHOSEN = ROUTE + 'choose_by = "body.m"\n'


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (ROUTE + "cases.a = {}", "needs `choose_by`"),
        (CHOSEN, "needs `cases`"),
        (ROUTE + 'choose_by = "model"\ncases.a = {}', '"body.model"'),
        (CHOSEN + 'cases."a*b" = {}', "only at its end"),
        (CHOSEN + "cases.a = {}\ncases.A = {}", "Merge the two"),
        (CHOSEN + "cases.gpt-4.1.costs.cents = 1", 'cases."gpt-4.1"'),
        (CHOSEN + "cases.a.max_body = 1", "no such setting"),
        (CHOSEN + 'limits.x = "1/day"\ncases.a.limits.x = "1/day"', "Rename one"),
        (CHOSEN + 'costs.cents = "openai"\ncases.a.costs.cents = 1', "only fixed costs"),
        (CHOSEN + 'public = true\ncases.a.scope = "x"', "needs an account"),
        (CHOSEN + 'cases.a = {}\n[plans.p]\nlimit = "1/day"\nroutes."POST /a".cases.b = {}', "no such case"),
        (ROUTE + "costs.cents = { reserve = 1, weights = { input = 1, output = 1 } }", "needs a vendor"),
        (ROUTE + 'costs.cents = { settle = "openai", weights = { input = 1 } }', "output: this setting"),
        (ROUTE + 'costs.cents = { settle = "openai", weights = { input = -1, output = 1 } }', "from 0 to"),
        (ROUTE + 'costs.cents = { settle = "openai", weights = { input = nan, output = 1 } }', "from 0 to"),
    ],
)
def test_a_mistake_is_named(text, problem):
    with pytest.raises(PolicyError) as error:
        Policy.from_toml(text)
    assert problem in str(error.value)


def test_a_case_keeps_its_count_through_a_reload_that_respells_it(make_api):
    api = make_api(TOOLS % "body.tool")
    assert [run(api, "search2").status_code for _ in range(2)] == [200, 200]
    api.gate.reload(as_policy((TOOLS % "body.tool").replace('cases."search*"', 'cases."Search*"')))
    assert run(api, "search2").status_code == 429


@pytest.mark.parametrize("path", ["/run.json", "/RUN", "/run/", "/en/run"])
def test_another_spelling_of_the_path_does_not_escape_the_case(make_api, path):
    api = make_api(TOOLS % "body.tool" + '[routes."/*"]\nlimits.wide = "9/hour"\n')
    status = api.call(f"POST {path}", json={"tool": "search"}).status_code
    assert (status, api.used("searches")) in [(200, 1), (400, 0)]


def test_the_usage_endpoint_lists_the_callers_prices(make_api):
    prices = make_api(MODELS).call("GET /v1/usage").json()["prices"]
    by_case = {each["case"]: each for each in prices if each["unit"] == "microusd" and "case" in each}
    assert by_case["small"]["weights"] == {
        "input": "0.1",
        "cached": "0.1",
        "cache_write": "0.1",
        "output": "0.4",
    }
    of_any_tool = {"route": "POST /mcp", "field": "body.params.name", "case": "*", "unit": "microusd"}
    assert by_case["*"] == of_any_tool | {"amount": 1000}

    in_portuguese = make_api(MODELS.read_text().replace('dialect = "openai"', 'dialect = "ietf-pt-br"'))
    prices = in_portuguese.call("GET /v1/usage").json()["precos"]
    assert [each["pesos"]["saida"] for each in prices if "pesos" in each] == ["1", "10", "0.4"]
