"""The tables `[jwt]` and `[api_keys]`: what callers may present, and where."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from comporta.policy import values
from comporta.policy.table import Table

_JWT_SETTINGS = (
    "jwks_url secret_env algorithm issuer audience audience_claim require account user plan scopes"
)


@dataclass(frozen=True)
class JwtRules:
    jwks_url: str | None
    secret_env: str | None
    algorithm: str  # of the secret. Each key of a JWKS states its own.
    issuers: tuple[str, ...]
    audiences: tuple[str, ...]
    required: tuple[tuple[str, tuple[object, ...]], ...]  # claims, each with the values that it may have
    # The names of claims.
    audience_claim: str
    account: str
    user: str | None
    plan: str | None  # with none, the plan is the one stored for the account
    scopes: tuple[str, ...]


def read_jwt(root: Table) -> JwtRules | None:
    if "jwt" not in root:
        return None
    table = root.table("jwt", _JWT_SETTINGS)
    if "jwks_url" in table:
        table.refuse("secret_env", "tokens are checked with a secret or with `jwks_url`. Remove one.")
        table.refuse("algorithm", "each key at `jwks_url` fixes its own algorithm. Remove this.")
    elif "secret_env" not in table:
        table.fail("jwks_url", "this setting is missing. Add it, or `secret_env` for a shared secret.")
    return JwtRules(
        jwks_url=table.get("jwks_url", values.plain_url, None),
        secret_env=table.get("secret_env", values.variable_name, None),
        algorithm=table.get("algorithm", values.choice("HS256", "HS384", "HS512"), "HS256"),
        issuers=table.need("issuer", _one_or_more),
        audiences=table.need("audience", _one_or_more),
        required=tuple(_required_claims(table.table("require", None))),
        audience_claim=table.get("audience_claim", values.filled, "aud"),
        account=table.get("account", values.filled, "sub"),
        user=table.get("user", values.filled, None),
        plan=table.get("plan", values.filled, None),
        scopes=table.get("scopes", _one_or_more, ("scope",)),
    )


def _required_claims(table: Table, prefix: str = "") -> Iterator[tuple[str, tuple[object, ...]]]:
    for name in table:
        if isinstance(table.values[name], Mapping):  # TOML reads `realm.kind = "staff"` as a table
            yield from _required_claims(table.table(name, None), f"{prefix}{name}.")
        else:
            yield prefix + name, table.need(name, _claim_values)


def _claim_values(value: object) -> tuple[object, ...]:
    allowed = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not allowed or not all(isinstance(each, str | int) for each in allowed):
        raise ValueError("must be text, a whole number, true or false, or a list of those.")
    return allowed


def _one_or_more(value: object) -> tuple[str, ...]:
    return values.each(values.filled)(value or "")


@dataclass(frozen=True)
class ApiKeyPlaces:
    """Where an API key may be, besides Authorization: Bearer and X-API-Key."""

    basic: bool
    parameters: tuple[str, ...]  # of the query
    headers: tuple[bytes, ...]  # in lower case
    subprotocol: bool


def read_api_key_places(root: Table) -> ApiKeyPlaces | None:
    places = root.table("api_keys", "also_in").get("also_in", values.each(_place), ())
    parameters = tuple(place.removeprefix("query.") for place in places if place.startswith("query."))
    headers = tuple(place.removeprefix("header.").encode() for place in places if place.startswith("header."))
    return ApiKeyPlaces("basic" in places, parameters, headers, "subprotocol" in places) if places else None


def _place(value: object) -> str:
    if found := re.fullmatch(r"query\.([\w.-]{1,64})", values.text(value), re.ASCII | re.IGNORECASE):
        return f"query.{found[1]}"
    if found := re.fullmatch(r"header\.([a-z0-9-]{1,64})", values.text(value).lower()):
        if found[1] in ("authorization", "x-api-key"):
            raise ValueError(f"Comporta always reads {found[1]}. Remove it from the list.")
        if found[1] in ("host", "cookie", "connection", "transfer-encoding") or found[1].startswith(
            "content-"
        ):
            raise ValueError(f"{found[1]} has another job, so it cannot carry an API key.")
        return f"header.{found[1]}"
    return values.choice("basic", "header.NAME", "query.NAME", "subprotocol")(value)
