"""What the people who run an API see of its traffic."""

import logging
from collections.abc import Callable

from comporta.engine.admission import Admission
from comporta.engine.hooks import Hooks
from comporta.engine.meters import Meter
from comporta.keeper import Keeper
from comporta.policy import Policy
from comporta.stores import Store

_log = logging.getLogger("comporta")


class Monitor:
    def __init__(self, store: Store, keeper: Keeper, hooks: Hooks, policy: Callable[[], Policy]) -> None:
        hooks.shadowed.append(self._report_shadow)

    def _report_shadow(self, admission: Admission, meter: Meter) -> None:
        _log.warning("The shadow limit %s would have refused a request.", meter.limit.name)
