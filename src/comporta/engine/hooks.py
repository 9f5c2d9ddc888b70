"""Where metrics, logs and alerts listen. They are called in the request's path, so they must be quick."""

from collections.abc import Callable
from dataclasses import dataclass, field

from comporta.engine.context import Context
from comporta.engine.deciding.billed_use import BookLate
from comporta.engine.deciding.decisions import Decision
from comporta.engine.deciding.meters import Reading
from comporta.engine.identity.principals import Principal
from comporta.engine.origin.addresses import ProxyNotice
from comporta.engine.request import Refusal


@dataclass(slots=True)
class Hooks:
    # Steps 1 to 4 let a request through. Its body or its upstream may still bring a refusal.
    admitted: list[Callable[[Context], None]] = field(default_factory=list)
    refused: list[Callable[[Context, Refusal], None]] = field(default_factory=list)
    # It was admitted under limits counted in this worker's memory, since the store cannot answer.
    served_locally: list[Callable[[Context], None]] = field(default_factory=list)
    # A shadow limit would have refused.
    shadowed: list[Callable[[Context, Reading], None]] = field(default_factory=list)
    # The same in a plain call, which has no request.
    call_shadowed: list[Callable[[Reading], None]] = field(default_factory=list)
    # Units of a quota were kept. The number is the period's, with those that others held at the time.
    # The flag says that the cost was an estimate.
    quota_used: list[Callable[[Principal, Reading, int, bool], None]] = field(default_factory=list)
    # A proxy seems to stand in front of us, and the policy does not say so.
    proxy_noticed: list[Callable[[ProxyNotice], None]] = field(default_factory=list)
    # Books use under the policy that is in force by then, which may be a later one than the request's.
    book_late: BookLate | None = None

    def report_proxy(self, notice: ProxyNotice) -> None:
        for hook in self.proxy_noticed:
            hook(notice)

    def report_shadows(self, context: Context, decision: Decision) -> None:
        for reading in decision.readings if decision.allowed else ():
            for hook in self.shadowed if reading.wait else ():
                hook(context, reading)

    def report_use(self, principal: Principal, reading: Reading, used: int, estimated: bool = False) -> None:
        for hook in self.quota_used:
            hook(principal, reading, used, estimated)
