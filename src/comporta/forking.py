"""Restarts, in a forked child, the objects whose threads and locks stayed with the parent."""

import os
import weakref
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def after_each_fork(restart: Callable[[T], None]) -> weakref.WeakSet[T]:
    """Returns a set. In a forked child, `restart` is called on each member that is still alive."""
    members: weakref.WeakSet[T] = weakref.WeakSet()

    def restart_all() -> None:
        for member in list(members):
            restart(member)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=restart_all)
    return members
