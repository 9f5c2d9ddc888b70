import pytest
from starlette.testclient import TestClient

from comporta.admin import admin_app
from tests.admin.setting import AUTHORIZED, POLICY, TOKEN


@pytest.fixture
def store():
    return "memory://"


@pytest.fixture
def api(make_api, store):
    return make_api(POLICY, "asgi", store)


@pytest.fixture
def admin(api):
    with TestClient(admin_app(api.gate, TOKEN), headers=AUTHORIZED) as client:
        yield client
