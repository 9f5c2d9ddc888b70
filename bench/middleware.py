"""The middleware beside the bare application and the peers."""

import json
from dataclasses import replace
from statistics import mean

from bench.apps import PLENTY
from bench.harness import PEERS, STORES, Bench, Contender, ratio


def ours(
    bench: Bench,
    name: str,
    kind: str,
    accounts: int = 1000,
    policy: dict | None = None,
    env: dict | None = None,
    **load,
) -> Contender:
    store, secrets = bench.store(kind, accounts)
    settings = {"COMPORTA_STORE": store, "BENCH_POLICY": json.dumps(policy or {}), **(env or {})}
    return Contender(name, bench.uvicorn("bench.apps:comporta_asgi", **settings), secrets, **load)


def asgi(bench: Bench) -> None:
    on_sqlite, on_redis = (ours(bench, f"Comporta, {kind}", kind) for kind in ("SQLite", "Redis"))
    secrets = on_redis.secrets
    bare = Contender("the bare app", bench.uvicorn("bench.apps:bare_asgi"), secrets)
    peer_in_memory, peer_on_redis = (
        Contender(
            f"slowapi, {name}", bench.uvicorn("bench.apps:slowapi_asgi", PEERS, PEER_STORE=store), secrets
        )
        for name, store in (("memory", "memory://"), ("Redis", bench.redis()))
    )
    for connections in (64, 1):
        bench.race(
            "ASGI middleware on FastAPI",
            [bare, on_sqlite, peer_in_memory, on_redis, peer_on_redis],
            connections,
        )
        ratio("Redis, against slowapi on Redis", on_redis.rates, peer_on_redis.rates)
        ratio("SQLite, against slowapi in memory", on_sqlite.rates, peer_in_memory.rates)
        for each in (on_redis, on_sqlite):
            ratio(f"p99 of {each.name}, against the bare app's", each.p99s, bare.p99s)


def wsgi(bench: Bench) -> None:
    contenders = []
    for kind in ("SQLite", "Redis"):
        store, secrets = bench.store(kind)
        contenders.append(
            Contender(
                f"Comporta, {kind}", bench.gunicorn("bench.apps:comporta_wsgi", COMPORTA_STORE=store), secrets
            )
        )
    bare = Contender("the bare app", bench.gunicorn("bench.apps:bare_wsgi"), secrets)
    peer = Contender(
        "Flask-Limiter, Redis",
        bench.gunicorn("bench.apps:flask_limiter_wsgi", PEERS, PEER_STORE=bench.redis()),
        secrets,
    )
    bench.race("WSGI middleware on Flask, one gunicorn worker of 4 threads", [bare, *contenders, peer], 16)
    ratio("Redis, against Flask-Limiter", contenders[1].rates, peer.rates)
    ratio("p99 on Redis, against the bare app's", contenders[1].p99s, bare.p99s)


def flood(bench: Bench) -> None:
    admitted = ours(bench, "admitted", "Redis")
    refused = ours(bench, "refused, from one origin", "Redis", policy={"origin": "10/8000h"}, refused=True)
    bench.race("A flood, on Redis", [admitted, refused])
    ratio("refused, against admitted", refused.rates, admitted.rates)


def features(bench: Bench) -> None:
    def limited(**settings: object) -> dict:
        return {"policy": {"limits": {"items": {"limit": PLENTY, **settings}}}}

    kinds = {
        "a quota": {"policy": {"quotas": "daily"}},
        "an idempotency key": {"idempotent": True},
        "GCRA": limited(algorithm="gcra"),
        "a sliding window": limited(algorithm="sliding"),
        "a limit per API key": limited(per="api_key"),
        "a limit per path": limited(per=["account", "path.id"]),
    }
    for kind in STORES:
        plain = ours(bench, "POST", kind, method="POST")
        others = [ours(bench, f"with {name}", kind, method="POST", **each) for name, each in kinds.items()]
        bench.race(f"Kinds of request, on {kind}", [plain, *others])
        for each in others:
            ratio(f"{each.name}, against a plain POST", each.rates, plain.rates)


def wsgi_features(bench: Bench) -> None:
    for kind in STORES:
        store, secrets = bench.store(kind)
        server, with_quota = (
            bench.gunicorn("bench.apps:comporta_wsgi", COMPORTA_STORE=store, BENCH_POLICY=json.dumps(policy))
            for policy in ({}, {"quotas": "daily"})
        )
        plain = Contender("POST", server, secrets, method="POST")
        others = [
            replace(plain, name="with a quota", server=with_quota),
            replace(plain, name="with an idempotency key", idempotent=True),
        ]
        bench.race(f"Kinds of request under WSGI, on {kind}", [plain, *others], 16)
        for each in others:
            ratio(f"{each.name}, against a plain POST", each.rates, plain.rates)


def accounts(bench: Bench) -> None:
    """A crowd's counters start to expire after two minutes, and in bursts. So it runs alone, and for long."""
    for kind in ("SQLite", "Redis"):
        hot, usual, many = (ours(bench, f"{count:,} accounts", kind, count) for count in (1, 1000, 100_000))
        bench.race(f"Accounts, on {kind}", [hot, usual], warm_up=3)
        bench.race(f"A crowd, on {kind}", [many], warm_up=120, seconds=max(60 // bench.rounds, 1))
        many.server.kill()
        ratio("100,000 accounts over a minute, against 1,000", [mean(many.rates)], [usual.rate])


def routes(bench: Bench) -> None:
    def with_routes(name: str, count: int, called: int, **options) -> Contender:
        path = f"/v1/kind<{called}>/<1000000>"
        return ours(bench, name, "Redis", policy={"routes": count + 1}, path=path, **options)

    few = with_routes("5 routes", 5, 5)
    many = with_routes("1,000 routes, 5 called", 1000, 5)
    spread = with_routes("1,000, all called", 1000, 1000)
    unmonitored = with_routes("5 routes, no metrics or history", 5, 5, env={"BENCH_UNMONITORED": 1})
    bench.race("Routes and monitoring, on Redis", [few, many, spread, unmonitored], warm_up=2)
    for each in (many, spread):
        ratio(f"{each.name}, against 5", each.rates, few.rates)
    ratio("with metrics and history, against without", few.rates, unmonitored.rates)


def workers(bench: Bench) -> None:
    for kind in ("SQLite", "Redis"):
        one = ours(bench, "one worker", kind)
        two = ours(bench, "two workers, on any core", kind, env={"workers": 2})
        bench.race(f"Workers, on {kind}", [one, two], warm_up=3)
        ratio("two workers, against one", two.rates, one.rates)
