"""What keeps `import fastconv` quick."""

import subprocess
import sys

from fastconv._core import parallel


def test_importing_loads_no_other_package_and_no_kernels():
    code = "import sys, numpy; before = set(sys.modules); import fastconv; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    packages = {name.split(".")[0] for name in loaded if "cython" not in name and not name.startswith("_")}
    allowed = {"fastconv", "numpy"} if parallel.has_openmp() else {"fastconv", "numpy", "threadpoolctl"}
    assert packages - sys.stdlib_module_names <= allowed
    assert "fastconv._core.parallel" in loaded
    assert not [name for name in loaded if name.startswith(("fastconv._targets", "numpy.ma.", "numpy.fft"))]
