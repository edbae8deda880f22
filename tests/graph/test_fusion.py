"""Activations and other elementwise operators join their neighbours, and still give ONNX Runtime's results."""

import math

import numpy as np
import pytest
from onnx_models import Builder, assert_close, onnx, random, reference, run_node
from scipy import special

from fastconv.onnx import load


def steps_of(b, *outputs, shape=(2, 24, 9, 11)):
    """The operations of the fused network, once its results are right at several sizes."""
    model = b.model(*outputs)
    network = load(model)
    for extra in (0, 2, 4, 6):
        input = 2 * random(*shape[:-1], shape[-1] + extra)
        assert_close(network(input), reference(model, input))
    return [step.operation for step in network.profile(input)]


def cubic(b, x):
    return b.Tanh(b.Mul(b.Add(x, b.Mul(b.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi)))


SPELLINGS = {
    "silu": lambda b, x: b.Mul(x, b.Sigmoid(x)),
    "quick gelu": lambda b, x: b.Mul(b.Sigmoid(b.Mul(x, 1.702)), x),
    "gelu": lambda b, x: b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, math.sqrt(2))), 1.0)), 0.5),
    "gelu, halved first": lambda b, x: b.Mul(b.Mul(0.5, x), b.Add(1.0, b.Erf(b.Mul(x, math.sqrt(0.5))))),
    "gelu's tanh form": lambda b, x: b.Mul(b.Mul(x, 0.5), b.Add(cubic(b, x), 1.0)),
    "hard swish": lambda b, x: b.Div(b.Mul(x, b.Clip(b.Add(x, 3.0), 0.0, 6.0)), 6.0),
    "scaled hard swish": lambda b, x: b.Add(b.Mul(b.HardSwish(b.Add(b.Mul(x, [1.3]), [0.2])), [-0.7]), [0.1]),
    "hard sigmoid's gate": lambda b, x: b.Mul(x, b.HardSigmoid(x)),
    "mish": lambda b, x: b.Mul(x, b.Tanh(b.Softplus(x))),
    "prelu": lambda b, x: b.PRelu(x, b.normal(24, 1, 1)),
    "tanh": lambda b, x: b.Tanh(x),
    "shifted relu": lambda b, x: b.Sub(b.Relu(x), 0.3),
}
LOOK_ALIKES = {
    "another input": lambda b, x: b.Mul(x, b.Sigmoid(b.Add(x, 1.0))),
    "another offset": lambda b, x: b.Mul(x, b.Add(b.Erf(x), 2.0)),
    "another cubic": lambda b, x: b.Mul(x, b.Add(cubic(b, b.Mul(x, 1.1)), 1.0)),
    "off centre": lambda b, x: b.Mul(x, b.Clip(b.Add(x, 2.0), 0.0, 6.0)),
    "shifted value": lambda b, x: b.Mul(b.Add(x, 1.0), b.Sigmoid(x)),
    "snake": lambda b, x: b.Add(x, b.Div(b.Pow(b.Sin(b.Mul(x, b.normal(24, 1, 1))), 2.0), 1.5)),
    "choice": lambda b, x: b.Where(b.And(b.Greater(x, -1.0), b.Not(b.Less(x, 0.5))), b.Exp(b.Neg(x)), b.Abs(x)),
    "mask": lambda b, x: b.Mul(b.Cast(b.GreaterOrEqual(x, 0.0), to=1), b.Sqrt(b.Max(x, b.normal(24, 1, 1), 0.0))),
    "signed root": lambda b, x: b.Mul(b.Sign(x), b.Sqrt(b.Abs(x))),
    "elu": lambda b, x: b.Selu(x),
}


@pytest.mark.parametrize("layer", [(24, 24, 1), (24, 24, 3), (24, 24, 3, 1, 24)])
@pytest.mark.parametrize("name", SPELLINGS)
def test_activations_and_a_sum_after_them_join_the_convolution(name, layer, instruction_set):
    b = Builder()
    skip = b.conv("x", 24, 24, 1)
    assert steps_of(b, b.Add(skip, SPELLINGS[name](b, b.conv(skip, *layer))), skip) == ["convolution"] * 2


@pytest.mark.parametrize("name", [*SPELLINGS, *LOOK_ALIKES])
def test_a_run_of_operators_is_one_pass(name, instruction_set):
    b = Builder()
    assert len(steps_of(b, (SPELLINGS | LOOK_ALIKES)[name](b, "x"))) == 1


def test_a_run_past_the_size_of_a_pass_is_cut():
    b, x = Builder(), "x"
    for _ in range(60):
        x = b.Max(b.Cos(x), b.normal(24, 1, 1))
    assert 1 < len(steps_of(b, x)) < 10


def test_signs_of_special_values():
    values = np.float32([np.nan, -np.inf, -1e-45, -0.0, 0, 3, np.inf])
    np.testing.assert_array_equal(run_node("Sign", values), np.sign(values))


def test_a_mask_of_integers_is_applied_by_a_pass():
    b = Builder()
    hidden = b.Equal(b.ArgMax("x", axis=1), np.array(3))
    steps = steps_of(b, b.Exp(b.Where(hidden, -math.inf, "x")))
    assert steps[-1] == "where, exp" and "choose" not in steps


def test_what_is_read_twice_is_kept():
    b = Builder()
    gate, mask = b.Sigmoid(x := b.conv("x", 24, 24, 1)), b.Less(b.Exp("x"), 1.0)
    steps_of(b, b.Mul(x, gate), b.Exp(gate), b.Where(mask, x, gate), b.Cast(b.Not(mask), to=1))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("outputs", [2, 40])
def test_squeeze_excite_and_a_norm_join_the_next_convolution(batch, outputs, instruction_set):
    b = Builder()
    x = b.conv("x", 24, 27, 3)
    gate = b.Sigmoid(b.conv(b.GlobalAveragePool(x), 27, 27, 1))
    results = b.conv(b.Mul(gate, x), 27, outputs, 1), b.conv(b.Relu(b.norm(x, 27)), 27, outputs, 1)
    assert sum("convolution" not in step for step in steps_of(b, *results, shape=(batch, 24, 9, 11))) == 1


def test_a_layer_scale_and_a_residual_fold_through_transposes(instruction_set):
    b = Builder()
    x = b.conv("x", 24, 24, 1)
    for _ in range(2):
        product = b.MatMul(b.Transpose(x, perm=[0, 2, 3, 1]), b.normal(24, 24, scale=0.2))
        x = b.Add(b.Mul(b.Transpose(product, perm=[0, 3, 1, 2]), b.normal(1, 24, 1, 1)), x)
    assert steps_of(b, b.conv(x, 24, 8, 1)) == ["convolution", "matrix product", "matrix product", "convolution"]


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (0, 2, 1), (0, 0, 1)])
def test_a_split_is_joined_again(order, instruction_set):
    b, silu = Builder(), SPELLINGS["silu"]
    parts = b.Split(silu(b, b.conv("x", 24, 32, 1)), [16, 16], axis=1, outputs=2)
    parts.append(b.Add(parts[1], silu(b, b.conv(silu(b, b.conv(parts[1], 16, 16)), 16, 16))))
    steps = steps_of(b, b.conv(b.Concat(*(parts[index] for index in order), axis=1), 48, 8, 1))
    assert all("convolution" in step or step == "concatenate" for step in steps)


@pytest.mark.parametrize("has_bottleneck", [False, True])
def test_a_dense_block_does_not_copy_its_earlier_layers_again(has_bottleneck, instruction_set):
    b = Builder()
    parts = [b.conv("x", 24, 32, 1)]
    for channels in range(32, 96, 16):
        x = b.Relu(b.norm(b.Concat(*parts, axis=1), channels)) if has_bottleneck else b.Concat(*parts, axis=1)
        parts.append(b.conv(b.conv(x, channels, 20, 1), 20, 16) if has_bottleneck else b.conv(x, channels, 16))
    results = b.conv(b.Concat(*parts, axis=1), 96, 8, 1), b.Concat(parts[1], parts[2], axis=2)
    steps_of(b, *results)
    network = load(b.model(results[0]))
    network(random(2, 24, 9, 11))
    (plan,) = network._plans.values()
    joins = [step for step in plan.steps if step.operation == "concatenate"]
    # A convolution cannot write into the buffer that it reads.
    assert sum(len(step.inputs) - len(step.placed) for step in joins) == (0 if has_bottleneck else 4)


@pytest.mark.parametrize("channels", [1, 3, 24])
def test_upsampling_joins_the_sum_that_reads_it(channels, instruction_set):
    b = Builder()
    fine = b.conv("x", 24, channels, 1)
    coarse = b.Exp(b.MaxPool(fine, kernel_shape=[3, 2], strides=[3, 2]))
    total = b.Relu(b.Add(fine, b.Resize(coarse, "", [1.0, 1, 3, 2])))
    assert len(steps_of(b, total, shape=(2, 24, 9, 10))) == 4


@pytest.mark.parametrize("seed", range(20))
def test_passes_broadcast_arrays_of_any_layout(seed, instruction_set):
    generator = np.random.default_rng(seed)
    shape = [int(length) for length in generator.permutation([2, 3, generator.integers(1, 40), 1100 >> seed % 8])]
    inputs = []
    for index in range(3):
        own, order = np.where(generator.random(4) < 0.4 * bool(index), 1, shape), generator.permutation(4)
        inputs.append(random(*own[order], seed=index).transpose(np.argsort(order)))
    b = Builder()
    model = b.model(b.Div(b.Max("x", "y"), b.Add(b.Abs("z"), b.Abs("x"))), inputs=("x", "y", "z"))
    x, y, z = inputs
    np.testing.assert_array_equal(load(model)(*inputs), np.maximum(x, y) / (np.abs(z) + np.abs(x)))


FUNCTIONS = {
    **{"Exp": np.exp, "Log": np.log, "Sqrt": np.sqrt, "Erf": special.erf, "Sin": np.sin, "Cos": np.cos},
    **{"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Reciprocal": np.reciprocal},
    **{"Softplus": lambda x: np.logaddexp(x, 0), "Elu": lambda x: np.where(x > 0, x, np.expm1(x))},
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_a_few_roundings(name, dtype, instruction_set):
    limits, generator = np.finfo(dtype), np.random.default_rng(0)
    sizes = [generator.uniform(0, 7, 9000), generator.uniform(0, 760, 9000), 2.0 ** np.arange(-1074, 1024, 0.3)]
    with np.errstate(all="ignore"):
        sizes = np.concatenate([*sizes, np.arange(0, 4, 0.5), [np.inf, np.nan, limits.max]]).astype(dtype)
        x = np.r_[sizes, -sizes]
        expected = FUNCTIONS[name](x.astype(np.float64)).astype(dtype)
    b = Builder()
    network = load(b.model(getattr(b, name)("x"), element=onnx.helper.np_dtype_to_tensor_dtype(x.dtype)))
    tolerance = 0 if name in ("Sqrt", "Floor", "Ceil", "Round", "Reciprocal") else 6 * limits.eps
    np.testing.assert_allclose(
        network(x), expected, rtol=tolerance, atol=limits.tiny * (name in ("Exp", "Softplus", "Erf"))
    )
