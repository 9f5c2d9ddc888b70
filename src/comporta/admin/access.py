"""The admin token. It travels in a header, never in a cookie, so no other site can have it sent."""

import hmac
import os
import re
from hashlib import sha256

from starlette.exceptions import HTTPException
from starlette.requests import Request

from comporta.engine.request import bearer_token
from comporta.errors import ComportaError

MIN_LENGTH = 24


class AdminToken:
    def __init__(self, token: str | None) -> None:
        token = (os.environ.get("COMPORTA_ADMIN_TOKEN", "") if token is None else token).strip()
        if not re.fullmatch(f"[!-~]{{{MIN_LENGTH},}}", token):
            raise ComportaError(
                f"The admin API needs a token of at least {MIN_LENGTH} ASCII characters, with no spaces."
                " Make one with: export COMPORTA_ADMIN_TOKEN=$(openssl rand -hex 32)"
            )
        self._digest = sha256(token.encode()).digest()  # so that the comparison hides its length too

    def require(self, request: Request) -> None:
        given = bearer_token(dict(request.headers.raw).get(b"authorization", b"")) or b""
        if not hmac.compare_digest(sha256(given).digest(), self._digest):
            detail = "Send the admin token in Authorization: Bearer."
            raise HTTPException(401, detail, {"www-authenticate": "Bearer"})
