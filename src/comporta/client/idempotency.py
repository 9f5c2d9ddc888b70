"""Gives a call its idempotency key."""

import os
import uuid
from typing import NamedTuple

HEADER = "Idempotency-Key"
IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})

# A redirect, or a request object that is sent again, comes back with the idempotency key that we gave it.
# That is a new request, and not one whose caller vouches for the server, so ours are made recognisable.
_OUR_ENDING = os.urandom(4).hex()


class IdempotencyKey(NamedTuple):
    value: str
    set_by_caller: bool


def idempotency_key_for(method: str, present: str | None) -> IdempotencyKey | None:
    if method not in ("POST", "PATCH"):
        return None
    if present and not present.endswith(_OUR_ENDING):
        return IdempotencyKey(present, set_by_caller=True)
    return IdempotencyKey(str(uuid.uuid4())[: -len(_OUR_ENDING)] + _OUR_ENDING, set_by_caller=False)
