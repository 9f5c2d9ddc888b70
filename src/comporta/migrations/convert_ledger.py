"""Turns one quota's ledger of format 2 into a ledger of format 3. Nothing here reads or writes the store.

A *closing* is a month's bill and the balances after it. The new ledger's last closing is called the
*opening*. It holds the use and the balances as they stood at the migration, and later billing starts from it.
"""

from datetime import date

from comporta.billing.ledger import Bill, Grant, Ledger, Reset, Split
from comporta.migrations.old_ledger import OldCredit, OldLedger
from comporta.policy.calendar import Calendar, month_label

Counts = dict[str, int]  # The values of one quota's counters, by the label of each day or month.


def convert_ledger(
    old: OldLedger,
    *,
    receipts: list[OldCredit],
    calendar: Calendar,
    counts: Counts,
    last_day: date,
    now: float,
) -> Ledger:
    """Returns the new ledger. `receipts` are the records that format 2 kept of every credit that was added.

    `last_day` is the last day that has a counter, or on which an `OldCycle` starts. A cycle is one day or
    one month of the old ledger.
    """
    # The old ledger may lag behind the counters, so it is first brought up to date.
    for cycle in old.cycles:
        old.catch_up(cycle, counts.get(cycle.label, 0))
    ledger = Ledger(closings=_closings(old, calendar, counts, last_day))

    opening = ledger.closings[-1]
    opening.as_of = last_day
    opening.day = Split(included=counts[str(last_day)])  # A split divides use by what paid for it.
    last_cycle = old.cycles[-1] if old.cycles else None
    # If the last cycle covers the opening's day, its resets carry over. So does a daily cycle's split.
    if last_cycle and last_cycle.first_day <= last_day <= last_cycle.last_day:
        if last_cycle.is_daily:
            # `earlier` is the use in this day's counter that closed cycles have already billed.
            earlier_credits, earlier_overage = last_cycle.earlier
            opening.day = last_cycle.paid + Split(credits=earlier_credits, overage=earlier_overage)
        if last_cycle.returned:  # This much was given back when operators reset the quota.
            period = "day" if last_cycle.is_daily else "month"
            ledger.resets = [Reset(day=last_day, period=period, amount=last_cycle.returned, id="migrated")]

    ledger.grants = _convert_credits(old, receipts, calendar, opening, now)
    _record_forgotten_losses(old, ledger.grants, opening, now)
    return ledger


def _closings(old: OldLedger, calendar: Calendar, counts: Counts, last_day: date) -> list[Bill]:
    """Returns a closing for each month in which credits or overage paid, and for the month of `last_day`."""
    paid_by_month = {calendar.month_of(last_day): Split()}
    for period_start, paid in old.paid_beyond_plan():
        if paid.total:
            month = calendar.month_of(period_start)
            paid_by_month[month] = paid_by_month.get(month, Split()) + paid
    closings = []
    for (month_start, next_month_start), paid in sorted(paid_by_month.items()):
        used = counts.get(month_label(month_start), paid.total)
        # The counter may be below what was paid, if a reservation was given back after its cycle closed.
        credits = min(paid.credits, used)
        overage = min(paid.overage, used - credits)
        split = Split(included=used - credits - overage, credits=credits, overage=overage)
        closings.append(Bill(first_day=month_start, as_of=next_month_start, month=split, migrated=True))
    return closings


def _convert_credits(
    old: OldLedger, receipts: list[OldCredit], calendar: Calendar, opening: Bill, now: float
) -> list[Grant]:
    """Returns a grant for each credit. Also writes into `opening` what is left of each, and what was lost."""
    today = calendar.date_at(now)
    unspent = _unspent_by_id(old)
    opening.lost = {credit.id: credit.left for credit in old.expired if credit.left}
    # A credit that the old ledger no longer lists is known only from its receipt.
    credits = {credit.id: credit for credit in (*old.credits, *old.expired)}
    credits |= {receipt.id: receipt for receipt in receipts if receipt.id not in credits}

    grants: list[Grant] = []
    for credit in sorted(credits.values(), key=lambda each: each.added_at):
        first_day = _day_of(credit.added_at, calendar, now)
        last_day = _day_of(credit.expires_at, calendar, now) if credit.expires_at else None
        left = unspent.get(credit.id, 0)
        # In format 3 a credit lasts to the end of its last day. A credit that expired earlier today is
        # written off here, or it would come back for the rest of the day.
        if left and _has_expired(credit.expires_at, now) and last_day == today:
            opening.lost[credit.id] = left
            left = 0
        # A credit belongs in the opening if any of it is gone, or if it was added by the opening's day.
        if left < credit.amount or first_day <= opening.as_of:
            first_day = min(first_day, opening.as_of)
            # A credit that starts on the opening's day is listed even with 0 left. Otherwise billing would
            # take it for a new credit, with its whole amount.
            if left or first_day == opening.as_of:
                opening.left[credit.id] = left
        grant = Grant(
            id=credit.id,
            amount=credit.amount,
            first_day=first_day,
            last_day=last_day,
            added_at=credit.added_at,
            expires_at=credit.expires_at,
            turn=len(grants),
        )
        grants.append(grant)
    return grants


def _day_of(instant: float, calendar: Calendar, now: float) -> date:
    """The account's date at an instant, which may be from before its time zone changed.

    After a move to the west, the account stays on a day that the new zone has yet to reach. A credit that
    is still valid must last through that day. But `date_at` would put every past instant on that day too.
    """
    return (calendar if instant > now else Calendar(calendar.zone)).date_at(instant)


def _record_forgotten_losses(old: OldLedger, grants: list[Grant], opening: Bill, now: float) -> None:
    """Writes into `opening` what was lost with credits that expired over 31 days ago.

    The old ledger forgot those losses. Their total is all that was granted, less what was spent, what is
    left and what is known to be lost. That total is put on the expired credits, the latest to expire first.
    """
    unspent = _unspent_by_id(old)
    granted = sum(grant.amount for grant in grants)
    spent = sum(paid.credits for _, paid in old.paid_beyond_plan())
    known_lost = sum(credit.left for credit in old.expired)
    forgotten = granted - spent - sum(unspent.values()) - known_lost
    for grant in sorted(grants, key=lambda each: each.expires_at or 0, reverse=True):
        is_accounted_for = grant.id in unspent or grant.id in opening.lost
        if forgotten > 0 and not is_accounted_for and _has_expired(grant.expires_at, now):
            opening.lost[grant.id] = min(grant.amount, forgotten)
            forgotten -= grant.amount


def _unspent_by_id(old: OldLedger) -> dict[str, int]:
    return {credit.id: credit.left for credit in old.credits}


def _has_expired(expires_at: float | None, now: float) -> bool:
    return expires_at <= now if expires_at else False
