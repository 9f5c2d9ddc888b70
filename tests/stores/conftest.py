import pytest

from comporta.stores import open_store
from tests.support.fleet import Cluster, Sentinels
from tests.support.processes import redis_server


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture(scope="session")
def sentinels(tmp_path_factory):
    with Sentinels(tmp_path_factory.mktemp("sentinels")) as running:
        yield running


@pytest.fixture(params=["memory", "sqlite", "redis", "cluster", "sentinels", "postgres", "pgbouncer"])
def store_url(request, empty_store):
    return empty_store(request.param)


@pytest.fixture
def opened(cleanup):
    """Opens a store, and closes it after the test."""

    def open_until_the_end(url, clock=None):
        store = open_store(url, clock)
        cleanup.callback(store.close)
        return store

    return open_until_the_end


@pytest.fixture
def own_redis(tmp_path):
    """A Redis that the test may reconfigure or kill."""
    with redis_server(tmp_path) as server:
        yield server
