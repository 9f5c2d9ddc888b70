import re
import subprocess
from pathlib import Path

import pytest

from comporta.monitoring.prometheus import exposition
from comporta.testing import MemoryGate
from tests.monitoring.support import admit
from tests.support.processes import ROOT, program

RULES = ROOT / "deploy/prometheus-alerts.yml"


def promtool(*words, **options):
    done = subprocess.run([program("promtool"), *words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("verb", "file"), [("check", RULES), ("test", Path(__file__).with_name("alert_cases.yml"))]
)
def test_the_rules(verb, file):
    promtool(verb, "rules", file)


def test_the_rules_read_metrics_that_exist():
    gate = MemoryGate()
    admit(gate, None)
    gate.monitor.flush()
    metrics = exposition(gate.store, gate.policy).decode()
    promtool("check", "metrics", input=metrics)
    assert set(re.findall(r"(?<!:)comporta_\w+", RULES.read_text())) <= set(re.findall(r"(?m)^\w+", metrics))
