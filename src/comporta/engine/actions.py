"""Runs an action: enters it, with any waiting, and settles it."""

import os
import random
from collections.abc import Callable, Mapping

from comporta.accounts.caller import Caller, too_long_in
from comporta.accounts.jobs import JobCaller, job_caller
from comporta.engine.action_request import ActionRequest
from comporta.engine.admission import Admission
from comporta.engine.admit import Engine
from comporta.engine.exchange.metering import Ending, checked_amount, exact_amount
from comporta.engine.limits.reservations import Outcome
from comporta.engine.refused import as_refused
from comporta.engine.request import Refusal
from comporta.errors import AccountError
from comporta.policy import Policy, values
from comporta.policy.routes.route import Route
from comporta.stores.flows import Flow, Sleeper

# Nobody knows when other work will free a slot or a hold. So an action that waits for one tries again after
# this many seconds at first, and then after twice as long each time.
_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5


class Work:
    """An action that has been entered. It is what `with gate.action(...) as work` gives."""

    def __init__(self, admission: Admission, costs: Mapping[str, int]) -> None:
        self._admission = admission
        self._metering = admission.exchange.metering if admission.exchange else None
        self._has_ended = False
        self._process_id = os.getpid()
        if self._metering:
            self._metering.reserved.update(costs)

    def charge(self, unit: str, amount: float) -> None:
        """State what the work costs, in place of what it reserved. The amounts of several calls add up."""
        _require_cost(self._admission.route, unit)
        if self._has_ended:
            raise ValueError("This action has been settled. Record later work with `gate.spend`.")
        if os.getpid() != self._process_id:
            raise ValueError("Only the process that entered an action can charge it. Use `gate.spend` here.")
        assert self._metering
        self._metering.charge(unit, exact_amount(amount))

    def settle(self, succeeded: bool) -> Flow[None]:
        """Writes what the work cost, and frees its slots. Work that failed pays only what it has charged."""
        self._has_ended = True
        reservation = self._admission.reservation
        if reservation is None:  # The action has only rate limits, so it holds nothing.
            return
        if os.getpid() != self._process_id:  # A forked child is leaving its copy of the parent's block.
            return
        outcome = Outcome(succeeded)
        if self._metering:
            ending = Ending.WHOLE if succeeded else Ending.FAILED
            outcome = self._metering.outcome(ending, succeeded, status=0, codes=())
        try:
            yield from reservation.settle(outcome, has_ended=True)
            yield from reservation.free_slots()
        finally:
            self._admission.close()  # If this flow was cancelled, the background frees the slots.


class Actions:
    """Carries out `gate.action`."""

    def __init__(
        self, engine: Callable[[], Engine], has_own_accounts: Callable[[], bool], sleep: Sleeper
    ) -> None:
        """`engine` gives the current engine, since the policy may be reloaded while an action waits."""
        self._engine, self._has_own_accounts, self._sleep = engine, has_own_accounts, sleep

    def enter(
        self, name: str, account: str | Caller | None, costs: Mapping[str, float], wait: float, sandbox: bool
    ) -> Flow[Work]:
        """Raises `Refused` if the action does not fit within `wait` seconds."""
        if isinstance(wait, bool) or not isinstance(wait, int | float) or not wait >= 0:
            raise ValueError(f"wait must be a number of seconds from 0 up, not {wait!r}.")
        if not isinstance(costs, Mapping):
            raise ValueError(
                f'costs must have an amount for each unit, as in {{"tokens": 800}}, not {costs!r}.'
            )
        amounts = {unit: checked_amount(amount) for unit, amount in costs.items()}
        named = self._named(account, sandbox)
        pause = _FIRST_PAUSE
        while True:
            engine = self._engine()
            request = ActionRequest(_route_of(engine.policy, name, named, amounts), named, amounts)
            admission, refusal = yield from engine.admit_action(request)
            if refusal is None:
                return Work(admission, amounts)

            # The random part keeps workers that began to wait together from trying together.
            seconds = _until_next_try(admission, refusal, min(pause * random.uniform(0.5, 1), wait))
            if not 0 < seconds <= wait:
                admission.refuse(refusal)  # This reports the refusal to the metrics, the log and `why`.
                raise as_refused(refusal, engine.policy.dialect)
            fell_asleep_at = engine.now()
            yield from self._sleep(seconds)
            wait -= max(seconds, engine.now() - fell_asleep_at)
            pause = min(pause * 2, _LONGEST_PAUSE)

    def _named(self, account: str | Caller | None, sandbox: bool) -> JobCaller | None:
        if account is None:
            return None
        if isinstance(account, Mapping):  # Its text would otherwise become the name of a new account.
            raise AccountError("An action's account is a name or a Caller. For a dict, pass Caller(**that).")
        named = job_caller(account, sandbox, self._has_own_accounts())
        if not named.caller.account:
            raise AccountError("An action's account needs a name.")
        if problem := too_long_in(named.caller):
            raise AccountError(f"An action cannot run for this caller, because {problem}.")
        return named


def _route_of(policy: Policy, name: str, account: JobCaller | None, costs: Mapping[str, int]) -> Route:
    """The action's route. Raises ValueError if the arguments of `gate.action` do not suit it."""
    route = policy.actions.get(name)
    if route is None:
        raise ValueError(f"The policy has no action {name!r}. {values.suggestion(name, policy.actions)}")
    for unit in costs:
        _require_cost(route, unit)
    if account is None and _needs_account(policy, route):
        raise ValueError(f"The {route.name} counts for an account, so pass one. For one count, use per = [].")
    return route


def _needs_account(policy: Policy, route: Route) -> bool:
    is_billed = route.quotas or any(cost.unit in policy.units for cost in route.costs)
    return bool(is_billed) or any(limit.per for limit in route.limits)


def _require_cost(route: Route, unit: str) -> None:
    if all(cost.unit != unit for cost in route.costs):
        raise ValueError(f"The {route.name} has no cost in {unit!r}. State `costs.{unit}`.")


def _until_next_try(admission: Admission, refusal: Refusal, pause: float) -> float:
    """The seconds after which the action may fit, or 0 if waiting cannot help.

    `pause` is the answer if other running work is all that stands in the way.
    """
    refusing = admission.verdict.refusing if admission.verdict else None
    if refusing is None or not refusal.retry_after:
        return 0
    return pause if refusing.limit.is_concurrency or refusing.only_held else refusing.wait
