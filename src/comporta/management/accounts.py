"""Creating, changing, finding and deleting accounts."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

from msgspec import UNSET, UnsetType, structs

from comporta.accounts import loading, stated
from comporta.accounts.caller import MAX_ACCOUNT_NAME
from comporta.accounts.loading import decode_account
from comporta.accounts.model import Account, AuditEntry, Override
from comporta.accounts.spellings import folded, natural_order, spellings, tidy_name
from comporta.accounts.stated import LastStated
from comporta.accounts.terms import (
    PlanSource,
    calendar_of,
    choose_plan,
    principal_of,
    starting_after_final_months,
)
from comporta.errors import AccountError, AccountExists, NotFound
from comporta.management import billing_days, deletion, overrides, resets, todays_terms
from comporta.management.api_keys import ApiKeys
from comporta.management.audit_log import read_audit_log
from comporta.management.credits import Credits, unspent
from comporta.management.effects import accounts as effects
from comporta.management.lookup import matching_names, read_account
from comporta.management.registry import Registry, checked
from comporta.management.review import BadValue, State, instant_text
from comporta.policy import Policy, values
from comporta.policy.calendar import DAY
from comporta.runtime.batches import in_batches
from comporta.stores import Store
from comporta.stores.flows import run
from comporta.stores.operations import Change, Get, Operation, Put, as_record_value, new_tag
from comporta.stores.stored_names import (
    ACCOUNT_INDEX,
    DELETED_ACCOUNTS,
    account_record_name,
    stated_overrides_name,
    stated_plan_name,
)

# `Account.set_at` remembers when an operator last set each of these.
_TIMED_SETTINGS = "plan", "timezone", "billing_day"

# How much one trip reads. The batches are small, so that requests never wait long for the store.
_NAMES_AT_ONCE = 5000
_ACCOUNTS_AT_ONCE = 500
_LAST_STATED_AT_ONCE = 250

_MOST_LOOK_ALIKES = 10


def with_last_stated(store: Store, accounts: Iterable[Account]) -> Iterator[tuple[Account, LastStated]]:
    """Each account, with the plan and the overrides that the application last stated for it."""
    for batch in in_batches(accounts, _LAST_STATED_AT_ONCE):
        reads: list[Operation] = []
        for account in batch:
            reads += [Get(stated_plan_name(account.name)), Get(stated_overrides_name(account.name))]
        seen = store.apply(Change(reads)).seen
        # The replies alternate: an account's plan, and then its overrides.
        for account, plan_record, overrides_record in zip(batch, seen[::2], seen[1::2], strict=True):
            yield account, stated.last_stated_in(plan_record, overrides_record)


def plan_of(account: Account, last: LastStated) -> tuple[str, PlanSource]:
    """The plan of an account's API keys and jobs, and who chose it. The policy may no longer have it."""
    return choose_plan("", account, last, via="api key")


def overrides_in_words(account: Account, now: float) -> dict[tuple[str, str], str]:
    """The account's overrides in words, by kind and name.

    An example is "900/hour until 2030-01-22T12:00:00Z, then 500/hour".
    """
    # A limit or a quota can have several overrides. The last is in force, so we put it first.
    stacks: dict[tuple[str, str], list[str]] = {}
    for override in account.living_overrides(now):
        stacks.setdefault((override.kind, override.name), []).insert(0, _in_words(override))
    return {target: ", then ".join(stack) for target, stack in stacks.items()}


def _in_words(override: Override) -> str:
    if override.ends_at is None:
        return override.rate
    return f"{override.rate} until {instant_text(override.ends_at)}"


def _plain_settings(account: Account) -> State:
    """The account's settings other than its overrides. `plan` is None unless an operator set one."""
    return {name: getattr(account, name) for name in ("plan", "timezone", "suspended", "billing_day")}


def _audited_settings(account: Account, now: float) -> dict[str, Any]:
    """The account's settings, under the names that the audit log gives them."""
    settings = _plain_settings(account)
    for (kind, name), text in overrides_in_words(account, now).items():
        settings[overrides.label_of(kind, name)] = text
    return settings


def _settings_in_use(account: Account, now: float) -> dict[str, Any]:
    """The audited settings that have a value. A billing day of 1 is the default, so it is left out."""
    settings = {name: value for name, value in _audited_settings(account, now).items() if value}
    if account.billing_day == 1:
        del settings["billing_day"]
    return settings


def _changed_settings(old: Account, new: Account, now: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """The old values and the new values of the audited settings that differ."""
    before = _audited_settings(old, now)
    after = _audited_settings(new, now)
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    return {name: before.get(name) for name in changed}, {name: after.get(name) for name in changed}


def _keeping_closed_days(policy: Policy, old: Account, new: Account, now: float) -> Account:
    """`new`, with a note of any change of time zone, so that no period that has ended opens again."""
    if old.timezone == new.timezone:
        return new
    zone_change = calendar_of(policy, old).moving_to(calendar_of(policy, new), now)
    return structs.replace(new, zone_change=zone_change)


class Accounts(Registry):
    """What operators can do to accounts. `gate.accounts` is an instance."""

    def create(
        self, name: str, plan: str | None = "default", *, billing_day: int | None = None, **settings: Any
    ) -> Account:
        """Create an account. The other settings are those of `set`."""
        name = tidy_name(name)
        if not 1 <= len(name) <= MAX_ACCOUNT_NAME or not name.isprintable():
            raise BadValue(
                f"An account's name has from 1 to {MAX_ACCOUNT_NAME} printable characters.", "name"
            )
        policy = self._policy()
        now = self._store.now()
        account = self._with_settings(Account(name, "default", created_at=now), plan=plan, **settings)
        if billing_day is not None:
            account.billing_day = billing_days.checked_day(billing_day)
        account = starting_after_final_months(policy, account, now)
        details = _settings_in_use(account, now)  # These go in the audit log.
        # `set_at` records when an operator chose each setting. It gets no "plan" here, because that entry
        # means that an operator changed the plan later.
        account.set_at = {setting: now for setting in ("timezone", "billing_day") if setting in details}
        self._require_unchanged(f"The account “{name}”", {})
        if not self._store.values([account_record_name(name)]):
            # A new account must not inherit a deleted namesake's use or credits.
            run(loading.require_free_name(policy, name, now), self._store)
            self._stop_if_previewing(
                {}, lambda: effects.of_creating(policy, account, self.look_alikes(name), now)
            )
            if self._write(name, "account.create", details, loading.creating(account)):
                return account
        raise AccountExists(f"The account {name!r} already exists.")

    def set(
        self,
        name: str,
        *,
        plan: str | UnsetType | None = UNSET,
        limit: str | UnsetType | None = UNSET,
        limits: Mapping[str, str | None] | UnsetType = UNSET,
        quotas: Mapping[str, str | None] | UnsetType = UNSET,
        overrides_end_at: float | UnsetType | None = UNSET,
        replacing: float | UnsetType | None = UNSET,
        timezone: str | UnsetType | None = UNSET,
        suspended: bool | UnsetType = UNSET,
        billing_day: int | UnsetType = UNSET,
    ) -> Account:
        """Change what is given and keep the rest. None removes an override or the plan.

        `overrides_end_at` says when the overrides in the same call end. If the call gives no override, that
        end applies to every override that is in force.

        An override goes on top of those that its limit or quota has, and a rate of None removes them all.
        To replace or remove only one, pass its end as `replacing`. None stands for the one with no end.
        """
        given: dict[str, Any] = {
            "plan": plan,
            "limit": limit,
            "limits": limits,
            "quotas": quotas,
            "overrides_end_at": overrides_end_at,
            "replacing": replacing,
            "timezone": timezone,
            "suspended": suspended,
        }
        settings = {setting: value for setting, value in given.items() if value is not UNSET}
        while True:  # We try again if the account changes between our read and our write.
            stored, old = read_account(self._store, name)
            policy = self._policy()
            now = self._store.now()
            # A change of overrides can be invalid just because they have moved, so they are compared first.
            stacks = overrides.state_of(old, overrides.targets_in(old, settings, policy, now), now)
            self._require_unchanged(f"The account “{old.name}”", {**self._seen, **stacks})
            # A new time zone must not reopen a day that has ended.
            new = _keeping_closed_days(policy, old, self._with_settings(old, **settings), now)
            conditions: list[Operation] = []
            if billing_day is not UNSET:
                principal = principal_of(policy, new, stored.last, now)
                # The conditions stop the write if the month looked unused, and gets some use meanwhile.
                new, conditions = billing_days.changed(self._store, principal, new, billing_day)
            self._review_settings(old, new, stored.last, settings | {"billing_day": billing_day}, now)
            before, after = _changed_settings(old, new, now)
            # We note when these settings changed, so that a merge with a backup can tell which is newer.
            set_now = {setting: now for setting in _TIMED_SETTINGS if setting in after}
            new = structs.replace(new, set_at=new.set_at | set_now)

            record = Put(account_record_name(new.name), stored.tag, new_tag(), as_record_value(new))
            # Today is billed under the best terms that it has had, so we record the old and the new ones.
            term_writes = todays_terms.recording(self._store, policy, stored.last, old, new, now)
            if self._write(new.name, "account.set", after, [record, *conditions, *term_writes], before):
                return new

    def _review_settings(
        self, old: Account, new: Account, last: LastStated, settings: dict[str, Any], now: float
    ) -> None:
        policy = self._policy()
        targets = overrides.targets_in(old, settings, policy, now)
        plain = _plain_settings(old)
        # Another operator's change to some other setting is no reason to refuse this one.
        state = {name: value for name, value in plain.items() if settings.get(name, UNSET) is not UNSET}
        state |= overrides.state_of(old, targets, now)
        if "billing_day" in state:
            # A month's first use moves the end that a new billing day gives it, so that end is checked too.
            calendar = calendar_of(policy, new)
            _, following = calendar.month_of(calendar.date_at(now))
            state["resulting_month_end"] = str(following - DAY)
        self._require_unchanged(f"The account “{old.name}”", plain | state)
        self._stop_if_previewing(state, lambda: effects.of_setting(policy, last, old, new, targets, now))

    def _with_settings(self, account: Account, /, **settings: Any) -> Account:
        """A copy of the account with these settings. Raises AccountError if one has a bad value."""
        policy = self._policy()
        now = self._store.now()
        # Overrides are not plain fields of an account, so we take them out and apply them last.
        override_settings = {name: settings.pop(name) for name in overrides.SETTINGS if name in settings}
        if settings.get("plan") is not None:
            settings["plan"] = checked("plan", values.choice(*policy.plans), settings["plan"])
        if settings.get("timezone") is not None:
            settings["timezone"] = checked("time zone", values.zone, settings["timezone"], "timezone").key
        # A merge with a backup uses this time to tell which side changed the suspension last.
        if settings.get("suspended", account.suspended) != account.suspended:
            settings["suspension_set_at"] = now
        return overrides.overridden(structs.replace(account, **settings), override_settings, policy, now)

    def delete(self, name: str) -> Account:
        """Remove an account, its API keys, stored answers and idempotency keys. Its recorded use stays."""
        name = self._begin_deleting(name)
        deletion.empty_accounts(self._store, {name})
        now = self._store.now()
        # Emptying can be slow, so we read the account again. Statements and `restore` use this copy of it.
        account = structs.replace(self.get(name), deleted_at=now)
        deleted_record = Put(DELETED_ACCOUNTS + name, None, new_tag(), as_record_value(account))
        operations = [deleted_record, *deletion.unlisting(name)]
        self._write(name, "account.delete", {}, operations, before=_settings_in_use(account, now))
        # Somebody may have created an API key while we were emptying the account.
        deletion.remove_api_keys(self._store, name)
        return account

    def _begin_deleting(self, name: str) -> str:
        """Makes the first write of a deletion, and returns the account's name as it is stored."""
        while True:  # We try again if the account changes between our read and our write.
            stored, account = read_account(self._store, name)
            api_keys = list(ApiKeys(self._store, self._policy).find(account.name))
            credits = Credits(self._store, self._policy).list(account.name)
            state = _plain_settings(account) | {
                "created_at": instant_text(account.created_at),
                "number_of_api_keys": len(api_keys),
                "number_of_credits": len(credits),
            }
            self._require_unchanged(f"The account “{account.name}”", state)
            describe = partial(
                effects.of_deleting, account.name, api_keys, unspent(credits), self._store.now()
            )
            self._stop_if_previewing(state, describe)
            self._store.require_durability()  # An unfit store must refuse before anything is removed.
            if deletion.begin(self._store, account.name, stored.revision, [each.id for each in api_keys]):
                return account.name

    def restore(self, name: str) -> Account:
        """Bring a deleted account back with its settings, use and credits, and with no API keys."""
        deleted = self._read_deleted(name)
        now = self._store.now()
        account = structs.replace(deleted, deleted_at=None, restored_at=now)
        # Creating an account rewrites the plan and the overrides last stated for it, so we pass them back.
        stored = run(loading.read_stored(account.name), self._store)
        self._require_unchanged(f"The deleted account “{account.name}”", {})
        if not stored.account:
            principal = partial(principal_of, self._policy(), account, stored.last, now)
            self._stop_if_previewing({}, lambda: effects.of_restoring(principal(), account))
            details = _settings_in_use(account, now)
            if self._write(account.name, "account.restore", details, loading.creating(account, stored.last)):
                return account
        raise AccountExists(f"The account {account.name!r} exists, so there is nothing to restore.")

    def _read_deleted(self, name: str) -> Account:
        for spelling in spellings(name):
            if deleted := run(loading.read_deleted(spelling), self._store):
                return deleted
        raise NotFound(f"There is no deleted account {name!r}.")

    def get(self, name: str) -> Account:
        return read_account(self._store, name).account

    def find(self, search: str = "", after: str = "", limit: int | None = None) -> Iterator[Account]:
        """The accounts whose names contain `search` and come after `after`, in byte order."""
        # A search skips most names, so it reads them in larger pages.
        page = _NAMES_AT_ONCE if search else min(limit or _ACCOUNTS_AT_ONCE, _ACCOUNTS_AT_ONCE)
        names = self._names(search, after, page)
        found = 0
        while True:
            # A name in the index may have no record, so `found` counts the accounts that we really found.
            wanted = _ACCOUNTS_AT_ONCE if limit is None else min(_ACCOUNTS_AT_ONCE, limit - found)
            batch = list(islice(names, wanted))
            if not batch:
                return
            accounts = self._read(batch)
            found += len(accounts)
            yield from accounts

    def browse(
        self, search: str = "", start: str = "", *, limit: int, backwards: bool = False
    ) -> list[Account]:
        """The accounts that follow the name `start`, or precede it if `backwards`, with the nearest first.

        The order is `natural_order`, which the store cannot sort by. So this reads every name.
        """
        # A *place* is a name's sort key, whose second item is the name itself.
        places = map(natural_order, self._names(search))
        start_place = natural_order(start)
        if backwards:
            nearest = heapq.nlargest(limit, (place for place in places if place < start_place))
        else:
            nearest = heapq.nsmallest(limit, (place for place in places if place > start_place))
        return self._read(name for _, name in nearest)

    def look_alikes(self, name: str) -> list[str]:
        """Up to ten account names that differ from `name` only in letter case, accents or spacing."""
        wanted = folded(name)
        itself = tidy_name(name)
        alike = (each for each in self._names(name) if folded(each) == wanted and each != itself)
        return list(islice(alike, _MOST_LOOK_ALIKES))

    def _names(self, search: str, after: str = "", page: int = _NAMES_AT_ONCE) -> Iterator[str]:
        return matching_names(self._store.names(ACCOUNT_INDEX, after, page), search)

    def _read(self, names: Iterable[str]) -> list[Account]:
        records = self._store.values([account_record_name(name) for name in names])
        return [decode_account(record) for record in records]

    def reset(self, name: str, *, sandbox: bool = False, quotas: bool = False) -> None:
        """Clear the counts of the account's request limits.

        With `quotas`, also let the account use its plan's amount of each quota again in the current period.
        """
        policy = self._policy()
        while True:  # We try again if the account's ledgers change between our read and our write.
            stored, account = read_account(self._store, name)
            now = self._store.now()
            if sandbox and policy.sandbox is None:
                raise AccountError("The policy has no [sandbox] table, so there is no sandbox to reset.")
            principal = principal_of(policy, account, stored.last, now, sandbox)
            state = {"number_of_resets": resets.count_of(stored, sandbox)}
            self._require_unchanged(f"The account “{account.name}”", state)
            operations = resets.clearing_limits(principal, now)
            amounts = None
            if quotas:
                giving_back, amounts = run(resets.giving_quotas_back(principal, stored, now), self._store)
                operations += giving_back
            self._stop_if_previewing(state, partial(effects.of_resetting, principal, amounts))
            if self._write(account.name, "account.reset", {"sandbox": sandbox, "quotas": quotas}, operations):
                return

    def audit_log(
        self, after: str = "", limit: int = 100, *, account: str | None = None
    ) -> list[tuple[str, AuditEntry]]:
        """The latest changes, newest first. Each comes with a cursor. Pass it as `after` to go on."""
        return list(islice(read_audit_log(self._store, account, after), limit))
