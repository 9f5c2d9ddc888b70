"""The WSGI middleware."""

from comporta.wsgi.middleware import GateMiddleware

__all__ = ["GateMiddleware"]
