"""`patch_scipy`, and the names that are SciPy's."""

import functools
import inspect
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import uniform_filter1d

import fastconv as fc

PATCHED = [getattr(getattr(scipy, name), each) for name in ("ndimage", "signal") for each in getattr(fc, name).__all__]


def is_ours(function=uniform_filter1d):
    """SciPy's running sum carries a NaN to the end of the line."""
    return not np.isnan(function(np.array([np.nan, 1, 2, 3, 4, 5]), 3)[-1])


def test_a_block_reaches_earlier_references_and_other_threads():
    bound = functools.partial(scipy.ndimage.uniform_filter1d, mode="nearest")
    assert not is_ours()
    with fc.patch_scipy(), ThreadPoolExecutor(1) as pool:
        from scipy.ndimage import uniform_filter1d as imported_inside

        assert is_ours() and is_ours(bound) and is_ours(imported_inside) and pool.submit(is_ours).result()
    assert not (is_ours() or is_ours(bound) or is_ours(imported_inside))


def test_patches_nest_and_are_undone_in_any_order():
    first, second = fc.patch_scipy(), fc.patch_scipy()
    with pytest.raises(KeyError), fc.patch_scipy():
        raise KeyError
    first.undo()
    first.undo()
    still_patched = is_ours()
    second.undo()
    assert still_patched and not is_ours()
    with second:
        assert is_ours()
    assert not is_ours()


def test_functions_keep_their_signatures_and_come_back_unchanged():
    def state():
        return [(each.__code__, each.__defaults__, each.__kwdefaults__, dict(vars(each))) for each in PATCHED]

    before, signatures = state(), list(map(inspect.signature, PATCHED))
    with fc.patch_scipy():
        assert all(now[0] is not then[0] for now, then in zip(state(), before, strict=True))
        assert list(map(inspect.signature, PATCHED)) == signatures
        assert pickle.loads(pickle.dumps(PATCHED)) == PATCHED
    assert state() == before


def test_a_function_that_the_program_replaced_is_left_alone(monkeypatch):
    monkeypatch.setattr(scipy.signal, "convolve", fc.signal.convolve)
    with fc.patch_scipy():
        assert scipy.signal.convolve([1, 2], [1, 1]).tolist() == [1, 3, 2]


def in_place(function, image):
    image = image.copy()
    function(image, output=image)
    return image


REFUSED = {
    "wrap-around": lambda image: scipy.ndimage.sobel(image),
    "wrap-around in place": lambda image: in_place(scipy.ndimage.laplace, image),
    "a late overflow in place": lambda image: in_place(
        functools.partial(scipy.ndimage.correlate1d, weights=[1, 1]), np.vstack([image // 2] * 40 + [image])
    ),
    "a mask": lambda image: scipy.ndimage.gaussian_filter(np.ma.masked_less(image, 9), 1),
    "an IIR filter": lambda image: scipy.signal.filtfilt([1, 2], [1, 0.5], image),
    "a Dask array": lambda image: scipy.ndimage.gaussian_filter(pytest.importorskip("dask.array").asarray(image), 1),
}


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_what_we_refuse_gets_scipys_answer(call):
    image = np.random.default_rng(0).integers(0, 256, (60, 70), np.uint8)
    expected = call(image)
    with fc.patch_scipy():
        result = call(image)
        assert is_ours()
    assert type(result) is type(expected)
    assert_array_equal(result, expected, strict=True)


def test_a_bad_call_raises_scipys_error_alone():
    with pytest.raises(RuntimeError) as expected:
        scipy.ndimage.gaussian_filter(np.ones(4), 1, mode="bent")
    with fc.patch_scipy():
        with pytest.raises(RuntimeError) as raised:
            scipy.ndimage.gaussian_filter(np.ones(4), 1, mode="bent")
        assert is_ours()
    assert raised.value.args == expected.value.args and raised.value.__context__ is None


def test_scikit_image_gives_the_same_results():
    skimage = pytest.importorskip("skimage")
    photo, disc = skimage.data.camera()[60:220, 150:330], skimage.morphology.disk(4)
    calls = [
        lambda: skimage.feature.canny(photo, 2),
        lambda: skimage.filters.frangi(photo, sigmas=(1, 3)),
        lambda: skimage.feature.blob_log(photo, max_sigma=6, num_sigma=3, threshold=0.1),
        lambda: skimage.metrics.structural_similarity(photo, photo[::-1]),
        lambda: skimage.filters.median(photo, disc),
        lambda: skimage.morphology.white_tophat(photo, disc),
        lambda: skimage.restoration.richardson_lucy(photo / 255, disc / disc.sum(), 3),
    ]
    expected = [call() for call in calls]
    with fc.patch_scipy():
        assert is_ours(skimage.metrics._structural_similarity.uniform_filter)
        for call, plain in zip(calls, expected, strict=True):
            assert np.any(plain)
            assert_allclose(call(), plain, rtol=1e-10, strict=True)


def test_other_names_are_scipys():
    from fastconv.ndimage import label
    from fastconv.signal import butter, windows

    assert (label, butter, windows) == (scipy.ndimage.label, scipy.signal.butter, scipy.signal.windows)
    with pytest.raises(AttributeError, match=r"'fastconv\.signal' has no attribute 'buter'"):
        fc.signal.buter  # noqa: B018
    assert not hasattr(fc.signal, "__path__")


WITHOUT_SCIPY = """
import sys
sys.modules["scipy"] = None
import fastconv as fc
for line in sys.argv[1:]:
    try:
        exec(line)
        print("done")
    except ImportError as error:
        print(error)
"""


def test_without_scipy_the_error_says_what_needs_it():
    lines = {
        "from fastconv.ndimage import label": "fastconv.ndimage leaves 'label' to SciPy, which is not installed",
        "fc.signal.lfilter([1.0], [1, 0.5], [1.0])": "leaves lfilter with an IIR filter to SciPy",
        "fc.signal.decimate(fc.signal.resample_poly([1.0] * 99, 3, 2), 2, ftype='fir')": "done",
        "fc.signal.savgol_filter(fc.signal.filtfilt([1, 2], 1, [1.0] * 9), 5, 2)": "done",
        "fc.patch_scipy()": "patch_scipy",
        "from fastconv.signal import *": "done",
    }
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_SCIPY, *lines], text=True).splitlines()
    for line, expected in zip(printed, lines.values(), strict=True):
        assert expected in line
