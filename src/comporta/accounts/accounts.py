"""Creating, changing and finding accounts."""

import unicodedata
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from msgspec import UNSET, UnsetType, json, structs

from comporta.accounts.registry import Registry, checked, encode, new_tag, require_future
from comporta.engine.principals import principal_of
from comporta.engine.records import ACCOUNT_INDEX, AUDIT_LOG, Account, AuditEntry, record_name
from comporta.engine.usage import clear_allowances
from comporta.errors import AccountError, AccountExists, NotFound
from comporta.flow import run
from comporta.operations import ABSENT, Change, Get, Put
from comporta.policy import values
from comporta.stores import Store

MAX_NAME = 200


def tidy_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def read_account(store: Store, name: str) -> tuple[str, Account]:
    """An account, and the tag that a change to it must expect."""
    (record,) = store.apply(Change([Get(record_name(tidy_name(name)))])).seen
    if not record:
        raise NotFound(f"There is no account {name!r}. `comporta accounts list` shows those that exist.")
    return record[0], json.decode(record[1], type=Account)


class Accounts(Registry):
    def create(self, name: str, plan: str = "default", **settings: Any) -> Account:
        """Create an account. The other settings are those of `set`."""
        name = tidy_name(name)
        if not 1 <= len(name) <= MAX_NAME or not name.isprintable():
            raise AccountError(f"An account's name has from 1 to {MAX_NAME} printable characters.")
        account = self._changed(Account(name, "default", self._store.now()), plan=plan, **settings)
        # The index comes first: where the two are on different shards, a name with no record does no harm.
        index = Put(ACCOUNT_INDEX + name, None, "listed")
        record = Put(record_name(name), ABSENT, new_tag(), encode(account))
        if not self._write(name, "account.create", {"plan": account.plan, **settings}, [index, record]):
            raise AccountExists(f"The account {name!r} already exists. Change it with `accounts set`.")
        return account

    def set(
        self,
        name: str,
        *,
        plan: str | UnsetType = UNSET,
        limit: str | UnsetType | None = UNSET,
        quotas: Mapping[str, str | None] | UnsetType = UNSET,
        overrides_end_at: float | UnsetType | None = UNSET,
        timezone: str | UnsetType | None = UNSET,
        suspended: bool | UnsetType = UNSET,
    ) -> Account:
        """Change what is given and keep the rest. None removes an override."""
        given = {"plan": plan, "limit": limit, "quotas": quotas, "overrides_end_at": overrides_end_at}
        given |= {"timezone": timezone, "suspended": suspended}
        settings = {setting: value for setting, value in given.items() if value is not UNSET}
        while True:
            tag, account = read_account(self._store, name)
            account = self._changed(account, **settings)
            record = Put(record_name(account.name), tag, new_tag(), encode(account))
            if self._write(account.name, "account.set", settings, [record]):
                return account

    def _changed(self, account: Account, /, **settings: Any) -> Account:
        policy, now = self._policy(), self._store.now()
        if not account.is_overridden(now):  # or a new override would be born expired
            account = structs.replace(account, limit=None, quotas={}, overrides_end_at=None)
        if "plan" in settings:
            settings["plan"] = checked("plan", values.choice(*policy.plans), settings["plan"])
        if settings.get("limit") is not None:
            settings["limit"] = str(checked("limit", values.rate, settings["limit"]))
        if settings.get("timezone") is not None:
            settings["timezone"] = checked("timezone", values.zone, settings["timezone"]).key
        require_future("The end of an override", settings.get("overrides_end_at"), now)
        quotas = dict(account.quotas)
        for quota, rate in settings.pop("quotas", {}).items():
            quota = checked("quota", values.choice(*{**policy.quotas, **quotas}), quota)
            quotas.pop(quota, None)
            if rate is not None:
                quotas[quota] = str(checked(f"quota {quota}", values.calendar_rate, rate))
        account = structs.replace(account, quotas=quotas, **settings)
        if settings.get("overrides_end_at") and not (account.limit or quotas):
            raise AccountError("An end date is for an override, and there is none. Add --limit or --quota.")
        return account if account.limit or quotas else structs.replace(account, overrides_end_at=None)

    def get(self, name: str) -> Account:
        return read_account(self._store, name)[1]

    def find(self, search: str = "", after: str = "", limit: int | None = None) -> Iterator[Account]:
        """Accounts in the order of their names, from the one after `after`, whose name holds `search`."""
        wanted = tidy_name(search).casefold()
        page = 5000 if wanted else min(limit or 500, 500)
        names = (name for name in self._store.names(ACCOUNT_INDEX, after, page) if wanted in name.casefold())
        found = 0
        while some := list(islice(names, 500 if limit is None else min(500, limit - found))):
            for value in self._store.values([record_name(name) for name in some]):
                found += 1
                yield json.decode(value, type=Account)

    def reset(self, name: str, *, sandbox: bool = False, quotas: bool = False) -> None:
        """Give back the account's request limits, and with `quotas` what it used in the current periods."""
        account, policy, now = self.get(name), self._policy(), self._store.now()
        operations = run(
            clear_allowances(principal_of(policy, account, now, sandbox), now, quotas), self._store
        )
        self._write(account.name, "account.reset", {"sandbox": sandbox, "quotas": quotas}, operations)

    def audit_log(self, after: str = "", limit: int = 100) -> list[tuple[str, AuditEntry]]:
        """The latest changes, newest first, each with the `after` that continues from it."""
        names = list(islice(self._store.names(AUDIT_LOG, after, limit), limit))
        seen = self._store.apply(Change([Get(AUDIT_LOG + name) for name in names])).seen if names else []
        return [
            (name, json.decode(record[1], type=AuditEntry))
            for name, record in zip(names, seen, strict=True)
            if record
        ]
