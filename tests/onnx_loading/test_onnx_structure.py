"""Functions, subgraphs, older opsets, random numbers, the reference's operators, and what a file declares."""

import pickle

import numpy as np
import pytest
from onnx_models import Builder, assert_close, onnx, random, reference, resnet

from fastconv.onnx import UnsupportedModelError, load

parser = pytest.importorskip("onnx.parser")


def parsed(text, opset=18):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]>{text}')


def test_functions():
    model = parsed("""
        model (float[N] x) => (float[N] y, float[N] z) {
            inner = own.Twice <slope = 0.5> (x)
            y, unused = own.Leak(inner, x)
            z, unread = own.Leak(x)
        }
        <domain: "own", opset_import: ["": 18, "own": 1]>
        Twice <slope> (x) => (y) {
            inner, first = own.Leak <slope: float = @slope> (x)
            y, second = own.Leak <slope: float = @slope> (inner)
        }
        <domain: "own", opset_import: ["": 18]>
        Leak <slope: float = 0.25> (x, lower) => (y, inner) {
            inner = LeakyRelu <alpha: float = @slope> (x)
            largest = Constant <value = float {3}> ()
            y = Clip(inner, , largest)
        }
    """)
    y, z = load(model)([-16, 2, 5])
    assert (y.tolist(), z.tolist()) == ([-1, 2, 3], [-4, 2, 3])


def test_a_function_that_calls_itself():
    model = parsed("""
        model (float[N] x) => (float[N] y) { y = own.Again(x) }
        <domain: "own", opset_import: ["own": 1]>
        Again (x) => (y) { y = own.Again(x) }
    """)
    with pytest.raises(ValueError, match="nested past the limit"):
        load(model)


NESTED = """
    model (float[1, 1, N] x) => (float[1, 1, M] y, float[K] sums, int64 length) <float[1, 1, 2] weight = {1, -0.5}> {
        many = Constant <value = int64 {4}> ()
        yes = Constant <value = bool {1}> ()
        y, sums = Loop(many, yes, x) <body = step (int64 i, bool going, float[1, 1, A] now)
            => (bool more, float[1, 1, B] next, float sum) {
            sum = ReduceSum <keepdims = 0> (now)
            is_large = Greater(sum, mean)
            next = If(is_large) <
                then_branch = shorter () => (float[1, 1, C] result) { result = Conv(now, weight) },
                else_branch = longer () => (float[1, 1, D] result) { result = Concat <axis = 2> (now, x) }
            >
            size = Size(next)
            most = Constant <value = int64 {12}> ()
            more = Less(size, most)
        }>
        mean = ReduceMean <keepdims = 0> (x)
        length = Size(y)
    }
"""


def test_subgraphs_read_outer_values_and_change_shapes():
    model = parsed(NESTED)
    network = pickle.loads(pickle.dumps(load(model)))
    model.graph.node.insert(0, model.graph.node.pop(3))
    for seed in range(6):
        input = random(1, 1, 5 + seed % 2, seed=seed)
        assert_close(network(input), reference(model, input))


def test_a_loop_of_no_iterations():
    y, sums, _ = load(parsed(NESTED.replace("{4}", "{0}")))([[[1, 2]]])
    assert (y.tolist(), sums.shape) == ([[[1, 2]]], (0,))


def test_a_branch_is_checked_at_load():
    with pytest.raises(UnsupportedModelError, match="Frobnicate"):
        load(parsed(NESTED.replace("Conv", "Frobnicate")))
    with pytest.raises(ValueError, match="reads 'absent'"):
        load(parsed(NESTED.replace("(now, x)", "(now, absent)")))


def test_scan_along_other_axes_and_backward():
    model = parsed("""
        model (float[2] start, float[2, N] x) => (float[2] total, float[2, N] y) {
            total, y = Scan(start, x) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
                scan_output_directions = [1],
                body = step (float[2] before, float[2] item) => (float[2] after, float[2] copy) {
                    after = Add(before, item)
                    copy = Identity(after)
                }
            >
        }
    """)
    total, y = load(model)([0, 10], [[1, 2, 3], [4, 5, 6]])
    assert (total.tolist(), y.tolist()) == ([6, 25], [[6, 5, 3], [25, 21, 16]])


@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize("batch", [1, "batch"])
def test_older_opsets(opset, batch, tmp_path):
    model, input = resnet(Builder(opset)), random(1, 3, 16, 16)
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [batch, 3, 16, 16]))
    expected = reference(model, input)
    onnx.save(model, tmp_path / "old.onnx", save_as_external_data=True)
    assert_close(load(tmp_path / "old.onnx")(input), expected)


def test_upsample_of_opset_7():
    b = Builder(7)
    assert load(b.model(b.Upsample("x", scales=[2.0])))([1, 5]).tolist() == [1, 1, 5, 5]


def test_opset_6():
    text = """
        model (float[1, 2, 2] x) => (float[1, 2, 2] y) <float[2] terms = {1, -5}, float[2] slopes = {2, 3}> {
            sum = Add <broadcast = 1, axis = 1> (x, terms)
            y = PRelu(sum, slopes)
        }
    """
    assert load(parsed(text, 6))([[[-2, 0], [1, 9]]]).tolist() == [[[-2, 1], [-12, 4]]]


def test_the_profile_marks_the_reference():
    b = Builder(23)
    model, input = b.model(b.Det(b.RMSNormalization("x", b.normal(3)))), random(4, 3, 3)
    network = load(model)
    assert_close(network(input), reference(model, input))
    marked = [step.operation for step in network.profile(input, repeats=1) if "onnx.reference" in step.operation]
    assert len(marked) == 1 and "Det" in marked[0]
    assert_close(pickle.loads(pickle.dumps(network))(input), reference(model, input))


def test_the_reference_runs_once_on_constants():
    b = Builder()
    model, input = b.model(b.Conv("x", b.LpNormalization(b.normal(4, 3, 1, 1), axis=1))), random(1, 3, 2, 2)
    network = load(model)
    assert_close(network(input), reference(model, input))
    assert [step.operation for step in network.profile(input, repeats=1)] == ["convolution"]


def test_group_normalization_of_opset_18():
    """It has a scale and a bias for each group."""
    b, input = Builder(18), random(2, 6, 3, 3)
    scale, bias = b.normal(2, 2)
    rows = input.reshape(2, 2, -1)
    expected = (rows - rows.mean(2, keepdims=True)) / rows.std(2, keepdims=True) * scale[:, None] + bias[:, None]
    network = load(b.model(b.GroupNormalization("x", scale, bias, num_groups=2, epsilon=0.0)))
    assert_close(network(input), [expected.reshape(input.shape)])


def test_random_numbers():
    b = Builder()
    normal, again = (b.RandomNormalLike("x", mean=3.0, scale=2.0) for _ in range(2))
    network = load(b.model(normal, again, b.RandomUniform(shape=[10_000], low=-1.0, high=4.0, seed=7.0)))
    first, second = (network(np.zeros(10_000)) for _ in range(2))
    assert abs(first[0].mean() - 3) < 0.2 and abs(first[0].std() - 2) < 0.2
    assert -1 <= first[2].min() < -0.9 and 3.9 < first[2].max() <= 4
    assert (first[0] != first[1]).any() and (first[0] != second[0]).any() and (first[2] == second[2]).all()


@pytest.mark.parametrize(("reader", "expected"), [("Mul(half, one)", 2049), ("Identity(half)", 2048)])
def test_an_input_cast_to_float16(reader, expected):
    model = parsed(f"""model (float[1] x) => (float[1] y) {{
        half = Cast <to = 10> (x)
        unit = Constant <value = float {{1}}> ()
        one = Cast <to = 10> (unit)
        read = {reader}
        y = Cast <to = 1> (read)
    }}""")
    assert load(model)([2049]).tolist() == [expected]


def test_what_a_file_declares():
    model = parsed("model (float16[N, 3] x) => (float16[N, 3] y, int64[N, 1] best) { y = Relu(x) best = ArgMax(x) }")
    onnx.helper.set_model_props(model, {"names": "['chat', '猫']"})
    network = pickle.loads(pickle.dumps(load(model)))
    assert network.outputs == ("y", "best")
    assert network.output_types == (("y", np.float16, (None, 3)), ("best", np.int64, (None, 1)))
    assert network.metadata == {"names": "['chat', '猫']"}
