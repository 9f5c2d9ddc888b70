"""What paid for an account's use of a quota: its plan, its credits or overage.

Requests move only the period's counter, under a ceiling that sums all three. The ledger divides the
counter's growth among them, in that order, each time before the terms change. So no unit is divided
twice or left out, and requests pay nothing for it. An account with only its plan has no ledger.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from math import inf

from msgspec import Struct, json

from comporta.engine.counters import USAGE_KEPT, counter_name, digest_of

INCLUDED, OVERAGE = "included", "overage"  # any other source is a credit's id after a `+`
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
