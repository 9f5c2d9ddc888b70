"""Callers that `identify` or a token names, beside those with an API key."""

from bench.harness import Bench, Contender, ratio
from tests.support.issuer import token

_SECRET = "a-secret-for-the-benchmark-and-nothing-else"


def identity(bench: Bench) -> None:
    def contender(name: str, by: str, credentials: list[str] | None = None) -> Contender:
        store, secrets = bench.store("Redis")
        settings = {"COMPORTA_STORE": store, "BENCH_BY": by, "BENCH_JWT_SECRET": _SECRET}
        return Contender(name, bench.uvicorn("bench.identity_app:app", **settings), credentials or secrets)

    names = [f"own-{number}" for number in range(1000)]
    by_api_key = contender("an API key", "api_key")
    others = [
        contender("a token seen before", "token", [token(_SECRET, iss="bench", org=name) for name in names]),
        contender("identify, async", "async", names),
        contender("identify, sync", "sync", names),
    ]
    bench.race("Who is calling, on Redis", [by_api_key, *others], warm_up=2)
    for each in others:
        ratio(f"{each.name}, against an API key", each.rates, by_api_key.rates)
