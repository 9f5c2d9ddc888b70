"""The base class of everything that operators manage, and shared checks of operators' input."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

from comporta.accounts.audit import logged
from comporta.accounts.model import AuditEntry
from comporta.accounts.revisions import revised
from comporta.errors import AccountError
from comporta.management.review import BadValue, Preview, Previewed, State, require_unchanged
from comporta.policy import Policy
from comporta.stores import Store
from comporta.stores.operations import Change, Operation

T = TypeVar("T")
SomeRegistry = TypeVar("SomeRegistry", bound="Registry")

_YEAR_9000_STARTS_AT = 221_845_392_000  # Dates stop here, so that every time zone can show them.


class Registry:
    """Manages one kind of thing in the store, such as accounts or API keys, and audits each change."""

    def __init__(self, store: Store, policy: Callable[[], Policy]) -> None:
        self._store = store
        self._policy = policy  # A function that gives the current policy, since a reload replaces it.
        self._actor = "python"
        self._who: str | None = None
        self._seen: Mapping[str, Any] = {}
        self._is_previewing = False

    def acting_as(self, actor: str, who: str | None = None) -> Self:
        """A copy of this registry, whose changes the audit log ascribes to `actor` and `who`."""
        registry = copy.copy(self)
        registry._actor = actor
        registry._who = who
        return registry

    def if_unchanged(self, state: Mapping[str, Any]) -> Self:
        """A copy of this registry, whose changes raise StateChanged unless their target has this state.

        An example is `accounts.if_unchanged({"plan": "default"}).set("acme", plan="business")`.
        """
        registry = copy.copy(self)
        registry._seen = state
        return registry

    def preview(self, change: Callable[[Self], object]) -> Preview:
        """Say what a change would do, and change nothing.

        An example is `accounts.preview(lambda accounts: accounts.set("acme", billing_day=17))`.
        """
        try:
            change(self.previewing())
        except Previewed as stopped:
            return stopped.preview
        raise AccountError("A preview needs a function that makes a change through its argument.")

    def previewing(self) -> Self:
        """A copy of this registry, whose changes raise Previewed and write nothing."""
        registry = copy.copy(self)
        registry._is_previewing = True
        return registry

    def _require_unchanged(self, target: str, state: State) -> None:
        """Call this after each read. The write must be on the condition that the read still holds."""
        require_unchanged(target, self._seen, state)

    def _stop_if_previewing(self, state: State, describe: Callable[[], Iterable[str]]) -> None:
        """Call this before the first write. Only a preview calls `describe`, so that may read the store."""
        if self._is_previewing:
            raise Previewed(describe(), state)

    def _write(
        self,
        account: str | None,
        action: str,
        details: dict[str, Any],
        operations: list[Operation],
        before: dict[str, Any] | None = None,
    ) -> bool:
        """Writes `operations` durably, together with an entry in the audit log.

        `details` and `before` are the entry's new and old values. If the change is about an account, that
        account's revision moves too, so that every worker reads it again. If a condition in `operations`
        fails, nothing is written and the result is False.
        """
        assert not self._is_previewing, f"{action} has no preview"
        self._store.require_durability()
        now = self._store.now()
        entry = AuditEntry(
            at=now,
            actor=self._actor,
            action=action,
            account=account or "",
            details=details,
            before=before or {},
            who=self._who,
        )
        revising = [] if account is None else [revised(account, now)]
        change = Change([*operations, *revising, logged(entry)], durable=True, replicated=True)
        return self._store.apply(change).applied


def require_future(what: str, at: float | None, now: float, field: str = "expires_at") -> None:
    if at is not None and not now < at < _YEAR_9000_STARTS_AT:
        raise BadValue(f"{what} must be in the future, and before the year 9000.", field)


def checked(what: str, read: Callable[[Any], T], value: object, field: str | None = None) -> T:
    """Parses a value with `read`. A bad value raises a BadValue whose message starts with `what`.

    Pass `field` if the admin API's name for the value is not `what`.
    """
    try:
        return read(value)
    except ValueError as error:
        raise BadValue(f"{what}: {error}", field or what) from None
