"""What one request turns out to cost in each unit.

The first of these that exists is the cost: what the application states, the answer's figure, an estimate.
"""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from enum import Enum, auto
from fractions import Fraction
from functools import cache
from math import ceil
from typing import TYPE_CHECKING

from msgspec import structs

from comporta.billing.records import StoredRecord, storable
from comporta.dialects.writing import Header
from comporta.engine.context import Context
from comporta.engine.correlation import request_id_of
from comporta.engine.exchange.reserving import BodyFacts
from comporta.engine.hooks import Hooks
from comporta.engine.limits.reservations import Outcome
from comporta.policy.costs import Cost
from comporta.policy.limits import Limit
from comporta.policy.routes.route import Route
from comporta.policy.values import MAX_COUNT
from comporta.responses.tally import MAX_COST, Figure
from comporta.runtime.forking import ProcessLock

if TYPE_CHECKING:
    from comporta.engine.exchange.answer_figures import AnswerFigures
    from comporta.vendors.model_request import ModelRequest
    from comporta.vendors.vendor import VendorTally

_log = logging.getLogger("comporta")
_is_a_figure = re.compile(r"[0-9]{1,13}(\.[0-9]{1,30})?").fullmatch
_charging = ProcessLock()  # A view or an action may charge from several threads at once.


class Ending(Enum):
    """How an answer ended. That decides the cost if the answer has no figure."""

    WHOLE = auto()  # A success arrived to its last byte.
    CALLER_LEFT = auto()
    BROKEN = auto()  # The application crashed in the middle of a success.
    STALLED = auto()  # The upstream timed out in the middle of a success.
    FAILED = auto()  # The status was an error, or there was no answer at all.


def exact_amount(amount: object) -> int | Fraction:
    if isinstance(amount, bool) or not isinstance(amount, int | float) or not 0 <= amount <= MAX_COUNT:
        raise ValueError(f"A cost must be a number from 0 to {MAX_COUNT}, not {amount!r}.")
    # A float is taken as it is written, so that ten charges of 0.1 make exactly 1.
    return amount if isinstance(amount, int) else Fraction(str(amount))


def checked_amount(amount: object) -> int:
    return ceil(exact_amount(amount))


def name_with_case(route: Route) -> str:
    """What an operator's messages call a route, such as "POST /chat (case big*)"."""
    return f"{route.name} (case {route.case.name})" if route.case else route.name


class Metering:
    model_request: "ModelRequest | None" = None  # what the request asks of a model, if a cost names a vendor
    fields: Mapping[str, object] = {}  # the values that the rules have read from the request's body
    answer_figures: "AnswerFigures | None" = None  # It reads the answer's body, if a cost comes from there.

    def __init__(self, context: Context, hooks: Hooks) -> None:
        assert context.rules
        self._context, self._route, self._hooks = context, context.rules.route, hooks
        self.reserved = {cost.unit: cost.amount for cost in self._route.costs}
        # Each of these four has an amount for each unit.
        self._stated: dict[str, int | Fraction] = {}  # what `charge` or Comporta-Cost has stated
        self._in_headers: dict[str, int] = {}  # the amount in the header that the policy's cost names
        self._charged_for_messages: dict[str, int] = {}  # what a WebSocket's messages have cost so far
        self._settled: dict[str, Figure] = {}  # what the latest outcome cost
        self._estimated: list[str] = []  # the units whose cost in `_settled` is an estimate
        self._charged_at = context.verdict.at if context.verdict else context.now()

    def note_body(self, facts: BodyFacts, reserved: Mapping[str, int]) -> None:
        self.model_request, self.fields = facts.model_request, facts.fields
        self.reserved.update(reserved)

    @property
    def model_answer(self) -> "VendorTally | None":
        return self.answer_figures.model_answer if self.answer_figures else None

    def charge(self, unit: str, amount: int | Fraction) -> None:
        with _charging:
            self._stated[unit] = min(self._stated.get(unit, 0) + amount, MAX_COUNT)

    def begin(self, status: int, headers: Mapping[bytes, bytes], lines: Iterable[Header]) -> None:
        """Reads the costs in the answer's head. `lines` keeps repeated headers, and `headers` does not."""
        if b"comporta-cost" in headers:
            self._read_stated(b",".join(value for name, value in lines if name.lower() == b"comporta-cost"))
        for cost in self._route.costs:
            if cost.header:
                text = headers.get(cost.header.lower().encode(), b"").decode("latin-1").strip()
                if text and (amount := self._amount_in(text, cost.header)) is not None:
                    self._in_headers[cost.unit] = amount
            elif (cost.vendor or cost.paths) and self.answer_figures is None:
                self.answer_figures = _figures_class()(self._route.costs, self.model_request, status, headers)

    def _read_stated(self, header: bytes) -> None:
        """Reads a Comporta-Cost header, such as `tokens=142, images=2`."""
        for entry in filter(str.strip, header.decode("latin-1").split(",")):
            unit, _, text = map(str.strip, entry.partition("="))
            if unit not in self.reserved:
                self._log(f"Comporta-Cost names {unit[:64]!r}, in which the route has no cost.")
            elif (amount := self._amount_in(text, "Comporta-Cost")) is not None:
                self._stated[unit] = amount

    def _amount_in(self, text: str, header: str) -> int | None:
        if _is_a_figure(text) and float(text) <= MAX_COUNT:
            return ceil(float(text))
        self._log(f"{header} gives {text[:40]!r}, which is not a number from 0 to {MAX_COUNT}.")
        return None

    def _log(self, problem: str) -> None:
        _log.warning("A cost on %s is ignored. %s", name_with_case(self._route), problem)

    def outcome(self, ending: Ending, succeeded: bool, status: int, codes: Collection[str]) -> Outcome:
        """Works out the cost in each unit. Call it once, when there will be no more of the answer."""
        self._settled, self._estimated = {}, []
        for cost in self._route.costs:
            figure = self._reported(cost, ending)
            if figure is None:
                self._settled[cost.unit] = estimate = self._priced(cost, self._estimate(cost, ending))
                if estimate.total and cost.is_a_guess:  # A fixed price is not marked as an estimate.
                    self._note_estimate(cost)
                    # The policy says where the figure should be, and a whole answer lacked it.
                    if ending is Ending.WHOLE and cost.settle:
                        self._note_answer(cost, had_figure=False)
            else:
                self._settled[cost.unit] = figure
                self._note_answer(cost, had_figure=True)
        for unit, reserved in self.reserved.items():
            if unit not in self._settled:  # Only a limit that is written beside a view counts this unit.
                self._settled[unit] = self._stated_in(unit) or Figure(reserved if _is_paid(ending) else 0)

        costs = {unit: figure.total for unit, figure in self._settled.items()}
        return Outcome(succeeded, status, codes, costs, self._estimated, self._record_of)

    def _stated_in(self, unit: str) -> Figure | None:
        """What the application has stated, less what a WebSocket's messages have been charged already."""
        if unit not in self._stated:
            return None
        return Figure(max(ceil(self._stated[unit]) - self._charged_for_messages.get(unit, 0), 0))

    def _reported(self, cost: Cost, ending: Ending) -> Figure | None:
        """The cost that the application stated, or else the one in the answer's headers or body."""
        if cost.unit in self._stated:
            return self._stated_in(cost.unit)
        if cost.unit in self._in_headers:
            return Figure(self._in_headers[cost.unit])
        if self.answer_figures is None or not (cost.vendor or cost.paths):
            return None
        figure, problem = self.answer_figures.figure(cost, is_whole=ending is Ending.WHOLE)
        if problem:
            self._log(problem)
        return figure and self._priced(cost, figure)

    def _priced(self, cost: Cost, tokens: Figure) -> Figure:
        """A model's figure, with its total turned from tokens into the cost's unit by the cost's weights."""
        if cost.weights is None or not tokens.total:
            return tokens
        input_tokens = tokens.input
        if input_tokens is None:  # The answer gave only a total, so the share of its input is an estimate.
            input_tokens = min(self.model_request.input_tokens if self.model_request else 0, tokens.total)
            self._note_estimate(cost)
        output = tokens.total - input_tokens
        price = cost.weights.price(input_tokens, output, tokens.cached or 0, tokens.cache_write or 0)
        return structs.replace(tokens, total=min(price, MAX_COST))

    def _estimate(self, cost: Cost, ending: Ending) -> Figure:
        """The cost of an answer with no figure: a model's estimated tokens, or else what was reserved."""
        if ending is Ending.FAILED:
            return Figure(0)
        if cost.vendor:
            input_tokens = self.model_request.input_tokens if self.model_request else 0
            if self.answer_figures is None:  # The caller left before the answer began.
                return Figure(input_tokens, input_tokens, output=0)
            return self.answer_figures.estimate(
                input_tokens, ending is Ending.WHOLE, ending is Ending.CALLER_LEFT
            )
        # A WebSocket that has paid for its messages does not pay the reservation as well.
        is_paid = _is_paid(ending) and cost.unit not in self._charged_for_messages
        return Figure(self.reserved[cost.unit] if is_paid else 0)

    def _note_estimate(self, cost: Cost) -> None:
        if cost.unit not in self._estimated:
            self._estimated.append(cost.unit)
            for hook in self._hooks.estimated:
                hook(self._route, cost.unit)

    def _note_answer(self, cost: Cost, had_figure: bool) -> None:
        for hook in self._hooks.answered:
            hook(self._route, cost, had_figure)

    def read_message(self, piece: bytes, is_last: bool) -> bool:
        """Takes a piece of a WebSocket's message. True if the message has ended, and has a figure."""
        assert self.answer_figures
        figures = self.answer_figures.read_message(piece, is_last)
        if is_last:
            # A cost that the application states replaces the messages' figures in that unit.
            costs = [cost for cost in self._route.costs if cost.unit not in self._stated]
            self._estimated = []
            self._settled = {
                cost.unit: self._priced(cost, figures[cost.unit]) for cost in costs if cost.unit in figures
            }
        return is_last and bool(self._settled)

    def outcome_of_message(self) -> Outcome:
        """The cost of the message that `read_message` has just read, in each unit that it reported."""
        self._charged_at = self._context.now()
        costs = {unit: figure.total for unit, figure in self._settled.items()}
        for unit, amount in costs.items():
            self._charged_for_messages[unit] = self._charged_for_messages.get(unit, 0) + amount
        return Outcome(True, 101, (), costs, self._estimated, self._record_of)

    def _record_of(self, quota: Limit, amount: int) -> StoredRecord:
        """The usage record of the latest outcome's charge to this quota."""
        context, figure = self._context, self._settled[quota.unit or ""]
        caller = context.principal.caller if context.principal else None
        return StoredRecord(
            at=round(self._charged_at, 3),
            kept_until=int(self._charged_at) + quota.keep_records,
            quota=quota.name,
            amount=amount,
            estimated=quota.unit in self._estimated,
            request_id=None if self._route.is_action else request_id_of(context.request).decode(),
            api_key_id=storable(caller.api_key_id) if caller else None,
            user=storable(caller.user) if caller else None,
            route=self._route.name,
            case=context.case,
            input=figure.input,
            cached=figure.cached,
            output=figure.output,
        )


@cache
def _figures_class() -> "type[AnswerFigures]":
    """The class is slow to load, and even repeating its import for each request would take a while."""
    from comporta.engine.exchange.answer_figures import AnswerFigures

    return AnswerFigures


def _is_paid(ending: Ending) -> bool:
    """Whether an answer with no figure costs what was reserved for it."""
    return ending in (Ending.WHOLE, Ending.CALLER_LEFT, Ending.BROKEN)
