"""Who is calling, and what the policy and their account entitle them to."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import date, tzinfo
from functools import lru_cache
from math import inf

from msgspec import Struct, structs

from comporta.clock import Calendar
from comporta.engine.identity import records
from comporta.engine.identity.records import Account, ApiKey, Stated
from comporta.operations import Advance
from comporta.policy import Policy, values
from comporta.policy.limits import Limit, divided
from comporta.policy.plans import Plan

Pairs = tuple[tuple[str, str], ...]

MAX_ACCOUNT_NAME = 200
MAX_OTHER_NAME = 255  # of a user or a plan. OpenID Connect allows this much in `sub`.


@dataclass(frozen=True, slots=True)
class Caller:
    """What a handler learns from `caller_of`, and what `identify` may return."""

    account: str
    plan: str = ""  # left out, it becomes "default"
    scopes: Collection[str] = ()
    sandbox: bool = False
    api_key_id: str | None = None
    limit: str | None = None  # overrides the plan's, as in "120/minute"
    quotas: Mapping[str, str] | None = None
    timezone: str | None = None
    user: str | None = None  # within the account
    # Outside a request it says nothing of its account's terms, so the recorded ones hold.
    _only_names_account: bool = field(default=False, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not self.plan:
            object.__setattr__(self, "plan", "default")
            object.__setattr__(self, "_only_names_account", not (self.limit or self.quotas or self.timezone))
        if not isinstance(scopes := self.scopes, tuple | list | set | frozenset):
            # `in` would match a part of a text, or run a query set on the event loop.
            names = scopes.split() if isinstance(scopes, str) else scopes or ()
            object.__setattr__(self, "scopes", tuple(names))
        if self.user == "":  # or all who have no user would be one user, and share stored answers
            object.__setattr__(self, "user", None)
        elif self.user is not None and type(self.user) is not str:  # such as a database's number or UUID
            object.__setattr__(self, "user", str(self.user))
        if self.account is not None and type(self.account) is not str:
            object.__setattr__(self, "account", str(self.account))
        if type(self.sandbox) is not bool:
            object.__setattr__(self, "sandbox", bool(self.sandbox))

    @property
    def environment(self) -> str:
        return "sandbox" if self.sandbox else "live"


def too_long_in(caller: Caller) -> str | None:
    """Says which of a caller's names is too long to keep, if one is."""
    if len(caller.account) > MAX_ACCOUNT_NAME:
        return f"its account has more than {MAX_ACCOUNT_NAME} characters"
    if caller.user and len(caller.user) > MAX_OTHER_NAME:
        return f"its user has more than {MAX_OTHER_NAME} characters"
    if len(str(caller.plan)) > MAX_OTHER_NAME:
        return f"its plan has more than {MAX_OTHER_NAME} characters"
    return None


def as_admitted(caller: Caller) -> Caller:
    """A job may keep it for long, and must not bring back the terms of that request."""
    object.__setattr__(caller, "_only_names_account", True)
    return caller


@dataclass(frozen=True, slots=True, eq=False)
class Entitlements:
    """All that decides a caller's allowances. Accounts that are alike share one, and so their route plans."""

    policy: Policy
    plan: Plan
    sandbox: bool
    calendar: Calendar
    limits: tuple[Limit, ...]  # the first is the account's limit
    quotas: Mapping[str, Limit]
    own_limits: Mapping[str, str]  # the account's own values, by name
    own_quotas: Mapping[str, str]
    anonymous: bool = False

    def with_own_value(self, limit: Limit) -> Limit:
        quota = limit.algorithm == "quota"
        text = (self.own_quotas if quota else self.own_limits).get(limit.name)
        if text is None:
            return limit
        rate = values.calendar_rate(text) if quota else values.rate(text)
        return limit.overridden(divided(rate, self.policy.divide_by if self.sandbox else 1))


@lru_cache(maxsize=4096)
def entitlements_of(
    policy: Policy,
    plan: Plan,
    sandbox: bool,
    calendar: Calendar,
    own_limits: Pairs = (),
    own_quotas: Pairs = (),
) -> Entitlements:
    bare = Entitlements(policy, plan, sandbox, calendar, (), {}, dict(own_limits), dict(own_quotas))
    quotas = {name: plan.quotas.get(name, both)[sandbox] for name, both in policy.quotas.items()}
    return replace(
        bare,
        limits=tuple(map(bare.with_own_value, plan.limits[sandbox])),
        quotas={name: bare.with_own_value(quota) for name, quota in quotas.items()},
    )


@lru_cache(maxsize=4096)
def with_extras(entitlements: Entitlements, extras: tuple[tuple[str, int], ...]) -> Entitlements:
    """The same, with what credits, overage and resets add to some quotas in this period."""
    raised = {name: replace(entitlements.quotas[name], extra=extra) for name, extra in extras}
    return replace(entitlements, quotas={**entitlements.quotas, **raised})


def on_plan(entitlements: Entitlements, policy: Policy, name: str) -> Entitlements:
    """Another plan's, with the account's own values and credits."""
    if entitlements.plan is (plan := policy.plan(name)):
        return entitlements
    own = tuple(entitlements.own_limits.items()), tuple(entitlements.own_quotas.items())
    moved = entitlements_of(policy, plan, entitlements.sandbox, entitlements.calendar, *own)
    credits = {name: max(each.extra - each.overage, 0) for name, each in entitlements.quotas.items()}
    return with_extras(
        moved, tuple((name, each.extra + credits.get(name, 0)) for name, each in moved.quotas.items())
    )


@lru_cache(maxsize=256)
def anonymous_entitlements(policy: Policy, plan: str) -> Entitlements:
    named = entitlements_of(policy, policy.plan(plan), False, policy.calendar)
    limits = replace(named.limits[0], cause="origin_limit"), *named.limits[1:]
    unbilled = {name: replace(each, overage=0, extra=0) for name, each in named.quotas.items()}
    return replace(named, limits=limits, quotas=unbilled, anonymous=True)


class Principal(Struct, frozen=True, gc=False):
    caller: Caller
    entitlements: Entitlements
    subject: str  # the start of the names of its counters
    suspended: bool = False
    until: float = inf  # when the API key, an override or a credit ends
    guard: Advance | None = None  # fails once the account has changed in the store
    identified_by: Collection[bytes] = ()  # the headers that `identify` read
    expires_at: float = inf  # when its credentials do

    @property
    def policy(self) -> Policy:
        return self.entitlements.policy

    @property
    def plan(self) -> Plan:
        return self.entitlements.plan

    @property
    def zone(self) -> tzinfo:
        return self.entitlements.calendar.zone

    @property
    def limits(self) -> tuple[Limit, ...]:
        return self.entitlements.limits

    def quota(self, name: str) -> Limit:
        return self.entitlements.quotas[name]

    def ending_by(self, instant: float | None) -> "Principal":
        return self if instant is None or self.until <= instant else structs.replace(self, until=instant)


def principal_of(
    policy: Policy, account: Account, now: float, sandbox: bool, api_key: ApiKey | None = None
) -> Principal:
    """Of an account that is known by its record alone."""
    plan, scopes = policy.plan(account.plan).name, api_key.scopes if api_key else ()
    caller = Caller(account.name, plan, scopes, sandbox, api_key.id if api_key else None)
    if account.stated and not api_key:
        caller = replace(caller, **structs.asdict(account.stated))
    principal = named_principal(policy, caller, account, now)
    if api_key is None or api_key.expires_at is None:
        return principal
    return structs.replace(principal.ending_by(api_key.expires_at), expires_at=api_key.expires_at)


def as_stated(account: Account, caller: Caller, plan: str) -> Account:
    """The record with what the application says now, so that commands and statements see what requests do."""
    stated = Stated(caller.limit, dict(caller.quotas) if caller.quotas else None, caller.timezone)
    return structs.replace(
        account,
        plan=plan if account.external else account.plan,
        stated=None if stated == Stated() else stated,
    )


def calendar_of(policy: Policy, account: Account, timezone: str | None = None) -> Calendar:
    timezone = account.timezone or timezone
    base = Calendar(values.zone(timezone)) if timezone else policy.calendar
    earliest = max(base.earliest, account.earliest_day or date.min)
    return Calendar(base.zone, account.billing_day, account.billing_changes, earliest)


def recorded_calendar(policy: Policy, account: Account) -> Calendar:
    """Of an account that is known by its record alone."""
    return calendar_of(policy, account, account.stated.timezone if account.stated else None)


def keeping_closed_days(policy: Policy, old: Account, new: Account, now: float) -> Account:
    """`new`, whose time zone may be another. A day or a month that has ended never opens again."""
    if (old.timezone, old.stated) == (new.timezone, new.stated):
        return new
    before, after = (recorded_calendar(policy, each).date_at(now) for each in (old, new))
    return structs.replace(new, earliest_day=before) if after < before else new


def named_principal(
    policy: Policy, caller: Caller, account: Account | None = None, now: float = 0
) -> Principal:
    """What is stored for an account beats what the caller says, except its plan and scopes."""
    account = account or Account(str(caller.account), caller.plan, now)
    stored = account.overrides_at(now)
    if stored.limit or stored.quotas or account.timezone:
        caller = replace(
            caller,
            limit=stored.limit or caller.limit,
            quotas={**(caller.quotas or {}), **stored.quotas} or None,
            timezone=account.timezone or caller.timezone,
        )
    calendar = calendar_of(policy, account, caller.timezone)
    limits = {**stored.limits, "default": caller.limit} if caller.limit else stored.limits
    own = tuple(limits.items()), tuple((caller.quotas or {}).items())
    entitlements = entitlements_of(policy, policy.plan(caller.plan), caller.sandbox, calendar, *own)
    subject = f"{records.home_of(account.name)}{caller.environment}:"
    return Principal(caller, entitlements, subject, account.suspended, stored.change_at or inf)
