import html
import re
import sys
from dataclasses import replace
from urllib.parse import urljoin

import pytest
from markdown_it import MarkdownIt

from comporta import Gate
from comporta.cli import main
from comporta.describe.page import as_html, as_markdown
from comporta.describe.page.phrases import Translator, phrases_in
from comporta.dialects.causes import CAUSES
from comporta.errors import PolicyError
from tests.support.described import LLM, SAAS
from tests.support.edges import as_policy
from tests.support.processes import FISCAL, HARDENED, SIGNATURES

FORMATS = {
    "html": as_html,
    "markdown": lambda policy: MarkdownIt("commonmark").enable("table").render(as_markdown(policy)),
}
PT = 'dialect = "ietf-pt-br"\n'
ELABORATE = """
[origin]
deny = ["192.0.2.0/24"]
[plans.default]
limit = "10/10s"
algorithm = "gcra"
burst = 7
limits.parallel = { concurrency = 3 }
[plans.big]
limit = "99/minute"
quotas.items = "1234/month"
[quotas]
items = "50/month"
[limits]
search = { limit = "8/minute", algorithm = "sliding", per = ["api_key", "header.tenant"] }
[routes."POST /items"]
shared_limits = ["search"]
limits.trial = { limit = "4321/hour", shadow = true }
quotas = ["items"]
cost = "batch"
account_cost = 2
on_unknown = "rerun"
max_body = "1.5MB"
batch = { max_items = 20 }
"""


@pytest.fixture(params=FORMATS)
def render(request):
    return lambda policy: FORMATS[request.param](as_policy(policy))


def words(page):
    page = re.sub(r"</t[dh]>", " | ", page.partition("</style>")[2] or page)
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())


@pytest.mark.parametrize(
    ("policy", "facts"),
    [
        (SIGNATURES, ["1,200 per minute", "/64", "default | 30 per minute", "business | 300 per minute"]),
        (SIGNATURES, ["GET /health | needs no API key", "X-RateLimit-Limit: 30", "RATE_LIMIT_EXCEEDED"]),
        (
            FISCAL,
            ["empresarial | 600 por minuto | 60 por minuto", "empresas_dia | todos | 50 por dia | 5 por"],
        ),
        (
            FISCAL,
            ["400 MB (400.000.000 bytes) | 20 MB", "50.000", "10 vezes", "2 GB", "itens | 500", "| 240"],
        ),
        (FISCAL, ["America/Sao_Paulo", "GET /v1/conta/uso", "conta:ler", "empresa_nao_cadastrada"]),
        (HARDENED, ["polling | account + id in the path | 6 per minute", "needs an Idempotency-Key"]),
        (ELABORATE, ["10 every 10 seconds", "up to 7", "3 at a time", "big | 1,234 per month", "1.5 MB"]),
        (LLM, ["pro (tpm) | 400,000 tokens per minute", "default | not included", "pro | unlimited"]),
        (LLM, ["up to 5,000 more as overage", "credits", "billing day", '"limit": null', '"unit": "tokens"']),
        (
            LLM,
            [
                "most or max_tokens in the body, whichever is largest, or else 1,000, times n, plus 0.25",
                "100 | usage.total in the answer",
            ],
        ),
        (LLM, ["This plan does not include images", "takes a body of up to 2 GB", "names its unit in qu"]),
        (
            PT + LLM,
            ["400.000 tokens por minuto", "mais 0,25 por byte", "até 5.000 de excedente", '"creditos"'],
        ),
        (SAAS, ["JWT issued by https://id.test", "query parameter api_key", "per user) | 20 per hour"]),
        (
            SAAS,
            ["email in the body | 5 per hour, counting only answers of 401; once spent, locked for 2 hours"],
        ),
        (
            SAAS,
            ["plan visitor: 3 per hour for each IP address; is served during an outage", "q in the query"],
        ),
        (
            SAAS,
            ["plan team | Body | 100 MB", "plan team | each | account | 8 per hour", "calls, on any route"],
        ),
        (PT + SAAS, ["chave de API ou token", "bloqueia por 2 horas", "plano team | Corpo | 100 MB"]),
        (
            'plans.default = "unlimited"\non_store_down = "local"',
            ["default | unlimited", "you are still served"],
        ),
        (
            'sandbox.divide_by = 10\nroutes."GET /a" = { public = true, limits.a = "50/hour" }',
            ["IP address | 50 per hour | 50 per hour"],  # a public route reads no API key
        ),
    ],
)
def test_the_page_states_the_policy(render, policy, facts):
    page = words(render(policy))
    assert [fact for fact in facts if fact not in page] == []


@pytest.mark.parametrize("policy", [SIGNATURES, FISCAL])
def test_the_page_changes_with_every_figure(policy):
    text = policy.read_text()
    figures = list(re.finditer(r'(?<== )[\d_]+|(?<== ")\d+', text))
    assert len(figures) >= 4
    for figure in figures:
        changed = as_policy(f"{text[: figure.start()]}77{text[figure.end() :]}")
        assert all(re.search(r"\b77\b", words(write(changed))) for write in FORMATS.values()), figure


def test_only_what_the_policy_can_bring_about_is_listed(render):
    assert not re.search("QUOTA|FILE_TOO_LARGE|INSUFFICIENT_SCOPE", render(SIGNATURES))
    page = render(ELABORATE + '[docs]\nplans = ["default"]')
    assert "cost_exceeds_allowance" in page
    assert "address_not_allowed" in page
    assert not re.search("4,321|1,234|file_corrupted", page)


@pytest.mark.parametrize("policy", [SIGNATURES, FISCAL, HARDENED, ELABORATE, LLM, SAAS, "public = true"])
def test_every_link_stays_in_the_page(policy):
    page = as_html(as_policy(policy))
    targets = {f"#{name}" for name in re.findall(r' id="(.*?)"', page)}
    assert set(re.findall(r'(?:href|src)="(.*?)"', page)) - targets == {"data:,"}


def test_overrides_are_honoured_and_stay_text(render):
    hostile = "<b>*a*</b> | [x](y) `z` &lt; \\ # _b_"
    errors = {"rate_limit_exceeded": {"code": "slow_down", "title": hostile, "message": hostile + "\n\n# a"}}
    routes = {"POST /a`b|c": {"batch": {"field": hostile, "max_items": 1}}}
    page = render(
        {"docs": {"title": hostile}, "plans": {hostile: "1/minute"}, "errors": errors, "routes": routes}
    )
    assert not re.search('<b>|<em>|href="y"|rate_limit_exceeded', page)
    assert page.count("<h1>") == 1
    for expected in (
        f"{hostile} | 1 per minute",
        f"slow_down | 429 | {hostile}",
        f"/a`b|c | Items in {hostile} | 1",
    ):
        assert expected in words(page)


def test_an_algorithm_with_no_phrase_is_shown_by_its_name():
    policy = as_policy('plans.default = "10/minute"')
    limit = replace(policy.plans["default"].limits[0], algorithm="leaky")
    assert "".join(Translator(policy).limit(limit)) == "10 per minute (leaky)"


def test_both_languages_have_every_phrase():
    def shape(language):
        sections = {name: each for name, each in phrases_in(language).items() if isinstance(each, dict)}
        return {
            (section, name): sorted(re.findall(r"\{\w+\}|\[\w+\]", phrase))
            for section, phrases in sections.items()
            for name, phrase in phrases.items()
        }

    assert shape("en") == shape("pt")
    # Causes that share a code must agree on its advice, since the page gives it once.
    assert all(cause.advice.en == phrases_in("en")["advice"][cause.en.code] for cause in CAUSES.values())


@pytest.mark.parametrize("policy", [SIGNATURES, FISCAL, ELABORATE, LLM, PT + SAAS])
def test_no_placeholder_or_internal_address_is_shown(render, policy):
    assert not re.search(r"\{(?!id\})\w+\}|None|models\.internal|1,000,000,000,000", words(render(policy)))


def test_a_problems_type_leads_to_its_entry(start_on_edge):
    policy = FISCAL.read_text()
    api = start_on_edge(policy)
    kind = api.call("GET /v1/empresas", secret=None).json()["type"]
    assert urljoin(kind, api.get(kind).headers["location"]) == "/v1/limites#nao_autenticado"
    assert 'id="nao_autenticado"' in api.get(kind, follow_redirects=True).text
    assert api.get("/erros/outro").status_code == 404
    api.gate.reload(as_policy(policy.replace("600/minute", "700/minute")))
    assert "| 700 por minuto |" in api.get("/v1/limites", headers={"accept": "text/markdown"}).text
    api.gate.reload(as_policy(policy.partition("[docs]")[0]))
    assert api.get("/v1/limites").status_code == 401


def test_the_page_and_its_entries_are_found_with_a_trailing_slash(start_on_edge):
    api = start_on_edge('[docs]\npath = "/limits"')
    for path in ("/limits/", "/Limits"):
        assert api.get(path).text == api.get("/limits").text
    kind = "/errors/unauthenticated/"
    assert urljoin(kind, api.get(kind).headers["location"]) == "/limits#unauthenticated"
    assert api.get("/limits/more").status_code == 401


@pytest.mark.parametrize(
    ("policy", "path", "says"),
    [
        ("", "/errors/", "no entry for the code <code>{}</code>"),
        (PT, "/erros/", "não descreve o código <code>{}</code>"),
    ],
)
def test_the_page_names_a_code_that_has_no_entry(make_api, policy, path, says):
    api = make_api(policy + '\n[docs]\npath = "/limits"')
    for asked, shown in (("card_declined", "card_declined"), ("<b>call 555 0100", "…")):
        answer = api.get(path + asked)
        assert answer.status_code == 404
        assert says.format(shown) in answer.text


def test_a_base_url_with_a_path(make_api):
    api = make_api('[docs]\npath = "/limits"\n[errors]\nbase_url = "https://api.test/v2"')
    for kind in ("/v2/errors/unauthenticated", "/errors/unauthenticated"):
        assert urljoin(kind, api.get(kind).headers["location"]) == "/limits#unauthenticated"


def test_the_page_does_not_open_a_guarded_route():
    with pytest.raises(PolicyError, match="public = true"):
        as_policy('[docs]\npath = "/limits"\n[routes."GET /limits"]\nscope = "a"')


def test_a_missing_library_stops_only_a_gate_that_serves(monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    policy = {"docs": {"path": "/limits"}}
    Gate(policy, store="memory://", serving=False).close()
    with pytest.raises(PolicyError, match="needs jinja2"):
        Gate(policy, store="memory://")


def test_the_command_chooses_the_format(tmp_path, capsys):
    main(["docs", "--policy", str(FISCAL)])
    assert capsys.readouterr().out.startswith("# Limites da API\n")
    main(["docs", "--policy", str(FISCAL), "-o", str(tmp_path / "page.html")])
    assert '<html lang="pt-BR">' in (tmp_path / "page.html").read_text("utf-8")
