"""An account as jobs, commands and the console reach it: by its name or a Caller, with no request."""

from collections.abc import Callable
from dataclasses import replace

from msgspec import json, structs

from comporta.accounts.names import spellings
from comporta.engine import usage
from comporta.engine.admit import Engine
from comporta.engine.exchange.metering import checked_amount
from comporta.engine.identity.principals import (
    Caller,
    Principal,
    as_admitted,
    named_principal,
    on_plan,
    principal_of,
)
from comporta.engine.identity.records import Account, record_name
from comporta.engine.identity.terms import as_shown, put_in_force
from comporta.engine.usage import Usage
from comporta.errors import NotFound
from comporta.flow import Flow
from comporta.operations import Change, Get
from comporta.policy import values
from comporta.stores.base import PING


class OutsideRequests:
    def __init__(self, engine: Engine, has_own_accounts: Callable[[], bool]) -> None:
        self._policy, self._store, self._hooks = engine.policy, engine.store, engine.hooks
        self._authenticator, self._has_own_accounts = engine.authenticator, has_own_accounts
        self._tokens_state_no_plan = bool(self._policy.jwt and self._policy.jwt.plan is None)

    def principal(self, account: str | Caller, sandbox: bool, recording: bool = False) -> Flow[Principal]:
        """Nothing is written, unless it is for `recording` use."""
        principal = yield from self._named(account, sandbox, recording)
        return (yield from (put_in_force if recording else as_shown)(principal, self._store.now()))

    def reloaded(self, principal: Principal) -> Flow[Principal]:
        """As the store has it, but on the plan that its requests stated, if they did."""
        caller = as_admitted(principal.caller)
        stored = yield from self._named(caller, sandbox=False, recording=True)
        if caller.api_key_id or self._tokens_state_no_plan:
            return stored
        return structs.replace(stored, entitlements=on_plan(stored.entitlements, self._policy, caller.plan))

    def _named(self, account: str | Caller, sandbox: bool, recording: bool) -> Flow[Principal]:
        if not self._store.ready:
            yield PING
        now = self._store.now()
        given = account if isinstance(account, Caller) else Caller(account)
        caller = replace(given, sandbox=True) if sandbox else given
        as_stated = self._authenticator.principal_named
        if not given._only_names_account:
            on_stored_plan = self._tokens_state_no_plan and caller.plan == "default"
            return (yield from as_stated(caller, now, on_stored_plan, recording=recording))
        name = str(caller.account)
        for spelling in [name] if given is account else spellings(name):
            (record,) = (yield Change([Get(record_name(spelling))])).seen
            if record:
                return principal_of(self._policy, json.decode(record[1], type=Account), now, caller.sandbox)
        if caller.api_key_id or not (self._has_own_accounts() or given is account):
            raise NotFound(f"There is no account {name!r}. For one that your app keeps, pass a Caller.")
        # It has made no request yet.
        return (yield from as_stated(caller, now)) if recording else named_principal(self._policy, caller)

    def usage(self, account: str | Caller, sandbox: bool) -> Flow[Usage]:
        principal = yield from self._named(account, sandbox, recording=False)
        return (yield from usage.read_usage(principal, self._store.now()))

    def spend(
        self, account: str | Caller, unit: str, amount: float, id: str | None, sandbox: bool
    ) -> Flow[bool]:
        if unit not in (units := self._policy.units):
            raise ValueError(f"No quota or plan counts {unit!r}. {values.suggestion(unit, units)}")
        whole, user = checked_amount(amount), account.user if isinstance(account, Caller) else None
        principal = yield from self.principal(account, sandbox, recording=True)
        return (yield from usage.spend(principal, user, unit, whole, id, self._store.now(), self._hooks))

    def record_rejection(self, account: str | Caller, code: str, sandbox: bool) -> Flow[list[str]]:
        principal = yield from self.principal(account, sandbox, recording=True)
        return (yield from usage.record_rejection(principal, code, self._store.now(), self._hooks))
