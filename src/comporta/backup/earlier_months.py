"""Keeps the dates of an account's months from before its store was lost.

After a loss, a request or an operator may create the account again, and the new record knows nothing of the
old billing day. The old months may have been invoiced. With other dates their rows would get new ids, and be
billed a second time.
"""

from datetime import UTC

from comporta.accounts.model import Account
from comporta.backup.merging_books import utc_day
from comporta.billing.days import KEPT_DAYS
from comporta.policy.calendar import DAY, BillingChange, Calendar


def billing_changes_of(newer: Account, older: Account) -> tuple[BillingChange, ...]:
    """The history that gives `newer` the months of `older`, until `newer` got its own billing day."""
    if newer.created_at <= older.created_at:
        return newer.billing_changes
    old, new = (Calendar(UTC, each.billing_day, each.billing_changes) for each in (older, newer))
    month_of_loss, _ = old.month_of(utc_day(newer.created_at))
    earlier_days = month_of_loss - KEPT_DAYS * DAY, month_of_loss - DAY
    # They agree if both began with the same billing day, or if this backup has been merged before.
    if list(old.months(*earlier_days)) == list(new.months(*earlier_days)):
        return newer.billing_changes
    set_on = utc_day(newer.set_at.get("billing_day", newer.created_at))
    return old.with_billing_day(newer.billing_day, set_on, used=True).changes
