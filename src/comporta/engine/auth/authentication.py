"""Turns a request's credentials into a `Principal`, and remembers the result.

`recall` answers from this worker's memory, and `look_up` reads the store. A remembered principal can be out
of date, for example because its API key has been revoked. That is safe, because the principal's `guard` goes
to the store with each request's counts, and fails if the account has changed. The engine then calls
`look_up` again.
"""

import hmac
import logging
from collections.abc import Callable, Hashable
from dataclasses import replace
from hashlib import blake2s
from math import inf
from typing import TYPE_CHECKING

from msgspec import structs

from comporta.accounts import loading, stated
from comporta.accounts.api_key_secrets import api_key_id_of, secret_digest
from comporta.accounts.caller import Caller
from comporta.accounts.jobs import JobCaller, read_job, stating_plan_of
from comporta.accounts.loading import NameIsTaken, StoredAccount
from comporta.accounts.model import Account, ApiKey
from comporta.accounts.notes import FollowsPlan, Notes, StatesPlan
from comporta.accounts.principals import Principal
from comporta.accounts.revisions import revised, unchanged
from comporta.accounts.terms import Via, other_terms_today, principal_for
from comporta.engine.auth.identifying import BadCredentials, Identity
from comporta.engine.request import CREDENTIAL_HEADERS, Refusal, Request, is_jwt
from comporta.policy import Policy
from comporta.runtime.bounded_cache import BoundedCache
from comporta.stores.flows import Flow
from comporta.stores.operations import Change, Get
from comporta.stores.stored_names import pointer_name

if TYPE_CHECKING:
    from comporta.engine.auth.jwt_verifier import TokenVerifier

MAX_REMEMBERED = 131_072
_MAX_UNKNOWN_PLANS = 256
_LOG_REASON_AGAIN_AFTER = 60
# A deleted account's name becomes free once its use has expired from the store. That does not change the
# account's revision, so a worker reads the account again after this many seconds.
_READ_DELETED_AGAIN_AFTER = 86400

Credentials = bytes | Identity | JobCaller | None
"""The bytes of an API key's secret or of a token, what `identify` found, an action's account, or nothing."""

_log = logging.getLogger("comporta")


def are_absent(credentials: Credentials, request: Request) -> bool:
    """Whether the request came with no credentials at all, as opposed to wrong ones."""
    if isinstance(credentials, Identity):
        return credentials.absent
    return not (credentials or request.headers.get(b"authorization"))


class Authenticator:
    """Authenticates requests under one policy. A reload of the policy makes a new one."""

    def __init__(
        self, policy: Policy, verifier: "TokenVerifier | None", close_books: Callable[[str], None]
    ) -> None:
        """`close_books` is called with the name of each account that turns out to have a month to close."""
        self._policy = policy
        self._verifier = verifier
        self._close_books = close_books
        self._is_refusing_all = False
        # The remembered principals. An API key's is kept under the digest of its secret. That of an account
        # which a token or `identify` named is kept under `_cache_key_of(caller)`.
        self._remembered: BoundedCache[Hashable, Principal] = BoundedCache(MAX_REMEMBERED)
        # Each token's principal, by the token's digest, with the generation of the signing keys that it was
        # checked with. Tokens are many and short-lived, so in `_remembered` they would push API keys out.
        self._tokens: BoundedCache[bytes, tuple[Principal, int]] = BoundedCache(MAX_REMEMBERED)
        # For each account whose plan is contested, the plan that this worker believes the store to hold.
        # A plan is contested for an hour after a caller states a new one. See `accounts/stated.py`.
        self._stated_plans: BoundedCache[str, str] = BoundedCache(MAX_REMEMBERED)
        self._logged_unknown_plans: BoundedCache[str, bool] = BoundedCache(_MAX_UNKNOWN_PLANS)
        # When each reason for a 401 was last logged. No reason holds a caller's text, so this stays small.
        self._reason_logged_at: dict[str, float] = {}

    def recall(self, credentials: Credentials, now: float) -> Principal | None:
        """The remembered principal of these credentials, or None if they must be looked up in the store.

        This runs for nearly every request, so it is written as one function.
        """
        if type(credentials) is bytes:
            # The caches hold a digest in place of the secret. BLAKE2s is the quickest of the secure hashes.
            digest = blake2s(credentials).digest()
            principal = self._remembered.get(digest)
            if principal is None and self._verifier:  # It is no remembered API key, but may be a token.
                remembered_token = self._tokens.get(digest)
                if remembered_token is None:
                    return None
                principal, generation = remembered_token
                if generation != self._verifier.signing_keys.generation:
                    return None  # A signing key has been withdrawn, so the token must be verified again.
        elif isinstance(credentials, Identity) and credentials.caller:
            principal = self._remembered.get(_cache_key_of(credentials.caller))
            if principal:
                principal = _for_this_request(principal, credentials.caller, credentials)
        elif isinstance(credentials, JobCaller):
            principal = self._remembered.get(_cache_key_of_job(credentials))
        else:
            return None
        return principal if principal is not None and now < principal.until else None

    def refuse_all(self) -> None:
        """Answer 503 to every caller with credentials, because this policy would bill them wrongly.

        There is no way back. A corrected policy gets a new authenticator.
        """
        self._is_refusing_all = True
        self._remembered.clear()
        self._tokens.clear()

    def known_accounts(self) -> list[Principal]:
        """The remembered principals of the accounts that a token or `identify` has named."""
        remembered = list(self._remembered.values())  # Other threads may change the cache meanwhile.
        return [principal for principal in remembered if not principal.caller.api_key_id]

    def look_up(self, credentials: Credentials, now: float) -> Flow[Principal]:
        """Read the principal of these credentials from the store and remember it, or raise a refusal."""
        if self._is_refusing_all:
            raise Refusal("store_unavailable")
        try:
            if isinstance(credentials, Identity):
                return (yield from self._look_up_identity(credentials, now))
            if isinstance(credentials, JobCaller):
                principal = yield from self._principal_of_job(credentials, now)
                return self._remembered.keep(_cache_key_of_job(credentials), principal)
            if credentials:
                return (yield from self._look_up_secret(credentials, now))
        except BadCredentials as refusal:
            self._log_reason(refusal.reason, now)
            raise
        raise Refusal("unauthenticated")

    def _log_reason(self, reason: str, now: float) -> None:
        if now - self._reason_logged_at.get(reason, -inf) >= _LOG_REASON_AGAIN_AFTER:
            self._reason_logged_at[reason] = now
            _log.warning("%s", reason)

    def _look_up_identity(self, identity: Identity, now: float) -> Flow[Principal]:
        if identity.failure:
            raise identity.failure
        caller = identity.caller
        if caller is None:
            raise Refusal("unauthenticated")
        self._require_environment(caller.sandbox)
        # An account whose name the store cannot hold could never be billed.
        if not loading.is_recordable(str(caller.account)):
            raise Refusal("unauthenticated")
        principal = yield from self._principal_named(caller, now)
        self._remembered.keep(_cache_key_of(caller), principal)
        return _for_this_request(principal, caller, identity)

    def _look_up_secret(self, secret: bytes, now: float) -> Flow[Principal]:
        """Try the secret as a token if it looks like one, and then as an API key."""
        digest = blake2s(secret).digest()
        self._remembered.pop(digest, None)  # If the secret is now refused, its old principal must be gone.
        refusal = Refusal("unauthenticated")
        if self._verifier and is_jwt(secret):
            try:
                return (yield from self._principal_with_token(self._verifier, secret, digest, now))
            except Refusal as token_refusal:
                # The secret may still be an imported API key, since those can look like anything.
                refusal = token_refusal
        principal = yield from self._principal_of_api_key(secret, now)
        if principal is None:
            raise refusal
        return self._remembered.keep(digest, principal)

    def _require_environment(self, sandbox: bool) -> None:
        """Refuse a sandbox caller if the policy has no sandbox."""
        if sandbox and self._policy.sandbox is None:
            raise Refusal("unauthenticated")

    def _principal_with_token(
        self, verifier: "TokenVerifier", token: bytes, digest: bytes, now: float
    ) -> Flow[Principal]:
        was_remembered = self._tokens.pop(digest, None) is not None
        verified = yield from verifier.verify(token, now)

        # A new token can reuse what an earlier token of its account read from the store. But if this very
        # token was remembered, it may be looked up because its account has changed, so the account is reread.
        cache_key = _cache_key_of(verified.caller)
        account_principal = None if was_remembered else self._remembered.get(cache_key)
        if account_principal is None or now >= account_principal.until:
            account_principal = yield from self._principal_named(verified.caller, now)
            self._remembered.keep(cache_key, account_principal)

        # The account's principal gets this token's own scopes and user, and lasts no longer than the token.
        caller = replace(account_principal.caller, scopes=verified.caller.scopes, user=verified.caller.user)
        principal = structs.replace(account_principal, caller=caller, identified_by=CREDENTIAL_HEADERS)
        principal = principal.ending_by(verified.until)
        self._tokens.keep(digest, (principal, verified.generation))
        return principal

    def _principal_of_api_key(self, secret: bytes, now: float) -> Flow[Principal | None]:
        """The principal of the active API key that has this secret, or None if there is none."""
        # The first trip finds the API key's account. The second reads that account and the API key.
        api_key_id = api_key_id_of(secret)
        (pointer,) = (yield Change([Get(pointer_name(api_key_id))])).seen
        if not pointer:  # The pointer is the record that leads from an API key's id to its account.
            return None
        _tag, account_name = pointer
        stored, api_key = yield from loading.read_with_api_key(account_name, api_key_id)
        if not (stored.account and api_key):
            return None

        if not hmac.compare_digest(api_key.digest, secret_digest(secret)):
            return None
        if api_key.state(now) != "active":
            return None
        self._require_environment(api_key.sandbox)

        caller = Caller(
            api_key.account, scopes=api_key.scopes, sandbox=api_key.sandbox, api_key_id=api_key.id
        )
        principal = yield from self._build_principal(stored, stored.account, caller, "api key", now, api_key)
        if api_key.expires_at is None:
            return principal
        return structs.replace(principal.ending_by(api_key.expires_at), expires_at=api_key.expires_at)

    def _principal_named(self, caller: Caller, now: float) -> Flow[Principal]:
        """The principal of an account that a token or `identify` has named.

        The application keeps such accounts itself, so an account's first request creates it in the store.
        """
        self._warn_of_unknown_plan(caller.plan)
        try:
            stored, account = yield from loading.read_or_create(self._policy, caller, "identity", now)
        except NameIsTaken as taken:  # A deleted account still has this name.
            return (yield from self._principal_of_deleted(taken, caller, now))

        # If the caller states a new plan, store it and raise the account's revision, so that every worker
        # reads the account again. For the next hour the plan is contested, which means that `_plan_note`
        # records further changes instead. `accounts/stated.py` explains why.
        plan = loading.as_stated_by(self._policy, caller, "identity").plan
        states_new_plan = plan and plan != stored.last.plan_of_requests and not caller.sandbox
        is_contested = now < stored.last.contested_until
        if states_new_plan and not is_contested:
            stating = stated.stating_plan(account.name, plan, contested_until=int(now) + stated.CONTESTED_FOR)
            yield Change([stating, revised(account.name, now)])
            return (yield from self._principal_named(caller, now))  # Read the changed account again.
        return (yield from self._build_principal(stored, account, caller, "identity", now))

    def _principal_of_job(self, named: JobCaller, now: float) -> Flow[Principal]:
        """The principal of the account that an action runs for."""
        try:
            job = yield from read_job(self._policy, named, creating=True, now=now)
        except NameIsTaken as taken:
            return (yield from self._principal_of_deleted(taken, named.caller, now))
        account = job.stored.account
        assert account
        principal = yield from self._build_principal(job.stored, account, job.caller, "job", now, job.api_key)
        if stating := stating_plan_of(job):
            # This moves the account's revision, so the first decision fails, and the account is read again.
            yield Change([*stating, unchanged(account.name, job.stored.revision, then_revised=True)])
        return principal

    def _warn_of_unknown_plan(self, plan: str) -> None:
        if plan and plan not in self._policy.plans and plan not in self._logged_unknown_plans:
            self._logged_unknown_plans.keep(plan, True)
            _log.warning("The policy has no plan %r, so its accounts get the default plan.", plan)

    def _principal_of_deleted(self, taken: NameIsTaken, caller: Caller, now: float) -> Flow[Principal]:
        """The principal of a deleted account. It counts as suspended, until an operator restores it."""
        stored = yield from loading.read_stored(caller.account)
        if stored.account:  # An operator has restored it since the last read.
            return (yield from self._build_principal(stored, stored.account, caller, "identity", now))
        _log.warning("A caller gets 403. %s", taken)
        principal = principal_for(self._policy, taken.deleted, stored.last, caller, "identity", now)
        # The guard fails when the account is restored, so that the worker then reads it again.
        guard = unchanged(caller.account, stored.revision)
        return structs.replace(principal, suspended=True, guard=guard, until=now + _READ_DELETED_AGAIN_AFTER)

    def _build_principal(
        self,
        stored: StoredAccount,
        account: Account,
        caller: Caller,
        via: Via,
        now: float,
        api_key: ApiKey | None = None,
    ) -> Flow[Principal]:
        """Make the principal that requests use, from an account that has just been read.

        Besides its entitlements it gets a guard, which fails once the account changes, and its notes, which
        are writes that go to the store together with a request's counts.
        """
        last = stored.last  # the plan and the overrides that the account's callers stated last
        principal = principal_for(self._policy, account, last, caller, via, now).through(api_key)
        # A day is billed under its best terms, so the other terms that the account had today count too.
        other_terms = other_terms_today(principal, account, last, caller, via, now)
        # The books raise each quota by the account's credits and overage. `writes` record today's terms.
        principal, writes, closing_is_due = yield from loading.with_books(principal, stored, other_terms, now)
        if closing_is_due:
            self._close_books(account.name)

        # What a sandbox caller states is not stored, because a test must not change the live API keys' terms.
        stated_plan = ""
        if via == "identity" and not caller.sandbox:
            statement = loading.as_stated_by(self._policy, caller, via)
            stated_plan = statement.plan
            if statement.overrides != last.overrides:
                writes.append(stated.stating_overrides(account.name, statement.overrides))

        plan_note = None
        if now < last.contested_until:
            plan_note = self._plan_note(account, last, via, stated_plan)
        if plan_note:  # The note is needed only while the plan is contested, so the principal ends then.
            principal = principal.ending_by(last.contested_until)

        notes = None
        used = api_key if via == "api key" else None  # A job that names an API key does not send it.
        if writes or plan_note or used:
            entitlements = principal.entitlements
            notes = Notes(
                principal.subject,
                entitlements.calendar,
                entitlements.billed_terms,
                plan_note,
                writes or (),  # A worker remembers many callers, and they can all share the empty tuple.
                now,
                used,
            )
        return structs.replace(principal, guard=unchanged(account.name, stored.revision), notes=notes)

    def _plan_note(
        self, account: Account, last: stated.LastStated, via: Via, stated_plan: str
    ) -> StatesPlan | FollowsPlan | None:
        """The note for each of this caller's requests, in the hour after the stated plan has changed."""
        # An API key or a job goes by the plan that was stated last, unless an operator has set one.
        if via != "identity":
            return FollowsPlan(account.name, last.plan) if account.plan is None else None
        # A caller that states a plan writes it to the store, so that the account's API keys can follow it.
        if stated_plan:
            # The note compares its plan with this one, which the store held at the last read.
            self._stated_plans.keep(account.name, last.plan)
            return StatesPlan(account.name, stated_plan, last.contested_until, self._stated_plans)
        return None


def _cache_key_of(caller: Caller) -> Hashable:
    """All that a caller states about its account. Callers that agree on this can share one principal."""
    quotas = tuple(caller.quotas.items()) if caller.quotas else None
    return caller.account, caller.plan, caller.sandbox, caller.limit, quotas, caller.timezone


def _cache_key_of_job(named: JobCaller) -> Hashable:
    caller = named.caller
    return _cache_key_of(caller), caller.user, caller.api_key_id, named.is_bare_name


def _for_this_request(remembered: Principal, caller: Caller, identity: Identity) -> Principal:
    """Combine an account's remembered principal with this request's user, scopes and credential headers.

    If the caller states no plan, the result's caller gets the plan that the account turned out to have.
    """
    if not caller.plan:
        if caller == remembered.stated:
            # The principal was made for this very caller, so it already has a copy with the plan filled in.
            caller = remembered.caller
        else:
            # This is `dataclasses.replace(caller, plan=...)`, written out because `replace` is much slower.
            caller = Caller(
                caller.account,
                remembered.caller.plan,
                caller.scopes,
                caller.sandbox,
                caller.api_key_id,
                caller.limit,
                caller.quotas,
                caller.timezone,
                caller.user,
            )
    return structs.replace(remembered, caller=caller, identified_by=identity.headers)
