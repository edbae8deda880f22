"""A pytest plugin that runs SciPy's own tests under `patch_scipy`. test_scipy_suite.py uses it.

It keeps the tests that mention one of our functions, and expects those in `DIFFERENCES` to fail. A test also fails if
fastconv refuses a call that SciPy then does, unless `REFUSALS` allows it: or the patch would hide our faults.
"""

import inspect
import re

import pytest

import fastconv
from fastconv import _patch

# A test's name, and the exception that it must fail with.
DIFFERENCES = {
    # SciPy warns that one NaN spoils the whole result. Here it does not, so nothing warns.
    r"TestFFTConvolve::test_fft_nan": pytest.fail.Exception,
}
# Tests that rely on integers wrapping around, for which fastconv raises OverflowError.
REFUSALS = [
    r"TestConvolve::test_convolve_method_large_input",
    r"TestCorrelateReal::test_(method|rank3_valid|rank3_same|rank3_all)\[.*\bu?int8\b",
    r"TestNdimageFilters::test_(prewitt|sobel)0[1-4]\[.*\buint\d+\b",
]
MENTION = re.compile("|".join([*fastconv.signal.__all__, *fastconv.ndimage.__all__]), re.IGNORECASE)

fastconv.patch_scipy()
rescued = []


def watch(diversion):
    ours, original, errors = diversion.ours, diversion.original, []

    def watched_ours(*arguments, **keywords):
        try:
            return ours(*arguments, **keywords)
        except Exception as error:
            errors.append(error)
            raise

    def watched_original(*arguments, **keywords):
        refusals, errors[:] = errors[:], []
        result = original(*arguments, **keywords)
        rescued.extend(refusals)
        return result

    diversion.ours, diversion.original = watched_ours, watched_original


for each in _patch._diversions:
    watch(each)


@pytest.fixture(autouse=True)
def only_expected_refusals(request):
    rescued.clear()
    yield
    if any(re.search(pattern, request.node.nodeid) for pattern in REFUSALS):
        assert {type(error) for error in rescued} == {OverflowError}
    else:
        assert not rescued


def pytest_collection_modifyitems(items):
    mentions = {function: MENTION.search(inspect.getsource(function)) for function in {item.function for item in items}}
    items[:] = [item for item in items if mentions[item.function] or MENTION.search(item.nodeid)]
    for item in items:
        for pattern, exception in DIFFERENCES.items():
            if re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.xfail(raises=exception, strict=True))
