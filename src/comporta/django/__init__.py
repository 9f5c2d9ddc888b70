"""The middleware and the decorator for Django, Django REST framework and Django Ninja."""

from comporta.django.configuration import get_gate
from comporta.django.limits import limit
from comporta.django.middleware import GateMiddleware

__all__ = ["GateMiddleware", "get_gate", "limit"]
