"""Run a test's body in a fresh process, where a crash, a hang or a changed limit harms no other test."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and Linux's limits")
MEGABYTE = 1 << 20


def run_isolated(function, *arguments, **environment):
    """Call a module-level function with literal arguments, and return what it printed."""
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment = inherited | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"} | environment
    code = f"import {function.__module__} as tests; tests.{function.__name__}(*{arguments!r})"
    command = [sys.executable, "-P", "-X", "faulthandler", "-c", code]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, f"exit code {process.returncode}\n{process.stdout[-300:]}\n{process.stderr[-2500:]}"
    return process.stdout


def status(field):
    """A number from /proc/self/status, with sizes in bytes."""
    number, unit = re.search(rf"^{field}:\s+(\d+)( kB)?", Path("/proc/self/status").read_text(), re.MULTILINE).groups()
    return int(number) * (1024 if unit else 1)


@contextlib.contextmanager
def memory_cap(spare_bytes):
    """Let the address space grow by this much only."""
    import resource  # Windows lacks it

    previous = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + spare_bytes, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, previous)
