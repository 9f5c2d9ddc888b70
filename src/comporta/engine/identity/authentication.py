"""Finds principals, and remembers them. Each decision checks that what was remembered still holds."""

import hmac
import logging
import re
import secrets
from collections.abc import Hashable
from dataclasses import replace
from hashlib import blake2s
from math import inf
from typing import TYPE_CHECKING

from msgspec import json, structs

from comporta.bounded import BoundedCache
from comporta.engine.identity import records
from comporta.engine.identity.identifying import BadCredentials, Identity
from comporta.engine.identity.ledger import ledger_name
from comporta.engine.identity.principals import (
    MAX_ACCOUNT_NAME,
    Caller,
    Principal,
    as_stated,
    keeping_closed_days,
    named_principal,
    principal_of,
    recorded_calendar,
)
from comporta.engine.identity.records import Account, ApiKey
from comporta.engine.identity.terms import update_ledgers, with_ledgers
from comporta.engine.request import CREDENTIAL_HEADERS, Refusal, Request, is_jwt
from comporta.errors import AccountError
from comporta.flow import Flow
from comporta.operations import ABSENT, Advance, Change, Get, Names, Operation, Put
from comporta.policy import Policy

if TYPE_CHECKING:
    from comporta.engine.identity.tokens import TokenVerifier

MAX_REMEMBERED = 131_072
_REASON_LOGGED_AGAIN_AFTER = 60
_REWRITTEN_AFTER = 10  # two users of one account may hold tokens that state different plans

Credentials = bytes | Identity | None
"""An API key's secret, a token, what `identify` found, or nothing."""

_log = logging.getLogger("comporta")
_is_recordable = re.compile(r"[^\ud800-\udfff]+").fullmatch  # it can be written as UTF-8
_decode_account = json.Decoder(Account).decode
_decode_api_key = json.Decoder(ApiKey).decode


def are_absent(credentials: Credentials, request: Request) -> bool:
    """As opposed to wrong."""
    if isinstance(credentials, Identity):
        return credentials.absent
    return not (credentials or request.headers.get(b"authorization"))


class Authenticator:
    def __init__(self, policy: Policy, verifier: "TokenVerifier | None" = None) -> None:
        self._policy, self._verifier = policy, verifier
        # Apart, so that short-lived tokens push no API key out. Each has the generation of its signing key.
        self._tokens: BoundedCache[bytes, tuple[Principal, int]] = BoundedCache(MAX_REMEMBERED)
        self._remembered: BoundedCache[Hashable, Principal] = BoundedCache(MAX_REMEMBERED)
        self._written_at: BoundedCache[Hashable, float] = BoundedCache(4096)
        self._unknown_plans: BoundedCache[str, bool] = BoundedCache(256)
        self._logged_at: dict[str, float] = {}  # by reason. None holds a caller's text, so they are few.

    def recall(self, credentials: Credentials, now: float) -> Principal | None:
        """With no trip to the store."""
        if type(credentials) is bytes:
            digest = blake2s(credentials).digest()  # the quickest sound hash
            principal = self._remembered.get(digest)
            if principal is None and self._verifier and (token := self._tokens.get(digest)):
                principal = token[0] if token[1] == self._verifier.signing_keys.generation else None
        elif isinstance(credentials, Identity) and credentials.caller:
            if principal := self._remembered.get(_terms_of(credentials.caller)):
                principal = _as_identified(principal, credentials.caller, credentials)
        else:
            return None
        return principal if principal is not None and now < principal.until else None

    def known_accounts(self) -> list[Principal]:
        """Those that a token or `identify` has named."""
        return [each for each in list(self._remembered.values()) if not each.caller.api_key_id]

    def look_up(self, credentials: Credentials, now: float) -> Flow[Principal]:
        try:
            return (yield from self._look_up(credentials, now))
        except BadCredentials as refusal:
            if now - self._logged_at.get(refusal.reason, -inf) >= _REASON_LOGGED_AGAIN_AFTER:
                self._logged_at[refusal.reason] = now
                _log.warning("%s", refusal.reason)
            raise

    def _look_up(self, credentials: Credentials, now: float) -> Flow[Principal]:
        if isinstance(credentials, Identity) and credentials.failure:
            raise credentials.failure
        if isinstance(credentials, Identity) and (caller := credentials.caller):
            self._require_environment(caller.sandbox)
            if not _is_recordable(str(caller.account)):  # it could not be billed
                raise Refusal("unauthenticated")
            principal = yield from self.principal_named(caller, now, calling=True)
            return _as_identified(self._remembered.keep(_terms_of(caller), principal), caller, credentials)
        if not credentials or isinstance(credentials, Identity):
            raise Refusal("unauthenticated")
        digest = blake2s(credentials).digest()
        self._remembered.pop(digest, None)
        refusal = Refusal("unauthenticated")
        if self._verifier and is_jwt(credentials):
            try:
                return (yield from self._principal_with_token(self._verifier, credentials, digest, now))
            except Refusal as error:  # it may still be an imported API key, which can look like anything
                refusal = error
        if found := (yield from self._principal_with_secret(credentials, now)):
            return self._remembered.keep(digest, found)
        raise refusal

    def _principal_with_token(
        self, verifier: "TokenVerifier", secret: bytes, digest: bytes, now: float
    ) -> Flow[Principal]:
        seen_before = self._tokens.pop(digest, None)  # then its account may have changed
        caller, until, generation = yield from verifier.verify(secret, now)
        terms = _terms_of(caller)
        known = None if seen_before else self._remembered.get(terms)
        if known is None or now >= known.until:
            named = self.principal_named(caller, now, verifier.rules.plan is None, calling=True)
            known = self._remembered.keep(terms, (yield from named))
        caller = replace(known.caller, scopes=caller.scopes, user=caller.user)
        principal = structs.replace(known, caller=caller, identified_by=CREDENTIAL_HEADERS).ending_by(until)
        return self._tokens.keep(digest, (principal, generation))[0]

    def _require_environment(self, sandbox: bool) -> None:
        if sandbox and self._policy.sandbox is None:
            raise Refusal("unauthenticated")

    def _principal_with_secret(self, secret: bytes, now: float) -> Flow[Principal | None]:
        api_key_id = records.id_of(secret)
        (pointer,) = (yield Change([Get(records.pointer_name(api_key_id))])).seen
        if not pointer:
            return None
        name = pointer[1]
        reads = [*_reads_of(name), Get(records.api_keys_of(name) + api_key_id)]
        revision, account, *ledgers, record = (yield Change(reads)).seen
        api_key = _decode_api_key(record[1]) if account and record else None
        if not api_key or not hmac.compare_digest(api_key.digest, records.secret_digest(secret)):
            return None
        if api_key.state(now) != "active":
            return None
        self._require_environment(api_key.sandbox)
        principal = principal_of(self._policy, _decode_account(account[1]), now, api_key.sandbox, api_key)
        return (yield from _for_requests(principal, revision, ledgers[api_key.sandbox], now))

    def principal_named(
        self,
        caller: Caller,
        now: float,
        on_stored_plan: bool = False,
        calling: bool = False,
        recording: bool = True,
    ) -> Flow[Principal]:
        """Of an account that the application keeps. It is recorded here too, from its first request."""
        name, plan = str(caller.account), self._policy.plan(caller.plan).name
        if plan != caller.plan and caller.plan not in self._unknown_plans:
            self._unknown_plans.keep(caller.plan, True)
            _log.warning("The policy has no plan %r, so its accounts get the default plan.", caller.plan)
        terms = _terms_of(caller)
        while True:
            revision, record, *ledgers = (yield Change(_reads_of(name))).seen
            account = (
                _decode_account(record[1]) if record else (yield from self._new_account(name, plan, now))
            )
            if on_stored_plan:
                plan, caller = account.plan, replace(caller, plan=self._policy.plan(account.plan).name)
            stated = as_stated(account, caller, plan)
            # One that was made by hand, and has no API key that works, is on whichever plan its requests are.
            if calling and stated.plan != plan and not (yield from _has_active_api_key(name, now)):
                stated = structs.replace(stated, plan=plan, external=True)
            stated = keeping_closed_days(self._policy, account, stated, now) if record else stated
            principal = named_principal(self._policy, caller, stated, now)  # a bad value is never stored
            behind = not record or stated != account
            rewrite_at = self._written_at.get(terms, 0) + _REWRITTEN_AFTER if record else 0
            if not (behind and recording) or now < rewrite_at or not _is_recordable(name):
                break
            if (yield Change(_recording(stated, record[0] if record else ABSENT, now))).applied and record:
                self._written_at.keep(terms, now)
        if calling:
            principal = yield from _for_requests(principal, revision, ledgers[caller.sandbox], now)
        return principal.ending_by(rewrite_at if behind and now < rewrite_at else None)

    def _new_account(self, name: str, plan: str, now: float) -> Flow[Account]:
        """A name that was deleted keeps its days and months, so that no use is billed twice."""
        if len(name) > MAX_ACCOUNT_NAME:
            raise AccountError(f"An account's name may have up to {MAX_ACCOUNT_NAME} characters.")
        deleted = _is_recordable(name) and (yield Change([Get(records.DELETED_ACCOUNTS + name)])).seen[0]
        account = Account(name, plan, now, external=True)
        if deleted:
            old = _decode_account(deleted[1])
            account.billing_day, account.billing_changes = old.billing_day, old.billing_changes
            account.earliest_day = recorded_calendar(self._policy, old).date_at(now)
        return account


def _has_active_api_key(account: str, now: float) -> Flow[bool]:
    collection, after = records.api_keys_of(account), ""
    while ids := (yield Change([Names(collection, after, 100)])).seen[0]:
        found, after = (yield Change([Get(collection + each) for each in ids])).seen, ids[-1]
        if any(each and _decode_api_key(each[1]).state(now) == "active" for each in found):
            return True
    return False


def _reads_of(account: str) -> list[Operation]:
    home = records.home_of(account)
    ledgers = (Get(ledger_name(f"{home}{environment}:")) for environment in ("live", "sandbox"))
    return [Advance(records.revision_name(account)), Get(records.record_name(account)), *ledgers]


def _recording(account: Account, expected: str, now: float) -> list[Operation]:
    return [
        Put(records.ACCOUNT_INDEX + account.name, None, "listed"),
        Put(records.record_name(account.name), expected, secrets.token_hex(8), json.encode(account).decode()),
        records.revised(account.name, now),
    ]


def _for_requests(
    principal: Principal, revision: int, ledger: list[str] | bool, now: float
) -> Flow[Principal]:
    principal = with_ledgers(principal, (yield from update_ledgers(principal, now, ledger)), now)
    guard = Advance(records.revision_name(str(principal.caller.account)), 0, 0, revision)
    return structs.replace(principal, guard=guard)


def _terms_of(caller: Caller) -> Hashable:
    quotas = tuple(caller.quotas.items()) if caller.quotas else None
    return caller.account, caller.plan, caller.sandbox, caller.limit, quotas, caller.timezone


def _as_identified(remembered: Principal, caller: Caller, identity: Identity) -> Principal:
    """The account's part is remembered. The user, the scopes and the credentials are this request's."""
    known = remembered.caller
    if known.limit != caller.limit or known.quotas != caller.quotas or known.timezone != caller.timezone:
        own = known.limit, known.quotas, known.timezone
        caller = Caller(
            caller.account, caller.plan, caller.scopes, caller.sandbox, caller.api_key_id, *own, caller.user
        )
    return structs.replace(remembered, caller=caller, identified_by=identity.headers)
