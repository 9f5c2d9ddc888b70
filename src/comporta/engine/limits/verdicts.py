"""The result of deciding a request, and the refusal that follows if it does not fit."""

from collections.abc import Sequence
from math import ceil
from typing import Any

from msgspec import Struct, structs

from comporta.dialects.causes import PARTLY_SPENT
from comporta.dialects.writing import ShownLimit, shown_limit
from comporta.engine.limits.meter import Meter, Reading
from comporta.engine.request import Refusal
from comporta.policy.limits import Limit


def shown_limit_of(meter: Meter) -> ShownLimit | None:
    """How the limit headers state a meter. None if they leave it out."""
    limit = meter.limit
    if limit.shadow:  # a client would obey a shadow limit that it was shown
        return None
    if limit.is_concurrency or limit.unlimited or limit.cause == "too_many_idempotency_keys":
        return None
    return shown_limit(limit.name, limit.count, meter.window, limit.unit)


class Verdict(Struct, frozen=True, gc=False):
    """The result of one decision."""

    allowed: bool
    at: float
    readings: list[Reading]
    shown_limits: tuple[ShownLimit | None, ...]  # one for each reading
    origin: Reading | None = None  # the reading of the origin's limit
    seen: Sequence[Any] = ()  # what the decision's conditions saw in the store
    outdated: bool = False  # the account has changed since it was read, so nothing was taken

    @property
    def refusing(self) -> Reading | None:
        """Of the limits that refuse, the one with the longest wait."""
        spent = [
            each for each in (self.origin, *self.readings) if each and each.wait and not each.limit.shadow
        ]
        return max(spent, key=lambda each: each.wait, default=None)

    def refusal(self) -> Refusal:
        reading = self.refusing
        return refusal_by(reading) if reading else Refusal("store_unavailable")

    def showing(self, readings: list[Reading]) -> "Verdict":
        """A copy of this verdict whose limit headers show `readings`."""
        shown_limits = tuple([shown_limit_of(each.meter) for each in readings])
        return structs.replace(self, readings=readings, shown_limits=shown_limits)


def cause_when_spent(limit: Limit) -> str:
    if limit.capped and limit.is_quota:
        return "api_key_monthly_cap" if limit.rate.span.unit == "month" else "api_key_daily_cap"
    if not limit.is_quota or limit.counts:
        return limit.cause
    return "monthly_quota" if limit.rate.span.unit == "month" else "daily_quota"


def is_prepaid(limit: Limit) -> bool:
    """Whether this is a quota of 0 that only credits can pay for, so that its refusals speak of a balance.

    A quota of 0 requests may just keep a feature out of a plan. It is taken as prepaid only if the account
    has credits in this period, or if the policy watches its balance.
    """
    if not limit.is_quota or limit.count or limit.overage or limit.holder != "account":
        return False
    return bool(limit.unit or limit.extra) or limit.low_balance is not None


def cause_when_zero(limit: Limit) -> str:
    if limit.holder == "sandbox":
        return "not_in_sandbox"
    if limit.holder == "anonymous":
        return "not_for_anonymous"
    return "balance_empty" if is_prepaid(limit) else "not_in_plan"


def _cause_when_too_costly(limit: Limit) -> str:
    return "balance_too_low" if is_prepaid(limit) else "cost_never_fits"


def never_fitting(limit: Limit, cost: int) -> Refusal | None:
    """The refusal of a cost that is more than the whole limit, so that waiting cannot help."""
    if limit.shadow or cost <= limit.largest_hold:
        return None
    if limit.capped:
        return Refusal("api_key_cap_too_low", cost=cost, name=limit.name, limit=limit.capacity)
    if not limit.count and not limit.extra:
        return Refusal(cause_when_zero(limit), name=limit.name)
    return Refusal(_cause_when_too_costly(limit), cost=cost, name=limit.name, limit=limit.capacity)


class OutOfCredits(Refusal):
    """The cost fits neither in what is left nor in any later period."""


def refusal_by(reading: Reading) -> Refusal:
    """The refusal by the limit of this reading, with the figures that its message states."""
    meter, limit = reading.meter, reading.limit
    if limit.extra:  # The account has credits or overage.
        # Credits are not renewed, so the next period may have less room than this one had.
        most_in_any_period = limit.count + max(limit.capacity - reading.settled, limit.overage)
        if not most_in_any_period:  # The plan includes nothing, and the credits are spent.
            return OutOfCredits(cause_when_zero(limit), name=limit.name)
        if meter.cost > most_in_any_period:
            cause = _cause_when_too_costly(limit)
            return OutOfCredits(cause, cost=meter.cost, name=limit.name, limit=most_in_any_period)

    cause = cause_when_spent(limit)
    if limit.is_quota and reading.only_held:
        cause = "api_key_cap_held" if limit.capped else "units_held"
    figures: dict[str, Any] = {
        "name": limit.name,
        "limit": limit.count,
        "period": limit.rate.span,
        "unit": limit.unit,
    }
    if limit.capped and limit.is_quota:
        figures["quota"] = limit.capped
    left = reading.remaining + meter.held_already
    # Some is left, but too little for this request. The message then gives both numbers.
    if cause in PARTLY_SPENT and 0 < left < meter.cost:
        figures |= {"cost": meter.cost, "left": left}
    return Refusal(cause, ceil(reading.wait), **figures)
