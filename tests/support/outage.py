"""Switches off the store of a test's gate."""

from contextlib import contextmanager

import pytest

from comporta import StoreUnavailable


@contextmanager
def outage(api, applying=False):
    """Yields the changes that reached the store. If `applying`, only their replies are lost."""
    store, sent = api.gate.store, []
    apply = store.apply

    def failing(change):
        sent.append(change)
        if applying:
            apply(change)
        raise StoreUnavailable("switched off")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "apply", failing)
        patch.setattr(store, "submit", failing)
        patch.setattr(store, "apply_each", lambda changes: [StoreUnavailable("switched off")] * len(changes))
        yield sent
