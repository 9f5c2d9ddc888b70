"""Idempotency: claim a key, start the work, store the answer, replay it.

| Lease | Record   | The first attempt                        |
|-------|----------|------------------------------------------|
| none  | none     | never ran                                |
| live  | any      | is still running, unless it has finished |
| none  | started  | may have run, and its answer is lost     |
| any   | finished | can be replayed                          |
"""

import re
from typing import Any

from msgspec import Struct, json

from comporta.bodies import Fingerprint
from comporta.clock import GRACE
from comporta.dialects.writing import Header
from comporta.engine.admission import Admission, Answer
from comporta.engine.meters import SHORT_WAIT, Bill
from comporta.engine.request import Refusal
from comporta.engine.subjects import digest_of
from comporta.flow import Flow
from comporta.operations import ABSENT, UNBOUNDED, Advance, Change, Extend, Get, Lease, Names, Operation, Put

REPLAYED = (b"idempotent-replayed", b"true")

_QUOTED = re.compile(rb'"((?:[ !#-\[\]-~]|\\["\\])+)"')
_BARE = re.compile(rb"[!#-+\--~][ -+\--~]*")  # no comma: that is what a repeated header looks like
_NEVER_STORED = {
    b"set-cookie",
    b"content-length",
    b"transfer-encoding",
    b"connection",
    b"keep-alive",
    b"date",
    b"trailer",
}
_LONGEST_RUN = 86400  # a started record outlives its key by this, for its owner to finish
_SHELVES = 8  # an account's responses fill one shelf after another, and the oldest is cleared


class _Record(Struct, omit_defaults=True):
    expires_at: float
    head: bytes  # the fingerprint of the method, path and query
    whole: bytes | None = None  # and with the body, unless the application answered without it
    status: int | None = None
    location: str | None = None
    response: str | None = None  # its name on the shelves


class _Response(Struct):
    headers: list[tuple[str, str]]
    body: bytes


def parse_key(value: bytes) -> bytes:
    value = value.strip(b" \t")
    if quoted := _QUOTED.fullmatch(value):
        value = re.sub(rb"\\(.)", rb"\1", quoted[1])
    if not (quoted or _BARE.fullmatch(value)) or len(value) > 255:
        raise Refusal("invalid_header", header="Idempotency-Key")
    return value


class Claim:
    record: _Record | None = None  # of an earlier attempt
    lease: Lease | None = None
    busy = False
    started = False
    _starting = False

    def __init__(self, admission: Admission, subject: str, key: bytes) -> None:
        self._admission, self._rules, self._subject = admission, admission.policy.idempotency, subject
        self._name = f"{subject}claim:{digest_of(key.decode())}"
        self._expected = ABSENT
        request = admission.request
        self.fingerprint = Fingerprint(request.method, request.path, request.query, request.content_type)

    @property
    def known(self) -> bool:
        return self.busy or self.record is not None

    @property
    def may_run(self) -> bool:
        lost = self.record is not None and self.record.status is None
        return not self.busy and (
            self.record is None or (lost and self._admission.route.on_unknown == "rerun")
        )

    def add_to(self, bill: Bill) -> None:
        self.lease = None
        if self.may_run:
            if not self.known:
                bill.add(self._rules.new_keys, self._subject, 1)
            self._place = len(bill.operations)
            self.lease = bill.new_lease(self._name + ":lease", 1, 1)
            bill.operations += (Get(self._name, self._expected), Advance(self._subject + "shelved"))

    def read(self, seen: list[Any], now: float) -> bool:
        """False if the key was not as assumed. The next bill takes what was found into account."""
        if self.lease is None:
            return True
        held, stored, shelved = seen[self._place : self._place + 3]
        self._shelf = shelved // self._shelf_size
        assumed, self._expected = self._expected, stored[0] if stored else ABSENT
        record = json.decode(stored[1], type=_Record) if stored else None
        self.busy, self.record = held > 0, record if record and now < record.expires_at else None
        return not self.busy and self._expected == assumed

    @property
    def _shelf_size(self) -> int:
        return max(self._rules.max_stored // _SHELVES, 1)

    def start(self, now: float, whole: bool) -> Flow[None]:
        """Write down that the work may be done from here on."""
        assert self.lease
        if self._starting:
            return
        self._starting = True
        self._require_same_request(whole)
        put = self._put(self._expected, self.lease.owner, self._new_record(now, whole), _LONGEST_RUN)
        still_ours = Extend(
            self.lease.name, self.lease.owner, now + self._admission.policy.timeouts.lease, True
        )
        if not (yield Change([still_ours, put], durable=True)).applied:
            raise Refusal("request_in_progress", SHORT_WAIT)
        self.started = True

    def release(self, keep_record: bool) -> Change:
        """With the record kept, the outcome is unknown. Without it, the key runs again."""
        assert self.lease
        release = Extend(self.lease.name, self.lease.owner, 0)
        return Change(
            [release] if keep_record else [release, Put(self._name, self.lease.owner, ABSENT)], lead=1
        )

    def finish(
        self, now: float, whole: bool, status: int, headers: list[Header], body: bytes | None
    ) -> Change:
        assert self.lease
        owner, record = self.lease.owner, self._new_record(now, whole)
        kept = [
            (name.decode("latin-1"), value.decode("latin-1"))
            for name, value in headers
            if name.lower() not in _NEVER_STORED
        ]
        record.status = status
        record.location = next((value[:2048] for name, value in kept if name.lower() == "location"), None)
        operations: list[Operation] = [Extend(self.lease.name, owner, 0)]
        if body is not None:
            record.response = f"{self._shelf:012d}{owner}"
            stored, expires_at = json.encode(_Response(kept, body)).decode(), int(record.expires_at) + GRACE
            operations += (
                Advance(self._subject + "shelved", 0, len(stored), UNBOUNDED, expires_at),
                Put(f"{self._subject}responses/{record.response}", None, "response", stored, expires_at),
            )
        operations.append(
            self._put(owner if self.started else self._expected, "finished:" + owner, record, GRACE)
        )
        return Change(operations, lead=1, durable=True)

    def filled_a_shelf(self, change: Change, seen: list[Any]) -> int | None:
        """After `finish`: the shelf that its response began, if it did."""
        shelving = change.operations[1] if len(change.operations) > 2 else None
        if not isinstance(shelving, Advance):
            return None
        before, after = seen[1] // self._shelf_size, (seen[1] + shelving.step) // self._shelf_size
        return after if after > before else None

    def clear_old_shelves(self, newest: int) -> Flow[None]:
        collection, first_kept = self._subject + "responses/", f"{max(newest - _SHELVES + 2, 0):012d}"
        while names := (yield Change([Names(collection, "", 500)])).seen[0]:
            old = [name for name in names if name < first_kept]
            if not old:
                return
            yield Change([Put(collection + name, None, ABSENT) for name in old])

    def replay(self) -> Flow[Answer]:
        """Answer from the record, once the whole body has been fingerprinted."""
        admission, record = self._admission, self.record
        assert record
        self._require_same_request(whole=True)
        if record.status is None:
            return admission.refuse(Refusal("outcome_unknown"), [REPLAYED])
        stored = (
            record.response and (yield Change([Get(f"{self._subject}responses/{record.response}")])).seen[0]
        )
        if not stored:
            location = [(b"location", record.location.encode("latin-1"))] if record.location else []
            return admission.refuse(Refusal("response_not_kept", status=record.status), [REPLAYED, *location])
        response = json.decode(stored[1], type=_Response)
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in response.headers]
        return admission.respond(record.status, [*headers, REPLAYED], response.body)

    def _require_same_request(self, whole: bool) -> None:
        if record := self.record:
            same_body = not (whole and record.whole) or record.whole == self.fingerprint.digest()
            if record.head != self.fingerprint.head or not same_body:
                raise Refusal("idempotency_key_reused")

    def _new_record(self, now: float, whole: bool) -> _Record:
        fingerprint = self.fingerprint
        return _Record(now + self._rules.keep_for, fingerprint.head, fingerprint.digest() if whole else None)

    def _put(self, expected: str, tag: str, record: _Record, outlives: int) -> Put:
        return Put(self._name, expected, tag, json.encode(record).decode(), int(record.expires_at) + outlives)
