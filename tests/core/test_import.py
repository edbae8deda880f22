"""What keeps `import fastconv` quick."""

import subprocess
import sys


def test_importing_loads_no_other_package_and_no_kernels():
    code = "import sys, numpy; before = set(sys.modules); import fastconv; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    packages = {name.split(".")[0] for name in loaded if "cython" not in name and not name.startswith("_")}
    assert packages - sys.stdlib_module_names <= {"fastconv", "numpy"}
    assert "fastconv._core.parallel" in loaded
    assert not [name for name in loaded if name.startswith(("fastconv._targets", "numpy.ma.", "numpy.fft"))]
