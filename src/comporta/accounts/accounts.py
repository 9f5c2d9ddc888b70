"""Creating, changing, finding and deleting accounts."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from msgspec import UNSET, UnsetType, json, structs

from comporta.accounts import billing_days, deletion, overrides
from comporta.accounts.audit import read_audit_log
from comporta.accounts.names import folded, natural_order, spellings, tidy_name
from comporta.accounts.registry import Registry, checked, encode, in_batches, new_tag
from comporta.engine.identity.principals import MAX_ACCOUNT_NAME, keeping_closed_days, principal_of
from comporta.engine.identity.records import (
    ACCOUNT_INDEX,
    DELETED_ACCOUNTS,
    Account,
    ApiKey,
    AuditEntry,
    Override,
    api_keys_of,
    record_name,
)
from comporta.engine.identity.terms import put_in_force
from comporta.engine.usage import clear_allowances
from comporta.errors import AccountError, AccountExists, NotFound
from comporta.flow import run
from comporta.operations import ABSENT, Change, Get, Operation, Put
from comporta.policy import values
from comporta.stores import Store


def read_account(store: Store, name: str) -> tuple[str, Account]:
    """An account, and the tag that a change to it must expect."""
    for spelling in spellings(name):
        (record,) = store.apply(Change([Get(record_name(spelling))])).seen
        if record:
            return record[0], json.decode(record[1], type=Account)
    raise NotFound(f"There is no account {name!r}.")


def read_api_keys(store: Store, account: str) -> Iterator[ApiKey]:
    collection = api_keys_of(account)
    for ids in in_batches(store.names(collection), 500):
        for value in store.values([collection + each for each in ids]):
            yield json.decode(value, type=ApiKey)


def stated_overrides(account: Account, now: float) -> dict[tuple[str, str], str]:
    """By kind and name, such as "900/hour until 2030-01-22T12:00:00Z, then 500/hour"."""

    def stated(override: Override) -> str:
        if override.ends_at is None:
            return override.rate
        return f"{override.rate} until {datetime.fromtimestamp(override.ends_at, UTC):%Y-%m-%dT%H:%M:%SZ}"

    stacks: dict[tuple[str, str], list[str]] = {}
    for each in account.living_overrides(now):
        stacks.setdefault((each.kind, each.name), []).insert(0, stated(each))
    return {target: ", then ".join(stack) for target, stack in stacks.items()}


def _audited(account: Account, now: float) -> dict[str, Any]:
    """The settings, as the audit log names them."""
    own = {
        kind if name == "default" else f"{kind} {name}": text
        for (kind, name), text in stated_overrides(account, now).items()
    }
    settings = {"plan": account.plan, "timezone": account.timezone, "suspended": account.suspended}
    return settings | {"billing_day": account.billing_day} | own


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value and (name, value) != ("billing_day", 1)}


class Accounts(Registry):
    def create(
        self, name: str, plan: str = "default", *, billing_day: int | None = None, **settings: Any
    ) -> Account:
        """Create an account. The other settings are those of `set`."""
        name = tidy_name(name)
        if not 1 <= len(name) <= MAX_ACCOUNT_NAME or not name.isprintable():
            raise AccountError(f"An account's name has from 1 to {MAX_ACCOUNT_NAME} printable characters.")
        account = self._changed(Account(name, "default", self._store.now()), plan=plan, **settings)
        account = billing_days.at_creation(self._store, self._policy(), account, billing_day)
        # The index comes first: where the two are on different shards, a name with no record does no harm.
        index = Put(ACCOUNT_INDEX + name, None, "listed")
        record = Put(record_name(name), ABSENT, new_tag(), encode(account))
        if not self._write(
            name, "account.create", _given(_audited(account, account.created_at)), [index, record]
        ):
            raise AccountExists(f"The account {name!r} already exists.")
        return account

    def set(
        self,
        name: str,
        *,
        plan: str | UnsetType = UNSET,
        limit: str | UnsetType | None = UNSET,
        limits: Mapping[str, str | None] | UnsetType = UNSET,
        quotas: Mapping[str, str | None] | UnsetType = UNSET,
        overrides_end_at: float | UnsetType | None = UNSET,
        timezone: str | UnsetType | None = UNSET,
        suspended: bool | UnsetType = UNSET,
        billing_day: int | UnsetType = UNSET,
    ) -> Account:
        """Change what is given and keep the rest. None removes an override.

        `overrides_end_at` is the end of the overrides given with it, or alone of all that are in force.
        """
        given: dict[str, Any] = {"plan": plan, "limit": limit, "limits": limits, "quotas": quotas}
        given |= {"overrides_end_at": overrides_end_at, "timezone": timezone, "suspended": suspended}
        settings = {setting: value for setting, value in given.items() if value is not UNSET}
        while True:
            tag, old = read_account(self._store, name)
            new, now = self._changed(old, **settings), self._store.now()
            new = keeping_closed_days(self._policy(), old, new, now)
            if new.plan != old.plan:
                self._require_own_plan(old)
            conditions: list[Operation] = []
            if billing_day is not UNSET:
                new, conditions = billing_days.changed(self._store, self._policy(), new, billing_day)
            before, after = _audited(old, now), _audited(new, now)
            changed = [each for each in before | after if before.get(each) != after.get(each)]
            before, after = ({each: side.get(each) for each in changed} for side in (before, after))
            record = Put(record_name(new.name), tag, new_tag(), encode(new))
            if self._write(new.name, "account.set", after, [record, *conditions], before):
                run(put_in_force(principal_of(self._policy(), new, now, False), now), self._store)
                return new

    def _changed(self, account: Account, /, **settings: Any) -> Account:
        policy, now = self._policy(), self._store.now()
        own = {name: settings.pop(name) for name in overrides.SETTINGS if name in settings}
        if "plan" in settings:
            settings["plan"] = checked("plan", values.choice(*policy.plans), settings["plan"])
        if settings.get("timezone") is not None:
            settings["timezone"] = checked("time zone", values.zone, settings["timezone"]).key
        if settings.get("suspended", account.suspended) != account.suspended:
            settings["suspension_set_at"] = now
        return overrides.overridden(structs.replace(account, **settings), own, policy, now)

    def _require_own_plan(self, account: Account) -> None:
        now, jwt = self._store.now(), self._policy().jwt
        if jwt and jwt.plan is None:  # tokens state no plan, so the stored one holds
            return
        api_keys = read_api_keys(self._store, account.name)
        if account.external and not any(each.state(now) == "active" for each in api_keys):
            raise AccountError(
                f"The application says which plan {account.name!r} is on, so a plan set here would not hold."
                " Change it there, or give the account an override."
            )

    def delete(self, name: str) -> Account:
        """Remove an account, its API keys, stored answers and idempotency keys. Its recorded use stays."""
        name = self.get(name).name
        self._store.require_durability()
        deletion.empty_accounts(self._store, {name})
        now = self._store.now()
        account = structs.replace(self.get(name), deleted_at=now)
        kept = Put(DELETED_ACCOUNTS + name, None, new_tag(), encode(account))
        self._write(
            name, "account.delete", {}, [kept, *deletion.unlisting(name)], _given(_audited(account, now))
        )
        deletion.remove_api_keys(self._store, name)  # any that was made meanwhile
        return account

    def get(self, name: str) -> Account:
        return read_account(self._store, name)[1]

    def find(self, search: str = "", after: str = "", limit: int | None = None) -> Iterator[Account]:
        """The accounts whose name holds `search`, in byte order, from the one after `after`."""
        names = self._names(search, after, 5000 if search else min(limit or 500, 500))
        found = 0
        while some := list(islice(names, 500 if limit is None else min(500, limit - found))):
            for account in self._read(some):
                found += 1
                yield account

    def browse(
        self, search: str = "", start: str = "", *, limit: int, backwards: bool = False
    ) -> list[Account]:
        """The accounts next to `start`, nearest first, in a person's order. It reads every name."""
        places, edge = map(natural_order, self._names(search)), natural_order(start)
        if backwards:
            nearest = heapq.nlargest(limit, (place for place in places if place < edge))
        else:
            nearest = heapq.nsmallest(limit, (place for place in places if place > edge))
        return self._read(name for _, name in nearest)

    def look_alikes(self, name: str) -> list[str]:
        """Up to ten names that differ from this one only in letter case, accents or spacing."""
        wanted, itself = folded(name), tidy_name(name)
        return list(
            islice((each for each in self._names(name) if folded(each) == wanted and each != itself), 10)
        )

    def _names(self, search: str, after: str = "", page: int = 5000) -> Iterator[str]:
        names, wanted = self._store.names(ACCOUNT_INDEX, after, page), folded(search)
        return (name for name in names if wanted in folded(name)) if wanted else names

    def _read(self, names: Iterable[str]) -> list[Account]:
        found = self._store.values([record_name(name) for name in names])
        return [json.decode(value, type=Account) for value in found]

    def reset(self, name: str, *, sandbox: bool = False, quotas: bool = False) -> None:
        """Give back the account's request limits, and with `quotas` what it used in the current periods."""
        account, policy, now = self.get(name), self._policy(), self._store.now()
        if sandbox and policy.sandbox is None:
            raise AccountError("The policy has no [sandbox] table, so there is no sandbox to reset.")
        operations = run(
            clear_allowances(principal_of(policy, account, now, sandbox), now, quotas), self._store
        )
        self._write(account.name, "account.reset", {"sandbox": sandbox, "quotas": quotas}, operations)

    def audit_log(
        self, after: str = "", limit: int = 100, *, account: str | None = None
    ) -> list[tuple[str, AuditEntry]]:
        """The latest changes, newest first, each with the `after` that continues from it."""
        return list(islice(read_audit_log(self._store, account, after), limit))
