"""Usage alerts: noticed in a request, confirmed and queued in the background, sent as webhooks."""

from functools import partial

from comporta.alerts.courier import deliver_next
from comporta.alerts.errand import Errand
from comporta.alerts.outbox import Outbox
from comporta.alerts.watch import Watch
from comporta.alerts.webhook import Sender
from comporta.engine.hooks import Hooks
from comporta.housekeeper import Housekeeper
from comporta.policy.alerts import AlertRules
from comporta.stores import Store


class Alerts:
    """One gate's part in the fleet's alerts. It lasts across reloads."""

    def __init__(self, store: Store, housekeeper: Housekeeper, hooks: Hooks) -> None:
        self.outbox = Outbox(store)
        self._confirming = Errand("comporta-alerts", Watch(store, self.outbox, hooks).confirm)
        self._couriers: list[Errand] = []
        housekeeper.jobs.append(self._nudge)
        housekeeper.last_jobs.append(self._stop)

    def deliver_to(self, rules: AlertRules | None) -> None:
        """Raises PolicyError, and changes nothing, if a secret or the library is missing."""
        # A thread for each endpoint, so that one that hangs delays no other.
        couriers = [
            Errand(f"comporta-alerts-{endpoint.name}", partial(deliver_next, self.outbox, Sender(endpoint)))
            for endpoint in (rules.endpoints if rules else ())
        ]
        former, self._couriers = self._couriers, couriers
        for errand in former:
            errand.stop()

    def run_now(self) -> None:
        """Confirm and send all that is due, and wait for it. For tests with a fake clock."""
        for errand in self._errands():
            errand.run_now()

    def _errands(self) -> list[Errand]:
        return [self._confirming, *self._couriers]

    def _nudge(self) -> None:
        for errand in self._errands():
            errand.nudge()

    def _stop(self) -> None:
        for errand in self._errands():
            errand.stop()
        self._confirming.run_now()  # what is queued outlives this process
