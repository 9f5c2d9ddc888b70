"""One month's bill of one account and one quota, read with as few counters as its facts allow."""

from datetime import date
from typing import NamedTuple

from comporta.billing import days
from comporta.billing.bill import Day, Month, work_out
from comporta.billing.books import Book, closing_of, open_months
from comporta.billing.ledger import Ledger, Split
from comporta.clock import DAY, days_between, month_label
from comporta.flow import StoreFlow
from comporta.operations import Advance, Change, Operation

_AHEAD = 2 * DAY  # a restored day may be from a time zone that is this far ahead


class Billed(NamedTuple):
    split: Split
    estimated: int


_UNUSED = Billed(Split(), 0)


def read_month(book: Book, first: date, following: date, today: date) -> StoreFlow[Billed]:
    month = book.counters + month_label(first)
    totals: list[Operation] = [Advance(month)]
    if not (yield Change(totals)).seen[0]:  # most accounts leave most quotas alone
        return _UNUSED
    totals += [Advance(month + days.ESTIMATED), Advance(month + days.HIGHEST), Advance(month + days.LOWEST)]
    used, estimated, highest, lowest = (yield Change(totals)).seen
    ledger, terms = book.ledger, days.only_terms(highest, lowest)

    if closing := closing_of(ledger, first, following):
        return _billed(used, estimated, closing.month)
    has_ledger = ledger.grants or ledger.pruned_until or ledger.closings or ledger.resets
    if not has_ledger and not days.has_overage(highest):
        return _billed(used, estimated, Split())
    unread = open_months(book, first, today)
    is_steady = terms and terms.monthly is not None and len(unread.months) == 1
    if terms and is_steady and not _has_events(ledger, first, following):
        # With nothing to tell its days apart, the month is billed as one long day.
        months = [Month(first, following, following, [Day(first, used, terms)])]
        return _billed(used, estimated, work_out(ledger, unread.opening, months)[-1].month)

    dates = [unread.dates_of(each, today + _AHEAD) for each in unread.months]
    months, used = yield from _read_days(book, unread.months, dates)
    return _billed(used, estimated, work_out(ledger, unread.opening, months)[-1].month)


def _has_events(ledger: Ledger, first: date, following: date) -> bool:
    """Whether anything but use changes a balance in the middle of the month."""
    dates = [each.day for each in ledger.resets] + [each.day for each in ledger.voids.values()]
    dates += [each.as_of for each in ledger.closings if each.first_day == first]
    dates += [each.last_day for each in ledger.grants if each.last_day]
    if any(first <= each < following for each in dates):
        return True
    return any(first < each.first_day < following for each in ledger.grants)


def _read_days(
    book: Book, months: list[Month], dates: list[list[date]]
) -> StoreFlow[tuple[list[Month], int]]:
    """The months with their days, and the last month's counter as it stood at that moment."""
    counters, every = book.counters, [day for some in dates for day in some]
    reads: list[Operation] = [Advance(f"{counters}{day}") for day in every]
    reads.append(Advance(counters + month_label(months[-1].first_day)))
    *used, total = (yield Change(reads)).seen
    amounts = {day: amount for day, amount in zip(every, used, strict=True) if amount}
    # Terms are written before the use that they are for, so it does no harm to read them later.
    seen = (yield Change(days.reading(counters, list(amounts)))).seen if amounts else []
    found = {day.date: day._replace(used=amounts[day.date]) for day in days.days_in(list(amounts), seen)}
    filled = [
        month._replace(days=[found[day] for day in some if day in found])
        for month, some in zip(months, dates, strict=True)
    ]
    return filled, total


def _billed(used: int, estimated: int, paid: Split) -> Billed:
    """A restore may add use to a month whose bill was migrated. That use has no terms, so it is included."""
    used = max(used, paid.credits + paid.overage)
    return Billed(Split(used - paid.credits - paid.overage, paid.credits, paid.overage), min(estimated, used))


def read_daily_use(book: Book, first: date, last: date) -> StoreFlow[list[tuple[date, int]]]:
    """Each day from `first` to `last` that has any use."""
    counters, months = book.counters, list(book.calendar.months(first, last))
    totals = (yield Change([Advance(counters + month_label(start)) for start, _ in months])).seen
    dates = [
        day
        for (start, following), total in zip(months, totals, strict=True)
        if total
        for day in days_between(max(start, first), min(following, last + DAY))
    ]
    used = (yield Change([Advance(f"{counters}{day}") for day in dates])).seen if dates else []
    return [(day, amount) for day, amount in zip(dates, used, strict=True) if amount]
