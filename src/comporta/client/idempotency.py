"""Gives a call its idempotency key."""

import uuid
from typing import NamedTuple

HEADER = "Idempotency-Key"
IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})


class IdempotencyKey(NamedTuple):
    value: str
    set_by_caller: bool


def idempotency_key_for(method: str, callers: str | None) -> IdempotencyKey | None:
    if method not in ("POST", "PATCH"):
        return None
    return IdempotencyKey(callers or str(uuid.uuid4()), set_by_caller=bool(callers))
