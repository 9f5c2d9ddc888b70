"""The middleware on PostgreSQL."""

from bench.harness import PEERS, Bench, Contender, ratio
from bench.middleware import ours


def postgres(bench: Bench) -> None:
    one = ours(bench, "Comporta, PostgreSQL", "PostgreSQL")
    two = ours(bench, "two workers, all on any core", "PostgreSQL, on any core", env={"workers": 2})
    slowapi = bench.uvicorn("bench.apps:slowapi_asgi", PEERS, PEER_STORE=bench.redis())
    peer = Contender("slowapi, Redis", slowapi, one.secrets)
    bench.race("ASGI middleware on FastAPI", [one, two, peer], warm_up=2)
    ratio("PostgreSQL, against slowapi on Redis", one.rates, peer.rates)
    ratio("two workers, against one", two.rates, one.rates)
