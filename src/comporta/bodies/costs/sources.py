"""Where each kind of API reports a cost, and what counts as one."""

import math
import re
from functools import lru_cache
from typing import Any

from comporta.bodies.costs.members import Members, Selection

MAX_COST = 10**12


class Tally:
    """What the documents of one response have said of its cost so far."""

    selection: Selection
    figure: int | None = None
    at_least = 0
    problem: str | None = None

    def read(self, members: Members) -> None:
        raise NotImplementedError

    def reject(self, problem: str) -> None:
        self.figure, self.problem = None, problem

    def _report(self, *values: object, is_final: bool = True) -> None:
        """Takes the sum of the values that are not null, if there are any, in place of the last report."""
        total = None
        for value in values:
            if value is None:
                continue
            if type(value) is not int and type(value) is not float:
                return self.reject("The cost in the response is not a number.")
            if not 0 <= value <= MAX_COST - (total or 0):
                return self.reject("The cost in the response is not between 0 and 10^12.")
            total = (total or 0) + math.ceil(value)
        if total is not None:
            self.figure, self.at_least, self.problem = total if is_final else None, total, None
        return None


class _AtPath(Tally):
    def __init__(self, source: str) -> None:
        self._path, self.selection = _selection_at(source)

    def read(self, members: Members) -> None:
        self._report(_at(members, *self._path))


class _OpenAI(Tally):
    """Chat, completions and embeddings say prompt and completion. The Responses API says input and output."""

    _COUNTS = ("total_tokens", "prompt_tokens", "completion_tokens", "input_tokens", "output_tokens")
    # The marker cannot be "usage": when it is asked for, every chunk has that member, as null.
    selection = Selection(
        [(*parent, "usage", name) for name in _COUNTS for parent in ((), ("response",))], b'_tokens"'
    )

    def read(self, members: Members) -> None:
        usage = members.get("usage") or _at(members, "response", "usage")
        if not isinstance(usage, dict):
            return
        if (total := usage.get("total_tokens")) is not None:
            self._report(total)
        elif usage.get("prompt_tokens") is not None:
            self._report(usage["prompt_tokens"], usage.get("completion_tokens"))
        else:
            self._report(usage.get("input_tokens"), usage.get("output_tokens"))


class _Anthropic(Tally):
    """`input_tokens` leaves out cached input. A stream's counts are running totals, and may be omitted."""

    _COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
    selection = Selection(
        [("type",), ("delta", "stop_reason")]
        + [(*parent, "usage", name) for name in _COUNTS for parent in ((), ("message",))],
        b'"message_',
    )

    def __init__(self) -> None:
        self._counts: Members = {}
        self._has_delta = False

    def read(self, members: Members) -> None:
        kind = members.get("type")
        usage = members.get("usage") or _at(members, "message", "usage")
        if isinstance(usage, dict):
            self._counts.update({name: usage[name] for name in self._COUNTS if usage.get(name) is not None})
            self._has_delta = kind == "message_delta"
            is_final = _at(members, "delta", "stop_reason") if self._has_delta else kind != "message_start"
            self._report(*self._counts.values(), is_final=bool(is_final))
        elif kind == "message_stop" and self._has_delta:
            self._report(*self._counts.values())


def tally_for(source: str) -> Tally:
    if source == "openai":
        return _OpenAI()
    return _Anthropic() if source == "anthropic" else _AtPath(source)


@lru_cache(maxsize=1024)
def _selection_at(source: str) -> tuple[list[str], Selection]:
    start, *path = source.split(".")
    if start != "response" or not path or not all(path):
        raise ValueError(f'A cost is read from "openai", "anthropic" or "response.FIELD", not {source!r}.')
    # Some writers escape any other character.
    plain_end = re.split(r"[^A-Za-z0-9_-]", f'"{path[-1]}')[-1]
    return path, Selection([path], f'{plain_end}"'.encode())


def _at(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value
