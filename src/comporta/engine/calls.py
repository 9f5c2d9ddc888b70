"""Limits for code that serves no request: jobs, queues and bots."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from comporta.bounded import BoundedCache
from comporta.engine.meters import Bill
from comporta.engine.subjects import digest_of
from comporta.engine.usage import clearing
from comporta.flow import Flow, Sleep
from comporta.operations import Change, partition_of
from comporta.policy import Policy, values
from comporta.policy.limits import Limit
from comporta.stores.base import PING, Store

Limits = str | Sequence[str]
"""Names under the policy's `[limits]`, or limits spelt out such as "5/minute"."""


class Decision(NamedTuple):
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
    digest = digest_of(text)
    return f"{partition_of(digest)}call:{digest}:"


class Calls:
    def __init__(self, policy: Policy, store: Store) -> None:
        self._policy, self._store = policy, store
        self._resolved: BoundedCache[str | tuple[str, ...], list[Limit]] = BoundedCache(1024)

    def _resolve(self, name: str) -> Limit:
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

    def _bill(self, limits: Limits, subject: str, cost: int) -> Bill:
        names = limits if isinstance(limits, str) else tuple(limits)
        resolved = self._resolved.get(names)
        if not resolved:
            found = map(self._resolve, [names] if isinstance(names, str) else names)
            resolved = self._resolved.keep(names, list({limit.counter: limit for limit in found}.values()))
            if not resolved:
                raise ValueError("Give at least one limit.")
        bill, subject = Bill(self._store.now(), self._policy.timezone), _subject(str(subject))
        for limit in resolved:
            if type(cost) is not int or not 0 < cost <= limit.capacity:
                raise ValueError(
                    f"A cost of {cost!r} can never fit: {limit} takes from 1 to {limit.capacity}."
                )
            bill.add(limit, subject, cost)
        return bill

    def take(self, limits: Limits, subject: str, cost: int, peek: bool = False) -> Flow[Decision]:
        if not self._store.ready:
            yield PING
        bill = self._bill(limits, subject, cost)
        yield from bill.decide(peek=peek)
        tightest, retry_after = bill.meters[0], 0
        for meter in bill.meters:
            if not meter.fits and not meter.limit.shadow:
                retry_after = max(retry_after, meter.retry_after)
            if meter.remaining < tightest.remaining:
                tightest = meter
        return Decision(
            not retry_after, tightest.count, tightest.remaining, tightest.reset_after, retry_after
        )

    def wait(self, limits: Limits, subject: str, cost: int, timeout: float | None) -> Flow[Decision]:
        started_at = self._store.now()
        while not (decision := (yield from self.take(limits, subject, cost))):
            now = self._store.now()
            if timeout is not None and now + decision.retry_after - 1 >= started_at + timeout:
                break
            yield Sleep(decision.retry_after)
        return decision

    def reset(self, limits: Limits, subject: str) -> Flow[None]:
        if not self._store.ready:
            yield PING
        yield Change(clearing(self._bill(limits, subject, 1)))
