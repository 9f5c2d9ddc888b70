"""What the admin API reads and writes. The OpenAPI document is made from these types."""

from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

Instant = Annotated[datetime, Meta(tz=True)]
Rate = Annotated[str, Meta(description="COUNT/PERIOD", examples=["120/minute"])]
PageSize = Annotated[int, Meta(ge=1, le=500)]
Cursor = Annotated[str, Meta(description="The `next` of the page before.")]
Environment = Literal["live", "sandbox"]


def instant_of(at: float | None) -> datetime | None:
    return None if at is None else datetime.fromtimestamp(int(at), UTC)


class Given(Struct, forbid_unknown_fields=True):
    """What a caller sends. A misspelt member is an error, or it would change nothing in silence."""


class Paging(Given):
    after: Cursor = ""
    limit: PageSize = 50


class Search(Paging):
    search: Annotated[str, Meta(description="A part of the name, in any letter case.")] = ""


class Named(Given):
    # In the query, since a path cannot carry names such as ".." or "a/b" through browsers and proxies.
    name: Annotated[str, Meta(description="The account's name.")]


class NamedEnvironment(Named):
    environment: Environment = "live"


class UsageQuery(NamedEnvironment):
    days: Annotated[int, Meta(ge=1, le=400, description="How many days of use, up to today.")] = 30


class TrafficQuery(Given):
    span: Literal["10m", "1h", "24h", "30d"] = "1h"


class AccountTrafficQuery(NamedEnvironment):
    span: Literal["1h", "30d"] = "1h"


class NearestQuery(Given):
    limit: Annotated[int, Meta(ge=1, le=100)] = 10


class AccountChange(Given, kw_only=True):
    """What is left out stays as it is. Null removes an override."""

    plan: str | UnsetType = UNSET
    limit: Rate | UnsetType | None = UNSET
    quotas: dict[str, Rate | None] | UnsetType = UNSET
    overrides_end_at: Instant | UnsetType | None = UNSET
    timezone: str | UnsetType | None = UNSET
    suspended: bool | UnsetType = UNSET


class NewAccount(AccountChange):
    """The plan is `default` unless another is given."""

    name: str


class Reset(Given):
    """The request limits are given back, and with `quotas` what was used in the current periods."""

    quotas: bool = False


class NewApiKey(Given):
    scopes: list[str] = []
    environment: Environment = "live"
    expires_at: Instant | None = None


class Expiry(Given):
    """Null means never."""

    expires_at: Instant | None


class Rotation(Given):
    """For how many seconds the old API key still works."""

    old_expires_after: Annotated[int, Meta(ge=0, le=366 * 86400)] = 86400


class Account(Struct):
    """`limit` and `quotas` are the overrides in force, and `effective_limit` is what is enforced."""

    name: str
    plan: str
    effective_limit: str
    limit: str | None
    quotas: dict[str, str]
    overrides_end_at: datetime | None
    timezone: str | None
    suspended: bool
    created_at: datetime | None


class Accounts(Struct):
    accounts: list[Account]
    next: str | None


class ApiKey(Struct):
    id: str
    account: str
    environment: Environment
    scopes: list[str]
    state: Annotated[str, Meta(description="active, expired or revoked")]
    created_at: datetime | None
    expires_at: datetime | None


class ApiKeyWithSecret(ApiKey):
    """The secret is shown this once."""

    secret: str


class ApiKeys(Struct):
    api_keys: list[ApiKey]


class Plan(Struct):
    name: str
    limits: dict[str, str]
    quotas: dict[str, str]


class Plans(Struct):
    """Plans come from the policy. `sandbox` says whether it accepts sandbox API keys."""

    plans: list[Plan]
    scopes: list[str]
    sandbox: bool


class Allowance(Struct):
    name: str
    kind: Literal["limit", "quota"]
    rate: str
    capacity: int
    used: int
    reset_after: int


class Usage(Struct):
    """`days` has what each quota counted on each day of the account's time zone."""

    account: str
    environment: str
    timezone: str
    allowances: list[Allowance]
    days: dict[str, dict[date, int]]


class NearAccount(Struct):
    """`stored` is false for an account that the application keeps itself."""

    account: str
    plan: str
    environment: str
    stored: bool
    allowance: Allowance


class Nearest(Struct):
    accounts: list[NearAccount]


class Point(Struct):
    """`limited` counts Comporta's 429s, `refused` its other 4xx, and `failed` its 5xx."""

    starts_at: datetime | None
    admitted: int
    limited: int
    refused: int
    failed: int


class Traffic(Struct):
    """Oldest first. Each point lasts `seconds`, and the last is still running."""

    seconds: int
    points: list[Point]


class AuditEntry(Struct):
    at: datetime | None
    actor: str
    action: str
    account: str
    details: dict[str, Any]


class AuditLog(Struct):
    entries: list[AuditEntry]
    next: str | None


class Problem(Struct):
    title: str
    status: int
    detail: str
