import subprocess
import sys
from string import Formatter

import pytest

from comporta.dialects.body_causes import BODY_CAUSES


def test_importing_the_package_loads_no_parser():
    code = "import sys, comporta.bodies; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"ijson", "tarfile", "comporta.bodies.inspection", "brotli", "zstandard"} & set(loaded.split())


@pytest.mark.parametrize("cause", BODY_CAUSES.values(), ids=BODY_CAUSES)
def test_both_languages_state_the_same_figures(cause):
    english, portuguese = (
        {name for _, name, _, _ in Formatter().parse(wording.message) if name}
        for wording in (cause.en, cause.pt)
    )
    assert english == portuguese
