"""docs/python.md lists the public names, no more and no fewer."""

import re
from collections import defaultdict
from importlib import import_module
from operator import attrgetter

from comporta import Gate
from comporta.testing import MemoryGate
from tests.support.processes import ROOT

MODULES, GATE, _ = re.split("## `Gate`|## Errors", (ROOT / "docs/python.md").read_text())
# Its `__all__` also serves the engine, so only a part of it is public.
PARTLY_PUBLIC = "comporta.bodies"
FOR_THE_EDGES = {"follow", "identifying", "principal", "takes_api_keys"}


def rows(text):
    """The names in code of each cell, for each row of a table that starts with one."""
    lines = re.findall(r"^\| (`.*)", text, re.MULTILINE)
    return [[re.findall(r"`([\w.]+)`", cell) for cell in line.split("|")] for line in lines]


def test_each_module_exports_what_is_listed():
    listed = defaultdict(set)
    for modules, names, *_ in rows(MODULES):
        for module in modules:
            listed[module].update(names)
    exported = {module: set(import_module(module).__all__) for module in listed}
    assert listed.pop(PARTLY_PUBLIC) <= exported.pop(PARTLY_PUBLIC)
    assert listed == exported


def test_the_gate_has_what_is_listed_and_no_other_method():
    listed = {name for members, *_ in rows(GATE) for name in members}
    with MemoryGate() as gate:
        assert all(attrgetter(name)(gate) is not None for name in listed)
    methods = {name for name in vars(Gate) if not name.startswith("_")}
    assert methods - listed == FOR_THE_EDGES | {"from_file"}
