"""The `start_response` that an application is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any
from wsgiref.types import StartResponse


def with_write(start_response: Callable[..., Any]) -> StartResponse:
    """For granian, whose `start_response` returns no `write`."""

    def refuse_to_write(_: bytes) -> None:
        raise NotImplementedError("This server offers no write(). Return the body instead.")

    return lambda *arguments: start_response(*arguments) or refuse_to_write


class HeldStart(ABC):
    """Holds the application's start back while an answer of ours may still replace it.

    The server's own 500 would lack our headers, and gunicorn, told to start over, sends both sets.
    """

    _start: tuple[str, list[tuple[str, str]]] | None = None  # as the application gave it
    _write: Callable[[bytes], object] | None = None  # once it has gone to the server

    def _start_for_app(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], None]:
        if exc_info and self._write:
            raise exc_info[1]
        self._start = status, headers
        return self._write_for_app

    @abstractmethod
    def _write_for_app(self, chunk: bytes) -> None: ...
