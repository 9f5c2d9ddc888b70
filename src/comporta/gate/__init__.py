"""A policy and a store, put to work."""

import logging
import os
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from comporta.accounts.bookkeeping import book_late, read_again
from comporta.accounts.caller import Caller
from comporta.accounts.loading import WithBooks
from comporta.accounts.principals import Principal
from comporta.background.housekeeper import Housekeeper
from comporta.background.policy_watcher import PolicyWatcher
from comporta.billing.record_reading import Grouping, UsageRecord, UsageSum
from comporta.billing.use import Use
from comporta.bodies import Spool
from comporta.engine.actions import Actions
from comporta.engine.admit import Engine, Responder
from comporta.engine.auth.identifying import Identify
from comporta.engine.calls import Calls, Decision, Limits
from comporta.engine.hooks import Hooks
from comporta.engine.jobs import OutsideRequests
from comporta.engine.served import RESPONDERS
from comporta.engine.usage import Usage
from comporta.errors import ComportaError, PolicyError, StoreUnavailable
from comporta.errors import StoreReadOnly as StoreReadOnly
from comporta.errors import StoreUnfit as StoreUnfit
from comporta.gate import isolation
from comporta.gate.actions import Action
from comporta.gate.aio import AsyncGate
from comporta.gate.responders import responders_for
from comporta.gate.starting import (
    DurabilityCheck,
    PolicyRecord,
    first_contact,
    locate_store,
    migrate_late,
    open_store_of,
)
from comporta.management import lookup, statements, usage_reports
from comporta.management.accounts import Accounts
from comporta.management.admin_tokens import AdminTokens
from comporta.management.api_keys import ApiKeys
from comporta.management.credits import Credits
from comporta.management.idempotency_keys import IdempotencyKeys
from comporta.management.ip_blocks import Blocks, BlockWatcher
from comporta.management.locks import Locks
from comporta.management.month_closer import MonthCloser
from comporta.management.registry import Registry
from comporta.monitoring import Monitor
from comporta.monitoring.why import Why, why
from comporta.policy import Policy
from comporta.policy.files import read_policy_file
from comporta.runtime.clock import Clock
from comporta.runtime.forking import ProcessLock
from comporta.stores import Store
from comporta.stores.flows import Flow, Sleep, run
from comporta.stores.memory import MemoryStore
from comporta.stores.operations import Operation

if TYPE_CHECKING:
    from comporta.alerts import Alerts
    from comporta.engine.auth.jwt_verifier import TokenVerifier
    from comporta.engine.outages.fallback import Fallback

T = TypeVar("T")

_log = logging.getLogger("comporta")


class Gate:
    engine: Engine
    # Whether to verify tokens even if the gate is not `serving`. Only the gate for tests does that.
    _always_checks_tokens = False
    _only_decides = False  # The gate of `comporta serve --decide` sets this.

    def __init__(
        self,
        policy: Policy | Mapping[str, Any] | str | os.PathLike[str] | None = None,
        *,
        store: str | Store | None = None,
        identify: Identify | None = None,
        clock: Clock | None = None,
        beside: Path = Path(),
        serving: bool = True,
        reload: bool = True,
        only_reads: bool = False,
    ) -> None:
        """`policy` may be a file's path. Its changes are then followed, unless `reload` is false.

        The store is the first that is set of `store`, COMPORTA_STORE and the policy's `store`, or else
        comporta.db. A relative path in the policy's `store`, and comporta.db, start from the folder of the
        policy's file. If the policy has no file, they start from `beside`.

        A gate that is not `serving`, such as a command's, queues alerts and leaves their delivery to the
        gates that are. So it does not need the secret that signs alerts.

        A gate migrates a store of an older format. With `only_reads`, it migrates and reads a copy instead.
        """
        file = Path(policy) if isinstance(policy, str | os.PathLike) else None
        if file:
            text = read_policy_file(file)
            policy = Policy.from_toml(text, str(file))
            beside = file.parent
        elif not isinstance(policy, Policy):
            policy = Policy(**policy if isinstance(policy, Mapping) else {})
        self._serving, self._only_reads = serving and not only_reads, only_reads
        self.identify = identify
        # `identifying` also sets this, if a middleware brings an `identify` of its own.
        self.has_identify = identify is not None
        self._has_middleware_without_identify = False
        # Whether the application keeps accounts of its own, which the store may lack.
        self.has_own_accounts = identify is not None
        self.responders = dict(RESPONDERS)
        self.spool = Spool()
        self._actions = Actions(lambda: self.engine, lambda: self.has_own_accounts, self._sleep)
        self._verifier: TokenVerifier | None = None  # It is made when a policy first needs it.
        self._policy_watchers: list[PolicyWatcher] = []
        self._adopting = ProcessLock()  # It is held while a policy is put in force.

        url = None if isinstance(store, Store) else store
        # If tests begin after this gate was made, they replace its store with this one.
        self._stand_in = partial(isolation.stand_in_for, *locate_store(policy, url, beside), policy, clock)
        if not isinstance(store, Store):
            store = open_store_of(policy, store, beside, clock)
        elif store.shared and isolation.is_on():
            store = self._stand_in()
        self._start_on(store, policy)
        if file and reload:
            self.follow(file, text)

        # Each of these gets a function for the policy, so that it follows reloads.
        self.accounts = Accounts(self.store, lambda: self.policy)
        self.keys = ApiKeys(self.store, lambda: self.policy)
        self.credits = Credits(self.store, lambda: self.policy)
        self.blocks = Blocks(self.store, lambda: self.policy)
        self.locks = Locks(self.store, lambda: self.policy)
        self.idempotency = IdempotencyKeys(self.store, lambda: self.policy)
        self.tokens = AdminTokens(self.store, lambda: self.policy)
        isolation.gates.add(self)

    def _start_on(self, store: Store, policy: Policy) -> None:
        """Makes every part that remembers anything of the store. `clear` makes them all again."""
        store, has_answered = first_contact(store, policy, self._serving, self._only_reads)
        self._durability = DurabilityCheck(store, self._serving)
        self._durability.require(policy, store_is_down=not has_answered)
        self.store = store
        self.housekeeper = Housekeeper(store)
        self.hooks = Hooks(book_late=self._book_late, read_again=self._read_again)
        self.monitor = Monitor(store, self.housekeeper, self.hooks)

        # Each of these two is made when a policy first needs it.
        self.alerts: Alerts | None = None
        self.fallback: Fallback | None = None

        # If the store was down, its format has not been checked. `_finish_adopting` does that later.
        self._may_need_migrating = not (has_answered or self._only_reads)
        self._record = PolicyRecord(store, self._serving, self._only_reads)
        self._block_watcher = BlockWatcher(store)
        if has_answered:
            with suppress(StoreUnavailable):
                self._block_watcher.read()

        self.housekeeper.jobs.append(self._finish_adopting)
        if not self._only_reads:
            self.housekeeper.jobs.append(MonthCloser(store, lambda: self.policy))
        self._adopt(policy)
        # This job needs the engine, which `_adopt` has just made.
        self.housekeeper.jobs.append(lambda: self._block_watcher.refresh(self.engine.origins))
        self.housekeeper.jobs += self._policy_watchers

    @classmethod
    def from_file(cls, path: str | os.PathLike[str] | None = None, **options: Any) -> Self:
        """With no path, the file is COMPORTA_POLICY, or else comporta.toml."""
        return cls(path or os.environ.get("COMPORTA_POLICY") or "comporta.toml", **options)

    def identifying(self, identify: Identify | None) -> Identify | None:
        """Notes that a middleware has an `identify`. Returns that function, or the gate's if it has none."""
        self.has_identify |= identify is not None
        self.has_own_accounts |= identify is not None
        identify = identify or self.identify
        self._has_middleware_without_identify |= identify is None
        with self._adopting:  # The callers' page says which credentials to send, so it may have changed.
            self._served.maps[0] = self._responders_for(self._written_policy)
        return identify

    @property
    def takes_api_keys(self) -> bool:
        """Whether a caller can get in with an API key or a JWT. `identify` takes the place of both."""
        return self._has_middleware_without_identify or not self.has_identify

    def _responders_for(self, policy: Policy) -> dict[str, Responder]:
        return responders_for(policy, self._serving, not self.takes_api_keys, self._only_decides)

    def follow(self, file: Path, text: str) -> None:
        """Reloads the policy whenever the file changes. `text` is what the file holds now."""
        watcher = PolicyWatcher(file.absolute(), text, self.reload)
        self._policy_watchers.append(watcher)
        self.housekeeper.jobs.append(watcher)

    def reload(self, policy: Policy | Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Enforce another policy from the next request on. What was used stays used."""
        if isinstance(policy, str | os.PathLike):
            policy = Policy.from_file(policy)
        elif not isinstance(policy, Policy):
            policy = Policy(**policy)
        if policy.store != self.policy.store:
            raise PolicyError("store: changing the store takes a restart.")
        try:
            self._durability.require(policy)
        except StoreUnfit as error:  # As with any other policy that is refused, the running one stays.
            raise PolicyError(f"store: {error}") from None
        with self._adopting:
            self._adopt(policy)

    def _adopt(self, policy: Policy) -> None:
        """Puts a policy in force, at the start and at each reload."""
        # These four steps may refuse the policy, so they come before any change.
        responders = ChainMap(self._responders_for(policy), self.responders)
        verifier = self._verifier_for(policy)
        units = self._record.check(policy)
        self._adopt_alerts(policy)

        self._written_policy = policy  # Unlike `self.policy`, it has learnt nothing from the store.
        # If the time zone has changed, this gives a policy whose calendar knows of the change.
        policy = self.policy = self._record.adopt(policy, units)
        self._served, self._verifier = responders, verifier
        self.has_own_accounts |= policy.jwt is not None
        # The spool holds the bodies of running requests, so it gets the new settings and is not replaced.
        self.spool.directory = policy.spool.directory
        self.spool.total = policy.spool.total
        self.spool.per_account = policy.spool.per_account

        engine = self._new_engine(responders)
        self._block_watcher.enforce(engine.origins)
        self._calls = Calls(policy, self.store, self.hooks, self._sleep)
        self._outside = OutsideRequests(engine, lambda: self.has_own_accounts)
        self.engine = engine  # This comes last, so that requests meet only an engine that is ready.

    def _new_engine(self, responders: Mapping[str, Responder]) -> Engine:
        """A plain engine, or one that counts in memory during an outage if any route asks for that."""
        policy = self.policy
        parts = policy, self.store, self.housekeeper, self.spool, self.hooks, responders, self._verifier
        if "local" not in (policy.on_store_down, *(route.on_store_down for route in policy.routes.routes)):
            return Engine(*parts)
        from comporta.engine.outages.fallback import Fallback
        from comporta.engine.outages.local_engine import FallbackEngine

        if self.fallback is None:
            self.fallback = Fallback(self.store, self.housekeeper, self.hooks, self._book_late)
            # At a reload, the old engine knows some accounts already. After `clear`, those are gone.
            if hasattr(self, "engine") and self.engine.hooks is self.hooks:
                self.fallback.learn_from(self.engine.authenticator)
        return FallbackEngine(self.fallback, *parts)

    def _finish_adopting(self) -> None:
        """A housekeeping job. It does what a start or a reload had to skip because the store was down."""
        if self._may_need_migrating:
            migrate_late(self.store, self.policy)
            self._may_need_migrating = False
        self._durability.catch_up(self.policy)
        if not self._record.is_behind:  # The store already has this policy's units and time zone.
            return
        with self._adopting:  # Without the lock, this could bring back a policy that a reload has replaced.
            try:
                policy = self._record.adopt(self.policy, self._record.check(self.policy))
            except PolicyError as error:  # The server is running already, so it cannot refuse to start.
                _log.error("Callers with an account get 503 until the policy is mended. %s", error)
                self.engine.authenticator.refuse_all()
                self._record.is_behind = False  # Trying again would not help.
            else:
                if policy is not self.policy:  # Its calendar has learnt of a change of time zone.
                    self._adopt(policy)

    def _book_late(
        self, principal: Principal, uses: Sequence[Use], beside: Sequence[Operation]
    ) -> Flow[bool]:
        return book_late(self.policy, self.store.now, principal, uses, beside)

    def _read_again(self, principal: Principal) -> Flow[WithBooks | None]:
        return read_again(self.policy, self.store.now, principal)

    def _verifier_for(self, policy: Policy) -> "TokenVerifier | None":
        if policy.jwt is None or not (self._serving or self._always_checks_tokens):
            return None
        from comporta.gate.signing_keys import verifier_for

        return verifier_for(policy.jwt, self._verifier)

    def _adopt_alerts(self, policy: Policy) -> None:
        if policy.alerts and self.alerts is None:
            from comporta.alerts import Alerts

            self.alerts = Alerts(self.store, self.housekeeper, self.hooks)
        if self.alerts and self._serving and not isolation.is_on():  # Tests must not call real webhooks.
            self.alerts.deliver_to(policy.alerts)

    def take(self, limits: Limits, subject: str = "", *, cost: int = 1) -> Decision:
        """Spend `cost` from every limit, or from none."""
        return self._run(self._calls.take(limits, subject, cost))

    def peek(self, limits: Limits, subject: str = "", *, cost: int = 1) -> Decision:
        """What `take` would decide, with nothing spent."""
        return self._run(self._calls.take(limits, subject, cost, peek=True))

    def wait(
        self, limits: Limits, subject: str = "", *, cost: int = 1, timeout: float | None = None
    ) -> Decision:
        """Sleep until `take` succeeds. Gives up at once if the wait would be longer than `timeout`."""
        return self._run(self._calls.wait(limits, subject, cost, timeout))

    def reset(self, limits: Limits, subject: str = "") -> None:
        self._run(self._calls.reset(limits, subject))

    def usage(self, account: str | Caller, *, sandbox: bool = False) -> Usage:
        return self._run(self._outside.usage(account, sandbox))

    def record_rejection(self, account: str | Caller, code: str, *, sandbox: bool = False) -> list[str]:
        """Count a rejection that was found after the response. Returns the quotas that count its code."""
        return self._run(self._outside.record_rejection(account, code, sandbox))

    def spend(
        self, account: str | Caller, unit: str, amount: float, *, id: str | None = None, sandbox: bool = False
    ) -> bool:
        """Record work done outside a request, even past the allowance. False if `id` was seen before."""
        return self._run(self._outside.spend(account, unit, amount, id, sandbox))

    def action(
        self,
        name: str,
        account: str | Caller | None = None,
        *,
        costs: Mapping[str, float] | None = None,
        wait: float = 0,
        sandbox: bool = False,
    ) -> Action:
        """Run a `with` block under `[actions.NAME]`. Entering raises `Refused` if it does not fit.

        `costs` has amounts to reserve in place of the policy's. Entering waits for up to `wait` seconds.
        """
        return Action(self._actions.enter(name, account, costs or {}, wait, sandbox), self._run)

    def unlock(self, route: str, *values: object) -> bool:
        """End the lock of a route's guard on failures, for the subject that has these values of `per`.

        Returns False if that subject had no lock and no failures.
        """
        return self.locks.end(route, values)

    def statement(
        self,
        account: str | None = None,
        *,
        previous: bool = False,
        on: date | None = None,
        month: date | None = None,
    ) -> Iterator[statements.StatementRow]:
        """A row for each account and quota, for one of the account's months.

        That is the month that contains `on` (today by default). With `previous`, it is the month before.
        `month` is any day of a calendar month, and gives the account's months that end in that one.
        """
        accounts = lookup.billed_accounts(self.store, account)
        return statements.statement(self.store, self.policy, accounts, previous, on, month)

    def records(
        self, account: str, *, first: date | None = None, last: date | None = None, sandbox: bool = False
    ) -> Iterator[UsageRecord]:
        """A record of each charge on the days from `first` to `last`, by default all that are kept."""
        return usage_reports.record_reader(self.store, account, first, last, sandbox).records()

    def usage_by(
        self,
        account: str,
        by: Grouping,
        *,
        first: date | None = None,
        last: date | None = None,
        sandbox: bool = False,
    ) -> list[UsageSum]:
        """The usage records of those days, summed by "api_key", "user", "route", "case" or "day"."""
        return usage_reports.record_reader(self.store, account, first, last, sandbox).sums(by)

    def why(self, asked: str = "", *, limit: int | None = None, span: str = "1h") -> Why:
        """Explains the refusals of an account, an address or a request id.

        With nothing `asked`, it lists the callers that were refused most.
        `span` is "1h", "24h", "7d", "today", "yesterday" or a date, in the policy's time zone.
        """
        self.monitor.flush()
        return why(self.store, self.policy, asked, limit, span=span)

    @cached_property
    def aio(self) -> AsyncGate:
        """The same calls, for async code."""
        return AsyncGate(self)

    def clear(self) -> None:
        """Empty a memory:// store, and forget all that this worker knew of it. The policy stays in force."""
        if not isinstance(self.store, MemoryStore):
            raise ComportaError("`clear` is for tests, and empties only a memory:// store.")
        self._abandon_work()
        self.store.clear()
        self._start_again_on(self.store)

    def _leave_real_store(self) -> None:
        """Moves to a store in memory for good, because tests have begun."""
        if not self.store.shared:
            return
        self._abandon_work()
        self.store.close()
        self._start_again_on(self._stand_in())
        # The application may hold one of these already, so each is changed in place.
        for registry in vars(self).values():
            if isinstance(registry, Registry):
                Registry.__init__(registry, self.store, lambda: self.policy)

    def _abandon_work(self) -> None:
        self.housekeeper.abandon()
        if self.alerts:
            self.alerts.deliver_to(None)
            with suppress(StoreUnavailable):
                self.alerts.run_now()  # This waits for the threads that may be queueing an alert.

    def _start_again_on(self, store: Store) -> None:
        with self._adopting:
            self._start_on(store, self._written_policy)

    def close(self) -> None:
        self.housekeeper.stop()
        self.store.close()

    def __deepcopy__(self, memo: object) -> Self:
        """The ASGI scope holds the gate, and a middleware may copy that scope."""
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, flow: Flow[T]) -> T:
        if not self.housekeeper.running:
            self.housekeeper.start()
        return run(flow, self.store)

    def _sleep(self, seconds: float) -> Flow[None]:
        yield Sleep(seconds)

    def principal(self, account: str | Caller, sandbox: bool = False) -> Flow[Principal]:
        return self._outside.principal(account, sandbox)
