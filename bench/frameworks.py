"""One limit on one view, beside each framework's usual limiter. All are on Redis."""

from bench.harness import PEERS, Bench, Contender, ratio

_APPS = "bench.framework_apps"
_UNUSED = ["no API key is needed"]


def decorator(bench: Bench) -> None:
    bare = Contender("the bare app", bench.uvicorn("bench.apps:bare_asgi"), _UNUSED)
    server = bench.uvicorn(f"{_APPS}:comporta_fastapi", COMPORTA_STORE=bench.redis())
    ours = Contender("Comporta's dependency", server, _UNUSED)
    server = bench.uvicorn(f"{_APPS}:slowapi_fastapi", PEERS, PEER_STORE=bench.redis())
    peer = Contender("slowapi's decorator", server, _UNUSED)
    bench.race("A limit beside the code, on FastAPI and Redis", [bare, ours, peer])
    ratio("against slowapi", ours.rates, peer.rates)
    ratio("the bare app, against slowapi", bare.rates, peer.rates)

    store, secrets = bench.store("Redis")
    server = bench.uvicorn(f"{_APPS}:comporta_fastapi_with_accounts", COMPORTA_STORE=store)
    ours = Contender("Comporta's dependency", server, secrets)
    server = bench.uvicorn("bench.apps:slowapi_asgi", PEERS, PEER_STORE=bench.redis())
    peer = Contender("slowapi's three decorators", server, secrets)
    bench.race("The same beside limits on the origin and the account", [ours, peer])
    ratio("against slowapi", ours.rates, peer.rates)


def django(bench: Bench) -> None:
    """Over 1,000 subjects, since DRF rewrites a list of each subject's requests and one would slow it."""
    load = _UNUSED, "/v1/items/<1000>"
    for kind, peer_name in (("django", "django-ratelimit"), ("drf", "DRF's throttle")):
        bare = Contender("the bare app", bench.gunicorn(f"{_APPS}:bare_{kind}"), *load)
        server = bench.gunicorn(f"{_APPS}:comporta_{kind}", COMPORTA_STORE=bench.redis())
        ours = Contender("Comporta", server, *load)
        server = bench.gunicorn(f"{_APPS}:peer_{kind}", PEERS, PEER_STORE=bench.redis())
        peer = Contender(peer_name, server, *load)
        bench.race(f"Beside {peer_name} on Redis, one gunicorn worker of 4 threads", [bare, ours, peer], 16)
        ratio(f"against {peer_name}", ours.rates, peer.rates)
