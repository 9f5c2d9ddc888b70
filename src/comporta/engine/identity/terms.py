"""Reads an account's ledgers from the store, and puts a principal's terms in force in them."""

import secrets
from collections.abc import Callable, Collection, Sequence
from itertools import chain

from msgspec import json, structs

from comporta.clock import DAY, month_label
from comporta.engine.counters import HELD, counter_name
from comporta.engine.identity.ledger import (
    Cycle,
    Ledger,
    Ledgers,
    catch_up,
    ledger_name,
    open_counters,
    parse_ledgers,
)
from comporta.engine.identity.principals import Entitlements, Principal, with_extras
from comporta.engine.identity.records import revised
from comporta.flow import Flow
from comporta.operations import ABSENT, UNBOUNDED, Advance, Change, Get, Lease, Operation, Put
from comporta.stores.base import MARK_FORMAT

# A worker that still ran the last policy may have written its terms after ours.
_RECHECK_AFTER = 600

Edit = Callable[[Ledgers], list[Operation]]
"""Changes ledgers that are up to date, and gives what to write with them."""


def read_ledgers(
    principal: Principal, now: float, record: list[str] | bool | None = None, also: Collection[str] = ()
) -> Flow[tuple[Ledgers, str, bool]]:
    """An account's ledgers as of now, with one for each quota that has overage and each in `also`.

    They leave out the units that are reserved. `record` is the stored one, if it is at hand.
    With them come that record's tag, and whether its terms are out of date. Nothing is written.
    """
    subject, entitlements = principal.subject, principal.entitlements
    if record is None:
        (record,) = (yield Change([Get(ledger_name(subject))])).seen
    ledgers, changed = parse_ledgers(record or False), False
    kept = [name for name, each in entitlements.quotas.items() if each.overage or name in (*ledgers, *also)]
    if kept or ledgers:
        counters = yield from _settled_use(principal, ledgers, kept, now)
        catch_up(subject, ledgers, counters)
        for name in kept:
            cycle = _cycle_at(entitlements, name, now)
            used = counters[counter_name(subject, name, cycle.label)]
            changed |= ledgers.setdefault(name, Ledger()).turn(cycle, used, now)
    return ledgers, _tag_of(record), changed


def update_ledgers(
    principal: Principal,
    now: float,
    record: list[str] | bool | None = None,
    also: Collection[str] = (),
    edit: Edit | None = None,
    announcing: Sequence[Operation] = (),
) -> Flow[Ledgers | None]:
    """Put the principal's terms in force. None if a condition that `edit` gave does not hold.

    `announcing` goes with any write.
    """
    while True:
        ledgers, tag, changed = yield from read_ledgers(principal, now, record, also)
        if not (changed or edit):
            return ledgers
        others = [*edit(ledgers), MARK_FORMAT] if edit else []
        put = _putting(principal, ledgers, tag)
        reply = yield Change([put, *others, *announcing], durable=True, replicated=edit is not None)
        if reply.applied:
            return ledgers
        if _tag_of(record := reply.seen[0]) == tag:
            return None


def record_late(
    principal: Principal, quota: str, amount: int, at: float, since: float, moves: list[Operation], now: float
) -> Flow[None]:
    """Carry out the `moves` that count an outage's use, and bill it under the principal's terms.

    `at` is in its period, and `since` is when the outage began.
    """
    subject, entitlements = principal.subject, principal.entitlements
    while True:
        ledgers, tag, _ = yield from read_ledgers(principal, now)
        if quota not in ledgers or quota not in entitlements.quotas:
            yield Change(moves, durable=True)
            return
        period = _cycle_at(entitlements, quota, at)
        (used,) = (yield Change([Advance(counter_name(subject, quota, period.label))])).seen
        ledgers[quota].divide_late(period, used, amount, since, now)
        told = revised(str(principal.caller.account), now)
        reply = yield Change([_putting(principal, ledgers, tag), *moves, told], durable=True)
        if reply.applied or _tag_of(reply.seen[0]) == tag:
            return


def _putting(principal: Principal, ledgers: Ledgers, tag: str) -> Put:
    return Put(ledger_name(principal.subject), tag, secrets.token_hex(8), json.encode(ledgers).decode())


def _tag_of(record: list[str] | bool | None) -> str:
    return record[0] if isinstance(record, list) else ABSENT


def _settled_use(
    principal: Principal, ledgers: Ledgers, quotas: list[str], now: float
) -> Flow[dict[str, int]]:
    """The counters of the open cycles and of today, less the estimates of the requests that are running.

    What an estimate gives back is used again by later requests, and must not keep the terms of its time.
    """
    subject, entitlements = principal.subject, principal.entitlements
    labels = [entitlements.calendar.period_at(now, unit).label for unit in ("day", "month")]
    current = {quota: [counter_name(subject, quota, label) for label in labels] for quota in quotas}
    estimated = [names for quota, names in current.items() if entitlements.quotas[quota].unit]
    counters = dict.fromkeys(chain(open_counters(subject, ledgers), *current.values()))
    reads: list[Operation] = [Advance(name) for name in counters]
    reads += (Lease(name + HELD, "", 0, UNBOUNDED, now) for name in chain(*estimated))
    seen = iter((yield Change(reads)).seen)
    used = {name: next(seen) for name in counters}
    for names in estimated:
        held = sum(next(seen) for _ in names)  # a request holds on one of the two, and counts in both
        used |= {name: max(used[name] - held, 0) for name in names}
    return used


def with_ledgers(principal: Principal, ledgers: Ledgers | None, now: float) -> Principal:
    """The principal with all that it can still spend, until that changes by itself."""
    entitlements, extras, ends = principal.entitlements, [], [now + _RECHECK_AFTER]
    for name, ledger in (ledgers or {}).items():
        if quota := entitlements.quotas.get(name):
            ends += (credit.expires_at for credit in ledger.credits if credit.expires_at)
            period = entitlements.calendar.period_at(now, quota.rate.span.unit)
            ends.append(period.ends_at)
            # A request that began in the last period may still give back the credits that it reserved.
            if any(cycle.billed[0] for cycle in ledger.cycles[:-1]):
                ends.append(now + 1 + (now - period.starts_at) / 10)
            extras.append((name, ledger.ceiling - quota.count))
    if not extras:
        return principal
    return structs.replace(principal, entitlements=with_extras(entitlements, tuple(extras))).ending_by(
        min(ends)
    )


def as_shown(principal: Principal, now: float) -> Flow[Principal]:
    """For showing. Its terms may be a draft's, so they are not put in force."""
    return with_ledgers(principal, (yield from read_ledgers(principal, now))[0], now)


def put_in_force(principal: Principal, now: float) -> Flow[Principal]:
    """From outside a request. Workers are told, so that requests on other terms put theirs back."""
    told = [revised(str(principal.caller.account), now)]
    return with_ledgers(principal, (yield from update_ledgers(principal, now, announcing=told)), now)


def _cycle_at(entitlements: Entitlements, name: str, now: float) -> Cycle:
    quota, calendar = entitlements.quotas[name], entitlements.calendar
    first = last = calendar.date_at(now)
    label = first.isoformat()
    if quota.rate.span.unit == "month":
        first, following = calendar.month_of(first)
        label, last = month_label(first), following - DAY
    return Cycle(label, first.isoformat(), last.isoformat(), quota.count, quota.overage, [])
