"""What the people who run an API see of its traffic.

Each worker tallies in memory and adds its counts to the store's, so the figures are those of the fleet.
"""

from comporta.engine.hooks import Hooks
from comporta.forking import ProcessLock, after_each_fork
from comporta.housekeeper import Housekeeper
from comporta.monitoring.ledger import ACCOUNTS_PER_FLUSH, Ledger
from comporta.monitoring.nearest import Shortlist
from comporta.monitoring.notices import Notices
from comporta.monitoring.refusal_log import RefusalLog
from comporta.monitoring.tally import Tally
from comporta.stores import Store

FLUSH_AFTER = 1
_ACCOUNTS_ON_STOPPING = 2000


class Monitor:
    def __init__(self, store: Store, housekeeper: Housekeeper, hooks: Hooks) -> None:
        self._store, self._tally, self._log = store, Tally(), RefusalLog(store.now)
        self._flushing = ProcessLock()
        self.start_afresh()
        hooks.admitted.append(self._tally.admitted)
        hooks.refused += [self._tally.refused, self._log.refused]
        hooks.shadowed += [self._tally.shadowed, self._log.shadowed]
        hooks.quota_used.append(self._tally.quota_used)
        notices = Notices(store)
        hooks.proxy_noticed.append(notices.add)
        housekeeper.jobs += [self._flush_if_due, notices.send]
        housekeeper.last_jobs += [self._log.turn_over, lambda: self.flush(_ACCOUNTS_ON_STOPPING)]
        _monitors.add(self)

    def start_afresh(self) -> None:
        """Forget what is not in the store. A forked child does, since its parent will flush that."""
        self._tally.clear()
        self._log.clear()
        self._ledger, self._shortlist = Ledger(self._store), Shortlist(self._store)
        self._flushed_at = self._store.now()

    def flush(self, accounts: int = ACCOUNTS_PER_FLUSH) -> None:
        """Write this worker's counts now. If the store cannot answer they are kept, and it raises."""
        with self._flushing:
            now = self._store.now()
            self._ledger.add(self._tally.take_totals(), now)
            self._shortlist.add(self._tally.take_sightings(), now)
            self._ledger.send(self._tally, now, accounts)
            self._shortlist.send(now)

    def _flush_if_due(self) -> None:
        now = self._store.now()
        if abs(now - self._flushed_at) >= FLUSH_AFTER:
            self._flushed_at = now
            self._log.turn_over()
            self.flush()


_monitors = after_each_fork(Monitor.start_afresh)
