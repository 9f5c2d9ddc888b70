"""The time that the gateway adds to each kind of request when its store is 1 ms away."""

import statistics
import time
from http.client import HTTPConnection
from itertools import count
from urllib.parse import urlsplit

from bench.chat import model_server
from bench.chat_policy import POLICY, completion
from bench.gateway import comporta_serve
from bench.harness import Bench
from tests.support.slow_link import SlowLink

_MORE_ROUTES = """
[quotas.calls]
limit = "1000000000/day"
[routes."POST /counted"]
quotas = ["calls"]
"""
_SMALL, _LARGE = completion(1000), completion(100_000)
# Each kind of request has a path, a body, and whether it has an idempotency key.
_KINDS = {
    "rate limits only": ("/plain", _SMALL, False),
    "a quota of requests": ("/counted", _SMALL, False),
    "metered, 1 KB": ("/metered", _SMALL, False),
    "priced, with records, 1 KB": ("/priced", _SMALL, False),
    "metered, 100 KB": ("/metered", _LARGE, False),
    "an idempotency key, 1 KB": ("/plain", _SMALL, True),
    "an idempotency key, 100 KB": ("/plain", _LARGE, True),
    "metered, with an idempotency key": ("/metered", _SMALL, True),
}
_REQUESTS = 300
_numbers = count()


def latency(bench: Bench) -> None:
    upstream = model_server(bench)
    (policy := bench.scratch("policy.toml")).write_text(POLICY + _MORE_ROUTES)
    for kind in ("Redis", "PostgreSQL"):
        store, (secret,) = bench.store(kind, accounts=1)
        port = urlsplit(store).port
        link = bench.enter_context(SlowLink(port))
        gateway = comporta_serve(bench, policy, store.replace(str(port), str(link.port)), upstream)
        _set_round_trip(bench, link, upstream.port)
        print(f"\nMedian milliseconds that the gateway adds, one request at a time, with {kind} 1 ms away")
        for name, request in _KINDS.items():
            added = _median(gateway.port, secret, *request) - _median(upstream.port, secret, *request)
            print(f"  {name:<34}{added:6.1f}", flush=True)


def _set_round_trip(bench: Bench, link: SlowLink, port: int) -> None:
    """The relay takes some time of its own. So its delay is tuned until a like relay adds 1 ms in all."""
    probe = bench.enter_context(SlowLink(port, round_trip=0.001))
    for _ in range(3):
        added = _median(probe.port, "", "/", b"", False) - _median(port, "", "/", b"", False)
        probe.round_trip += (1 - added) / 1000
    link.round_trip = probe.round_trip


def _median(port: int, secret: str, path: str, body: bytes, is_idempotent: bool) -> float:
    connection, times = HTTPConnection("127.0.0.1", port, timeout=30), []
    for _ in range(_REQUESTS):
        headers = {"x-api-key": secret, "content-type": "application/json"}
        if is_idempotent:
            headers["idempotency-key"] = str(next(_numbers))
        started_at = time.perf_counter()
        connection.request("POST", path, body, headers)
        answer = connection.getresponse()
        text = answer.read()
        times.append((time.perf_counter() - started_at) * 1000)
        if answer.status != 200:
            raise SystemExit(f"{path} gave {answer.status}: {text!r}")
    connection.close()
    return statistics.median(times)
