"""What a prepaid account is told when its credits do not cover a request."""

import pytest

from comporta import Refused
from comporta.client import read_error
from comporta.describe.page import as_markdown
from comporta.dialects.writing import DIALECTS

POLICY = """
quotas.spend = { limit = "0/month", unit = "cents" }
quotas.images = "0/month"
routes."POST /sized".costs.cents.reserve = { field = "n", default = 1 }
routes."POST /fixed".costs.cents = 2000
routes."POST /images".quotas = ["images"]
"""
EMPTY = (403, "not_in_plan", "The balance of spend is empty. Add credits to continue.")


def told(api, line="POST /sized", reserve=1):
    answer = api.call(line, json={"n": reserve})
    assert "retry-after" not in answer.headers
    return read_error(answer)[:3]


def too_low(cost, left):
    message = f"This request needs {cost} and the balance of spend covers at most {left}."
    return 422, "cost_exceeds_allowance", f"{message} Add credits, or ask for less."


def test_a_balance_is_stated_as_it_is(make_api, store_url):
    api = make_api(POLICY, "asgi", store_url)
    assert told(api) == EMPTY  # It has never had a credit.
    api.gate.credits.add("acme", "spend", 1000)
    api.gate.spend("acme", "cents", 700)
    for reserve in (750, 1200, 10**12):  # Only the first is less than the credit was.
        assert told(api, reserve=reserve) == too_low(reserve, 300)
    assert told(api, "POST /fixed") == too_low(2000, 300)
    assert api.call("POST /sized", json={"n": 300}).status_code == 200
    assert told(api) == told(api, "POST /fixed") == EMPTY
    api.gate.spend("acme", "cents", 50)
    assert told(api) == EMPTY  # It is overdrawn.
    api.clock.advance(40 * 86400)
    assert told(api) == EMPTY
    assert api.reserved("spend") == 0


def test_a_reservation_above_an_untouched_balance_is_refused_and_holds_nothing(make_api, store_url):
    api = make_api(POLICY, "asgi", store_url)
    api.gate.credits.add("acme", "spend", 1000)
    for reserve in (1001, 10**15 - 1, 2**53, 2**63, 10**30):
        assert told(api, reserve=reserve) == too_low(reserve, 1000)
    assert told(api, "POST /fixed") == too_low(2000, 1000)
    assert api.call("POST /sized", json={"n": 1000}).status_code == 200


def test_a_feature_that_the_plan_lacks_is_no_balance_until_it_has_credits(make_api):
    api = make_api(POLICY)
    assert told(api, "POST /images") == (403, "not_in_plan", "This plan does not include images.")
    api.gate.credits.add("acme", "images", 1)
    assert api.call("POST /images").status_code == 200
    assert told(api, "POST /images")[2].startswith("The balance of images is empty.")


@pytest.mark.parametrize(
    ("dialect", "code", "message"),
    [
        ("x-ratelimit", "NOT_IN_PLAN", EMPTY[2]),
        ("ietf-pt-br", "fora_do_plano", "O saldo de spend está esgotado. Adicione créditos para continuar."),
    ],
)
def test_an_empty_balance_says_so_in_each_dialect(make_api, dialect, code, message):
    assert told(make_api(f'dialect = "{dialect}"\n{POLICY}')) == (403, code, message)


def test_rewording_the_cause_wins_over_rewording_its_code(make_api):
    errors = '[errors]\nnot_in_plan = { code = "pay", message = "No." }\nbalance_empty.message = "Top up."'
    api = make_api(POLICY + errors)
    assert (told(api), told(api, "POST /images")) == ((403, "pay", "Top up."), (403, "pay", "No."))


NOT_IN_SANDBOX = {
    "en": "The sandbox does not include {}.",
    "pt": "O sandbox não inclui {}.",
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_sandbox_caller_is_not_told_to_add_credits(make_api, dialect):
    api = make_api(f'dialect = "{dialect}"\nsandbox = {{}}\n{POLICY}')
    api.gate.credits.add("acme", "spend", 5000)
    assert api.call("POST /fixed").status_code == 200
    api.secret = api.gate.keys.create("acme", sandbox=True).secret
    wording = api.gate.policy.dialect.wordings["not_in_plan"]
    message = NOT_IN_SANDBOX[api.gate.policy.dialect.language]
    for line, quota in (("POST /sized", "spend"), ("POST /fixed", "spend"), ("POST /images", "images")):
        assert told(api, line) == (403, wording.code, message.format(quota))
    assert message.format("spend") in as_markdown(api.gate.policy)


def test_nor_is_a_sandbox_job_on_a_plan_that_pays_as_it_goes(make_api):
    policy = """
    sandbox = {}
    quotas.spend = { limit = "0/month", unit = "cents", overage = "unlimited" }
    actions.job.costs.cents = 5
    """
    with pytest.raises(Refused) as refused, make_api(policy).gate.action("job", "acme", sandbox=True):
        pass
    assert refused.value.message == NOT_IN_SANDBOX["en"].format("spend")


NOT_FOR_ANONYMOUS = {
    "en": "A caller with no credentials cannot use spend.",
    "pt": "Não é possível usar spend sem credenciais.",
}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("overage", ["", ', overage = "unlimited"'])
def test_nor_is_an_anonymous_caller(make_api, dialect, overage):
    policy = POLICY.replace('unit = "cents"', f'unit = "cents"{overage}')
    policy += 'routes."POST /sized".anonymous = "default"\nroutes."POST /fixed".anonymous = "default"'
    api = make_api(f'dialect = "{dialect}"\n{policy}')
    api.secret = None
    spelling = api.gate.policy.dialect
    message = NOT_FOR_ANONYMOUS[spelling.language]
    assert told(api) == told(api, "POST /fixed") == (403, spelling.wordings["not_in_plan"].code, message)
    assert message in as_markdown(api.gate.policy)
