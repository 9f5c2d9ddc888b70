"""The endpoints that list, create, change, rotate and end API keys."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType, field

from comporta.accounts.api_key_secrets import is_api_key_id
from comporta.admin.endpoint import EndpointGroup
from comporta.admin.inputs import AccountQuery, EnvironmentName, StrictInput, ZonedInstant, timestamp_of
from comporta.admin.operator import Operator
from comporta.documents.api_keys import (
    ApiKeyDocument,
    ApiKeyWithSecret,
    api_key_document,
    api_key_with_secret,
)
from comporta.errors import AccountError, NotFound
from comporta.gate import Gate

endpoints = EndpointGroup()

_SECONDS_IN_A_DAY = 86_400


class NewApiKeyBody(StrictInput):
    scopes: list[str] = field(default_factory=list)
    environment: EnvironmentName = "live"
    expires_at: ZonedInstant | None = None
    name: str | None = None
    limit: Annotated[str | None, Meta(description="A cap on the account's main limit.")] = None
    quotas: Annotated[dict[str, str], Meta(description="A cap on each of these quotas.")] = field(
        default_factory=dict
    )


class ApiKeyChanges(StrictInput):
    """What you leave out stays as it is. Null removes an expiry, a name or a cap."""

    expires_at: ZonedInstant | UnsetType | None = UNSET
    name: str | UnsetType | None = UNSET
    limit: str | UnsetType | None = UNSET
    quotas: dict[str, str | None] = field(default_factory=dict)


class RotationBody(StrictInput):
    """The old API key still works for `old_expires_after` seconds.

    If you leave out `expires_at`, the new API key inherits the expiry of the old one.
    """

    old_expires_after: Annotated[int, Meta(ge=0, le=366 * _SECONDS_IN_A_DAY)] = _SECONDS_IN_A_DAY
    expires_at: ZonedInstant | UnsetType | None = UNSET


class ApiKeyList(Struct):
    api_keys: list[ApiKeyDocument]


@endpoints.route("GET /api/account/keys")
def list_api_keys(gate: Gate, query: AccountQuery) -> ApiKeyList:
    """List an account's API keys, oldest first."""
    return ApiKeyList([api_key_document(each, gate.store.now()) for each in gate.keys.find(query.name)])


@endpoints.route("POST /api/account/keys", status=201)
def create_api_key(
    gate: Gate, operator: Operator, query: AccountQuery, body: NewApiKeyBody
) -> ApiKeyWithSecret:
    """Create an API key."""
    api_keys = operator.using(gate.keys)
    created = api_keys.create(
        query.name,
        body.scopes,
        sandbox=body.environment == "sandbox",
        expires_at=timestamp_of(body.expires_at),
        name=body.name,
        limit=body.limit,
        quotas=body.quotas,
    )
    return api_key_with_secret(created, gate.store.now())


@endpoints.route("GET /api/keys/{api_key_id}")
def get_api_key(gate: Gate, api_key_id: str) -> ApiKeyDocument:
    """Read an API key."""
    _require_id(api_key_id)
    return api_key_document(gate.keys.get(api_key_id), gate.store.now())


@endpoints.route("PATCH /api/keys/{api_key_id}")
def change_api_key(gate: Gate, operator: Operator, api_key_id: str, body: ApiKeyChanges) -> ApiKeyDocument:
    """Change an API key's name, its caps, or when it stops working."""
    _require_id(api_key_id)
    api_keys = operator.using(gate.keys)
    expires_at = UNSET if body.expires_at is UNSET else timestamp_of(body.expires_at)
    if body.name is not UNSET or body.limit is not UNSET or body.quotas:
        api_key = api_keys.set(
            api_key_id, name=body.name, limit=body.limit, quotas=body.quotas, expires_at=expires_at
        )
    elif expires_at is not UNSET:
        api_key = api_keys.expire(api_key_id, expires_at)
    else:
        raise AccountError("Say what to change: expires_at, name, limit or quotas.")
    return api_key_document(api_key, gate.store.now())


@endpoints.route("POST /api/keys/{api_key_id}/rotate", status=201)
def rotate_api_key(gate: Gate, operator: Operator, api_key_id: str, body: RotationBody) -> ApiKeyWithSecret:
    """Replace an API key with a new one that has the same rights, expiry and caps. Both work for a while."""
    expires_at = UNSET if body.expires_at is UNSET else timestamp_of(body.expires_at)
    _require_id(api_key_id)
    api_keys = operator.using(gate.keys)
    created = api_keys.rotate(api_key_id, body.old_expires_after, expires_at=expires_at)
    return api_key_with_secret(created, gate.store.now())


@endpoints.route("POST /api/keys/{api_key_id}/revoke")
def revoke_api_key(gate: Gate, operator: Operator, api_key_id: str) -> ApiKeyDocument:
    """End an API key now."""
    _require_id(api_key_id)
    api_key = operator.using(gate.keys).revoke(api_key_id)
    return api_key_document(api_key, gate.store.now())


def _require_id(text: str) -> None:
    """Refuse anything but the id of an API key.

    `gate.keys` also accepts a secret in place of an id. The admin API must not, because URLs end up in logs.
    """
    if not is_api_key_id(text):
        raise NotFound("That is not the id of an API key. An id is key_ and 20 hexadecimal digits.")
