"""ONNX's own tests of every operator."""

import importlib
import pkgutil
import re
import warnings

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx import numpy_helper  # noqa: E402
from onnx.backend.test.case import node as node_cases  # noqa: E402
from onnx.reference import ReferenceEvaluator  # noqa: E402

from fastconv.onnx import UnsupportedModelError, backend, control  # noqa: E402
from fastconv.onnx.data import DTYPES  # noqa: E402
from fastconv.onnx.loading import OPSETS  # noqa: E402
from fastconv.onnx.registry import OPERATORS  # noqa: E402

# The cases on plain numeric tensors that are refused at load, by why, with their names and what the message must say.
REFUSED = [
    ("training", "batchnorm.*training|training_dropout(?!_zero_ratio)", "training"),
    ("optimisers", "adagrad|adam|momentum", "ai.onnx.preview.training"),
    ("decoding pictures", "image_decoder", "ImageDecoder"),
    ("cropping inside Resize", "tf_crop_and_resize", "tf_crop_and_resize"),
    ("the batched Scan of opset 8", "test_scan_sum", "Scan of opset 8"),
]
# These run, but do not count as passed, since they are held to something else than the case's own values.
RANDOM = "bernoulli"
# They spell LogSoftmax out as Log(ReduceSum(Exp)), whose sum rounds to 1, yet expect the operator's own result.
# ONNX's reference evaluator and ONNX Runtime both give 0 for them, so they are compared with the evaluator.
ROUNDED_AWAY = "logsoftmax_small_log_probability_float(32|64).*expanded"
# They expect float16's rounding after each step, within less than one unit in the last place.
ROUNDED_OFTEN = "attention_4d_causal_fp16"


def collect():
    """Importing a module makes its cases."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(node_cases.__path__):
            importlib.import_module(f"{node_cases.__name__}.{module.name}")
    return node_cases._NodeTestCases


def is_plain(case):
    return all(
        value.type.tensor_type.elem_type in DTYPES for value in (*case.model.graph.input, *case.model.graph.output)
    )


CASES = [case for case in collect() if is_plain(case)]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def prepared(case, variables):
    """The case's model with all but its first `variables` inputs made constants, and its inputs."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    # A case has the opset in which its operator last changed.
    for entry in model.opset_import:
        entry.version = entry.version if entry.domain else max(entry.version, OPSETS[0])
    inputs = [as_array(value) for value in case.data_sets[0][0]]
    for declared, value in list(zip(model.graph.input, inputs, strict=True))[variables:]:
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), declared.name))
    return model, inputs[:variables]


def test_every_operator_has_cases():
    covered = {node.op_type for case in CASES for node in case.model.graph.node}
    assert all(name.startswith(("Random", "com.microsoft")) for name in {*OPERATORS, *control.OPERATORS} - covered)


def test_the_share_of_cases_that_pass():
    """`test_node` holds all others to their own values and tolerances."""
    others = "|".join([*(names for _, names, _ in REFUSED), RANDOM, ROUNDED_AWAY, ROUNDED_OFTEN])
    assert sum(not re.search(others, case.name) for case in CASES) >= 0.95 * len(CASES) > 1000


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    if refusal := next((message for _, names, message in REFUSED if re.search(names, case.name)), None):
        with pytest.raises(ValueError, match=refusal):
            backend.prepare(prepared(case, 0)[0])
        return
    outputs, count = case.data_sets[0][1], len(case.model.graph.input)
    if re.search(ROUNDED_AWAY, case.name):
        outputs = ReferenceEvaluator(case.model).run(None, {"x": case.data_sets[0][0][0]})
    for variables in {count, min(count, 1), 0}:
        model, inputs = prepared(case, variables)
        runner = backend.prepare(model)
        results, types = runner.run(inputs), runner.network.output_types
        for actual, declared, expected in zip(results, types, map(as_array, outputs), strict=True):
            assert (actual.shape, actual.dtype, declared.dtype) == (expected.shape, expected.dtype, expected.dtype)
            if re.search(RANDOM, case.name):
                assert set(actual.flat) <= {0, 1}
            else:
                rtol = 2**-9 if re.search(ROUNDED_OFTEN, case.name) else case.rtol
                np.testing.assert_allclose(actual, expected, rtol=rtol, atol=case.atol)


def test_other_types_are_refused_at_load():
    for case in collect():
        if not is_plain(case):
            with pytest.raises(UnsupportedModelError):
                backend.prepare(case.model)


def test_backend_interface():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["difference"])
    first, second = np.float32([3, 5]), np.float32([1, 1])
    assert backend.run_node(node, [first, second])["difference"].tolist() == [2, 4]
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    model, (input,) = prepared(next(case for case in CASES if case.name == "test_relu"), 1)
    for inputs in (input, [input], {"x": input}):
        np.testing.assert_array_equal(backend.prepare(model).run(inputs)[0], np.maximum(input, 0))
    assert backend.is_compatible(model)
    with pytest.raises(UnsupportedModelError, match="CPU"):
        backend.prepare(model, "CUDA")
    model.graph.node[0].op_type = "Frobnicate"
    assert not backend.is_compatible(model)
