"""Reading a cost out of a response as it passes, in flat memory and with no I/O."""

from comporta.bodies.costs.reader import CostReader

__all__ = ["CostReader"]
