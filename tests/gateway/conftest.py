import pytest

from comporta import Gate
from tests.support.application import Application
from tests.support.edges import asgi_serving
from tests.support.processes import gateway_process


@pytest.fixture
def app(cleanup):
    application = Application()
    application.url = cleanup.enter_context(asgi_serving(application.asgi))
    cleanup.callback(application.release)
    return application


@pytest.fixture
def serve(app, tmp_path, cleanup):
    def start(text, workers, store=None):
        (policy := tmp_path / "comporta.toml").write_text(text)
        gate = cleanup.enter_context(Gate.from_file(policy, store=store))
        gate.accounts.create("acme")
        server = cleanup.enter_context(gateway_process(policy, app.url, "--workers", workers, store=store))
        return gate, server

    return start
