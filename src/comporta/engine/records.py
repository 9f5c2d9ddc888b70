"""How accounts and API keys are stored: their records, and the names that they go by."""

import hashlib
import re
import secrets
from urllib.parse import quote

from msgspec import Struct

from comporta.operations import SHARED, partition_of

ACCOUNT_INDEX = SHARED + "accounts/"
AUDIT_LOG = SHARED + "audit/"

SECRET_PREFIX = b"cmp_"
_OUR_SECRET = re.compile(rb"cmp_(?:live|test)_([0-9a-f]{3})")


class Overrides(Struct, frozen=True):
    """An account's own values, as they stand at one moment."""

    limit: str | None = None
    limits: dict[str, str] = {}  # of the plan's named limits
    quotas: dict[str, str] = {}
    change_at: float | None = None  # when the first of them ends


class Account(Struct, omit_defaults=True):
    name: str
    plan: str
    created_at: float
    limit: str | None = None  # overrides the plan's
    quotas: dict[str, str] = {}
    overrides_end_at: float | None = None
    timezone: str | None = None
    suspended: bool = False
    external: bool = False  # named by the application, whose last word is its plan

    def is_overridden(self, now: float) -> bool:
        return self.overrides_end_at is None or now < self.overrides_end_at

    def overrides_at(self, now: float) -> Overrides:
        if not self.is_overridden(now):
            return Overrides()
        return Overrides(self.limit, {}, self.quotas, self.overrides_end_at)


class ApiKey(Struct, omit_defaults=True):
    id: str
    account: str
    digest: str  # SHA-256 of the secret
    created_at: float
    scopes: tuple[str, ...] = ()
    sandbox: bool = False
    expires_at: float | None = None
    revoked_at: float | None = None

    def state(self, now: float) -> str:
        if self.revoked_at is not None:
            return "revoked"
        return "expired" if self.expires_at is not None and self.expires_at <= now else "active"


class AuditEntry(Struct):
    at: float
    actor: str
    action: str
    account: str
    details: dict[str, object]


def home_of(account: str) -> str:
    """The start of every name that belongs to an account."""
    escaped = quote(account, safe="@", errors="surrogatepass")
    return f"{partition_of(escaped)}account:{escaped}:"


def record_name(account: str) -> str:
    return home_of(account) + "record"


def revision_name(account: str) -> str:
    """A counter that moves with each change to the account or to its API keys."""
    return home_of(account) + "revision"


def api_keys_of(account: str) -> str:
    return home_of(account) + "keys/"


def pointer_name(api_key_id: str) -> str:
    """A record that holds the name of an API key's account."""
    return f"{{{api_key_id[4:7]}}}{api_key_id}"


def new_secret(account: str, sandbox: bool) -> str:
    # It carries the account's partition, so that finding it needs no other shard.
    return f"cmp_{'test' if sandbox else 'live'}_{home_of(account)[1:4]}{secrets.token_hex(20)}"


def digest_of(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


def id_of(secret: bytes) -> str:
    digest, ours = digest_of(secret), _OUR_SECRET.match(secret)
    return f"key_{ours[1].decode() if ours else digest[-3:]}{digest[:17]}"


def is_id(text: str) -> bool:
    return re.fullmatch("key_[0-9a-f]{20}", text) is not None
