"""Where an account stands with one quota today: its bill so far, and the ceiling that its requests meet.

The *ceiling* is the most that the counter of the quota's period may reach. Say a plan includes 1,000 a month
and allows 200 of overage. The account used 900 before today, and has a credit of 300. Its ceiling is:

  900 used + 100 still included + 300 of credits + 200 of overage = 1,500

Today's use does not move the ceiling, because whatever is used is also taken from what is left. So a worker
works the ceiling out once, and each request needs only the store's comparison of the counter with it.
"""

from datetime import date
from math import inf
from typing import NamedTuple

from comporta.billing import days
from comporta.billing.bill import Day, Month, Terms, included_left, work_out
from comporta.billing.books import Book, open_months
from comporta.billing.ledger import Bill
from comporta.policy.calendar import DAY
from comporta.policy.limits import Limit
from comporta.stores.flows import StoreFlow
from comporta.stores.operations import UNBOUNDED, Advance, Change, Operation

# Ends the name of the counter that stores a day's use at the moment when the account moved to a lesser plan.
# `Standing._use_before_lesser_plan` explains why. The counter holds UNBOUNDED minus that use. A store keeps a
# counter's maximum, so the smallest use, which is the earliest, wins.
_LESSER_FROM = ":lesser-from"
_LESSER_FROM_KEPT = 3 * 86400  # seconds

# Requests that began in the previous period may still be running, and may yet spend credits. While they run,
# a ceiling is good for only this many seconds.
_LOOK_AGAIN_AFTER = 5


class Ceiling(NamedTuple):
    """The most that the counter of the quota's period may reach, for requests on one plan."""

    amount: int
    holds_until: float  # After this time, the ceiling must be worked out again.
    noting: list[Operation]  # Operations that a request must send, so that other workers find this ceiling.


class CreditsLeft(NamedTuple):
    """An account's balance, going by finished requests alone."""

    balance: int  # Below zero, it is a debt.
    settled: int  # What finished requests have added to the counter of the quota's period.
    spent_at: int  # What that counter will show when the balance is 0. The included amount is used first.


class Standing(NamedTuple):
    """The facts of one book, as `read_standing` found them at the time `now`."""

    book: Book
    now: float
    today: date
    opening: Bill | None  # The closing that comes before `months`.
    months: list[Month]  # The months that are not closed. The last day of the last month is today.
    used_this_month: int
    # What this period's running requests have reserved. For a metered quota, it is not yet counted as use.
    held: int
    # What running requests from the previous period have reserved. It is 0 if the book has no credits.
    held_from_last_period: int
    lesser_from: int | None  # Today's use at the moment when a lesser plan first came, if that is stored.

    @property
    def used_today(self) -> int:
        return self.months[-1].days[-1].used

    def bills(self) -> list[Bill]:
        """A bill for each month that is not closed. The last is the current month's."""
        return work_out(self.book.ledger, self.opening, self.months)

    def ceiling(self, quota: Limit, also: Terms) -> Ceiling:
        """The ceiling for requests on the plan that `quota` belongs to.

        `also` holds other terms that the account has had today, which may not be on record yet.
        """
        calendar = self.book.calendar
        own_terms = days.terms_of(quota)
        recorded_terms = self.months[-1].days[-1].terms
        best_terms = recorded_terms.with_better_of(own_terms).with_better_of(also)
        # Today's use does not move the ceiling, so we work from the bill as it stood before today's use.
        bill = self._bill_with(used_today=0, terms=best_terms)
        period_ends_at = calendar.period_at(self.now, quota.rate.span.unit).ends_at
        holds_until = min(period_ends_at, self._next_expiry(bill))

        noting: list[Operation] = []
        # A *lesser plan* has less included use left than the best terms that the account has had today.
        is_lesser_plan = self._included_left(own_terms, bill) < self._included_left(best_terms, bill)
        if is_lesser_plan:
            # The better terms paid for the use before the lesser plan came, so the bill must count that use.
            used_before, note = self._use_before_lesser_plan()
            bill = self._bill_with(used_today=used_before, terms=best_terms)
            noting.append(note)  # This stores `used_before`, so that every worker finds the same ceiling.
            holds_until = min(holds_until, calendar.start_of(self.today + DAY))
        if self.held_from_last_period:
            # Requests from the last period are still running, and may spend credits or give them back.
            holds_until = min(holds_until, self.now + _LOOK_AGAIN_AFTER)

        # `bill` counts none of today's use, or only the use before a lesser plan. `used` must count just as
        # much of today, because what is left comes from `bill`.
        is_monthly = own_terms.daily is None
        if is_monthly:
            used = self.used_this_month - self.used_today + bill.day.total
            overage_used = bill.month.overage
        else:
            used = bill.day.total
            overage_used = bill.day.overage
        credits_left = max(bill.balance - self.held_from_last_period, 0)
        overage_left = max(quota.overage - overage_used, 0)
        amount = used + self._included_left(own_terms, bill) + credits_left + overage_left
        return Ceiling(amount, holds_until, noting)

    def credits_left(self, quota: Limit) -> CreditsLeft:
        """The balance for requests on the plan that `quota` belongs to."""
        terms = self.months[-1].days[-1].terms.with_better_of(days.terms_of(quota))
        # A quota of requests counts each one as it is admitted, and gives it back if it fails.
        unsettled = 0 if quota.counts_later else min(self.held, self.used_today)
        bill = self._bill_with(self.used_today - unsettled, terms)
        used = self.used_today if quota.rate.span.unit == "day" else self.used_this_month
        settled = used - unsettled
        return CreditsLeft(bill.balance, settled, settled + self._included_left(terms, bill) + bill.balance)

    def _use_before_lesser_plan(self) -> tuple[int, Operation]:
        """What had been used today when a lesser plan first came, and the operation that stores that figure.

        Say an account with a credit of 50 uses 100 this morning, on a plan that includes 1,000. At noon it
        moves to a plan that includes 5. The better plan pays for the morning, so the credit is still whole,
        and the ceiling is 100 + 50. We store the 100. Otherwise a worker that reads the account later would
        take the afternoon's use to be the better plan's too, and the ceiling would keep rising.
        """
        used_before = self.used_today if self.lesser_from is None else self.lesser_from
        name = self.book.counters + days.counters_on(self.book.calendar, self.today).day + _LESSER_FROM
        expires_at = int(self.now) + _LESSER_FROM_KEPT
        # A store keeps a counter's maximum. Storing UNBOUNDED minus the use makes the earliest figure win.
        return used_before, Advance(name, floor=UNBOUNDED - used_before, expires_at=expires_at)

    def _bill_with(self, used_today: int, terms: Terms) -> Bill:
        """This month's bill as it would be if today had this use and these terms."""
        *earlier_months, month = self.months
        month = month._replace(days=[*month.days[:-1], Day(self.today, used_today, terms)])
        return work_out(self.book.ledger, self.opening, [*earlier_months, month])[-1]

    def _included_left(self, terms: Terms, bill: Bill) -> int:
        day = Day(self.today, 0, terms)
        return included_left(self.book.ledger, day, bill.first_day, bill.month, bill.day) or 0

    def _next_expiry(self, bill: Bill) -> float:
        """When the first of the credits that `bill` has left will end, by expiry or by a void."""
        ledger = self.book.ledger
        last_days = [each.last_day for each in ledger.grants if each.last_day and each.id in bill.left]
        last_days += [void.day for credit_id, void in ledger.voids.items() if credit_id in bill.left]
        return self.book.calendar.start_of(min(last_days) + DAY) if last_days else inf


def has_only_its_plan(book: Book, quota: Limit, last_overage: int, today: date) -> bool:
    """Whether the plan's amount is the ceiling, as no overage, credit, reset or migrated bill affects it.

    All of this month's use is then included. `last_overage` is the last day with overage, as an ordinal.
    """
    ledger = book.ledger
    first, _ = book.calendar.month_of(today)
    has_overage = quota.overage or last_overage >= first.toordinal()
    has_had_credits = ledger.grants or ledger.pruned_until
    if has_overage or has_had_credits:
        return False
    was_reset = any(each.day >= first for each in ledger.resets)
    # Only a migration from an older store format stores a bill for a month that has not ended.
    was_migrated_this_month = any(each.first_day == first for each in ledger.closings)
    return not (was_reset or was_migrated_this_month)


def read_standing(book: Book, now: float, period: str = "month", by_day: bool = True) -> StoreFlow[Standing]:
    """Reads a book in one trip. `period` is the quota's period, "day" or "month".

    For a book that `has_only_its_plan`, pass `by_day=False`. Today is then the only day that is read.
    """
    calendar = book.calendar
    counters = book.counters
    today = calendar.date_at(now)
    first, _ = calendar.month_of(today)
    # Credits carry over, so this may hold earlier months too. Their days have not been read yet.
    unread = open_months(book, today, today)
    dates_by_month = [unread.dates_of(month, today - DAY) if by_day else [] for month in unread.months]
    dates_by_month[-1].append(today)
    all_dates = [day for dates in dates_by_month for day in dates]

    on = days.counters_on(calendar, today)
    # These labels name the counters of this period and the last, against which running requests hold quota.
    if period == "day":
        this_period, last_period = on.day, str(today - DAY)
    else:
        this_period, last_period = on.month, days.counters_on(calendar, first - DAY).month
    reads: list[Operation] = [
        Advance(counters + on.month),
        Advance(counters + on.day + _LESSER_FROM),
        days.reading_held(counters + this_period, now),
        days.reading_held(counters + last_period, now),
        *days.reading(counters, all_dates),
    ]
    used_this_month, lesser_from, held, held_from_last_period, *seen = (yield Change(reads, peek=True)).seen

    facts = {day.date: day for day in days.days_in(all_dates, seen)}
    months = [
        month._replace(days=[facts[day] for day in dates])
        for month, dates in zip(unread.months, dates_by_month, strict=True)
    ]
    if not by_day:
        # All use is included, so one day with no terms can stand for all the days before today.
        used_today = facts[today].used
        months[-1] = months[-1]._replace(
            days=[Day(first, used_this_month - used_today), Day(today, used_today)]
        )
    return Standing(
        book=book,
        now=now,
        today=today,
        opening=unread.opening,
        months=months,
        used_this_month=used_this_month,
        held=held,
        # The last period's requests matter to this period only because they may spend credits.
        held_from_last_period=held_from_last_period if book.ledger.grants else 0,
        # The counter holds UNBOUNDED minus the use, and reads as 0 if it was never written.
        lesser_from=UNBOUNDED - lesser_from if lesser_from else None,
    )
