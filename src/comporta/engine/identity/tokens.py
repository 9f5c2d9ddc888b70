"""Checks a JWT, and reads its caller from the claims. Imported only for a policy with `[jwt]`."""

import logging
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any, NamedTuple, Protocol

import jwt

from comporta.engine.identity.principals import Caller
from comporta.engine.request import Refusal
from comporta.flow import Flow
from comporta.policy.credentials import JwtRules

_ISSUER_AHEAD_BY = 60  # at most; a token must work as soon as it is issued
# Times are checked here, by the store's clock. Many issuers write `sub` as a number.
_OPTIONS: Any = {f"verify_{claim}": False for claim in ("exp", "nbf", "iat", "sub", "jti")}

_log = logging.getLogger("comporta")


class SigningKey(NamedTuple):
    id: str | None
    jwk: jwt.PyJWK

    def may_have_signed(self, key_id: object) -> bool:
        return self.id is None or key_id is None or self.id == key_id


class SigningKeys(Protocol):
    generation: int  # moves when a signing key is withdrawn

    def matching(self, key_id: object, now: float) -> Flow[tuple[Sequence[SigningKey], float]]:
        """Those that a token with this `kid` may have been signed with, and until when to rely on them."""


class Token(NamedTuple):
    caller: Caller
    until: float
    generation: int  # of the signing keys


class TokenVerifier:
    def __init__(self, rules: JwtRules, signing_keys: SigningKeys) -> None:
        self.rules, self.signing_keys = rules, signing_keys
        self._reported: set[str] = set()

    def verify(self, token: bytes, now: float) -> Flow[Token]:
        try:
            key_id = jwt.get_unverified_header(token).get("kid")
        except (jwt.PyJWTError, RecursionError):
            raise Refusal("unauthenticated") from None
        signing_keys, relied_on_until = yield from self.signing_keys.matching(key_id, now)
        generation, claims = self.signing_keys.generation, self._signed_claims(token, signing_keys)
        starts_at, expires_at = _instant(claims.get("nbf", 0)), _instant(claims.get("exp"))
        if not starts_at - _ISSUER_AHEAD_BY <= now < expires_at:
            raise Refusal("unauthenticated")
        return Token(self._caller_in(claims), min(expires_at, relied_on_until), generation)

    def _signed_claims(self, token: bytes, signing_keys: Sequence[SigningKey]) -> Mapping[str, Any]:
        expected: Any = {"issuer": list(self.rules.issuers), "audience": self.rules.audiences}
        for each in signing_keys:
            try:
                return jwt.decode(token, each.jwk, [each.jwk.algorithm_name], _OPTIONS, **expected)
            except jwt.InvalidIssuerError:
                raise self._at_odds_with("issuer") from None
            except jwt.InvalidAudienceError:
                raise self._at_odds_with("audience") from None
            except jwt.MissingRequiredClaimError as error:
                raise self._at_odds_with("issuer" if error.claim == "iss" else "audience") from None
            except (jwt.PyJWTError, RecursionError):
                continue
        raise Refusal("unauthenticated")

    def _caller_in(self, claims: Mapping[str, Any]) -> Caller:
        rules = self.rules
        account, user = _name(_claim(claims, rules.account)), _name(_claim(claims, rules.user))
        if account is None:
            raise self._at_odds_with("account")
        plan, scopes = _claim(claims, rules.plan), _claim(claims, rules.scopes)
        if isinstance(scopes, list):
            scopes = tuple(scope for scope in scopes if isinstance(scope, str))
        elif not isinstance(scopes, str):
            scopes = ()
        return Caller(account, str(plan or "default"), scopes, user=user)

    def _at_odds_with(self, setting: str) -> Refusal:
        """The signature was good, so the mistake may be the policy's."""
        if setting not in self._reported:
            self._reported.add(setting)
            _log.warning("A well-signed token got 401 because it does not match jwt.%s.", setting)
        return Refusal("unauthenticated")


def _claim(claims: object, name: str | None) -> Any:
    """A dot may lead into an object, or be part of a name such as https://example.com/org."""
    if name is None or not isinstance(claims, dict):
        return None
    if name in claims:
        return claims[name]
    outer = max((each for each in claims if name.startswith(each + ".")), key=len, default=None)
    return None if outer is None else _claim(claims[outer], name[len(outer) + 1 :])


def _name(value: object) -> str | None:
    if value is None or value == "":
        return None
    if type(value) not in (str, int):  # taken for no user, it would escape the limits of one
        raise Refusal("unauthenticated")
    return str(value)


def _instant(value: Any) -> float:
    if type(value) is not int and not (type(value) is float and isfinite(value)):
        raise Refusal("unauthenticated")
    return value
