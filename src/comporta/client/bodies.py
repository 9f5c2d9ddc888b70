"""Makes a request's body ready to be sent again."""

from collections.abc import Iterable
from inspect import iscoroutinefunction
from typing import Any

_HELD_IN_MEMORY = (bytes, bytearray, memoryview, str, list, tuple, type(None))


class Body:
    """Remembers where each source of a body stood before the first attempt."""

    __slots__ = ("_is_repeatable", "_starts")

    def __init__(self, sources: Iterable[Any] = ()) -> None:
        self._starts: list[tuple[Any, int]] = []
        self._is_repeatable = all(
            isinstance(source, _HELD_IN_MEMORY) or self._mark(source) for source in sources
        )

    def rewind(self) -> bool:
        """False if the same bytes cannot be had again."""
        try:
            for file, start in self._starts:
                file.seek(start)
        except (OSError, ValueError):  # it can tell but not seek, or it has been closed
            return False
        return self._is_repeatable

    def _mark(self, source: Any) -> bool:
        file = getattr(source, "wrapped", source)  # anyio's async file wraps an ordinary one
        try:
            if iscoroutinefunction(file.seek) or (hasattr(file, "seekable") and not file.seekable()):
                return False
            self._starts.append((file, file.tell()))
        except (AttributeError, OSError):
            return False
        return True
