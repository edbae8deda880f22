"""The cases of ``fastconv bench`` under pytest-benchmark, to compare one version of fastconv with another.

    pytest benchmarks -k dense --benchmark-autosave
    pytest benchmarks -k dense --benchmark-compare

Only fastconv runs here: in one process, the idle threads of one library would slow the next.
"""

import pytest

import fastconv
from fastconv.bench.libraries import LIBRARIES
from fastconv.bench.suites import SUITES, suite

VARIANTS = [{}, {"backward": True}, {"through": "convolution"}]
CASES = {
    f"{name} {case.name}".replace(" ", "-").replace("=", ":"): (name, case)
    for name in SUITES
    for changes in VARIANTS
    for case in suite(name, **changes)
    if name != "overview"
}


@pytest.mark.parametrize(("name", "case"), CASES.values(), ids=CASES)
def test_case(benchmark, name, case, tmp_path):
    if case.function in ("infer", "start"):
        pytest.importorskip("onnx")
    if case.family == "skimage":
        pytest.importorskip("skimage")
    *_, (way, call) = LIBRARIES["fastconv"].ways(case, fastconv.get_num_threads(), tmp_path).items()
    benchmark.group, benchmark.extra_info["algorithm"] = name, way
    benchmark(call)
