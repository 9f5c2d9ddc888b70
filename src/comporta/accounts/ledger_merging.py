"""Merges a backup's ledgers into a store's.

Counters keep the higher value, so each period is billed as the side that counted more had it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import UTC, date
from typing import NamedTuple

from msgspec import json, structs

from comporta.accounts.registry import encode, in_batches, logged, new_tag
from comporta.clock import Calendar, month_label
from comporta.engine.counters import counter_name
from comporta.engine.identity import records
from comporta.engine.identity.ledger import (
    INCLUDED,
    Cycle,
    Ledger,
    Ledgers,
    StoredCredit,
    catch_up,
    ledger_name,
    open_counters,
    parse_ledgers,
    receipt_name,
)
from comporta.engine.identity.records import Account, AuditEntry
from comporta.operations import ABSENT, Advance, Change, Get, Operation, Put
from comporta.stores import Store
from comporta.stores.base import MARK_FORMAT

_AT_ONCE = 50


class _Side(NamedTuple):
    ledger: Ledger  # caught up with its own counters
    has_had: Callable[[str], bool]  # a credit, by its id


def is_ledger(name: str) -> bool:
    return name.endswith(":ledger") and records.split_name(name)[1] in ("live:ledger", "sandbox:ledger")


def is_receipt(name: str) -> bool:
    return records.split_name(name)[1].startswith("live:credit:")


class LedgerMerge:
    """It must run before the backup's other counters and its receipts reach the store."""

    def __init__(self, store: Store, receipts: Collection[str]) -> None:
        self._store, self._receipts = store, receipts
        self._backed_up: dict[str, str] = {}  # by subject. Empty where only the store has a ledger.
        self._counters: dict[str, Advance | None] = {}  # the backup's, of the cycles that are open

    def notice_ledger(self, name: str, value: str, in_backup: bool) -> None:
        subject = name.removesuffix(ledger_name(""))
        if in_backup or subject not in self._backed_up:
            self._backed_up[subject] = value if in_backup else ""
        self._counters |= dict.fromkeys(open_counters(subject, parse_ledgers(["", value])))

    def notice_counter(self, counter: Advance) -> None:
        """Once every ledger has been noticed."""
        if counter.name in self._counters:
            self._counters[counter.name] = counter

    def carry_out(self) -> None:
        for subjects in in_batches(self._backed_up, _AT_ONCE):
            while operations := self._operations(subjects):
                if self._store.apply(Change(operations)).applied:
                    break

    def _operations(self, subjects: list[str]) -> list[Operation]:
        """A ledger goes with its counters, or a request could find them and bill them afresh."""
        store, operations = self._store, []
        accounts = [records.split_name(each)[0] or "" for each in subjects]
        stored = store.apply(Change([Get(ledger_name(each)) for each in subjects])).seen
        calendars = _calendars(store, accounts)
        sides = [
            (parse_ledgers(record), parse_ledgers(["", self._backed_up[subject] or "{}"]))
            for subject, record in zip(subjects, stored, strict=True)
        ]
        names = {
            name: None
            for subject, both in zip(subjects, sides, strict=True)
            for ledgers in both
            for name in open_counters(subject, ledgers)
        }
        seen = store.apply(Change([Advance(name) for name in names], peek=True)).seen if names else []
        in_store = dict(zip(names, seen, strict=True))
        raised = [each for name in names if (each := self._counters.get(name))]
        in_backup = dict.fromkeys(names, 0) | {each.name: each.floor for each in raised}
        changed = set()
        for subject, account, record, (ours, theirs) in zip(subjects, accounts, stored, sides, strict=True):
            catch_up(subject, ours, in_store)
            catch_up(subject, theirs, in_backup)
            before = encode(ours)
            merged = encode(
                self._merged(subject, ours, theirs, (in_store, in_backup), calendars.get(account))
            )
            if merged != before:
                changed.add(account)
                operations.append(
                    Put(ledger_name(subject), record[0] if record else ABSENT, new_tag(), merged)
                )
                if record:
                    details: dict[str, object] = {"ledgers": sorted(ours | theirs)}
                    operations.append(
                        logged(AuditEntry(store.now(), "import", "backup.merge", account, details))
                    )
        revisions = [records.revised(account, store.now()) for account in changed]
        return [*operations, *raised, *revisions, MARK_FORMAT] if operations else []

    def _merged(
        self,
        subject: str,
        ours: Ledgers,
        theirs: Ledgers,
        counters: Iterable[Mapping[str, int]],
        calendar: Calendar | None,
    ) -> Ledgers:
        merged = {}
        for quota in ours | theirs:
            sides = (
                _Side(
                    ours.get(quota, Ledger()),
                    lambda id: bool(self._store.values([receipt_name(subject, id)])),
                ),
                _Side(theirs.get(quota, Ledger()), lambda id: receipt_name(subject, id) in self._receipts),
            )
            ledger = merged[quota] = _merged(sides, calendar, self._store.now())
            for cycle in ledger.cycles:  # what a side counted with no cycle for it was within its plan
                used = max(each[counter_name(subject, quota, cycle.label)] for each in counters)
                cycle.spent += [(INCLUDED, used - cycle.used)] * (used > cycle.used)
        return merged


def _calendars(store: Store, accounts: list[str]) -> dict[str, Calendar]:
    found = store.values([records.record_name(name) for name in dict.fromkeys(accounts)])
    decoded = (json.decode(value, type=Account) for value in found)
    return {each.name: Calendar(UTC, each.billing_day, each.billing_changes) for each in decoded}


def _merged(sides: tuple[_Side, _Side], calendar: Calendar | None, now: float) -> Ledger:
    fitting = [[cycle for cycle in side.ledger.cycles if _fits(cycle, calendar)] for side in sides]
    latest = max(fitting, key=lambda cycles: cycles[-1].first_day if cycles else "")
    billed: dict[str, Cycle] = {}
    for cycle in (*fitting[0], *fitting[1]):
        billed[cycle.label] = max(billed.get(cycle.label, cycle), cycle, key=lambda each: each.used)
    merged = Ledger()
    merged.cycles = [
        structs.replace(billed[each.label], included=each.included, overage=each.overage) for each in latest
    ]
    for side, cycles in zip(sides, fitting, strict=True):
        for cycle in cycles:
            if all(cycle.label != each.label for each in latest):
                side.ledger.close(cycle, now)
        for day, figures in side.ledger.closed.items():
            merged.closed[day] = max(merged.closed.get(day, figures), figures, key=sum)
    for credit in {each.id: each for side in sides for each in side.ledger.credits}.values():
        lefts = [_left(side, credit, billed) for side in sides]
        if None not in lefts:
            merged.add(structs.replace(credit, left=min(each or 0 for each in lefts)))
    merged.expired = list({each.id: each for side in sides for each in side.ledger.expired}.values())
    return merged


def _fits(cycle: Cycle, calendar: Calendar | None) -> bool:
    """False for a month that was counted before the account got its billing day back."""
    if calendar is None or cycle.is_daily:
        return True
    return cycle.label == month_label(calendar.month_of(date.fromisoformat(cycle.first_day))[0])


def _left(side: _Side, credit: StoredCredit, billed: Mapping[str, Cycle]) -> int | None:
    """With what it paid for in cycles that are not billed. None if this side has spent it, or seen it end."""
    for held in side.ledger.credits:
        if held.id == credit.id:
            unbilled = (cycle for cycle in side.ledger.cycles if billed.get(cycle.label) is not cycle)
            return held.left + sum(cycle.spent_of("+" + credit.id) for cycle in unbilled)
    return None if side.has_had(credit.id) else credit.amount
