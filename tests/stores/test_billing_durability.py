"""A server whose policy can bill does not record use on a Redis that a restart would empty."""

import logging

import pytest

from comporta import Gate, PolicyError, StoreUnfit
from tests.support.edges import as_policy
from tests.support.fleet import redis_client
from tests.support.processes import comporta_command, eventually, free_port, redis_server

MESSAGE = r"neither an append-only file nor a replica.*appendonly yes.*\?volatile=true"
CANNOT_BILL = 'quotas.tokens = { limit = "9/month", unit = "tokens" }\n'
OVERAGE = 'quotas.tokens = { limit = "9/month", unit = "tokens", overage = 5 }\n'
CAN_BILL = [
    OVERAGE,
    'quotas.tokens = { limit = "9/month", unit = "tokens", keep_records = "30d" }',
    'quotas.tokens = { limit = "unlimited", unit = "tokens" }',
    CANNOT_BILL + 'plans.pro = { limit = "9/minute", quotas.tokens.overage = "unlimited" }',
]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("stock"), "--appendonly", "no") as server:
        yield server


@pytest.mark.parametrize("policy", CAN_BILL)
def test_a_server_that_can_bill_starts_only_with_consent(stock, policy):
    with pytest.raises(StoreUnfit, match=MESSAGE):
        Gate(as_policy(policy), store=stock.url, identify=lambda headers: "acme")
    with Gate(as_policy(policy), store=stock.url + "?volatile=true", identify=lambda headers: "acme") as gate:
        assert gate.spend("acme", "tokens", 1)


def test_a_policy_that_cannot_bill_runs_and_is_not_replaced_by_one_that_can(stock, tmp_path, caplog):
    file = tmp_path / "comporta.toml"
    file.write_text(CANNOT_BILL)
    with Gate(file, store=stock.url + "?prefix=reload:", identify=lambda headers: "acme") as gate:
        with pytest.raises(PolicyError, match=MESSAGE):
            gate.reload(as_policy(OVERAGE))
        file.write_text(OVERAGE)
        for _ in range(2):  # The file must be read twice with the same text.
            gate.housekeeper.run_now()
        assert "The running policy stays in force" in caplog.text and "appendonly yes" in caplog.text
        assert not gate.policy.has_overage and gate.spend("acme", "tokens", 1)


def test_serve_stops_with_the_message_and_commands_still_read(stock, tmp_path):
    (tmp_path / "comporta.toml").write_text(OVERAGE)
    options = "--policy", tmp_path / "comporta.toml", "--store", stock.url
    serving = "serve", "--decide", "--port", free_port()
    refused = comporta_command(*serving, *options, check=False)
    assert refused.returncode and "appendonly yes" in refused.stderr and "Traceback" not in refused.stderr
    assert comporta_command("accounts", "list", *options).returncode == 0


def test_a_store_that_is_down_stops_no_start_or_reload_and_is_checked_once_it_answers(tmp_path, caplog):
    def complaints():
        gate.housekeeper.run_now()
        return [each.levelno for each in caplog.records if "appendonly yes" in each.getMessage()]

    server = redis_server(tmp_path, "--appendonly", "no")
    with Gate(as_policy(OVERAGE), store=server.url, identify=lambda headers: "acme") as gate:
        gate.reload(as_policy(OVERAGE))
        assert complaints() == []
        with server:
            assert eventually(complaints) == complaints() == [logging.ERROR]
            assert gate.spend("acme", "tokens", 1)
            redis_client(server).config_set("appendonly", "yes")
            gate.reload(as_policy(CAN_BILL[1]))
            assert gate.policy.keeps_records
