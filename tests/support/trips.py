"""Counts the trips to the store for which a caller waits."""

import threading
from contextlib import contextmanager


@contextmanager
def trips_of(gate):
    """Gives a list that collects each change. What the housekeeper sends is left out."""
    store, changes = gate.store, []

    def counting(method):
        def send(change):
            is_new = not any(change is each for each in changes)  # `submit` may pass it on to `apply`.
            if is_new and threading.current_thread().name != "comporta-housekeeper":
                changes.append(change)
            return method(change)

        return send

    store.apply, store.submit = counting(store.apply), counting(store.submit)
    try:
        yield changes
    finally:
        del store.apply, store.submit
