"""Comporta enforces an API's usage contract: rate limits, quotas, size limits and idempotency keys.

docs/python.md states the public surface. All else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from comporta.errors import (
    AccountError,
    AccountExists,
    ComportaError,
    NotFound,
    PolicyError,
    Refused,
    StoreUnavailable,
    StoreUnfit,
)

if TYPE_CHECKING:
    from comporta import asgi, wsgi
    from comporta.accounts.caller import Caller
    from comporta.engine.calls import Decision
    from comporta.engine.subjects import RequestInfo
    from comporta.engine.usage import Usage
    from comporta.frameworks.handlers import caller_of, charge, found_by_identify
    from comporta.gate import Gate
    from comporta.management.review import Preview, StateChanged
    from comporta.policy import Policy

__all__ = [
    "AccountError",
    "AccountExists",
    "Caller",
    "ComportaError",
    "Decision",
    "Gate",
    "NotFound",
    "Policy",
    "PolicyError",
    "Preview",
    "Refused",
    "RequestInfo",
    "StateChanged",
    "StoreUnavailable",
    "StoreUnfit",
    "Usage",
    "asgi",
    "caller_of",
    "charge",
    "found_by_identify",
    "wsgi",
]

# The module that defines each name. It is imported on first use, so that `comporta.client` loads none of the
# server's code.
_HOMES = {
    "Caller": "accounts.caller",
    "Decision": "engine.calls",
    "Gate": "gate",
    "Policy": "policy",
    "Preview": "management.review",
    "RequestInfo": "engine.subjects",
    "StateChanged": "management.review",
    "Usage": "engine.usage",
    "caller_of": "frameworks.handlers",
    "charge": "frameworks.handlers",
    "found_by_identify": "frameworks.handlers",
}
# The submodules that import a framework. They are not in `__all__`, so `from comporta import *` needs none.
_FRAMEWORKS = ("django", "fastapi", "flask")

if not TYPE_CHECKING:  # Otherwise a misspelt name would pass the type checker.

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            found = globals()[name] = getattr(import_module(f"comporta.{_HOMES[name]}"), name)
            return found
        if name in __all__ or name in _FRAMEWORKS:
            return import_module(f"comporta.{name}")
        raise AttributeError(f"module 'comporta' has no attribute {name!r}")
