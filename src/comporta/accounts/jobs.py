"""Reads the account of a *job*, which is work outside a request: an action, `gate.spend` or a command."""

from dataclasses import replace
from typing import NamedTuple

from comporta.accounts import loading, stated
from comporta.accounts.caller import Caller
from comporta.accounts.loading import StoredAccount
from comporta.accounts.model import ApiKey
from comporta.accounts.principals import Principal
from comporta.accounts.spellings import spellings
from comporta.accounts.terms import new_account, other_terms_today, principal_for
from comporta.billing.bill import Terms
from comporta.errors import NotFound
from comporta.policy import Policy
from comporta.stores.flows import StoreFlow
from comporta.stores.operations import Put


class JobCaller(NamedTuple):
    """For whom a job runs, as the application has named it."""

    caller: Caller
    is_bare_name: bool  # The application gave a name and no `Caller`, so a person may have typed it.
    must_be_stored: bool  # If it is false, the account may be one that only the application knows.


def job_caller(account: str | Caller, sandbox: bool, has_own_accounts: bool) -> JobCaller:
    """`has_own_accounts` says whether the application keeps accounts that the store may lack."""
    caller = account if isinstance(account, Caller) else Caller(account)
    is_bare_name = caller is not account
    # An API key always belongs to a stored account.
    must_be_stored = bool(caller.api_key_id) or (is_bare_name and not has_own_accounts)
    return JobCaller(replace(caller, sandbox=True) if sandbox else caller, is_bare_name, must_be_stored)


class Job(NamedTuple):
    """An account, as it was just read for one job."""

    caller: Caller  # only what the job stated, whereas `principal.caller` is complete
    stored: StoredAccount
    principal: Principal
    other_terms: list[tuple[str, Terms]]  # each quota's terms under any other plan that the account had today
    now: float
    api_key: ApiKey | None  # the stored API key that the job's caller names


def read_job(policy: Policy, named: JobCaller, creating: bool, now: float) -> StoreFlow[Job]:
    """Reads the account. With `creating`, an account that only the application knows is stored too."""
    caller = named.caller
    for name in spellings(caller.account) if named.is_bare_name else [caller.account]:
        stored, api_key = yield from loading.read_with_api_key(name, caller.api_key_id)
        if record := stored.account:
            caller = replace(caller, account=name)
            break
    else:
        if named.must_be_stored:
            raise NotFound(
                f"There is no account {caller.account!r}. For one that your app keeps, pass a Caller."
            )
        if creating:
            stored, record = yield from loading.read_or_create(policy, caller, "job", now)
        else:
            record = new_account(policy, caller, now)
    principal = principal_for(policy, record, stored.last, caller, "job", now).through(api_key)
    other_terms = other_terms_today(principal, record, stored.last, caller, "job", now)
    return Job(caller, stored, principal, other_terms, now, api_key)


def stating_plan_of(job: Job) -> list[Put]:
    """The operations that record the plan that a job states, if the account has no better source.

    They are empty if an operator or a request has given the account a plan, or if nothing is new.
    """
    caller, account = job.caller, job.stored.account
    last = job.stored.last  # what was last stated about the account
    if not caller.plan or caller.api_key_id or caller.sandbox:
        return []
    if account is None or account.plan or last.plan_of_requests:
        return []
    stated_now = loading.as_stated_by(job.principal.policy, caller, "job")
    return [] if stated_now == last else stated.stating(account.name, stated_now)
