"""The servers that the client benchmark calls, all on loopback."""

import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from comporta import Gate

POLICY = """
[origin]
limit = "1000000/minute"

[plans.default]
limit = "{limit}/{window}s"

[plans.generous]
limit = "100000/minute"
"""


@contextmanager
def _running(*command: object, folder: Path) -> Iterator[subprocess.Popen[str]]:
    with (
        (folder / "errors.log").open("a") as log,  # the peers' refusals would bury the table
        subprocess.Popen(
            list(map(str, command)), cwd=folder, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def express(folder: Path, limit: int, window: int) -> Iterator[str]:
    install = ["npm", "install", "--silent", "--prefix", str(folder), "express@5", "express-rate-limit@8"]
    subprocess.run(install, check=True)
    script = shutil.copy(Path(__file__).with_name("client_express.mjs"), folder)
    with _running("node", script, limit, window, folder=folder) as process:
        assert process.stdout
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


@contextmanager
def gateway(folder: Path, upstream: str, limit: int, window: int) -> Iterator[tuple[str, Callable[..., str]]]:
    """Yields its URL, and a function that creates an account and returns its API key."""
    policy = folder / "comporta.toml"
    policy.write_text(POLICY.format(limit=limit, window=window))
    store = f"sqlite:///{folder}/comporta.db"  # stated, so that COMPORTA_STORE is never written to

    def new_account(name: str, plan: str = "default") -> str:
        with Gate.from_file(policy, store=store) as gate:
            gate.accounts.create(name, plan=plan)
            return gate.keys.create(name).secret

    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with _running(
        sys.executable,
        "-m",
        "comporta",
        "serve",
        "--upstream",
        upstream,
        "--port",
        port,
        "--store",
        store,
        folder=folder,
    ) as process:
        while not _is_listening(port):
            if process.poll() is not None:
                raise RuntimeError("The gateway did not start.")
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}", new_account


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
