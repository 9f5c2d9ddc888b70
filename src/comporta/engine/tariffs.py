"""Fixed windows charge every subject alike until one of them turns, so their bill is worked out once.

A tariff handles only the request that passes. Any other reply goes to the meters, whose bill has
the same operations in the same order.
"""

from collections.abc import Sequence
from datetime import tzinfo
from operator import sub
from typing import Any, cast

from comporta.engine.meters import Bill
from comporta.operations import Advance, Operation
from comporta.policy.limits import Limit


class Tariff:
    __slots__ = ("_steps", "meters", "room")

    def __init__(self, charges: Sequence[tuple[Limit, int]], now: float, zone: tzinfo) -> None:
        bill = Bill(now, zone)
        self.meters = [bill.add(limit, "", cost) for limit, cost in charges]
        counters = cast(list[Advance], bill.operations)
        self._steps = [(each.name, each.step, each.ceiling, each.expires_at) for each in counters]
        self.room = [each.ceiling - each.step for each in counters]  # less what was seen, it is what remains

    @staticmethod
    def covers(charges: Sequence[tuple[Limit, int]]) -> bool:
        return all(
            limit.algorithm == "fixed" and not limit.shadow and cost <= limit.count for limit, cost in charges
        )

    def charge(self, subject: str, operations: list[Operation]) -> list[Operation]:
        for name, step, ceiling, expires_at in self._steps:
            operations.append(Advance(subject + name, 0, step, ceiling, expires_at))
        return operations

    def remaining(self, seen: list[Any]) -> tuple[int, ...]:
        return tuple(map(sub, self.room, seen))
