"""Step 5: follows an admitted request through its body, the application's answer and settling.

An edge calls `prepare`, feeds the application from `next_chunk`, reports its answer with `begin`
and `record` or its failure with `interrupt`, and always ends with `close`.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from comporta import bodies
from comporta.bodies import BodyRefused, Spool
from comporta.dialects.writing import Header
from comporta.engine.admission import Admission, Answer
from comporta.engine.intake import Intake, Read
from comporta.engine.meters import SHORT_WAIT
from comporta.engine.request import OutcomeLost, Refusal
from comporta.engine.settlement import Settlement
from comporta.errors import StoreUnavailable
from comporta.flow import Flow

if TYPE_CHECKING:
    from comporta.engine.charges import Charges

_DID_NOT_RUN = (401, 403, 408, 429, 503)


class Exchange:
    refusal: Refusal | None = None  # came up while the application was reading, and replaces its answer
    status = 0  # until the application answers
    length: int | None = None  # of its answer, where declared
    ended = False
    _intake: Intake | None = None
    _draining = False
    _hung_up_at: float | None = None
    _called = False  # the application has been

    def __init__(self, admission: Admission, settlement: Settlement, charges: Charges, spool: Spool) -> None:
        self._admission, self.settlement, self._charges, self._spool = admission, settlement, charges, spool

    @property
    def must_finish(self) -> bool:
        """Whether the work must go on if the caller hangs up."""
        return bool(self.settlement.holds or (self.settlement.claim and (not self.status or self._storable)))

    def note_hang_up(self) -> None:
        self._hung_up_at = self._hung_up_at or self.settlement.now()

    @property
    def accept_encoding(self) -> bytes | None:
        """What the application should be told instead, so that we can read the code in its errors."""
        given = self._admission.request.headers.get(b"accept-encoding")
        if given is None or not any(hold.limit.counts for hold in self.settlement.holds):
            return None
        codings = [coding.strip() for coding in given.decode("latin-1").split(",")]
        readable = [
            each for each in codings if each.partition(";")[0].strip().lower() in bodies.READABLE_ENCODINGS
        ]
        return None if readable == codings else ", ".join(readable).encode("latin-1") or b"identity"

    def prepare(self, read: Read) -> Flow[Answer | None]:
        """All that comes before the application. Returns the answer if it is not to be called."""
        claim = self._charges.claim
        try:
            intake = self._intake = Intake(self._admission, read, claim.fingerprint if claim else None)
            if claim and not claim.lease:
                if claim.record is None or (claim.busy and claim.record.status is None):
                    raise Refusal("request_in_progress", SHORT_WAIT)
                yield from intake.drain()
                yield from self.settlement.free_slots()
                return (yield from claim.replay())
            if intake.needs_inspection:
                items = yield from intake.inspect(self._spool)
                if self._admission.route.costs_batch:
                    self.settlement.add((yield from self._charges.top_up(items or 1, self.settlement.now())))
            elif any(not hold.limit.counts for hold in self.settlement.holds):
                # A handler may ignore its body. A caller that broke off after the work would get it free.
                yield from intake.read_ahead()
                if not intake.whole:
                    yield from intake.spool(self._spool)
            elif claim or b"transfer-encoding" not in self._admission.request.headers:
                yield from intake.read_ahead()
            if claim and intake.whole:
                yield from claim.start(self.settlement.now(), whole=True)
        except (Refusal, BodyRefused, StoreUnavailable) as error:
            return (yield from self.interrupt(_as_refusal(error)))
        self._called = True
        return None

    @property
    def has_chunk_at_hand(self) -> bool:
        """Whether `next_chunk` will wait for nothing."""
        return self._intake is not None and self._intake.in_memory

    def next_chunk(self) -> Flow[tuple[bytes, bool]]:
        """Raises a Refusal in place of a chunk, so that a refused body never looks complete."""
        assert self._intake
        if self.refusal:
            raise self.refusal
        try:
            chunk = (b"", True) if self._draining else (yield from self._intake.next_chunk())
            if self._draining:  # some chunks go to the fingerprint alone, so the rest must not look whole
                raise Refusal("incomplete_body")
            if self._intake.whole and (claim := self.settlement.claim):
                yield from claim.start(self.settlement.now(), whole=True)
        except (Refusal, StoreUnavailable) as error:
            self.refusal = _as_refusal(error)
            raise self.refusal from None
        return chunk

    def begin(self, status: int, headers: list[Header]) -> None:
        self.status, self._headers = status, headers
        fields = {name.lower(): value for name, value in headers}
        length = fields.get(b"content-length", b"").strip()
        bodiless = status in (101, 204, 304) or self._admission.request.method == "HEAD"
        self.length = 0 if bodiless else int(length) if length.isdigit() else None
        self._encoding = fields.get(b"content-encoding", b"").decode("latin-1")
        self._outcomes = set(
            fields.get(b"comporta-outcome", b"").decode("latin-1").lower().replace(",", " ").split()
        )
        self._seeks_code = status >= 400 and any(hold.limit.counts for hold in self.settlement.holds)
        self._storable = self.settlement.claim is not None
        self._body, self._sent, self._begun_at = bytearray(), 0, self.settlement.now()

    def record(self, chunk: bytes, last: bool) -> Flow[None]:
        """Call it before sending the chunk: a caller that has its answer must find it settled."""
        if self.ended:
            return
        self._sent += len(chunk)
        self.ended = last or (self.length is not None and self._sent >= self.length)
        self._storable = self._storable and self._sent <= self._admission.policy.idempotency.max_response
        if self._hung_up_at and not self.ended:
            # A stream that nobody hears may never end. Its wait counts from when it began.
            waited = self.settlement.now() - max(self._hung_up_at, self._begun_at)
            self._storable = self._storable and waited <= self._admission.policy.timeouts.upstream
        if self._storable:
            self._body += chunk
        elif self._seeks_code:
            self._body += chunk[: max(bodies.MAX_ERROR_BODY - len(self._body), 0)]
        if self.ended or not self._seeks_code or self._sent >= bodies.MAX_ERROR_BODY:
            yield from self._settle_holds()
        if self.ended:
            yield from self._settle_claim(bytes(self._body) if self._storable else None)
            if self.status != 101:  # a WebSocket keeps its slots until it closes
                yield from self.settlement.free_slots()

    def _settle_holds(self) -> Flow[None]:
        if self.settlement.holds:
            if self._seeks_code and (code := bodies.error_code(bytes(self._body), self._encoding)):
                self._outcomes.add(code.lower())
            succeeded = self.status < 400 and "not-run" not in self._outcomes
            yield from self.settlement.settle_holds(succeeded, self._outcomes)

    def _settle_claim(self, body: bytes | None) -> Flow[None]:
        claim, intake = self.settlement.claim, self._intake
        if claim is None or intake is None:
            return
        rejected_unread = not intake.whole and 400 <= self.status < 500
        if rejected_unread or self.status in _DID_NOT_RUN or "not-run" in self._outcomes:
            yield from self.settlement.release_claim(may_have_run=False)
            return
        if (
            not intake.whole and not self.refusal
        ):  # it did its work without the rest, which the fingerprint needs
            self._draining = True
            with suppress(Refusal, StoreUnavailable):
                yield from claim.start(self.settlement.now(), whole=False)
                yield from intake.drain()
        yield from self.settlement.finish_claim(intake.whole, self.status, self._headers, body)

    def break_off(self) -> Flow[None]:
        """An answer has begun, and there will be no more of it."""
        yield from self._settle_holds()
        if self.settlement.claim and not self._storable:
            yield from self._settle_claim(None)
        yield from self.settlement.lost()

    def interrupt(self, refusal: Refusal | None) -> Flow[Answer]:
        """There is no whole answer: we refused, or with None, the application failed."""
        admission, refusal = self._admission, self.refusal or refusal
        if self.status:
            yield from self.break_off()
        elif refusal is None:
            dialect = admission.policy.dialect
            self.begin(500, [(b"content-type", dialect.content_type)])
            yield from self.record(dialect.error_body("application_error", ()), last=True)
        elif isinstance(refusal, OutcomeLost):
            yield from self.settlement.lost()
        else:
            yield from self.settlement.not_run(admission.policy.dialect.codes_of(refusal.cause))
        self.ended = True
        return admission.refuse(refusal or Refusal("application_error"))

    def close(self) -> None:
        if self._intake:
            self._intake.close()
        self.settlement.abandon(ran=self._called and not self.refusal)
        self._admission.exchange = self._intake = None  # ends two cycles, so that all is freed at once


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, BodyRefused):
        return Refusal(error.cause, None, **error.figures)
    return error if isinstance(error, Refusal) else Refusal("store_unavailable")
