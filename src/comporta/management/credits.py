"""Credits: what an account may spend of a quota past its plan's amount."""

import builtins
import secrets
from collections.abc import Iterator
from datetime import date
from functools import partial
from typing import Literal, NamedTuple

from msgspec import Struct, json, structs

from comporta.accounts.spellings import folded
from comporta.accounts.terms import calendar_of
from comporta.billing.books import Book
from comporta.billing.ledger import Bill, Grant, Ledger, Ledgers, Void, saving
from comporta.billing.standing import Standing, read_standing
from comporta.errors import AccountError, NotFound
from comporta.management.effects import credits as effects
from comporta.management.lookup import read_account
from comporta.management.registry import Registry, checked, require_future
from comporta.management.review import BadValue
from comporta.policy import Policy, values
from comporta.policy.calendar import Calendar
from comporta.stores import Store
from comporta.stores.flows import read_together, run
from comporta.stores.operations import Change, Get, Operation, Put, as_record_value
from comporta.stores.stored_names import account_subject, credit_receipt_name

# The most credits that one account may have for one quota: those with something left, and all in its ledger.
MAX_UNSPENT = 1000
MAX_ON_RECORD = 10_000

# The tags of a credit's receipt, before and after the alert `credits.low` has been sent for that credit.
_ADDED = "added"
_ALERTED = "alerted"

State = Literal["active", "spent", "expired", "voided"]

_credit_id = values.matching(r"[^\x00-\x1f\x7f]{1,200}", "have from 1 to 200 characters")
_reason = values.matching(r"[^\x00-\x1f\x7f]{1,500}", "be one line of 1 to 500 characters")


class Credit(Struct, frozen=True):
    """A credit as operators see it: its stored `Grant`, with what has become of it."""

    id: str
    quota: str
    amount: int
    left: int
    added_at: float
    expires_at: float | None
    state: State = "active"
    lost: int = 0  # What was left when the credit expired or was voided.
    reason: str | None = None
    voided_at: float | None = None
    void_reason: str | None = None


class Added(NamedTuple):
    credit: Credit
    new: bool  # False if a credit with this id had been added before.


class _Books(NamedTuple):
    """An account's ledgers, as they were read."""

    account: str
    subject: str
    calendar: Calendar
    tag: str  # The tag that the ledgers' record had when it was read.
    ledgers: Ledgers

    def with_ledger(self, quota: str, ledger: Ledger) -> "_Books":
        return self._replace(ledgers=self.ledgers | {quota: ledger})

    @property
    def ids(self) -> list[str]:
        return [grant.id for ledger in self.ledgers.values() for grant in ledger.grants]

    def look_alikes(self, id: str) -> list[str]:
        return [each for each in self.ids if each != id and folded(each) == folded(id)]

    def saving(self) -> Put:
        """The operation that stores these ledgers. It fails if they have changed since they were read."""
        return saving(self.subject, self.tag, self.ledgers)


def sold_quotas(policy: Policy) -> list[str]:
    """The quotas that can have credits, which are all except those that count rejections."""
    return [name for name, quota in policy.quotas.items() if not quota.counts]


def unspent(credits: list[Credit]) -> dict[str, int]:
    """What is left of these credits, for each quota that has anything left."""
    left: dict[str, int] = {}
    for credit in credits:
        if credit.left:
            left[credit.quota] = left.get(credit.quota, 0) + credit.left
    return left


class Credits(Registry):
    """What operators can do to credits. `gate.credits` is an instance."""

    def add(
        self,
        account: str,
        quota: str,
        amount: int,
        *,
        expires_at: float | None = None,
        id: str | None = None,
        reason: str | None = None,
    ) -> Added:
        """Add a credit to an account's live balance. Repeating the call with the same `id` adds nothing."""
        books = self._read(account)
        quota = checked("quota", values.choice(*sold_quotas(self._policy())), quota)
        if type(amount) is not int or not 1 <= amount <= values.MAX_COUNT:
            problem = f"must be a whole number from 1 to {values.MAX_COUNT:,}, not {amount!r}."
            raise BadValue(f"amount: {problem}", "amount")
        id = f"credit_{secrets.token_hex(8)}" if id is None else checked("id", _credit_id, id)
        reason = None if reason is None else checked("reason", _reason, reason)
        while True:  # We try again if the ledgers change between our read and our write.
            state = {"number_of_credits": len(books.ids)}
            # A repeat is not compared with what was seen, because the first call has itself moved that state.
            if earlier := self._added_before(books, id):
                _require_same_credit(earlier, quota, amount)
                self._stop_if_previewing(state, partial(effects.of_repeating, id))
                return Added(earlier, new=False)
            self._require_unchanged(f"The account “{books.account}”", state)
            now = self._store.now()
            require_future("A credit's expiry", expires_at, now)
            ledger = books.ledgers.get(quota, Ledger())
            self._require_room(books, quota, ledger)
            grant = Grant(
                id=id,
                amount=amount,
                first_day=books.calendar.date_at(now),
                last_day=None if expires_at is None else books.calendar.date_at(expires_at),
                added_at=now,
                expires_at=expires_at,
                reason=reason,
                # This orders credits that were added at the same instant.
                turn=sum(each.added_at == now for each in ledger.grants),
            )
            after = books.with_ledger(quota, structs.replace(ledger, grants=[*ledger.grants, grant]))
            self._stop_if_previewing(state, partial(self._effects_of_adding, books, after, quota))
            # The receipt is a lasting record that the id is taken, even after the ledger drops the credit.
            operations: builtins.list[Operation] = [after.saving(), _receipt(books.subject, quota, grant)]
            details = {"id": id, "quota": quota, "amount": amount, "expires_at": expires_at} | _why(reason)
            if self._write(books.account, "credits.add", details, operations):
                return Added(self._listed(after, id)[0], new=True)
            books = self._read(account)

    def _effects_of_adding(self, before: _Books, after: _Books, quota: str) -> Iterator[str]:
        *earlier, new = after.ledgers[quota].grants
        balances = self._balance(before, quota), self._balance(after, quota)
        return effects.of_adding(after.account, quota, new, earlier, after.look_alikes(new.id), balances)

    def _effects_of_voiding(self, after: _Books, credit: Credit) -> Iterator[str]:
        balance = self._balance(after, credit.quota)
        return effects.of_voiding(after.account, credit.id, credit.quota, credit.left, balance)

    def _balance(self, books: _Books, quota: str) -> int:
        if quota not in books.ledgers:
            return 0
        (standing,) = self._standings(books, [quota])
        return standing.bills()[-1].balance

    def look_alikes(self, account: str, id: str) -> builtins.list[str]:
        """The ids of the account's credits that differ from `id` only in letter case, accents or spacing."""
        return self._read(account).look_alikes(id)

    def void(self, account: str, id: str, *, reason: str | None = None) -> Credit:
        """End what is left of a credit. What it has paid for stays paid. Voiding it again changes nothing."""
        reason = None if reason is None else checked("reason", _reason, reason)
        while True:  # We try again if the ledgers change between our read and our write.
            books = self._read(account)
            credit = self._find(books, id)
            if credit is None:
                raise NotFound(f"{books.account!r} has no credit with the id {id!r}.")
            state = {"state": credit.state}
            self._require_unchanged(f"The credit “{id}”", state)
            if credit.state == "voided":
                self._stop_if_previewing(state, lambda: [f"The credit “{id}” is voided already."])
                return credit
            if credit.state != "active":
                raise AccountError(f"Nothing is left of the credit {id!r}, because it is {credit.state}.")
            ledger = books.ledgers[credit.quota]
            now = self._store.now()
            void = Void(day=books.calendar.date_at(now), amount=credit.left, voided_at=now, reason=reason)
            after = books.with_ledger(credit.quota, structs.replace(ledger, voids=ledger.voids | {id: void}))
            self._stop_if_previewing(state, partial(self._effects_of_voiding, after, credit))
            details = {"id": id, "quota": credit.quota, "lost": credit.left} | _why(reason)
            if self._write(books.account, "credits.void", details, [after.saving()]):
                return self._listed(after, id)[0]

    def list(self, account: str) -> builtins.list[Credit]:
        """The active credits in the order in which they are spent, and then the others, newest first."""
        return self._listed(self._read(account))

    def _read(self, name: str) -> _Books:
        stored, account = read_account(self._store, name)
        calendar = calendar_of(self._policy(), account)
        tag, ledgers = stored.ledgers(sandbox=False)
        return _Books(account.name, account_subject(account.name), calendar, tag, ledgers)

    def _standings(self, books: _Books, quotas: builtins.list[str]) -> builtins.list[Standing]:
        now = self._store.now()
        wanted = [Book(books.subject, quota, books.calendar, books.ledgers[quota]) for quota in quotas]
        return run(read_together([read_standing(book, now) for book in wanted]), self._store)

    def _listed(self, books: _Books, id: str | None = None) -> builtins.list[Credit]:
        """All credits in the order of `list`, or only the credit with this id."""
        grants_by_quota = {}
        for quota, ledger in books.ledgers.items():
            if grants := [each for each in ledger.grants if id is None or each.id == id]:
                grants_by_quota[quota] = grants
        # A grant holds only what was given. What is left of it comes from its quota's bills so far.
        credits = []
        for standing in self._standings(books, [*grants_by_quota]):
            credits += _credits_of(standing, grants_by_quota[standing.book.quota])
        active = [each for each in credits if each.state == "active"]
        ended = [each for each in credits if each.state != "active"]
        return active + sorted(ended, key=lambda each: -each.added_at)

    def _find(self, books: _Books, id: str) -> Credit | None:
        credits = self._listed(books, id)
        return credits[0] if credits else None

    def _added_before(self, books: _Books, id: str) -> Credit | None:
        """The credit that has this id already, even if it has since been pruned from the ledger."""
        if credit := self._find(books, id):
            return credit
        receipts = self._store.values([credit_receipt_name(books.subject, id)])
        if not receipts:
            return None
        # The id has a receipt (see `_receipt`), but our copy of the ledgers lacks the credit. Either somebody
        # added the credit after we read the ledgers, or the credit ended so long ago that it was pruned.
        latest = self._read(books.account)
        if latest.tag != books.tag:
            return self._added_before(latest, id)
        # The ledgers have not changed, so the credit was pruned. Its receipt is all that we know of it.
        return structs.replace(json.decode(receipts[0], type=Credit), left=0, state="spent")

    def _require_room(self, books: _Books, quota: str, ledger: Ledger) -> None:
        """Raises AccountError if the quota has too many credits on record, or too many unspent ones."""
        if len(ledger.grants) >= MAX_ON_RECORD:
            raise AccountError(
                f"{books.account} has {MAX_ON_RECORD:,} credits for {quota} on record, which is the most."
                " One leaves the record 400 days after it ends. Until then, give the account an override."
            )
        if len(ledger.grants) < MAX_UNSPENT:
            return  # There is room, and we need not work out which credits are spent.
        (standing,) = self._standings(books, [quota])
        unspent = standing.bills()[-1].left
        if len(unspent) >= MAX_UNSPENT:
            raise AccountError(f"{books.account} has {MAX_UNSPENT} unspent credits for {quota} already.")


def _receipt(subject: str, quota: str, grant: Grant, tag: str = _ADDED) -> Put:
    """The operation that stores a credit's *receipt*, a record which says that the credit's id is taken.

    The receipt outlives the credit's entry in the ledger, so that the id can never be used again.
    """
    credit = Credit(
        grant.id, quota, grant.amount, left=0, added_at=grant.added_at, expires_at=grant.expires_at
    )
    return Put(credit_receipt_name(subject, grant.id), None, tag, as_record_value(credit))


def noting_low_alert(subject: str, quota: str, grant: Grant) -> Put:
    """The operation that notes on a credit's receipt that the credit has had its alert of a low balance."""
    return _receipt(subject, quota, grant, _ALERTED)


def has_had_low_alert(store: Store, subject: str, grant: Grant) -> bool:
    (receipt,) = store.apply(Change([Get(credit_receipt_name(subject, grant.id))], peek=True)).seen
    if not receipt:
        return False
    tag, _ = receipt
    return bool(tag == _ALERTED)


def _require_same_credit(earlier: Credit, quota: str, amount: int) -> None:
    if (earlier.quota, earlier.amount) != (quota, amount):
        raise BadValue(
            f"The id {earlier.id!r} has been used, for {earlier.amount} of {earlier.quota}. Choose another.",
            "id",
        )


def _credits_of(standing: Standing, grants: list[Grant]) -> list[Credit]:
    """What has become of these grants of one quota. The one that expires soonest comes first."""
    ledger = standing.book.ledger
    bills = standing.bills()
    lost = _lost_in([*ledger.closings, *bills])
    return [
        _credit(standing.book.quota, grant, ledger.voids.get(grant.id), bills[-1], lost.get(grant.id, 0))
        for grant in sorted(grants, key=lambda each: each.last_day or date.max)
    ]


def _why(reason: str | None) -> dict[str, str]:
    """The reason as a detail for the audit log, if one was given."""
    return {"reason": reason} if reason else {}


def _lost_in(bills: list[Bill]) -> dict[str, int]:
    """What each credit lost over all these bills, by its id."""
    lost: dict[str, int] = {}
    for bill in bills:
        for credit_id, amount in bill.lost.items():
            lost[credit_id] = lost.get(credit_id, 0) + amount
    return lost


def _state_of(void: Void | None, left: int, lost: int) -> State:
    if void:
        return "voided"
    if left:
        return "active"
    return "expired" if lost else "spent"


def _credit(quota: str, grant: Grant, void: Void | None, bill: Bill, lost: int) -> Credit:
    """The credit as of `bill`, which is the current month's. `lost` is what expired or was voided."""
    left = bill.left.get(grant.id, 0)
    if grant.first_day > bill.as_of and not void:
        # The credit was restored from a time zone that is a day ahead. It has yet to begin, so it is whole.
        left = grant.amount
    return Credit(
        id=grant.id,
        quota=quota,
        amount=grant.amount,
        left=left,
        added_at=grant.added_at,
        expires_at=grant.expires_at,
        state=_state_of(void, left, lost),
        lost=lost,
        reason=grant.reason,
        voided_at=void.voided_at if void else None,
        void_reason=void.reason if void else None,
    )
