"""Count the misses of a 256 KiB second-level cache, with plans made for 1 MiB and for that cache.

It needs valgrind, whose callgrind runs cachegrind's simulation on one call at a time: python benchmarks/cache_misses.py
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import fastconv as fc
from fastconv._core.machine import FITTED_CACHE_BYTES, pretending
from fastconv.bench.cases import Case

CACHE_BYTES = 256 << 10
CASES = [
    "conv2d 1x64x56x56 out=64 kernel=3 last",
    "conv2d 1x32x56x56 out=32 kernel=3 last",
    "conv2d 1x64x56x56 out=128 kernel=3 stride=2",
    "conv2d 1x256x28x28 out=256 kernel=1",
    "conv2d 1x512x28x28 out=64 kernel=1",
    "conv2d 1x64x112x112 out=3 kernel=3",
    "conv2d 1x96x112x112 kernel=3 groups=96",
]


def run_cases():
    for case in map(Case.parse, CASES):
        input, weight, bias = case.arrays()
        for cache_bytes in (FITTED_CACHE_BYTES, CACHE_BYTES):
            with pretending(cache_bytes=cache_bytes), fc.threads(1):
                conv = fc.Convolution(weight, bias, **case.keywords)
                call = conv.bind(input, conv(input))
                os.getppid()  # the counts are written out here
                call()
                os.getppid()


def misses(path):
    names, counts = (re.search(rf"^{key}: (.*)", path.read_text(), re.M)[1].split() for key in ("events", "totals"))
    return sum(int(count) for name, count in zip(names, counts, strict=False) if name in ("DLmr", "DLmw"))


def report():
    with tempfile.TemporaryDirectory() as folder:
        options = ["--cache-sim=yes", "--D1=32768,8,64", f"--LL={CACHE_BYTES},8,64", "--dump-before=getppid"]
        command = ["valgrind", "--tool=callgrind", *options, f"--callgrind-out-file={folder}/counts"]
        subprocess.run([*command, sys.executable, __file__, "run"], check=True, capture_output=True)
        calls = [misses(Path(folder, f"counts.{number}")) for number in range(2, 4 * len(CASES) + 1, 2)]
    print("Misses with plans for 1 MiB and for 256 KiB, and their ratio")
    for name, before, after in zip(CASES, calls[::2], calls[1::2], strict=True):
        print(f"{before:9} {after:9} {after / before:5.2f}  {name}")


if __name__ == "__main__":
    run_cases() if sys.argv[1:] else report()
