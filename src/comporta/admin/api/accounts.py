"""The endpoints that list, create, change and delete accounts."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, structs

from comporta.admin.endpoint import EndpointGroup
from comporta.admin.inputs import (
    AccountEnvironmentQuery,
    AccountQuery,
    PageQuery,
    StrictInput,
    ZonedInstant,
    timestamp_of,
)
from comporta.admin.operator import Operator
from comporta.documents.accounts import AccountDocument, account_document, account_documents
from comporta.errors import AccountError
from comporta.gate import Gate

endpoints = EndpointGroup()

RateText = Annotated[str, Meta(description="COUNT/PERIOD", examples=["120/minute"])]


class AccountSearch(PageQuery):
    search: Annotated[str, Meta(description="A part of the name, whatever its letter case and accents.")] = ""
    order: Annotated[
        Literal["bytes", "natural"], Meta(description="`natural` is a person's order, and reads every name.")
    ] = "bytes"
    before: Annotated[str, Meta(description="In the natural order, the `previous` of the page after.")] = ""


class AccountChangeBody(StrictInput, kw_only=True):
    """The settings to change. A member that is left out stays as it is. Null removes an override or the plan.

    `overrides_end_at` says when the overrides in this body end. If the body has no overrides,
    `overrides_end_at` sets the end of all of the account's overrides that are in force.
    """

    plan: str | UnsetType | None = UNSET
    limit: RateText | UnsetType | None = UNSET
    limits: dict[str, RateText | None] | UnsetType = UNSET
    quotas: dict[str, RateText | None] | UnsetType = UNSET
    overrides_end_at: ZonedInstant | UnsetType | None = UNSET
    timezone: str | UnsetType | None = UNSET
    suspended: bool | UnsetType = UNSET
    billing_day: int | UnsetType = UNSET


class AccountEditBody(AccountChangeBody):
    """An override goes on top of those that its limit or quota has, and null removes them all.

    To replace or remove only one of them, give its `ends_at` as `replacing`. That is null if it has no end.
    """

    replacing: ZonedInstant | UnsetType | None = UNSET


class NewAccountBody(AccountChangeBody):
    """An account to create. Its plan is `default` unless you give another."""

    name: str


class ResetBody(StrictInput):
    """A reset always gives back what the account used of its request limits.

    If `quotas` is true, it also gives back what the account used of its quotas in their current periods.
    """

    quotas: bool = False


class AccountPage(Struct):
    """Send `next` as `after` to get the next page, and `previous` as `before` to get the previous one."""

    accounts: list[AccountDocument]
    next: str | None
    previous: str | None = None


class LookAlikeList(Struct):
    names: list[str]


@endpoints.route("GET /api/accounts")
def list_accounts(gate: Gate, query: AccountSearch) -> AccountPage:
    """List accounts in the order of their names."""
    # The natural order is the one that a person expects. Only that order can be paged backwards.
    is_natural = query.order == "natural"
    is_backwards = bool(query.before)
    if is_backwards and (query.after or not is_natural):
        raise AccountError("`before` goes with `order=natural`, and not with `after`.")
    # One account more than the limit is read, to learn whether there is another page in that direction.
    if is_natural:
        start = query.before or query.after
        accounts = gate.accounts.browse(query.search, start, limit=query.limit + 1, backwards=is_backwards)
    else:
        accounts = list(gate.accounts.find(query.search, query.after, query.limit + 1))
    has_more = len(accounts) > query.limit
    page = list(account_documents(gate.store, gate.policy, accounts[: query.limit]))
    if not page:
        return AccountPage(accounts=[], next=None)

    if is_backwards:
        # Going backwards, `browse` returns the last name first.
        page.reverse()
        # A next page exists, because the caller has just come from it.
        has_next = True
        has_previous = has_more
    else:
        has_next = has_more
        # A caller that sent `after` has come from an earlier page.
        has_previous = is_natural and bool(query.after)
    return AccountPage(
        accounts=page,
        next=page[-1].name if has_next else None,
        previous=page[0].name if has_previous else None,
    )


@endpoints.route("GET /api/accounts/look-alikes")
def list_look_alikes(gate: Gate, query: AccountQuery) -> LookAlikeList:
    """List the accounts whose names differ from `name` only in letter case, accents or spacing."""
    return LookAlikeList(gate.accounts.look_alikes(query.name))


@endpoints.route("POST /api/accounts", status=201)
def create_account(gate: Gate, operator: Operator, body: NewAccountBody) -> AccountDocument:
    """Create an account."""
    account = operator.using(gate.accounts).create(**_given_settings(body))
    return account_document(gate.store, gate.policy, account)


@endpoints.route("GET /api/account")
def get_account(gate: Gate, query: AccountQuery) -> AccountDocument:
    """Read an account."""
    return account_document(gate.store, gate.policy, gate.accounts.get(query.name))


@endpoints.route("PATCH /api/account")
def change_account(
    gate: Gate, operator: Operator, query: AccountQuery, body: AccountEditBody
) -> AccountDocument:
    """Change an account's plan, overrides, time zone or suspension."""
    settings = _given_settings(body)
    if not settings:
        raise AccountError("Say what to change, such as `plan`, `limit` or `suspended`.")
    account = operator.using(gate.accounts).set(query.name, **settings)
    return account_document(gate.store, gate.policy, account)


@endpoints.route("DELETE /api/account")
def delete_account(gate: Gate, operator: Operator, query: AccountQuery) -> AccountDocument:
    """Remove an account, its API keys, stored answers and idempotency keys. Its recorded use stays."""
    account = operator.using(gate.accounts).delete(query.name)
    return account_document(gate.store, gate.policy, account)


@endpoints.route("POST /api/account/restore")
def restore_account(gate: Gate, operator: Operator, query: AccountQuery) -> AccountDocument:
    """Bring a deleted account back, with its use and credits and with no API keys."""
    account = operator.using(gate.accounts).restore(query.name)
    return account_document(gate.store, gate.policy, account)


@endpoints.route("POST /api/account/reset")
def reset_account(
    gate: Gate, operator: Operator, query: AccountEnvironmentQuery, body: ResetBody
) -> AccountDocument:
    """Give back what an account has used."""
    accounts = operator.using(gate.accounts)
    accounts.reset(query.name, sandbox=query.is_sandbox, quotas=body.quotas)
    return get_account(gate, query)


def _given_settings(body: AccountChangeBody) -> dict[str, Any]:
    """Return the members that the caller sent, as keyword arguments for `gate.accounts`."""
    settings = {name: value for name, value in structs.asdict(body).items() if value is not UNSET}
    for name in settings.keys() & {"overrides_end_at", "replacing"}:
        settings[name] = timestamp_of(settings[name], name)
    return settings
