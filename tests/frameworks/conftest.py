import httpx
import pytest

from tests.support.edges import asgi_serving


@pytest.fixture
def serve(cleanup):
    """Runs an ASGI application on uvicorn, and returns a client that has an API key of `acme`."""

    def run(app, gate, **options):
        url = cleanup.enter_context(asgi_serving(app, **options))
        headers = {"x-api-key": gate.api_key("acme")}
        client = httpx.Client(base_url=url, headers=headers, timeout=30, verify=False, trust_env=False)
        return cleanup.enter_context(client)

    return run
