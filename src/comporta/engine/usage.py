"""What an account has used, and changes to that from outside a request."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any

from comporta.engine.counters import USAGE_KEPT, counter_name, digest_of
from comporta.engine.deciding.decisions import Meters, decide
from comporta.engine.deciding.meters import Reading, meter_for
from comporta.engine.hooks import Hooks
from comporta.engine.identity.ledger import INCLUDED, Ledgers
from comporta.engine.identity.principals import Principal
from comporta.engine.identity.terms import read_ledgers, update_ledgers
from comporta.engine.subjects import users_subject
from comporta.flow import Flow
from comporta.operations import ABSENT, Advance, Change, Operation, Put
from comporta.policy.limits import Limit
from comporta.policy.values import UNLIMITED

_MEMBERS = (
    "account=conta plan=plano environment=ambiente timezone=fuso quotas=cotas name=nome limit=limite"
    " remaining=restante resets_at=renova_em used=uso day=dia month=mes credits=creditos overage=excedente"
    " unit=unidade"
)
_IN_PORTUGUESE = dict(pair.split("=") for pair in _MEMBERS.split())


@dataclass(frozen=True, slots=True)
class QuotaUsage:
    name: str
    limit: int | None  # None if unlimited, like the next but one
    period: str  # "day" or "month"
    remaining: int | None  # all that can still be spent, credits and overage included
    resets_at: datetime
    day: int  # used today
    month: int  # used this month
    credits: int | None = None  # the balance, if the account has had any in this period
    overage: int | None = None  # used so far, if the plan has any
    unit: str | None = None

    def document(self) -> dict[str, Any]:
        figures = {"name": self.name, "limit": self.limit, "remaining": self.remaining}
        times = {"resets_at": self.resets_at.isoformat(), "used": {"day": self.day, "month": self.month}}
        optional = {"credits": self.credits, "overage": self.overage, "unit": self.unit}
        return figures | times | {name: value for name, value in optional.items() if value is not None}


@dataclass(frozen=True, slots=True)
class Usage:
    account: str
    plan: str
    environment: str
    timezone: str
    quotas: tuple[QuotaUsage, ...]

    def document(self, language: str = "en") -> dict[str, Any]:
        """The body of the usage endpoint."""
        about = {"account": self.account, "plan": self.plan, "environment": self.environment}
        document = about | {"timezone": self.timezone, "quotas": [each.document() for each in self.quotas]}
        return _in_portuguese(document) if language == "pt" else document


def _in_portuguese(value: Any) -> Any:
    if isinstance(value, dict):
        return {_IN_PORTUGUESE[name]: _in_portuguese(each) for name, each in value.items()}
    return [_in_portuguese(each) for each in value] if isinstance(value, list) else value


def account_limits(principal: Principal) -> list[Limit]:
    """Those of its plan that are counted for the whole account."""
    return [limit for limit in principal.limits if limit.per in (None, ("account",))]


def read_limits(principal: Principal, limits: Iterable[Limit], now: float) -> Flow[list[Reading]]:
    """Where the account stands with each. Nothing is spent."""
    meters = Meters(meter_for(limit, 0, now, principal.entitlements.calendar) for limit in limits)
    return (yield from decide(meters, [principal.subject] * len(meters.all), now, peek=True)).readings


def read_quotas(principal: Principal, now: float) -> Flow[list[Reading]]:
    return read_limits(principal, principal.entitlements.quotas.values(), now)


def read_usage(principal: Principal, now: float) -> Flow[Usage]:
    quotas, calendar = principal.entitlements.quotas, principal.entitlements.calendar
    ledgers = (yield from read_ledgers(principal, now))[0]
    periods = {unit: calendar.period_at(now, unit) for unit in ("day", "month")}
    names = [
        counter_name(principal.subject, name, each.label) for name in quotas for each in periods.values()
    ]
    seen = iter((yield Change([Advance(name) for name in names])).seen if names else ())
    found = []
    for name, quota in quotas.items():
        day, month, unit, ledger = next(seen), next(seen), quota.rate.span.unit, ledgers.get(name)
        used = month if unit == "month" else day
        if ledger:
            ledger.divide(ledger.cycles[-1], used)  # the figures include what is reserved
        credits, overage = (ledger.cycles[-1].billed[0], ledger.cycles[-1].overage_used) if ledger else (0, 0)
        ceiling = ledger.ceiling if ledger else quota.count
        found.append(
            QuotaUsage(
                name,
                None if quota.count == UNLIMITED else quota.count,
                unit,
                None if ceiling >= UNLIMITED else max(ceiling - used, 0),
                datetime.fromtimestamp(periods[unit].ends_at, calendar.zone),
                day,
                month,
                ledger.balance if ledger and (ledger.credits or credits) else None,
                overage if quota.overage or overage else None,
                quota.unit,
            )
        )
    caller = principal.caller
    return Usage(caller.account, principal.plan.name, caller.environment, str(calendar.zone), tuple(found))


def read_days(principal: Principal, first: date, last: date) -> Flow[dict[str, dict[date, int]]]:
    """What each quota counted on each day from `first` to `last`."""
    days = [first + timedelta(days=offset) for offset in range((last - first).days + 1)]
    names = list(principal.policy.quotas)
    reads: list[Operation] = [
        Advance(counter_name(principal.subject, name, day.isoformat())) for name in names for day in days
    ]
    seen = iter((yield Change(reads)).seen if reads else ())
    return {name: {day: next(seen) for day in days} for name in names}


def record_rejection(principal: Principal, code: str, now: float, hooks: Hooks) -> Flow[list[str]]:
    quotas = [quota for quota in principal.entitlements.quotas.values() if code.lower() in quota.counts]
    yield from _record(principal, quotas, 1, now, hooks)
    return [quota.name for quota in quotas]


def spend(
    principal: Principal, user: str | None, unit: str, amount: int, id: str | None, now: float, hooks: Hooks
) -> Flow[bool]:
    """Record work that is done, whether or not it fits. False if its id has been recorded before."""
    limits = [*account_limits(principal), *principal.entitlements.quotas.values()]
    others: list[Operation] = []
    if id is not None:
        name = f"{principal.subject}spent:{digest_of(f'{unit}:{id}')}"
        others.append(Put(name, ABSENT, "spent", "", int(now) + USAGE_KEPT))
    for limit in principal.limits if user is not None else ():
        if limit.unit == unit and (subject := users_subject(limit, principal.subject, str(user))):
            others += meter_for(limit, 0, now, principal.entitlements.calendar).move(subject, amount, now)
    limits = [each for each in limits if each.unit == unit]
    return (yield from _record(principal, limits, amount, now, hooks, others, durable=id is not None))


def _record(
    principal: Principal,
    limits: list[Limit],
    amount: int,
    now: float,
    hooks: Hooks,
    others: Sequence[Operation] = (),
    durable: bool = False,
) -> Flow[bool]:
    readings = yield from read_limits(principal, limits, now)
    operations = [each for reading in readings for each in reading.meter.move(principal.subject, amount, now)]
    if (operations or others) and not (yield Change([*operations, *others], durable=durable)).applied:
        return False
    for reading in readings:
        if reading.limit.algorithm == "quota":
            hooks.report_use(principal, reading, reading.used + amount)
    return True


def clear_allowances(principal: Principal, now: float, quotas: bool) -> Flow[list[Operation]]:
    """Give the quotas back, and keep their record of use. Returns what clears the request limits."""

    def give_back(ledgers: Ledgers) -> list[Operation]:
        for name in principal.entitlements.quotas:
            cycle = ledgers[name].cycles[-1]
            cycle.returned = cycle.spent_of(INCLUDED)
        return []

    if quotas and principal.entitlements.quotas:
        yield from update_ledgers(principal, now, also=principal.entitlements.quotas, edit=give_back)
    meters = (
        meter_for(limit, 0, now, principal.entitlements.calendar) for limit in account_limits(principal)
    )
    return [each for meter in meters for each in meter.clear(principal.subject, now)]
