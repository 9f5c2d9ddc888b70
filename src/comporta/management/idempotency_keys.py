"""Looking at an idempotency key, and forgetting it once someone has checked what became of its work."""

from functools import partial
from typing import Any, Literal

from msgspec import Struct, json

from comporta.engine.idempotency import shelf
from comporta.engine.idempotency.claims import ClaimRecord, parse_idempotency_key
from comporta.engine.request import Refusal
from comporta.errors import AccountError, NotFound
from comporta.management.lookup import read_account
from comporta.management.registry import Registry
from comporta.management.review import BadValue, instant_text, require_unchanged
from comporta.stores.operations import ABSENT, UNBOUNDED, Change, Get, Lease, Operation, Put
from comporta.stores.stored_names import account_subject, claim_lease_name, claim_name

IdempotencyState = Literal["running", "finished", "outcome_unknown"]


class IdempotencyKey(Struct, frozen=True):
    account: str
    environment: str
    user: str | None
    idempotency_key: str
    state: IdempotencyState
    status: int | None  # The status of the first answer.
    location: str | None
    expires_at: float | None  # None until the work starts.


class IdempotencyKeys(Registry):
    def show(self, account: str, key: str, *, user: object = None, sandbox: bool = False) -> IdempotencyKey:
        found, _ = self._read(account, key, user, sandbox)
        return found

    def forget(
        self, account: str, key: str, *, user: object = None, sandbox: bool = False, state: str | None = None
    ) -> IdempotencyKey:
        """Let the next request with this idempotency key run. Returns the idempotency key as it was.

        `state` is the state in which you last saw it. If that state has since changed, nothing is forgotten.
        """
        while True:  # We try again if the idempotency key changes between our read and our write.
            found, removal = self._read(account, key, user, sandbox)
            # The expiry tells a later request with this idempotency key from the one that was seen.
            present = {"state": found.state, "expires_at": instant_text(found.expires_at)}
            require_unchanged(_title_of(found), {"state": state} if state else {}, present)
            self._require_unchanged(_title_of(found), present)
            if found.state == "running":
                raise AccountError(
                    "That request is still running. Forgetting it would let its work run twice."
                )
            self._stop_if_previewing(present, partial(_effects_of_forgetting, found))
            details: dict[str, Any] = {"idempotency_key": found.idempotency_key, "state": "forgotten"}
            if found.user:
                details["user"] = found.user
            if sandbox:
                details["environment"] = "sandbox"
            if self._write(found.account, "idempotency.forget", details, removal, {"state": found.state}):
                return found

    def _read(
        self, account: str, key: str, user: object, sandbox: bool
    ) -> tuple[IdempotencyKey, list[Operation]]:
        """Returns the idempotency key, and the operations that remove it.

        The operations fail if the idempotency key's record has changed since, or if a request is using it.
        """
        try:
            key = parse_idempotency_key(key.strip().encode(errors="replace")).decode()
        except Refusal:
            raise BadValue(
                "An idempotency key has up to 255 ASCII characters, as in its header.", "idempotency_key"
            ) from None
        account = read_account(self._store, account).account.name
        environment = "sandbox" if sandbox else "live"
        subject = account_subject(account, sandbox)
        name = claim_name(subject, key, user)
        lease = claim_lease_name(name)
        # A request holds this lease while it runs. An amount of 0 only reads whether anybody holds it.
        reading_lease = Lease(lease, owner="", amount=0, ceiling=UNBOUNDED, until=0)
        running, stored = self._store.apply(Change([reading_lease, Get(name)])).seen
        record = json.decode(stored[1], type=ClaimRecord) if stored else None
        # A request may hold the lease before it has a record, so a running one always counts as found.
        if not running and (record is None or record.expires_at <= self._store.now()):
            hint = " If the request had a user, name that user too." if user is None else ""
            raise NotFound(f"The account {account!r} has no {environment} idempotency key {key!r}.{hint}")
        status = record.status if record else None
        found = IdempotencyKey(
            account=account,
            environment=environment,
            user=None if user is None else str(user),
            idempotency_key=key,
            state=_state_of(running, status),
            status=status,
            location=record.location if record else None,
            expires_at=record.expires_at if record else None,
        )
        # With a ceiling of 0, this condition fails if a request holds the lease. A `Put` of ABSENT deletes.
        idle_condition = Lease(lease, owner="", amount=0, ceiling=0, until=0)
        expected_tag = stored[0] if stored else ABSENT
        removal: list[Operation] = [idle_condition, Put(name, expected_tag, ABSENT)]
        if record and record.response:
            # The stored answer has records of its own, and a large answer has several.
            stored_answer = shelf.names_of(subject, record.response, record.size)
            removal += [Put(part, None, ABSENT) for part in stored_answer]
        return found, removal


def _title_of(found: IdempotencyKey) -> str:
    user = f" of the user “{found.user}”" if found.user else ""
    return f"The idempotency key “{found.idempotency_key}”{user}"


def _effects_of_forgetting(found: IdempotencyKey) -> list[str]:
    risk = "Nobody knows whether its work was done. Forget it only if you have checked that it was not."
    if found.state == "finished":
        risk = "Its request has finished, so its work will be done a second time."
    return [risk, f"The next request of “{found.account}” with “{found.idempotency_key}” will run."]


def _state_of(running: bool, status: int | None) -> IdempotencyState:
    if running:
        return "running"
    return "finished" if status else "outcome_unknown"
