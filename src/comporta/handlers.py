"""What a handler can ask of the request that it serves."""

from typing import Any

from comporta.engine.admission import ADMISSION, Admission
from comporta.engine.metering import checked_amount
from comporta.engine.principals import Caller


def admission_of(request: Any) -> Admission:
    """Takes a framework's request, an ASGI scope or a WSGI environ."""
    carriers = (getattr(request, name, None) for name in ("scope", "environ"))
    admission: Admission | None = next((each for each in carriers if each is not None), request).get(
        ADMISSION
    )
    if admission is None:
        raise LookupError("This request did not pass through GateMiddleware.")
    return admission


def caller_of(request: Any) -> Caller:
    """Who made a request."""
    admission = admission_of(request)
    if admission.principal is None:
        kind = "public" if admission.route.public else "open to anonymous callers"
        raise LookupError(f"The route {admission.route.name!r} is {kind}, so this request has no caller.")
    return admission.principal.caller


def charge(request: Any, unit: str, amount: float) -> None:
    """State what a request costs. Calls add up, until its answer ends."""
    admission = admission_of(request)
    if admission.exchange is None or all(cost.unit != unit for cost in admission.route.costs):
        raise ValueError(f"The route {admission.route.name!r} has no cost in {unit!r}. State `costs.{unit}`.")
    admission.exchange.charge(unit, checked_amount(amount))
