"""The rules of docs/billing.md, followed one unit at a time. It shares no code with the product."""

from collections import Counter, defaultdict
from datetime import date


def work_out(months, days, credits, resets, today):
    """Returns what paid for each month, what is left of each credit, and what is owed.

    `months` are pairs of first and last days. `days` has each day's use, monthly and daily included
    amounts, and whether it had overage. `resets` are triples of a day, a period and an amount.
    """
    paid, left, owed = defaultdict(Counter), {}, 0
    eventful = {*days, *(each.first_day for each in credits), *(each.voided_on for each in credits)}

    def order(credit, day):
        return (day, 0) if credit.voided_on == day else (credit.last_day or date.max, 1)

    def payer(day):
        usable = [each for each in credits if left.get(each.id) and day <= each.ends_on]
        return min(usable, key=lambda each: order(each, day), default=None)

    for day in sorted(eventful - {None}):
        for credit in credits:
            if credit.first_day == day:
                left[credit.id] = credit.amount
            if credit.voided_on == day and credit.id in left:
                left[credit.id] = max(left[credit.id] - credit.voided, 0)
        while owed and (credit := payer(day)):
            left[credit.id], owed = left[credit.id] - 1, owed - 1
        used, monthly, daily, overage = days.get(day, (0, None, None, False))
        if not used:
            continue
        first = next(first for first, last in months if first <= day <= last)
        month, included_today = paid[first], 0
        more_this_month = sum(
            amount for on, period, amount in resets if period == "month" and first <= on <= day
        )
        more_today = sum(amount for on, period, amount in resets if period == "day" and on == day)
        for _ in range(used):
            in_month = monthly is not None and month["included"] < monthly + more_this_month
            in_day = daily is not None and included_today < daily + more_today
            if in_month or in_day or (monthly is None and daily is None):
                source = "included"
            elif credit := payer(day):
                source, left[credit.id] = "credits", left[credit.id] - 1
            elif overage:
                source = "overage"
            elif left:
                source, owed = "credits", owed + 1
            else:
                source = "included"
            month[source] += 1
            included_today += source == "included"
    return paid, {each.id: left[each.id] if today <= each.ends_on else 0 for each in credits}, owed
