"""A pytest plugin that puts fastconv's functions in the place of SciPy's, for SciPy's own tests.

It keeps the tests that mention a swapped function, and expects those below to fail. test_scipy_suite.py runs it.
"""

import inspect
import re

import pytest
import scipy.ndimage
import scipy.signal
from scipy._lib._array_api import xp_capabilities_table

import fastconv.ndimage
import fastconv.signal

# A test's name, and the exception that it must fail with. All but the last rely on wrap-around.
DIFFERENCES = {
    r"TestConvolve::test_convolve_method_large_input": OverflowError,
    r"TestCorrelateReal::test_(method|rank3_valid|rank3_same|rank3_all)\[.*\bu?int8\b": OverflowError,
    r"TestNdimageFilters::test_(prewitt|sobel)0[1-4]\[.*\buint\d+\b": OverflowError,
    # SciPy warns that one NaN spoils the whole result. Here it does not, so nothing warns.
    r"TestFFTConvolve::test_fft_nan": pytest.fail.Exception,
}
MENTION = re.compile("|".join([*fastconv.signal.__all__, *fastconv.ndimage.__all__]))

for ours, theirs in ((fastconv.signal, scipy.signal), (fastconv.ndimage, scipy.ndimage)):
    for name in ours.__all__:
        xp_capabilities_table[getattr(ours, name)] = xp_capabilities_table[getattr(theirs, name)]
        setattr(theirs, name, getattr(ours, name))


def pytest_collection_modifyitems(items):
    mentions = {function: MENTION.search(inspect.getsource(function)) for function in {item.function for item in items}}

    def is_ours(item):
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        return mentions[item.function] or any(
            getattr(value, "__module__", "").startswith("fastconv") for value in parameters
        )

    items[:] = filter(is_ours, items)
    for item in items:
        for pattern, exception in DIFFERENCES.items():
            if re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.xfail(raises=exception, strict=True))
