"""The tables `[jwt]` and `[api_keys]`: what callers may present, and where."""

import re
from dataclasses import dataclass

from comporta.policy import values
from comporta.policy.table import Table


@dataclass(frozen=True)
class JwtRules:
    jwks_url: str | None
    secret_env: str | None
    algorithm: str  # of the secret. Each key of a JWKS states its own.
    issuers: tuple[str, ...]
    audiences: tuple[str, ...]
    # The names of claims.
    account: str
    user: str | None
    plan: str | None  # with none, the plan is the one stored for the account
    scopes: str


def read_jwt(root: Table) -> JwtRules | None:
    if "jwt" not in root:
        return None
    table = root.table("jwt", "jwks_url secret_env algorithm issuer audience account user plan scopes")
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
        account=table.get("account", values.filled, "sub"),
        user=table.get("user", values.filled, None),
        plan=table.get("plan", values.filled, None),
        scopes=table.get("scopes", values.filled, "scope"),
    )


def _one_or_more(value: object) -> tuple[str, ...]:
    return values.each(values.filled)(value or "")


@dataclass(frozen=True)
class ApiKeyPlaces:
    """Where an API key may be, besides Authorization: Bearer and X-API-Key."""

    basic: bool
    parameters: tuple[str, ...]  # of the query
    subprotocol: bool


def read_api_key_places(root: Table) -> ApiKeyPlaces | None:
    places = root.table("api_keys", "also_in").get("also_in", values.each(_place), ())
    parameters = tuple(place.removeprefix("query.") for place in places if "." in place)
    return ApiKeyPlaces("basic" in places, parameters, "subprotocol" in places) if places else None


def _place(value: object) -> str:
    if found := re.fullmatch(r"query\.([\w.-]{1,64})", values.text(value), re.ASCII | re.IGNORECASE):
        return f"query.{found[1]}"
    return values.choice("basic", "query.NAME", "subprotocol")(value)
