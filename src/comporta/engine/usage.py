"""What an account has used, and changes to that from outside a request."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any, cast

from comporta.engine.hooks import Hooks
from comporta.engine.meters import Bill, Quota
from comporta.engine.principals import Principal
from comporta.flow import Flow
from comporta.operations import UNBOUNDED, Advance, Change, Operation

_MEMBERS = {
    "en": "account plan environment timezone quotas name limit remaining resets_at used day month".split(),  # noqa: SIM905
    "pt": "conta plano ambiente fuso cotas nome limite restante renova_em uso dia mes".split(),  # noqa: SIM905
}


@dataclass(frozen=True, slots=True)
class QuotaUsage:
    name: str
    limit: int
    period: str  # "day" or "month"
    remaining: int
    resets_at: datetime
    day: int  # used today
    month: int  # used this month


@dataclass(frozen=True, slots=True)
class Usage:
    account: str
    plan: str
    environment: str
    timezone: str
    quotas: tuple[QuotaUsage, ...]

    def document(self, language: str = "en") -> dict[str, Any]:
        """The body of the usage endpoint."""
        *head, quotas, name, limit, remaining, resets_at, used, day, month = _MEMBERS[language]
        listed = [
            {
                name: each.name,
                limit: each.limit,
                remaining: each.remaining,
                resets_at: each.resets_at.isoformat(),
                used: {day: each.day, month: each.month},
            }
            for each in self.quotas
        ]
        about = self.account, self.plan, self.environment, self.timezone
        return {**dict(zip(head, about, strict=True)), quotas: listed}


def read_quotas(principal: Principal, now: float) -> Flow[list[Quota]]:
    bill = Bill(now, principal.zone)
    for name in principal.policy.quotas:
        bill.add(principal.quota(name), principal.subject, 0)
    if bill.meters:
        yield from bill.decide(peek=True)
    return cast(list[Quota], bill.meters)


def read_usage(principal: Principal, now: float) -> Flow[Usage]:
    quotas = tuple(
        QuotaUsage(
            meter.limit.name,
            meter.count,
            meter.limit.rate.span.unit,
            meter.remaining,
            datetime.fromtimestamp(meter.period.ends_at, principal.zone),
            meter.used_today,
            meter.used_this_month,
        )
        for meter in (yield from read_quotas(principal, now))
    )
    caller = principal.caller
    return Usage(caller.account, principal.plan.name, caller.environment, str(principal.zone), quotas)


def read_days(principal: Principal, first: date, last: date) -> Flow[dict[str, dict[date, int]]]:
    """What each quota counted on each day from `first` to `last`."""
    days = [first + timedelta(days=offset) for offset in range((last - first).days + 1)]
    names = list(principal.policy.quotas)
    reads: list[Operation] = [
        Advance(f"{principal.subject}{principal.quota(name).counter}{day.isoformat()}")
        for name in names
        for day in days
    ]
    seen = iter((yield Change(reads)).seen if reads else ())
    return {name: {day: next(seen) for day in days} for name in names}


def record_rejection(principal: Principal, code: str, now: float, hooks: Hooks) -> Flow[list[str]]:
    meters = [
        meter for meter in (yield from read_quotas(principal, now)) if code.lower() in meter.limit.counts
    ]
    if meters:
        yield Change([operation for meter in meters for operation in meter.move(1)])
    for meter in meters:
        for hook in hooks.quota_used:
            hook(principal, meter, meter.used + 1)
    return [meter.limit.name for meter in meters]


def clearing(bill: Bill) -> list[Operation]:
    """The operations that put a bill's counters back to zero."""
    counters = [each for each in bill.operations if isinstance(each, Advance)]
    return [Advance(each.name, 0, -UNBOUNDED, UNBOUNDED, each.expires_at) for each in counters]


def clear_allowances(principal: Principal, now: float, quotas: bool) -> Flow[list[Operation]]:
    bill = Bill(now, principal.zone)
    for limit in principal.limits:
        bill.add(limit, principal.subject, 1)
    operations = clearing(bill)
    for meter in (yield from read_quotas(principal, now)) if quotas else ():
        operations += meter.move(-meter.settled)  # the month loses what the day does
    return operations
