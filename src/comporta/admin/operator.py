"""Who asks the admin API for a change, and on what terms."""

from typing import Any, NamedTuple

from comporta.management.registry import SomeRegistry


class Operator(NamedTuple):
    name: str  # The name of the admin token, for the audit log.
    seen: dict[str, Any]  # The request's `if_unchanged`.
    wants_preview: bool

    def using(self, registry: SomeRegistry) -> SomeRegistry:
        """Return the copy of a registry, such as `gate.accounts`, through which to make the change."""
        registry = registry.acting_as("admin", self.name).if_unchanged(self.seen)
        return registry.previewing() if self.wants_preview else registry
