"""An endpoint is a blocking function. Its signature says what to read from a request, and documents it."""

from collections.abc import Callable
from typing import Any, TypeVar, get_type_hints

F = TypeVar("F", bound=Callable[..., Any])


class Endpoint:
    """The function takes the gate and any of `query`, `body`, `bearer` and the path's `api_key_id`."""

    def __init__(self, line: str, status: int, role: str | None, function: Callable[..., Any]) -> None:
        self.method, self.path = line.split()
        self.status, self.function = status, function
        self.role = role or ("viewer" if self.method == "GET" else "operator")  # the least that may call it
        hints = get_type_hints(function)
        self.query, self.body, self.result = hints.get("query"), hints.get("body"), hints["return"]
        self.takes_bearer = "bearer" in hints


class Endpoints(list[Endpoint]):
    def __call__(self, line: str, status: int = 200, role: str | None = None) -> Callable[[F], F]:
        def add(function: F) -> F:
            self.append(Endpoint(line, status, role, function))
            return function

        return add
