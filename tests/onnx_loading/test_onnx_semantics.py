"""What ONNX says beyond its own node tests: every dtype, defaults, rounding, and the ways to write a file."""

import pickle

import numpy as np
import pytest
from onnx_models import Builder, assert_close, helper, onnx, random, reference, resnet, run_node

from fastconv.onnx import UnsupportedModelError, backend, load
from fastconv.onnx.registry import OPERATORS

FLOAT16 = onnx.TensorProto.FLOAT16
NAMES = {"float": "f4", "double": "f8", "bool": "?", "float16": "f2"}
NAMES.update({f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)})
# Each operator's further inputs and attributes, for an input of shape (1, 4, 2, 2). A tuple is a shape of data.
ARGUMENTS = {
    **dict.fromkeys(["AveragePool", "MaxPool"], ([], {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1]})),
    **dict.fromkeys(["Conv", "ConvTranspose"], ([(4, 4, 1, 2), (4,)], {})),
    **dict.fromkeys(["Expand", "Reshape"], ([[1, 4, 2, 2]], {})),
    **dict.fromkeys([name for name in OPERATORS if name.startswith("Reduce")], ([[1]], {})),
    "BatchNormalization": ([(4,)] * 4, {}),
    "Cast": ([], {"to": FLOAT16}),
    "Clip": ([(), ()], {}),
    "Concat": ([(1, 3, 2, 2)], {"axis": 1}),
    "CumSum": ([1], {"exclusive": 1}),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], ([], {"blocksize": 2})),
    "Gather": ([[1, -1]], {"axis": 1}),
    "GatherElements": ([[[[[1, -1]], [[0, 1]], [[1, 1]], [[0, 0]]]]], {"axis": 2}),
    "GatherND": ([[[0, 3], [0, -2]]], {}),
    "GridSample": ([[[[[-1.0, 1.0], [1.0, -1.0]]]]], {"align_corners": 1}),
    "Gemm": ([(4, 3), (3,)], {"alpha": 0.5, "beta": 2.0}),
    "GroupNormalization": ([(4,), (4,)], {"num_groups": 2}),
    "InstanceNormalization": ([(4,), (4,)], {}),
    "LayerNormalization": ([(2,), (2,)], {}),
    "LRN": ([], {"size": 1}),
    "Mod": ([(2, 2)], {"fmod": 1}),
    "Pad": ([[0, 0, 1, 0, 0, 0, 0, 2], ()], {}),
    "Resize": (["", [1.0, 1, 2, 2]], {}),
    "ScatterElements": ([[[[[1]]]], (1, 1, 1, 1)], {"axis": 2}),
    "ScatterND": ([[[0, 3], [0, -2]], (2, 2, 2)], {}),
    "Slice": ([[1], [3], [1]], {}),
    "Split": ([], {"num_outputs": 1}),
    "Squeeze": ([[0]], {}),
    "Tile": ([[1, 2, 1, 2]], {}),
    "TopK": ([[2]], {"axis": 1, "outputs": 2}),
    "Unsqueeze": ([[0]], {}),
}


def typed_operators():
    elsewhere = {"Constant", "ConstantOfShape", "NonMaxSuppression", "Range", "Scatter", "Upsample", "Where"}
    elsewhere |= {name for name in OPERATORS if name.endswith(("Linear", "Integer", "LSTM"))}  # they take no float64
    for kind in sorted(name for name in set(OPERATORS) - elsewhere - {"GRU", "LSTM", "RNN"} if "Random" not in name):
        schema = onnx.defs.get_schema(kind, 24)
        yield from ((kind, code) for name, code in NAMES.items() if f"tensor({name})" in schema.inputs[0].types)


@pytest.mark.parametrize(("kind", "code"), list(typed_operators()))
def test_every_dtype_that_the_schema_allows(kind, code):
    """Small whole numbers give the same result in every dtype as in float64, but for its rounding."""
    from onnx.reference import ReferenceEvaluator

    schema = onnx.defs.get_schema(kind, 24)
    others, attributes = ARGUMENTS.get(kind, ([(2, 2)] * (schema.min_input - 1), {}))

    def model_and_input(dtype):
        b, generator = Builder(24), np.random.default_rng(0)

        def data(shape):
            return np.asarray(generator.integers(*((0, 2) if code == "?" else (1, 4)), shape), dtype)

        # The LRN of older evaluators covers only as many channels as there are samples.
        input = data({"Gemm": (4, 4), "LRN": (4, 4, 2, 2)}.get(kind, (1, 4, 2, 2)))
        inputs = [data(other) if isinstance(other, tuple) else other for other in others]
        element = helper.np_dtype_to_tensor_dtype(input.dtype)
        output = getattr(b, kind)("x", *inputs, **attributes)
        return b.model(output if isinstance(output, str) else output[0], element=element), input

    wide, input = model_and_input(np.float64)
    (expected,) = ReferenceEvaluator(wide).run(None, {"x": input})
    model, input = model_and_input(code)
    result = load(model)(input)
    expected = expected.astype(code) if expected.dtype == np.float64 else expected
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(result, expected, rtol=2e-3 if code == "f2" else 1e-5, atol=1e-5)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_of_an_empty_batch_to_given_sizes(mode):
    assert run_node("Resize", random(0, 3, 2, 2), "", "", [0, 3, 4, 5], mode=mode).shape == (0, 3, 4, 5)


def test_resize_of_integers():
    assert run_node("Resize", np.uint8([0, 100]), "", [2.0], mode="linear").tolist() == [0, 25, 75, 100]
    overshooting = run_node("Resize", np.uint8([0, 0, 255, 255]), "", [2.0], mode="cubic")
    assert overshooting.tolist() == [0, 0, 0, 58, 197, 255, 255, 255]
    largest = np.full(2, np.iinfo(np.int64).max)
    assert run_node("Resize", largest, "", [2.0], mode="linear").tolist() == [largest[0]] * 4


def test_arithmetic_of_integers():
    assert run_node("PRelu", np.int32([-3, 5]), np.int32([2])).tolist() == [-6, 5]
    bases, exponents = np.int32([2, 1, -1, -1, -3]), np.int32([-1, -4, -3, -2, 3])
    assert run_node("Pow", bases, exponents).tolist() == [0, 1, -1, 1, -27]
    assert run_node("Pow", np.int64([3]), np.uint64([39])).tolist() == [3**39]
    assert run_node("Gemm", np.int32([[4]]), np.int32([[4]]), alpha=0.5).tolist() == [[8]]
    assert run_node("Gemm", *np.int32([[[3]], [[1]], [[1]]]), alpha=0.5, beta=0.5).tolist() == [[2]]
    assert run_node("Gemm", *np.int64([[[2**60 + 1]], [[1]], [[2]]]), beta=-1.0).tolist() == [[2**60 - 1]]


def test_batch_norm_of_one_axis():
    result = run_node("BatchNormalization", np.float32([1, 5]), [3.0], [1.0], [1.0], [4.0], epsilon=0.0)
    assert result.tolist() == [1, 7]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_clip_without_a_bound(dtype):
    input, largest = np.array([np.inf, -np.inf], dtype), np.finfo(dtype).max
    assert run_node("Clip", input, np.zeros((), dtype)).tolist() == [largest, 0]
    assert run_node("Clip", input).tolist() == [largest, -largest]
    assert run_node("Relu", input).tolist() == [np.inf, 0]


@pytest.mark.parametrize("bound", [lambda b: b.CastLike(np.array(0), "x"), lambda b: b.ReduceMean("x", keepdims=0)])
def test_a_computed_bound_takes_one_plan(bound):
    """If the input's values went into the plan, the network would be a constant, with no step to profile."""
    b = Builder()
    model = b.model(b.Clip("x", bound(b)))
    network = load(model)
    for seed in range(2):
        assert_close(network(random(9, seed=seed)), reference(model, random(9, seed=seed)))
    assert any("Clip" in step.name for step in network.profile(random(9), repeats=1))


def test_float16_is_known_wherever_it_comes_from():
    assert run_node("CastLike", np.float32([2049]), np.float16([0])).tolist() == [2048]
    b = Builder()
    like = b.Relu(b.Cast("x", to=FLOAT16))
    result = load(b.model(b.Cast(b.CastLike("x", like), to=onnx.TensorProto.FLOAT)))([2049])
    assert (result.tolist(), result.dtype) == ([2048], np.float32)
    node = helper.make_node("Add", ["a", "b"], ["sum"])
    assert backend.run_node(node, [np.float16([1]), np.float16([2])])[0].dtype == np.float16


def test_file_from_the_float16_converter():
    converter = pytest.importorskip("onnxruntime.transformers.float16")
    model, input = resnet(Builder()), random(1, 3, 32, 32)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(model.graph.output[0].name, 1, None))
    expected = reference(model, input)
    assert_close(load(converter.convert_float_to_float16(model, keep_io_types=True))(input), expected, 5e-3)


def test_nodes_in_any_order():
    model, input = resnet(Builder()), random(1, 3, 32, 32)
    expected = reference(model, input)
    model.graph.node.reverse()
    assert_close(load(model)(input), expected)
    model.graph.node[-1].input[0] = model.graph.node[0].output[0]
    with pytest.raises(ValueError, match="cycle"):
        load(model)


def test_an_initializer_that_is_also_an_input():
    b = Builder()
    model = b.model(b.Add(b.Conv("x", b.Neg([[[-2.0]]])), [1.0]), inputs=("constant0", "x", "constant1"))
    network, x = pickle.loads(pickle.dumps(load(model))), [[[5]]]
    assert [input.name for input in network.inputs] == ["x"]
    assert [input.name for input in network.optional_inputs] == ["constant0", "constant1"]
    for _ in range(2):
        assert network(x).item() == 11
        assert network(x, constant1=[[[3]]]).item() == 13
        assert network(x, constant0=[[[3]]]).item() == -14
        assert network(x, [[[-4]]], [7]).item() == 27
    assert backend.prepare(model).run({"constant1": [0], "x": x})[0].item() == 10
    with pytest.raises(TypeError, match="optionally"):
        network(constant0=x)


def test_no_default_opset():
    b = Builder()
    model = b.model(b.Scaler("x", domain="ai.onnx.ml"))
    model.opset_import[0].CopyFrom(helper.make_opsetid("ai.onnx.ml", 1))
    with pytest.raises(UnsupportedModelError, match=r"Scaler.*ai\.onnx\.ml"):
        load(model)
    assert not backend.is_compatible(model)


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "message"),
    [
        ("Conv", 2, {"pads": [-1, 0]}, "pads"),
        ("Conv", 2, {"strides": [0]}, "strides"),
        ("Conv", 2, {"pads": [1, 1], "auto_pad": "VALID"}, "auto_pad"),
        ("ConvTranspose", 2, {"strides": [1], "dilations": [1, 1]}, "numbers of axes"),
        ("ConvTranspose", 2, {"strides": [2], "output_padding": [2]}, "output_padding"),
        ("MaxPool", 1, {"kernel_shape": [1] * 4}, "3 spatial axes"),
        ("AveragePool", 1, {"kernel_shape": [2], "pads": [2, 0]}, "as wide as the window"),
        ("LRN", 1, {"size": 0}, "size"),
        ("Clip", 1, {"dtypes": [1]}, "dtypes"),
        ("BatchNormalization", 5, {"outputs": 5}, "training"),
    ],
)
def test_attributes_that_cannot_run_are_refused_at_load(kind, inputs, attributes, message):
    b = Builder(13)
    output = np.ravel(getattr(b, kind)(*["x"] * inputs, **attributes))[0]
    with pytest.raises(UnsupportedModelError, match=f"{message}.* {kind}|{kind}.* {message}"):
        load(b.model(str(output)))


def test_weights_of_four_spatial_axes_are_refused_at_load():
    b = Builder()
    with pytest.raises(UnsupportedModelError, match="3 spatial axes in Conv"):
        load(b.model(b.Conv("x", np.ones([1] * 6, np.float32))))


MAGIC = np.float32(12582912)
IDIOMS = {
    "add and subtract": lambda b, x: b.Sub(b.Add(x, MAGIC), MAGIC),
    "with a zero point": lambda b, x: b.Sub(b.Add(x, MAGIC), MAGIC - 128),
    "scaled": lambda b, x: b.Mul(b.Sub(b.Add(b.Mul(x, 0.1), MAGIC), MAGIC), 10.0),
    "clipped between": lambda b, x: b.Sub(b.Clip(b.Add(x, MAGIC), MAGIC - 9, MAGIC + 9), MAGIC),
    "of small numbers": lambda b, x: b.Sub(b.Add(b.Mul(x, 2.0**-20), 12.0), 12.0),
    "floor": lambda b, x: b.Floor(b.Mul(x, 0.1)),
    "round half up": lambda b, x: b.Floor(b.Add(b.Mul(x, 1 / 6), 0.5)),
    "cast": lambda b, x: b.Cast(b.Relu(b.Mul(x, 1 / 9)), to=onnx.TensorProto.INT32),
    "compare": lambda b, x: b.Greater(b.Sub(b.Mul(x, 0.1), 1.0), 0.0),
}


@pytest.mark.parametrize("bias", [None, 0.25, "no convolution"])
@pytest.mark.parametrize("idiom", IDIOMS)
def test_rounding_idioms_are_not_folded(idiom, bias, instruction_set):
    b, input = Builder(), np.random.default_rng(0).integers(-40, 40, (1, 3, 5000)).astype(np.float32) / 4
    x = "x" if isinstance(bias, str) else b.Conv("x", np.ones((2, 3, 1), np.float32), [bias] * 2 if bias else "")
    model = b.model(IDIOMS[idiom](b, x))
    np.testing.assert_array_equal(load(model)(input), reference(model, input)[0])
