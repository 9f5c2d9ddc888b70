"""Credits: what an account may spend of a quota past its plan's amount."""

import builtins
import secrets
from typing import NamedTuple

from msgspec import Struct, json

from comporta.accounts.accounts import read_account
from comporta.accounts.registry import Registry, checked, encode, require_future
from comporta.engine.identity import ledger, terms
from comporta.engine.identity.principals import principal_of
from comporta.engine.identity.records import home_of
from comporta.errors import AccountError
from comporta.flow import run
from comporta.operations import ABSENT, Advance, Change, Get, Operation, Put
from comporta.policy import Policy, values

MAX_CREDITS = 1000  # with something left, for one account and quota

_credit_id = values.matching(r"[^\x00-\x1f\x7f]{1,200}", "have from 1 to 200 characters")


class Credit(Struct, frozen=True):
    id: str
    quota: str
    amount: int
    left: int
    added_at: float
    expires_at: float | None


class Added(NamedTuple):
    credit: Credit
    new: bool  # False if its id had been added before


def sold_quotas(policy: Policy) -> list[str]:
    """Rejections are not sold."""
    return [name for name, (live, _) in policy.quotas.items() if not live.counts]


class Credits(Registry):
    def add(
        self, account: str, quota: str, amount: int, *, expires_at: float | None = None, id: str | None = None
    ) -> Added:
        """Add to an account's live balance, once for each `id`."""
        policy, now, stored = self._policy(), self._store.now(), read_account(self._store, account)[1]
        quota = checked("quota", values.choice(*sold_quotas(policy)), quota)
        amount = checked("amount", values.whole(), amount)
        id = f"credit_{secrets.token_hex(8)}" if id is None else checked("id", _credit_id, id)
        credit = Credit(id, quota, amount, amount, now, expires_at)
        principal = principal_of(policy, stored, now, False)
        receipt = Put(ledger.receipt_name(principal.subject, id), ABSENT, "added", encode(credit))

        def edit(ledgers: ledger.Ledgers) -> builtins.list[Operation]:
            if sum(each.left > 0 for each in ledgers[quota].credits) >= MAX_CREDITS:
                raise AccountError(f"{stored.name} has {MAX_CREDITS} unspent credits for {quota} already.")
            if all(each.id != id for each in ledgers[quota].credits):  # an import brings its receipt later
                ledgers[quota].add(ledger.StoredCredit(id, amount, amount, now, expires_at))
            details = {"id": id, "quota": quota, "amount": amount, "expires_at": expires_at}
            return [receipt, *self._announcing(stored.name, "credits.add", details)]

        while not (receipts := self._store.values([receipt.name])):
            require_future("A credit's expiry", expires_at, now)
            self._store.require_durability()
            if run(terms.update_ledgers(principal, now, also=[quota], edit=edit), self._store) is not None:
                return Added(credit, True)
        first = json.decode(receipts[0], type=Credit)
        if (first.quota, first.amount) != (quota, amount):
            raise AccountError(
                f"The id {id!r} has been used, for {first.amount} of {first.quota}. Choose another."
            )
        left = next((each.left for each in self.list(stored.name) if each.id == id), 0)
        return Added(Credit(id, quota, amount, left, first.added_at, first.expires_at), False)

    def list(self, account: str) -> builtins.list[Credit]:
        """Those that have not expired, in the order that they are spent. One that is spent stays a while."""
        subject, now = home_of(read_account(self._store, account)[1].name) + "live:", self._store.now()
        ledgers = ledger.parse_ledgers(self._store.apply(Change([Get(ledger.ledger_name(subject))])).seen[0])
        names = ledger.open_counters(subject, ledgers)
        seen = self._store.apply(Change([Advance(name) for name in names])).seen if names else []
        ledger.catch_up(subject, ledgers, dict(zip(names, seen, strict=True)))
        return [
            Credit(each.id, quota, each.amount, each.left, each.added_at, each.expires_at)
            for quota in ledgers
            for each in ledgers[quota].credits
            if each.expires_at is None or now < each.expires_at
        ]
