"""What managing accounts and managing API keys have in common."""

import copy
import secrets
from collections.abc import Callable
from typing import Any, Self, TypeVar

from msgspec import json

from comporta.engine.records import AUDIT_LOG, AuditEntry, revision_name
from comporta.errors import AccountError
from comporta.operations import FOREVER, UNBOUNDED, Advance, Change, Operation, Put
from comporta.policy import Policy
from comporta.stores import Store

T = TypeVar("T")

_AUDIT_KEPT = 400 * 86400
_LATEST = 221_845_392_000  # later dates cannot be shown in every time zone


class Registry:
    def __init__(self, store: Store, policy: Callable[[], Policy]) -> None:
        self._store, self._policy = store, policy
        self._actor = "python"

    def acting_as(self, actor: str) -> Self:
        """The same registry, with another name in the audit log."""
        registry = copy.copy(self)
        registry._actor = actor
        return registry

    def _write(self, account: str, action: str, details: dict[str, Any], operations: list[Operation]) -> bool:
        """Write durably, tell the workers and log it. False if a record was not as expected."""
        self._store.require_durability()
        now = self._store.now()
        # The floor keeps revisions apart even if the store loses data and the account is made again.
        revision = Advance(revision_name(account), int(now * 1e6), 1, UNBOUNDED, FOREVER)
        newest_first = countdown(now) + secrets.token_hex(4)
        entry = encode(AuditEntry(now, self._actor, action, account, details))
        audit = Put(AUDIT_LOG + newest_first, None, "entry", entry, int(now) + _AUDIT_KEPT)
        return self._store.apply(
            Change([*operations, revision, audit], durable=True, replicated=True)
        ).applied


def encode(record: object) -> str:
    return json.encode(record).decode()


def require_future(what: str, at: float | None, now: float) -> None:
    if at is not None and not now < at < _LATEST:
        raise AccountError(f"{what} must be in the future, and before the year 9000.")


def countdown(at: float) -> str:
    """Starts a name, so that its collection lists the newest first."""
    return f"{UNBOUNDED - int(at * 1e6):016d}"


def new_tag() -> str:
    return secrets.token_hex(8)


def checked(what: str, read: Callable[[Any], T], value: object) -> T:
    try:
        return read(value)
    except ValueError as error:
        raise AccountError(f"{what}: {error}") from None
