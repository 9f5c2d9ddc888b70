"""Callers are told only what holds as the gate is set up: with `identify`, or with `serve --decide`."""

import re

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from comporta import Gate, openapi
from comporta.asgi import GateMiddleware
from comporta.client import read_error
from comporta.describe.page import as_markdown
from comporta.gateway.decide import RELAYING_PATH, Decider
from comporta.gateway.deciding_gate import DecidingGate
from comporta.testing import MemoryGate
from tests.support.edges import Api, as_policy

MARKDOWN = {"accept": "text/markdown"}
POLICY = """
docs.path = "/limits"
on_store_down = "local"
sandbox.divide_by = 10
quotas.reports = "50/day"
quotas.spend = { limit = "900/month", unit = "cents" }
[routes]
"POST /reports" = { scope = "write", quotas = ["reports"], costs.cents = 5, on_unknown = "rerun" }
"DELETE /reports".scope = "admin"
"POST /ping".idempotency = "off"
"GET /status".public = true
"""
OTHER_CREDENTIALS = """
api_keys.also_in = ["basic"]
jwt = { jwks_url = "https://id.test/keys", issuer = "https://id.test", audience = "api" }
"""
LANGUAGES = pytest.mark.parametrize("dialect", ["ietf", "ietf-pt-br"])
API_KEYS_OR_TOKENS = re.compile(r"API.keys?|chaves? de API|Bearer|token\b|JWT|Basic", re.IGNORECASE)


def identify(headers):
    return headers.get("x-session")


def application():
    api = FastAPI()
    api.post("/reports")(lambda: None)
    return api


@LANGUAGES
@pytest.mark.parametrize("given_to", ["gate", "middleware"])
@pytest.mark.parametrize("more", [OTHER_CREDENTIALS, 'on_unidentified = "pass"'], ids=["jwt", "pass"])
def test_with_identify_the_page_offers_no_api_key_or_token(dialect, given_to, more):
    policy = as_policy(f'dialect = "{dialect}"\n{more}\n{POLICY}')
    gate = MemoryGate(policy, identify=identify if given_to == "gate" else None)
    client = TestClient(GateMiddleware(application(), gate=gate, identify=gate.identify or identify))
    page = client.get("/limits", headers=MARKDOWN).text
    assert API_KEYS_OR_TOKENS.search(as_markdown(policy))
    assert API_KEYS_OR_TOKENS.findall(page) == []
    assert "`POST /reports`" in page and "`Idempotency-Key`" in page and "\n\n\n" not in page
    gate.reload(as_policy(f'dialect = "{dialect}"\n{more}\n{POLICY}'))
    assert client.get("/limits", headers=MARKDOWN).text == page


@pytest.mark.parametrize(
    ("dialect", "message"),
    [("ietf", "Send valid credentials."), ("ietf-pt-br", "Envie credenciais válidas.")],
)
def test_with_identify_a_401_names_no_header(start_on_edge, dialect, message):
    api = start_on_edge(f'dialect = "{dialect}"', identify=identify)
    assert read_error(api.call("GET /a"))[2] == message
    api.gate.reload(as_policy('errors.unauthenticated.message = "Log in."'))
    assert read_error(api.call("GET /a"))[2] == "Log in."


@pytest.mark.parametrize("how", ["wrapped after", "wrapped before", "add_middleware"])
def test_openapi_offers_no_api_key_if_the_middleware_has_identify(how):
    api, gate = application(), MemoryGate(as_policy(POLICY))
    if how == "wrapped before":
        GateMiddleware(api, gate=gate, identify=identify)
    openapi.install(api, gate)
    if how == "wrapped after":
        GateMiddleware(api, gate=gate, identify=identify)
    if how == "add_middleware":  # No request has come, so Starlette has not made the middleware yet.
        api.add_middleware(GateMiddleware, gate=gate, identify=identify)
    document = api.openapi()
    assert "securitySchemes" not in document["components"]
    assert "security" not in document["paths"]["/reports"]["post"]


def test_api_keys_are_still_offered_if_another_middleware_of_the_gate_takes_them():
    api, gate = application(), MemoryGate(as_policy(POLICY))
    openapi.install(api, gate)
    GateMiddleware(application(), gate=gate, identify=identify)
    client = TestClient(GateMiddleware(api, gate=gate))
    assert client.post("/reports", headers={"x-api-key": gate.api_key("acme", "write")}).status_code == 200
    assert "ComportaApiKey" in api.openapi()["components"]["securitySchemes"]
    assert "`X-API-Key`" in client.get("/limits", headers=MARKDOWN).text


# Each of these needs Comporta to see a body or an answer.
PROMISES = {
    "ietf": ["dempoten", "runs again", "gives the unit back", "corrected", "costs nothing", "another cost"],
    "ietf-pt-br": ["dempot", "devolve a unidade", "corrigido", "não custa nada", "informar outro"],
}
PROMISES["ietf"] += ["recorded whole", "takes a body of up to", "file_too_large", "method in its body"]
PROMISES["ietf-pt-br"] += ["registrado por inteiro", "arquivo_grande_demais"]
ADMITTED = {"ietf": "even if the API then fails", "ietf-pt-br": "mesmo que a API falhe depois"}


@LANGUAGES
def test_a_gate_that_only_decides_promises_only_what_it_enforces(servers, clock, cleanup, dialect):
    policy = as_policy(f'dialect = "{dialect}"\n{POLICY}')
    gate = cleanup.enter_context(DecidingGate(policy, store="memory://", clock=clock))
    api = cleanup.enter_context(Api(servers, "gateway", gate, clock))
    servers.gateway.service = Decider(gate)
    question = {"x-forwarded-method": "GET", "x-forwarded-uri": "/limits", **MARKDOWN}
    page = api.call(f"GET {RELAYING_PATH}", question).text

    assert all(promise in as_markdown(policy) for promise in PROMISES[dialect])
    assert [promise for promise in PROMISES[dialect] if promise in page] == []
    assert page.count(ADMITTED[dialect]) == 2  # It is said of costs, and of quotas.
    assert "`X-API-Key`" in page and "\n\n\n" not in page
    with Gate(policy, store="memory://") as whole:  # The two gates must not share one cached page.
        served = TestClient(GateMiddleware(application(), gate=whole)).get("/limits", headers=MARKDOWN)
    assert served.text == as_markdown(policy)
