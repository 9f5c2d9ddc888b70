"""The endpoints that show how much accounts have used of their limits and quotas."""

from datetime import date
from typing import Annotated, Literal

from msgspec import Meta, Struct

from comporta.accounts.caller import Caller
from comporta.accounts.loading import books_of, read_stored
from comporta.accounts.principals import Principal
from comporta.accounts.terms import principal_with_no_account
from comporta.admin.endpoint import EndpointGroup
from comporta.admin.inputs import AccountEnvironmentQuery, StrictInput, queried_principal
from comporta.billing.months import read_daily_use
from comporta.billing.standing import read_standing
from comporta.describe.other_limits import read_other_limits
from comporta.engine.usage import account_limits, read_limits
from comporta.engine.usage import read_usage as read_quota_usage
from comporta.errors import NotFound
from comporta.gate import Gate
from comporta.management.accounts import with_last_stated
from comporta.management.resets import given_back
from comporta.monitoring.nearest import read_candidates
from comporta.policy.calendar import DAY, days_between
from comporta.policy.values import UNLIMITED
from comporta.stores.flows import read_together, run
from comporta.stores.stored_names import DELETED_ACCOUNTS

endpoints = EndpointGroup()

# An account is near its limits once it has used this share of any limit or quota.
_NEAR_SHARE = 0.5


class UsageQuery(AccountEnvironmentQuery):
    days: Annotated[int, Meta(ge=1, le=400, description="How many days of use, up to today.")] = 30


class NearestQuery(StrictInput):
    limit: Annotated[int, Meta(ge=1, le=100)] = 10


class QuotaParts(Struct):
    """What has paid for a quota's use in its present period, and how much each part allows.

    `included` is the plan's amount, with whatever an operator has given back. It is 0 if the plan does not
    include the quota. `included` and `overage_allowed` are null if they are unlimited.
    """

    included: int | None
    included_used: int
    credits_used: int
    overage_allowed: int | None
    overage_used: int


class AllowanceDocument(Struct):
    """One limit or quota of an account, and how much of it the account has used.

    `capacity` is all that the account may use in this period. For a quota, that is the plan's amount, its
    credits, the overage that the plan allows, and whatever an operator has given back by resetting it.
    `remaining` is null if the limit or quota is unlimited. Only a quota has `parts`.
    `credits` is the balance, which is below zero if the account owes. `low_balance` is the policy's setting.
    """

    name: str
    kind: Literal["limit", "quota"]
    rate: str
    capacity: int
    used: int
    reset_after: int
    remaining: int | None
    unit: str | None
    credits: int | None = None
    overage: int | None = None
    parts: QuotaParts | None = None
    low_balance: int | None = None


class UsageDocument(Struct):
    """What an account has used. `days` has each quota's count for each day in the account's time zone."""

    account: str
    environment: str
    timezone: str
    allowances: list[AllowanceDocument]
    days: dict[str, dict[date, int]]


class OtherLimitDocument(Struct):
    """A limit that applies to an account, but that `GET /api/account/usage` does not list.

    If `routes` is empty, the limit applies to every route. The action `summarise` is listed as the route
    `action summarise`. If only some cases of a route have the limit, `cases` has their names under the route.

    If `per` is not empty, the limit keeps many counts, such as one for each user, and so `used` is null.
    If `for_everybody` is true, all accounts share one count, and `used` is what they have used together.
    """

    name: str
    rate: str
    routes: list[str]
    cases: dict[str, list[str]]
    per: list[str]
    for_everybody: bool
    unit: str | None
    unlimited: bool
    capacity: int
    used: int | None


class OtherLimitList(Struct):
    limits: list[OtherLimitDocument]


class NearAccountDocument(Struct):
    """An account, with the limit or quota of which it has used the largest share.

    `stored` is true if an API key identified the account, and false if the application or a token named it.
    """

    account: str
    plan: str
    environment: str
    stored: bool
    allowance: AllowanceDocument


class NearAccountList(Struct):
    accounts: list[NearAccountDocument]


@endpoints.route("GET /api/account/usage")
def read_usage(gate: Gate, query: UsageQuery) -> UsageDocument:
    """Read what an account has used of its limits and quotas, now and on each day."""
    principal = queried_principal(gate, query)
    days = _read_days(gate, principal, query.days)
    allowances = _read_allowances(gate, principal)
    _add_parts(gate, principal, allowances)
    return UsageDocument(
        account=principal.caller.account,
        environment=query.environment,
        timezone=str(principal.zone),
        allowances=allowances,
        days=days,
    )


@endpoints.route("GET /api/account/limits")
def list_other_limits(gate: Gate, query: AccountEnvironmentQuery) -> OtherLimitList:
    """List the limits that `GET /api/account/usage` leaves out.

    Those are the limits of routes, cases and actions, and the plan's limits that have a `per`.
    """
    principal = queried_principal(gate, query)
    readings = run(read_other_limits(principal, gate.store.now()), gate.store)
    documents = [
        OtherLimitDocument(
            name=limit.name,
            rate=str(limit),
            routes=list(places),
            cases={route: cases for route, cases in places.items() if cases},
            per=per,
            for_everybody=for_everybody,
            unit=limit.unit,
            unlimited=limit.unlimited,
            capacity=limit.capacity,
            used=limit.capacity - reading.remaining if reading else None,
        )
        for limit, places, per, for_everybody, reading in readings
    ]
    return OtherLimitList(documents)


@endpoints.route("GET /api/nearest")
def list_nearest(gate: Gate, query: NearestQuery) -> NearAccountList:
    """List the accounts that have used half or more of a limit or a quota, fullest first."""
    near_accounts = []
    principals = {}
    # The workers' reports only say where to look. They may be old, so each account's use is read again.
    for caller in _callers_seen_near_a_limit(gate):
        principal = _current_principal(gate, caller)
        # The account has been deleted since it was reported.
        if principal is None:
            continue
        fullest = max(_read_allowances(gate, principal), key=_used_share)
        if _used_share(fullest) >= _NEAR_SHARE:
            principals[caller.account, caller.environment] = principal
            near_accounts.append(
                NearAccountDocument(
                    account=caller.account,
                    plan=principal.plan.name,
                    environment=caller.environment,
                    stored=caller.api_key_id is not None,
                    allowance=fullest,
                )
            )
    near_accounts.sort(key=lambda near: (-_used_share(near.allowance), near.account))
    nearest = near_accounts[: query.limit]
    for near in nearest:
        _add_parts(gate, principals[near.account, near.environment], [near.allowance])
    return NearAccountList(nearest)


def _callers_seen_near_a_limit(gate: Gate) -> list[Caller]:
    """Return the callers that workers have reported as near a limit: one for each account and environment."""
    # This process may have reports that it has not yet written to the store.
    gate.monitor.flush()
    _tag, candidates = read_candidates(gate.store)
    callers = [candidate.caller for candidate in candidates.values()]
    by_account = {(caller.account, caller.sandbox): caller for caller in callers}
    return list(by_account.values())


def _current_principal(gate: Gate, seen: Caller) -> Principal | None:
    """Return the present terms of a caller that a worker saw earlier, or None if its account was deleted.

    `seen` may be days old. So the plan and overrides are read from the store, and the old ones in `seen`
    are never written back to the account.
    """
    try:
        account = gate.accounts.get(seen.account)
    except NotFound:
        # The account was either deleted or never stored. An API key always belongs to a stored account,
        # so if the caller had an API key, the account was deleted. For any other caller, we look for the
        # record that a deletion leaves in the store.
        was_deleted = seen.api_key_id or gate.store.values([DELETED_ACCOUNTS + seen.account])
        return None if was_deleted else principal_with_no_account(gate.policy, seen)
    # `last_stated` is the plan and the overrides that the application last stated for this account.
    _, last_stated = next(with_last_stated(gate.store, [account]))
    # A request with an API key states no plan, and so gets the account's. Any other gets the stated plan.
    plan = "" if seen.api_key_id else last_stated.plan_of_requests
    caller = Caller(
        seen.account,
        plan,
        limit=last_stated.overrides.limit,
        quotas=last_stated.overrides.quotas,
        api_key_id=seen.api_key_id,
    )
    return run(gate.principal(caller, seen.sandbox), gate.store)


def _used_share(allowance: AllowanceDocument) -> float:
    return allowance.used / max(allowance.capacity, 1)


def _read_days(gate: Gate, principal: Principal, day_count: int) -> dict[str, dict[date, int]]:
    """Return each quota's use on each of the last `day_count` days, with 0 for a day without use."""
    today = principal.entitlements.calendar.date_at(gate.store.now())
    first_day = today - (day_count - 1) * DAY
    zeros = dict.fromkeys(days_between(first_day, today + DAY), 0)
    # A book says where one quota's use is stored. Reading daily use needs no ledgers, so none are passed.
    books = books_of(principal, {})
    daily_uses = run(read_together([read_daily_use(book, first_day, today) for book in books]), gate.store)
    return {book.quota: zeros | dict(daily_use) for book, daily_use in zip(books, daily_uses, strict=True)}


def _add_parts(gate: Gate, principal: Principal, allowances: list[AllowanceDocument]) -> None:
    """Give each quota among `allowances` its credits, its overage and its parts, which come from its bill."""
    quotas = {each.name: each for each in allowances if each.kind == "quota"}
    if not quotas:
        return
    stored = run(read_stored(principal.caller.account), gate.store)
    _, ledgers = stored.ledgers(principal.caller.sandbox)
    books = [book for book in books_of(principal, ledgers) if book.quota in quotas]
    now = gate.store.now()
    for usage in run(read_quota_usage(principal, now, stored), gate.store).quotas:
        if usage.name in quotas:
            quotas[usage.name].credits = usage.credits
            quotas[usage.name].overage = usage.overage
    for standing in run(read_together([read_standing(book, now) for book in books]), gate.store):
        quota, allowance = principal.quota(standing.book.quota), quotas[standing.book.quota]
        period = quota.rate.span.unit
        bill = standing.bills()[-1]
        paid = bill.day if period == "day" else bill.month
        allowance.parts = QuotaParts(
            included=None if quota.count == UNLIMITED else quota.count + given_back(standing, period),
            included_used=paid.included,
            credits_used=paid.credits,
            overage_allowed=None if quota.overage == UNLIMITED else quota.overage,
            overage_used=paid.overage,
        )


def _read_allowances(gate: Gate, principal: Principal) -> list[AllowanceDocument]:
    """Read the account's own limits and its quotas, without counting a request against them."""
    now = gate.store.now()
    limits = [*account_limits(principal), *principal.entitlements.quotas.values()]
    allowances = []
    for reading in run(read_limits(principal, limits, now), gate.store):
        limit = reading.limit
        # A quota's reading has its own count of use. A request limit's only says what remains.
        used = reading.used if limit.is_quota else limit.capacity - reading.remaining
        allowances.append(
            AllowanceDocument(
                name=limit.name,
                kind="quota" if limit.is_quota else "limit",
                rate=str(limit),
                capacity=limit.capacity,
                used=used,
                reset_after=reading.resets_at - int(now),
                remaining=None if limit.unlimited else reading.remaining,
                unit=limit.unit,
                low_balance=limit.low_balance,
            )
        )
    return allowances
