"""`comporta demo`."""

import signal
import socket
import tempfile
import threading
from argparse import Namespace
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path

from comporta import demo as contracts
from comporta.errors import ComportaError
from comporta.gate import Gate
from comporta.gateway.background import listen, serving
from comporta.gateway.server import gateway, server_options

_FIRST_PATH = {"signatures": "/v1/envelopes", "fiscal": "/v1/conta/uso"}


def demo(arguments: Namespace) -> None:
    policy_file = Path(contracts.__file__).with_name(f"{arguments.contract}.toml")
    sample_api = import_module(f"comporta.demo.{arguments.contract}").app
    with ExitStack() as stack:
        # Never the user's own store, whatever COMPORTA_STORE says.
        store = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory(prefix='comporta-'))}/demo.db"
        gate = stack.enter_context(Gate.from_file(policy_file, store=store))
        gate.accounts.create("acme")
        secret = gate.keys.create("acme", ["conta:ler"]).secret
        upstream = stack.enter_context(serving(sample_api, listen("127.0.0.1", 0)))
        listener = _listen(arguments.port, 8080)
        url = stack.enter_context(serving(gateway(gate, upstream), listener, **server_options(gate.policy)))
        print(f"A sample API is behind the gateway at {url}, under {policy_file}.")
        print(f"The account acme may make {gate.policy.plans['default'].limits[0][0]}. Try:\n")
        print(f"  curl -i -H 'Authorization: Bearer {secret}' {url}{_FIRST_PATH[arguments.contract]}\n")
        print("Ctrl-C stops it and forgets the account.", flush=True)
        _wait_for_a_signal()


def _listen(asked: int | None, usual: int) -> socket.socket:
    if asked is None:
        with suppress(ComportaError):
            return listen("127.0.0.1", usual)
    return listen("127.0.0.1", asked or 0)


def _wait_for_a_signal() -> None:
    stopped = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.set())
    stopped.wait()
