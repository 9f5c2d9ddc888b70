import gc
import os
import signal
import uuid
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from comporta import Gate
from comporta.engine import small_bodies
from comporta.testing import FakeClock
from tests.support.edges import EDGES, Api, Servers, as_policy
from tests.support.postgres import PgBouncer, Postgres
from tests.support.processes import redis_server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for _name in [name for name in os.environ if name.startswith("COMPORTA_")]:
    del os.environ[_name]  # a developer's own store is never touched

# A background job or `nohup` ignores these, and so would the servers that tests stop with them.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)  # unlike SIG_IGN, a handler is not inherited


# An edge meets a store only through the sync driver, which WSGI uses, or the async one. The pairs that remain
# still put each shared store under both drivers, and each edge on two stores or more.
_SLOW_PAIRS = {
    ("wsgi", "memory"),
    ("asgi", "sqlite"),
    ("asgi", "postgres"),
    ("gateway", "memory"),
    ("gateway", "redis"),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if any(pair == (parameters.get("edge"), parameters.get("store_url")) for pair in _SLOW_PAIRS):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection would look through thousands of collected tests.


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as server:
        yield server.url


@pytest.fixture(scope="session")
def postgres():
    with Postgres("fsync=off") as server:  # it is never crashed
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with PgBouncer(postgres) as server:
        yield server


@pytest.fixture
def empty_store(request, tmp_path):
    """Gives the URL of an empty store of any kind."""

    def url_of(kind):
        name = uuid.uuid4().hex[:8]
        if kind in ("cluster", "sentinels"):
            return f"{request.getfixturevalue(kind).url}&prefix={name}:"
        if kind in ("postgres", "pgbouncer"):
            return f"{request.getfixturevalue(kind).url}?schema={name}"
        if kind == "redis":
            return f"{request.getfixturevalue('redis_url')}?prefix={name}:"
        return "memory://" if kind == "memory" else f"sqlite:///{tmp_path}/{name}.db"

    return url_of


@pytest.fixture(
    params=["memory", "sqlite", "redis", "postgres", pytest.param("pgbouncer", marks=pytest.mark.slow)]
)
def store_url(request, empty_store):
    """An empty store of each kind."""
    return empty_store(request.param)


@pytest.fixture(params=EDGES)
def edge(request):
    return request.param


@pytest.fixture
def clock():
    return FakeClock("2030-01-15T12:00:00Z")


@pytest.fixture
def bodies_are_large(monkeypatch):
    """Each request is decided before its body is read, as one with a large body is."""
    monkeypatch.setattr(small_bodies, "SMALL_BODY", -1)


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def servers():
    with Servers() as running:
        yield running


@pytest.fixture
def make_api(servers, clock, cleanup):
    """Starts a gate on one edge and store."""

    def make(policy="", edge="gateway", store="memory://", *, identify=None, **options):
        gate = cleanup.enter_context(Gate(as_policy(policy), store=store, clock=clock, identify=identify))
        api = cleanup.enter_context(Api(servers, edge, gate, clock, **options))
        cleanup.callback(api.app.release)
        return api

    return make


@pytest.fixture
def start(make_api, edge, store_url):
    """Like `make_api`, through every edge and on every store. `make faults` runs the pairs that are slow."""
    return lambda policy="", **options: make_api(policy, edge, store_url, **options)


@pytest.fixture
def start_on_edge(make_api, edge):
    """For what no store has a part in."""
    return lambda policy="", **options: make_api(policy, edge, **options)
