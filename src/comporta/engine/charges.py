"""Steps 3 and 4: the request limits, the idempotency key and the quotas of one request."""

from collections.abc import Sequence
from contextlib import suppress

from comporta.engine.admission import Admission
from comporta.engine.claims import Claim, parse_key
from comporta.engine.intake import check_declared_body
from comporta.engine.meters import Bill, Meter, Quota, Slots
from comporta.engine.request import Refusal
from comporta.engine.settlement import Leases, giving_back
from comporta.engine.subjects import subject_of
from comporta.errors import StoreUnavailable
from comporta.flow import Flow
from comporta.operations import Advance, Change, Reply, undoing
from comporta.policy.limits import Limit

Charge = tuple[Limit, str, int]  # with its subject and its cost


class Charges:
    refusal: Refusal | None = None  # the request spends its limits, and then gets this
    claim: Claim | None = None
    leased: Sequence[Meter] = ()

    def __init__(self, admission: Admission, leases: Leases) -> None:
        self._admission, self._leases = admission, leases

    def take(self, now: float, with_origin: bool, had: Reply | None) -> Flow[bool]:
        """Take all of the charges or raise a Refusal. False if the caller has to be looked up again."""
        admission = self._admission
        policy, principal, route = admission.policy, admission.principal, admission.route
        limits = self._limits()
        try:
            self._check(limits)
        except Refusal as refusal:
            self.refusal, self.claim = refusal, None
            limits = [(limit, subject, 1) for limit, subject, _ in limits]
        claim, guard = self.claim, principal and principal.guard

        while True:
            bill = Bill(now, policy.timezone, policy.timeouts.lease)
            origin = bill.add(policy.origin.limit, admission.origin.subject, 1) if with_origin else None
            lead, shadows = len(bill.operations), False
            bill.zone = principal.zone if principal else bill.zone
            for limit, subject, cost in limits:
                if limit.shadow:
                    shadows = True
                else:
                    bill.add(limit, subject, cost)
            if principal and route.quotas:
                for name in route.quotas:
                    bill.add(quota := principal.quota(name), principal.subject, self._quota_cost(quota))
            shown = bill.meters[with_origin:]
            if claim:
                claim.add_to(bill)
            if guard:
                bill.operations.append(guard)
            if not bill.operations:
                break
            try:
                reply = yield from bill.decide(lead, had=had)
            except BaseException:
                self._give_back(bill, claim)
                raise
            if origin and not (origin.fits and shown):
                admission.judge_origin(origin, now)
            if guard and reply.seen[-1] != guard.ceiling:
                if reply.applied:  # the store has lost data since the account was read
                    yield Change(undoing(bill.operations[lead:]))
                admission.principal = None
                if origin:
                    admission.meters = [origin]
                return False
            if claim is None or claim.read(reply.seen, now):
                break
            with_origin = False

        self._bill, applied = bill, not bill.operations or reply.applied
        if bill.leased:
            self.leased = [meter for meter in bill.meters if meter.lease]
            shown = [meter for meter in shown if not isinstance(meter, Slots)]
            if origin and not shown:
                admission.meters = [origin]
        if shadows:
            try:
                shown = (yield from self._try_shadows(bill, limits, applied)) + shown
            except BaseException:
                self._give_back(bill, claim)
                raise
        if shown:
            admission.meters = shown
        if not applied:
            raise bill.refusal() or Refusal("store_unavailable")
        return True

    def _give_back(self, bill: Bill, claim: Claim | None) -> None:
        """After an outage or a cancellation, when the bill may have been applied all the same."""
        for change in giving_back(bill.meters, claim):
            self._leases.retry(change)

    def _limits(self) -> list[Charge]:
        admission = self._admission
        principal, route, limits = admission.principal, admission.route, []
        if principal:
            for limit in principal.limits:
                limits.append((limit, principal.subject, route.account_cost))
        for limit in route.limits[principal is not None and principal.caller.sandbox]:
            try:
                if subject := subject_of(limit, admission):
                    limits.append((limit, subject, route.cost))
            except Refusal as refusal:
                self.refusal = refusal
        return limits

    def _check(self, limits: list[Charge]) -> None:
        """Whatever the headers alone can refuse."""
        admission = self._admission
        principal, route, request = admission.principal, admission.route, admission.request
        if principal:
            if principal.suspended:
                raise Refusal("account_suspended")
            if route.scope and route.scope not in principal.caller.scopes:
                raise Refusal("insufficient_scope", scope=route.scope)
            if request.method in ("POST", "PATCH") and route.idempotency != "off":
                if (given := request.single(b"idempotency-key")) is not None:
                    self.claim = Claim(admission, principal.subject, parse_key(given))
                    admission.idempotency_key = given.strip()
                elif route.idempotency == "required":
                    raise Refusal("idempotency_key_required")
        if self.refusal:
            raise self.refusal
        if route.body or self.claim:
            check_declared_body(admission)
        if route.cost > 1 or route.account_cost > 1:
            _require_room([*limits, *self._costed_quotas(route.cost)])

    def _costed_quotas(self, cost: int) -> list[Charge]:
        principal = self._admission.principal
        quotas = [principal.quota(name) for name in self._admission.route.quotas] if principal else []
        return [(quota, principal.subject, cost) for quota in quotas if principal and not quota.counts]

    def _quota_cost(self, quota: Limit) -> int:
        if self.claim and self.claim.known:
            return 0
        if self.refusal:
            return int(
                not quota.counts.isdisjoint(self._admission.policy.dialect.codes_of(self.refusal.cause))
            )
        return 1 if quota.counts else self._admission.route.cost

    def _try_shadows(self, main: Bill, limits: list[Charge], applied: bool) -> Flow[list[Meter]]:
        """Count each as if it were enforced. Returns the account's own, which the headers must show."""
        shown = []
        for limit, subject, cost in limits:
            if limit.shadow:
                bill = Bill(main.now, main.zone, main.lease)
                meter = bill.add(limit, subject, min(cost, limit.capacity))
                with suppress(StoreUnavailable):
                    yield from bill.decide(peek=not applied)
                    shown += [meter] * (limit.name == "default")
                    if applied and meter.fits and meter.lease:
                        self.leased = [*self.leased, meter]
                    for hook in self._admission.hooks.shadowed if applied and not meter.fits else ():
                        hook(self._admission, meter)
        return shown

    def top_up(self, cost: int, now: float) -> Flow[list[Meter]]:
        """The batch has been counted: charge the rest of its cost. Returns the new leases."""
        admission, first = self._admission, self._bill
        own = admission.route.limits[bool(admission.principal and admission.principal.caller.sandbox)]
        costed = [(limit, subject, cost) for limit, subject, _ in self._limits() if limit in own]
        costed = [each for each in costed if each[0].algorithm != "concurrency"]
        costed += [] if self.claim and self.claim.known else self._costed_quotas(cost)
        _require_room(costed)
        if cost <= 1 or not costed:
            return []
        bill = Bill(now, first.zone, first.lease)  # the body may have taken longer than a window
        rest = [(limit, subject, cost - 1) for limit, subject, _ in costed]
        meters = {charge[0]: bill.add(*charge) for charge in rest if not charge[0].shadow}
        for meter in bill.meters:
            if isinstance(meter, Quota):
                meter.sibling_cost = 1
        try:
            applied = not meters or (yield from bill.decide()).applied
            yield from self._try_shadows(bill, rest, applied)
        except BaseException:
            self._give_back(bill, None)
            raise
        if applied:
            for shown in admission.meters:
                if shown.limit in meters:
                    shown.remaining = meters[shown.limit].remaining
                    if isinstance(shown, Quota):
                        shown.sibling_cost = cost - 1
            return [meter for meter in bill.meters if meter.lease]
        yield from self._undo_request_limits()
        raise bill.refusal() or Refusal("store_unavailable")

    def _undo_request_limits(self) -> Flow[None]:
        """Our 429 spends nothing. What is leased goes back when the request settles."""
        bill, undo = self._bill, []
        ends = [meter.place for meter in bill.meters[1:]] + [len(bill.operations)]
        for meter, end in zip(bill.meters, ends, strict=True):
            if not meter.lease and meter.limit.name != "origin":
                undo += undoing(
                    [each for each in bill.operations[meter.place : end] if isinstance(each, Advance)]
                )
                meter.remaining += meter.cost
        if undo:
            yield Change(undo)


def _require_room(charges: list[Charge]) -> None:
    for limit, _, cost in charges:
        if cost > limit.capacity and not limit.shadow and limit.algorithm != "concurrency":
            raise Refusal("cost_never_fits", cost=cost, name=limit.name, limit=limit.capacity)
