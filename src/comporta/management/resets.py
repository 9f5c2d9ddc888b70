"""Giving back what an account has used."""

from typing import NamedTuple

from msgspec import structs

from comporta.accounts.loading import StoredAccount, books_of
from comporta.accounts.principals import Principal
from comporta.billing.closing import pruned
from comporta.billing.ledger import Reset, saving
from comporta.billing.standing import Standing, read_standing
from comporta.engine.limits.algorithms import meter_for
from comporta.engine.usage import account_limits
from comporta.stores.flows import StoreFlow, read_together
from comporta.stores.operations import Operation, new_tag


class GivenBack(NamedTuple):
    operations: list[Operation]
    amounts: dict[str, int]  # by the quota's name


def clearing_limits(principal: Principal, now: float) -> list[Operation]:
    """The operations that clear the counts of the account's request limits."""
    calendar = principal.entitlements.calendar
    meters = (meter_for(limit, 0, now, calendar) for limit in account_limits(principal))
    return [each for meter in meters for each in meter.clear(principal.subject, now)]


def giving_quotas_back(principal: Principal, stored: StoredAccount, now: float) -> StoreFlow[GivenBack]:
    """The operations that let the account use its plan's amount of each quota again in this period.

    The use stays on record. If the plan has paid for 800 so far, a `Reset` raises its included amount by 800.
    """
    tag, ledgers = stored.ledgers(principal.caller.sandbox)
    # A quota's standing is its bill so far, which says how much the plan has paid for.
    standings = yield from read_together([read_standing(book, now) for book in books_of(principal, ledgers)])
    amounts = {}
    for standing in standings:
        quota = standing.book.quota
        period = principal.quota(quota).rate.span.unit
        amount = _not_yet_given_back(standing, period)
        if amount > 0:
            amounts[quota] = amount
            ledger = standing.book.ledger
            reset = Reset(day=standing.today, period=period, amount=amount, id=new_tag())
            # Dropping entries that are too old to matter keeps repeated resets from growing the ledger.
            ledgers[quota] = pruned(structs.replace(ledger, resets=[*ledger.resets, reset]), standing.today)
    return GivenBack([saving(principal.subject, tag, ledgers)] if ledgers else [], amounts)


def count_of(stored: StoredAccount, sandbox: bool) -> int:
    """How many resets of the account's quotas are on record."""
    _, ledgers = stored.ledgers(sandbox)
    return sum(len(ledger.resets) for ledger in ledgers.values())


def _not_yet_given_back(standing: Standing, period: str) -> int:
    """What the plan has paid for in this day or month, less what earlier resets in it gave back."""
    bill = standing.bills()[-1]
    paid = bill.day if period == "day" else bill.month
    return paid.included - given_back(standing, period)


def given_back(standing: Standing, period: str) -> int:
    """What resets have added to the included amount of this day or month."""
    first_day = standing.today if period == "day" else standing.months[-1].first_day
    resets = standing.book.ledger.resets
    return sum(each.amount for each in resets if each.period == period and each.day >= first_day)
