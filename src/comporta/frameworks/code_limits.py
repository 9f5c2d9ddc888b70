"""Limits that are written beside a view.

Such a limit is decided after the middleware has admitted the request. Its result is added to the request's
verdict, so the answer's headers show it together with the policy's limits.
"""

import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from io import BytesIO
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar

from comporta.bodies import BodyRefused
from comporta.engine.admission import Admission
from comporta.engine.exchange.exchange import Exchange
from comporta.engine.exchange.metering import Metering, checked_amount
from comporta.engine.exchange.whole_body import read_fields
from comporta.engine.limits.decisions import Background
from comporta.engine.limits.reservations import Reservation
from comporta.engine.limits.route_rules import RouteRules, rides_out, rules_for
from comporta.engine.limits.verdicts import Verdict, never_fitting
from comporta.engine.request import Refusal, refusal_of_body
from comporta.engine.subjects import for_method, own_subject, path_value, subject_with, value_of
from comporta.errors import StoreUnavailable
from comporta.gate import Gate
from comporta.policy import Policy, values
from comporta.policy.limits import NAMED_LIMIT_SETTINGS, RESERVED_NAMES, Limit, Per, read_limit
from comporta.policy.routes.route import Route
from comporta.policy.table import Table
from comporta.stores.base import PING
from comporta.stores.flows import Call, Flow
from comporta.stores.stored_names import digest_of

R = TypeVar("R")

_LIMITS_MET = "comporta.limits_met"  # Under this key, the scope or the environ counts the limits met so far.


class LimitSettings(TypedDict, total=False):
    """The settings of a limit in the policy, and also `cost`, `name` and `shared`."""

    algorithm: str
    burst: int | Mapping[str, int]
    shadow: bool
    concurrency: int | Mapping[str, int]
    per: Per | Sequence[Per]
    counts: int | Sequence[int]
    clear_on: int | Sequence[int]
    lock_for: str
    unit: str
    cost: int | Callable[[Any], object]
    name: str  # Headers and metrics show the limit under this name.
    shared: str  # Views whose limits have the same text here share one count.


class Framework(NamedTuple, Generic[R]):
    """How to read one framework's request."""

    path_parameters: Callable[[R], Mapping[str, object]]
    body: Callable[[R], Any]  # It returns the content type and the bytes. It may be async.


class View(NamedTuple):
    identity: str  # This text is the same in every worker, and no other view has it.
    label: str  # This short name appears in headers and messages.
    in_group: bool = False  # The limit was put on a router, a blueprint or a base class.


class CodeLimit(Generic[R]):
    """One `limit(...)` in the application's code."""

    # Whether this process has any limit that the view's answer settles: a limit with `concurrency`, `counts`,
    # `lock_for` or `unit`.
    any_awaits_outcome = False

    def __init__(
        self, framework: Framework[R], rate: str | Mapping[str, str] | None, settings: LimitSettings
    ) -> None:
        given = {**settings} if rate is None else {"limit": rate, **settings}
        table = self._table = Table(given, "limit()", f"{NAMED_LIMIT_SETTINGS} cost name shared")
        self._framework = framework
        self._shared = table.get("shared", _own_name, None)
        self._name = table.get("name", _own_name, self._shared)
        self._cost = table.get("cost", _cost, None)

        limit = read_limit(table, "", "route_limit")
        # The sandbox's values are read too, so that a mistake in them is found now and not in a request.
        read_limit(table.as_sandbox(divide_by=1), "", "route_limit")
        # `limit.statuses` is set by `counts` or `lock_for`: the limit counts answers with those statuses.
        if limit.is_concurrency or limit.statuses:
            table.refuse(
                "cost", "cannot go with `concurrency`, `counts` or `lock_for`, which count requests."
            )
        if isinstance(self._cost, int) and self._cost > limit.capacity:
            table.fail("cost", f"can never fit in {limit}.")
        if limit.is_concurrency or limit.statuses or limit.unit:
            CodeLimit.any_awaits_outcome = True

        # Each entry of `per` is a function of the request, or a text such as "user" or "body.email".
        self._per = limit.per or ()
        texts = [per for per in self._per if isinstance(per, str)]
        self._fields = tuple(per.removeprefix("body.") for per in texts if per.startswith("body."))
        self.needs_credentials = "user" in texts or "api_key" in texts
        # Whether enforcing runs the application's code: its own functions, or its framework's body reader.
        self.calls_application = any(map(callable, (*self._per, self._cost))) or bool(self._fields)
        self._limit_for = lru_cache(4096)(self._compile_for)

    def _compile_for(self, view: View, ordinal: int, divide_by: int | None, shadow: bool) -> Limit:
        """The limit as it applies to one view. `ordinal` is 2 for the view's second limit, and so on.

        `divide_by` is None unless the caller is in the sandbox. `shadow` is the policy's own setting.
        """
        # Limits with the same `place` share one count.
        place = f"shared {self._shared}" if self._shared else f"{view.identity} {ordinal}"
        # This is the name of a limit that was given none. It must be safe to put in a header.
        label = "view." + re.sub(r"[^A-Za-z0-9_.-]", "_", view.label)[:50]
        if ordinal > 1:
            label += f".{ordinal}"
        table = Table(self._table.values, self._table.setting, None, divide_by, shadow)
        unnamed = read_limit(table, self._shared or "", "route_limit", f"code.{digest_of(place)}.")
        # The counter is named after `place` and not after `name`, so that renaming a limit keeps its count.
        named = replace(unnamed, name=self._name or label)
        named.counter = unnamed.counter
        return named

    def enforce(
        self, admission: Admission, gate: Gate, carrier: MutableMapping[str, Any], view: View, request: R
    ) -> Flow[bool]:
        """Counts this request against the limit, just before its view runs.

        Returns False if the view must not run. The edge then sends the refusal in place of any answer.
        `carrier` is the ASGI scope or the WSGI environ, and `request` is the framework's own.
        """
        # An exempt route skips the policy's checks, but a limit beside its view still applies.
        if admission.rules is None and admission.route.exempt:
            admission.rules = _rules_of_exempt(admission.policy, admission.route)
            admission.verdict = Verdict(True, admission.now(), [], ())  # It allows, and has no limits yet.
        if admission.rules is None or admission.verdict is None:  # The request is a CORS preflight.
            return True
        if self.needs_credentials:
            self._check_that_it_can_apply(admission, gate, view)

        # A view may have several limits, and each needs a counter of its own. So they are numbered in
        # the order in which the request meets them.
        ordinal = carrier[_LIMITS_MET] = carrier.get(_LIMITS_MET, 0) + 1
        in_sandbox = admission.principal is not None and admission.principal.caller.sandbox
        divide_by = admission.policy.divide_by if in_sandbox else None
        limit = self._limit_for(view, ordinal, divide_by, admission.policy.shadow)
        limit = for_method(limit, admission.request.method)
        if admission.reservation is None:
            admission.reservation = Reservation(admission.verdict, _background_of(gate), admission.now)
        try:
            try:
                yield from self._take(limit, admission, gate, request)
            except StoreUnavailable as error:  # Try once more in this worker's memory, if that is allowed.
                if not _switch_to_memory(admission, gate, error):
                    raise
                yield from self._take(limit, admission, gate, request)
            return True
        except Refusal as error:
            refusal = error.with_traceback(None)  # A traceback would keep these frames alive.
        except BodyRefused as error:
            refusal = refusal_of_body(error)
        except StoreUnavailable:
            # The background gives back what the request holds, so the 503 need not wait for the store again.
            admission.reservation.leave_to_background()
            refusal = Refusal("store_unavailable")
        _exchange_of(admission, gate).refusal = refusal
        return False

    def _check_that_it_can_apply(self, admission: Admission, gate: Gate, view: View) -> None:
        """Rejects a limit per user or per API key if callers have no such thing. It would limit nobody.

        One request with no caller is no such mistake. Its route may also serve callers that are identified.
        """
        policy, principal = admission.policy, admission.principal
        if admission.route.public:
            # A limit on a group of views may be meant for the views in it that are not public.
            may_apply_elsewhere = view.in_group and not policy.routes.all_public
            if not may_apply_elsewhere:
                problem = f"the route of {view.label} is public, so its callers have no user and no API key."
                self._table.fail("per", f'{problem} Use "origin", or a function of the request.')
        elif "user" in self._per and not (gate.has_identify or (policy.jwt and policy.jwt.user)):
            self._table.fail("per", "no caller has a user. Name one with `identify` or jwt.user.")
        elif "api_key" in self._per and gate.has_identify and principal and not principal.caller.api_key_id:
            self._table.fail("per", 'callers that `identify` names have no API key. Use "account" or "user".')

    def _take(self, limit: Limit, admission: Admission, gate: Gate, request: R) -> Flow[None]:
        """Takes this request's cost from the limit, or raises a refusal."""
        rules, reservation = admission.rules, admission.reservation
        assert rules and reservation
        # On an exempt route, this may be the worker's first trip, which must fetch the store's clock.
        # That is skipped during an outage, when the fallback stands in for the housekeeper.
        if not gate.store.ready and _background_of(gate) is gate.housekeeper:
            yield PING

        # The count is the caller's own, unless `per` says whose it is.
        subject: str | None = own_subject(rules, admission.principal, admission.origin)
        if self._per:
            per_values = yield from self._values_of_per(limit, admission, request)
            subject = subject_with(limit, per_values, admission, subject or "")
        if subject is None:  # The limit does not apply to this request.
            if limit.unit:  # The view may still call `charge` with its unit.
                _metering_of(admission, gate).reserved.setdefault(limit.unit, 0)
            return

        cost = self._cost or 1
        if callable(cost):
            cost = max(checked_amount((yield Call(partial(cost, request)))), 1)
        if limit.unit:  # A request reserves one amount of each unit. An amount that was set earlier stays.
            reserved = _metering_of(admission, gate).reserved
            cost = reserved[limit.unit] = reserved.get(limit.unit) or cost
        if refusal := never_fitting(limit, cost):
            raise refusal

        # The empty mapping resizes none of the request's holds. The list adds this limit to the reservation.
        verdict = yield from reservation.resize({}, [(rules.meter(limit, cost, admission.now()), subject)])
        if not verdict.allowed:
            raise verdict.refusal()
        if reservation.holds or reservation.slots:
            _exchange_of(admission, gate)  # The exchange settles them when the view has answered.
        if limit.shadow:  # A shadow limit only reports what it would have refused.
            gate.hooks.report_shadows(admission, verdict)

    def _values_of_per(self, limit: Limit, admission: Admission, request: R) -> Flow[list[str | None]]:
        """What this request has for each entry of `per`, or None where it has nothing."""
        fields: Mapping[str, object] = {}
        if self._fields:
            content_type, body = yield Call(partial(self._framework.body, request))
            fields = yield from read_fields(BytesIO(body), content_type, self._fields, admission, None)
        per_values: list[str | None] = []
        for per in self._per:
            if callable(per):
                value = yield Call(partial(per, request))
                per_values.append(None if value is None else str(value))
            elif per.startswith("path."):
                name, parameters = per.removeprefix("path."), self._framework.path_parameters(request)
                if name not in parameters:
                    self._table.fail("per", f"the view's path has no parameter {name!r}.")
                per_values.append(path_value(limit, str(parameters[name])))
            else:
                per_values.append(value_of(limit, per, admission, fields))
        return per_values


@lru_cache(256)
def _rules_of_exempt(policy: Policy, route: Route) -> RouteRules:
    return rules_for(policy, route, None)


def _cost(value: Any) -> int | Callable[[Any], object]:
    return value if callable(value) else values.whole()(value)


def _own_name(value: object) -> str:
    if (name := values.name(value)) in RESERVED_NAMES:
        raise ValueError("this name is reserved. Choose another.")
    return name


def _background_of(gate: Gate) -> Background:
    """The housekeeper, or the fallback during an outage in which limits are counted in memory."""
    return gate.fallback if gate.fallback and gate.fallback.since is not None else gate.housekeeper


def _switch_to_memory(admission: Admission, gate: Gate, error: StoreUnavailable) -> bool:
    """Begins an outage if the policy allows local counts. Returns whether this request can go on locally.

    A request that already holds something in the store cannot go on.
    """
    if not (gate.fallback and rides_out(admission.policy, admission.route)):
        return False
    # The outage ends when the store can answer for this origin again.
    gate.fallback.begin(error, [admission.origin.subject])
    if admission.exchange or not admission.reservation:
        return False
    admission.reservation = Reservation(admission.reservation.verdict, gate.fallback, admission.now)
    return True


def _exchange_of(admission: Admission, gate: Gate) -> Exchange:
    """The request's exchange. If it has none, one is started, and the edge finds it when the view answers."""
    if admission.exchange:
        return admission.exchange
    exchange = admission.start_exchange(_background_of(gate), gate.spool, gate.hooks)
    exchange.has_called_application = True
    return exchange


def _metering_of(admission: Admission, gate: Gate) -> Metering:
    return _exchange_of(admission, gate).start_metering()
