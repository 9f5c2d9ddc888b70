"""`python -m bench [SECTION]...`: every figure in docs/speed.md."""

import platform
import subprocess
import sys
from argparse import ArgumentParser

from bench import calls, chat, frameworks, gateway, identity, latency, metering, middleware, postgres, uploads
from bench.harness import Bench


def _script(module: str):
    return lambda _: subprocess.run([sys.executable, "-m", module], check=True)


SECTIONS = {
    "asgi": middleware.asgi,
    "wsgi": middleware.wsgi,
    "calls": calls.calls,
    "actions": calls.actions,
    "gateway": gateway.gateway,
    "gateway-features": gateway.gateway_features,
    "decide": gateway.decide,
    "crowd": gateway.crowd,
    "failover": gateway.failover,
    "flood": middleware.flood,
    "features": middleware.features,
    "wsgi-features": middleware.wsgi_features,
    "metering": metering.metering,
    "chat": chat.chat,
    "litellm": chat.litellm,
    "latency": latency.latency,
    "metered-stream": metering.metered_stream,
    "identity": identity.identity,
    "decorator": frameworks.decorator,
    "django": frameworks.django,
    "accounts": middleware.accounts,
    "routes": middleware.routes,
    "workers": middleware.workers,
    "postgres": postgres.postgres,
    "uploads": uploads.uploads,
    "overload": _script("bench.overload"),
    "statement": _script("bench.statement"),
    "records": _script("bench.records"),
    "monitoring": _script("bench.monitoring"),
    "commands": calls.commands,
    "client": _script("bench.client"),
    "console": _script("bench.console"),
}

parser = ArgumentParser(prog="python -m bench")
parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"default: all of {', '.join(SECTIONS)}")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--seconds", type=int, default=2, help="for each contender in each round")
arguments = parser.parse_args()
if unknown := set(arguments.sections) - set(SECTIONS):
    parser.error(f"no such section: {', '.join(unknown)}")

print(f"Python {platform.python_version()} on {platform.machine()}.")
print(f"Each figure is the median (least-most) of {arguments.rounds} rounds.")
for section in arguments.sections or SECTIONS:
    with Bench(arguments.rounds, arguments.seconds) as bench:
        SECTIONS[section](bench)
