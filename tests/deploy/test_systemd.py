"""The unit in deploy/, as systemd reads it."""

import re
import shlex
import subprocess
import sys

import pytest

from comporta import Policy
from comporta.cli.arguments import build_parser
from tests.support.processes import ROOT, program

UNIT = (ROOT / "deploy" / "comporta.service").read_text()


def setting(name):
    return re.search(f"^{name}=(.*)", UNIT, re.MULTILINE)[1]


@pytest.fixture
def analyze(tmp_path):
    unit = tmp_path / "comporta.service"
    unit.write_text(UNIT.replace("/opt/comporta", sys.prefix))
    return lambda *words: subprocess.run(
        [program("systemd-analyze"), *words, unit], capture_output=True, text=True
    )


def test_systemd_finds_no_fault(analyze):
    done = analyze("verify")
    assert done.returncode == 0 and "comporta.service" not in done.stdout + done.stderr, done


def test_systemd_rates_its_exposure_at_2_out_of_10_or_less(analyze):
    done = analyze("security", "--offline=true", "--threshold=20")
    assert done.returncode == 0, done.stdout


def test_it_runs_a_command_that_exists_and_outwaits_the_shutdown():
    assert build_parser().parse_args(shlex.split(setting("ExecStart"))[1:]).run == "serve:serve"
    assert int(setting("TimeoutStopSec")) > Policy().timeouts.shutdown
