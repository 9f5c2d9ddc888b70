"""`python -m bench.statement`: the time and memory of a statement for many accounts."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from comporta import Gate
from comporta.accounts.registry import encode, in_batches
from comporta.engine.counters import counter_name
from comporta.engine.identity.ledger import ledger_name
from comporta.engine.identity.records import ACCOUNT_INDEX, Account, home_of, record_name
from comporta.operations import Advance, Change, Put

POLICY = 'quotas.tokens = { limit = "1000/month", unit = "tokens", overage = 500 }\nquotas.images = "9/day"'
_COMMAND = """
import sys
from comporta.cli import main
main(sys.argv[1:])
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1], file=sys.stderr)
"""


def seed(gate: Gate, numbers: range) -> None:
    """Every account has a ledger, and is into its overage."""
    (ledger,) = gate.store.values([ledger_name(home_of("first") + "live:")])
    month = gate.usage("first").quotas[0].resets_at.timestamp() - 1
    label = time.strftime("%Y-%m", time.gmtime(month))
    for names in in_batches((f"customer-{number:06}" for number in numbers), 250):
        operations = []
        for name in names:
            subject = home_of(name) + "live:"
            operations += [
                Put(ACCOUNT_INDEX + name, None, "listed"),
                Put(record_name(name), None, "new", encode(Account(name, "default", 1e9))),
                Put(ledger_name(subject), None, "new", ledger),
                Advance(counter_name(subject, "tokens", label), 0, 1200),
            ]
        gate.store.apply(Change(operations))


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="comporta-bench-") as directory:
        (policy := Path(directory, "comporta.toml")).write_text(POLICY)
        print("\n`comporta statement --csv` on SQLite, with two quotas and a ledger for each account")
        with Gate(policy) as gate:
            gate.spend(gate.accounts.create("first").name, "tokens", 0)
            for numbers in (range(10_000), range(10_000, 100_000)):
                seed(gate, numbers)
                command = [sys.executable, "-c", _COMMAND, "statement", "--csv", "--policy", policy]
                started_at = time.perf_counter()
                done = subprocess.run(command, capture_output=True, check=True)
                seconds = time.perf_counter() - started_at
                assert done.stdout.count(b",1200,1000,0,200") == numbers.stop
                print(
                    f"  {numbers.stop:7,} accounts {seconds:6.1f} s {int(done.stderr) / 1000:6.0f} MB at most"
                )


if __name__ == "__main__":
    main()
