"""Declares an endpoint of the admin API.

An endpoint is a blocking function that takes the gate and returns a struct or a `CsvFile`. The names of its
other parameters say what it needs from the request:

| Parameter    | Receives                                                   |
|--------------|------------------------------------------------------------|
| `query`      | the query string, as the struct that the type hint names   |
| `body`       | the JSON body, as the struct that the type hint names      |
| `bearer`     | the name and the role of the admin token that was sent     |
| `operator`   | the `Operator` through whom to make a change               |
| `api_key_id` | the part of the path that matches `{api_key_id}`           |

The function's name, docstring and type hints also become its entry in the OpenAPI document.

An endpoint that takes `operator` also accepts `if_unchanged` in its query. It gets a twin under
`/api/preview/`, which runs the same function and stops just before the change would be written.
"""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any, NamedTuple, TypeVar, get_type_hints

from comporta.management.review import Preview

Function = TypeVar("Function", bound=Callable[..., Any])


class CsvFile(NamedTuple):
    """A download. Each of its `chunks` is worked out in a thread, and sent before the next one is read."""

    name: str
    chunks: Iterator[str]


class AdminEndpoint:
    """An endpoint's function, with all that is needed to serve it and to describe it."""

    def __init__(
        self, function: Callable[..., Any], *, method: str, path: str, status: int, role: str
    ) -> None:
        self.function = function
        self.method = method
        self.path = path
        self.status = status
        # The lowest role that may call the endpoint. From low to high, they are metrics, viewer and operator.
        self.role = role
        hints = get_type_hints(function)
        self.query_type = hints.get("query")
        self.body_type = hints.get("body")
        self.result_type = hints["return"]
        self.takes_bearer = "bearer" in hints
        self.makes_change = "operator" in hints
        self.is_preview = False
        self.name = function.__name__
        self.summary = function.__doc__

    def preview(self) -> "AdminEndpoint":
        """Return the twin that takes the same request, and says what this endpoint would do with it."""
        twin = copy(self)
        twin.path = self.path.replace("/api/", "/api/preview/", 1)
        twin.status = 200
        twin.result_type = Preview
        twin.is_preview = True
        twin.name = f"preview_{self.name}"
        twin.summary = f"Say what `{self.method} {self.path}` would do, and change nothing."
        return twin


class EndpointGroup(list[AdminEndpoint]):
    """The endpoints of one module."""

    def route(
        self, method_and_path: str, *, status: int = 200, role: str | None = None
    ) -> Callable[[Function], Function]:
        """Return a decorator that adds its function to this group, for a route such as "GET /api/plans".

        Unless `role` says otherwise, a viewer may call a GET, and every other method needs an operator.
        """
        method, path = method_and_path.split()
        default_role = "viewer" if method == "GET" else "operator"

        def add(function: Function) -> Function:
            endpoint = AdminEndpoint(
                function, method=method, path=path, status=status, role=role or default_role
            )
            self.append(endpoint)
            if endpoint.makes_change:
                self.append(endpoint.preview())
            return function

        return add
