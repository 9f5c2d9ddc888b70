"""What an operator may type or paste into `why` and the audit filter, in the commands and the admin API."""

import json
from functools import partial

import pytest
from starlette.testclient import TestClient

from comporta import Gate
from comporta.admin import admin_app
from comporta.cli import common, main
from comporta.monitoring.counts import IDS_PER_CALLER
from tests.admin.setting import AUTHORIZED, TOKEN
from tests.monitoring.support import admit, refuse

POLICY = """
origin.limit = "100000/minute"
plans.default = "100000/minute"
routes."GET /private".scope = "private"
routes."GET /search".limits.trial = { limit = "1/hour", shadow = true }
"""


@pytest.fixture
def gate(tmp_path, monkeypatch, clock):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(common, "open_store_of", partial(common.open_store_of, clock=clock))
    (tmp_path / "comporta.toml").write_text(POLICY)
    with Gate.from_file(tmp_path / "comporta.toml", clock=clock) as gate:
        for name in ("acme", "acme-eu", "Mercado Ipê", "Gone Ltd"):
            gate.accounts.create(name)
            refuse(gate, account=name)
            clock.advance(1)
        gate.accounts.delete("Gone Ltd")
        yield gate


@pytest.fixture
def get(gate):
    with TestClient(admin_app(gate, TOKEN), headers=AUTHORIZED) as client:
        yield lambda path, **query: client.get(f"/api/{path}", params=query).json()


@pytest.fixture
def printed(gate, capsys):
    def run(*words):
        gate.monitor.flush()
        main(list(words))
        return capsys.readouterr()

    return run


def test_every_search_finds_an_account_as_the_accounts_page_does(get, printed):
    spellings = {"ACME": "acme", " mercado  ipe": "Mercado Ipê", "IPÊ": "Mercado Ipê", "gone": "Gone Ltd"}
    for typed, name in spellings.items():
        if name != "Gone Ltd":
            assert get("accounts", search=typed)["accounts"][0]["name"] == name
        of_why, of_audit = printed("why", typed, "--json"), printed("audit", typed, "--json")
        for found in (
            get("refusals", of=typed)["refusals"],
            get("audit", account=typed)["entries"],
            json.loads(of_why.out),
            json.loads(of_audit.out),
        ):
            assert {each["account"] for each in found} == {name}
        assert repr(name) in of_why.err
        assert repr(name) in of_audit.err
    assert get("audit", account="acme")["hint"] is None


def test_an_account_that_only_identify_names_is_found_by_any_spelling(gate, get):
    refuse(gate, account="Padaria São João")
    assert get("refusals", of="sao joao")["name"] == "Padaria São João"


def test_a_search_that_fits_several_accounts_or_none_says_what_to_try(get, printed):
    assert "Several accounts match 'acm': 'acme', 'acme-eu'." in get("refusals", of="acm")["detail"]
    of_both = get("audit", account="acm")
    assert [each["account"] for each in of_both["entries"]] == ["acme-eu", "acme"]
    assert of_both["hint"] == "These are the changes to 'acme', 'acme-eu'."
    for typed in ("X-Request-Id: 5f0c", "192.0.2.1", " ", "\0"):
        of_none = get("audit", account=typed)
        assert of_none["entries"] == []
        assert "use the Refusals page or `comporta why`" in of_none["hint"]
    assert "No account's name holds 'nobody'" in printed("audit", "nobody").err


def test_a_request_id_is_found_however_it_was_copied(gate, get):
    request_id = refuse(gate)
    for pasted in (
        "X-Request-Id: %s",
        "< x-request-id: %s\r\n",
        '"request_id": "%s",',
        "“%s”",
        "Request ID=%s",
    ):
        found = get("refusals", of=pasted % request_id)
        assert (found["kind"], found["name"], found["refused"]) == ("request", request_id, 1)


def test_an_id_from_a_burst_leads_to_the_account_that_has_its_count(gate, get):
    request_id = refuse(gate, IDS_PER_CALLER + 1, "acme-eu")
    detail = get("refusals", of=request_id)["detail"]
    assert "In a burst it keeps only the first ids" in detail
    assert "look up the caller's account or address" in detail
    assert get("refusals", of="acme-eu")["refused"] == IDS_PER_CALLER + 2


def test_yesterdays_refusal_is_found(get, printed, clock):
    clock.advance(86400)
    table, message = printed("why", "acme")
    assert "GET /private" in table
    assert "2030-01-15T12:00:00+00:00" in table
    assert "in the last 7 days" in message
    of_last_hour = printed("why", "acme", "--json")
    assert of_last_hour.out == "[]\n"
    assert "add --span yesterday" in of_last_hour.err
    (row,) = json.loads(printed("why", "acme", "--span", "yesterday", "--json").out)
    assert (row["route"], row["count"]) == ("GET /private", 1)
    found = get("refusals", of="acme", span="yesterday", timezone="Asia/Calcutta")
    assert (found["span"], found["refused"], found["days"][0]) == ("2030-01-15", 1, "2030-01-16")
    assert "try the caller's address" in get("refusals", of="acme", span="today")["hint"]
    assert "is not a time zone" in get("refusals", span="today", timezone="Mars")["detail"]


def test_shadow_refusals_are_counted_apart_and_no_list_is_cut_in_silence(gate, get, printed):
    for number in [*range(120)] * 4:
        admit(gate, f"trial {number}", "/search")
    real = get("refusals", shadow="false")
    assert (real["total"], real["refused"], real["shadowed"]) == (4, 4, 360)
    pages = [get("refusals", shadow="true", offset=offset) for offset in (0, 100)]
    assert [(len(page["refusals"]), page["total"]) for page in pages] == [(100, 120), (20, 120)]
    assert len({each["account"] for page in pages for each in page["refusals"]}) == 120

    table, message = printed("why")
    assert (table.count("would have been refused"), table.count("insufficient_scope")) == (20, 4)
    assert "the 24 largest of 124 counts" in message
    assert "There are older changes" in printed("audit", "--last", "1").err
    assert printed("audit").err == ""
