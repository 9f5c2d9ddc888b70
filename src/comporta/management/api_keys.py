"""Creating, importing, changing, ending and finding API keys. A secret is never stored."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import inf
from typing import Any, NamedTuple

from msgspec import UNSET, UnsetType, structs

from comporta.accounts.api_key_secrets import api_key_id_of, is_api_key_id, new_secret, secret_digest
from comporta.accounts.loading import api_key_in, reads_of_api_key
from comporta.accounts.model import ApiKey
from comporta.accounts.terms import calendar_of
from comporta.errors import AccountError, NotFound
from comporta.management import caps
from comporta.management.effects import api_keys as effects
from comporta.management.lookup import read_account
from comporta.management.registry import Registry, checked, require_future
from comporta.management.review import State, instant_text
from comporta.policy import Policy, values
from comporta.policy.routes.cases import Case
from comporta.policy.routes.route import Route
from comporta.runtime.batches import in_batches
from comporta.stores.operations import ABSENT, Change, Operation, Put, as_record_value, new_tag
from comporta.stores.stored_names import (
    ACCOUNT_INDEX,
    api_keys_collection,
    pointer_name,
)

_READ_AT_ONCE = 250
_SORTED_AT_ONCE = 10_000


class NewApiKey(NamedTuple):
    secret: str  # The secret is not stored, so this is the only time that it is available.
    api_key: ApiKey

    def __repr__(self) -> str:
        return f"NewApiKey(secret=..., api_key={self.api_key.id})"


def check_secret(secret: str) -> str:
    """Returns a secret that may be imported, and raises AccountError for any other."""
    # We store a fast hash, which protects only a secret that is too long to guess. A comma or a semicolon
    # suggests that somebody has passed a whole row of a CSV file, or its header, by mistake.
    if not re.fullmatch(r"[!-~]{16,512}", secret) or set(secret) & set(",;"):
        raise AccountError("A secret has from 16 to 512 ASCII characters, with no space, comma or semicolon.")
    return secret


def policy_scopes(policy: Policy) -> list[str]:
    """The scopes that the policy itself asks for."""
    routes = policy.routes.routes
    holders: list[Route | Case] = [*routes, *(case for route in routes for case in route.cases or ())]
    return sorted({each.scope for each in holders if each.scope})


class ApiKeys(Registry):
    """What operators can do to API keys. Wherever a method takes an id, the secret works too.

    Those methods also take `account`. They then raise NotFound for an API key of any other account, so you
    can pass them an id that a customer has sent.
    """

    def create(
        self,
        account: str,
        scopes: Iterable[str] = (),
        *,
        sandbox: bool = False,
        expires_at: float | None = None,
        name: str | None = None,
        limit: str | None = None,
        quotas: caps.QuotaCaps | None = None,
    ) -> NewApiKey:
        """`limit` and `quotas` are the API key's caps, as in `set`."""
        account = read_account(self._store, account).account.name
        secret = new_secret(account, sandbox)
        api_key = self._build(account, secret, scopes, sandbox, expires_at)
        api_key = caps.with_settings(api_key, self._policy(), name, limit, quotas)
        return NewApiKey(secret, self._add("key.create", api_key))

    def import_secret(
        self,
        account: str,
        secret: str,
        scopes: Iterable[str] = (),
        *,
        sandbox: bool = False,
        expires_at: float | None = None,
    ) -> ApiKey:
        """Accept a secret that a caller already holds. Importing it again changes nothing."""
        account = read_account(self._store, account).account.name
        api_key = self._build(account, check_secret(secret), scopes, sandbox, expires_at)
        return self._add("key.import", api_key)

    def _build(
        self, account: str, secret: str, scopes: Iterable[str], sandbox: bool, expires_at: float | None
    ) -> ApiKey:
        """Checks an API key's settings and builds its record. It stores nothing."""
        now = self._store.now()
        if sandbox and self._policy().sandbox is None:
            raise AccountError("A sandbox API key would be refused: add a [sandbox] table to the policy.")
        require_future("An API key's expiry", expires_at, now)
        return ApiKey(
            id=api_key_id_of(secret.encode()),
            account=account,
            digest=secret_digest(secret.encode()),
            created_at=now,
            scopes=_checked_scopes(scopes),
            sandbox=sandbox,
            expires_at=expires_at,
        )

    def _add(self, action: str, new: ApiKey) -> ApiKey:
        """Stores an API key. If its secret is known, it returns the known API key, or raises AccountError."""
        self._require_unchanged(effects.title_of(new), {})
        self._stop_if_previewing({}, lambda: effects.of_creating(new, policy_scopes(self._policy())))
        if self._write(new.account, action, _audited(new), self._adding(new)):
            return new
        # The secret is stored already. That is harmless only if the stored API key is active, has the same
        # rights as `new`, and lasts no longer.
        known = self.get(new.id)
        state = known.state(new.created_at)
        has_same_rights = (known.account, known.scopes, known.sandbox) == (
            new.account,
            new.scopes,
            new.sandbox,
        )
        outlasts_new = (known.expires_at or inf) > (new.expires_at or inf)
        if state != "active" or not has_same_rights or outlasts_new:
            raise AccountError(f"That secret is already the {state} API key {new.id}, with its own settings.")
        return known

    def _adding(self, new: ApiKey) -> list[Operation]:
        """The operations that store an API key and its *pointer*, which leads from its id to its account."""
        pointer = pointer_name(new.id)
        # `owners` is empty, or holds the one account that the pointer already leads to.
        owners = self._store.values([pointer])
        if owners and owners != [new.account]:
            raise AccountError(f"That secret is already the API key {new.id} of {owners[0]!r}.")
        # A pointer always has the tag "pointer". The write fails if one appears or goes after our read.
        expected_tag = "pointer" if owners else ABSENT
        return [Put(pointer, expected_tag, "pointer", new.account), _put(new, expected=ABSENT)]

    def _read(self, id_or_secret: str, account: str | UnsetType = UNSET) -> tuple[str, ApiKey]:
        """Returns the tag of the API key's record, which a change to it must expect, and the API key."""
        if account is None:  # It may come from a customer with no account, so it must not skip the check.
            raise NotFound("There is no account None. To look in every account, leave `account` out.")
        required_owner = UNSET if account is UNSET else read_account(self._store, str(account)).account.name
        given = id_or_secret.strip()
        # An imported secret may look like an id. So such text is tried first as an id, and then as a secret.
        possible_ids = [given] if is_api_key_id(given) else []
        possible_ids.append(api_key_id_of(given.encode(errors="replace")))
        for api_key_id in possible_ids:
            # An id's pointer record holds the name of its account. This loop runs once, or not at all.
            for owner in self._store.values([pointer_name(api_key_id)]):
                if required_owner in (UNSET, owner) and (found := self._read_each(owner, [api_key_id])):
                    return found[0]
        raise NotFound("There is no API key with that id or secret.")

    def _read_each(self, account: str, ids: list[str]) -> list[tuple[str, ApiKey]]:
        """The tag and the API key for each of these ids that the account has, with its last use."""
        reads = [read for each in ids for read in reads_of_api_key(account, each)]
        seen = self._store.apply(Change(reads)).seen
        found = []
        for record, last_use in zip(seen[::2], seen[1::2], strict=True):
            if api_key := api_key_in(record, last_use):
                found.append((record[0], api_key))
        return found

    def get(self, id_or_secret: str, *, account: str | UnsetType = UNSET) -> ApiKey:
        _, api_key = self._read(id_or_secret, account)
        return api_key

    def find(self, account: str | None = None) -> Iterator[ApiKey]:
        """The API keys of one account, or of all accounts.

        An account's API keys come oldest first. If it has over 10,000, each 10,000 are sorted separately.
        """
        names: Iterable[str]
        if account is None:
            names = self._store.names(ACCOUNT_INDEX)
        else:
            names = [read_account(self._store, account).account.name]
        for name in names:
            for batch in in_batches(self._read_all(name), _SORTED_AT_ONCE):
                yield from sorted((api_key for _, api_key in batch), key=lambda each: each.created_at)

    def _read_all(self, account: str) -> Iterator[tuple[str, ApiKey]]:
        for ids in in_batches(self._store.names(api_keys_collection(account)), _READ_AT_ONCE):
            yield from self._read_each(account, ids)

    def set(
        self,
        id_or_secret: str,
        *,
        name: str | UnsetType | None = UNSET,
        limit: str | UnsetType | None = UNSET,
        quotas: caps.QuotaCaps | None = None,
        expires_at: float | UnsetType | None = UNSET,
        account: str | UnsetType = UNSET,
    ) -> ApiKey:
        """Rename an API key or change its caps. What you leave out stays, and None removes a name or a cap.

        `limit` is a rate such as "10/minute", and `quotas` is such as {"tokens": "5000/day"}. Both API keys
        of a rotation get the change, because they share their counts. `expires_at` is as in `expire`.
        """
        while True:  # We try again if an API key changes between our read and our write.
            tag, old = self._read(id_or_secret, account)
            edited = {"name": name, "limit": limit, "expires_at": expires_at}
            members = [member for member, value in edited.items() if value is not UNSET]
            state = self._checked_state(old, *members, *(f"quotas.{quota}" for quota in quotas or ()))
            _require_unrevoked(old)
            policy, now = self._policy(), self._store.now()
            others = list(self._rotated_with(old))
            # An API key that has ended misses later changes, and must not bring its outdated caps back.
            line = [old, *(other for _, other in others)]
            old = old.with_caps_of(max(line, key=lambda each: (each.caps_set_at or 0, each.created_at)))
            new = structs.replace(caps.with_settings(old, policy, name, limit, quotas), caps_set_at=now)
            if expires_at is not UNSET:
                new = _expiring(new, expires_at, now)
            sharing = [(other_tag, other) for other_tag, other in others if other.state(now) == "active"]
            describe = partial(effects.of_setting, old, new, [other for _, other in sharing], now)
            self._stop_if_previewing(state, describe)
            writes: list[Operation] = [_put(new, tag)]
            writes += [_put(other.with_caps_of(new), other_tag) for other_tag, other in sharing]

            calendar = calendar_of(policy, read_account(self._store, old.account).account)
            writes += caps.counting_earlier_use(
                self._store, policy, old, new, {each.id for each in line}, calendar
            )
            writes += caps.carrying_rate_count(self._store, old, new, calendar, self._store.now())
            audited = [caps.audited_settings(each) | {"expires_at": each.expires_at} for each in (old, new)]
            before, after = _differences(*audited)
            if self._write(new.account, "key.set", {"id": new.id} | after, writes, before):
                return new

    def _checked_state(self, api_key: ApiKey, *relied_on: str) -> State:
        """Raises StateChanged if the API key is not as it was seen. Returns what a change relies on."""
        # A quota that has no cap is a member too, so that an operator can say that they saw none.
        state: State = dict.fromkeys([*relied_on, *(f"quotas.{quota}" for quota in self._policy().quotas)])
        state |= {f"quotas.{quota}": rate for quota, rate in api_key.quotas.items()}
        state |= {
            "state": api_key.state(self._store.now()),
            "expires_at": instant_text(api_key.expires_at),
            "replaced_by": api_key.replaced_by,
            "name": api_key.name,
            "limit": api_key.limit,
        }
        self._require_unchanged(effects.title_of(api_key), state)
        return {member: state[member] for member in ("state", *relied_on)}

    def _rotated_with(self, api_key: ApiKey) -> Iterator[tuple[str, ApiKey]]:
        """The other API keys in the same line of rotations, each with the tag of its record."""
        if api_key.first_id:
            for tag, other in self._read_all(api_key.account):
                if other.counted_as == api_key.counted_as and other.id != api_key.id:
                    yield tag, other

    def revoke(self, id_or_secret: str, *, account: str | UnsetType = UNSET) -> ApiKey:
        def edit(old: ApiKey) -> ApiKey:
            now = self._store.now()
            state = self._checked_state(old)
            self._stop_if_previewing(state, lambda: effects.of_revoking(old, [*self.find(old.account)], now))
            return structs.replace(old, revoked_at=old.revoked_at or now)

        return self._edit(id_or_secret, account, "key.revoke", edit)

    def expire(self, id_or_secret: str, at: float | None, *, account: str | UnsetType = UNSET) -> ApiKey:
        """Set when an API key stops working. None means never."""

        def edit(old: ApiKey) -> ApiKey:
            state = self._checked_state(old, "expires_at", "replaced_by")
            _require_unrevoked(old)
            now = self._store.now()
            new = _expiring(old, at, now)
            self._stop_if_previewing(state, lambda: effects.of_expiring(old, new, now))
            return new

        return self._edit(id_or_secret, account, "key.expire", edit)

    def rotate(
        self,
        id_or_secret: str,
        overlap: float = 86400,
        *,
        expires_at: float | UnsetType | None = UNSET,
        account: str | UnsetType = UNSET,
    ) -> NewApiKey:
        """Make a new API key with the same rights, expiry, name, caps and counts as an old one.

        The old API key keeps working for `overlap` seconds, unless it expires sooner.
        """
        while True:  # We try again if the old API key changes between our read and our write.
            tag, old = self._read(id_or_secret, account)
            now = self._store.now()
            state = self._checked_state(old, "expires_at", "replaced_by")
            if old.state(now) != "active":
                raise AccountError(f"The API key {old.id} is {old.state(now)}. Create a new one.")
            secret = new_secret(old.account, old.sandbox)
            # Unless the call gives an expiry, the new API key takes over that of the old one.
            ends_at = self._inherited_expiry(old) if expires_at is UNSET else expires_at
            new = self._build(old.account, secret, old.scopes, old.sandbox, ends_at)
            old.first_id = new.first_id = old.counted_as
            new = new.with_caps_of(old)
            overlap_ends_at = min(now + overlap, old.expires_at or inf)
            ending = structs.replace(old, expires_at=overlap_ends_at, expiry_set_at=now, replaced_by=new.id)
            self._stop_if_previewing(state, partial(effects.of_rotating, old, ending, new, overlap, now))
            details = _audited(new) | {"replaces": old.id, "old_expires_at": overlap_ends_at}
            if self._write(old.account, "key.rotate", details, [_put(ending, tag), *self._adding(new)]):
                return NewApiKey(secret, new)

    def _inherited_expiry(self, api_key: ApiKey) -> float | None:
        """The expiry that a rotation passes on.

        If `api_key` was rotated before, its `expires_at` is only the end of that rotation's overlap. The real
        expiry is then on the API key that replaced it.
        """
        while api_key.replaced_by:
            api_key = self.get(api_key.replaced_by)
        return api_key.expires_at

    def _edit(
        self, id_or_secret: str, account: str | UnsetType, action: str, edit: Callable[[ApiKey], ApiKey]
    ) -> ApiKey:
        """Applies `edit` to an API key, and tries again if the API key changes before we write it."""
        while True:
            tag, old = self._read(id_or_secret, account)
            new = edit(old)
            now = self._store.now()
            # The audit log gets the old and the new value of whichever of these two has changed.
            old_values = {"state": old.state(now), "expires_at": old.expires_at}
            new_values = {"state": new.state(now), "expires_at": new.expires_at}
            before, after = _differences(old_values, new_values)
            if self._write(new.account, action, {"id": new.id} | after, [_put(new, tag)], before):
                return new


def _expiring(api_key: ApiKey, at: float | None, now: float) -> ApiKey:
    # We pass 0 for the present, because a time in the past is allowed here. It ends the API key at once.
    require_future("An API key's expiry", at, now=0)
    return structs.replace(api_key, expires_at=at, expiry_set_at=now, replaced_by=None)


def _differences(old: dict[str, Any], new: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The old and the new value of each member that has changed. A missing member counts as None."""
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    return {name: old.get(name) for name in changed}, {name: new.get(name) for name in changed}


def _require_unrevoked(api_key: ApiKey) -> None:
    if api_key.revoked_at is not None:
        raise AccountError(f"The API key {api_key.id} is revoked for good. Create a new one.")


def _checked_scopes(scopes: Iterable[str]) -> tuple[str, ...]:
    """The scopes, sorted and with no repeats. Each string may list several scopes, as in "read,write"."""
    texts = [scopes] if isinstance(scopes, str) else scopes
    listed = [scope for text in texts for scope in text.split(",")]
    return tuple(sorted(set(checked("scope", values.each(values.scope), listed, "scopes"))))


def _put(api_key: ApiKey, expected: str) -> Put:
    value = as_record_value(structs.replace(api_key, last_used_at=None))
    return Put(api_keys_collection(api_key.account) + api_key.id, expected, new_tag(), value)


def _audited(api_key: ApiKey) -> dict[str, Any]:
    rights = {name: getattr(api_key, name) for name in ("id", "scopes", "sandbox", "expires_at")}
    return rights | caps.audited_settings(api_key)
