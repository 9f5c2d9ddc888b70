"""Says what adding or voiding a credit will do."""

from collections.abc import Iterator

from comporta.billing.ledger import Grant
from comporta.management.effects.wording import day_text, quoted
from comporta.management.review import Caution

# The same amount for the same quota within this many seconds may be one payment that was entered twice.
_REPEATED_WITHIN = 86400


def of_adding(
    account: str,
    quota: str,
    new: Grant,
    earlier: list[Grant],
    look_alikes: list[str],
    balances: tuple[int, int],
) -> Iterator[str]:
    """`earlier` has the quota's other credits. `balances` are those before and after the change."""
    old_balance, balance = balances
    lasting = f"to the end of {day_text(new.last_day)} in its time zone" if new.last_day else "with no end"
    yield f"“{account}” will get {new.amount:,} of {quota}, to spend {lasting}."
    if old_balance < 0:
        yield f"The credit first repays the {-old_balance:,} that the account owes."
    if (overage_paid := old_balance + new.amount - balance) > 0:
        yield f"A credit holds from the start of its day, so it pays for {overage_paid:,} of today's use."
    yield _balance(balance)
    if balance < 0 <= old_balance:
        yield Caution(
            "Today's overdraft is free so far, because the account has never had this quota's credits. This"
            " credit makes it a debt. To keep it free, add the credit tomorrow."
        )
    recent = [each for each in earlier if new.added_at - each.added_at < _REPEATED_WITHIN]
    if look_alikes:
        yield Caution(f"It already has a credit with the id {quoted(look_alikes)}.")
    elif repeated := [each.id for each in recent if each.amount == new.amount]:
        yield Caution(f"It got the same amount within the last day, as “{repeated[-1]}”.")


def of_repeating(id: str) -> Iterator[str]:
    yield f"The credit “{id}” was added before, so nothing more will be added."


def of_voiding(account: str, id: str, quota: str, lost: int, balance: int) -> Iterator[str]:
    yield f"“{account}” will lose the {lost:,} of {quota} that “{id}” has left. What it paid for stays paid."
    yield _balance(balance)


def _balance(balance: int) -> str:
    return f"It will still owe {-balance:,}." if balance < 0 else f"Its balance will be {balance:,}."
