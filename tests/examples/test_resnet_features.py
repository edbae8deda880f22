import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "resnet_features.py"


def test_pretrained_layers_agree_with_scipy_and_are_drawn(tmp_path):
    for module in ("huggingface_hub", "skimage"):
        pytest.importorskip(module)
    image = pytest.importorskip("matplotlib.image")
    printed = subprocess.check_output([sys.executable, EXAMPLE, "maps.png"], cwd=tmp_path, text=True)
    errors = [float(error) for error in re.findall(r"differs from SciPy by (\S+)", printed)]
    assert len(errors) == 4
    assert 0 < max(errors) <= 1e-5
    assert image.imread(tmp_path / "maps.png")[..., :3].std() > 0.2
