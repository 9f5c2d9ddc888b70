"""Runs contenders in turn under wrk, and prints medians with their spread."""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from itertools import count, islice
from pathlib import Path

import httpx
import psutil

from comporta import Gate
from comporta.stores.operations import Change
from comporta.testing import MemoryGate
from tests.support.postgres import Postgres
from tests.support.processes import ROOT, Server, eventually, free_port, program, redis_server

PEERS = ROOT / ".venv-peers/bin/python"
LITELLM = ROOT / ".venv-litellm/bin/litellm"
STORES = "SQLite", "Redis", "PostgreSQL"
SERVER_CORE, OTHER_CORE = (str(core) for core in sorted(os.sched_getaffinity(0))[:2])


def pinned(core: str, *command: object) -> list[str]:
    return [program("taskset"), "-c", core, *map(str, command)]


@cache
def _population(accounts: int) -> tuple[list[str], list]:
    """Secrets in a random order, and what a store must hold for them."""
    with MemoryGate() as gate:
        secrets = [gate.api_key(f"account-{number}") for number in range(accounts)]
        entries = [each for each in gate.store.dump() if "audit/" not in each.name]
    random.shuffle(secrets)
    return secrets, entries


@dataclass
class Contender:
    name: str
    server: Server
    secrets: Sequence[str]
    path: str = "/v1/items/<1000000>"
    method: str = "GET"
    body: bytes = b'{"name": "item", "quantity": 3}'  # only a POST sends it
    idempotent: bool = False
    # A slow server gets longer rounds, or the requests that a round's end cuts off would count against it.
    longer_by: int = 1
    headers: dict[str, str] = field(default_factory=dict)  # these may hold a <N> too
    refused: bool = False  # every answer is to be a refusal, instead of none
    rates: list[float] = field(default_factory=list)
    p99s: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


class Bench(ExitStack):
    """Scratch files and servers that last for one section."""

    def __init__(self, rounds: int, seconds: int) -> None:
        super().__init__()
        self.rounds, self.seconds = rounds, seconds
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="comporta-bench-")))
        self._numbers = count()

    def scratch(self, name: str) -> Path:
        return self.directory / f"{next(self._numbers)}-{name}"

    def redis(self) -> str:
        """With the append-only file that stored accounts call for, for the peers as for us."""
        (directory := self.scratch("redis")).mkdir()
        server = redis_server(directory)
        server.command = pinned(OTHER_CORE, *server.command)
        return self.enter_context(server).url

    def postgres(self, core: str | None = OTHER_CORE) -> str:
        """With the server's default settings."""
        server = Postgres()
        server.command = pinned(core, *server.command) if core else server.command
        return self.enter_context(server).url

    def store(self, kind: str, accounts: int = 1000) -> tuple[str, list[str]]:
        servers = {"Redis": self.redis, "PostgreSQL": self.postgres}
        servers["PostgreSQL, on any core"] = lambda: self.postgres(core=None)
        url = servers[kind]() if kind in servers else f"sqlite:///{self.scratch('store.db')}"
        secrets, entries = _population(accounts)
        with Gate(store=url) as gate:
            pending = iter(entries)
            while some := list(islice(pending, 1000)):
                gate.store.apply(Change(some))
        return url, secrets

    def start(
        self, command: list[object], port: int, core: str | None = SERVER_CORE, **env: object
    ) -> Server:
        environment = os.environ | {name: str(value) for name, value in env.items()}
        command = pinned(core, *command) if core else command
        return self.enter_context(Server(command, port, self.scratch("server.log"), env=environment))

    def uvicorn(self, app: str, python: object = sys.executable, workers: int = 1, **env: object) -> Server:
        port = free_port()
        options = f"--factory --port {port} --workers {workers} --no-access-log --no-proxy-headers".split()
        core = SERVER_CORE if workers == 1 else None
        return self.start([python, "-m", "uvicorn", app, *options], port, core, **env)

    def gunicorn(self, app: str, python: object = sys.executable, **env: object) -> Server:
        port = free_port()
        options = f"--bind 127.0.0.1:{port} --threads 4 --keep-alive 30".split()
        return self.start([python, "-m", "gunicorn", f"{app}()", *options], port, **env)

    def race(
        self,
        title: str,
        contenders: list[Contender],
        connections: int = 64,
        warm_up: int = 1,
        seconds: int = 0,
    ) -> None:
        for each in contenders:
            eventually(lambda each=each: _answers(each), each.name)
            self._load(each, connections, warm_up * each.longer_by, check=False)
            each.rates, each.p99s = [], []
        for _ in range(self.rounds):
            for each in random.sample(contenders, len(contenders)):
                result = self._load(each, connections, (seconds or self.seconds) * each.longer_by)
                each.rates.append(result["requests"] / result["seconds"])
                each.p99s.append(result["p99"] / 1000)
        print(f"\n{title}, {connections} connection{'s' * (connections > 1)}")
        for each in contenders:
            print(
                f"  {each.name:<34}{spread(each.rates):>28} requests/s"
                f"   p99 {statistics.median(each.p99s):6.2f} ms   {megabytes(each.server):4.0f} MB",
                flush=True,
            )

    def _load(self, each: Contender, connections: int, seconds: int, check: bool = True) -> dict[str, float]:
        (secrets := self.directory / "secrets").write_text("\n".join(each.secrets))
        (body := self.directory / "body").write_bytes(each.body)
        script = Path(__file__).with_name("load.lua")
        prefix = os.urandom(8).hex() if each.idempotent else ""
        command = [
            program("wrk"),
            "-t1",
            f"-c{connections}",
            f"-d{seconds}s",
            "--timeout",
            "30s",
            "-s",
            script,
        ]
        command += [each.server.url, "--", secrets, each.method, each.path, prefix, body]
        command += [word for header in each.headers.items() for word in header]
        printed = subprocess.run(
            pinned(OTHER_CORE, *command), capture_output=True, text=True, check=True
        ).stdout
        if each.longer_by > 1:  # The next contender must not share the core with this one's backlog.
            eventually(lambda: psutil.Process(each.server.process.pid).cpu_percent(0.2) < 20)
        result = json.loads(printed.splitlines()[-1])
        expected = result["requests"] if each.refused else 0
        if check and (result["refused"] != expected or result["broken"]):
            raise SystemExit(
                f"{each.name} gave wrong answers: {result}\n{each.server.log.read_text()[-2000:]}"
            )
        return result


def _answers(each: Contender) -> bool:
    url = each.server.url + re.sub(r"<\d+>", "1", each.path)
    headers = {name: re.sub(r"<\d+>", "1", value) for name, value in each.headers.items()}
    headers["x-api-key"] = each.secrets[0]
    headers["content-type"] = "application/json"
    body = each.body if each.method == "POST" else None
    answer = httpx.request(each.method, url, headers=headers, content=body, timeout=30)
    return answer.status_code in (200, 429)


def megabytes(server: Server) -> float:
    process = psutil.Process(server.process.pid)
    return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]) / 1e6


def spread(values: Sequence[float], digits: int = 0) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"


def ratio(what: str, ours: Sequence[float], theirs: Sequence[float]) -> None:
    """Round by round, so that a slow moment of the machine falls on both sides."""
    print(f"  => {what}: {spread([a / b for a, b in zip(ours, theirs, strict=True)], 2)} times", flush=True)
