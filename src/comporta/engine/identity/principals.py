"""Who is calling, and what the policy and their account entitle them to."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import tzinfo
from functools import lru_cache
from math import inf

from msgspec import Struct, structs

from comporta.billing.bill import Terms
from comporta.billing.days import terms_of
from comporta.clock import Calendar
from comporta.engine.identity.notes import Notes
from comporta.operations import Advance
from comporta.policy import Policy, values
from comporta.policy.limits import Limit, divided
from comporta.policy.plans import Plan

Pairs = tuple[tuple[str, str], ...]

MAX_ACCOUNT_NAME = 200
MAX_OTHER_NAME = 255  # of a user or a plan. OpenID Connect allows this much in `sub`.


@dataclass(frozen=True, slots=True)
class Caller:
    """What a handler learns from `caller_of`, and what `identify` may return.

    It is a plain value, so it can go through a job queue.
    """

    account: str
    plan: str = ""  # left out, the account's own plan holds
    scopes: Collection[str] = ()
    sandbox: bool = False
    api_key_id: str | None = None
    limit: str | None = None  # overrides the plan's, as in "120/minute"
    quotas: Mapping[str, str] | None = None
    timezone: str | None = None  # used only if the account has yet to be created
    user: str | None = None  # within the account

    def __post_init__(self) -> None:
        """Each field gets one spelling, so that callers who mean the same are equal."""
        if self.plan is None:
            object.__setattr__(self, "plan", "")
        if type(self.scopes) is not tuple:
            object.__setattr__(self, "scopes", _as_tuple(self.scopes))
        if self.quotas is not None:
            object.__setattr__(self, "quotas", dict(self.quotas) or None)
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


def _as_tuple(scopes: Collection[str] | None) -> tuple[str, ...]:
    if isinstance(scopes, str):  # `in` would match a part of a text
        return tuple(scopes.split())
    return tuple(sorted(scopes) if isinstance(scopes, set | frozenset) else scopes or ())


def too_long_in(caller: Caller) -> str | None:
    """Says which of a caller's names is too long to keep, if one is."""
    if len(caller.account) > MAX_ACCOUNT_NAME:
        return f"its account has more than {MAX_ACCOUNT_NAME} characters"
    if caller.user and len(caller.user) > MAX_OTHER_NAME:
        return f"its user has more than {MAX_OTHER_NAME} characters"
    if len(str(caller.plan)) > MAX_OTHER_NAME:
        return f"its plan has more than {MAX_OTHER_NAME} characters"
    return None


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
    billed_terms: tuple[tuple[str, Terms], ...] = ()  # by quota. Rejections and the sandbox are not billed.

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
    quotas = {name: bare.with_own_value(quota) for name, quota in quotas.items()}
    return replace(
        bare,
        limits=tuple(map(bare.with_own_value, plan.limits[sandbox])),
        quotas=quotas,
        billed_terms=tuple(
            (name, terms_of(quota)) for name, quota in quotas.items() if not (sandbox or quota.counts)
        ),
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
    stated: Caller | None = None  # what its token or `identify` said. `caller` has the plan that resulted.
    own_plan: str | None = None  # that an operator set
    notes: Notes | None = None  # what its decisions carry to the store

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
