"""The operations, carried out in Python for the memory and SQLite stores. Redis has them in Lua."""

from abc import ABC, abstractmethod
from typing import Any

from comporta.clock import Clock
from comporta.operations import (
    ABSENT,
    LAPSED_LEASE_KEPT,
    Advance,
    Change,
    Extend,
    Get,
    Lease,
    Names,
    Operation,
    Put,
    Reply,
)

Holders = dict[str, tuple[int, float]]  # owner: amount, until
UNSET = (0, 0)


class Tables(ABC):
    """Storage that the caller has to itself while it carries out changes."""

    counters: dict[str, tuple[int, int]]  # name: value, expires_at
    moved: dict[str, tuple[int, int]] | None = None  # those that were written, for tables that must know

    @abstractmethod
    def holders(self, name: str) -> Holders: ...

    @abstractmethod
    def set_holders(self, name: str, holders: Holders) -> None: ...

    @abstractmethod
    def record(self, name: str) -> list[str] | None: ...

    @abstractmethod
    def put(self, put: Put) -> None: ...

    @abstractmethod
    def names(self, names: Names) -> list[str]: ...

    def carry_out(self, change: Change, now: Clock) -> Reply:
        counters, operations, lead = self.counters, change.operations, change.lead
        seen: list[Any] = []
        for group in (operations[:lead], operations[lead:]) if lead else (operations,):
            advanced, others, holds = {}, None, True
            for operation in group:
                if type(operation) is Advance:
                    stored = counters.get(operation.name, UNSET)[0]
                    value = stored if stored > operation.floor else operation.floor
                    seen.append(value)
                    value += operation.step
                    if value > operation.ceiling:
                        holds = False
                    elif value != stored:
                        advanced[operation.name] = (value if value > 0 else 0, operation.expires_at)
                else:
                    met, saw = self._look(operation, now())
                    seen.append(saw)
                    others = others or []
                    others.append(operation)
                    holds = holds and met
            if not holds:
                return Reply(False, seen)
            if not change.peek:
                counters |= advanced
                if self.moved is not None:
                    self.moved |= advanced
                if others:
                    for operation in others:
                        self._write(operation, now())
        return Reply(True, seen)

    def _look(self, operation: Operation, now: float) -> tuple[bool, Any]:
        if isinstance(operation, Lease):
            held = sum([amount for amount, until in self.holders(operation.name).values() if until > now])
            beside = self.counters.get(operation.beside, UNSET)[0]
            return held + beside + operation.amount <= operation.ceiling, held
        if isinstance(operation, Extend):
            present = operation.owner in self.holders(operation.name)
            return present or not operation.required, present
        if isinstance(operation, Names):
            return True, self.names(operation)
        assert isinstance(operation, Get | Put)
        record = self.record(operation.name)
        return operation.expected in (None, record[0] if record else ABSENT), record or False

    def _write(self, operation: Operation, now: float) -> None:
        if isinstance(operation, Put):
            self.put(operation)
        elif isinstance(operation, Lease) and operation.amount:
            holders = self.holders(operation.name)
            if holders:
                # Looking at the oldest alone keeps the cost flat, and still clears them all in time.
                oldest = next(iter(holders))
                if holders[oldest][1] + LAPSED_LEASE_KEPT < now:
                    del holders[oldest]
            holders[operation.owner] = (operation.amount, operation.until)
            self.set_holders(operation.name, holders)
        elif isinstance(operation, Extend):
            holders = self.holders(operation.name)
            if lease := holders.pop(operation.owner, None):
                if operation.until:
                    holders[operation.owner] = (lease[0], operation.until)
                self.set_holders(operation.name, holders)


def holders_expire_at(holders: Holders) -> int:
    return int(max(until for _, until in holders.values())) + LAPSED_LEASE_KEPT
