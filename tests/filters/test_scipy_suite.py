import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_scipys_own_tests_pass_with_our_functions(tmp_path):
    pytest.importorskip("scipy", minversion="1.17")
    modules = [
        "scipy.signal.tests.test_signaltools",
        "scipy.signal.tests.test_upfirdn",
        "scipy.signal.tests.test_savitzky_golay",
        "scipy.ndimage.tests.test_filters",
        "scipy.ndimage.tests.test_morphology",
    ]
    options = ["-p", "scipy_swap", "-p", "no:cacheprovider", "-q", "--tb=short", "-m", "not slow and not xslow"]
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "--pyargs", *modules],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    print(result.stdout[-8000:], result.stderr[-2000:])
    assert result.returncode == 0
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 1900
