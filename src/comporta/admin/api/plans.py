"""The endpoint that describes the policy's plans."""

from typing import Annotated

from msgspec import Meta, Struct

from comporta.accounts.caller import Caller
from comporta.accounts.terms import principal_with_no_account
from comporta.admin.endpoint import EndpointGroup
from comporta.gate import Gate
from comporta.management.api_keys import policy_scopes
from comporta.management.credits import sold_quotas
from comporta.policy import Policy

endpoints = EndpointGroup()


class PlanDocument(Struct):
    """A plan, with the rate of each of its limits and quotas."""

    name: str
    limits: dict[str, str]
    quotas: dict[str, str]


class PlanList(Struct):
    """The policy's plans. `sandbox` says whether the policy accepts sandbox API keys."""

    plans: list[PlanDocument]
    scopes: list[str]
    sandbox: bool
    sold_quotas: Annotated[list[str], Meta(description="The quotas to which credits can be added.")]
    keeps_records: bool
    records_kept_for: Annotated[dict[str, int], Meta(description="Each quota's `keep_records`, in seconds.")]
    unrecorded_quotas: Annotated[list[str], Meta(description="The metered quotas with no `keep_records`.")]
    shadow: Annotated[bool, Meta(description="Whether the policy has `shadow = true` at its top.")]


@endpoints.route("GET /api/plans")
def list_plans(gate: Gate) -> PlanList:
    """List the policy's plans, and the scopes that its routes ask for."""
    policy = gate.policy
    return PlanList(
        plans=[_plan_document(policy, name) for name in policy.plans],
        scopes=policy_scopes(policy),
        sandbox=policy.sandbox is not None,
        sold_quotas=sold_quotas(policy),
        keeps_records=policy.keeps_records,
        records_kept_for={
            name: each.keep_records for name, each in policy.quotas.items() if each.keep_records
        },
        unrecorded_quotas=[
            name for name, each in policy.quotas.items() if each.unit and not each.keep_records
        ],
        shadow=policy.shadow,
    )


def _plan_document(policy: Policy, plan_name: str) -> PlanDocument:
    """Describe a plan by what a new account on it would get."""
    newcomer = principal_with_no_account(policy, Caller("", plan_name))
    return PlanDocument(
        name=newcomer.plan.name,
        limits={limit.name: str(limit) for limit in newcomer.limits},
        quotas={name: str(newcomer.quota(name)) for name in policy.quotas},
    )
