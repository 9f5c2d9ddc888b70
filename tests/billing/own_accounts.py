"""An API whose application names the account, with a quota that every request spends."""

from werkzeug.test import Client

from comporta import Caller
from comporta.testing import MemoryGate
from comporta.wsgi import GateMiddleware
from tests.support.edges import as_policy

POLICY = """
    on_store_down = "local"
    origin.limit = "9999/minute"
    quotas.calls = { limit = "10/month", all_routes = true, overage = 100 }
    plans.default = "unlimited"
    plans.pro = { limit = "unlimited", quotas.calls = "50/month" }
"""


def open_gate(clock, plan="default", policy=POLICY):
    return MemoryGate(as_policy(policy), identify=lambda _: Caller("acme", plan), clock=clock)


def serve(gate, count=1):
    def application(environ, start_response):
        start_response("200 OK", [("content-length", "0")])
        return [b""]

    client = Client(GateMiddleware(application, gate=gate))
    assert {client.get("/", buffered=True).status_code for _ in range(count)} == {200}
    gate.housekeeper.run_now()


def month(gate, **options):
    (row,) = gate.statement("acme", **options)
    return row.included, row.credits, row.overage
