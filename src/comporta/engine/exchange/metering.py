"""What one request costs in each unit: as estimated from its body, and as its answer turns out."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from math import ceil
from typing import TYPE_CHECKING

from comporta.engine.request import Refusal
from comporta.policy.costs import Cost
from comporta.policy.routes import Route
from comporta.policy.values import MAX_COUNT

if TYPE_CHECKING:
    from comporta.bodies.costs import CostReader

_log = logging.getLogger("comporta")
_is_a_figure = re.compile(r"[0-9]{1,13}(\.[0-9]{1,30})?").fullmatch


def exact_amount(amount: object) -> int | Fraction:
    if isinstance(amount, bool) or not isinstance(amount, int | float) or not 0 <= amount <= MAX_COUNT:
        raise ValueError(f"A cost must be a number from 0 to {MAX_COUNT}, not {amount!r}.")
    return amount if isinstance(amount, int) else Fraction(str(amount))  # as written: ten of 0.1 are 1


def checked_amount(amount: object) -> int:
    return ceil(exact_amount(amount))


class Metering:
    __slots__ = ("_readers", "_reported", "_route", "_stated", "feeds", "reserved")

    def __init__(self, route: Route) -> None:
        self._route = route
        self.reserved = {cost.unit: cost.amount for cost in route.costs}
        self._stated: dict[str, int | Fraction] = {}  # by the application, which wins
        self._reported: dict[str, int] = {}  # in a header of the route's choosing
        self._readers: dict[str, CostReader] = {}
        self.feeds: list[Callable[[bytes], None]] = []  # each is to be given the answer's body

    def estimate(self, size: int, items: int, fields: Mapping[str, object]) -> None:
        for cost in self._route.costs:
            amount = items if cost.batch else _asked_for(cost, fields)
            self.reserved[cost.unit] = amount - -size * cost.per_byte.numerator // cost.per_byte.denominator

    def charge(self, unit: str, amount: int | Fraction) -> None:
        self._stated[unit] = min(self._stated.get(unit, 0) + amount, MAX_COUNT)

    def begin(self, headers: Mapping[bytes, bytes], lines: Iterable[tuple[bytes, bytes]]) -> None:
        """`headers` has the last of the answer's header `lines` of each name."""
        if b"comporta-cost" in headers:
            self._read_stated(b",".join(value for name, value in lines if name.lower() == b"comporta-cost"))
        for cost in self._route.costs:
            if cost.settle and cost.settle.startswith("header."):
                text = headers.get(cost.settle[7:].lower().encode(), b"").decode("latin-1").strip()
                if text and (figure := self._figure(text, cost.settle[7:])) is not None:
                    self._reported[cost.unit] = figure
            elif cost.settle and cost.unit not in self._stated:
                from comporta.bodies.costs import CostReader  # it loads the decompressors

                kind, coding = (headers.get(name, b"") for name in (b"content-type", b"content-encoding"))
                reader = CostReader(cost.settle, kind.decode("latin-1"), coding.decode("latin-1"))
                self._readers[cost.unit] = reader
                self.feeds.append(reader.feed)

    def _read_stated(self, header: bytes) -> None:
        for entry in filter(str.strip, header.decode("latin-1").split(",")):
            unit, _, text = map(str.strip, entry.partition("="))
            if unit not in self.reserved:
                self._log(f"Comporta-Cost names {unit[:64]!r}, in which the route has no cost.")
            elif (figure := self._figure(text, "Comporta-Cost")) is not None:
                self._stated[unit] = figure

    def costs(self, succeeded: bool) -> tuple[dict[str, int], list[str]]:
        """The cost in each unit, and the units in which it is only an estimate.

        With no figure, work that was done costs what was reserved, and an error costs nothing.
        """
        costs = dict(self.reserved) if succeeded else dict.fromkeys(self.reserved, 0)
        figures: dict[str, int] = {}
        for unit, reader in self._readers.items():
            figure = reader.figure()  # it stands if the stream is cut after it, as clients do at `[DONE]`
            if reader.problem:
                self._log(reader.problem)
            if figure is None:
                costs[unit] = max(costs[unit], reader.at_least)
            else:
                figures[unit] = figure
        figures |= self._reported
        for unit, amount in self._stated.items():
            figures[unit] = ceil(amount)
        estimated = [cost.unit for cost in self._route.costs if cost.is_a_guess and cost.unit not in figures]
        return costs | figures if figures else costs, estimated

    def _figure(self, text: str, header: str) -> int | None:
        if _is_a_figure(text) and float(text) <= MAX_COUNT:
            return ceil(float(text))
        self._log(f"{header} gives {text[:40]!r}, which is not a number from 0 to {MAX_COUNT}.")
        return None

    def _log(self, problem: str) -> None:
        _log.warning("A cost on %s is ignored. %s", self._route.name, problem)


def _asked_for(cost: Cost, fields: Mapping[str, object]) -> int:
    for name in cost.fields:
        if (value := fields.get(name)) is None:
            continue
        # Text may be from the query or a form, which the application would pass over for a larger number.
        if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0 or value % 1 != 0:
            raise Refusal("invalid_cost", field=name)
        return min(int(value), 10**100)
    return cost.amount
