"""Bad arguments raise an error that names them, before anything is written."""

import numpy as np
import pytest

import fastconv as fc

INPUT, POOLED = np.ones((2, 3, 10, 14)), np.ones((2, 3, 5, 7))


def indices_with(value):
    indices = np.zeros(POOLED.shape, np.int64)
    indices[-1, -1, -1, -1] = value
    return indices


# The bad arguments, and the words that the message must hold.
SHARED = [
    ({"input": np.ones(14)}, ["input", "14,"]),
    ({"input": np.ones((2, 3, 0, 14))}, ["input"]),
    ({"input": INPUT * 1j}, ["input", "complex"]),
    ({"input": np.ma.masked_equal(INPUT, 1)}, ["input", "mask"]),
    ({"input": INPUT.astype(str)}, ["input"]),
    ({"data_format": "NHWC"}, ["data_format", "NHWC", "channels_last"]),
]
WINDOWED = [
    ({"kernel_size": 0}, ["kernel_size", "0"]),
    ({"kernel_size": (2, 2, 2)}, ["kernel_size"]),
    ({"kernel_size": 2.5}, ["kernel_size", "2.5"]),
    ({"kernel_size": None}, ["kernel_size"]),
    ({"kernel_size": 15}, ["kernel", "15", "10|14"]),
    ({"stride": 0}, ["stride", "0"]),
    ({"stride": (2, -1)}, ["stride", "-1"]),
    ({"padding": -1}, ["padding", "-1"]),
    ({"padding": "half"}, ["padding", "half"]),
]
ADAPTIVE = [
    ({"output_size": -1}, ["output_size", "-1"]),
    ({"output_size": (5, 7, 1)}, ["output_size"]),
    ({"output_size": 2.5}, ["output_size", "2.5"]),
]
OF_KIND = {
    "max": [*WINDOWED, ({"dilation": 0}, ["dilation", "0"]), ({"padding": 2}, ["padding", "2"])],
    "avg": [
        *WINDOWED,
        ({"divisor_override": 0}, ["divisor_override", "0"]),
        ({"divisor_override": "many"}, ["divisor_override", "many"]),
        ({"padding": 2, "count_include_pad": False}, ["padding", "2"]),
    ],
    "adaptive_max": ADAPTIVE,
    "adaptive_avg": ADAPTIVE,
}
FORWARD = [
    ({"out": np.ones((2, 3, 5, 6))}, ["out", "5, 6", "5, 7"]),
    ({"out": np.ones(POOLED.shape, np.int8)}, ["out", "int8", "float64"]),
    ({"out": np.frombuffer(POOLED.tobytes()).reshape(POOLED.shape)}, ["out", "read-only|writ"]),
    ({"out": POOLED.tolist()}, ["out"]),
]
BACKWARD = [
    ({"grad_output": np.ones((2, 3, 5, 6))}, ["grad_output", "5, 6", "5, 7"]),
    ({"grad_output": POOLED * 1j}, ["grad_output", "complex"]),
]
INDICES = [
    ({"indices": indices_with(140)}, ["indices", "140"]),
    ({"indices": indices_with(-1)}, ["indices", "-1"]),
    ({"indices": indices_with(2**32)}, ["indices"]),
    ({"indices": indices_with(-1).astype(np.uint64)}, ["indices"]),
    ({"indices": indices_with(0)[:1]}, ["indices"]),
    ({"indices": POOLED / 2}, ["indices", "float64"]),
]


def all_cases():
    for kind, own in OF_KIND.items():
        for suffix, cases in (("", FORWARD), ("_backward", BACKWARD + INDICES * kind.endswith("max"))):
            name = f"{kind}_pool2d{suffix}"
            for index, (bad, words) in enumerate(SHARED + own + cases):
                yield pytest.param(name, bad, words, id=f"{name}-{'-'.join(bad)}-{index}")


@pytest.mark.parametrize(("name", "bad", "words"), list(all_cases()))
def test_the_error_names_the_argument(name, bad, words):
    out = np.full(POOLED.shape, np.nan)
    good = {"input": INPUT} | ({"output_size": (5, 7)} if name.startswith("adaptive") else {"kernel_size": 2})
    good |= {"grad_output": POOLED} if name.endswith("backward") else {"out": out}
    with pytest.raises((ValueError, TypeError)) as caught:
        getattr(fc, name)(**good | bad)
    for word in words:
        caught.match(word)
    assert np.isnan(out).all()


def test_indices_outside_their_window_are_followed_or_refused():
    input, grad_output = np.zeros((1, 2, 400, 400)), np.ones((1, 2, 200, 200))
    try:
        gradient = fc.max_pool2d_backward(grad_output, input, 2, indices=np.full(grad_output.shape, 401))
    except ValueError as error:
        assert "indices" in str(error)
    else:
        assert gradient[0, :, 1, 1].tolist() == [40_000, 40_000] and np.count_nonzero(gradient) == 2
