import json
import logging

import pytest

from comporta.monitoring.refusal_log import LINES_PER_SECOND
from comporta.testing import MemoryGate
from tests.monitoring.support import a_second_passes, admit


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "comporta.refusals")
    return lambda: [json.loads(each.message) for each in caplog.records if each.name == "comporta.refusals"]


def test_a_line_says_who_was_refused_and_holds_nothing_that_they_sent(make_api, lines):
    api = make_api({"plans": {"default": "1/minute"}, "routes": {"GET /reset/{code}": {}}})
    secret = api.account('Açaí "& co"')
    _, refused = (api.call(f"GET /reset/hunter2?api_key={secret}", secret=secret) for _ in range(2))
    assert lines() == [
        {
            "at": "2030-01-15T12:00:00.000+00:00",
            "event": "refused",
            "status": 429,
            "cause": "account_limit",
            "code": "rate_limit_exceeded",
            "limit": "default",
            "retry_after": 60,
            "method": "GET",
            "route": "GET /reset/{code}",
            "origin": "127.0.0.1",
            "account": 'Açaí "& co"',
            "environment": "live",
            "api_key_id": api.gate.keys.get(secret).id,
            "request_id": refused.headers["x-request-id"],
        }
    ]


def test_a_flood_is_sampled_and_hides_no_other_cause(make_api, lines, clock):
    api = make_api('plans.default = "1/minute"')
    api.statuses(LINES_PER_SECOND + 15, "GET /", secret="a-mistyped-secret")
    api.statuses(2, "GET /")
    clock.advance(1)
    api.gate.housekeeper.run_now()
    api.call("GET /", secret=None)
    assert [(line["event"], line["cause"], line.get("count")) for line in lines()] == [
        *[("refused", "unauthenticated", None)] * LINES_PER_SECOND,
        ("refused", "account_limit", None),
        ("skipped", "unauthenticated", 15),
        ("refused", "unauthenticated", None),
    ]
    assert "mistyped" not in str(lines())


def test_a_loud_account_hides_no_quiet_one(lines):
    gate, quiet = MemoryGate({"plans": {"default": "1/minute"}}), [f"quiet {number}" for number in range(15)]
    for account in ["loud"] * 500 + quiet * 3:
        admit(gate, account)
    a_second_passes(gate.clock, gate)
    assert [line.get("account") for line in lines()] == ["loud"] * LINES_PER_SECOND + quiet + [None]
    assert lines()[-1]["count"] == 499 - LINES_PER_SECOND + 15


@pytest.mark.parametrize(("table", "name"), [("origin", "origin"), ("plans.default", "default")])
def test_a_shadow_limit_reports_what_it_would_have_refused(make_api, lines, table, name):
    api = make_api(f'{table} = {{ limit = "1/minute", shadow = true }}')
    assert api.statuses(2, "GET /") == [200, 200]
    assert [(line["event"], line["limit"], line["retry_after"]) for line in lines()] == [
        ("shadowed", name, 60)
    ]
