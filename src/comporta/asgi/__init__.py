"""The ASGI middleware."""

from comporta.asgi.middleware import GateMiddleware

__all__ = ["GateMiddleware"]
