"""Limits for code that serves no request: jobs, queues and bots."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from math import ceil, inf
from operator import attrgetter

from msgspec import Struct

from comporta.bounded import BoundedCache
from comporta.engine.meters import Bill
from comporta.engine.subjects import digest_of
from comporta.engine.tariffs import Tariff
from comporta.engine.usage import clearing
from comporta.flow import Flow, Sleep
from comporta.operations import Change, Reply, partition_of
from comporta.policy import Policy, values
from comporta.policy.limits import Limit
from comporta.stores.base import PING, Store

_log = logging.getLogger("comporta")
_remaining = attrgetter("remaining")

Limits = str | Sequence[str]
"""Names under the policy's `[limits]`, or limits spelt out such as "5/minute"."""


class Decision(Struct, frozen=True, gc=False):
    """True if allowed. With several limits, the figures are those of the tightest."""

    allowed: bool
    limit: int
    remaining: int
    reset_after: int
    retry_after: int  # 0 if allowed

    def __bool__(self) -> bool:
        return self.allowed


@lru_cache(maxsize=32_768)
def _subject(text: str) -> str:
    digest = digest_of(str(text))
    return f"{partition_of(digest)}call:{digest}:"


def _checked(cost: int, limit: Limit) -> int:
    if type(cost) is not int or not 0 < cost <= limit.capacity:
        raise ValueError(f"A cost of {cost!r} can never fit: {limit} takes from 1 to {limit.capacity}.")
    return cost


def change_by(tariff: Tariff, subject: str) -> Change:
    return Change(tariff.charge(_subject(subject), []))


def allowed_by(tariff: Tariff, reply: Reply) -> Decision:
    """Of a change that was applied. Otherwise nothing was spent, and `Calls.take` works out the wait."""
    if len(reply.seen) == 1:
        meter, remaining = tariff.meters[0], tariff.room[0] - reply.seen[0]
    else:
        figures = tariff.remaining(reply.seen)
        remaining = min(figures)
        meter = tariff.meters[figures.index(remaining)]
    return Decision(True, meter.count, remaining, meter.reset_after, 0)


class Calls:
    def __init__(self, policy: Policy, store: Store) -> None:
        self._policy, self._store = policy, store
        self._resolved: BoundedCache[str | tuple[str, ...], list[Limit]] = BoundedCache(1024)
        self._tariffs: BoundedCache[tuple[object, int, int], Tariff | None] = BoundedCache(256)

    def tariff(self, limits: Limits, cost: int) -> Tariff | None:
        """None unless these are fixed windows, and the store's time is known."""
        now = self._store.now()
        kind = limits if type(limits) is str else tuple(limits), cost, int(now)
        try:
            return self._tariffs[kind]
        except KeyError:
            charges = [(limit, _checked(cost, limit)) for limit in self._resolve(limits)]
            if not self._store.ready:
                return None
            return self._tariffs.keep(
                kind, Tariff(charges, now, self._policy.timezone) if Tariff.covers(charges) else None
            )

    def _limit(self, name: str) -> Limit:
        if both := self._policy.limits.get(name):
            if both[0].algorithm == "concurrency":
                raise ValueError(f"{name!r} limits concurrency, which only a route can hold.")
            return both[0]
        if not name.lstrip()[:1].isdigit():
            raise ValueError(
                f"The policy has no limit {name!r}. {values.suggestion(name, self._policy.limits)}"
            )
        rate = values.rate(name)
        return Limit(str(rate.amount), rate, "route_limit", owner="spelt.")

    def _resolve(self, limits: Limits) -> list[Limit]:
        names = limits if isinstance(limits, str) else tuple(limits)
        if resolved := self._resolved.get(names):
            return resolved
        if not names:
            raise ValueError("Give at least one limit.")
        found = map(self._limit, [names] if isinstance(names, str) else names)
        return self._resolved.keep(names, list({limit.counter: limit for limit in found}.values()))

    def _bill(self, resolved: list[Limit], subject: str, cost: int) -> Bill:
        bill, subject = Bill(self._store.now(), self._policy.timezone), _subject(subject)
        for limit in resolved:
            bill.add(limit, subject, _checked(cost, limit))
        return bill

    def take(
        self, limits: Limits, subject: str, cost: int, peek: bool = False, patience: float = 0
    ) -> Flow[Decision]:
        """`patience` is how many seconds it may sleep, in all, for its turn."""
        if not self._store.ready:
            yield PING
        resolved = self._resolve(limits)
        while True:
            bill = self._bill(resolved, subject, cost)
            if (yield from bill.decide(peek=peek)).applied:
                wait = 0.0
                break
            if shadows := [meter.limit for meter in bill.meters if meter.limit.shadow and not meter.fits]:
                _log.info("The shadow limit %s would have refused a call.", shadows[0].name)
                resolved = [limit for limit in resolved if limit not in shadows]
                if not resolved:
                    wait = 0.0
                    break
                continue
            wait = max(meter.wait for meter in bill.meters if not meter.fits)
            if wait > patience:
                break
            yield Sleep(wait)
            patience -= max(wait, self._store.now() - bill.now)
        tightest = bill.meters[0] if len(bill.meters) == 1 else min(bill.meters, key=_remaining)
        return Decision(not wait, tightest.count, tightest.remaining, tightest.reset_after, ceil(wait))

    def wait(self, limits: Limits, subject: str, cost: int, timeout: float | None) -> Flow[Decision]:
        return self.take(limits, subject, cost, patience=inf if timeout is None else timeout)

    def reset(self, limits: Limits, subject: str) -> Flow[None]:
        if not self._store.ready:
            yield PING
        yield Change(clearing(self._bill(self._resolve(limits), subject, 1)))
