"""What operators see of cases, actions and a policy in shadow: `why`, metrics, the log and notices."""

import json
import logging
from pathlib import Path

import pytest

from comporta import Gate, Refused
from comporta.cli import main
from comporta.monitoring.notices import read_notices
from comporta.monitoring.refusal_history import BY_MINUTE
from comporta.stores.operations import Change, Put, as_record_value
from comporta.stores.stored_names import account_subject
from comporta.testing import MemoryGate
from tests.monitoring.support import a_second_passes, admit, history, samples
from tests.support.edges import as_policy

SUPPORT = Path(__file__).parents[1] / "support"
MODELS, EXISTING = (SUPPORT / "models.toml").read_text(), (SUPPORT / "existing.toml").read_text()
CHAT = "POST /v1/chat/completions"
FROM_MCP_CLIENT = {"accept": "application/json, text/event-stream"}
TOOLS = """
[routes."POST /run"]
choose_by = "%s.tool"
cases."Big*".limits.calls = "1/hour"
cases."Big*".limits.trial = { limit = "1/hour", shadow = true }
cases.small.limits.trial = { limit = "1/hour", shadow = true }
"""


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "comporta.refusals")
    return lambda: [json.loads(each.message) for each in caplog.records if each.name == "comporta.refusals"]


def run(api, place, tool):
    if place == "body":
        return api.call("POST /run", json={"tool": tool})
    return api.call("POST /run", {"tool": tool})


def reasons(gate, asked="acme"):
    return {(each.cause, each.limit, each.case, each.shadow): each.count for each in gate.why(asked).refusals}


@pytest.mark.parametrize("place", ["body", "header"])
def test_a_refusal_names_its_case_as_the_policy_spells_it(start_on_edge, lines, place):
    api = start_on_edge(TOOLS % place)
    answers = [run(api, place, tool) for tool in ("big-1", "BIG-2", "small", "SMALL", "huge")]
    assert [each.status_code for each in answers] == [200, 429, 200, 200, 400]
    assert reasons(api.gate) == {
        ("route_limit", "calls", "Big*", False): 1,
        ("route_limit", "trial", "small", True): 1,
        ("unknown_case", None, None, False): 1,
    }
    assert reasons(api.gate, answers[1].headers["x-request-id"]) == {
        ("route_limit", "calls", "Big*", False): 1
    }
    logged = [(line["event"], line.get("case")) for line in lines()]
    assert logged == [("refused", "Big*"), ("shadowed", "small"), ("refused", None)]


def test_no_value_of_a_caller_is_stored_counted_or_logged(make_api, caplog, clock):
    caplog.set_level(logging.INFO, "comporta")
    api = make_api(MODELS.replace('"0/month"', '"900000000/month"'), "asgi")
    endings = ["\nshadow\n", "\t", '"} 1\nfake{a="', "<img src=x>", "\x1b[2J", "\0", "é" * 3000, ""]
    for start in ("big", "huge"):
        for ending in endings:
            name = f"{start}hostile{ending}"
            api.call(CHAT, json={"model": name, "messages": [{"role": "user", "content": "Hello"}]})
            api.call(
                "POST /mcp", FROM_MCP_CLIENT, json={"jsonrpc": "2.0", "id": name, "params": {"name": name}}
            )
    a_second_passes(clock, api.gate)
    assert {each.case for each in api.gate.why("acme").refusals} == {"big*", None}
    assert {each.case for each in api.gate.records("acme")} == {"big*", "*"}
    assert "hostile" not in repr([list(api.gate.store.dump()), samples(api.gate), caplog.text]).lower()


def test_a_row_that_an_earlier_release_stored_has_no_case(make_api, clock):
    gate = make_api().gate
    owner = account_subject("acme") + "\n"
    name = BY_MINUTE.of_accounts.record_name(int(clock()), BY_MINUTE.of_accounts.shard_of(owner))
    rows = as_record_value({f"{owner}\nroute_limit\ncalls\nPOST\n/run": 3})
    gate.store.apply(Change([Put(name, expected=None, tag="old", value=rows)]))
    (found,) = gate.why("acme").refusals
    assert (found.limit, found.route, found.case, found.count) == ("calls", "POST\n/run", None, 3)


def test_a_refused_mcp_call_is_a_refusal_though_its_status_is_200(start_on_edge, lines):
    api = start_on_edge(MODELS)
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "search"}}
    assert api.statuses(3, "POST /mcp", FROM_MCP_CLIENT, json=call) == [200] * 3
    api.gate.accounts.set("acme", limit="2/minute")
    listing = {"jsonrpc": "2.0", "id": 2, "method": "tools/list"}
    assert api.call("POST /mcp", FROM_MCP_CLIENT, json=listing).json()["error"]["code"] == 429
    assert reasons(api.gate) == {
        ("daily_quota", "searches", "search", False): 1,
        ("account_limit", "default", None, False): 1,
    }
    assert history(api.gate) == history(api.gate, account="acme") == [{"admitted": 2, "limited": 2}]
    assert samples(api.gate)["refused_total daily_quota POST /mcp admission 429"] == 1
    assert [line["status"] for line in lines()] == [429, 429]


def test_actions_are_counted_and_logged_with_no_part_of_a_request(lines):
    gate = MemoryGate(as_policy(EXISTING))
    gate.accounts.create("acme")
    before = samples(gate)
    assert before["admitted_total action geocode"] == before["served_locally_total action summarise"] == 0
    with gate.action("summarise", "acme"), pytest.raises(Refused), gate.action("summarise", "acme"):
        pass
    for _ in range(3):
        with gate.action("geocode"):
            pass
    with pytest.raises(Refused), gate.action("geocode"):
        pass

    assert {(each.route, each.account, each.origin) for each in gate.why().refusals} == {
        ("action summarise", "acme", None),
        ("action geocode", None, None),
    }
    assert samples(gate)["admitted_total action geocode"] == 3
    assert history(gate) == [{"admitted": 4, "limited": 2}]
    assert history(gate, account="acme") == [{"admitted": 1, "limited": 1}]
    of_both = {"at", "event", "status", "cause", "code", "limit", "retry_after", "route"}
    assert [set(line) for line in lines()] == [of_both | {"account", "environment"}, of_both]


def test_the_record_of_an_action_has_no_request_id():
    gate = MemoryGate(as_policy(EXISTING.replace('unit = "tokens"', 'unit = "tokens"\nkeep_records = "7d"')))
    gate.accounts.create("acme")
    for _ in range(2):
        with gate.action("summarise", "acme"):
            pass
    assert [(each.route, each.request_id) for each in gate.records("acme")] == [
        ("action summarise", None)
    ] * 2


def test_a_unit_that_only_cases_price_has_its_series_from_the_start():
    assert samples(MemoryGate(as_policy(MODELS)))[f"estimated_total {CHAT} microusd"] == 0


def test_a_notice_names_the_case_and_a_figure_on_any_plan_withdraws_it(make_api, clock):
    policy = """
    quotas.pages = { limit = "1000/month", unit = "pages" }
    plans.pro = "100/minute"
    [routes."POST /run"]
    choose_by = "body.tool"
    cases.scan.costs.pages = { reserve = 5, settle = "header.X-Pages" }
    cases.print.costs.pages = { reserve = 5, settle = "header.X-Pages" }
    """
    api = make_api(policy, "asgi")

    def noticed():
        a_second_passes(clock, api.gate)
        return sorted(each.message.split(" has had")[0] for each in read_notices(api.gate.store))

    for tool in ("scan", "print"):
        run(api, "body", tool)
    assert noticed() == ["No answer of POST /run (case print)", "No answer of POST /run (case scan)"]
    on_pro = api.account("initech", plan="pro")
    api.call("POST /run", {"x-header": "X-Pages: 2"}, json={"tool": "scan"}, secret=on_pro)
    clock.advance(1800)
    for tool in ("scan", "print"):
        run(api, "body", tool)
    assert noticed() == ["No answer of POST /run (case print)"]


def test_the_command_says_what_a_policy_in_shadow_would_have_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    policy = (
        'shadow = true\nroutes."GET /run" = { choose_by = "query.tool", cases."big*".limits.calls = "1/day" }'
    )
    (tmp_path / "comporta.toml").write_text(policy)
    with Gate.from_file(tmp_path / "comporta.toml") as gate:
        for _ in range(3):
            admit(gate, path="/run", query=b"tool=big-1")
        admit(gate, None)
        gate.monitor.flush()

    main(["why"])
    printed = capsys.readouterr()
    heading, shadowed, refused = (" ".join(line.split()) for line in printed.out.splitlines())
    assert printed.err.startswith("The policy is in shadow")
    assert heading.startswith("CALLER OUTCOME LIMIT ROUTE CASE CODE COUNT")
    assert shadowed.startswith("acme would have been refused calls GET /run big* rate_limit_exceeded")
    assert refused.startswith("192.0.2.1 refused - * - unauthenticated 1")
    main(["why", "acme", "--json"])
    assert [(each["case"], each["shadow"]) for each in json.loads(capsys.readouterr().out)] == [
        ("big*", True)
    ]
