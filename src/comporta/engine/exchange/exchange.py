"""Follows an admitted request through its body, the application's answer and settling.

Every edge makes the same calls, in this order:

1. `prepare`, before it calls the application.
2. `next_chunk`, as the application reads the request's body.
3. `begin` and `record`, as the application answers. If there is no whole answer, `interrupt` or `break_off`.
4. `close`, always.

Once the caller has hung up, the edge asks `grace_after_hang_up` whether the work must go on.
"""

import time
from contextlib import suppress
from fractions import Fraction
from math import inf

from msgspec import structs

from comporta.bodies import BodyRefused, Spool
from comporta.dialects.causes import CAUSES
from comporta.dialects.writing import Header
from comporta.engine.context import Answer, Context
from comporta.engine.exchange.application_answer import ApplicationAnswer
from comporta.engine.exchange.changed_headers import changes_to_request, for_filtered_answer
from comporta.engine.exchange.mcp_calls import CallId, as_failed_call
from comporta.engine.exchange.metering import Ending, Metering
from comporta.engine.exchange.request_body import Read, RequestBody
from comporta.engine.exchange.resizing import resize
from comporta.engine.exchange.sockets import SocketMetering
from comporta.engine.exchange.whole_body import WholeBody, needs_inspection
from comporta.engine.hooks import Hooks
from comporta.engine.idempotency.claims import Claim
from comporta.engine.idempotency.finishing import finish_claim
from comporta.engine.idempotency.response_memory import ResponseCopy
from comporta.engine.limits.decisions import Background
from comporta.engine.limits.meter import SHORT_WAIT
from comporta.engine.limits.reservations import Outcome
from comporta.engine.limits.route_rules import FIRST_ATTEMPT, ORDINARY
from comporta.engine.limits.verdicts import OutOfCredits
from comporta.engine.request import CallerGone, OutcomeLost, Refusal, refusal_of_body
from comporta.errors import StoreUnavailable
from comporta.responses import MAX_ERROR_BODY
from comporta.stores.flows import Flow

# A model reports its usage just after its last word. If the caller leaves between the two, the stream is
# read for this many more seconds.
READS_ON_FOR = 2


class Exchange:
    # A refusal that came up while the application was running, or that waits for an MCP call's id.
    # It replaces the application's answer.
    refusal: Refusal | None = None
    status = 0  # the status of the application's answer, or 0 until it answers
    ended = False
    has_called_application = False

    _body: RequestBody | None = None
    _answer: ApplicationAnswer  # `begin` sets it.
    _mcp_call_id: CallId | None = None  # If it is set, a refusal is answered as that call's error.
    _is_event_stream = False
    _copy: ResponseCopy | None = None  # a copy of the answer for retries, or None if it cannot be stored
    # The application gets no more of the request's body. The rest is read only for the fingerprint, which
    # tells whether a retry is the same request.
    _is_draining = False

    _hung_up_at: float | None = None
    _reads_on_until = inf  # when READS_ON_FOR runs out, on the monotonic clock
    _is_abandoned = False  # The caller has hung up, and the application has been allowed to stop.

    def __init__(
        self,
        context: Context,
        claim: Claim | None,
        checked: WholeBody | None,
        background: Background,
        spool: Spool,
        hooks: Hooks,
    ) -> None:
        """`checked` is a small body that passed its checks before the request was decided."""
        assert context.rules and context.reservation
        self._context, self._rules, self._reservation = context, context.rules, context.reservation
        self._background, self._spool, self._hooks = background, spool, hooks
        self.metering = Metering(context, hooks) if self._rules.route.costs else None
        # A retry is decided without regard to its body, so its exchange must still check that.
        self._checked = None if claim and claim.purpose != FIRST_ATTEMPT else checked

        # At most one of these two is set.
        self._claim: Claim | None = None  # the claim, while this request holds the idempotency key
        self._retried: Claim | None = None  # the claim, if an earlier request used the idempotency key
        if claim and claim.lease:
            self._claim = claim
            background.renew(claim.lease, context.policy.timeouts.lease)
        else:
            self._retried = claim

    @property
    def case(self) -> str | None:
        return self._context.case

    # Before the application runs

    def prepare(self, read: Read) -> Flow[Answer | None]:
        """Reads and checks as much of the body as the rules need.

        Returns an answer if the application must not be called: a refusal, or the replay for a retry.
        """
        context, claim = self._context, self._claim or self._retried
        try:
            fingerprint = claim.fingerprint if claim else None
            body = self._body = RequestBody(context, self._rules, read, fingerprint, self._spool)
            if self.refusal:  # A limit has refused an MCP call, and the answer needs that call's id.
                yield from body.read_ahead(all_of_it=True)
                whole = WholeBody(context, self._rules, body.file(), body.received)
                whole.find_mcp_call_id()
                self._mcp_call_id = whole.mcp_call_id
                raise self.refusal
            if self._retried:
                return (yield from self._answer_retry(self._retried, body))
            if self._checked:
                self._go_by(self._checked, body)
            elif self._rules.resizes or needs_inspection(self._rules, context.request):
                yield from self._check_whole(body)
            elif self._reservation.holds and self._rules.bills_work:
                # The whole body must arrive first. Otherwise a caller could let the handler do its work,
                # and then break the body off so as not to pay.
                yield from body.read_ahead(all_of_it=True)
            # A small body is read now. A chunked one may be a live stream, so it is left to flow, unless
            # an idempotency key needs its fingerprint.
            elif claim or b"transfer-encoding" not in context.request.headers:
                yield from body.read_ahead()
            # A handler may act before it reads its body, so the start is recorded first.
            if claim and not claim.has_started:
                yield from claim.start(context.now(), body.whole)
        except Refusal as refusal:
            return (yield from self.interrupt(refusal))
        except BodyRefused as error:
            return (yield from self.interrupt(refusal_of_body(error)))
        except StoreUnavailable:
            self._reservation.leave_to_background()  # Otherwise the 503 would wait for the store again.
            return (yield from self.interrupt(Refusal("store_unavailable")))
        self.has_called_application = True
        return None

    def _answer_retry(self, earlier: Claim, body: RequestBody) -> Flow[Answer]:
        """Answers a request whose idempotency key has been used, without calling the application."""
        # The first attempt is still running if it has no record yet, or holds its lease and has no status.
        if earlier.record is None or (earlier.busy and earlier.record.status is None):
            raise Refusal("request_in_progress", SHORT_WAIT)
        yield from body.drain()  # Only the whole body shows whether this is the same request.
        yield from self.not_run()
        return (yield from earlier.replay(self._context))

    def _check_whole(self, body: RequestBody) -> Flow[None]:
        """Reads all of the body and checks it. Then it reserves what the body shows to be needed."""
        yield from body.read_ahead(all_of_it=True)
        whole = WholeBody(self._context, self._rules, body.file(), body.received)
        try:
            yield from whole.check(self._spool)
        finally:  # Even a refusal is reported under the body's case, and answered as its MCP call.
            self._context.rules, self._mcp_call_id = whole.rules, whole.mcp_call_id
        if whole.rules is not self._rules:
            self._rules = whole.rules
            self.metering = Metering(self._context, self._hooks) if self._rules.route.costs else None
        self._go_by(whole, body)
        if self._rules.resizes:
            verdict = yield from resize(
                self._context, whole, self._claim.purpose if self._claim else ORDINARY
            )
            self._hooks.report_shadows(self._context, verdict)

    def _go_by(self, checked: WholeBody, body: RequestBody) -> None:
        """Takes over what checking the body has found."""
        self._checked, self._mcp_call_id = None, checked.mcp_call_id
        if not self._rules.resizes:
            return
        facts = checked.facts
        if self.metering:
            self.metering.note_body(facts, checked.reserved)
        # A stream may report its usage only if asked to. `asking_for_usage` is the edit that asks.
        if facts.model_request and facts.model_request.asking_for_usage:
            body.apply(facts.model_request.asking_for_usage)

    def header_changes(self) -> dict[bytes, bytes | None]:
        """The request headers that the application must get in place of the caller's. None removes one."""
        offers_codings = b"accept-encoding" in self._context.request.headers
        must_read_answer = offers_codings and bool(self._claim or self.metering or self._counts_codes)
        return changes_to_request(self._context, self._body, must_read_answer)

    @property
    def _counts_codes(self) -> bool:
        return any(hold.limit.counts for hold in self._reservation.holds)

    # The request's body

    @property
    def has_chunk_at_hand(self) -> bool:
        """Whether `next_chunk` will return without waiting for the caller or the disk."""
        return self._body is not None and self._body.in_memory

    def chunk_at_hand(self) -> tuple[bytes, bool] | None:
        """A quicker `next_chunk`, for a body that was read ahead. With None, call `next_chunk` instead."""
        if self.refusal or self._is_draining or not self._body:
            return None
        return self._body.chunk_at_hand()

    def next_chunk(self) -> Flow[tuple[bytes, bool]]:
        """The next chunk of the request's body, and whether more follows.

        It raises a Refusal in place of a chunk, so that a refused body never looks complete.
        """
        assert self._body
        if self.refusal:
            raise self.refusal
        try:
            if not self._is_draining:
                piece = yield from self._body.next_chunk()
                if not self._is_draining:  # Draining may have begun during the wait.
                    return piece
            raise Refusal("incomplete_body")
        except Refusal as refusal:
            self.refusal = refusal
            raise

    @property
    def has_edited_body(self) -> bool:
        """Whether Comporta has added the option that asks a model to report a stream's usage."""
        return self._body is not None and self._body.edit is not None

    def refuses_edit(self, status: int, headers: list[Header], start_of_body: bytes) -> bool:
        """Whether an answer complains of the option that Comporta added. Some model servers do."""
        cost = self._rules.vendor_cost
        option = cost and cost.vendor and cost.vendor.usage_option
        if status not in (400, 422) or not (self.has_edited_body and option):
            return False
        from comporta.bodies.codings import plain_start  # This import loads decompressors.

        encoding = b",".join(value for name, value in headers if name.lower() == b"content-encoding")
        text = plain_start([start_of_body], encoding.decode("latin-1"), MAX_ERROR_BODY)
        return option.member.encode() in text or option.name.encode() in text

    def _report_refused_edit(self) -> None:
        assert self._rules.vendor_cost
        for hook in self._hooks.usage_option_refused:
            hook(self._rules.route, self._rules.vendor_cost)

    def undo_edit(self) -> None:
        """Rewinds to the caller's own body, so that the gateway can send the request again."""
        assert self._body and self.metering and self.metering.model_request
        self._body.undo_edit()
        self.metering.model_request = structs.replace(self.metering.model_request, asking_for_usage=None)

    # The application's answer

    def begin(self, status: int, headers: list[Header]) -> list[Header]:
        """Takes the head of the application's answer. Returns the headers to send on."""
        self.status = status
        codes_matter = status >= 400 and self._counts_codes
        answer = self._answer = ApplicationAnswer(status, headers, self._context.request, codes_matter)
        if answer.length is None:
            # A model's stream counts as an event stream, whatever its content type says.
            is_model_stream = status == 200 and self._asked_for_stream
            self._is_event_stream = is_model_stream or answer.is_labelled_event_stream
        if self._claim:
            self._copy = ResponseCopy(self._claim.subject, self._claim.rules)
        if self.metering:
            self.metering.begin(status, answer.headers, headers)
            # A filter takes the usage that only Comporta asked for out of the stream, so its bytes change.
            if self.metering.answer_figures and self.metering.answer_figures.filter:
                answer.lines = for_filtered_answer(headers)
        if self._body and self._body.edit:
            self._body.forget_unedited()
        # If the caller has hung up, the time allowed for finishing starts again, however long the head took.
        if self._hung_up_at:
            self._hung_up_at = self._context.now()
            self._is_abandoned = False
            self._note_hang_up()
        return answer.lines

    @property
    def head_waits(self) -> bool:
        """Whether the edge holds the answer's head until the first chunk, so limit headers show the cost.

        The head of a successful stream goes at once, since its first chunk may be far off.
        """
        return self._answer.length is not None or self.status >= 400

    @property
    def settles_at_end(self) -> bool:
        """Whether recording the answer's last chunk will wait for the store."""
        return bool(self._claim or self.metering or self._reservation.slots)

    def record(self, chunk: bytes, last: bool) -> Flow[bytes]:
        """Takes a chunk of the answer, and returns what to send of it.

        The request is settled before its last chunk is sent, so the caller's next request sees the result.
        """
        if self.ended:
            return chunk
        answer, metering = self._answer, self.metering
        is_socket = self.status == 101
        is_start_of_error = self.status >= 400 and not answer.bytes_seen
        if is_start_of_error and self.refuses_edit(self.status, answer.lines, chunk):
            self._report_refused_edit()
        has_reached_length = answer.take(chunk)
        self.ended = has_reached_length or last
        if self._hung_up_at:
            self._note_hang_up()
        if metering and metering.answer_figures and not is_socket:
            chunk = metering.answer_figures.read(chunk, self.ended)
        # After a hang-up, the application may cut its answer short with no error. That must not be replayed.
        if self._copy and (self._is_abandoned or not self._copy.add(chunk)):
            self._drop_copy()

        if metering and (is_socket or not self.ended):  # The application may state a cost until the very end.
            return chunk
        # Holds can be settled before the end, once the status and any error code are known.
        if self._reservation.holds and (self.ended or not answer.may_yet_show_error_code):
            yield from self._settle_holds(Ending.WHOLE)
        if self.ended and self._claim:
            yield from self._settle_claim()
        if self.ended and self._reservation.slots and not is_socket:
            yield from self._reservation.free_slots()
        return chunk

    def start_metering(self) -> Metering:
        """A limit that is written beside a view may count a unit, though the policy's route has no costs."""
        self.metering = self.metering or Metering(self._context, self._hooks)
        return self.metering

    def charge(self, unit: str, amount: int | Fraction) -> None:
        """Adds to the cost that the application states."""
        if self.metering is None or (self.ended and self.status != 101):
            raise ValueError("This request has been settled. Record later work with `gate.spend`.")
        self.metering.charge(unit, amount)

    def metering_of_socket(self) -> SocketMetering | None:
        """What charges the messages of an accepted WebSocket. None if the route reads no cost from them."""
        if self.metering and self.metering.answer_figures and self._reservation.holds:
            return SocketMetering(self._context, self.metering, self._hooks)
        return None

    def _drop_copy(self) -> None:
        if self._copy:
            self._copy.release()
            self._copy = None

    # A caller that hangs up

    def grace_after_hang_up(self, can_stop_work: bool = True) -> float:
        """Notes that the caller has hung up. Returns the seconds for which the work must still go on.

        With 0, the edge stops the application. Otherwise it waits that long at most, and asks again.
        The gateway cannot stop an upstream's work, so there a request keeps its slot until the answer begins.
        """
        self._note_hang_up()
        keeps_slot = not can_stop_work and self.holds_slot and not self.status
        if not (keeps_slot or self.would_outlive_hang_up):
            return 0
        if self._is_event_stream:
            return max(self._reads_on_until - time.monotonic(), 0)
        return self._context.policy.timeouts.upstream

    @property
    def would_outlive_hang_up(self) -> bool:
        """Whether a quota, a cost or a retry needs the rest of the answer."""
        if self._is_event_stream:  # A stream is read on only briefly, for the usage of a finished model.
            model_answer = self.metering.model_answer if self.metering else None
            awaits_figure = bool(model_answer and model_answer.awaits_figure and not self.ended)
            return awaits_figure and time.monotonic() < self._reads_on_until
        if self._is_abandoned:
            return False
        can_still_be_replayed = self._claim and (not self.status or self._copy)
        return bool(self._reservation.holds or can_still_be_replayed)

    @property
    def holds_slot(self) -> bool:
        return bool(self._reservation.slots)

    @property
    def _asked_for_stream(self) -> bool:
        request = self.metering and self.metering.model_request
        return bool(request and request.streams)

    def _note_hang_up(self) -> None:
        """Notes when the caller hung up, and marks the work as abandoned once it may be stopped.

        A stream is abandoned at once, and other work after the upstream timeout. Either might never end.
        """
        if self.ended:
            return
        now = self._context.now()
        if not self._hung_up_at:
            self._hung_up_at = now
            self._reads_on_until = time.monotonic() + READS_ON_FOR
        if self.metering and self.metering.model_answer:
            self.metering.model_answer.stop_delivering()  # An estimate leaves out any later output.
        if self._claim and not self.status:  # A retry is owed the answer, however long that takes.
            return
        is_overdue = now - self._hung_up_at > self._context.policy.timeouts.upstream
        is_stream = self._is_event_stream or (self._asked_for_stream and not self.status)
        self._is_abandoned |= is_stream or is_overdue

    # Settling

    def _settle_holds(self, ending: Ending) -> Flow[None]:
        """Keeps or gives back what the quotas, guards and costs hold, going by the application's answer."""
        status, codes = self.status, self._answer.codes()
        succeeded = status < 400 and not self._answer.says_not_run
        if self.metering is None:
            return self._reservation.settle(Outcome(succeeded, status, codes))
        if not succeeded:
            ending = Ending.FAILED
        elif self._is_abandoned and ending is not Ending.STALLED:
            ending = Ending.CALLER_LEFT
        outcome = self.metering.outcome(ending, succeeded, status, codes)
        return self._reservation.settle(outcome, has_ended=self.ended and status != 101)

    def _settle_claim(self) -> Flow[None]:
        """Stores the answer for retries. If the application did no work, it frees the idempotency key."""
        claim, body, answer = self._claim, self._body, self._answer
        assert claim and body
        was_rejected_unread = not body.whole and 400 <= answer.status < 500
        if answer.declines or answer.says_not_run or was_rejected_unread:
            return (yield from self._release_claim(may_have_run=False))
        if not body.whole and not self.refusal:
            # The application did its work without the rest of the body, but the fingerprint needs it all.
            self._is_draining = True
            with suppress(Refusal):
                yield from body.drain()
        copy = self._copy
        self._claim = self._copy = None
        reservation, now = self._reservation, self._context.now()
        yield from finish_claim(
            claim, answer.status, answer.lines, copy, body.whole, reservation, self._background, now
        )

    def _release_claim(self, may_have_run: bool) -> Flow[None]:
        claim, self._claim = self._claim, None
        if claim and claim.lease:
            change = claim.release(self._context.now(), bool(self._body and self._body.whole), may_have_run)
            yield from self._reservation.apply([change], [claim.lease])

    def _settle_without_answer(self, outcome: Outcome) -> Flow[None]:
        """Settles the holds, the claim and the slots. `outcome.succeeded` means the work may have run."""
        if self._reservation.holds:
            yield from self._reservation.settle(outcome)
        yield from self._release_claim(may_have_run=outcome.succeeded)
        yield from self._reservation.free_slots()

    def not_run(self, refusal: Refusal | None = None) -> Flow[None]:
        """Settles a request on which the application did no work.

        A quota or a failure guard may count our `refusal` as it would count the application's rejection.
        Nothing counts a refusal that only says that too little is left: a 429, or a low balance.
        """
        if refusal is None or CAUSES[refusal.cause].status == 429 or isinstance(refusal, OutOfCredits):
            return self._settle_without_answer(Outcome(succeeded=False))
        codes = self._context.policy.dialect.codes_of(refusal.cause)
        return self._settle_without_answer(Outcome(False, CAUSES[refusal.cause].status, codes))

    def _settle_as_lost(self) -> Flow[None]:
        """Settles a request on which the application may have done its work, but gave no whole answer."""
        if not (self.metering and self._reservation.holds):
            return self._settle_without_answer(Outcome(succeeded=True))
        if self.status >= 400:
            ending = Ending.FAILED
        elif self._is_abandoned and (self._asked_for_stream or self.status):
            ending = Ending.CALLER_LEFT
        else:
            ending = self._ending_when_cut_off()
        return self._settle_without_answer(self.metering.outcome(ending, succeeded=True, status=0, codes=()))

    def _ending_when_cut_off(self) -> Ending:
        if self.status == 101:  # Every WebSocket ends this way.
            return Ending.WHOLE
        return Ending.BROKEN if self.status and self._answer.bytes_seen else Ending.FAILED

    def break_off(self, has_timed_out: bool = False) -> Flow[None]:
        """Settles a request whose answer has begun and will not go on."""
        if self.status and self._reservation.holds:
            yield from self._settle_holds(Ending.STALLED if has_timed_out else self._ending_when_cut_off())
        # If the caller left, or the answer could not have been stored anyway, the request is recorded as
        # finished with no answer to replay. Otherwise a retry learns that the outcome is unknown.
        if self.status and self._claim and (self._is_abandoned or not self._copy):
            self._drop_copy()
            yield from self._settle_claim()
        yield from self._settle_as_lost()  # This settles whatever is still held.

    def interrupt(self, refusal: Refusal | None) -> Flow[Answer]:
        """Settles a request that has no whole answer, and returns the answer to send in its place.

        With no `refusal`, the application failed.
        """
        refusal = self.refusal or refusal  # A refusal of the body may be why the application failed.
        if self.status:  # The answer had begun.
            has_timed_out = refusal is not None and refusal.cause == "upstream_timeout"
            yield from self.break_off(has_timed_out)
        elif isinstance(refusal, OutcomeLost):
            yield from self._settle_as_lost()
        elif refusal:
            yield from self.not_run(refusal)
        elif self._is_abandoned and self._asked_for_stream:  # The application stopped as it was told to.
            yield from self._settle_as_lost()
        else:
            yield from self._record_our_500()
        self.ended = True
        if self._hung_up_at and self.status and refusal is None:  # The hang-up stopped the application.
            refusal = CallerGone("application_error")
        answer = self._context.refuse(refusal or Refusal("application_error"))
        if self._mcp_call_id is None:
            return answer
        return as_failed_call(answer, self._mcp_call_id, self._context)

    def _record_our_500(self) -> Flow[None]:
        """A crash counts as the application's own answer, so a retry gets the same 500."""
        dialect = self._context.policy.dialect
        self.begin(500, [(b"content-type", dialect.content_type)])
        yield from self.record(dialect.error_body("application_error", (), 500), last=True)

    def close(self) -> None:
        """Frees memory and files. It never waits, so the background settles whatever is still held."""
        if self._body:
            self._body.close()
        if self._retried:
            self._retried.end_replay()
        self._drop_copy()
        if self._claim or self._reservation.holds or self._reservation.slots:
            self._reservation.leave_to_background()
            self._is_draining = True  # An application that is still running gets no more of the body.
            may_have_run = self.has_called_application and not self.refusal
            settling = self._settle_as_lost() if may_have_run else self.not_run()
            for _ in settling:  # This runs the flow to its end.
                raise AssertionError("Nothing is yielded once the store is left to the background.")
        # Each of these leads back to this exchange, and only the garbage collector could free such a circle.
        self._body = self._checked = None
        self.ended = True
