"""Compares the client with urllib3's Retry and httpx-retries, and measures its overhead per call.

Run as `python -m bench.client`. It needs Node and npm, and takes under two minutes.
"""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import httpx
import httpx_retries
import requests
import urllib3

from bench.client_servers import express, gateway
from comporta.client.httpx import PacedTransport
from comporta.client.requests import PacedAdapter

CALLS, LIMIT, WINDOW = 100, 30, 5
WINDOWS_WAITED = (CALLS - 1) // LIMIT
CONCURRENCIES = (1, 10, 100)
# Runs share the machine, so they start at different points in the window and burst at different times.
NEXT_RUN_AFTER = 0.45
OVERHEAD_ROUNDS, OVERHEAD_CALLS = 15, 100

Get = Callable[[], list[int]]  # makes one call, and returns the status of each attempt


@contextmanager
def over_httpx(wrap: Callable[[httpx.BaseTransport], Any], url: str, api_key: str) -> Iterator[Get]:
    class Recording(httpx.HTTPTransport):
        def handle_request(self, request: httpx.Request) -> httpx.Response:
            response = super().handle_request(request)
            request.extensions["statuses"].append(response.status_code)
            return response

    def get() -> list[int]:
        statuses: list[int] = []
        client.get(url, extensions={"statuses": statuses})
        return statuses

    inner = Recording()
    with httpx.Client(transport=wrap(inner), headers={"X-API-Key": api_key}) as client:
        yield get


@contextmanager
def over_urllib3(url: str, api_key: str) -> Iterator[Get]:
    def get() -> list[int]:
        response = pool.request("GET", url)
        assert response.retries
        return [*(attempt.status or 0 for attempt in response.retries.history), response.status]

    retry = urllib3.Retry(total=10)
    with urllib3.PoolManager(maxsize=CALLS, retries=retry, headers={"X-API-Key": api_key}) as pool:
        yield get


CLIENTS: dict[str, Any] = {
    "comporta": partial(over_httpx, PacedTransport),
    "urllib3 Retry": over_urllib3,
    "httpx-retries": partial(over_httpx, httpx_retries.RetryTransport),
}
RUNS = list(product(CONCURRENCIES, CLIENTS))


def run(url: str, api_key: str, client: str, concurrency: int, start_at: float, aligned: bool) -> str:
    with CLIENTS[client](url, api_key) as get, ThreadPoolExecutor(concurrency) as pool:
        time.sleep(max(start_at - time.time(), 0))
        started_at = time.time()
        calls = [pool.submit(get) for _ in range(CALLS)]
        statuses = Counter(status for call in calls for status in call.result())
        taken = time.time() - started_at
    shortest = WINDOWS_WAITED * WINDOW - (started_at % WINDOW if aligned else 0)
    met = statuses == {200: CALLS} and taken <= shortest * 1.05 + 1
    figures = f"{statuses[200]} | {statuses[429]} | {taken:.2f} | {shortest:.2f} | {'yes' if met else 'no'}"
    return f"| {concurrency} | {client} | {figures} |"


def compare(title: str, url: str, api_keys: list[str], aligned: bool) -> None:
    first_at = time.time() + 1
    if aligned:
        first_at += -first_at % WINDOW + 0.2
    with ThreadPoolExecutor(len(RUNS)) as pool:
        rows = [
            pool.submit(run, url, api_keys[n], client, concurrency, first_at + n * NEXT_RUN_AFTER, aligned)
            for n, (concurrency, client) in enumerate(RUNS)
        ]
    print(f"\n## {title}\n")
    print(
        "| concurrency | client | 200s | 429s | taken (s) | shortest (s) | target met |\n" + "|---" * 7 + "|"
    )
    print(*(row.result() for row in rows), sep="\n", flush=True)


def measure_overhead(url: str, api_key: str) -> None:
    """Counts this process's CPU time, which other load on the machine disturbs less than elapsed time."""
    paced_session = requests.Session()
    paced_session.mount("http://", PacedAdapter())
    clients: dict[str, Any] = {
        "httpx": httpx.Client(transport=httpx.HTTPTransport()),
        "httpx, paced": httpx.Client(transport=PacedTransport()),
        "requests": requests.Session(),
        "requests, paced": paced_session,
    }
    microseconds: dict[str, list[float]] = {name: [] for name in clients}
    for _, (name, client) in product(range(OVERHEAD_ROUNDS), clients.items()):
        client.headers["X-API-Key"] = api_key
        started_at = time.process_time()
        for _ in range(OVERHEAD_CALLS):
            client.get(url).raise_for_status()
        microseconds[name].append((time.process_time() - started_at) / OVERHEAD_CALLS * 1e6)
    print("\n## CPU time per GET through the gateway, under a limit that is never reached\n")
    print("| client | median (µs) |\n|---|---|")
    for name, client in clients.items():
        client.close()
        print(f"| {name} | {statistics.median(microseconds[name]):.0f} |")


def main() -> None:
    print(f"# {CALLS} calls at {LIMIT} per {WINDOW} seconds, from a cold start\n")
    print("The target is no 429, within 5% plus one second of the shortest possible time.")
    accounts = [f"run-{number}" for number in range(len(RUNS))]
    with (
        tempfile.TemporaryDirectory() as folder,
        express(Path(folder), LIMIT, WINDOW) as express_url,
        gateway(Path(folder), express_url, LIMIT, WINDOW) as (gateway_url, new_account),
    ):
        api_keys = list(map(new_account, accounts))
        compare("Comporta's gateway", f"{gateway_url}/unlimited", api_keys, aligned=True)
        compare("express-rate-limit, draft 8 headers", f"{express_url}/draft-8", accounts, aligned=False)
        compare("express-rate-limit, legacy headers", f"{express_url}/legacy", accounts, aligned=False)
        measure_overhead(f"{gateway_url}/unlimited", new_account("overhead", "generous"))


if __name__ == "__main__":
    main()
