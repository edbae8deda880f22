"""Small ONNX networks with random weights, and ONNX Runtime as their reference."""

import os

import numpy as np
import pytest

from fastconv.onnx import load

onnx = pytest.importorskip("onnx")
helper = onnx.helper


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Builder:
    """``builder.Relu(x)`` adds a node and returns its output's name. Inputs that are not names become constants."""

    def __init__(self, opset=17, seed=0):
        self.opset, self.generator, self.nodes, self.constants = opset, np.random.default_rng(seed), [], []

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{kind}{len(self.nodes)}" + "'" * index for index in range(outputs)]
            self.nodes.append(helper.make_node(kind, list(map(self.named, inputs)), names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def named(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == float and not isinstance(value, np.ndarray) else array
        self.constants.append(onnx.numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def normal(self, *shape, scale=1.0):
        return (self.generator.standard_normal(shape) * scale).astype(np.float32)

    def conv(self, x, inputs, outputs, kernel=3, stride=1, group=1, rank=2, **attributes):
        scale = (inputs // group * kernel**rank) ** -0.5
        weight = self.normal(outputs, inputs // group, *[kernel] * rank, scale=scale)
        attributes = attributes or {"pads": [kernel // 2] * 2 * rank}
        return self.Conv(x, weight, self.normal(outputs, scale=0.2), strides=[stride] * rank, group=group, **attributes)

    def norm(self, x, channels):
        scale, bias, mean, spread = self.normal(4, channels, scale=0.3)
        return self.BatchNormalization(x, 1 + scale, bias, mean, 0.5 + spread**2)

    def conv_norm(self, x, inputs, outputs, *arguments):
        return self.norm(self.conv(x, inputs, outputs, *arguments), outputs)

    def dense(self, x, inputs, outputs):
        return self.Gemm(x, self.normal(outputs, inputs, scale=inputs**-0.5), self.normal(outputs), transB=1)

    def model(self, *outputs, shape=None, inputs=("x",), element=onnx.TensorProto.FLOAT):
        declared = [helper.make_tensor_value_info(name, element, shape) for name in inputs]
        graph = helper.make_graph(
            self.nodes, "test", declared, list(map(helper.make_empty_tensor_value_info, outputs)), self.constants
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8)


def run_node(kind, *inputs, opset=21, **attributes):
    """One operator's result. Its first input is the network's, and the others are constants."""
    b, first = Builder(opset), np.asarray(inputs[0])
    element = helper.np_dtype_to_tensor_dtype(first.dtype)
    return load(b.model(getattr(b, kind)("x", *inputs[1:], **attributes), element=element))(first)


def resnet(b):
    x = b.MaxPool(b.Relu(b.conv_norm("x", 3, 24, 7, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = b.Relu(b.Add(b.conv_norm(b.Relu(b.conv_norm(x, 24, 24)), 24, 24), x))
    y = b.conv_norm(b.Relu(b.conv_norm(b.Relu(b.conv_norm(x, 24, 16, 1)), 16, 16, 3, 2)), 16, 64, 1)
    x = b.Relu(b.Sum(y, b.conv_norm(x, 24, 64, 1, 2)))
    return b.model(b.dense(b.Flatten(b.GlobalAveragePool(x)), 64, 10))


def mobilenet(b):
    def relu6(x):
        return b.Clip(x, 0.0, 6.0)

    x = b.HardSwish(b.norm(b.conv(b.Pad("x", [0, 0, 0, 0, 0, 0, 1, 1]), 3, 16, 3, 2, auto_pad="VALID"), 16))
    x = b.Add(x, b.conv_norm(relu6(b.conv_norm(relu6(b.conv_norm(x, 16, 72, 1)), 72, 72, 3, 1, 72)), 72, 16, 1))
    x = b.conv(b.conv_norm(x, 16, 40, 1), 40, 40, 5, 2, 40, auto_pad="SAME_UPPER")
    x = b.Mul(x, b.HardSigmoid(x, alpha=1 / 6))
    gate = b.conv(b.Relu(b.conv(b.ReduceMean(x, axes=[2, 3]), 40, 8, 1)), 8, 40, 1)
    x = b.conv_norm(b.Mul(b.HardSigmoid(gate), x), 40, 24, 1)
    x = b.ReduceMean(b.Mul(b.Sigmoid(x), x), axes=[-1, -2], keepdims=0)
    return b.model(b.Add(b.MatMul(x, b.normal(24, 10)), b.normal(10)))


def alexnet(b):
    x = b.LRN(b.Relu(b.conv("x", 3, 20, 11, 4)), size=5, alpha=0.3)
    x = b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[0, 0, 1, 1])
    x = b.LRN(b.Relu(b.conv(x, 20, 32, 5, 1, 2)), size=3, alpha=0.5, beta=0.6, bias=2.0)
    x = b.Resize(x, "", "", b.Concat(b.Slice(b.Shape(x), [0], [2]), [3, 3], axis=0), mode="linear")
    x = b.Dropout(b.Relu(b.dense(b.Reshape(x, [0, -1]), 288, 50)))
    return b.model(b.Softmax(b.dense(x, 50, 10)))


def unet(b):
    top = b.Relu(b.conv(b.Relu(b.conv("x", 3, 16)), 16, 16))
    middle = b.conv(b.AveragePool(top, kernel_shape=[2, 2], strides=[2, 2]), 16, 20)
    middle = b.LeakyRelu(b.InstanceNormalization(middle, b.normal(20), b.normal(20)))
    bottom = b.Relu(b.conv(b.MaxPool(middle, kernel_shape=[2, 2], strides=[2, 2]), 20, 32))
    up = b.ConvTranspose(bottom, b.normal(32, 12, 2, 2, scale=0.2), b.normal(12), strides=[2, 2])
    x = b.Relu(b.conv(b.Concat(middle, b.Relu(b.norm(up, 12)), axis=1), 32, 16))
    x = b.Concat(b.Resize(x, "", [1.0, 1, 2, 2], mode="linear"), top, axis=1)
    return b.model(b.conv(b.Relu(b.conv(x, 32, 16)), 16, 5, 1))


def tower(b):
    x = b.Relu(b.conv_norm("x", 3, 32))
    for _ in range(3):
        x = b.Relu(b.Add(x, b.conv_norm(b.Relu(b.conv_norm(x, 32, 32)), 32, 32)))
    policy = b.LogSoftmax(b.Flatten(b.conv_norm(x, 32, 2, 1)))
    value = b.Tanh(b.dense(b.Flatten(b.GlobalMaxPool(b.Relu(b.conv_norm(x, 32, 4, 1)))), 4, 1))
    return b.model(policy, value)


NETWORKS = [resnet, mobilenet, alexnet, unet, tower]


def reference(model, *inputs):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = pytest.importorskip("onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, {found.name: array for found, array in zip(session.get_inputs(), inputs, strict=True)})


def assert_close(results, expected, tolerance=2e-5):
    for actual, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(initial=0))
