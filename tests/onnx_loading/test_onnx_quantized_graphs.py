"""Random graphs with quantisation in any place, since each exporter puts it elsewhere."""

import numpy as np
import pytest
from onnx_models import Builder, random

from fastconv.bench.quantized import compared_layers
from fastconv.onnx import load

pytest.importorskip("onnxruntime")


class RandomGraph:
    """Its values all have the input's size, and any number of channels."""

    def __init__(self, seed):
        self.b = Builder(19, seed)
        self.generator = self.b.generator
        self.usual = self.levels()
        self.values = [(self.rounded("x"), 8)]

    def pick(self, *choices):
        return choices[self.generator.integers(len(choices))]

    def levels(self):
        zero_point = self.pick(np.uint8(0), np.uint8(117), np.uint8(128), np.int8(0), np.int8(-21), np.int8(-128))
        return np.float32(self.generator.uniform(0.01, 0.04)), zero_point

    def rounded(self, value):
        scale, zero_point = self.pick(self.usual, self.levels())
        steps = self.b.QuantizeLinear(value, scale, zero_point)
        return self.b.DequantizeLinear(steps, scale * np.float32(self.pick(1, 1, 1, 1, 1, 1.37)), zero_point)

    def weight(self, *shape, axis=0):
        dtype, lengths = self.pick(np.int8, np.int8, np.uint8), self.pick((), (shape[axis],))
        steps = self.generator.integers(0, 256, shape).astype(dtype)
        scale = self.generator.uniform(0.005, 0.02, lengths) / (steps.size / shape[axis]) ** 0.5
        zero_point = self.generator.integers(*self.pick((0, 1), (-9, 9)), lengths) + 128 * (dtype is np.uint8)
        return self.b.DequantizeLinear(steps, np.float32(scale), np.asarray(zero_point, dtype), axis=axis)

    def convolution(self, x, inputs, outputs):
        kernel, groups = self.pick(1, 1, 3), self.pick(1, 1, int(np.gcd(inputs, outputs)))
        weight = self.weight(outputs, inputs // groups, kernel, kernel)
        return self.b.Conv(x, weight, self.pick("", self.b.normal(outputs)), group=groups, pads=[kernel // 2] * 4)

    def product(self, x, inputs, outputs):
        tokens = self.b.MatMul(self.b.Transpose(x, perm=[0, 2, 3, 1]), self.weight(inputs, outputs, axis=1))
        return self.b.Transpose(self.pick(str, self.rounded)(tokens), perm=[0, 3, 1, 2])

    def grow(self):
        b, (x, width), (other, other_width) = self.b, self.pick(*self.values[-3:]), self.pick(*self.values)
        peer, outputs = self.pick(*(name for name, count in self.values if count == width)), self.pick(5, 8, 64)
        layers = [
            lambda: (self.convolution(x, width, outputs), outputs),
            lambda: (self.product(x, width, outputs), outputs),
            lambda: (b.Add(self.pick(str, self.rounded)(self.convolution(other, other_width, width)), x), width),
            lambda: (self.pick(b.Add, b.Mul, b.Sub)(x, peer), width),
            lambda: (b.Mul(x, self.rounded(b.Sigmoid(b.GlobalAveragePool(peer)))), width),
            lambda: (b.Add(x, self.weight(width, 1, 1)), width),
            lambda: (self.pick(b.Relu, b.Neg, b.HardSwish, lambda x: b.Clip(x, -0.3, 1.1))(x), width),
            lambda: (b.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4), width),
            lambda: (b.Concat(x, other, axis=1), width + other_width),
            lambda: (b.Slice(x, [-1], [width // 3 - width - 1], [1], [-1]), width - width // 3),
            lambda: (b.Pad(x, [0, 1, 0, 0, 0, 2, 0, 0]), width + 3),
            lambda: (b.MaxPool(b.Resize(x, "", [1.0, 1, 2, 2]), kernel_shape=[2, 2], strides=[2, 2]), width),
        ]
        value, channels = self.pick(*layers, *layers[:3])()
        self.values.append((self.pick(str, self.rounded, self.rounded)(value), channels))


@pytest.mark.parametrize("seed", range(25))
def test_random_graph(seed):
    graph = RandomGraph(seed)
    for _ in range(14):
        graph.grow()
    model = graph.b.model(*{name: None for name, _ in [*graph.values[-2:], graph.pick(*graph.values)]})
    for name, (ours, theirs) in compared_layers(model, [random(2, 8, 6, 5)]).items():
        tolerance = 1 if ours.dtype.kind in "iu" else 1e-5 * np.abs(theirs).max()
        np.testing.assert_allclose(ours.astype(float), theirs, rtol=0, atol=tolerance, err_msg=name)
        assert ours.dtype == theirs.dtype
    network = load(model)
    for size in (3, 4, 7):
        results = network(x := random(2, 8, size, size + 1))
    for reused, fresh in zip(results, load(model)(x), strict=True):
        np.testing.assert_array_equal(reused, fresh)
