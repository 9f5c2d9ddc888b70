"""The same promises in Starlette, FastAPI, Litestar and Django, on uvicorn."""

from pathlib import Path

import httpx
import pytest
from django.test import override_settings

from comporta import Policy
from comporta.asgi import GateMiddleware
from comporta.testing import MemoryGate
from tests.frameworks import asgi_sites
from tests.frameworks.asgi_sites import SITES, Work
from tests.frameworks.raw import begin
from tests.support.edges import code, read_until
from tests.support.processes import eventually

POLICY = """
[quotas.work]
limit = "5/day"
[routes."GET /v1/nested/items/{id}"]
limits.items = "1/minute"
[routes."GET /mounted/ping"]
limits.pings = "1/minute"
[routes."POST /{anything}"]
quotas = ["work"]
"""
ITEM, KEYED = "/v1/nested/items/7", {"idempotency-key": "one"}
pytestmark = pytest.mark.filterwarnings("ignore:The `root_path` parameter is deprecated")
each_site = pytest.mark.parametrize("site", SITES)


@pytest.fixture
def gate():
    with MemoryGate(Policy.from_toml(POLICY)) as made:
        yield made


@pytest.fixture
def work():
    made = Work()
    yield made
    made.released.set()


def assert_limited_to_one(client, path, again=None):
    assert client.get(path).text == "acme"
    assert code(client.get(again or path)) == "rate_limit_exceeded"


@each_site
def test_nested_and_mounted_routes_get_their_rules(site, gate, work, serve):
    client = serve(site(gate, work), gate)
    assert_limited_to_one(client, ITEM)
    assert_limited_to_one(client, "/mounted/ping")


@each_site
def test_rules_apply_below_the_servers_root_path(site, gate, work, serve):
    assert_limited_to_one(serve(site(gate, work), gate, root_path="/api"), ITEM)


@pytest.mark.parametrize("site", [asgi_sites.fastapi_wrapped, asgi_sites.fastapi_added])
def test_fastapis_own_root_path_is_no_way_round_a_rule(site, gate, work, serve):
    assert_limited_to_one(serve(site(gate, work, root_path="/api"), gate), "/api" + ITEM, again=ITEM)


def test_djangos_forced_script_name_is_no_way_round_a_rule(gate, work, serve):
    asgi_sites.configure_django()
    with override_settings(FORCE_SCRIPT_NAME="/api"):
        assert_limited_to_one(serve(asgi_sites.django_site(gate, work), gate), "/api" + ITEM, again=ITEM)


def test_a_root_path_that_a_wrapper_hides_can_be_stated(gate, work, serve):
    inner = asgi_sites.bare_fastapi(work, root_path="/api")
    app = GateMiddleware(lambda *call: inner(*call), gate=gate, root_path="/api")
    assert_limited_to_one(serve(app, gate), "/api" + ITEM, again=ITEM)


def test_litestar_finds_its_root_path_anywhere_and_so_does_the_gate(gate, work, serve):
    app = asgi_sites.litestar_site(gate, work)

    async def server_that_leaves_the_path_alone(scope, receive, send):
        await app(scope | {"root_path": "/api"}, receive, send)

    assert_limited_to_one(serve(server_that_leaves_the_path_alone, gate), "/x/api" + ITEM, again=ITEM)


@each_site
def test_404s_and_unhandled_500s_are_limited_and_carry_the_headers(site, gate, work, serve):
    client = serve(site(gate, work), gate)
    client.headers["connection"] = "close"  # uvicorn closes after an exception, without saying so
    gate.accounts.set("acme", limit="3/minute")
    responses = [client.get("/nowhere"), client.get("/fail"), client.post("/fail"), client.get("/nowhere")]
    assert [each.status_code for each in responses] == [404, 500, 500, 429]
    assert [each.headers["ratelimit"].split(";")[1] for each in responses] == ["r=2", "r=1", "r=0", "r=0"]
    assert gate.usage("acme").quotas[0].day == 0
    assert ("internal_error" in responses[1].text) == (site is asgi_sites.fastapi_added)


@each_site
@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
def test_a_file_is_sent_and_replayed(site, gate, work, serve):
    client = serve(site(gate, work), gate)
    responses = [
        client.get("/file"),
        client.post("/file", headers=KEYED),
        client.post("/file", headers=KEYED),
    ]
    assert {each.content for each in responses} == {Path(asgi_sites.__file__).read_bytes()}
    assert ["idempotent-replayed" in each.headers for each in responses] == [False, False, True]


@each_site
def test_a_stream_is_finished_and_replayed_after_its_caller_hangs_up(site, gate, work, serve):
    app, hang_ups = site(gate, work), []

    async def noting_hang_ups(scope, receive, send):
        async def noting():
            message = await receive()
            hang_ups.extend([message] * (message["type"] == "http.disconnect"))
            return message

        await app(scope, noting, send)

    client = serve(noting_hang_ups, gate)
    gate.accounts.set("acme", limit="100000/minute")
    with begin(client, "POST /stream", "idempotency-key: one") as connection:
        assert b"first," in read_until(connection, b"first,")
    eventually(lambda: hang_ups)
    assert code(client.post("/stream", headers=KEYED)) == "request_in_progress"
    work.released.set()
    replay = eventually(lambda: (each := client.post("/stream", headers=KEYED)).status_code != 409 and each)
    assert (replay.content, work.runs) == (b"first," + b"more," * 5, 1)
    assert gate.usage("acme").quotas[0].day == 1


@each_site
def test_the_gate_settles_at_shutdown(site, gate, work, cleanup, serve):
    serve(site(gate, work), gate, lifespan="on").get(ITEM)
    assert gate.housekeeper.running
    cleanup.close()
    assert not gate.housekeeper.running


@pytest.mark.parametrize(
    ("peer", "proxy_headers", "statuses"),
    [("127.0.0.1", True, [401, 401]), ("127.0.0.1", False, [401, 429]), ("127.0.0.2", True, [401, 429])],
)
def test_uvicorn_believes_x_forwarded_for_from_127_0_0_1(peer, proxy_headers, statuses, work, serve):
    gate = MemoryGate({"origin": {"limit": "1/minute"}})
    url = serve(asgi_sites.starlette(gate, work), gate, proxy_headers=proxy_headers).base_url
    with httpx.Client(transport=httpx.HTTPTransport(local_address=peer, verify=False)) as client:
        claims = [{"x-forwarded-for": address} for address in ("192.0.2.1", "192.0.2.2")]
        assert [client.get(url, headers=claim).status_code for claim in claims] == statuses
