"""Notices that a quota may have reached a threshold, and makes sure before an event is queued."""

import json
from datetime import UTC, datetime
from typing import NamedTuple

from comporta.alerts.outbox import Outbox
from comporta.bounded import BoundedCache
from comporta.clock import Period
from comporta.engine.admission import Admission
from comporta.engine.callers import Standing
from comporta.engine.hooks import Hooks
from comporta.engine.meters import Quota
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
    period: Period


class Watch:
    def __init__(self, store: Store, outbox: Outbox, hooks: Hooks) -> None:
        self._store, self._outbox = store, outbox
        self._suspected: BoundedCache[_Use, Standing] = BoundedCache(_MOST_REMEMBERED)
        self._queued: BoundedCache[tuple[_Use, int], bool] = BoundedCache(_MOST_REMEMBERED)
        hooks.quota_used.append(self._on_unit_kept)
        # Any later request makes up for a worker that died before it could queue the event.
        hooks.admitted.append(self._on_request)
        hooks.refused.append(self._on_request)

    def _on_unit_kept(self, standing: Standing, quota: Quota, at_most: int) -> None:
        # A rejection that is recorded outside a request holds nothing, so its figure bounds nothing.
        self._suspect(standing, quota, at_most if quota.cost else quota.count)

    def _on_request(self, admission: Admission, _refusal: object = None) -> None:
        if admission.route.quotas and admission.standing:
            for meter in admission.meters:
                if isinstance(meter, Quota):
                    self._suspect(admission.standing, meter, meter.settled + meter.held)

    def _suspect(self, standing: Standing, quota: Quota, used: int) -> None:
        use = _Use(standing.subject, quota.limit.name, quota.period)
        if self._unannounced(standing, use, used, quota.count):
            self._suspected.keep(use, standing)

    def _unannounced(self, standing: Standing, use: _Use, used: int, limit: int) -> list[int]:
        rules = standing.policy.alerts
        return [
            threshold
            for threshold in (rules.thresholds if rules else ())
            if used * 100 >= threshold * limit and (use, threshold) not in self._queued
        ]

    def confirm(self) -> bool:
        """Look once at each suspicion. Returns False, since those that remain must wait for requests."""
        for use in list(self._suspected):
            # Taken out first, so that a unit that is kept meanwhile brings another look.
            if standing := self._suspected.pop(use, None):
                try:
                    self._confirm(use, standing)
                except StoreUnavailable:
                    self._suspected.keep(use, standing)  # at the back: its shard may be the only one down
                    raise
        return False

    def _confirm(self, use: _Use, standing: Standing) -> None:
        quotas = run(read_quotas(standing, use.period.starts_at), self._store)  # the period may be over
        quota = next(each for each in quotas if each.limit.name == use.quota)
        for threshold in self._unannounced(standing, use, quota.settled, quota.count):
            event_id = "evt_" + digest_of(f"{use.subject}{use.quota}:{use.period.label}:{threshold}")
            assert standing.policy.alerts
            endpoints = [endpoint.name for endpoint in standing.policy.alerts.endpoints]
            self._outbox.add(event_id, self._body(standing, quota, threshold), endpoints)
            self._queued.keep((use, threshold), True)
        # An earlier request that is still running saw a lower figure, and will raise no suspicion itself.
        self._suspect(standing, quota, quota.settled + quota.held)

    def _body(self, standing: Standing, quota: Quota, threshold: int) -> str:
        data = {
            "account": str(standing.caller.account),
            "plan": standing.plan.name,
            "environment": standing.caller.environment,
            "quota": quota.limit.name,
            "period": quota.period.label,
            "threshold": threshold,
            "used": quota.settled,
            "limit": quota.count,
            "resets_at": datetime.fromtimestamp(quota.period.ends_at, standing.zone).isoformat(),
        }
        timestamp = datetime.fromtimestamp(self._store.now(), UTC).isoformat(timespec="seconds")
        return json.dumps({"type": EVENT_TYPE, "timestamp": timestamp, "data": data})
