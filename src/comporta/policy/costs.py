"""What a route costs in a unit, such as tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from comporta.policy import values
from comporta.policy.table import Table

_settle = values.matching(
    r"openai|anthropic|response(\.[^.\s]+)+|header\.[A-Za-z0-9_-]+",
    'be "openai", "anthropic", a field such as "response.usage.total", or a header such as "header.X-Pages"',
)


@dataclass(frozen=True, slots=True)
class Cost:
    unit: str
    amount: int = 0  # reserved when no field says otherwise
    batch: bool = False  # reserved for each item instead
    fields: tuple[str, ...] = ()
    per_byte: Fraction = Fraction(0)
    settle: str | None = None  # where the answer states the true cost

    @property
    def depends_on_body(self) -> bool:
        return bool(self.batch or self.fields or self.per_byte)

    @property
    def is_a_guess(self) -> bool:
        """Whether the reservation stands in for a figure, and is not the price itself."""
        return bool(self.settle or self.fields or self.per_byte)


def read_costs(route: Table, units: set[str]) -> tuple[Cost, ...]:
    table = route.table("costs", None)
    for unit in table:
        if unit not in units:
            table.fail(unit, f"no limit or quota has this unit. {values.suggestion(unit, sorted(units))}")
    costs = tuple(_read_cost(table, unit) for unit in table)
    for cost in costs:
        if cost.batch and "batch" not in route:
            table.fail(cost.unit, "needs `batch`, which says what to count.")
    return costs


def _read_cost(costs: Table, unit: str) -> Cost:
    table, name, settle = costs, unit, None
    if isinstance(costs.values[unit], Mapping):
        table, name = costs.table(unit, "reserve settle"), "reserve"
        settle = table.get("settle", _settle, None)
    reserve = table.need(name, lambda value: value)
    if str(reserve).strip().lower() == "batch":
        return Cost(unit, batch=True, settle=settle)
    if not isinstance(reserve, Mapping):
        return Cost(unit, table.need(name, values.whole(0)), settle=settle)
    table = table.table(name, "field default per_byte")
    fields = table.get("field", values.each(values.matching(r"[^.]+(\.[^.]+)*", "name a field")), ())
    # With no default, leaving the field out would reserve nothing.
    amount = table.need("default", values.whole(0)) if fields else table.get("default", values.whole(0), 0)
    return Cost(unit, amount, False, fields, table.get("per_byte", _per_byte, Fraction(0)), settle)


def _per_byte(value: object) -> Fraction:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1000:
        raise ValueError(f"must be a number from 0 to 1000, with no quotes, not {value!r}.")
    return Fraction(str(value))  # as written, so that 0.1 of 30 bytes is 3 and not a little more
