"""What paid for an account's use of a quota: its plan, its credits or overage.

Requests move only the period's counter, under a ceiling that sums all three. The ledger divides the
counter's growth among them, in that order, each time before the terms change. So no unit is divided
twice or left out, and requests pay nothing for it. An account with only its plan has no ledger.
"""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain
from math import inf

from msgspec import Struct, json, structs

from comporta.clock import DAY, month_label
from comporta.engine.counters import HELD, USAGE_KEPT, counter_name, digest_of
from comporta.engine.identity.principals import Entitlements, Principal, with_extras
from comporta.engine.identity.records import revised
from comporta.flow import Flow
from comporta.operations import ABSENT, UNBOUNDED, Advance, Change, Get, Lease, Operation, Put
from comporta.stores.base import MARK_FORMAT

INCLUDED, OVERAGE = "included", "overage"  # any other source is a credit's id after a `+`
# A worker that still ran the last policy may have written its terms after ours.
_RECHECK_AFTER = 600
_EXPIRED_KEPT = 31 * 86400


class StoredCredit(Struct):
    id: str
    amount: int
    left: int
    added_at: float
    expires_at: float | None = None


class Cycle(Struct):
    """One period of one quota."""

    label: str
    first_day: str
    last_day: str
    included: int
    overage: int
    spent: list[tuple[str, int]]  # by source, in order
    returned: int = 0  # of the included amount, by resets
    earlier: tuple[int, int] = (0, 0)  # credits and overage in its counter that closed cycles have billed

    def spent_of(self, source: str) -> int:
        return sum(amount for each, amount in self.spent if each == source)

    @property
    def used(self) -> int:
        return sum(self.earlier) + sum(amount for _, amount in self.spent)

    @property
    def billed(self) -> tuple[int, int]:
        """What credits and overage paid for."""
        overage = self.spent_of(OVERAGE)
        return self.used - sum(self.earlier) - self.spent_of(INCLUDED) - overage, overage

    @property
    def overage_used(self) -> int:
        return self.earlier[1] + self.spent_of(OVERAGE)

    @property
    def is_daily(self) -> bool:
        return self.label == self.first_day

    @property
    def included_left(self) -> int:
        return max(self.included + self.returned - self.spent_of(INCLUDED), 0)


class Ledger(Struct):
    credits: list[StoredCredit] = []  # soonest to expire first
    cycles: list[Cycle] = []  # the last two: a request that began in the earlier may still be running
    closed: dict[str, tuple[int, int]] = {}  # what was billed in older ones, by their first day
    expired: list[StoredCredit] = []  # lately, with something left for use that is reported late

    @property
    def balance(self) -> int:
        return sum(credit.left for credit in self.credits)

    @property
    def ceiling(self) -> int:
        cycle = self.cycles[-1]
        return cycle.used + cycle.included_left + self.balance + max(cycle.overage - cycle.overage_used, 0)

    def billed(self, first_day: str, last_day: str) -> tuple[int, int]:
        """What credits and overage paid for in the periods that began on these days."""
        periods = [*self.closed.items(), *((cycle.first_day, cycle.billed) for cycle in self.cycles)]
        within = [figures for day, figures in periods if first_day <= day <= last_day]
        return sum(each[0] for each in within), sum(each[1] for each in within)

    def add(self, credit: StoredCredit) -> None:
        self.credits = sorted([*self.credits, credit], key=lambda each: each.expires_at or inf)

    def divide_late(self, period: Cycle, used: int, amount: int, since: float, now: float) -> None:
        """Account for more use in a period whose counter is at `used`, with the credits valid at `since`."""
        cycle = next((each for each in self.cycles if each.label == period.label), period)
        if cycle is period:
            cycle.earlier = self.billed(cycle.first_day, cycle.last_day)
            cycle.spent = [(INCLUDED, max(used - cycle.used, 0))]
        valid = self.credits
        self.credits = [*(each for each in self.expired if since < (each.expires_at or 0)), *valid]
        self.divide(cycle, cycle.used + amount)
        self.credits = valid
        if cycle is period:
            self.close(cycle, now)

    def divide(self, cycle: Cycle, used: int) -> None:
        """Account for a counter that now stands at `used`."""
        credits = {"+" + credit.id: credit for credit in self.credits}
        while cycle.spent and cycle.used > used:  # a reservation was given back
            source, amount = cycle.spent.pop()
            back = min(amount, cycle.used + amount - used)
            cycle.spent += [(source, amount - back)] * (back < amount)
            if source in credits:
                credits[source].left += back
        # A request may cost more than it reserved. Where no overage was agreed to, that is not billed.
        rest = OVERAGE if cycle.overage else INCLUDED
        sources = [(INCLUDED, cycle.included_left), *((name, each.left) for name, each in credits.items())]
        for source, room in (*sources, (rest, used)):
            if (amount := min(room, used - cycle.used)) > 0:
                if source in credits:
                    credits[source].left -= amount
                if cycle.spent and cycle.spent[-1][0] == source:
                    amount += cycle.spent.pop()[1]
                cycle.spent.append((source, amount))

    def turn(self, cycle: Cycle, used: int, now: float) -> bool:
        """Put the terms of `cycle` in force, and drop what has ended. False if that changes nothing."""
        last = self.cycles[-1] if self.cycles else None
        before = last and (last.label, last.included, last.overage), len(self.credits)
        continues = last is not None and last.is_daily == cycle.is_daily
        # A day's use is in its month's counter too, so a day and a month must never both be open.
        while self.cycles and not continues:
            self.close(self.cycles.pop(0), now)
        same = next((each for each in self.cycles if each.label == cycle.label), cycle)
        if same is cycle:
            cycle.earlier = self.billed(cycle.first_day, cycle.last_day)
            if not continues and used > cycle.used:  # the rest was within the plan of its time
                cycle.spent = [(INCLUDED, used - cycle.used)]
        same.included, same.overage = cycle.included, cycle.overage
        self.cycles = [*(each for each in self.cycles if each is not same), same]
        while len(self.cycles) > 2:
            self.close(self.cycles.pop(0), now)
        in_use = {source for each in self.cycles for source, _ in each.spent}
        self.expired = [
            credit
            for credit in (*self.expired, *self.credits)
            if credit.left and now - _EXPIRED_KEPT < (credit.expires_at or inf) <= now
        ]
        self.credits = [
            credit
            for credit in self.credits
            if now < (credit.expires_at or inf) and (credit.left or "+" + credit.id in in_use)
        ]
        self.divide(same, used)
        return before != ((same.label, same.included, same.overage), len(self.credits))

    def close(self, cycle: Cycle, now: float) -> None:
        (credits, overage), earlier = cycle.billed, self.closed.get(cycle.first_day, (0, 0))
        if credits or overage:
            self.closed[cycle.first_day] = earlier[0] + credits, earlier[1] + overage
        oldest = datetime.fromtimestamp(max(now - USAGE_KEPT - 62 * 86400, 0), UTC).date().isoformat()
        self.closed = {day: figures for day, figures in self.closed.items() if day >= oldest}


Ledgers = dict[str, Ledger]  # by quota
Edit = Callable[[Ledgers], list[Operation]]
"""Changes ledgers that are up to date, and gives what to write with them."""

_decode = json.Decoder(Ledgers).decode


def ledger_name(subject: str) -> str:
    return subject + "ledger"


def receipt_name(subject: str, credit_id: str) -> str:
    """A record that says for good that the credit was added. A ledger forgets those that are spent."""
    return f"{subject}credit:{digest_of(credit_id)}"


def parse_ledgers(record: list[str] | bool) -> Ledgers:
    return _decode(record[1]) if isinstance(record, list) else {}


def open_counters(subject: str, ledgers: Ledgers) -> list[str]:
    return [counter_name(subject, quota, each.label) for quota in ledgers for each in ledgers[quota].cycles]


def catch_up(subject: str, ledgers: Ledgers, counters: Mapping[str, int]) -> None:
    """Divide all use so far, under the terms that were in force for it."""
    for quota, ledger in ledgers.items():
        for cycle in ledger.cycles:
            ledger.divide(cycle, counters[counter_name(subject, quota, cycle.label)])


def read_ledgers(
    principal: Principal, now: float, record: list[str] | bool | None = None, also: Collection[str] = ()
) -> Flow[tuple[Ledgers, str, bool]]:
    """An account's ledgers as of now, with one for each quota that has overage and each in `also`.

    They leave out the units that are reserved. `record` is the stored one, if it is at hand.
    With them come that record's tag, and whether its terms are out of date. Nothing is written.
    """
    subject, entitlements = principal.subject, principal.entitlements
    if record is None:
        (record,) = (yield Change([Get(ledger_name(subject))])).seen
    ledgers, changed = parse_ledgers(record or False), False
    kept = [name for name, each in entitlements.quotas.items() if each.overage or name in (*ledgers, *also)]
    if kept or ledgers:
        counters = yield from _settled_use(principal, ledgers, kept, now)
        catch_up(subject, ledgers, counters)
        for name in kept:
            cycle = _cycle_at(entitlements, name, now)
            used = counters[counter_name(subject, name, cycle.label)]
            changed |= ledgers.setdefault(name, Ledger()).turn(cycle, used, now)
    return ledgers, _tag_of(record), changed


def update_ledgers(
    principal: Principal,
    now: float,
    record: list[str] | bool | None = None,
    also: Collection[str] = (),
    edit: Edit | None = None,
    announcing: Sequence[Operation] = (),
) -> Flow[Ledgers | None]:
    """Put the principal's terms in force. None if a condition that `edit` gave does not hold.

    `announcing` goes with any write.
    """
    while True:
        ledgers, tag, changed = yield from read_ledgers(principal, now, record, also)
        if not (changed or edit):
            return ledgers
        others = [*edit(ledgers), MARK_FORMAT] if edit else []
        put = _putting(principal, ledgers, tag)
        reply = yield Change([put, *others, *announcing], durable=True, replicated=edit is not None)
        if reply.applied:
            return ledgers
        if _tag_of(record := reply.seen[0]) == tag:
            return None


def record_late(
    principal: Principal, quota: str, amount: int, at: float, since: float, moves: list[Operation], now: float
) -> Flow[None]:
    """Carry out the `moves` that count an outage's use, and bill it under the principal's terms.

    `at` is in its period, and `since` is when the outage began.
    """
    subject, entitlements = principal.subject, principal.entitlements
    while True:
        ledgers, tag, _ = yield from read_ledgers(principal, now)
        if quota not in ledgers or quota not in entitlements.quotas:
            yield Change(moves, durable=True)
            return
        period = _cycle_at(entitlements, quota, at)
        (used,) = (yield Change([Advance(counter_name(subject, quota, period.label))])).seen
        ledgers[quota].divide_late(period, used, amount, since, now)
        told = revised(str(principal.caller.account), now)
        reply = yield Change([_putting(principal, ledgers, tag), *moves, told], durable=True)
        if reply.applied or _tag_of(reply.seen[0]) == tag:
            return


def _putting(principal: Principal, ledgers: Ledgers, tag: str) -> Put:
    return Put(ledger_name(principal.subject), tag, secrets.token_hex(8), json.encode(ledgers).decode())


def _tag_of(record: list[str] | bool | None) -> str:
    return record[0] if isinstance(record, list) else ABSENT


def _settled_use(
    principal: Principal, ledgers: Ledgers, quotas: list[str], now: float
) -> Flow[dict[str, int]]:
    """The counters of the open cycles and of today, less the estimates of the requests that are running.

    What an estimate gives back is used again by later requests, and must not keep the terms of its time.
    """
    subject, entitlements = principal.subject, principal.entitlements
    labels = [entitlements.calendar.period_at(now, unit).label for unit in ("day", "month")]
    current = {quota: [counter_name(subject, quota, label) for label in labels] for quota in quotas}
    estimated = [names for quota, names in current.items() if entitlements.quotas[quota].unit]
    counters = dict.fromkeys(chain(open_counters(subject, ledgers), *current.values()))
    reads: list[Operation] = [Advance(name) for name in counters]
    reads += (Lease(name + HELD, "", 0, UNBOUNDED, now) for name in chain(*estimated))
    seen = iter((yield Change(reads)).seen)
    used = {name: next(seen) for name in counters}
    for names in estimated:
        held = sum(next(seen) for _ in names)  # a request holds on one of the two, and counts in both
        used |= {name: max(used[name] - held, 0) for name in names}
    return used


def with_ledgers(principal: Principal, ledgers: Ledgers | None, now: float) -> Principal:
    """The principal with all that it can still spend, until that changes by itself."""
    entitlements, extras, ends = principal.entitlements, [], [now + _RECHECK_AFTER]
    for name, ledger in (ledgers or {}).items():
        if quota := entitlements.quotas.get(name):
            ends += (credit.expires_at for credit in ledger.credits if credit.expires_at)
            period = entitlements.calendar.period_at(now, quota.rate.span.unit)
            ends.append(period.ends_at)
            # A request that began in the last period may still give back the credits that it reserved.
            if any(cycle.billed[0] for cycle in ledger.cycles[:-1]):
                ends.append(now + 1 + (now - period.starts_at) / 10)
            extras.append((name, ledger.ceiling - quota.count))
    if not extras:
        return principal
    return structs.replace(principal, entitlements=with_extras(entitlements, tuple(extras))).ending_by(
        min(ends)
    )


def as_shown(principal: Principal, now: float) -> Flow[Principal]:
    """For showing. Its terms may be a draft's, so they are not put in force."""
    return with_ledgers(principal, (yield from read_ledgers(principal, now))[0], now)


def put_in_force(principal: Principal, now: float) -> Flow[Principal]:
    """From outside a request. Workers are told, so that requests on other terms put theirs back."""
    told = [revised(str(principal.caller.account), now)]
    return with_ledgers(principal, (yield from update_ledgers(principal, now, announcing=told)), now)


def _cycle_at(entitlements: Entitlements, name: str, now: float) -> Cycle:
    quota, calendar = entitlements.quotas[name], entitlements.calendar
    first = last = calendar.date_at(now)
    label = first.isoformat()
    if quota.rate.span.unit == "month":
        first, following = calendar.month_of(first)
        label, last = month_label(first), following - DAY
    return Cycle(label, first.isoformat(), last.isoformat(), quota.count, quota.overage, [])
