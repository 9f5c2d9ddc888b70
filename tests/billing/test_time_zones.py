"""A change of time zone never opens a day or a month again."""

from datetime import date
from threading import Event, Thread, current_thread

import pytest

from comporta import Caller, Gate, Policy
from comporta.testing import MemoryGate
from tests.billing.shop import policy
from tests.scenarios.test_outages import outage

HOUR = 3600
INTO_FEBRUARY = (16 * 24 + 15 + 1) * HOUR  # 01:00 in São Paulo, and 20:00 on 31 January in Los Angeles


def test_a_month_stays_closed_when_the_account_moves_west(open_shop, clock):
    shop = open_shop()
    assert shop.call(60)
    clock.advance(INTO_FEBRUARY)
    assert shop.call(20)
    for zone in ("America/Los_Angeles", "Pacific/Honolulu"):
        shop.gate.accounts.set("acme", timezone=zone)
        assert shop.call(20)
    assert (shop.month(previous=True), shop.month()) == ((60, 60, 0, 0), (60, 60, 0, 0))
    (usage,) = shop.gate.usage("acme").quotas
    assert (usage.day, usage.resets_at.isoformat()) == (60, "2030-03-01T00:00:00-10:00")
    clock.advance(31 * HOUR)
    assert shop.gate.usage("acme").quotas[0].day == 0


def test_the_application_states_a_zone_only_when_the_account_is_created(make_api, clock):
    def identify(headers):
        return Caller(headers["x-account"], timezone=headers["x-zone"])

    api = make_api('quotas.q = "9/month"\nroutes."GET /".quotas = ["q"]', "wsgi", identify=identify)

    def call(account, zone):
        assert api.call("GET /", {"x-account": account, "x-zone": zone}).status_code == 200

    call("moves", "America/Sao_Paulo")
    clock.advance(INTO_FEBRUARY)
    call("moves", "America/Los_Angeles")
    call("new", "America/Los_Angeles")
    months = {
        name: [(str(row.first_day), row.used) for row in api.gate.statement(name)]
        for name in ("moves", "new")
    }
    # January is final in the policy's zone, so even the new account starts in February.
    assert months == {"moves": [("2030-02-01", 1)], "new": [("2030-02-01", 1)]}
    zones = [api.gate.accounts.get(name).timezone for name in ("moves", "new")]
    assert zones == ["America/Sao_Paulo", "America/Los_Angeles"]
    assert [row.used for row in api.gate.statement("moves", previous=True)] == [1]


@pytest.mark.parametrize("how", ["reload", "restart", "reload in an outage"])
def test_a_month_stays_closed_when_the_policy_moves_west(make_api, clock, cleanup, tmp_path, how):
    quotas = {"q": {"limit": "99/month", "unit": "t"}}
    api = make_api({"timezone": "America/Sao_Paulo", "quotas": quotas}, "asgi", f"sqlite:///{tmp_path}/db")
    gate, west = api.gate, Policy(timezone="America/Los_Angeles", quotas=quotas)
    gate.spend("acme", "t", 60)
    clock.advance(INTO_FEBRUARY)
    if how == "reload":
        gate.reload(west)
    elif how == "restart":
        for _ in range(2):
            gate = cleanup.enter_context(Gate(west, store=f"sqlite:///{tmp_path}/db", clock=clock))
    else:
        with outage(api):
            gate.reload(west)
        gate.housekeeper.run_now()
    gate.spend("acme", "t", 5)
    used = [row.used for previous in (True, False) for row in gate.statement("acme", previous=previous)]
    assert used == [60, 5]
    assert gate.usage("acme").quotas[0].resets_at.isoformat() == "2030-03-01T00:00:00-08:00"


def test_a_month_stays_closed_when_a_deleted_name_returns_further_west(open_shop, clock):
    gate = open_shop(timezone="Asia/Tokyo").gate
    gate.spend("acme", "tokens", 5)
    clock.set("2030-01-31T16:00:00Z")
    gate.accounts.delete("acme")
    gate.accounts.restore("acme")
    gate.accounts.set("acme", timezone=None)
    gate.spend("acme", "tokens", 7)
    assert [row.used for row in gate.statement(on=date(2030, 1, 31))] == [5]


def test_the_background_check_of_the_zone_never_undoes_a_reload(open_shop, monkeypatch):
    gate, new = open_shop().gate, policy("7/month")
    gate.housekeeper.stop()
    values, paused, reloaded = gate.store.values, Event(), Event()
    background = Thread(target=lambda: (gate.housekeeper.run_now(), paused.set()))

    def overlapping(names):
        if current_thread() is not background:
            background.start()
            paused.wait(0.5)  # This runs out if the check waits for the reload, as it should.
        elif "timezone" in names[0]:
            paused.set()
            reloaded.wait(10)
        return values(names)

    monkeypatch.setattr(gate.store, "values", overlapping)
    gate.reload(new)
    reloaded.set()
    background.join()
    assert gate.policy is new


def gate_in(zone, clock):
    gate = MemoryGate(in_zone(zone), clock=clock)
    gate.accounts.create("acme")
    return gate


def in_zone(zone):
    return Policy(timezone=zone, quotas={"q": {"limit": "99/month", "unit": "t"}})


def january_is_final(gate):
    (row,) = gate.statement("acme", on=date(2030, 1, 31))
    return row.final


def test_a_month_stays_final_when_the_policy_moves_just_after_the_account(clock):
    gate = gate_in("America/Sao_Paulo", clock)
    gate.accounts.set("acme", timezone="Asia/Tokyo")
    clock.set("2030-01-31T16:00:00Z")  # January ended an hour ago in Tokyo.
    gate.accounts.set("acme", timezone=None)
    assert january_is_final(gate)
    gate.reload(in_zone("Pacific/Kiritimati"))
    assert january_is_final(gate)


def test_an_account_that_joins_the_policys_later_day_has_an_hour_to_settle(clock):
    gate = gate_in("Pacific/Kiritimati", clock)
    gate.accounts.set("acme", timezone="America/Sao_Paulo")
    clock.set("2030-01-31T16:00:00Z")
    gate.reload(in_zone("America/Los_Angeles"))  # The policy's calendar stays on 1 February.
    gate.accounts.set("acme", timezone=None)
    assert not january_is_final(gate)
    clock.advance(HOUR)
    assert january_is_final(gate)
