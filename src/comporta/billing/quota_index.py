"""A stored list of every quota that was ever enforced, each with its unit.

It lets a statement bill the use of a quota that has since been removed from the policy.
"""

from collections.abc import Iterable

from comporta.billing import days
from comporta.billing.ledger import ledgers_in
from comporta.policy.calendar import DAY, Calendar, month_label
from comporta.stores.flows import StoreFlow
from comporta.stores.operations import Advance, Change, Get, Names, Operation, Put
from comporta.stores.stored_names import QUOTA_INDEX, ledgers_name, quota_counters_of

# The tag of an index entry whose value is the quota's unit. The value is empty if the quota counts requests.
_HAS_UNIT = "unit"
_MOST_QUOTAS = 10_000

Units = dict[str, str | None]  # The unit of each quota, by name. None means that it counts requests.


def read_units(of_policy: Units) -> StoreFlow[tuple[Units, set[str]]]:
    """Returns the unit of every quota in the policy or the index, and the quotas whose unit is on record.

    If the policy and the index disagree about a unit, this gives the one in the index.
    """
    (names,) = (yield Change([Names(QUOTA_INDEX, "", _MOST_QUOTAS)])).seen
    entries = (yield Change([Get(QUOTA_INDEX + name) for name in names])).seen if names else []
    recorded: Units = {}
    for name, entry in zip(names, entries, strict=True):
        if entry:
            tag, value = entry
            recorded |= unit_in(QUOTA_INDEX + name, tag, value)
    # An entry in the index may state no unit. If the policy lacks that quota too, it counts requests.
    removed_from_policy = {name: None for name in names if name not in of_policy}
    return of_policy | removed_from_policy | recorded, set(recorded)


def unit_in(record: str, tag: str, value: str) -> Units:
    """The quota and unit that a record states. It is empty for a record that states no unit."""
    if record.startswith(QUOTA_INDEX) and tag == _HAS_UNIT:
        return {record.removeprefix(QUOTA_INDEX): value or None}
    return {}


def recording(units: Units) -> list[Operation]:
    """The operations that put these quotas and their units in the index."""
    return [Put(QUOTA_INDEX + name, None, _HAS_UNIT, unit or "") for name, unit in units.items()]


def has_facts(subject: str, calendar: Calendar, quotas: Iterable[str], now: float) -> StoreFlow[bool]:
    """Whether any of these quotas has use or credits on record, or running work that will add use."""
    quotas, today = list(quotas), calendar.date_at(now)
    months = calendar.months(today - days.KEPT_DAYS * DAY, today + DAY)
    # A month's counter sums its days, so one read covers each month that is still kept.
    labels = [month_label(first) for first, _ in months]
    # Running work holds a lease on the day or the month in which it began, which may have just ended.
    running_labels = [*labels[-2:], str(today - DAY), str(today)]
    reads: list[Operation] = []
    for quota in quotas:
        counters = quota_counters_of(subject, quota)
        reads += [Advance(counters + label) for label in labels]
        reads += [days.reading_held(counters + label, now) for label in running_labels]
    record, *used = (yield Change([Get(ledgers_name(subject)), *reads])).seen
    _, ledgers = ledgers_in(record)
    return any(used) or any(ledgers[quota].grants for quota in quotas if quota in ledgers)
