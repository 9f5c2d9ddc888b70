"""Creating, importing, ending and finding API keys. A secret is never stored."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec import json, structs

from comporta.accounts.accounts import read_account
from comporta.accounts.registry import Registry, checked, encode, new_tag, require_future
from comporta.engine import records
from comporta.engine.records import ApiKey
from comporta.errors import AccountError, NotFound
from comporta.operations import ABSENT, Change, Get, Operation, Put
from comporta.policy import values


class NewApiKey(NamedTuple):
    secret: str  # shown this once
    api_key: ApiKey

    def __repr__(self) -> str:
        return f"NewApiKey(secret=..., api_key={self.api_key.id})"


def check_secret(secret: str) -> str:
    # A fast hash protects only a secret that is too long to guess.
    # Commas and semicolons mean that a row of a table, or its titles, was taken for one.
    if not re.fullmatch(r"[!-~]{16,512}", secret) or set(secret) & set(",;"):
        raise AccountError("A secret has from 16 to 512 ASCII characters, with no space, comma or semicolon.")
    return secret


class Keys(Registry):
    def create(
        self,
        account: str,
        scopes: Iterable[str] = (),
        *,
        sandbox: bool = False,
        expires_at: float | None = None,
    ) -> NewApiKey:
        account = read_account(self._store, account)[1].name
        secret = records.new_secret(account, sandbox)
        return NewApiKey(secret, self._add("key.create", account, secret, scopes, sandbox, expires_at))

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
        account = read_account(self._store, account)[1].name
        return self._add("key.import", account, check_secret(secret), scopes, sandbox, expires_at)

    def _add(
        self,
        action: str,
        account: str,
        secret: str,
        scopes: Iterable[str],
        sandbox: bool,
        expires_at: float | None,
    ) -> ApiKey:
        now = self._store.now()
        if sandbox and self._policy().sandbox is None:
            raise AccountError("A sandbox API key would be refused: add a [sandbox] table to the policy.")
        require_future("An API key's expiry", expires_at, now)
        listed = [
            part for each in ([scopes] if isinstance(scopes, str) else scopes) for part in each.split(",")
        ]
        scopes = tuple(sorted(set(checked("scope", values.each(values.scope), listed))))
        key_id, digest = records.id_of(secret.encode()), records.digest_of(secret.encode())
        api_key = ApiKey(key_id, account, digest, now, scopes, sandbox, expires_at)

        pointer = records.pointer_name(key_id)
        owners = self._store.values([pointer])
        if owners and owners != [account]:
            raise AccountError(f"That secret is already the API key {key_id} of {owners[0]!r}.")
        operations: list[Operation] = [
            Put(pointer, "pointer" if owners else ABSENT, "pointer", account),
            Put(records.api_keys_of(account) + key_id, ABSENT, new_tag(), encode(api_key)),
        ]
        if self._write(account, action, {"id": key_id, "scopes": scopes, "sandbox": sandbox}, operations):
            return api_key
        known = self.get(key_id)
        if (known.account, known.scopes, known.sandbox, known.state(now)) != (
            account,
            scopes,
            sandbox,
            "active",
        ):
            raise AccountError(
                f"That secret is already the {known.state(now)} API key {key_id}, with its own settings."
            )
        return known

    def _read(self, id_or_secret: str) -> tuple[str, ApiKey]:
        given = id_or_secret.strip()
        # An imported secret may look like an id.
        for key_id in [given] * records.is_id(given) + [records.id_of(given.encode(errors="replace"))]:
            for account in self._store.values([records.pointer_name(key_id)]):
                (record,) = self._store.apply(Change([Get(records.api_keys_of(account) + key_id)])).seen
                if record:
                    return record[0], json.decode(record[1], type=ApiKey)
        raise NotFound("There is no API key with that id or secret. `comporta keys list` shows the ids.")

    def get(self, id_or_secret: str) -> ApiKey:
        return self._read(id_or_secret)[1]

    def find(self, account: str | None = None) -> Iterator[ApiKey]:
        """The API keys of one account, or of all."""
        named = account is not None and [read_account(self._store, account)[1].name]
        for name in named or self._store.names(records.ACCOUNT_INDEX):
            collection = records.api_keys_of(name)
            found = self._store.values([collection + key_id for key_id in self._store.names(collection)])
            yield from sorted(
                (json.decode(value, type=ApiKey) for value in found), key=lambda each: each.created_at
            )

    def revoke(self, id_or_secret: str) -> ApiKey:
        now = self._store.now()
        return self._edit(
            id_or_secret, "key.revoke", lambda old: structs.replace(old, revoked_at=old.revoked_at or now)
        )

    def expire(self, id_or_secret: str, at: float | None) -> ApiKey:
        """Set when an API key stops working. None means never."""
        require_future("An API key's expiry", at, 0)  # one in the past ends it now
        return self._edit(id_or_secret, "key.expire", lambda old: structs.replace(old, expires_at=at))

    def rotate(self, id_or_secret: str, overlap: float = 86400) -> NewApiKey:
        """Make an API key with the same rights. The old one works for `overlap` seconds more at most."""
        old, now = self.get(id_or_secret), self._store.now()
        if old.state(now) != "active":
            raise AccountError(f"The API key {old.id} is {old.state(now)}. Create a new one.")
        new = self.create(old.account, old.scopes, sandbox=old.sandbox)
        self.expire(old.id, min(now + overlap, old.expires_at or now + overlap))
        return new

    def _edit(self, id_or_secret: str, action: str, edit: Callable[[ApiKey], ApiKey]) -> ApiKey:
        while True:
            tag, old = self._read(id_or_secret)
            new = edit(old)
            record = Put(records.api_keys_of(new.account) + new.id, tag, new_tag(), encode(new))
            if self._write(new.account, action, {"id": new.id, "expires_at": new.expires_at}, [record]):
                return new
