"""Named admin tokens, each with a role. A secret is never stored."""

import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import json, structs

from comporta.accounts.api_key_secrets import secret_digest
from comporta.accounts.model import AdminToken
from comporta.errors import AccountExists, NotFound
from comporta.management.registry import Registry, checked
from comporta.management.review import BadValue, Caution, instant_text
from comporta.policy import values
from comporta.runtime.batches import in_batches
from comporta.stores.operations import ABSENT, Operation, Put, as_record_value, new_tag
from comporta.stores.stored_names import ADMIN_TOKENS

ROLES = ("metrics", "viewer", "operator")  # A role may do all that the roles before it may.
SECRET_PREFIX = "cmp_admin_"
TOKEN_VARIABLE = "COMPORTA_ADMIN_TOKEN"

_TOKENS_AT_ONCE = 500
_RIGHTS = {
    "metrics": "read only the metrics",
    "viewer": "read accounts and figures, and change nothing",
    "operator": "change anything",
}

_token_name = values.matching(r"[\w.@+-]{1,64}", "have up to 64 letters, digits or any of _ . @ + -")


class NewAdminToken(NamedTuple):
    secret: str  # The secret is not stored, so this is the only time that it is available.
    token: AdminToken

    def __repr__(self) -> str:
        return f"NewAdminToken(secret=..., token={self.token.name})"


class AdminTokens(Registry):
    def create(self, name: str, role: str) -> NewAdminToken:
        name = checked("name", _token_name, name)
        role = checked("role", values.choice(*ROLES), role)
        # The audit log calls the token from the environment by its variable's name, so that name is taken.
        if name.upper() == TOKEN_VARIABLE:
            raise BadValue(
                f"The audit log names the token in {TOKEN_VARIABLE} so. Choose another name.", "name"
            )
        if self._active(name):
            raise AccountExists(
                f"There is an admin token {name!r} already. Revoke it, or choose another name."
            )
        self._require_unchanged(f"The admin token “{name}”", {})
        self._stop_if_previewing({}, lambda: [f"The admin token “{name}” will be able to {_RIGHTS[role]}."])
        secret = SECRET_PREFIX + secrets.token_hex(20)
        token = AdminToken(name, role, secret_digest(secret.encode()), self._store.now())
        self._save("token.create", [token], expected=ABSENT)
        return NewAdminToken(secret, token)

    def find(self) -> Iterator[AdminToken]:
        for digests in in_batches(self._store.names(ADMIN_TOKENS), _TOKENS_AT_ONCE):
            for value in self._store.values([ADMIN_TOKENS + digest for digest in digests]):
                yield json.decode(value, type=AdminToken)

    def revoke(self, name: str) -> AdminToken:
        revoked = [structs.replace(each, revoked_at=self._store.now()) for each in self._active(name)]
        if not revoked:
            raise NotFound(f"There is no active admin token {name!r}.")
        token = revoked[0]
        # The write goes to the records of the tokens that we read, so it cannot end a later namesake.
        state = {"role": token.role, "created_at": instant_text(token.created_at)}
        self._require_unchanged(f"The admin token “{token.name}”", state)
        self._stop_if_previewing(state, lambda: self._effects_of_revoking(token))
        self._save("token.revoke", revoked, expected=None)
        return token

    def _effects_of_revoking(self, token: AdminToken) -> Iterator[str]:
        yield f"The {token.role} token “{token.name}” will stop working at once. This cannot be undone."
        if (self._actor, self._who) == ("admin", token.name):
            yield Caution("You are signed in with this admin token, so you will be signed out.")

    def with_secret(self, secret: bytes) -> AdminToken | None:
        """The admin token that has this secret, if there is one. It may have been revoked."""
        records = self._store.values([ADMIN_TOKENS + secret_digest(secret)])
        return json.decode(records[0], type=AdminToken) if records else None

    def _active(self, name: str) -> list[AdminToken]:
        """The active admin tokens with this name, in any letter case.

        There is at most one, unless two were created at the same moment or two stores were merged.
        """
        wanted = name.strip().casefold()
        return [each for each in self.find() if each.name.casefold() == wanted and each.revoked_at is None]

    def _save(self, action: str, tokens: list[AdminToken], expected: str | None) -> None:
        """Stores tokens of one name. Each record must have the tag `expected`, unless that is None."""
        details: dict[str, Any] = {"name": tokens[0].name, "role": tokens[0].role}
        puts: list[Operation] = [
            Put(ADMIN_TOKENS + each.digest, expected, new_tag(), as_record_value(each)) for each in tokens
        ]
        self._write(None, action, details, puts)
