"""The time zone that quotas were last counted in, so that changing the policy's reopens no closed period."""

from copy import copy
from datetime import date

from msgspec import Struct, json

from comporta.accounts.registry import encode
from comporta.clock import Calendar
from comporta.operations import SHARED, Change, Put
from comporta.policy import Policy, values
from comporta.stores import Store

_RECORD = SHARED + "timezone"


class _Zone(Struct):
    name: str
    earliest: date = date.min


def with_closed_days(policy: Policy, store: Store, recording: bool) -> Policy:
    """The policy itself, unless its calendar is behind a day that has begun."""
    if not policy.quotas:
        return policy
    found = [json.decode(value, type=_Zone) for value in store.values([_RECORD])]
    zone, now = _Zone(str(policy.timezone)), store.now()
    for last in found:
        before = Calendar(values.zone(last.name), earliest=last.earliest)
        zone.earliest = last.earliest if last.name == zone.name else before.date_at(now)
    if recording and found != [zone]:
        store.apply(Change([Put(_RECORD, None, "zone", encode(zone))], durable=True))
    if zone.earliest > policy.calendar.date_at(now):
        policy = copy(policy)
        policy.calendar = Calendar(policy.timezone, earliest=zone.earliest)
    return policy
