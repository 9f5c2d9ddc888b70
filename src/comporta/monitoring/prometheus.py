"""The store's totals in Prometheus's text format. Only the admin app imports this."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from comporta.dialects.causes import CAUSES
from comporta.errors import StoreUnavailable
from comporta.monitoring.ledger import read_totals
from comporta.monitoring.tally import Series
from comporta.policy import Policy
from comporta.stores import Store

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def exposition(store: Store, policy: Policy) -> bytes:
    return generate_latest(_Totals(store, policy))


class _Totals(Collector):
    def __init__(self, store: Store, policy: Policy) -> None:
        self._store, self._policy = store, policy

    def collect(self) -> Iterator[Metric]:
        try:
            totals = read_totals(self._store)
        except StoreUnavailable:
            totals = None  # a gap, since zeros would read as a reset
        yield GaugeMetricFamily("comporta_store_up", "Whether the store answered.", int(totals is not None))
        if totals is not None:
            routes = [*self._policy.routes.routes, self._policy.routes.fallback]
            zeros = {Series("admitted", route.name): 0 for route in routes if not route.exempt}
            yield from _families(zeros | totals)


def _families(totals: dict[Series, int]) -> list[Metric]:
    admitted = CounterMetricFamily(
        "comporta_admitted", "Requests that passed their limits and quotas.", labels=["route"]
    )
    refused = CounterMetricFamily(
        "comporta_refused",
        "Requests that Comporta answered with an error. Those of the late stage had been admitted.",
        labels=["route", "cause", "status", "stage"],
    )
    shadowed = CounterMetricFamily(
        "comporta_shadowed", "Requests that a shadow limit would have refused.", labels=["route", "limit"]
    )
    for (event, route, reason), count in sorted(totals.items()):
        if event == "admitted":
            admitted.add_metric([route], count)
        elif event == "shadowed":
            shadowed.add_metric([route, reason], count)
        elif reason in CAUSES:  # a newer version in the fleet may know more of them
            stage = "late" if event == "overturned" else "admission"
            refused.add_metric([route, reason, str(CAUSES[reason].status), stage], count)
    return [admitted, refused, shadowed]
