"""Two accounts whose time zone has just moved west, across the end of a month. Version 0.2.0 runs this too.

    python moved_west.py URL

fills a store, and prints what operators then see. Version 0.2.0 wrote samples/moved-west-2/ with it, and
`seen.json` has what that version showed before and after `go_on`, which ran on a copy.
"""

import json
import sys
from datetime import date

from comporta import Gate, Policy
from comporta.testing import FakeClock

HOUR = 3600
MOVED_AT = FakeClock("2030-01-31T16:00:00Z")()  # It is 1 February in Tokyo, and 31 January in Los Angeles.
LAST_AT = MOVED_AT + HOUR
QUOTAS = {"tokens": {"limit": "100/month", "unit": "tokens", "overage": "unlimited"}}
POLICY = {"timezone": "America/Los_Angeles", "quotas": QUOTAS}
ACCOUNTS = {"own zone": "Asia/Tokyo", "the policy's zone": None}


def fill(url):
    clock = FakeClock(MOVED_AT - 4 * HOUR)
    with Gate(Policy(timezone="Asia/Tokyo", quotas=QUOTAS), store=url, clock=clock) as gate:
        for name, zone in ACCOUNTS.items():
            gate.accounts.create(name, timezone=zone)
            gate.credits.add(name, "tokens", 30, id="ends before", expires_at=MOVED_AT - 3 * HOUR)
            gate.credits.add(name, "tokens", 200, id="ends tonight", expires_at=MOVED_AT + 10 * HOUR)
            gate.credits.add(name, "tokens", 40, id="never ends")
            gate.spend(name, "tokens", 110)
        clock.set(MOVED_AT)
        gate.accounts.set("own zone", timezone="America/Los_Angeles")
        gate.reload(Policy(**POLICY))


def observe(gate):
    rows = [row for day in (date(2030, 1, 15), None) for row in gate.statement(on=day)]
    return {
        "statements": [[r.account, str(r.first_day), r.included, r.credits, r.overage] for r in rows],
        "credits": [[n, each.id, each.left] for n in ACCOUNTS for each in gate.credits.list(n) if each.left],
    }


def go_on(gate):
    for name in ACCOUNTS:
        gate.spend(name, "tokens", 250)


if __name__ == "__main__":
    fill(sys.argv[1])
    with Gate(Policy(**POLICY), store=sys.argv[1], clock=FakeClock(LAST_AT)) as filled:
        print(json.dumps(observe(filled)))
