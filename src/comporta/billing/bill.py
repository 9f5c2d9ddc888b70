"""The one function that turns facts into bills and balances. It reads no store and no clock."""

from collections.abc import Sequence
from datetime import date
from heapq import heappop, heappush
from typing import NamedTuple

from comporta.billing.ledger import Bill, Grant, Ledger, Split

_NOTHING = Split()
_VOIDED = -1  # in place of a credit's rank, so that it is spent before any other


class Terms(NamedTuple):
    """The most that an account's plans gave on one day. With no amount on record, all use is included."""

    monthly: int | None = None  # the included amount of a monthly quota
    daily: int | None = None
    overage: bool = False

    def with_better_of(self, other: "Terms") -> "Terms":
        return Terms(
            _larger(self.monthly, other.monthly),
            _larger(self.daily, other.daily),
            self.overage or other.overage,
        )


class Day(NamedTuple):
    date: date
    used: int
    terms: Terms = Terms()


class Month(NamedTuple):
    first_day: date
    following: date  # the first day of the next month
    as_of: date  # today, or `following` for the whole month
    days: Sequence[Day]  # in order


def work_out(ledger: Ledger, opening: Bill | None, months: Sequence[Month]) -> list[Bill]:
    """A bill for each of some months that follow one another. `opening` is the bill before them."""
    credits, bills = _Credits(ledger, opening), []
    for month in months:
        bill = Bill(month.first_day, month.as_of)
        resumed = opening if opening and opening.first_day == month.first_day else None
        if resumed:
            bill.month = resumed.month
        for day in month.days:
            earlier = opening.day if opening and opening.as_of == day.date else _NOTHING
            room = included_left(ledger, day, bill.first_day, bill.month, earlier)
            paid = _pay(day, max(day.used - earlier.total, 0), room, credits)
            bill.month += paid
            if day.date == month.as_of:
                bill.day = earlier + paid
        credits.close(bill, month)
        bills.append(bill)
    return bills


def included_left(ledger: Ledger, day: Day, month_first: date, in_month: Split, in_day: Split) -> int | None:
    """How much more the day's terms include, after the use so far. None if no terms are on record."""
    monthly, daily, _ = day.terms
    if monthly is None and daily is None:
        return None
    left = 0
    if monthly is not None:
        left = monthly + _given_back(ledger, "month", month_first, day.date) - in_month.included
    if daily is not None:
        left = max(left, daily + _given_back(ledger, "day", day.date, day.date) - in_day.included)
    return max(left, 0)


def _pay(day: Day, amount: int, room: int | None, credits: "_Credits") -> Split:
    """The plan pays first, then the credits, and the rest is overage or is owed."""
    if room is None or amount <= room:
        return Split(amount)
    by_credits = credits.spend(day.date, amount - room)
    excess = amount - room - by_credits
    if day.terms.overage:
        return Split(room, by_credits, excess)
    if credits.has_had_any:
        credits.owed += excess
        return Split(room, by_credits + excess)
    return Split(amount)  # the account has agreed to pay in neither way


def _given_back(ledger: Ledger, period: str, first: date, last: date) -> int:
    if not ledger.resets:
        return 0
    return sum(each.amount for each in ledger.resets if each.period == period and first <= each.day <= last)


def _larger(one: int | None, other: int | None) -> int | None:
    return other if one is None or (other is not None and other > one) else one


class _Credits:
    """An account's credits as the days pass. The one that expires soonest is spent first."""

    def __init__(self, ledger: Ledger, opening: Bill | None) -> None:
        self.owed = opening.owed if opening else 0
        self.has_had_any = ledger.pruned_until is not None
        self._voids = ledger.voids
        self._left: dict[str, int] = {}
        self._lost: dict[str, int] = {}
        self._open: list[tuple[date, int, str]] = []  # a heap of last days, ranks and ids
        self._coming: dict[date, list[tuple[int, Grant]]] = {}  # by first day, with their ranks
        self._voided_on: dict[date, list[str]] = {}
        self._event_days: list[date] = []  # the next one is last
        if ledger.grants:
            self._sort_out(ledger, opening)

    def _sort_out(self, ledger: Ledger, opening: Bill | None) -> None:
        since, left = (opening.as_of, opening.left) if opening else (date.min, {})
        for rank, grant in enumerate(ledger.grants):
            if grant.id in left or grant.first_day < since:
                self.has_had_any = True
                if left.get(grant.id):
                    self._begin(rank, grant, left[grant.id])
            else:
                self._coming.setdefault(grant.first_day, []).append((rank, grant))
            if (void := ledger.voids.get(grant.id)) and (grant.id in left or grant.first_day >= since):
                # A credit that was restored from another time zone may be voided before its first day.
                self._voided_on.setdefault(max(void.day, grant.first_day), []).append(grant.id)
        self._event_days = sorted({*self._coming, *self._voided_on}, reverse=True)

    def spend(self, day: date, amount: int) -> int:
        """Returns how much of it they paid."""
        self._pass_to(day)
        return self._take(amount)

    def close(self, bill: Bill, month: Month) -> None:
        """Write the balances into the month's bill."""
        self._pass_to(min(month.as_of, date.fromordinal(month.following.toordinal() - 1)))
        self._expire(month.as_of)
        bill.left, bill.owed, bill.lost, self._lost = self._left.copy(), self.owed, self._lost, {}

    def _pass_to(self, day: date) -> None:
        while self._event_days and self._event_days[-1] <= day:
            event_day = self._event_days.pop()
            self._expire(event_day)
            for rank, grant in self._coming.get(event_day, ()):
                self.has_had_any = True
                self._begin(rank, grant, grant.amount)
            for credit_id in self._voided_on.get(event_day, ()):
                self._void(credit_id)
            self.owed -= self._take(self.owed)
        self._expire(day)

    def _begin(self, rank: int, grant: Grant, left: int) -> None:
        self._left[grant.id] = left
        heappush(self._open, (grant.last_day or date.max, rank, grant.id))

    def _void(self, credit_id: str) -> None:
        """What remains is what it had paid earlier that day. It goes first, so that it pays that again."""
        if credit_id in self._left:
            void = self._voids[credit_id]
            self._lost[credit_id] = lost = min(void.amount, self._left[credit_id])
            self._left[credit_id] -= lost
            heappush(self._open, (void.day, _VOIDED, credit_id))

    def _expire(self, day: date) -> None:
        while self._open and self._open[0][0] < day:
            credit_id = heappop(self._open)[2]
            if left := self._left.pop(credit_id, 0):
                self._lost[credit_id] = self._lost.get(credit_id, 0) + left

    def _take(self, amount: int) -> int:
        wanted, left, heap = amount, self._left, self._open
        while wanted and heap:
            credit_id = heap[0][2]
            if left.get(credit_id, 0) > wanted:
                left[credit_id] -= wanted
                return amount
            wanted -= left.pop(credit_id, 0)
            heappop(heap)
        return amount - wanted
