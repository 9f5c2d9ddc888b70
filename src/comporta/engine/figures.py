"""The limit headers of a set of meters, as time passes."""

from collections.abc import Sequence
from dataclasses import dataclass

from comporta.dialects.writing import Dialect, Header
from comporta.engine.meters import Meter


@dataclass(slots=True)
class _Aged:
    label: bytes
    count: int
    window: int
    reset_after: int


class LimitHeaders:
    __slots__ = ("_dialect", "_meters", "_second", "_write")

    def __init__(self, dialect: Dialect, meters: Sequence[Meter]) -> None:
        self._dialect, self._meters, self._second = dialect, meters, meters[0].second
        self._write = dialect.limit_headers(meters)

    def at(self, second: int, remaining: tuple[int, ...]) -> list[Header]:
        if second != self._second:
            aged = [
                _Aged(each.label, each.count, each.window, max(each.resets_at - second, 1))
                for each in self._meters
            ]
            self._write, self._second = self._dialect.limit_headers(aged), second
        return self._write(remaining)
