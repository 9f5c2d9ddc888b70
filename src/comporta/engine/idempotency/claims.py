"""Idempotency: claim an idempotency key, start the work, store the answer, replay it.

The store has a lease and a record for each idempotency key. They tell a retry what became of the first try:

| Lease | Record   | The first attempt                        |
|-------|----------|------------------------------------------|
| none  | none     | never ran                                |
| live  | any      | is still running, unless it has finished |
| none  | started  | may have run, and its answer is lost     |
| any   | finished | can be replayed                          |
"""

import os
import re
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from msgspec import Struct, json, structs

from comporta.accounts.principals import Principal
from comporta.bodies import Fingerprint
from comporta.dialects.writing import Header
from comporta.engine.context import Answer, Context
from comporta.engine.idempotency import response_memory, shelf, stored_responses
from comporta.engine.limits.meter import SHORT_WAIT
from comporta.engine.limits.route_rules import FIRST_ATTEMPT, REPLAY, RERUN, RouteRules
from comporta.engine.request import Refusal, Request, bearer_token
from comporta.policy.routes.aliases import slash_toggled
from comporta.policy.routes.route import Route
from comporta.runtime.clock import GRACE
from comporta.stores.flows import Flow
from comporta.stores.operations import ABSENT, Change, Extend, Get, Lease, Operation, Put
from comporta.stores.stored_names import claim_lease_name, claim_name

REPLAYED = (b"idempotent-replayed", b"true")

_IN_QUOTES = rb'(?:[ !#-\[\]-~]|\\["\\])'
# A structured field may carry parameters, as in `"a";x=1`. None has a meaning here (RFC 9651, 3.1.2).
_PARAMETERS = rb'(?:; *[a-z*][a-z0-9_.*-]*(?:=(?:%%?"%b*"|[!#-+\--:<-~]+))?)*' % _IN_QUOTES
_QUOTED = re.compile(rb'"(%b+)"%b' % (_IN_QUOTES, _PARAMETERS))
# An unquoted value may have no comma, because a repeated header arrives as one value with commas.
_BARE = re.compile(rb"[!#-+\--~][ -+\--~]*")
# The record of a started request stays this many seconds past its expiry, so a slow request can still finish.
_LONGEST_RUN = 86400


class ClaimRecord(Struct, omit_defaults=True):
    expires_at: float
    head: bytes  # the fingerprint of the method, path and query
    whole: bytes | None = None  # the fingerprint of those and the body, if the whole body arrived
    status: int | None = None  # It is None until the request has finished.
    location: str | None = None
    response: str | None = None  # the name of the stored response
    caller: bytes = b""  # the first attempt's `_credentials_digest`
    scopes: tuple[str, ...] = ()  # the scopes that the first attempt had
    size: int = 0  # the response's size if it is stored in pieces, and otherwise 0


_decode_record = json.Decoder(ClaimRecord).decode


def takes_idempotency_key(route: Route, request: Request) -> bool:
    return request.method in ("POST", "PATCH") and route.idempotency != "off"


def parse_idempotency_key(value: bytes) -> bytes:
    value = value.strip(b" \t")
    if quoted := _QUOTED.fullmatch(value):
        value = re.sub(rb"\\(.)", rb"\1", quoted[1])
    if not (quoted or _BARE.fullmatch(value)) or len(value) > 255:
        raise Refusal("invalid_header", header="Idempotency-Key")
    return value


def _credentials_digest(request: Request, principal: Principal) -> bytes:
    """A digest of the headers that may tell one person in the account from another.

    An answer may be private to that person, so a retry must bring the same headers. The digest is empty if
    the caller has a user, since each user has idempotency keys of their own.
    """
    names = set(principal.identified_by)  # the headers that `identify` read
    authorization = request.headers.get(b"authorization")
    # An Authorization header that only carries the API key is left out, so a retry may use another API key.
    is_api_key = (
        principal.caller.api_key_id and not names and bearer_token(authorization or b"") == request.secret
    )
    if authorization and not is_api_key:
        names.add(b"authorization")
    if not names or principal.caller.user is not None:
        return b""
    lines = [b"%b:%b" % (name, request.headers.get(name, b"")) for name in sorted(names)]
    return blake2b(b"\n".join(lines), digest_size=16).digest()


class Claim:
    """One request's use of an idempotency key. It starts by assuming that nobody has used that key."""

    record: ClaimRecord | None = None  # what an earlier attempt has left in the store
    lease: Lease | None = None  # It is None if this request only replays.
    busy = False  # Another attempt holds the lease.
    purpose = FIRST_ATTEMPT
    has_started = False  # The decision records the start of the work, so it must be durable.
    _expected = ABSENT  # the tag that the record is assumed to have
    _bytes_replayed = 0

    def __init__(
        self,
        route_rules: RouteRules,
        principal: Principal,
        request: Request,
        given: bytes,
        choice: bytes | None,
        small_body: bytes | None,
    ) -> None:
        """`given` is the idempotency key. `choice` is the value of any header that chooses the case.

        Without a `small_body`, the exchange adds the body to the fingerprint as it arrives.
        """
        self._route_rules, self._request = route_rules, request
        self._choice, self._small_body = choice, small_body
        self.rules = route_rules.policy.idempotency
        self.subject = principal.subject
        self.key_as_sent = given.strip()
        self._name = claim_name(
            principal.subject, parse_idempotency_key(given).decode(), principal.caller.user
        )
        self._caller = _credentials_digest(request, principal)
        self._scopes = tuple(map(str, principal.caller.scopes))
        self.fingerprint = self._fingerprint_at(request.path)

    def _fingerprint_at(self, path: str) -> Fingerprint:
        request = self._request
        # A header that chooses the case counts as part of the query. No real query has a line break.
        query = request.query if self._choice is None else b"%b\n%b" % (request.query, self._choice)
        fingerprint = Fingerprint(request.method, path, query, request.content_type)
        if self._small_body:
            fingerprint.update(self._small_body)
        return fingerprint

    def conditions(self, now: float, is_body_checked: bool) -> Sequence[Operation]:
        """The operations that take the lease, provided that the record is as this request assumes.

        If the body has been checked, nothing else can stop a first attempt. So they record its start too.
        """
        self.has_started = is_body_checked and self.purpose == FIRST_ATTEMPT
        if self.purpose == REPLAY:
            self.lease = None
            return ()
        until = now + self._route_rules.policy.timeouts.lease
        self.lease = Lease(claim_lease_name(self._name), os.urandom(8).hex(), 1, 1, until)
        if self.has_started:
            return self.lease, self._recording_start(self.lease, now, whole=True)
        return self.lease, Get(self._name, self._expected)

    def _recording_start(self, lease: Lease, now: float, whole: bool) -> Put:
        # The record's new tag is the lease's owner, so that only this attempt can finish or release it.
        return self._put(self._expected, lease.owner, self._new_record(now, whole), _LONGEST_RUN)

    def read(self, seen: Sequence[Any], now: float) -> bool:
        """Takes what the store saw for `conditions`. Returns False if the request must be decided again."""
        if self.lease is None:
            return True
        held, stored = seen[:2]  # the leases that others hold, and the record's tag and value if it exists
        assumed = self._expected  # The tag that was seen replaces it, as the assumption of the next try.
        self._expected, value = stored or (ABSENT, "")
        record = _decode_record(value) if stored else None
        self.record = record if record and now < record.expires_at else None
        self.busy = held > 0

        if self.record and self.record.head != self.fingerprint.head:
            # A router may have redirected the first attempt from `/orders` to `/orders/`, where it ran. A
            # retry to `/orders` is still the same request.
            redirected = self._fingerprint_at(slash_toggled(self._request.path))
            if redirected.head == self.record.head:
                self.fingerprint = redirected

        if self.busy:  # A replay takes no lease. It is refused later if the other attempt has not finished.
            self.purpose = REPLAY
        elif self.record:
            is_lost = self.record.status is None
            self.purpose = RERUN if is_lost and self._route_rules.route.on_unknown == "rerun" else REPLAY
        else:
            self.purpose = FIRST_ATTEMPT
        return not self.busy and self._expected == assumed

    def start(self, now: float, whole: bool) -> Flow[None]:
        """Records that the application is about to run. `whole` says whether all of the body has arrived."""
        assert self.lease
        self._require_same_request(whole)
        put = self._recording_start(self.lease, now, whole)
        lease, seconds = self.lease, self._route_rules.policy.timeouts.lease
        # The lease is extended only once half of it has passed. Until then, checking it costs no write.
        until = lease.until if lease.until - now > seconds / 2 else now + seconds
        still_ours = Extend(lease.name, lease.owner, until, True)
        reply = yield Change([still_ours, put], durable=True)
        if not reply.applied and not reply.seen[1]:  # The store has since deleted the expired record.
            reply = yield Change([still_ours, structs.replace(put, expected=ABSENT)], durable=True)
        if not reply.applied:
            raise Refusal("request_in_progress", SHORT_WAIT)

    def release(self, now: float, whole: bool, may_have_run: bool) -> Change:
        """Gives the lease back with no answer.

        If the work may have run, a retry learns that its outcome is unknown. Otherwise the record goes back
        to what it was before this attempt.
        """
        assert self.lease
        owner = self.lease.owner
        record = self._new_record(now, whole) if may_have_run else self.record
        put = self._put(owner, owner, record, GRACE) if record else Put(self._name, owner, ABSENT)
        # With `lead=1`, the lease is released even if the record is no longer this attempt's.
        return Change([Extend(self.lease.name, owner, 0), put], lead=1)

    def finish(
        self, now: float, whole: bool, status: int, headers: list[Header], response: shelf.NewResponse | None
    ) -> Change:
        """The change that releases the lease, and records the outcome and any response to replay.

        `whole` says whether all of the request's body arrived.
        """
        assert self.lease
        owner = self.lease.owner
        record = self._new_record(now, whole)
        record.status = status
        # The Location is kept apart, so a retry can find what was made even if the response is gone.
        for name, value in headers:
            if name.lower() == b"location":
                record.location = value[:2048].decode("latin-1")
        operations: list[Operation] = [Extend(self.lease.name, owner, 0)]
        if response:
            record.response, record.size = response.name, response.size
            operations += response.shelving()
        operations.append(self._put(owner, "finished:" + owner, record, GRACE))
        # With `lead=1`, the lease is released even if the record is no longer this attempt's.
        return Change(operations, lead=1, durable=True)

    def replay(self, context: Context) -> Flow[Answer]:
        """Answers a retry from the record. The retry's whole body must have been fingerprinted first."""
        record = self.record
        assert record
        self._require_same_request(whole=True)
        if record.status is None:
            return context.refuse(Refusal("outcome_unknown"), [REPLAYED])
        if record.size:  # Only a large response has a size. It needs a share of the worker's memory.
            yield from response_memory.wait_to_replay(self.subject, record.size)
            self._bytes_replayed = record.size
        response = None
        if record.response and (
            stored := (yield from shelf.read(self.subject, record.response, record.size))
        ):
            response = yield from stored_responses.adapted_for(context.request, stored, self.subject)
        if not response:  # It was never stored, has been deleted, or cannot be decompressed for this retry.
            location = [(b"location", record.location.encode("latin-1"))] if record.location else []
            return context.refuse(Refusal("response_not_kept", status=record.status), [REPLAYED, *location])
        return context.respond(record.status, [*response.headers, REPLAYED], response.body)

    def end_replay(self) -> None:
        """Gives back the replay's share of memory, once the caller has read the response or has gone."""
        if self._bytes_replayed:
            response_memory.being_replayed.give_back(self.subject, self._bytes_replayed)
            self._bytes_replayed = 0

    def _require_same_request(self, whole: bool) -> None:
        """Refuses a request that differs from the first attempt. Bodies count only if both are whole."""
        if record := self.record:
            same_body = not (whole and record.whole) or record.whole == self.fingerprint.digest()
            # The answer may show what only the first attempt's scopes allow, so a retry needs them all.
            same_caller = record.caller == self._caller and set(record.scopes).issubset(self._scopes)
            if record.head != self.fingerprint.head or not same_caller or not same_body:
                raise Refusal("idempotency_key_reused")

    def _new_record(self, now: float, whole: bool) -> ClaimRecord:
        fingerprint = self.fingerprint
        digest = fingerprint.digest() if whole else None
        return ClaimRecord(
            now + self.rules.keep_for, fingerprint.head, digest, caller=self._caller, scopes=self._scopes
        )

    def _put(self, expected: str, tag: str, record: ClaimRecord, outlives: int) -> Put:
        return Put(self._name, expected, tag, json.encode(record).decode(), int(record.expires_at) + outlives)
