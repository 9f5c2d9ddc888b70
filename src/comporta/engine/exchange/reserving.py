"""What a request reserves in each unit, going by its body."""

from collections.abc import Mapping
from fractions import Fraction
from math import ceil
from typing import TYPE_CHECKING

from msgspec import Struct

from comporta.engine.request import Refusal
from comporta.policy.costs import Cost

if TYPE_CHECKING:
    from comporta.vendors.model_request import ModelRequest

_NO_MAXIMUM = (0, -1)  # Callers of model servers send these to ask for no maximum.
_LARGEST = 10**100  # A larger maximum is cut to this, which fits no limit but can still be printed.


class BodyFacts(Struct, frozen=True, gc=False):
    """What has been read from a whole body."""

    size: int
    items: int  # the number of items, if the body is a batch
    fields: Mapping[str, object]
    model_request: "ModelRequest | None"  # what the request asks of a model, if a cost names a vendor


def reservation_for(cost: Cost, body: BodyFacts) -> int:
    """The amount to reserve: a batch's items, or the request's maximum plus its input and its bytes."""
    if cost.batch:
        return body.items
    maximum = _maximum(cost, body.fields)
    for_input: int | Fraction = body.size * cost.per_byte if cost.per_byte else 0
    if cost.vendor and cost.fields and body.model_request:
        maximum *= body.model_request.choices  # Each answer that is asked for may reach the maximum.
        if cost.reserves_input:
            for_input += body.model_request.input_tokens
    # A plain `reserve = 500` is in the cost's own unit. Any other reservation counts tokens.
    if cost.weights and cost.depends_on_body:
        return cost.weights.price(for_input, output=maximum)
    return maximum + ceil(for_input)


def _maximum(cost: Cost, fields: Mapping[str, object]) -> int:
    """The maximum that the request names, such as `max_tokens`.

    If it names two, the larger counts, because the application may obey either.
    """
    named = [_number_in(cost, name, fields[name]) for name in cost.fields if name in fields]
    return max(named) if named else cost.amount


def _number_in(cost: Cost, name: str, value: object) -> int:
    """The maximum that the field `name` gives. Raises a Refusal unless it is a whole number from 0 up."""
    if type(value) is int and 0 < value < _LARGEST:  # The usual value is tried first, for speed.
        return value
    # A number given as text may come from the query, which a model server ignores. So such a number can
    # raise the reservation above the policy's default amount, but never lower it.
    if isinstance(value, str) and cost.reserves_input and value.isascii() and value.isdigit():
        return max(int(value[:100]), cost.amount)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise Refusal("invalid_cost", field=name)
    if cost.vendor and value in _NO_MAXIMUM:
        return cost.amount
    if not value >= 0 or value % 1 != 0:  # Written this way, it refuses NaN and infinity too.
        raise Refusal("invalid_cost", field=name)
    return min(int(value), _LARGEST)
