"""The name of every quota that was ever enforced, so that removing one from the policy loses no use."""

from comporta.engine.identity.records import QUOTA_INDEX
from comporta.operations import Change, Put
from comporta.policy import Policy
from comporta.stores import Store


def recorded_quotas(store: Store, policy: Policy) -> list[str]:
    return list(dict.fromkeys([*policy.quotas, *store.names(QUOTA_INDEX)]))


class QuotaIndex:
    """A housekeeper's job. Unlike a deferred change, what it has yet to write survives a fork."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._enforced: frozenset[str] = frozenset()
        self._written: frozenset[str] = frozenset()

    def add(self, policy: Policy) -> None:
        self._enforced |= set(policy.quotas)

    def write(self) -> None:
        if names := self._enforced - self._written:
            self._store.apply(
                Change([Put(QUOTA_INDEX + name, None, "listed") for name in names], durable=True)
            )
            self._written |= names
