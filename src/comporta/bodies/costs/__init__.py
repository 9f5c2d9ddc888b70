"""Reading a cost out of a response as it passes, in flat memory and with no I/O."""

from comporta.bodies.costs.reader import CostReader
from comporta.bodies.costs.sources import MAX_COST

__all__ = ["MAX_COST", "CostReader"]
