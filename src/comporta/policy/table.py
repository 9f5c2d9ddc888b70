"""One table of a policy, read so that every error names its setting."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from comporta.errors import PolicyError
from comporta.policy.values import suggestion

T = TypeVar("T")
D = TypeVar("D")

Both = tuple[T, T]
"""A value for live API keys and one for sandbox ones, indexed by `sandbox`."""


class Table:
    def __init__(self, values: object, setting: str, known: str | None) -> None:
        """`known` lists the settings, with spaces between. None means that the user chooses the names."""
        self.setting = setting
        if not isinstance(values, Mapping):
            raise PolicyError(f"{setting}: must be a table, such as [{setting}], not {values!r}.")
        self.values: Mapping[str, Any] = values
        for name in values:
            if known is not None and name not in known.split():
                self.fail(name, f"there is no such setting here. {suggestion(str(name), known.split())}")

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def __iter__(self) -> Iterator[str]:
        return iter(self.values)

    def _spell(self, name: object) -> str:
        name = name if re.fullmatch(r"[\w-]+", str(name)) else json.dumps(name, ensure_ascii=False)
        return f"{self.setting}.{name}".removeprefix(".")

    def fail(self, name: str, problem: str) -> NoReturn:
        raise PolicyError(f"{self._spell(name)}: {problem}")

    def refuse(self, names: str, problem: str) -> None:
        """Fail on the first of these settings that is there."""
        for name in names.split():
            if name in self.values:
                self.fail(name, problem)

    def read(self, name: str, value: object, read: Callable[[Any], T]) -> T:
        try:
            return read(value)
        except ValueError as error:
            raise PolicyError(f"{self._spell(name)}: {error}") from None

    def get(self, name: str, read: Callable[[Any], T], default: D) -> T | D:
        return self.read(name, self.values[name], read) if name in self.values else default

    def need(self, name: str, read: Callable[[Any], T]) -> T:
        if name not in self.values:
            self.fail(name, "this setting is missing. Add it.")
        return self.read(name, self.values[name], read)

    def table(self, name: str, known: str | None) -> "Table":
        return Table(self.values.get(name, {}), self._spell(name), known)

    def both(
        self, name: str, read: Callable[[Any], T], derive: Callable[[T], T] = lambda live: live
    ) -> Both[T]:
        """A value, or `{ live = …, sandbox = … }`. An unstated sandbox value is derived from the live one."""
        if not isinstance(self.values.get(name), Mapping):
            live = self.need(name, read)
            return live, derive(live)
        pair = self.table(name, "live sandbox")
        live = pair.need("live", read)
        return live, pair.get("sandbox", read, derive(live))
