"""The name that `checks` and `inspection` import."""

from comporta.bodies.archives.counting import ArchiveCounter as Census
from comporta.bodies.archives.counting import Scratch

__all__ = ["Census", "Scratch"]
