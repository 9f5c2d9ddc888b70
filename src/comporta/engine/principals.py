"""Who is calling, and what the policy allows them."""

import hmac
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import tzinfo
from functools import lru_cache
from hashlib import blake2s
from math import inf
from types import MappingProxyType

from msgspec import json

from comporta.bounded import BoundedCache
from comporta.engine import records
from comporta.engine.records import Account, ApiKey
from comporta.engine.request import Headers, Refusal, Request
from comporta.flow import Call, Flow
from comporta.operations import Advance, Change, Get
from comporta.policy import Policy, values
from comporta.policy.limits import Limit, divided

MAX_CACHED_API_KEYS = 131_072

_NONE: Mapping[str, Limit] = MappingProxyType({})
_decode_account = json.Decoder(Account).decode
_decode_api_key = json.Decoder(ApiKey).decode


@dataclass(frozen=True, slots=True)
class Caller:
    """What a handler learns from `caller_of`, and what `identify` may return."""

    account: str
    plan: str = "default"
    scopes: Collection[str] = ()
    sandbox: bool = False
    api_key_id: str | None = None
    limit: str | None = None  # overrides the plan's, as in "120/minute"
    quotas: Mapping[str, str] | None = None
    timezone: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.scopes, str):  # or `in` would match a part of a scope
            object.__setattr__(self, "scopes", tuple(self.scopes.split()))

    @property
    def environment(self) -> str:
        return "sandbox" if self.sandbox else "live"


Identity = Caller | str | None
Identify = Callable[[Mapping[str, str]], Identity | Awaitable[Identity]]


class Principal:
    """A caller's allowances under one policy."""

    __slots__ = (
        "caller",
        "guard",
        "limits",
        "overrides",
        "plan",
        "policy",
        "subject",
        "suspended",
        "until",
        "zone",
    )

    def __init__(self, policy: Policy, caller: Caller) -> None:
        self.policy, self.caller, self.plan = policy, caller, policy.plan(caller.plan)
        self.subject = f"{records.home_of(str(caller.account))}{caller.environment}:"
        self.zone: tzinfo = values.zone(caller.timezone) if caller.timezone else policy.timezone
        divide_by = policy.divide_by if caller.sandbox else 1
        self.limits = self.plan.limits[caller.sandbox]
        if caller.limit:
            self.limits = (_overridden(self.limits[0], caller.limit, divide_by), *self.limits[1:])
        self.overrides = _NONE
        if caller.quotas:
            self.overrides = {
                name: _overridden(policy.quotas[name][caller.sandbox], rate, divide_by)
                for name, rate in caller.quotas.items()
                if name in policy.quotas
            }
        self.suspended = False
        self.until = inf  # when the API key or an override ends
        self.guard: Advance | None = None  # fails once the account has changed in the store

    def quota(self, name: str) -> Limit:
        both = self.plan.quotas.get(name) or self.policy.quotas[name]
        return self.overrides.get(name) or both[self.caller.sandbox]


@lru_cache(maxsize=4096)
def _overridden(limit: Limit, text: str, divide_by: int) -> Limit:
    rate = values.calendar_rate(text) if limit.algorithm == "quota" else values.rate(text)
    return limit.overridden(divided(rate, divide_by))


def principal_of(
    policy: Policy, account: Account, now: float, sandbox: bool, api_key: ApiKey | None = None
) -> Principal:
    overrides = account.overrides_at(now)
    caller = Caller(
        account.name,
        policy.plan(account.plan).name,
        api_key.scopes if api_key else (),
        sandbox,
        api_key.id if api_key else None,
        overrides.limit,
        overrides.quotas or None,
        account.timezone,
    )
    principal = Principal(policy, caller)
    principal.suspended = account.suspended
    ends = (overrides.change_at, api_key.expires_at if api_key else None)
    principal.until = min(filter(None, ends), default=inf)
    return principal


class Callers:
    """Finds callers, and remembers them. Each decision checks that what was remembered still holds."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._cache: BoundedCache[bytes, Principal] = BoundedCache(MAX_CACHED_API_KEYS)

    def recall(self, request: Request, now: float) -> Principal | None:
        principal = self._cache.get(blake2s(request.secret or b"").digest())  # the quickest sound hash
        return principal if principal is not None and now < principal.until else None

    def authenticate(self, request: Request, identify: Identify | None, now: float) -> Flow[Principal]:
        if identify is None:
            principal = yield from self._look_up(request.secret or b"", now)
        else:
            found: Identity = yield Call(lambda: identify(Headers(request.headers)))
            if found and not isinstance(found, Caller | str):
                raise TypeError(
                    f"identify must return an account's name, a Caller or None, not {type(found)}."
                )
            principal = (
                Principal(self._policy, Caller(found) if isinstance(found, str) else found) if found else None
            )
        if principal is None or (principal.caller.sandbox and self._policy.sandbox is None):
            raise Refusal("unauthenticated")
        return principal

    def _look_up(self, secret: bytes, now: float) -> Flow[Principal | None]:
        digest, key_id = blake2s(secret).digest(), records.id_of(secret)
        self._cache.pop(digest, None)
        pointer = secret and (yield Change([Get(records.pointer_name(key_id))])).seen[0]
        if not pointer:
            return None
        name, revision_name = pointer[1], records.revision_name(pointer[1])
        reads = [
            Advance(revision_name),
            Get(records.record_name(name)),
            Get(records.api_keys_of(name) + key_id),
        ]
        revision, account, record = (yield Change(reads)).seen
        if not account or not record:
            return None
        api_key = _decode_api_key(record[1])
        if (
            not hmac.compare_digest(api_key.digest, records.digest_of(secret))
            or api_key.state(now) != "active"
        ):
            return None
        principal = principal_of(self._policy, _decode_account(account[1]), now, api_key.sandbox, api_key)
        principal.guard = Advance(revision_name, ceiling=revision)
        return self._cache.keep(digest, principal) if self._policy.sandbox or not api_key.sandbox else None
