"""Notices that a quota may have reached a threshold, and makes sure before an event is queued."""

import json
from datetime import UTC, datetime
from typing import NamedTuple

from comporta.alerts.outbox import Outbox
from comporta.bounded import BoundedCache
from comporta.engine.context import Context
from comporta.engine.hooks import Hooks
from comporta.engine.meters import Quota, Reading
from comporta.engine.principals import Principal
from comporta.engine.subjects import digest_of
from comporta.engine.usage import read_quotas
from comporta.errors import StoreUnavailable
from comporta.flow import run
from comporta.stores import Store

EVENT_TYPE = "quota.threshold_reached"

_MOST_REMEMBERED = 65_536  # what is forgotten is found again by the account's next request


class _Use(NamedTuple):
    """What one account, in one environment, uses of one quota in one period."""

    subject: str
    quota: str
    period: str
    at: float  # an instant within it


class Watch:
    def __init__(self, store: Store, outbox: Outbox, hooks: Hooks) -> None:
        self._store, self._outbox = store, outbox
        self._suspected: BoundedCache[_Use, Principal] = BoundedCache(_MOST_REMEMBERED)
        self._queued: BoundedCache[tuple[tuple[str, str, str], int], bool] = BoundedCache(_MOST_REMEMBERED)
        hooks.quota_used.append(self._on_unit_kept)
        # Any later request makes up for a worker that died before it could queue the event.
        hooks.admitted.append(self._on_request)
        hooks.refused.append(self._on_request)

    def _on_unit_kept(self, principal: Principal, quota: Reading, at_most: int) -> None:
        # What is recorded outside a request holds nothing, so its figure bounds nothing.
        self._suspect(principal, quota, at_most if quota.meter.cost else quota.limit.count)

    def _on_request(self, context: Context, _refusal: object = None) -> None:
        if context.principal and context.decision is not None:
            for reading in context.decision.readings:
                if type(reading.meter) is Quota:
                    self._suspect(context.principal, reading, reading.settled + reading.held)

    def _suspect(self, principal: Principal, quota: Reading, used: int) -> None:
        meter = quota.meter
        assert isinstance(meter, Quota)
        use = _Use(principal.subject, quota.limit.name, meter.label, meter.starts_at)
        if self._unannounced(principal, use, used, quota.limit.count):
            self._suspected.keep(use, principal)

    def _unannounced(self, principal: Principal, use: _Use, used: int, limit: int) -> list[int]:
        rules = principal.policy.alerts
        return [
            threshold
            for threshold in (rules.thresholds if rules else ())
            if used * 100 >= threshold * limit > 0 and (use[:3], threshold) not in self._queued
        ]

    def confirm(self) -> bool:
        """Look once at each suspicion. Returns False, since those that remain must wait for requests."""
        for use in list(self._suspected):
            # Taken out first, so that a unit that is kept meanwhile brings another look.
            if principal := self._suspected.pop(use, None):
                try:
                    self._confirm(use, principal)
                except StoreUnavailable:
                    self._suspected.keep(use, principal)  # at the back: its shard may be the only one down
                    raise
        return False

    def _confirm(self, use: _Use, principal: Principal) -> None:
        quotas = run(read_quotas(principal, use.at), self._store)  # the period may be over
        quota = next(each for each in quotas if each.limit.name == use.quota)
        for threshold in self._unannounced(principal, use, quota.settled, quota.limit.count):
            event_id = "evt_" + digest_of(f"{use.subject}{use.quota}:{use.period}:{threshold}")
            assert principal.policy.alerts
            endpoints = [endpoint.name for endpoint in principal.policy.alerts.endpoints]
            self._outbox.add(event_id, self._body(principal, quota, use, threshold), endpoints)
            self._queued.keep((use[:3], threshold), True)
        # An earlier request that is still running saw a lower figure, and will raise no suspicion itself.
        self._suspect(principal, quota, quota.settled + quota.held)

    def _body(self, principal: Principal, quota: Reading, use: _Use, threshold: int) -> str:
        data = {
            "account": str(principal.caller.account),
            "plan": principal.plan.name,
            "environment": principal.caller.environment,
            "quota": quota.limit.name,
            "period": use.period,
            "threshold": threshold,
            "used": quota.settled,
            "limit": quota.limit.count,
            "resets_at": datetime.fromtimestamp(quota.resets_at, principal.zone).isoformat(),
        }
        timestamp = datetime.fromtimestamp(self._store.now(), UTC).isoformat(timespec="seconds")
        return json.dumps({"type": EVENT_TYPE, "timestamp": timestamp, "data": data})
