"""Converts one subject's counters of use and its old ledgers.

Format 3 works out a bill from each day's use and terms. Formats 1 and 2 kept no terms, so their bills cannot
be worked out again. Each old bill is stored as a *closing* instead: a month's final bill and the balances
after it. Later use is billed starting from the last closing.
"""

from datetime import date

from msgspec import json

from comporta.accounts import loading
from comporta.billing import days
from comporta.billing.bill import Terms
from comporta.billing.ledger import Ledgers, saving
from comporta.migrations.convert_ledger import Counts, convert_ledger
from comporta.migrations.old_ledger import OldCredit, decode_old_ledgers
from comporta.migrations.survey import SubjectSurvey
from comporta.policy import values
from comporta.policy.calendar import Calendar, days_between, month_label
from comporta.stores.flows import StoreFlow
from comporta.stores.operations import ABSENT, Advance, Change, Get, Operation, Put
from comporta.stores.stored_names import ledgers_name, quota_counters_of, split_name


def convert_books(subject: str, survey: SubjectSurvey, of_policy: Calendar, now: float) -> StoreFlow[None]:
    """Converts all of the subject's quotas in one change. Starts over if another process writes first."""
    calendar = yield from _calendar_of(subject, of_policy)
    receipts = [json.decode(value, type=OldCredit) for value in survey.credit_receipts]
    old_name = subject + "ledger"
    while True:
        old_record, new_record = (yield Change([Get(old_name), Get(ledgers_name(subject))])).seen
        if new_record:  # The subject has been converted already.
            return
        old_tag, old_value = old_record or (ABSENT, "{}")
        old_ledgers = decode_old_ledgers(old_value)
        # `survey.days` spans each quota's days of use. It must also span the old ledger's periods.
        for quota, old_ledger in old_ledgers.items():
            for cycle in old_ledger.cycles:
                survey.days.add(quota, cycle.first_day)

        operations: list[Operation] = []
        ledgers: Ledgers = {}
        for quota, (first_day, last_day) in survey.days.items():
            counters = quota_counters_of(subject, quota)
            counts, has_terms = yield from _read_counts(counters, calendar, first_day, last_day)
            if has_terms and not old_record:  # Only format 3 has terms, so this quota needs no converting.
                continue
            operations += _remove_forgiven_use(counters, calendar, first_day, last_day, counts)
            if quota in old_ledgers:
                ledgers[quota] = convert_ledger(
                    old_ledgers[quota],
                    receipts=[receipt for receipt in receipts if receipt.quota == quota],
                    calendar=calendar,
                    counts=counts,
                    last_day=last_day,
                    now=now,
                )
            else:
                operations += _include_all_use(subject, quota, calendar, last_day, counts)
        if old_record:
            # Writing the tag ABSENT deletes the old record. `saving` creates the new one.
            operations += [Put(old_name, expected=old_tag, tag=ABSENT), saving(subject, ABSENT, ledgers)]
        if not operations or (yield Change(operations)).applied:
            return


def _calendar_of(subject: str, of_policy: Calendar) -> StoreFlow[Calendar]:
    """Returns the calendar of the subject's account, living or deleted."""
    name = split_name(subject)[0] or ""
    stored = yield from loading.read_stored(name)
    account = yield from loading.account_or_deleted(name, stored)
    if account is None:
        return of_policy
    base = Calendar(values.zone(account.timezone)) if account.timezone else of_policy
    moved = base.moved.under(account.zone_change) if account.zone_change else base.moved
    return Calendar(base.zone, account.billing_day, account.billing_changes, moved)


def _read_counts(
    counters: str, calendar: Calendar, first_day: date, last_day: date
) -> StoreFlow[tuple[Counts, bool]]:
    """Returns the use on these days and in their months, and whether the last day has terms on record.

    A counter's name is `counters` followed by a label, which is its day or its month.
    """
    month_labels = [month_label(start) for start, _ in calendar.months(first_day, last_day)]
    # `days_between` leaves out its end, so the last day is added.
    day_labels = [str(day) for day in (*days_between(first_day, last_day), last_day)]
    labels = month_labels + day_labels
    reads: list[Operation] = [Advance(counters + label) for label in labels]  # With no step, each only reads.
    seen = (yield Change([*reads, *days.reading(counters, [last_day])], peek=True)).seen
    counts = dict(zip(labels, seen[: len(reads)], strict=True))
    (last_day_facts,) = days.days_in([last_day], seen[len(reads) :])
    has_terms = last_day_facts.terms != Terms()
    return counts, has_terms


def _remove_forgiven_use(
    counters: str, calendar: Calendar, first_day: date, last_day: date, counts: Counts
) -> list[Operation]:
    """Returns the writes that lower a month's earliest days until its days add up to the month's counter.

    In format 1, a reset cleared the month's counter but left the counters of its days. The month's counter
    is what was billed, so the days must follow it. This also lowers the days in `counts`.
    """
    operations: list[Operation] = []
    for month_start, next_month_start in calendar.months(first_day, last_day):
        month_counters = days.counters_on(calendar, month_start)
        day_labels = [str(day) for day in days_between(month_start, next_month_start)]
        used_labels = [label for label in day_labels if counts.get(label)]
        forgiven = sum(counts[label] for label in used_labels) - counts[month_counters.month]
        for label in used_labels:
            amount = min(forgiven, counts[label])
            if amount > 0:
                operations.append(
                    Advance(counters + label, step=-amount, expires_at=month_counters.expires_at)
                )
                counts[label] -= amount
                forgiven -= amount
    return operations


def _include_all_use(
    subject: str, quota: str, calendar: Calendar, last_day: date, counts: Counts
) -> list[Operation]:
    """Returns the writes that record terms for `last_day`, with the month's use as the included amount.

    This is for a quota that has no old ledger, which means that the plan included all of the quota's use.
    """
    day_counters = days.counters_on(calendar, last_day)
    terms = Terms(monthly=counts[day_counters.month])
    day_write, *month_writes = days.raising(subject, day_counters, [(quota, terms)])
    # The day's included amount is written as a step with an equal ceiling, which fits only if the counter is
    # still 0. So the whole change fails if another process has converted this quota first.
    amount = day_write.floor
    only_if_first = Advance(day_write.name, step=amount, ceiling=amount, expires_at=day_write.expires_at)
    return [only_if_first, *month_writes]
