"""Files as ONNX Runtime's quantiser writes them. A step's difference grows, so each layer is compared alone."""

import logging

import numpy as np
import pytest
from onnx_models import Builder, alexnet, helper, mobilenet, onnx, random, reference, resnet, unet

from fastconv.bench.quantized import compared_layers
from fastconv.onnx import load

quantization = pytest.importorskip("onnxruntime.quantization")
SIGNED, UNSIGNED = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
SHAPE = (2, 3, 40, 36)
SETTINGS = {
    "default": {},
    "unsigned per channel": {"activation_type": UNSIGNED, "per_channel": True},
    "asymmetric weights": {"activation_type": UNSIGNED, "weight_type": UNSIGNED, "per_channel": True},
    "symmetric": {"extra_options": {"ActivationSymmetric": True}},
}


def branches(b):
    x = b.LeakyRelu(b.conv("x", 3, 24, 3, 2))
    left, right = b.Split(b.conv(x, 24, 36, 3, 1, 3), [10, 26], axis=1, outputs=2)
    x = b.Concat(b.Relu(b.conv(right, 26, 7, 1)), left, b.Sigmoid(x), axis=1)
    small = b.conv(b.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]), 41, 41, 1)
    x = b.Where(np.arange(18) % 3 > 0, b.Resize(small, "", [1.0, 1, 2, 2]), x)
    tokens = b.MatMul(b.Transpose(b.Reshape(x, [0, 41, -1]), perm=[0, 2, 1]), b.normal(41, 12, scale=0.2))
    tokens = b.Add(tokens, b.normal(12))
    return b.model(b.Softmax(b.MatMul(b.Transpose(tokens, perm=[0, 2, 1]), b.Mul(tokens, 0.02))))


class Pictures(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": random(*SHAPE, seed=seed)} for seed in (1, 2)])

    def get_next(self):
        return next(self.batches, None)


def quantized(model, folder, quantize, *arguments, shape=SHAPE, **settings):
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [None, *shape[1:]]))
    for output, array in zip(model.graph.output, reference(model, random(*shape)), strict=True):
        output.CopyFrom(helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, [None] * array.ndim))
    logging.disable(logging.WARNING)
    try:
        quantize(model, folder / "model.onnx", *arguments, **settings)
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(folder / "model.onnx")


def check_layers(model, x):
    layers = compared_layers(model, [x])
    output, expected = layers.pop(model.graph.output[0].name)
    np.testing.assert_allclose(output, expected, atol=1e-4 * np.abs(expected).max(), strict=True)
    assert layers
    for name, (array, wanted) in layers.items():
        assert (array.shape, array.dtype) == (wanted.shape, wanted.dtype)
        steps = np.abs(array.astype(int) - wanted)
        assert steps.max() <= 1, name
        # A mean of few integers often lies on a tie, and ONNX Runtime truncates the integers that it resizes.
        assert steps.sum() <= 2 + array.size * (0.5 if "Pool" in name or "Resize" in name else 0.01), name


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("build", [resnet, mobilenet, alexnet, unet, branches])
def test_static_quantisation(build, form, settings, tmp_path):
    options = {"quant_format": quantization.QuantFormat[form], **SETTINGS[settings]}
    # Without this, the quantiser leaves Where as it is, and drops its inputs.
    options["extra_options"] = {"ForceQuantizeNoInputCheck": build is branches, **options.get("extra_options", {})}
    model = quantized(build(Builder()), tmp_path, quantization.quantize_static, Pictures(), **options)
    check_layers(model, random(*SHAPE))


def test_activations_of_16_bits(tmp_path):
    options = {"activation_type": quantization.QuantType.QUInt16, "extra_options": {"UseQDQContribOps": True}}
    model = quantized(resnet(Builder()), tmp_path, quantization.quantize_static, Pictures(), **options)
    check_layers(model, random(*SHAPE))


@pytest.mark.parametrize("settings", [{}, {"weight_type": UNSIGNED}, {"per_channel": True}], ids=str)
@pytest.mark.parametrize("build", [resnet, mobilenet, branches])
def test_dynamic_quantisation(build, settings, tmp_path):
    check_layers(quantized(build(Builder()), tmp_path, quantization.quantize_dynamic, **settings), random(*SHAPE))


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantisation_of_an_lstm(per_channel, tmp_path):
    b, x = Builder(), random(9, 2, 12)
    weights = b.normal(2, 32, 12, scale=0.3), b.normal(2, 32, 8, scale=0.3), b.normal(2, 64)
    model = b.model(b.LSTM("x", *weights, hidden_size=8, direction="bidirectional"))
    (exact,) = reference(model, x)
    model = quantized(model, tmp_path, quantization.quantize_dynamic, shape=x.shape, per_channel=per_channel)
    assert [node.op_type for node in model.graph.node] == ["DynamicQuantizeLSTM"]
    np.testing.assert_allclose(load(model)(x), exact, atol=0.02)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_resnet_keeps_its_activations_in_8_bits(form, settings, tmp_path):
    b = Builder()
    x = b.MaxPool(b.Relu(b.conv(b.Pad("x", [0, 0, 0, 0, 0, 0, 1, 1]), 3, 16)), kernel_shape=[2, 2], strides=[2, 2])
    x = b.Relu(b.Add(b.conv(b.Relu(b.conv(x, 16, 16)), 16, 16), x))
    model = b.model(b.conv(b.Concat(b.Resize(x, "", [1.0, 1, 2, 2]), b.conv("x", 3, 5), axis=1), 21, 4))
    options = {"quant_format": quantization.QuantFormat[form], **SETTINGS[settings]}
    model = quantized(model, tmp_path, quantization.quantize_static, Pictures(), **options)
    check_layers(model, random(*SHAPE))
    steps = [step.operation for step in load(model).profile(random(*SHAPE), repeats=1)]
    assert steps.count("8-bit convolution") == 5 and "convolution" not in steps
    # The quantiser leaves a Relu in floats where the levels are symmetric.
    if settings != "symmetric":
        assert steps.count("dequantize") == 1 and "8-bit add" not in steps
