"""What the files in samples/ hold. For a new format, add its pair with `python -m tests.stores.sample`."""

from pathlib import Path

from comporta import Gate
from comporta.backup import write_backup
from comporta.stores.base import FORMAT_VERSION
from comporta.testing import FakeClock
from tests.support.edges import Servers, as_policy
from tests.support.fleet import ApiOfKnownAccounts

POLICY = 'quotas.q = "3/day"\nroutes."POST /a".quotas = ["q"]'
ACTIVE, REVOKED = "sample-secret-that-is-active", "sample-secret-that-is-revoked"


def fill(api):
    account = api.gate.accounts.create("ação & cia", limit="7/minute").name
    for secret in (ACTIVE, REVOKED):
        api.gate.keys.import_secret(account, secret)
    api.gate.keys.revoke(REVOKED)
    api.call("POST /a", {"x-status": "201", "x-size": "256"}, secret=ACTIVE, key="first", content=b"body")
    api.call("POST /a", secret=ACTIVE)
    return api


if __name__ == "__main__":
    stem, clock = Path(__file__).with_name("samples") / f"format-{FORMAT_VERSION}", FakeClock()
    with (
        open(f"{stem}.jsonl", "xb") as backup,  # a stored sample is never written again
        Servers() as servers,
        Gate(as_policy(POLICY), store=f"sqlite:///{stem}.sqlite", clock=clock) as gate,
    ):
        fill(ApiOfKnownAccounts(servers, "gateway", gate, clock))
        write_backup(gate.store, backup)
