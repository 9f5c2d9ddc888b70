import pytest

from tests.faults.rig import Rig
from tests.faults.trial import Trial


@pytest.fixture(scope="session")
def sqlite_rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig"), None, workers=2) as running:
        yield running


@pytest.fixture
def trial(rig, record_property):
    return Trial(rig, record_property)


def pytest_terminal_summary(terminalreporter, config):
    reports = terminalreporter.stats.get("passed", []) if config.get_verbosity() > 0 else []
    rows = [(each.head_line, times) for each in reports if (times := dict(each.user_properties).get("times"))]
    if rows:
        terminalreporter.section("measured, in seconds")
        terminalreporter.line(f"{'first 503':>12}{'slowest 503':>12}{'recovery':>12}")
    for name, times in rows:
        cells = "".join(f"{'-' if each is None else f'{each:.2f}':>12}" for each in times)
        terminalreporter.line(f"{cells}  {name.removeprefix('test_')}")
