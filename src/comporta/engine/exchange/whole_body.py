"""Checks a body that has arrived whole, and finds what it means for the request: its case and its cost."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import BinaryIO

from comporta import bodies, vendors
from comporta.bodies import BodyRules, Spool
from comporta.bodies.byte_range import ByteRange
from comporta.engine.choosing import rules_by_value
from comporta.engine.context import Context
from comporta.engine.exchange.declared_body import content_encoding, max_json
from comporta.engine.exchange.mcp_calls import CallId, id_of_call, is_from_mcp_client, may_name_a_prompt
from comporta.engine.exchange.reserving import BodyFacts, reservation_for
from comporta.engine.limits.route_rules import Demand, RouteRules
from comporta.engine.request import Refusal, Request
from comporta.policy.routes.cases import Chooser
from comporta.stores.flows import Blocking, Flow

# A body of up to these sizes is checked on the event loop, because waking a thread would take longer.
_INLINE = 4096
_INLINE_JSON = 32 * 1024


class WholeBody:
    """Reading the body takes nothing from the store, so it may come before the decision or after it."""

    mcp_call_id: CallId | None = None  # If it is set, a refusal is answered as that call's error.
    # `check` sets these two, if the rules depend on the body.
    facts: BodyFacts
    reserved: dict[str, int]  # the amount to reserve in each unit

    def __init__(self, context: Context, rules: RouteRules, file: BinaryIO, size: int) -> None:
        self.rules = rules  # `check` replaces them with the rules of the body's case.
        self._context, self._request = context, context.request
        self._body, self._size = ByteRange(file, 0, size), size
        self._content_type = context.request.content_type

    def check(self, spool: Spool) -> Flow[None]:
        """Raises a Refusal or BodyRefused if the body breaks a rule."""
        rules, request = self.rules, self._request
        must_inspect = needs_inspection(rules, request)
        if must_inspect:  # A small compressed body may unpack to a large one.
            is_quick = self._size <= _INLINE and not is_packed(rules, request)
        else:  # With no fields to find, nothing is parsed.
            is_quick = not rules.fields or _is_quick_to_parse(self._size, self._content_type, request)
        if is_quick:
            self._check(spool, must_inspect)
        else:
            yield Blocking(partial(self._check, spool, must_inspect), owner=self._context.owner)

    def _check(self, spool: Spool, must_inspect: bool) -> None:
        batch_size = self._inspect(spool) if must_inspect else None
        if not self.rules.resizes:
            return
        if (cases := self.rules.route.cases) and cases.are_chosen_by_body:
            self._choose_case(cases.chooser)
        facts = self.facts = self._read_facts(batch_size or 0)
        self.reserved = {cost.unit: reservation_for(cost, facts) for cost in self.rules.route.costs}

    def cost_of(self, demand: Demand) -> int:
        """What the request takes from the demand's limit, now that `check` has read its body."""
        size = self.facts.items if demand.sized_by == "batch" else self.reserved.get(demand.sized_by or "")
        return size or demand.cost or 1  # It always holds at least 1, so that a spent allowance refuses it.

    def _inspect(self, spool: Spool) -> int | None:
        """Checks the body against its rules. Returns the number of items if it is a batch."""
        request, rules = self._request, self.rules.body
        assert rules
        if rules.zip and not self._size and request.method in ("GET", "HEAD", "OPTIONS", "DELETE"):
            rules = replace(rules, zip=None)  # A GET or the like with no body need not bring a ZIP.
        return bodies.inspect(
            self._body.file,
            rules,
            self._content_type,
            request.query,
            scratch=partial(spool.open, self._context.owner, None),  # It gives a temporary file if need be.
            content_encoding=content_encoding(request),
        )

    def _choose_case(self, chooser: Chooser) -> None:
        """Raises a Refusal if the caller cannot have the case at all."""
        if is_from_mcp_client(self._request):
            self.find_mcp_call_id()
        value = self._choice(chooser.name)
        # An MCP prompt may have a tool's name, but it must not be charged as that tool.
        # `_choice` also refuses a method that could be read in two ways.
        if value is not None and may_name_a_prompt(chooser) and self._choice("method") == "prompts/get":
            value = None

        rules = self.rules = rules_by_value(self.rules, value)
        self._context.require_scopes(rules.scopes)
        if rules.refusal:  # It is shared between requests, so a copy is raised.
            raise Refusal(rules.refusal.cause, None, **rules.refusal.figures)

    def find_mcp_call_id(self) -> None:
        self.mcp_call_id = id_of_call(self._body, self._content_type, max_json(self.rules.body))

    def _choice(self, field: str) -> str | None:
        request = self._request
        # A GET gives its fields in the query, as GraphQL and WebSocket clients do.
        if request.method in ("GET", "HEAD"):
            if self._size:  # Some applications would read this body, and others would ignore it.
                raise Refusal("unclear_case", field=field)
            return bodies.choice_in_query(request.query, field)
        most = max_json(self.rules.body)
        return bodies.choice_in_body(self._body, self._content_type, field, request.query, most)

    def _read_facts(self, batch_size: int) -> BodyFacts:
        """Reads the fields that the rules name. If a cost names a vendor, it reads the model request too."""
        rules, body, content_type = self.rules, self._body, self._content_type
        if not (rules.vendor_cost and (vendor := rules.vendor_cost.vendor)):
            return BodyFacts(self._size, batch_size, self._values_of(rules.fields), model_request=None)

        wanted = rules.fields
        # A bare file, such as an audio clip, has none of the vendor's fields, so they are not looked for.
        if vendors.is_upload(body, content_type):
            wanted = tuple(name for name in wanted if name not in vendor.fields)
        fields = self._values_of(wanted)
        may_ask = rules.vendor_cost.asks_for_usage  # Comporta may edit the body to ask for a stream's usage.
        path = self._request.path
        model_request = vendors.read_model_request(vendor, body, content_type, path, fields, may_ask)
        return BodyFacts(self._size, batch_size, fields, model_request)

    def _values_of(self, fields: tuple[str, ...]) -> Mapping[str, object]:
        if not fields:
            return {}
        most = max_json(self.rules.body)
        return bodies.field_values(self._body, self._content_type, fields, self._request.query, most)


def needs_inspection(rules: RouteRules, request: Request) -> bool:
    """Whether the rules about the body itself can be checked only once all of it has arrived."""
    body_rules = rules.body
    if body_rules is None:
        return False
    if body_rules.inspects:
        return True
    # In a multipart body, `max_body` bounds the contents of the parts, so they must be added up.
    declared, most = request.declared_length, body_rules.max_body
    fits_anyway = most is None or (declared is not None and declared <= most)
    return not fits_anyway and bodies.is_multipart(request.content_type)


def is_packed(rules: RouteRules, request: Request) -> bool:
    """Whether the body may be a ZIP or be compressed."""
    return bool((rules.body and rules.body.zip) or content_encoding(request))


def read_fields(
    file: BinaryIO, content_type: str, fields: tuple[str, ...], context: Context, rules: BodyRules | None
) -> Flow[Mapping[str, object]]:
    """Reads fields from a body that a framework has read already."""
    read = partial(bodies.field_values, file, content_type, fields, context.request.query, max_json(rules))
    if _is_quick_to_parse(file.seek(0, 2), content_type, context.request):
        return read()
    values: Mapping[str, object] = yield Blocking(read, owner=context.owner)
    return values


def _is_quick_to_parse(size: int, content_type: str, request: Request) -> bool:
    most_inline = _INLINE_JSON if content_type == "application/json" else _INLINE
    return size <= most_inline and len(request.query) <= _INLINE
