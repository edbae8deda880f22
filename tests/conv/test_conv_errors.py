"""Bad arguments raise an error that names them, before anything is written."""

import numpy as np
import pytest

import fastconv as fc

INPUT, WEIGHT, GRAD_OUTPUT = np.ones((2, 6, 11, 13)), np.ones((6, 6, 3, 3)), np.ones((2, 6, 11, 13))

# The bad arguments, and the words that the message must hold.
SHARED = [
    ({"input": np.ones((11, 13))}, ["input", "11, 13"]),
    ({"input": np.ones((2, 6, 11, 13, 1))}, ["input"]),
    ({"input": np.ones((2, 7, 11, 13))}, ["input", "7", "6"]),
    ({"input": INPUT * 1j}, ["input", "complex"]),
    ({"input": np.ma.masked_equal(INPUT, 1)}, ["input", "mask"]),
    ({"input": INPUT.astype(str)}, ["input"]),
    ({"input": INPUT.astype(object)}, ["input"]),
    ({"input": None}, ["input"]),
    ({"input": [[1, 2], [3]]}, ["input"]),
    ({"weight": np.ones((6, 6, 0, 3))}, ["weight|kernel"]),
    ({"weight": np.ones((3, 3))}, ["weight", "3, 3"]),
    ({"weight": WEIGHT * 1j}, ["weight", "complex"]),
    ({"weight": np.ma.masked_equal(WEIGHT, 1)}, ["weight", "mask"]),
    ({"stride": 0}, ["stride", "0"]),
    ({"stride": (1, -2)}, ["stride", "-2"]),
    ({"stride": (1, 1, 1)}, ["stride", "1, 1, 1"]),
    ({"stride": 1.5}, ["stride", "1.5"]),
    ({"stride": "2"}, ["stride"]),
    ({"stride": None}, ["stride", "None"]),
    ({"stride": {}}, ["stride"]),
    ({"dilation": 0}, ["dilation", "0"]),
    ({"dilation": [1, 2.5]}, ["dilation", "2.5"]),
    ({"padding": -1}, ["padding", "-1"]),
    ({"padding": "half"}, ["padding", "half"]),
    ({"padding": (1, 1, 1)}, ["padding"]),
    ({"padding": ((1, 1, 1), (1, 1))}, ["padding"]),
    ({"padding": 0.5}, ["padding", "0.5"]),
    ({"padding": None}, ["padding", "None"]),
    ({"groups": 0}, ["groups", "0"]),
    ({"groups": 4}, ["groups", "4"]),
    ({"groups": 1.5}, ["groups", "1.5"]),
    ({"algorithm": "fastest"}, ["algorithm", "fastest", "winograd"]),
    ({"algorithm": None}, ["algorithm"]),
    ({"data_format": "NHWC"}, ["data_format", "NHWC", "channels_last"]),
]
FORWARD = [
    ({"bias": np.ones(5)}, ["bias", "5", "6"]),
    ({"bias": np.ones((6, 6))}, ["bias"]),
    ({"bias": np.ones(6) * 1j}, ["bias", "complex"]),
    ({"activation": "softsign"}, ["activation", "softsign", "relu6"]),
    ({"activation": ("leaky_relu", "steep")}, ["activation", "steep"]),
    ({"activation": ("relu", 0.1)}, ["activation"]),
    ({"activation": np.tanh}, ["activation"]),
    ({"out": np.ones((2, 6, 11, 12))}, ["out", "11, 12", "11, 13"]),
    ({"out": np.ones((1, 2, 6, 11, 13))}, ["out"]),
    ({"out": np.ones(INPUT.shape, np.int32)}, ["out", "int32", "float64"]),
    ({"out": np.ones(INPUT.shape, np.float32)}, ["out", "float32", "float64"]),
    ({"out": np.frombuffer(INPUT.tobytes()).reshape(INPUT.shape)}, ["out", "read-only|writ"]),
    ({"out": INPUT.tolist()}, ["out"]),
]
BACKWARD = [
    ({"grad_output": np.ones((2, 6, 11, 12))}, ["grad_output", "11, 12", "11, 13"]),
    ({"grad_output": np.ones((1, 6, 11, 13))}, ["grad_output"]),
    ({"grad_output": np.ones((6, 11, 13))}, ["grad_output"]),
    ({"grad_output": GRAD_OUTPUT * 1j}, ["grad_output", "complex"]),
    ({"needs": ("input", "weights")}, ["needs", "weights", "bias"]),
    ({"needs": 3}, ["needs"]),
]
PLAIN = [
    ({"padding_mode": "mirror"}, ["padding_mode", "mirror", "reflect"]),
    ({"weight": np.ones((6, 6, 3, 17))}, ["kernel|weight", "17", "15|13"]),
    ({"dilation": 9}, ["kernel|dilation", "19|9", "13|11"]),
    ({"weight": np.ones((5, 3, 3, 3)), "groups": 2}, ["groups", "5", "2"]),
    ({"input": np.ones((2, 6, 0, 13)), "padding": 2, "padding_mode": "reflect"}, ["input"]),
]
TRANSPOSED = [
    ({"output_padding": 1}, ["output_padding", "1", "stride"]),
    ({"output_padding": (0, 3), "stride": 3, "dilation": 2}, ["output_padding", "3"]),
    ({"output_padding": -1}, ["output_padding", "-1"]),
    ({"padding": 7}, ["padding", "7"]),
]
CASES = {
    "conv2d": SHARED + FORWARD + PLAIN,
    "conv2d_backward": SHARED + BACKWARD + PLAIN,
    "conv_transpose2d": SHARED + FORWARD + TRANSPOSED,
    "conv_transpose2d_backward": SHARED + BACKWARD + TRANSPOSED,
    "Convolution": SHARED + FORWARD + PLAIN,
}


def through_an_object(input, out, **options):
    return fc.Convolution(**options)(input, out=out)


@pytest.mark.parametrize(
    ("name", "bad", "words"),
    [
        pytest.param(name, bad, words, id=f"{name}-{'-'.join(bad)}-{index}")
        for name, cases in CASES.items()
        for index, (bad, words) in enumerate(cases)
    ],
)
def test_the_error_names_the_argument(name, bad, words):
    out = np.full(INPUT.shape, np.nan)
    good = {"input": INPUT, "weight": WEIGHT, "padding": 1}
    good |= {"grad_output": GRAD_OUTPUT} if name.endswith("backward") else {"out": out}
    function = through_an_object if name == "Convolution" else getattr(fc, name)
    with pytest.raises((ValueError, TypeError)) as caught:
        function(**good | bad)
    for word in words:
        caught.match(word)
    assert np.isnan(out).all()


@pytest.mark.parametrize("name", ["stride", "padding", "dilation", "groups"])
def test_an_equal_value_of_a_bad_type_does_not_pass_for_one_seen_before(name):
    for good, bad in [(1, 1.0)] + [((1, 1), (1.0, 1.0))] * (name != "groups"):
        fc.conv2d(INPUT, WEIGHT, **{name: good})
        with pytest.raises((ValueError, TypeError), match=name):
            fc.conv2d(INPUT, WEIGHT, **{name: bad})


def test_a_forced_algorithm_says_that_it_cannot():
    weight, refusal = np.ones((6, 6, 1, 1)), '^algorithm="winograd" cannot'
    with pytest.raises(ValueError, match=refusal):
        fc.conv2d(INPUT, weight, algorithm="winograd")
    with pytest.raises(ValueError, match=refusal):
        fc.conv2d_backward(GRAD_OUTPUT, INPUT, weight, algorithm="winograd")
    with pytest.raises(ValueError, match=refusal):
        fc.Convolution(weight, algorithm="winograd").explain(INPUT.shape)


@pytest.mark.parametrize("shape", [(2, 6, -4, 13), (6,), (2, 6, 11.5, 13), 7])
def test_shape_helpers_refuse_what_is_no_shape(shape):
    for call in (
        lambda: fc.conv_output_shape(shape, WEIGHT.shape, padding=5),
        lambda: fc.conv_transpose_output_shape(shape, WEIGHT.shape),
        lambda: fc.pool_output_shape(shape, (2, 2)),
        lambda: fc.Convolution(WEIGHT, padding=5).explain(shape),
    ):
        with pytest.raises((ValueError, TypeError), match="input"):
            call()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda out: out.astype(">f8"),
        lambda out: np.lib.stride_tricks.as_strided(
            np.zeros(out.size * 2), out.shape, [step // 8 * 9 for step in out.strides]
        ),
    ],
    ids=["big-endian", "unaligned"],
)
def test_an_awkward_out_is_filled(wrap):
    out = wrap(np.zeros(INPUT.shape))
    assert fc.conv2d(INPUT, WEIGHT, padding=1, out=out) is out
    np.testing.assert_allclose(out, fc.conv2d(INPUT, WEIGHT, padding=1))
