"""`comporta explain`."""

import json

import pytest

from comporta import Gate
from comporta.cli import main
from tests.support.described import LLM, SAAS

POLICY = """
[plans.pro]
limit = "600/minute"
limits.daily = { limit = { live = "9000/day", sandbox = "7/day" } }
quotas.reports = "500/day"
[sandbox]
divide_by = 10
[quotas]
reports = "50/day"
rejections = { limit = "20/day", counts = ["bad_file"] }
[routes."GET /live"]
exempt = true
[routes."POST /login"]
public = true
limits.attempts = "50/minute"
[routes."POST /v1/reports/{id}"]
scope = "write"
quotas = ["reports", "rejections"]
cost = 2
limits.each = { limit = "30/hour", per = ["account", "path.id"] }
idempotency = "required"
max_body = { live = "4MB", sandbox = "1MB" }
zip = { max_files = 9 }
"""
REPORT = "POST /v1/reports/7"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "comporta.toml").write_text(POLICY)
    return tmp_path / "comporta.toml"


@pytest.fixture
def accounts(file):
    with Gate.from_file(file, reload=False) as gate:
        gate.accounts.create("acme")
        yield gate.accounts


@pytest.fixture
def explain(file, accounts, capsys):
    def run(*words, account="acme"):
        main(["explain", "--policy", str(file), *filter(None, [account]), *words])
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in words else output

    return run


@pytest.fixture
def rules(explain):
    """Each rule's words and its source, under the rule's name. A rule with no name is under its kind."""

    def run(*words, **options):
        return {
            rule["name"] or rule["kind"]: tuple(filter(None, list(rule.values())[2:]))
            for rule in explain(*words, "--json", **options)["rules"]
        }

    return run


def test_every_rule_in_the_order_of_checks(rules):
    assert list(rules(REPORT).items()) == [
        ("origin", ("1200/minute per address", "default")),
        ("access", ("needs an API key", "default")),
        ("write", ("must be on the API key", "policy")),
        ("default", ("60/minute per account", "default")),
        ("each", ("30/hour per account and path.id, cost 2", "policy")),
        ("idempotency", ("idempotency key required", "policy")),
        ("reports", ("50/day, cost 2", "policy")),
        ("rejections", ("20/day, counting bad_file", "policy")),
        ("max_body", ("body 4,000,000 bytes", "policy")),
        ("zip.max_files", ("ZIP 9 files", "policy")),
        ("zip.max_expanded", ("ZIP 2,000,000,000 bytes expanded", "default")),
    ]


def test_a_plan_and_then_an_override(rules, accounts):
    accounts.set("acme", plan="pro")
    found = rules(REPORT)
    assert found["default"] == ("600/minute per account", "plan", "pro")
    assert found["reports"] == ("500/day, cost 2", "plan", "pro")
    accounts.set("acme", limit="90/minute", quotas={"reports": "70/month"}, overrides_end_at=4102444800)
    found, until = rules(REPORT), "until 2100-01-01T00:00:00+00:00"
    assert found["default"] == ("90/minute per account", "override", until)
    assert found["reports"] == ("70/month, cost 2", "override", until)
    assert found["daily"] == ("9000/day per account", "plan", "pro")


def test_the_sandbox_divides_or_states_its_numbers(rules, accounts):
    accounts.set("acme", plan="pro", limit="95/minute")
    found = rules(REPORT, "--sandbox")
    assert found["default"] == ("9/minute per account", "override", "95 divided by 10 for the sandbox")
    assert found["daily"] == ("7/day per account", "plan", "pro", "stated for the sandbox")
    assert found["reports"] == ("50/day, cost 2", "plan", "pro", "500 divided by 10 for the sandbox")
    assert found["max_body"] == ("body 1,000,000 bytes", "policy", "stated for the sandbox")
    assert found["origin"] == ("1200/minute per address", "default")


def test_public_exempt_and_unlisted_paths(rules, explain):
    assert rules("POST /login", "--sandbox") == {
        "origin": ("1200/minute per address", "default"),
        "access": ("public", "policy"),
        "attempts": ("50/minute per origin", "policy"),
    }
    assert rules("HEAD /live") == {"access": ("exempt from every check", "policy")}
    assert list(rules("GET /other")) == ["origin", "access", "default"]
    assert explain("GET /other", "--json")["route"] is None
    assert explain("--json", "GET /other")["account"] == "acme"


@pytest.mark.parametrize(
    "line", ["post /V1//reports/7/?x=1", "POST /v1/%72eports/7", "POST /v1/reports/{id}"]
)
def test_any_spelling_finds_the_route(explain, line):
    assert explain(line, "--json")["route"] == "POST /v1/reports/{id}"


def test_the_table_and_its_notes(explain, accounts, file):
    accounts.set("acme", plan="pro", suspended=True)
    file.write_text('plans.default = "30/minute"\nsandbox.divide_by = 10')
    assert explain("GET /x", "--sandbox").splitlines() == [
        "acme: plan default, sandbox, UTC",
        "GET /x matches no route of the policy.",
        "",
        "KIND    NAME     RULE                     FROM",
        "origin  origin   1200/minute per address  default",
        "access  -        needs an API key         default",
        "limit   default  3/minute per account     plan default, 30 divided by 10 for the sandbox",
        "",
        "The account is suspended, so this request gets 403.",
        "",
        "The account's plan pro is gone from the policy, so it has the default plan.",
    ]


@pytest.mark.parametrize(
    ("words", "account", "message"),
    [
        (["/v1/reports"], "acme", "a method and a path"),
        (["GET reports"], "acme", "a method and a path"),
        (["POST /LOGIN"], "acme", "gets 400"),
        ([REPORT], None, "gets 401 with no credentials"),
        ([REPORT], "nobody", "There is no account 'nobody'"),
    ],
)
def test_bad_input_says_what_is_wrong(explain, words, account, message):
    with pytest.raises(SystemExit, match=message):
        explain(*words, account=account)


def test_the_sandbox_needs_its_table(explain, file):
    file.write_text("")
    with pytest.raises(SystemExit, match="no \\[sandbox\\] table"):
        explain(REPORT, "--sandbox")


def test_units_credits_and_an_accounts_own_values(rules, explain, file):
    file.write_text(LLM)
    assert explain("POST /images", "--json")["notes"] == [
        "This request gets 403: This plan does not include images."
    ]
    with Gate.from_file(file, reload=False) as gate:
        gate.credits.add("acme", "images", 5)
        assert explain("POST /images", "--json")["notes"] == []
        assert rules("POST /images")["images"] == ("5 left of 5", "account")
        gate.accounts.set("acme", plan="pro", limits={"tpm": "50000/minute"}, billing_day=17)
    found = [tuple(rule.values())[:5] for rule in explain("POST /embed", "--json")["rules"]]
    assert found[3:] == [
        ("limit", "tpm", "50000 tokens/minute per account", "override", ""),
        ("idempotency", "", "idempotency key optional", "default", ""),
        ("quota", "tokens", "20000 tokens/month, overage 5000", "plan", "pro"),
        ("cost", "tokens", "reserves 100, settled by response.usage.total", "policy", ""),
        ("size", "spool.per_account", "body 2,000,000,000 bytes", "default", ""),
    ]
    assert rules("POST /chat")["models"] == ("http://models.internal", "policy")
    assert "tpm" not in rules("POST /images")
    assert explain("GET /x").startswith("acme: plan pro, live, UTC, billing day 17")


def test_a_plans_own_values_on_a_route(rules, file):
    file.write_text(SAAS)
    assert rules("POST /imports")["each"] == ("2/hour per account", "policy")
    with Gate.from_file(file, reload=False, serving=False) as gate:
        gate.accounts.set("acme", plan="team")
    found = rules("POST /imports")
    assert found["each"] == ("8/hour per account", "plan", "team")
    assert found["max_body"] == ("body 100,000,000 bytes", "plan", "team")
    assert found["each_user"] == ("20/hour per user, if the caller names one", "plan", "team")
    assert found["calls"] == ("100000/month, on all routes", "policy")


def test_a_caller_with_no_credentials(rules, file):
    file.write_text(SAAS)
    found = rules("GET /search", account=None)
    assert list(found) == ["origin", "access", "default", "terms", "outage"]
    assert found["default"] == ("3/hour per origin", "plan", "visitor")
    assert "counting 401, then locked for 2h" in rules("POST /login", account=None)["failures"][0]


def test_a_method_in_the_query_brings_its_rules(explain, file):
    file.write_text('routes."DELETE /items/{id}".scope = "delete"')
    assert explain("POST /items/1?_method=DELETE", "--json")["route"] == "DELETE /items/{id}"


def test_an_account_that_identify_may_have_named_is_not_said_to_need_an_api_key(file, rules):
    with Gate.from_file(file, reload=False, identify=lambda headers: "globex") as gate:
        gate.record_rejection("globex", "bad_file")
    explained = rules(REPORT, account="globex")
    assert explained["access"][0] == "needs what `identify` accepts (an API key, if you have no `identify`)"
    assert explained["write"][0] == "must be among the caller's scopes"
