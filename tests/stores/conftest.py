import uuid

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


@pytest.fixture
def empty_store(request, tmp_path):
    """Gives the URL of an empty store of any kind."""

    def url_of(kind):
        name = uuid.uuid4().hex[:8]
        if kind in ("cluster", "sentinels"):
            return f"{request.getfixturevalue(kind).url}&prefix={name}:"
        if kind == "redis":
            return f"{request.getfixturevalue('redis_url')}?prefix={name}:"
        return "memory://" if kind == "memory" else f"sqlite:///{tmp_path}/{name}.db"

    return url_of


@pytest.fixture(params=["memory", "sqlite", "redis", "cluster", "sentinels"])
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
