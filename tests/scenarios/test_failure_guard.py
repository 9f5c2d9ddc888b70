"""The guard on failures, mostly on saas.toml's login."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.edges import code
from tests.support.issuer import SAAS, SECRET
from tests.support.outage import outage
from tests.support.processes import eventually

ANN = "ann@example.com"
WRONG = {"x-status": "401"}
JSON = {"content-type": "application/json"}


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("JWT_SECRET", SECRET)


def login(api, headers=None, email=ANN, path="/login", **body):
    return api.call(f"POST {path}", headers, secret=None, **body or {"json": {"email": email}})


def fail(api, times, **options):
    return [login(api, WRONG, **options).status_code for _ in range(times)]


def test_only_failures_count_and_the_lock_outlasts_the_window(start, clock):
    api = start(SAAS)
    assert [login(api, {"x-status": each}).status_code for each in ("200", "422", "500")] == [200, 422, 500]
    assert (fail(api, 4), login(api).status_code) == ([401] * 4, 200)
    clock.advance(600)
    assert fail(api, 2) == [401, 429]
    refused = login(api)
    assert (code(refused), refused.headers["retry-after"]) == ("rate_limit_exceeded", "7200")
    assert login(api, email="bob@example.com").status_code == 200
    clock.advance(7199)
    assert login(api).headers["retry-after"] == "1"
    clock.advance(1)
    assert fail(api, 6) == [401] * 5 + [429]
    assert "example" not in repr(list(api.gate.store.dump()))


def test_failures_short_of_the_limit_end_with_their_window(make_api, clock):
    api = make_api(SAAS)
    fail(api, 4)
    clock.advance(3600)
    assert fail(api, 6) == [401] * 5 + [429]


@pytest.mark.parametrize(("outcome", "afterwards"), [("401", 429), ("200", 200)])
def test_guesses_at_once_get_no_more_tries(start, outcome, afterwards):
    api = start(SAAS)
    with ThreadPoolExecutor(12) as threads:
        tries = [threads.submit(login, api, {"x-status": outcome, "x-hold": "1"}) for _ in range(12)]
        eventually(lambda: sum(each.done() for each in tries) + len(api.app.calls) == 12)
        refused = [each.result() for each in tries if each.done()]
        api.app.release()
    assert [(each.status_code, each.headers["retry-after"]) for each in refused] == [(429, "1")] * 7
    last = login(api)
    assert (last.status_code, last.headers.get("retry-after", "7200")) == (afterwards, "7200")


def test_every_spelling_of_the_name_and_the_route_is_guarded(start_on_edge):
    api = start_on_edge(SAAS)
    assert fail(api, 5) == [401] * 5
    spellings = {
        "case and spaces": login(api, email=" Ann@EXAMPLE.com\n"),
        "full width": login(api, email="\N{FULLWIDTH LATIN SMALL LETTER A}nn@example.com"),
        "escaped": login(api, JSON, content=rb'{"\u0065mail": "\u0061nn@example.com"}'),
        "form": login(api, data={"email": ANN}),
        "multipart": login(api, files={"email": (None, ANN)}),
        "chunked": login(api, JSON, content=iter([b'{"email": ', f'"{ANN}"}}'.encode()])),
        "no type": login(api, content=f'{{"email": "{ANN}"}}'),
    }
    assert {name: each.status_code for name, each in spellings.items()} == dict.fromkeys(spellings, 429)
    evasions = {
        "twice": login(api, JSON, content=f'{{"email": "x", "email": "{ANN}"}}'),
        "twice in a form": login(api, data={"email": ["x", ANN]}),
        "in a list": login(api, email=[ANN]),
        "in the query": login(api, path=f"/login?email={ANN}", json={"email": "x"}),
        "compressed": login(api, JSON | {"content-encoding": "gzip"}, content=gzip.compress(b"{}")),
    }
    assert [name for name, each in evasions.items() if not each.is_client_error] == []
    for alias in (
        "/es/login",
        "/login.json",
        "/LOGIN",
        "/login/",
    ):  # these get its rules, but are not made public
        assert api.call(f"POST {alias}", json={"email": ANN}).status_code in (400, 429), alias
    assert len(api.app.calls) == 5


def test_aliases_of_a_public_route_share_its_count(start_on_edge):
    api = start_on_edge("""
        public = true
        routes."POST /login".limits.failures = {limit = "5/hour", per = ["body.email"], counts = [401]}
    """)
    paths = "/es/login", "/login.json", "/pt-br/login/", "//login", "/login", "/es/login", "/login"
    assert [login(api, WRONG, path=path).status_code for path in paths] == [401] * 5 + [429] * 2


def test_a_guard_may_count_by_a_parameter_of_the_query(start):
    api = start('routes."GET /a".limits.f = {limit = "2/hour", per = ["query.code"], counts = [403, 404]}')

    def get(query, status="200"):
        return api.call(f"GET /a?{query}", {"x-status": status})

    assert [get("code=AB", "403").status_code, get("x=1&code=+a%62", "404").status_code] == [403, 404]
    assert (get("code=ab").headers["retry-after"], get("code=ac").status_code) == ("3600", 200)
    assert get("code=ac&code=ab").status_code == 400


def test_a_replayed_failure_counts_once_and_the_sandbox_apart(start_on_edge):
    api = start_on_edge("""
        sandbox.divide_by = 1
        routes."POST /pay".limits.f = {limit = "2/hour", per = ["body.card"], counts = [402]}
    """)

    def pay(key, **options):
        return api.call("POST /pay", {"x-status": "402"}, key=key, json={"card": "1"}, **options).status_code

    assert [pay(key) for key in "aaabc"] == [402, 402, 402, 402, 429]
    assert pay("c", secret=api.gate.keys.create("acme", sandbox=True).secret) == 402
    api.clock.advance(3600)
    assert (pay("c"), len(api.app.calls)) == (402, 4)


LOCKING = """
    origin.trusted_proxies = ["127.0.0.1"]
    routes."POST /login".public = true
    routes."POST /login".limits.f = {limit = "3/hour", per = ["body.email"], counts = [401], lock_for = "15m"}
"""


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        (
            "ana@example.com",
            ["ána@example.com", "a\u0301na@example.com", "ana@example. com", "an\u200ba@example.com"],
        ),
        (
            "ana@example.com",
            ["Ana <ana@example.com>", "ana@example\u3002com", "ana@example.com\0x", "an\ta@example.com"],
        ),
        ("soren@loeb.de", ["søren@lœb.de", "SOREN@ŁOEB.ĐE"]),
        ("iris", ["\u0131ris", "\u0130ris", "iriß"]),
        ("strasse", ["straße"]),
        ("ana@açaí.br", ["ana@xn--aa-4iaz.br"]),
        ("user12", ["user\u0661\u0662"]),
        ("さくら", ["サクラ", "ｻｸﾗ"]),
    ],
)
def test_a_lock_holds_for_all_that_a_database_or_a_framework_takes_for_the_name(make_api, name, spellings):
    api = make_api(LOCKING)
    assert fail(api, 3, email=name) == [401] * 3
    assert {each: login(api, email=each).status_code for each in spellings} == dict.fromkeys(spellings, 429)
    assert login(api, email="b" + name).status_code == 200


@pytest.mark.parametrize("per", ["body.email", "query.email", "header.x-email"])
def test_those_who_lack_the_value_are_counted_by_origin(start_on_edge, per):
    api = start_on_edge(LOCKING.replace("body.email", per))

    def second_step(address, headers):
        return login(api, {"x-forwarded-for": address, **headers}, json={"code": "123456"}).status_code

    assert [second_step("192.0.2.1", WRONG) for _ in range(4)] == [401, 401, 401, 429]
    assert second_step("192.0.2.2", {}) == 200


def test_a_lock_lasts_exactly_its_time_and_the_count_then_starts_again(start, clock):
    api = start(LOCKING)
    for _ in range(2):
        assert fail(api, 3) == [401] * 3
        assert login(api).headers["retry-after"] == "900"
        clock.advance(899)
        assert login(api).headers["retry-after"] == "1"
        clock.advance(1)
    assert login(api).status_code == 200


def test_failures_that_settle_after_an_outage_lock_for_the_same_time(make_api, clock):
    api = make_api(LOCKING)
    with api.holding(3, "POST /login", WRONG, json={"email": ANN}) as guesses:
        api.app.wait_for_calls(3)
        with outage(api):
            api.app.release()
            assert [each.result().status_code for each in guesses] == [401] * 3
    api.gate.housekeeper.run_now()
    assert login(api).headers["retry-after"] == "900"
    clock.advance(900)
    assert login(api).status_code == 200
