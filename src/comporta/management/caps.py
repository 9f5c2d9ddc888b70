"""Checks the name and the caps that an operator gives an API key, and finds where a cap's count starts."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from msgspec import UNSET, UnsetType, structs

from comporta.accounts.caps import MAIN_LIMIT, cap_on, subject_of_caps
from comporta.accounts.model import ApiKey
from comporta.billing.record_reading import RecordReader
from comporta.engine.limits.algorithms import meter_for
from comporta.engine.limits.algorithms.quota_cap import cap_counters_on
from comporta.management.registry import checked
from comporta.management.review import BadValue
from comporta.policy import Policy, values
from comporta.policy.calendar import Calendar
from comporta.stores import Store
from comporta.stores.operations import Advance, Change, Operation
from comporta.stores.stored_names import account_subject

MAX_API_KEY_NAME = 100

QuotaCaps = Mapping[str, str | None]  # A rate for each quota's name. None removes that cap.


def with_settings(
    api_key: ApiKey,
    policy: Policy,
    name: str | UnsetType | None,
    limit: str | UnsetType | None,
    quotas: QuotaCaps | None,
) -> ApiKey:
    """A copy of the API key with these settings. Raises AccountError for a bad one."""
    if name is not UNSET:
        api_key = structs.replace(api_key, name=_checked_name(name))
    if limit is not UNSET:
        rate = None if limit is None else checked("limit", partial(_finite, values.rate), limit)
        api_key = structs.replace(api_key, limit=rate)
    if not isinstance(quotas, Mapping | None):
        raise BadValue('quotas: give a rate for each name, such as {"tokens": "5000/day"}.', "quotas")
    caps = dict(api_key.quotas)
    for quota, text in (quotas or {}).items():
        if text is None:  # A cap can be removed even if the policy no longer has its quota.
            caps.pop(checked("quota", values.choice(*policy.quotas, *caps), quota), None)
        else:
            quota = checked("quota", values.choice(*policy.quotas), quota)
            caps[quota] = checked(
                f"quota {quota}", partial(_finite, values.calendar_rate), text, f"quotas.{quota}"
            )
    return structs.replace(api_key, quotas=dict(sorted(caps.items())))


def _checked_name(name: str | None) -> str | None:
    text = "" if name is None else checked("name", values.text, name)
    if len(text) > MAX_API_KEY_NAME or not text.isprintable():
        raise BadValue(
            f"An API key's name is one line of up to {MAX_API_KEY_NAME} printable characters.", "name"
        )
    return text or None


def _finite(read: Callable[[object], values.Rate], text: object) -> str:
    rate = read(text)
    if rate.amount == values.UNLIMITED:
        raise ValueError("a cap only narrows, so it cannot be unlimited. Remove the cap instead.")
    return str(rate)


def audited_settings(api_key: ApiKey) -> dict[str, Any]:
    """The name and the caps that an API key has, by what the audit log calls them."""
    settings = {"name": api_key.name, "limit": api_key.limit}
    settings |= {f"quota {quota}": rate for quota, rate in api_key.quotas.items()}
    return {label: value for label, value in settings.items() if value is not None}


def carrying_rate_count(
    store: Store, old: ApiKey, new: ApiKey, calendar: Calendar, now: float
) -> list[Operation]:
    """The operations that keep the count of a cap on the main limit, if the cap's period changes.

    The requests of this minute are also requests of this hour, so they carry over from 10/minute to 100/hour.
    Those of this hour may all be older than this minute, so in the other direction none does.
    """
    caps = [cap_on(MAIN_LIMIT, each.limit, {}, shadow=False) for each in (old, new) if each.limit]
    meters = [meter_for(cap, 0, now, calendar) for cap in caps if cap]
    if len(meters) < 2:
        return []
    before, after = meters
    if before.counter == after.counter or before.starts_at < after.starts_at:
        return []
    subject = subject_of_caps(account_subject(new.account, new.sandbox), new.counted_as)
    (used,) = store.apply(Change([Advance(subject + before.counter)])).seen
    return [Advance(subject + after.counter, floor=used, expires_at=after.expires_at)]


def counting_earlier_use(
    store: Store, policy: Policy, old: ApiKey, new: ApiKey, ids: Collection[str], calendar: Calendar
) -> list[Operation]:
    """The operations that start each added cap at what the API keys `ids` have spent so far this month.

    Only usage records tell that, since an API key with no cap has no count of its own.
    """
    added = [name for name in new.quotas if name not in old.quotas and policy.quotas[name].keep_records]
    if not added:
        return []
    today = calendar.date_at(store.now())
    first_day, _ = calendar.month_of(today)
    own = account_subject(new.account, new.sandbox)
    on = cap_counters_on(calendar, today)
    spent: Counter[tuple[str, str]] = Counter()  # by the quota's name and the period's label
    for record in RecordReader(store, new.account, own, first_day, today).records():
        if record.api_key_id in ids:
            spent[record.quota, on.month] += record.amount
            if record.day == today:
                spent[record.quota, on.day] += record.amount

    subject = subject_of_caps(own, new.counted_as)
    caps = filter(None, (cap_on(name, new.quotas[name], policy.quotas, shadow=False) for name in added))
    # A floor counts nothing twice, even if the API key had this cap earlier in the month.
    return [
        Advance(subject + cap.counter + label, floor=spent[cap.capped, label], expires_at=on.expires_at)
        for cap in caps
        for label in (on.day, on.month)
    ]
