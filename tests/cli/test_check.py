"""`comporta check`."""

import json
import os
import shutil

import pytest

from comporta.cli import main
from tests.support.described import EXISTING, LLM, MODELS, SAAS
from tests.support.processes import FISCAL, HARDENED, ROOT, SIGNATURES, comporta_command

TPM = 'plans.default = { limit = "9/minute", limits.tpm = { limit = "100/minute", unit = "tokens" } }\n'


@pytest.fixture
def check(tmp_path, capsys):
    def run(policy, *options):
        (tmp_path / "comporta.toml").write_text(policy if isinstance(policy, str) else policy.read_text())
        main(["check", "--policy", str(tmp_path / "comporta.toml"), *options])
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in options else output

    return run


@pytest.mark.parametrize("policy", [SIGNATURES, FISCAL, HARDENED], ids=lambda path: path.stem)
def test_the_contracts_pass_with_no_warning_and_no_store(check, policy, tmp_path):
    output = check(policy)
    assert "is valid" in output and "Warning" not in output
    assert os.listdir(tmp_path) == ["comporta.toml"]


def test_every_rule_is_shown(check):
    fiscal, hardened = check(FISCAL, "--json"), check(HARDENED, "--json")["routes"]
    assert (fiscal["dialect"], fiscal["timezone"]) == ("ietf-pt-br", "America/Sao_Paulo")
    assert (fiscal["origin"], fiscal["plans"]["empresarial"]) == ("1200/minute", ["600/minute"])
    assert fiscal["quotas"]["empresas_dia"] == "50/day"
    assert fiscal["routes"]["GET /v1/conta/uso"] == ["serves usage", "scope conta:ler"]
    assert fiscal["routes"]["POST /v1/xml"] == [
        "quota recusas_envio_dia",
        "body 200,000,000 bytes",
        "ZIP 50,000 files",
        "ZIP 2,000,000,000 bytes expanded",
        "ZIP 10 times its size",
    ]
    assert fiscal["routes"]["POST /v1/icms/consultas"][1:] == ["batch 500 items", "period 240 months"]
    assert hardened == {
        "GET /live": ["exempt"],
        "POST /login": ["public", "attempts 5/minute per origin"],
        "POST /v1/envelopes": ["scope envelopes:write", "idempotency required"],
        "GET /v1/envelopes/{id}": ["polling 6/minute per account and path.id"],
    }
    costly = check('[routes."POST /x"]\nlimits.x = "9/hour"\ncost = 3\naccount_cost = 2')
    assert "POST /x  x 9/hour per account; cost 3; account cost 2" in costly


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ('plans.big = "1201/minute"', "one IP address cannot use up the plan big (1201/minute)"),
        ('plans.big = "100000/hour"', "cannot use up the plan big"),
        ('plans.big = "21/second"', "cannot use up the plan big"),
        ('quotas.spare = "5/day"', "no route spends the quota spare"),
        ('routes."POST /x".max_body = "1TB"', "POST /x allows a body larger than `per_account`"),
        ('origin.trusted_proxies = ["0.0.0.0/0"]', "any caller can choose its own origin"),
        ('routes."POST /x".account_cost = 61', "POST /x costs 61, which default (60/minute) never allows"),
        ('[routes."POST /x"]\nlimits.few = "2/hour"\ncost = 3', "costs 3, which few (2/hour) never allows"),
        ('quotas.t = { limit = "5/day", unit = "tokens" }', "no route spends the unit tokens"),
        (
            f'{TPM}routes."POST /x".costs.tokens = 101',
            "costs 101, which tpm (100/minute) never allows. Lower",
        ),
        (
            f'{TPM}routes."POST /x".costs.tokens.reserve = {{ field = "n", default = 101 }}',
            "POST /x reserves 101 by default, which tpm (100/minute) never allows",
        ),
        ('plans.small = "2/minute"\nroutes."POST /x".account_cost = 3', "allows for the plan small. Lower"),
        ('sandbox.divide_by = 10\nroutes."POST /x".account_cost = 7', "for the plan default in the sandbox"),
        (
            'quotas.q = "0/day"\nroutes."GET /x" = { anonymous = "default", quotas = ["q"] }',
            "GET /x always answers 403, as the quota q is 0 for anonymous callers",
        ),
        (
            'routes."POST /x" = {}\nplans.big = { limit = "9/hour", routes."POST /x".max_body = "1TB" }',
            "under [spool] for the plan big",
        ),
        ('plans.Default = "5/minute"', "'Default' is not the plan default"),
        ('routes."POST /x".max_json = "1MB"', "cap nothing"),
        ('upstreams.spare.urls = ["http://127.0.0.1:1"]', "no route goes to the upstream spare"),
        ('routes."POST /x" = { on_store_down = "local", idempotency = "required" }', "an outage refuses it"),
    ],
)
def test_a_warning(check, policy, words):
    (warning,) = check(policy, "--json")["warnings"]
    assert words in warning and f"Warning: {warning}" in check(policy)


@pytest.mark.parametrize(
    "policy",
    [
        'plans.big = "1200/minute"',
        'plans.big = "20/second"',
        'plans.big = "5000/minute"\norigin.shadow = true',
        'plans.big = "unlimited"',
        'quotas.calls = { limit = "5/day", all_routes = true }',
        'quotas.prepaid = "0/month"\nroutes."POST /x" = { quotas = ["prepaid"], cost = 5 }',
        'quotas.q = { limit = "5/day", overage = 5 }\nroutes."POST /x" = { quotas = ["q"], cost = 10 }',
        f'{TPM}routes."POST /x" = {{ costs.tokens = 100, account_cost = 9 }}',
        'plans.default = "1/minute"\nroutes."GET /x".public = true\nupstreams.default.urls = "http://a.test"',
    ],
)
def test_what_can_work_gets_no_warning(check, policy):
    assert check(policy, "--json")["warnings"] == []


def test_a_metered_api_is_shown_whole(check):
    report = check(LLM, "--json")
    assert report["warnings"] == []
    assert report["quotas"] == {"tokens": "10000 tokens/month", "images": "0/month"}
    assert report["plans"]["pro"] == [
        "900/minute",
        "tpm 400000 tokens/minute per account",
        "quota tokens 20000 tokens/month, overage 5000",
        "quota images unlimited",
    ]
    assert report["routes"]["POST /chat"] == [
        "upstream models",
        "quota tokens",
        "cost in tokens: reserves the largest of most, max_tokens (else 1000) times n"
        " + 0.25 for each byte, settled by openai",
    ]
    assert report["upstreams"] == {"models": ["http://models.internal"]}


def test_an_api_with_its_own_accounts_is_shown_whole(check):
    report = check(SAAS, "--json")
    assert report["warnings"] == []
    assert report["credentials"] == (
        "an API key (also in basic, query.api_key, subprotocol) or a JWT from https://id.test for api"
    )
    assert report["routes"] == {
        "POST /login": [
            "public",
            "failures 5/hour per body.email, counting 401, then locked for 2h",
            "body 10,000,000 bytes",
        ],
        "GET /search": [
            "anonymous visitor",
            "on_store_down local",
            "terms 7/hour per query.q",
            "quota calls",
        ],
        "POST /imports": [
            *("scope write", "each 2/hour per account", "quota calls", "body 1,000,000 bytes"),
            *("plan team: each 8/hour per account", "plan team: body 100,000,000 bytes"),
        ],
    }


def test_a_broken_policy_names_the_file_and_the_setting(check):
    with pytest.raises(SystemExit, match=r"comporta.toml: plans.default.limit: .* is ambiguous"):
        check('plans.default.limit = "1.200/minute"')


APPS = {
    "fastapi": """
from fastapi import APIRouter, FastAPI, WebSocket
api, outer, inner, mounted = FastAPI(), APIRouter(), APIRouter(), FastAPI()
inner.get("/items/{item:int}")(lambda: None)
inner.websocket("/socket")(lambda: None)
mounted.get("/{name:path}")(lambda: None)
outer.include_router(inner)
api.include_router(outer, prefix="/v1")
api.mount("/files", mounted)
app = asgi.GateMiddleware(api, gate=gate)
""",
    "starlette": """
from starlette.applications import Starlette
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles
nested = [Route("/items/{item:int}", lambda _: None), WebSocketRoute("/socket", lambda _: None)]
routes = [Mount("/v1", routes=nested), Mount("/files", StaticFiles(directory="."))]
app = GZipMiddleware(asgi.GateMiddleware(Starlette(routes=routes), gate=gate))
""",
    "litestar": """
from litestar import Litestar, Router, WebSocket, get, websocket
from litestar.static_files import create_static_files_router
@get("/items/{item:int}")
async def item() -> None: ...
@websocket("/socket")
async def talk(socket: WebSocket) -> None: ...
routers = [Router("/v1", route_handlers=[item, talk]), create_static_files_router("/files", ["."])]
app = asgi.GateMiddleware(Litestar(routers), gate=gate)
""",
    "flask": """
from flask import Blueprint, Flask
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix
def make():
    app, files, v1 = Flask("app"), Flask("files"), Blueprint("v1", "app", url_prefix="/v1")
    v1.add_url_rule("/items/<int(min=1):item>", "item")
    v1.add_url_rule("/socket", "socket")
    app.register_blueprint(v1)
    files.add_url_rule("/<path:name>", "file")
    app.wsgi_app = wsgi.GateMiddleware(DispatcherMiddleware(app.wsgi_app, {"/files": files}), gate=gate)
    return ProxyFix(app)
""",
    "django": """
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.urls import include, path, re_path
from django.views import View
settings.configure(ROOT_URLCONF=__name__)
class Item(View):
    def get(self, request): ...
nested = [path("items/<int:item>", Item.as_view()), re_path(r"^socket(?:\\.json)?$", Item.as_view())]
urlpatterns = [re_path(r"^v1/", include(nested)), re_path(r"^files/(?P<name>.+)$", Item.as_view())]
app = wsgi.GateMiddleware(get_wsgi_application(), gate=gate)
""",
}
PREAMBLE = "from comporta import Gate, asgi, wsgi\ngate = Gate.from_file()\nprint('starting')\n"
MATCHED = ["GET /v1/items/{id}", "GET /v1/items/7", "GET /v1/socket", "GET /files/a/{b}.zip", "/v1/*"]
UNMATCHED = ["POST /v1/items/{id}", "GET /v1/itens/{id}", "GET /v1/items/all", "GET /v1/items", "/v2/*"]


def check_app(directory, source, routes, target="app:app", *options):
    (directory / "app.py").write_text(PREAMBLE + source)
    policy = 'usage.path = "/usage"\n' + "".join(f'[routes."{route}"]\npublic = true\n' for route in routes)
    (directory / "comporta.toml").write_text(policy)
    return comporta_command("check", "--app", target, *options, cwd=directory, check=False)


@pytest.mark.parametrize("framework", APPS)
def test_rules_that_match_no_route_of_the_app_are_listed(framework, tmp_path):
    target = "app:make()" if framework == "flask" else "app:app"
    done = check_app(tmp_path, APPS[framework], MATCHED + UNMATCHED, target, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["unmatched"] == UNMATCHED
    assert report["warnings"][0].endswith("matches no route of the application. That path takes GET.")
    assert len(report["warnings"]) == len(UNMATCHED)
    assert not (tmp_path / "comporta.db").exists()


def test_a_public_path_that_the_app_spells_another_way_is_pointed_out(tmp_path):
    source = "from flask import Flask\napp = Flask('app')\napp.add_url_rule('/health/', 'health')"
    assert "the application's /health/ gets 400" in check_app(tmp_path, source, ["GET /health"]).stdout


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("", "missing:app", "No module named 'missing'"),
        ("", "app:absent", "no attribute 'absent'"),
        ("1 / 0", "app:app", "ZeroDivisionError"),
        ("app = lambda *call: None", "app:app", "found no FastAPI, Starlette, Litestar, Flask or Django"),
    ],
)
def test_an_app_that_cannot_be_read_is_an_error_with_no_traceback(tmp_path, source, target, words):
    done = check_app(tmp_path, source, [], target)
    assert done.returncode == 1 and words in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("example", ["fastapi", "flask"])
def test_the_examples_match_their_policies(example, tmp_path):
    directory = shutil.copytree(ROOT / "examples" / example, tmp_path / "example")
    env = {**os.environ, "SECRET_KEY": "for a test"}
    output = comporta_command("check", "--app", "app:app", cwd=directory, env=env).stdout
    assert "Every rule matches a route" in output and "Warning" not in output


def test_it_names_what_a_narrower_route_drops(check):
    warnings = check(
        """
        quotas.calls = "9/day"
        routes."/v1/*" = { limits.wide = "9/minute", quotas = "calls" }
        routes."POST /v1/upload".max_body = "1MB"
        routes."GET /v1/same" = { limits.wide = "99/minute", quotas = "calls" }
        routes."GET /v1/ping".exempt = true
        routes."/users/{id}".scope = "admin"
        routes."GET /users/me" = {}
        routes."GET /users/help".scope = false
        routes."/admin/*".scope = "admin"
        routes."POST /admin/wipe".idempotency = "required"
        """,
        "--json",
    )["warnings"]
    assert [each.partition(". ")[0] for each in warnings] == [
        "POST /v1/upload takes the place of /v1/*, and drops its limit wide, quota calls",
        "GET /users/me takes the place of /users/{id}, and drops its scope admin",
    ]


def test_it_shows_a_scope_that_only_some_methods_keep(check):
    routes = check('routes."POST /files/*".scope = "write"\nroutes."/files/{id}" = {}', "--json")["routes"]
    assert routes["/files/{id}"] == ["POST: scope write"]


def test_the_starters_lines_for_a_model_work_once_they_are_uncommented(tmp_path, capsys):
    main(["init", "--policy", str(file := tmp_path / "comporta.toml")])
    before, _, lines = file.read_text().partition("from these lines.\n")
    file.write_text(before + "\n" + lines.replace("# ", "").replace("#", ""))
    main(["check", "--policy", str(file)])
    assert "reserves the input + the largest of max_completion_tokens" in capsys.readouterr().out


CENTS = 'quotas.spend = { limit = "900/month", unit = "cents" }\n'
CHOOSES = '[routes."POST /x"]\nchoose_by = "body.model"\n'
WIDE = '[routes."/v1/*"]\nchoose_by = "query.model"\ncases.big.costs.cents = 5\n'
GUARD = '[routes."POST /login"]\npublic = true\nlimits.failures = { limit = "3/hour", counts = [401], '


def test_cases_and_their_weights_are_shown(check):
    report = check(MODELS, "--json")
    assert report["routes"]["POST /mcp"] == ["choose_by body.params.name, if the request has it"]
    assert report["cases"]["POST /mcp"] == {
        "search": ["quota searches"],
        "*": ["quota spend", "cost in microusd: 1000"],
    }
    limit, _, cost, on_pro = report["cases"]["POST /v1/chat/completions"]["big*"]
    assert (limit, on_pro) == ("calls 5/hour per account", "plan pro: calls 1000/hour per account")
    assert "weights (input 2.5, cached 0.25, cache_write 2.5, output 10)" in cost
    assert report["quotas"]["spend"].endswith("records for 35d, with an alert below a balance of 1000000")
    assert [warning[:41] for warning in report["warnings"]] == ["one IP address cannot use up the plan pro"]
    assert cost in check(MODELS)


def test_actions_and_unidentified_callers_are_shown(check):
    report = check(EXISTING + '[routes."GET /own"]\non_unidentified = "refuse"', "--json")
    assert (report["warnings"], report["on_unidentified"], report["shadow"]) == ([], "pass", False)
    assert report["routes"]["GET /own"] == ["on_unidentified refuse"]
    assert report["routes"]["POST /login"][1].endswith("cleared by 200")
    assert report["actions"]["geocode"] == ["vendor 3/hour per action"]
    assert report["actions"]["summarise"][-1] == "plan pro: running 4 at a time per account"
    assert "on_unidentified pass" in check(EXISTING) and "SHADOW" not in check(EXISTING)


def test_shadow_mode_comes_first_and_names_what_is_still_enforced(check):
    assert check(f"shadow = true\n{EXISTING}").splitlines()[2].startswith("SHADOW MODE: no limit or quota is")
    policy = f'shadow = true\n{CHOOSES}cases.a.limits.real = {{ limit = "1/hour", shadow = false }}'
    assert "except those with shadow = false (real)." in check(policy)


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        (f"{TPM}{CHOOSES}cases.a.costs.tokens = 101", "POST /x, case a costs 101, which tpm"),
        (f"{TPM}{CHOOSES}costs.tokens = 60\ncases.a.costs.tokens = 60", "POST /x, case a costs 120"),
        (f"{TPM}{CHOOSES}costs.tokens = 101\ncases.a = {{}}", "POST /x costs 101"),
        (f"{TPM}actions.job.costs.tokens = 101", "action job costs 101, which tpm"),
        (
            f"{CENTS}{CHOOSES}"
            'cases.a.costs.cents = { settle = "openai", weights = { input = 1, output = 2 } }',
            "case a reserves 2000 by default",
        ),
        (
            f'{CENTS}{CHOOSES}cases.a.costs.cents = 1\ncases.b.limits.calls = "1/hour"',
            "POST /x, case b costs nothing in cents",
        ),
        (f'{CENTS}{WIDE}[routes."POST /v1/chat"]', "takes the place of /v1/*, and drops its cases."),
        (
            f'on_unidentified = "pass"\n{CENTS}{CHOOSES}cases.a.costs.cents = 1',
            "POST /x passes on unidentified",
        ),
        ('quotas.q = "5/day"\nroutes."GET /x" = { quotas = ["q"], on_unidentified = "pass" }', "pay none"),
        (GUARD + "clear_on = [200] }", "POST /login clears failures for a whole IP address"),
    ],
)
def test_a_warning_about_cases_actions_or_access(check, policy, words):
    (warning,) = check(policy, "--json")["warnings"]
    assert words in warning


@pytest.mark.parametrize(
    "policy",
    [
        f'quotas.q = "5/day"\n{CHOOSES}cases.a.quotas = ["q"]',
        f'quotas.q = "5/day"\n{CENTS}actions.job = {{ quotas = ["q"], costs.cents = 1 }}',
        f"{CENTS}{CHOOSES}cases.a.costs.cents = 1\ncases.free = {{}}",
        f'{CENTS}{CHOOSES}cases.a.costs.cents = 1\ncases.b = {{ scope = "x", costs.cents = 0 }}',
        f'{CENTS}{CHOOSES}costs.cents = 1\ncases.a.costs.cents = 1\ncases.b.scope = "x"',
        f"{CENTS}{CHOOSES}"
        'cases.a.costs.cents = { settle = "openai", weights = { input = 1, output = 0.5 } }',
        f'{CENTS}{WIDE}[routes."POST /v1/big"]\ncosts.cents = 5',
        f'{CENTS}routes."/*".costs.cents = 1\n{CHOOSES}cases.a.costs.cents = 2',
        f'on_unidentified = "pass"\n{CENTS}routes."GET /x" = {{ costs.cents = 1, scope = "read" }}',
        GUARD + 'clear_on = [200], per = ["origin", "body.email"] }',
    ],
)
def test_cases_actions_and_access_that_can_work_get_no_warning(check, policy):
    assert check(policy, "--json")["warnings"] == []


def counted_per(per, route="", limit=""):
    return f'[routes."POST /p/{{id}}"]\n{route}\nlimits.each = {{ limit = "5/hour", per = {per}{limit} }}'


@pytest.mark.parametrize(
    ("policy", "fix"),
    [
        (counted_per('["path.id"]'), 'per = ["account", "path.id"]'),
        (counted_per('["header.X-Team", "query.q"]'), 'per = ["account", "header.x-team", "query.q"]'),
        (counted_per('["body.to"]', limit=', lock_for = "1h"'), 'per = ["account", "body.to"]'),
        (CHOOSES + 'cases.a.limits.each = { concurrency = 1, per = ["query.q"] }', '["account", "query.q"]'),
        (CHOOSES + 'cases.a = {}\nlimits.each = { concurrency = 1, per = ["query.q"] }', '"query.q"]'),
    ],
)
def test_a_count_that_all_accounts_share_by_mistake_is_pointed_out(check, policy, fix):
    (warning,) = check(policy, "--json")["warnings"]
    assert "one account can spend another's" in warning and fix in warning and "shared_limits" in warning


@pytest.mark.parametrize(
    "policy",
    [
        *(counted_per(f'["path.id", "{who}"]') for who in ("account", "user", "api_key", "origin")),
        counted_per("[]"),
        counted_per('["path.id"]', route="public = true"),
        counted_per('["path.id"]', route='anonymous = "default"'),
        counted_per('["path.id"]', route='on_unidentified = "pass"'),
        counted_per('["body.email"]', limit=", counts = [401]"),
        'limits.each = { limit = "5/hour", per = ["path.id"] }\nroutes."POST /{id}".shared_limits = ["each"]',
    ],
)
def test_a_count_that_is_shared_on_purpose_or_not_at_all_gets_no_warning(check, policy):
    assert check(policy, "--json")["warnings"] == []
