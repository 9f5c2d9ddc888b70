"""The endpoints for accounts and API keys. Their logic is that of the commands."""

from datetime import datetime
from typing import Any

from msgspec import UNSET, structs

from comporta.accounts import keys
from comporta.admin import documents as docs
from comporta.admin.documents import instant_of
from comporta.admin.endpoints import Endpoints
from comporta.engine import records
from comporta.engine.principals import principal_of
from comporta.errors import AccountError, NotFound
from comporta.gate import Gate

endpoint = Endpoints()

_ACTOR = "admin"


@endpoint("GET /api/accounts")
def list_accounts(gate: Gate, query: docs.Search) -> docs.Accounts:
    """List accounts in the order of their names."""
    found = list(gate.accounts.find(query.search, query.after, query.limit + 1))
    page = [_account(gate, each) for each in found[: query.limit]]
    return docs.Accounts(page, page[-1].name if len(found) > query.limit else None)


@endpoint("POST /api/accounts", 201)
def create_account(gate: Gate, body: docs.NewAccount) -> docs.Account:
    """Create an account."""
    return _account(gate, gate.accounts.acting_as(_ACTOR).create(**_settings(body)))


@endpoint("GET /api/account")
def get_account(gate: Gate, query: docs.Named) -> docs.Account:
    """Read an account."""
    return _account(gate, gate.accounts.get(query.name))


@endpoint("PATCH /api/account")
def change_account(gate: Gate, query: docs.Named, body: docs.AccountChange) -> docs.Account:
    """Change an account's plan, overrides, time zone or suspension."""
    if not (settings := _settings(body)):
        raise AccountError("Say what to change, such as `plan`, `limit` or `suspended`.")
    return _account(gate, gate.accounts.acting_as(_ACTOR).set(query.name, **settings))


@endpoint("POST /api/account/reset")
def reset_account(gate: Gate, query: docs.NamedEnvironment, body: docs.Reset) -> docs.Account:
    """Give back what an account has used."""
    sandbox = query.environment == "sandbox"
    gate.accounts.acting_as(_ACTOR).reset(query.name, sandbox=sandbox, quotas=body.quotas)
    return get_account(gate, query)


@endpoint("GET /api/account/keys")
def list_api_keys(gate: Gate, query: docs.Named) -> docs.ApiKeys:
    """List an account's API keys, oldest first."""
    return docs.ApiKeys([_api_key(gate, each) for each in gate.keys.find(query.name)])


@endpoint("POST /api/account/keys", 201)
def create_api_key(gate: Gate, query: docs.Named, body: docs.NewApiKey) -> docs.ApiKeyWithSecret:
    """Create an API key."""
    new = gate.keys.acting_as(_ACTOR).create(
        query.name, body.scopes, sandbox=body.environment == "sandbox", expires_at=_seconds(body.expires_at)
    )
    return _with_secret(gate, new)


@endpoint("GET /api/keys/{api_key_id}")
def get_api_key(gate: Gate, api_key_id: str) -> docs.ApiKey:
    """Read an API key."""
    return _api_key(gate, gate.keys.get(_only_id(api_key_id)))


@endpoint("PATCH /api/keys/{api_key_id}")
def expire_api_key(gate: Gate, api_key_id: str, body: docs.Expiry) -> docs.ApiKey:
    """Set when an API key stops working."""
    return _api_key(gate, gate.keys.acting_as(_ACTOR).expire(_only_id(api_key_id), _seconds(body.expires_at)))


@endpoint("POST /api/keys/{api_key_id}/rotate", 201)
def rotate_api_key(gate: Gate, api_key_id: str, body: docs.Rotation) -> docs.ApiKeyWithSecret:
    """Replace an API key with one that has the same rights. Both work for a while."""
    new = gate.keys.acting_as(_ACTOR).rotate(_only_id(api_key_id), body.old_expires_after)
    return _with_secret(gate, new)


@endpoint("POST /api/keys/{api_key_id}/revoke")
def revoke_api_key(gate: Gate, api_key_id: str) -> docs.ApiKey:
    """End an API key now."""
    return _api_key(gate, gate.keys.acting_as(_ACTOR).revoke(_only_id(api_key_id)))


@endpoint("GET /api/audit")
def read_audit_log(gate: Gate, query: docs.Paging) -> docs.AuditLog:
    """List the changes to accounts and API keys, newest first."""
    found = gate.accounts.audit_log(query.after, query.limit + 1)
    entries = [
        docs.AuditEntry(instant_of(each.at), each.actor, each.action, each.account, _dated(each.details))
        for _, each in found[: query.limit]
    ]
    return docs.AuditLog(entries, found[query.limit - 1][0] if len(found) > query.limit else None)


def _dated(details: dict[str, Any]) -> dict[str, object]:
    return {name: instant_of(value) if name.endswith("_at") else value for name, value in details.items()}


def _only_id(text: str) -> str:
    if not records.is_id(text):  # the commands take a secret too, but URLs end up in logs
        raise NotFound("That is not the id of an API key. An id is key_ and 20 hexadecimal digits.")
    return text


def _seconds(instant: datetime | None) -> float | None:
    if instant is not None and not 2000 <= instant.year <= 9000:
        raise AccountError(f"The year in {instant.isoformat()} must be from 2000 to 9000.")
    return None if instant is None else instant.timestamp()


def _settings(change: docs.AccountChange) -> dict[str, Any]:
    given = {name: value for name, value in structs.asdict(change).items() if value is not UNSET}
    return {name: _seconds(value) if name.endswith("_at") else value for name, value in given.items()}


def _account(gate: Gate, account: records.Account) -> docs.Account:
    now = gate.store.now()
    principal = principal_of(gate.policy, account, now, sandbox=False)
    return docs.Account(
        name=account.name,
        plan=account.plan,
        effective_limit=str(principal.limits[0]),
        limit=principal.caller.limit,
        quotas=dict(principal.caller.quotas or {}),
        overrides_end_at=instant_of(account.overrides_end_at) if account.is_overridden(now) else None,
        timezone=account.timezone,
        suspended=account.suspended,
        created_at=instant_of(account.created_at),
    )


def _api_key(gate: Gate, api_key: records.ApiKey) -> docs.ApiKey:
    return docs.ApiKey(
        id=api_key.id,
        account=api_key.account,
        environment="sandbox" if api_key.sandbox else "live",
        scopes=list(api_key.scopes),
        state=api_key.state(gate.store.now()),
        created_at=instant_of(api_key.created_at),
        expires_at=instant_of(api_key.expires_at),
    )


def _with_secret(gate: Gate, new: keys.NewApiKey) -> docs.ApiKeyWithSecret:
    return docs.ApiKeyWithSecret(**structs.asdict(_api_key(gate, new.api_key)), secret=new.secret)
