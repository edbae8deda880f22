"""ONNX's own tests of every supported operator."""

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

from fastconv.onnx import UnsupportedModelError, backend  # noqa: E402
from fastconv.onnx.loading import OPSETS  # noqa: E402
from fastconv.onnx.registry import OPERATORS  # noqa: E402

# The cases that are not run for their values, by why. Each must be refused with a message that matches the last item.
EXCLUDED = [
    ("types that NumPy lacks, and strings", r"(?i)bfloat16|float(4|6e|8)|int[24](?![0-9])|string", r"type|to=\d+"),
    ("sequences and optional values", "identity_(sequence|opt)", "not tensors"),
    ("training", "batchnorm.*training|training_dropout(?!_zero_ratio)", "training"),
    ("the indices of a max pool", "maxpool_with_argmax", "output 2 of MaxPool"),
    ("cropping inside Resize", "tf_crop_and_resize", "tf_crop_and_resize"),
]
# These spell LogSoftmax out as Log(ReduceSum(Exp)), whose sum rounds to 1, yet expect the operator's own result.
# ONNX's reference evaluator and ONNX Runtime both give 0 for them, so they are compared with the evaluator.
ROUNDED_AWAY = "logsoftmax_small_log_probability_float(32|64).*expanded"


def collect():
    """Importing a module makes its cases. Those of other operators would take long."""
    wanted = {name.lower() for name in OPERATORS} | {"rangeop"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "") in wanted | {"batchnorm", "instancenorm"}:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    cases = node_cases._NodeTestCases
    return [case for case in cases if all(node.op_type in OPERATORS for node in case.model.graph.node)]


CASES = collect()


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def prepared(case, variables):
    """The case's model with all but its first `variables` inputs made constants, and its inputs."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    # A case has the opset in which its operator last changed.
    model.opset_import[0].version = max(model.opset_import[0].version, OPSETS[0])
    inputs = [as_array(value) for value in case.data_sets[0][0]]
    for declared, value in list(zip(model.graph.input, inputs, strict=True))[variables:]:
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), declared.name))
    return model, inputs[:variables]


def test_every_operator_has_cases():
    assert {node.op_type for case in CASES for node in case.model.graph.node} == set(OPERATORS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    refusal = next((message for _, names, message in EXCLUDED if re.search(names, case.name)), None)
    count = len(case.model.graph.input)
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            backend.run_model(*prepared(case, count))
        return
    outputs = case.data_sets[0][1]
    if re.search(ROUNDED_AWAY, case.name):
        outputs = ReferenceEvaluator(case.model).run(None, {"x": case.data_sets[0][0][0]})
    for variables in {count, min(count, 1), 0}:
        results = backend.run_model(*prepared(case, variables))
        for actual, expected in zip(results, map(as_array, outputs), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol)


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
    model.graph.node[0].op_type = "Det"
    assert not backend.is_compatible(model)
