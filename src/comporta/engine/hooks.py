"""Where metrics, logs and alerts listen. They are called in the request's path, so they must be quick."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from comporta.engine.admission import Admission
    from comporta.engine.meters import Meter, Quota
    from comporta.engine.principals import Principal
    from comporta.engine.request import Refusal


@dataclass(slots=True)
class Hooks:
    # Steps 1 to 4 let a request through. Its body or its upstream may still bring a refusal.
    admitted: list[Callable[[Admission], None]] = field(default_factory=list)
    refused: list[Callable[[Admission, Refusal], None]] = field(default_factory=list)
    # A shadow limit would have refused.
    shadowed: list[Callable[[Admission, Meter], None]] = field(default_factory=list)
    # A unit was kept. The number includes the units that others held when it was taken.
    quota_used: list[Callable[[Principal, Quota, int], None]] = field(default_factory=list)
