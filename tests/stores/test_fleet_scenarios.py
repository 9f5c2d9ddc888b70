"""Whole requests on a Cluster, behind sentinels and through PgBouncer, with both drivers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from comporta import AccountError
from tests.support.edges import code

QUOTA = 'quotas.q = "3/day"\nroutes."POST /a".quotas = ["q"]\n'
SHARED_LIMIT = 'routes."POST /a".limits.all = { limit = "5/minute", per = ["header.x-tenant"] }'
SECRET = "a-secret-that-a-caller-already-holds"


@pytest.fixture(params=["cluster", "sentinels", "pgbouncer"])
def store_url(request, empty_store):
    return empty_store(request.param)


@pytest.fixture(params=["gateway", "wsgi"])
def edge(request):
    return request.param


def test_a_quota_is_exact_and_a_failure_gives_its_unit_back(start):
    api = start(QUOTA)
    assert api.statuses(4, "POST /a", {"x-status": "500"}) == [500] * 4
    with ThreadPoolExecutor(8) as threads:
        statuses = sorted(threads.map(lambda _: api.call("POST /a").status_code, range(8)))
    assert (statuses, api.used("q")) == ([200] * 3 + [429] * 5, 3)
    assert code(api.call("POST /a")) == "daily_quota_exceeded"


def test_an_idempotency_key_runs_once(start):
    api = start(QUOTA)
    with api.holding(1, "POST /a", key="k", content=b"x") as (first,):
        api.app.wait_for_calls(1)
        assert code(api.call("POST /a", key="k", content=b"x")) == "request_in_progress"
    answer = first.result()
    again = api.call("POST /a", key="k", content=b"x")
    assert (again.content, again.headers["idempotent-replayed"]) == (answer.content, "true")
    assert code(api.call("POST /a", key="k", content=b"y")) == "idempotency_key_reused"
    assert (len(api.app.calls), api.used("q")) == (1, 1)


def test_a_limit_shared_across_accounts_is_exact_and_its_refusal_spends_nothing(start):
    api = start(QUOTA + SHARED_LIMIT)
    secrets = {name: api.account(name) for name in "abcdefgh"}
    statuses = [api.call("POST /a", {"x-tenant": "t"}, secret=each).status_code for each in secrets.values()]
    assert statuses == [200] * 5 + [429] * 3
    assert [api.used("q", name) for name in secrets] == [1] * 5 + [0] * 3
    assert api.call("GET /b", secret=secrets["h"]).headers["ratelimit"] == '"default";r=59;t=60'


def test_a_spent_account_takes_nothing_from_a_shared_limit(start):
    api = start(QUOTA + SHARED_LIMIT)
    assert api.statuses(9, "POST /a", {"x-tenant": "t"}) == [200] * 3 + [429] * 6
    assert api.statuses(3, "POST /a", {"x-tenant": "t"}, secret=api.account("other")) == [200, 200, 429]


def test_changes_to_accounts_and_api_keys_reach_the_next_request(start):
    api = start()
    accounts, keys = api.gate.accounts, api.gate.keys
    keys.import_secret("acme", SECRET)
    accounts.set("acme", limit="2/minute")
    assert api.statuses(3, "GET /a", secret=SECRET) == [200, 200, 429]
    keys.revoke(SECRET)
    assert api.statuses(1, "GET /a", secret=SECRET) == [401]
    accounts.reset("acme")
    assert api.statuses(3, "GET /a") == [200, 200, 429]
    with pytest.raises(AccountError, match="already exists"):
        accounts.create("acme")
    assert [account.name for account in accounts.find()] == ["acme"]
    assert sorted(entry.action for _, entry in accounts.audit_log()) == [
        *("account.create", "account.reset", "account.set", "key.create", "key.import", "key.revoke")
    ]


def test_a_large_answer_is_replayed(start):
    api = start()
    first, again = (api.call("POST /a", {"x-size": "600000"}, key="k") for _ in range(2))
    assert (len(first.content), again.content, len(api.app.calls)) == (600_000, first.content, 1)
