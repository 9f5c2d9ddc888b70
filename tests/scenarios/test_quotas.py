"""Quotas, usage and the sandbox, through every edge and on every store."""

import asyncio
import random
import threading

import pytest

from tests.support.edges import code, read_until
from tests.support.processes import FISCAL, eventually

REJECTED = {"x-status": "422", "x-code": "empresa_nao_cadastrada"}


def daily(count, more=""):
    return f'{more}\nquotas.q = "{count}/day"\nroutes."POST /a".quotas = ["q"]'


def test_a_refused_request_spends_no_quota(start):
    api = start(daily(100, 'plans.default = "2/minute"'))
    assert api.statuses(50, "POST /a") == [200] * 2 + [429] * 48
    assert api.used("q") == 2


def test_a_spent_quota_spends_no_request_limit_and_leaves_other_routes_open(start):
    api = start(daily(1))
    assert api.call("POST /a").headers["ratelimit-policy"] == '"default";q=60;w=60, "q";q=1;w=86400'
    refused = api.call("POST /a")
    assert (code(refused), refused.headers["retry-after"]) == ("daily_quota_exceeded", "43200")
    assert refused.headers["ratelimit"] == '"default";r=59;t=60, "q";r=0;t=43200'
    assert api.call("POST /b").status_code == 200


def test_a_failure_gives_its_unit_back(start):
    api = start(daily(1))
    for headers in ({"x-status": "422"}, {"x-fail": "1"}, {"x-header": "Comporta-Outcome: not-run"}):
        failed = api.call("POST /a", headers)
        assert failed.headers["ratelimit"].endswith('"q";r=1;t=43200')
        assert "comporta-outcome" not in failed.headers
    assert api.statuses(2, "POST /a", {"x-status": "302"}) == [302, 429]


def test_held_units_bring_a_short_wait(start):
    api = start(daily(2))
    with api.holding(2, "POST /a", {"x-status": "500"}):
        api.app.wait_for_calls(2)
        refused = api.call("POST /a")
        assert (code(refused), refused.headers["retry-after"]) == ("rate_limit_exceeded", "1")
    assert api.statuses(3, "POST /a") == [200, 200, 429]


def test_at_49_rejections_20_bad_uploads_at_once_end_at_50(start):
    api = start(FISCAL)
    for _ in range(49):
        assert api.gate.record_rejection("acme", "arquivo_corrompido") == ["recusas_envio_dia"]
    with api.holding(20, "POST /v1/sped", REJECTED) as uploads:
        eventually(lambda: sum(upload.done() for upload in uploads) == 19)
    assert (
        sorted(code(each.result()) for each in uploads)
        == ["empresa_nao_cadastrada"] + ["limite_excedido"] * 19
    )
    assert api.used("recusas_envio_dia") == 50
    assert {code(api.call(f"POST /v1/{kind}")) for kind in ("sped", "xml")} == {"limite_de_recusas_excedido"}
    assert api.call("POST /v1/empresas").status_code == 200


@pytest.mark.parametrize(
    ("headers", "counted"),
    [
        (REJECTED, 1),
        (REJECTED | {"x-gzip": "1"}, 1),
        (REJECTED | {"x-stream": "1"}, 1),
        ({"x-status": "202", "x-header": "Comporta-Outcome: Arquivo_Corrompido"}, 1),
        (REJECTED | {"x-code": "outro"}, 0),
        (REJECTED | {"x-status": "200"}, 0),
        ({"x-fail": "1"}, 0),
    ],
)
def test_only_the_listed_codes_count(start_on_edge, headers, counted):
    api = start_on_edge(FISCAL)
    api.call("POST /v1/sped", headers)
    assert api.used("recusas_envio_dia") == counted


def test_our_own_refusals_count_by_their_code(start):
    api = start(FISCAL)
    refused = api.call("POST /v1/xml", content=b"not a ZIP")
    assert (code(refused), api.used("recusas_envio_dia")) == ("arquivo_corrompido", 1)
    assert '"recusas_envio_dia";r=49;' in refused.headers["ratelimit"]
    assert api.call("POST /v1/xml", {"content-encoding": "gzip"}, content=b"x").status_code == 415
    assert (api.used("recusas_envio_dia"), api.app.calls) == (1, [])


def test_an_unreadable_error_encoding_is_not_asked_for(start_on_edge):
    api = start_on_edge(FISCAL)
    api.call("POST /v1/sped", {"accept-encoding": "compress, gzip;q=0.5"})
    assert api.app.calls[0].headers["accept-encoding"] == "gzip;q=0.5"


def test_the_day_ends_in_the_policys_time_zone(start):
    api = start(daily(1, 'timezone = "America/Sao_Paulo"'))
    api.clock.set("2030-01-15T23:59:59Z")
    assert api.statuses(2, "POST /a") == [200, 429]
    api.clock.set("2030-01-16T00:00:00Z")
    assert api.call("POST /a").headers["retry-after"] == "10800"
    api.clock.set("2030-01-16T00:00:00-03:00")
    assert api.statuses(2, "POST /a") == [200, 429]


@pytest.mark.parametrize(
    ("midnight", "hours"), [("2030-03-10T00:00-05:00", 23), ("2030-11-03T00:00-04:00", 25)]
)
def test_short_and_long_days_in_the_accounts_own_zone(start, midnight, hours):
    api = start(daily(1))
    api.gate.accounts.set("acme", timezone="America/New_York")
    api.clock.set(midnight)
    assert api.call("POST /a").headers["ratelimit-policy"].endswith(f"w={hours * 3600}")
    api.clock.advance(hours * 3600 - 1)
    assert api.call("POST /a").headers["retry-after"] == "1"
    api.clock.advance(1)
    assert api.call("POST /a").status_code == 200


def test_a_spent_month_still_refuses_on_the_31st(start):
    api = start('quotas.q = "1/month"\nroutes."POST /a".quotas = ["q"]')
    api.clock.set("2030-01-01T00:00:00Z")
    api.call("POST /a")
    api.clock.set("2030-01-31T23:00:00Z")
    api.gate.housekeeper.run_now()
    refused = api.call("POST /a")
    assert (code(refused), refused.headers["retry-after"]) == ("monthly_quota_exceeded", "3600")
    api.clock.advance(3600)
    assert api.call("POST /a").status_code == 200


def test_a_unit_held_across_midnight_settles_in_its_own_day(start):
    api = start(daily(1))
    api.clock.set("2030-01-15T23:59:59Z")
    with api.holding(1, "POST /a", {"x-status": "500"}):
        api.app.wait_for_calls(1)
        api.clock.advance(2)
        assert api.call("POST /a").status_code == 200
    (quota,) = api.gate.usage("acme").quotas
    assert (quota.day, quota.month, quota.remaining) == (1, 1, 0)


def test_a_caller_that_hangs_up_does_not_cancel_settling(start):
    api = start(FISCAL)
    with api.connect("POST /v1/sped", "x-hold: 1", "x-status: 422", "x-code: arquivo_corrompido"):
        api.app.wait_for_calls(1)
    api.call("GET /other")
    api.app.release()
    assert eventually(lambda: api.used("recusas_envio_dia")) == 1


def test_a_plan_and_an_account_raise_a_quota(start):
    api = start(daily(1, 'plans.big = { limit = "99/minute", quotas.q = "2/day" }'))
    assert api.statuses(2, "POST /a") == [200, 429]
    api.gate.accounts.set("acme", plan="big")
    assert api.statuses(2, "POST /a") == [200, 429]
    api.gate.accounts.set("acme", quotas={"q": "3/month"})
    assert api.statuses(2, "POST /a") == [200, 429]
    api.gate.accounts.reset("acme", quotas=True)
    assert api.call("POST /a").headers["ratelimit"].startswith('"default";r=98;t=60, "q";r=2;')


def test_the_usage_endpoint(start):
    api = start(FISCAL)
    reader = api.gate.keys.create("acme", ["conta:ler"]).secret
    api.gate.accounts.set("acme", quotas={"empresas_dia": "3/day"})
    api.statuses(2, "POST /v1/empresas")
    api.clock.advance(86400)
    assert api.statuses(4, "POST /v1/empresas") == [200] * 3 + [429]
    assert code(api.call("GET /v1/conta/uso")) == "escopo_insuficiente"
    document = api.call("GET /v1/conta/uso", secret=reader).json()
    assert document | {"cotas": document["cotas"][:1]} == {
        "conta": "acme",
        "plano": "default",
        "ambiente": "live",
        "fuso": "America/Sao_Paulo",
        "cotas": [
            {
                "nome": "empresas_dia",
                "limite": 3,
                "restante": 0,
                "renova_em": "2030-01-17T00:00:00-03:00",
                "uso": {"dia": 3, "mes": 5},
            }
        ],
    }
    assert [quota["restante"] for quota in document["cotas"]] == [0, 100, 50]
    assert len(api.app.calls) == 5


def test_the_sandbox_has_a_tenth_and_counts_apart(start):
    api = start(FISCAL)
    first, second = (api.gate.keys.create("acme", sandbox=True).secret for _ in range(2))
    assert api.statuses(3, "POST /v1/empresas", secret=first, key="same") == [200] * 3
    assert api.statuses(4, "POST /v1/empresas", secret=second) == [200] * 3 + [429]
    api.clock.advance(60)
    assert api.statuses(2, "POST /v1/empresas", secret=second) == [200, 429]
    live = api.call("POST /v1/empresas", key="same")
    assert "idempotent-replayed" not in live.headers
    assert (api.used("empresas_dia"), api.used("empresas_dia", sandbox=True)) == (1, 5)
    api.gate.reload(type(api.gate.policy)())
    assert api.call("GET /x", secret=first).status_code == 401


def test_a_fixed_cost(start):
    api = start("""
        quotas.q = "7/day"
        routes."POST /a" = { quotas = "q", cost = 3, account_cost = 2 }
        routes."POST /b" = { quotas = "q", cost = 8 }
    """)
    assert api.statuses(2, "POST /a") == [200, 200]
    assert api.call("POST /a").headers["ratelimit"] == '"default";r=56;t=60, "q";r=1;t=43200'
    never = api.call("POST /b")
    assert (never.status_code, code(never), never.headers.get("retry-after")) == (
        422,
        "cost_exceeds_allowance",
        None,
    )


def test_a_batch_costs_its_size(start):
    api = start("""
        quotas.q = "10/day"
        routes."POST /a" = { quotas = "q", cost = "batch", batch.max_items = 99, limits.n = "50/minute" }
    """)
    assert (
        api.call("POST /a", json=[0] * 7).headers["ratelimit"]
        == '"default";r=59;t=60, "n";r=43;t=60, "q";r=3;t=43200'
    )
    assert api.call("POST /a", {"x-status": "500"}, json=[0] * 3).status_code == 500
    refused = api.call("POST /a", json=[0] * 4)
    assert (code(refused), refused.headers["retry-after"]) == ("daily_quota_exceeded", "43200")
    assert refused.headers["ratelimit"] == '"default";r=58;t=60, "n";r=40;t=60, "q";r=3;t=43200'
    assert code(api.call("POST /a", json=[0] * 11)) == "cost_exceeds_allowance"
    assert (
        api.call("POST /a", json=[0] * 3).headers["ratelimit"]
        == '"default";r=56;t=60, "n";r=36;t=60, "q";r=0;t=43200'
    )


@pytest.mark.parametrize(
    "framing", ["content-length: 99", "content-length: 900000", "transfer-encoding: chunked"]
)
def test_an_upload_that_breaks_off_spends_no_quota_and_does_no_work(start, framing):
    api = start(daily(1))
    with api.connect("POST /a", "x-unread: 1", framing, body=b"4\r\nhalf\r\n") as connection:
        eventually(lambda: api.used("q") == 1)
        connection.shutdown(1)
        read_until(connection)
    assert eventually(lambda: api.used("q") == 0)
    assert not api.app.calls


@pytest.mark.parametrize("edge", ["asgi", "gateway"])
def test_hanging_up_on_a_request_with_no_body_still_spends_its_unit(make_api, edge):
    heard, done = threading.Event(), threading.Event()

    async def app(scope, receive, send):
        heard.set()
        await asyncio.to_thread(done.wait, 30)
        await asyncio.sleep(0.25)  # past the sweep in which the gateway starts to listen for a hang-up
        await receive()
        await send({"type": "http.response.start", "status": 202})
        await send({"type": "http.response.body"})

    api = make_api(daily(1), edge, app=app)
    with api.connect("POST /a"):
        heard.wait(30)
    done.set()
    assert eventually(lambda: code(api.call("POST /a")) == "daily_quota_exceeded")


def test_a_large_body_on_a_quota_route_arrives_as_it_was_sent(start_on_edge):
    api, data = start_on_edge(daily(9)), random.Random(1).randbytes(900_000)
    for content in (data, iter([data[:1000], data[1000:]])):
        api.call("POST /a", content=content)
    assert [call.body == data for call in api.app.calls] == [True, True]


@pytest.mark.usefixtures("bodies_are_large")
def test_a_slow_batch_is_charged_in_the_window_where_it_ends(start):
    api = start('routes."POST /a" = { cost = "batch", batch.max_items = 9, limits.n = "4/10s" }')
    with api.connect("POST /a", "content-length: 7", body=b"[0,") as slow:
        eventually(lambda: any(".n:" in each.name for each in api.gate.store.dump()))
        api.clock.advance(100)
        assert api.call("POST /a", json=[0] * 3).status_code == 200
        slow.sendall(b"0,0]")
        assert read_until(slow, b"\r\n").startswith(b"HTTP/1.1 429")


def test_a_shadow_limit_counts_the_cost_of_a_batch(start_on_edge):
    route = '{ cost = "batch", batch.max_items = 9, limits.n = { limit = "10/hour", shadow = true } }'
    api, reported = start_on_edge(f'routes."POST /a" = {route}'), []
    api.gate.hooks.shadowed.append(lambda *_: reported.append(len(api.app.calls)))
    assert api.statuses(2, "POST /a", json=[0] * 9) == [200, 200]
    assert reported == [1]
