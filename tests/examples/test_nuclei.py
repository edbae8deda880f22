import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "nuclei.py"


def test_all_nuclei_are_found_with_and_without_the_patch(tmp_path):
    pytest.importorskip("skimage")
    image = pytest.importorskip("matplotlib.image")
    printed = subprocess.check_output([sys.executable, EXAMPLE, "out.png", "--side", "112"], cwd=tmp_path, text=True)
    simulated, plain, patched = map(int, re.findall(r"(\d+) nuclei", printed))
    assert simulated == plain == patched > 5
    assert "\n0 voxels" in printed
    assert image.imread(tmp_path / "out.png")[..., :3].std() > 0.2
