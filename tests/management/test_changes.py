"""No change drops a field, and none is confirmed that requests would ignore."""

import io
from datetime import UTC
from pathlib import Path

import pytest

from comporta import AccountError, migrations
from comporta.accounts.model import RatesInForce
from comporta.backup import load_backup
from comporta.stores.operations import Change, Put
from comporta.stores.stored_names import ACCOUNT_INDEX, account_record_name
from comporta.testing import MemoryGate

DAY = 86400
POLICY = {
    "plans": {
        "default": {"limit": "5/minute", "limits": {"tpm": "9/minute", "slots": {"concurrency": 2}}},
        "pro": "50/minute",
    },
    "quotas": {"q": "1/day"},
}


@pytest.fixture
def gate(clock):
    with MemoryGate(POLICY, clock=clock) as gate:
        gate.accounts.create("acme")
        yield gate


def store_account(gate, name, members):
    value = f'{{"name": "{name}", "plan": "default", "created_at": 1, {members}}}'
    gate.store.apply(
        Change([Put(ACCOUNT_INDEX + name, None, "listed"), Put(account_record_name(name), None, "t", value)])
    )


def limits_by_day(gate, days):
    account = gate.accounts.get("acme")
    return [account.overrides_at(gate.clock() + day * DAY).limit for day in range(days)]


def test_what_an_override_covered_comes_back_for_requests(start, clock):
    api = start('quotas.q = "1/day"')
    api.gate.accounts.set("acme", limit="500/hour")
    api.gate.accounts.set("acme", quotas={"q": "9/day"}, overrides_end_at=clock() + 60)
    api.gate.accounts.set("acme", limit="900/hour", overrides_end_at=clock() + 120)
    seen = []
    for _ in range(3):
        seen.append((api.call("GET /").headers["ratelimit-policy"], api.gate.usage("acme").quotas[0].limit))
        clock.advance(60)
    assert seen == [
        ('"default";q=900;w=3600', 9),
        ('"default";q=900;w=3600', 1),
        ('"default";q=500;w=3600', 1),
    ]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([(1, None), (2, 3), (3, 1)], [3, 2, 2, 1]),
        ([(1, 1), (2, 3)], [2, 2, 2, None]),
        ([(1, 3), (2, None)], [2, 2, 2, 2]),
        ([(1, None), (2, 3), (2, 1)], [2, 1, 1, 1]),
        ([(1, None), (1, 2)], [1, 1, None, None]),
        ([(1, None), (2, 3), (None, 1)], [None] * 4),
        ([(1, None), (2, 1), (..., 2)], [2, 2, 1, 1]),
        ([(1, None), (2, 1), (..., None)], [2, 2, 2, 2]),
    ],
    ids=[
        "stacked",
        "outlasted",
        "lasting",
        "shortened",
        "given an end",
        "removed",
        "end alone",
        "end removed",
    ],
)
def test_overrides_over_time(gate, clock, changes, expected):
    for count, days in changes:
        limit = {} if count is ... else {"limit": count and f"{count}/hour"}
        gate.accounts.set("acme", **limit, overrides_end_at=days and clock() + days * DAY)
    assert limits_by_day(gate, 4) == [count and f"{count}/hour" for count in expected]


def test_a_record_with_one_end_for_all_keeps_it_through_a_change(gate, clock):
    end = clock() + DAY
    store_account(gate, "acme", f'"limit": "7/hour", "quotas": {{"q": "8/day"}}, "overrides_end_at": {end}')
    migrations.convert(gate.store, UTC)
    assert gate.accounts.get("acme").overrides_at(clock()) == RatesInForce("7/hour", {}, {"q": "8/day"}, end)
    account = gate.accounts.set("acme", limits={"tpm": "50/minute"})
    assert account.overrides_at(clock()) == RatesInForce("7/hour", {"tpm": "50/minute"}, {"q": "8/day"}, end)
    assert account.overrides_at(end) == RatesInForce(None, {"tpm": "50/minute"}, {}, None)


def test_old_audit_entries_are_found_by_account(gate):
    sample = Path(__file__).parents[1] / "stores/samples/format-1.jsonl"
    load_backup(gate.store, io.BytesIO(sample.read_bytes()), merge=True)
    assert [entry.account for _, entry in gate.accounts.audit_log(account="ação & cia")] == ["ação & cia"] * 4


def test_a_second_rotation_takes_the_real_end_and_not_the_overlap(gate, clock):
    old = gate.keys.create("acme", expires_at=clock() + 90 * DAY)
    assert [gate.keys.rotate(old.secret).api_key.expires_at for _ in range(2)] == [clock() + 90 * DAY] * 2
    assert gate.keys.get(old.secret).expires_at == clock() + DAY


def test_the_plan_of_an_account_that_the_application_names(gate):
    gate.accounts.create("theirs")
    store_account(gate, "theirs ", '"external": true')
    account = gate.accounts.set("theirs ", suspended=True, limit="1/hour")
    assert (account.name, account.external, gate.accounts.get("theirs").suspended) == ("theirs ", True, False)
    assert gate.accounts.set("theirs ", plan="pro").plan == "pro"


def test_what_would_have_no_effect_is_refused(gate):
    revoked = gate.keys.revoke(gate.keys.create("acme").secret)
    with pytest.raises(AccountError, match="revoked for good"):
        gate.keys.expire(revoked.id, None)
    with pytest.raises(AccountError, match="no sandbox"):
        gate.accounts.reset("acme", sandbox=True)
    with pytest.raises(AccountError, match="'slots' limits concurrency or"):
        gate.accounts.set("acme", limits={"slots": "5/minute"})
    with pytest.raises(AccountError, match="'tpm' is not known"):
        gate.accounts.set("acme", plan="pro", limits={"tpm": "5/minute"})


def test_an_own_value_for_a_named_limit_holds_until_its_end(make_api, clock):
    api = make_api('plans.default = { limit = "99/minute", limits.burst = "1/minute" }', "asgi")
    api.gate.accounts.set("acme", limits={"burst": "3/minute"}, overrides_end_at=clock() + 60)
    assert api.statuses(4, "GET /") == [200] * 3 + [429]
    clock.advance(60)
    assert api.statuses(2, "GET /") == [200, 429]


def test_an_account_that_the_application_names_is_managed_like_any_other(make_api, store_url):
    api = make_api('plans.pro = "9/minute"', "asgi", store_url, identify=lambda _: "theirs")
    assert api.call("GET /").status_code == 200
    api.gate.accounts.set("theirs", plan="pro")
    assert "q=9;" in api.call("GET /").headers["ratelimit-policy"]
    api.gate.accounts.set("theirs", suspended=True)
    assert api.call("GET /").status_code == 403
    api.gate.accounts.delete("theirs")
    assert api.call("GET /").status_code == 200
    assert api.gate.accounts.get("theirs").external


def test_an_own_value_for_a_routes_limit_holds_unless_other_accounts_share_its_count(make_api):
    api = make_api(
        'routes."GET /search".limits = { searches = "1/hour", all = { limit = "9/hour", per = [] } }', "asgi"
    )
    api.gate.accounts.set("acme", limits={"searches": "3/hour"})
    assert api.statuses(4, "GET /search") == [200] * 3 + [429]
    assert api.statuses(2, "GET /search", secret=api.account("other")) == [200, 429]
    with pytest.raises(AccountError, match=r"'all' .* is shared by several accounts"):
        api.gate.accounts.set("acme", limits={"all": "99/hour"})
