"""Checks the admin token of each request, and that the token's role allows the request.

The token travels in the Authorization header and never in a cookie. A browser adds cookies by itself, so
with a cookie another site could make an operator's browser send an authorized request.
"""

import hmac
import os
import re

from msgspec import Struct
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from comporta.accounts.api_key_secrets import secret_digest
from comporta.engine.request import bearer_token
from comporta.errors import ComportaError, StoreUnavailable
from comporta.gate import Gate
from comporta.management.admin_tokens import ROLES, SECRET_PREFIX, TOKEN_VARIABLE

MIN_TOKEN_LENGTH = 24


class Bearer(Struct):
    """The name and the role of the admin token that a request carried."""

    name: str
    role: str


class TokenRevoked(HTTPException):
    """Only somebody who holds the token's secret gets this error, so it may name the token."""

    def __init__(self, name: str) -> None:
        super().__init__(401, f"The admin token “{name}” has been revoked.", {"www-authenticate": "Bearer"})


class Access:
    """Accepts two kinds of admin token.

    The configured token is passed to `admin_app` or set in COMPORTA_ADMIN_TOKEN, and has the role operator.
    Named tokens are kept in the store, and each has a role of its own.
    """

    def __init__(self, gate: Gate, token: str | None) -> None:
        if token is None:
            token = os.environ.get(TOKEN_VARIABLE, "")
        token = token.strip()
        # The range from ! to ~ is all of printable ASCII except the space.
        if len(token) < MIN_TOKEN_LENGTH or not re.fullmatch("[!-~]+", token):
            raise ComportaError(
                f"The admin API needs a token of at least {MIN_TOKEN_LENGTH} ASCII characters,"
                f" with no spaces. Make one with: export {TOKEN_VARIABLE}=$(openssl rand -hex 32)"
            )
        # Tokens are compared by their digests. All digests have the same length, so the time that a
        # comparison takes does not reveal the token's length.
        self._configured_digest = secret_digest(token.encode())
        self._named_tokens = gate.tokens
        # The named tokens that were valid when they were last checked, by digest. A wrong token is never
        # added, so the dict cannot grow past the number of tokens that operators have created.
        self._last_valid: dict[str, Bearer] = {}

    async def require(self, request: Request, role: str) -> Bearer:
        """Return who sent the request. Raise 401 for a bad token, and 403 if its role is below `role`."""
        authorization = dict(request.headers.raw).get(b"authorization", b"")
        secret = bearer_token(authorization) or b""
        if hmac.compare_digest(secret_digest(secret), self._configured_digest):
            # The configured token has no name of its own, so it goes by the name of the variable.
            return Bearer(TOKEN_VARIABLE, "operator")

        bearer = None
        # Every named token has this prefix, so any other text is refused without a trip to the store.
        if secret.startswith(SECRET_PREFIX.encode()):
            bearer = await run_in_threadpool(self._find_named_token, secret, role)
        if bearer is None:
            detail = "Send an admin token in Authorization: Bearer."
            raise HTTPException(401, detail, {"www-authenticate": "Bearer"})
        # ROLES runs from the lowest role to the highest.
        if ROLES.index(bearer.role) < ROLES.index(role):
            detail = f"This needs the role {role}, and {bearer.name} has the role {bearer.role}."
            raise HTTPException(403, detail)
        return bearer

    def _find_named_token(self, secret: bytes, needed_role: str) -> Bearer | None:
        """Look a secret up in the store. Return None if it is unknown, and raise 401 if it is revoked."""
        digest = secret_digest(secret)
        try:
            token = self._named_tokens.with_secret(secret)
        except StoreUnavailable:
            # The metrics are how operators learn of an outage. So a token that was valid before the
            # outage may still read the metrics, though it may do nothing else.
            if needed_role == "metrics" and digest in self._last_valid:
                return self._last_valid[digest]
            raise
        if token is None:
            self._last_valid.pop(digest, None)
            return None
        if token.revoked_at is not None:
            self._last_valid.pop(digest, None)
            raise TokenRevoked(token.name)
        bearer = Bearer(token.name, token.role)
        self._last_valid[digest] = bearer
        return bearer
