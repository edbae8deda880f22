"""Seeded random graphs, rich in what gets fused, against ONNX Runtime with its own fusions off."""

import math

import numpy as np
import pytest
from onnx_models import Builder, assert_close, random, reference

import fastconv as fc

WIDTHS = [3, 4, 8, 12, 16, 19, 24, 32, 40]


def tanh_gelu(b, x):
    inner = b.Mul(b.Add(x, b.Mul(b.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return b.Mul(b.Mul(x, 0.5), b.Add(b.Tanh(inner), 1.0))


# As exporters spell them, and near misses that must not be taken for them.
ACTIVATIONS = [
    *(
        lambda b, x, kind=kind: getattr(b, kind)(x)
        for kind in ["Relu", "Sigmoid", "Tanh", "HardSwish", "Mish", "Elu", "Softplus"]
    ),
    lambda b, x: b.Relu(x),
    lambda b, x: b.Clip(x, 0.0, 6.0),
    lambda b, x: b.Min(b.Max(x, -0.5), 1.0),
    lambda b, x: b.LeakyRelu(x, alpha=0.1),
    lambda b, x: b.Where(b.Greater(x, 0.0), x, b.Mul(x, 0.2)),
    lambda b, x: b.Mul(x, b.Sigmoid(x)),
    lambda b, x: b.Mul(b.Sigmoid(x), x),
    lambda b, x: b.Mul(x, b.Sigmoid(b.Mul(x, 1.702))),
    lambda b, x: b.Div(x, b.Add(b.Exp(b.Neg(x)), 1.0)),
    lambda b, x: b.Mul(x, b.HardSigmoid(x, alpha=1 / 6)),
    lambda b, x: b.Mul(x, b.HardSigmoid(x)),
    lambda b, x: b.Div(b.Mul(x, b.Clip(b.Add(x, 3.0), 0.0, 6.0)), 6.0),
    lambda b, x: b.Div(b.Mul(x, b.Clip(b.Add(x, 1.0), 0.0, 2.5)), 6.0),
    lambda b, x: b.Mul(x, b.Tanh(b.Softplus(x))),
    lambda b, x: b.Gelu(x),
    lambda b, x: b.Gelu(x, approximate="tanh"),
    lambda b, x: b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, math.sqrt(2))), 1.0)), 0.5),
    lambda b, x: b.Mul(b.Mul(x, 0.5), b.Add(b.Erf(b.Mul(x, math.sqrt(0.5))), 1.0)),
    lambda b, x: b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, 1.5)), 1.0)), 0.5),
    tanh_gelu,
]


class Grower:
    """Each block takes maps of (batch, `width`, any, any), and returns maps of that size with their width."""

    def __init__(self, seed):
        self.b, self.generator = Builder(20, seed), np.random.default_rng(seed)
        #: Values of the input's size, which later blocks may read again and the model may return.
        self.earlier = []

    def pick(self, *options):
        return options[self.generator.integers(len(options))]

    def activate(self, x):
        return self.pick(*ACTIVATIONS)(self.b, x)

    def vector(self, *shape):
        return 1 + self.b.normal(*shape, scale=0.3)

    def spelt_norm(self, x, axes):
        b = self.b
        centred = b.Sub(x, b.ReduceMean(x, axes))
        squares = b.Pow(centred, 2.0) if self.pick(0, 1) else b.Mul(centred, centred)
        return b.Div(centred, b.Sqrt(b.Add(b.ReduceMean(squares, axes), 0.01)))

    def layer_norm(self, x, width):
        b, scale, bias = self.b, self.vector(width), self.b.normal(width)
        if self.pick(0, 1):
            return b.LayerNormalization(x, scale, bias, epsilon=0.01)
        return b.Add(b.Mul(self.spelt_norm(x, [-1]), scale), bias)

    def normalise(self, x, width):
        b, kind = self.b, self.pick("batch", "batch", "instance", "group", "channels")
        if kind == "batch":
            return b.norm(x, width)
        if kind == "instance":
            return b.InstanceNormalization(x, self.vector(width), b.normal(width), epsilon=0.01)
        if kind == "group":
            groups = self.pick(*(count for count in (1, 2, 4) if width % count == 0))
            ones, rows = np.ones(groups, np.float32), b.Reshape(x, [0, groups, -1])
            x = b.Reshape(b.InstanceNormalization(rows, ones, 0 * ones, epsilon=0.01), b.Shape(x))
        else:
            x = self.spelt_norm(x, [1])
        return b.Add(b.Mul(x, self.vector(width, 1, 1)), b.normal(width, 1, 1))

    def convolution(self, x, width):
        b, outputs, kernel = self.b, self.pick(*WIDTHS), self.pick(1, 1, 3, 3, 5)
        groups = self.pick(1, 1, math.gcd(width, outputs))
        if self.pick(0, 0, 0, 1):
            padded = b.Pad(x, [0, 0, kernel // 2, kernel // 2] * 2, mode=self.pick("constant", "reflect", "edge"))
            x = b.conv(padded, width, outputs, kernel, 1, groups, auto_pad="VALID")
        else:
            x = b.conv(x, width, outputs, kernel, 1, groups)
        self.earlier.append((x, outputs))
        x = self.normalise(x, outputs) if self.pick(0, 1) else x
        return self.activate(x) if self.pick(0, 1, 1) else x, outputs

    def pre_activation(self, x, width):
        return self.convolution(self.activate(self.normalise(x, width)), width)

    def excite(self, x, width):
        b = self.b
        means = b.GlobalAveragePool(x) if self.pick(0, 1) else b.ReduceMean(x, [2, 3])
        gate = b.conv(self.activate(b.conv(means, width, 5, 1)), 5, width, 1)
        gate = self.pick(b.Sigmoid, b.HardSigmoid)(gate)
        return b.Mul(*self.pick((x, gate), (gate, x))), width

    def bottleneck(self, x, width):
        b, wide = self.b, self.pick(24, 48, 72)
        y = self.activate(b.conv_norm(x, width, wide, 1))
        y = self.activate(b.conv_norm(y, wide, wide, self.pick(3, 5), 1, wide))
        y = b.conv_norm(self.excite(y, wide)[0] if self.pick(0, 1) else y, wide, width, 1)
        y = b.Add(*self.pick((x, y), (y, x)))
        return self.activate(y) if self.pick(0, 1) else y, width

    def arithmetic(self, x, width):
        b = self.b
        for _ in range(self.pick(1, 2, 4)):
            maps = [name for name, count in self.earlier if count == width]
            other = self.pick(0.7, self.vector(width, 1, 1), b.ReduceMean(x, [self.pick(1, 2, 3)]), self.pick(x, *maps))
            function = self.pick(b.Add, b.Sub, b.Max, lambda first, second: b.Mul(first, b.Tanh(second)))
            x = function(*self.pick((x, other), (other, x)))
            x = self.pick(x, b.Mul(x, self.vector(width, 1, 1)), b.Div(x, 1.5), self.activate(x))
        return x, width

    def concatenation(self, x, width):
        parts = [(x, width), self.pick(*self.earlier), self.convolution(x, width)][: self.pick(2, 3)]
        names, widths = zip(*parts[:: self.pick(1, -1)], strict=True)
        self.earlier.append((self.b.Concat(*names, axis=1), sum(widths)))
        return self.pick(self.convolution, self.pre_activation)(*self.earlier[-1])

    def split(self, x, width):
        b, half = self.b, self.pick(4, 8, 10, 16)
        x = self.activate(b.conv(x, width, 2 * half, 1))
        if self.pick(0, 1):
            first, second = b.Split(x, [half, half], axis=1, outputs=2)
        else:
            first, second = b.Slice(x, [0], [half], [1]), b.Slice(x, [half], [2 * half], [1])
        if self.pick(0, 0, 1):
            return b.Mul(b.Tanh(first), b.Sigmoid(second)), half
        x = b.Concat(first, second, b.Add(second, self.activate(b.conv(second, half, half))), axis=1)
        if self.pick(0, 1):
            groups = b.Reshape(x, b.Concat([0, 3, half], b.Shape(x, start=2), axis=0))
            x = b.Reshape(b.Transpose(groups, perm=[0, 2, 1, 3, 4]), b.Shape(x))
        return x, 3 * half

    def hourglass(self, x, width):
        b, pool = self.b, {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}
        y = self.pick(b.MaxPool(x, **pool), b.AveragePool(x, **pool), b.conv(x, width, width, 3, 2))
        y, way = self.activate(b.conv(y, width, 16)), self.pick("scales", "sizes", "transposed", "shuffle")
        if way == "sizes":
            sizes = b.Concat(b.Shape(y, end=2), b.Shape(x, start=2), axis=0)
            y = b.Resize(y, "", "", sizes, mode="linear")
        elif way == "scales":
            nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            y = b.Resize(y, "", [1.0, 1, 2, 2], **self.pick(nearest, {"mode": "linear"}))
        elif way == "transposed":
            y = self.activate(b.ConvTranspose(y, b.normal(16, 16, 2, 2, scale=0.25), b.normal(16), strides=[2, 2]))
        else:
            y = b.DepthToSpace(b.conv(y, 16, 64, 1), blocksize=2, mode=self.pick("CRD", "DCR"))
        y = b.Slice(y, [0, 0], b.Shape(x, start=2), [2, 3])
        if self.pick(0, 1):
            return b.Add(y, b.conv(x, width, 16, 1)), 16
        return self.convolution(b.Concat(*self.pick((y, x), (x, y)), axis=1), width + 16)

    def linear(self, x, inputs, outputs):
        b = self.b
        return b.Add(b.normal(outputs, scale=0.2), b.MatMul(x, b.normal(inputs, outputs, scale=inputs**-0.5)))

    def perceptron(self, x, width):
        b = self.b
        y = self.layer_norm(b.Transpose(b.conv(x, width, width, 7, 1, width), perm=[0, 2, 3, 1]), width)
        y = b.Mul(self.vector(width), self.linear(self.activate(self.linear(y, width, 36)), 36, width))
        return b.Add(x, b.Transpose(y, perm=[0, 3, 1, 2])), width

    def attention(self, x, width):
        b, heads, depth = self.b, self.pick(1, 2, 3), self.pick(4, 8, 18)
        tokens = b.Transpose(b.Reshape(x, [0, 0, -1]), perm=[0, 2, 1])
        normal = self.layer_norm(tokens, width)
        if self.pick(0, 1):
            packed = b.Reshape(self.linear(normal, width, 3 * heads * depth), [0, 0, 3, heads, depth])
            packed = b.Transpose(packed, perm=[2, 0, 3, 1, 4])
            query, key, value = (b.Gather(packed, index) for index in range(3))
            key = b.Transpose(key, perm=[0, 1, 3, 2])
        else:
            query, key, value = (
                b.Transpose(b.Reshape(self.linear(normal, width, heads * depth), [0, 0, heads, depth]), perm=order)
                for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
            )
        scores = self.pick(
            b.Div(b.MatMul(query, key), math.sqrt(depth)),
            b.MatMul(b.Mul(query, depth**-0.5), key),
            b.MatMul(b.Mul(query, depth**-0.25), b.Mul(key, depth**-0.25)),
        )
        if self.pick(0, 0, 1):
            scores = b.Add(scores, b.Reshape(b.ReduceMean(x, [1]), [0, 1, 1, -1]))
        mixed = b.MatMul(b.Softmax(scores, axis=self.pick(-1, -1, 3, 2)), value)
        mixed = self.linear(b.Reshape(b.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1]), heads * depth, width)
        return b.Reshape(b.Transpose(b.Add(tokens, mixed), perm=[0, 2, 1]), b.Shape(x)), width

    def pool(self, x, width):
        kernel = self.pick(3, 5)
        return self.pick(self.b.MaxPool, self.b.AveragePool)(
            x, kernel_shape=[kernel] * 2, pads=[kernel // 2] * 4
        ), width

    def slopes(self, x, width):
        return self.b.PRelu(self.b.conv(x, width, 16), self.b.normal(16, 1, 1, scale=0.4)), 16

    def model(self):
        b, (x, width) = self.b, ("x", 3)
        self.earlier.append((x, width))
        blocks = [self.convolution, self.pre_activation, self.excite, self.bottleneck, self.arithmetic, self.split]
        blocks += [self.concatenation, self.hourglass, self.perceptron, self.attention, self.pool, self.slopes]
        for block in [self.convolution, *(self.pick(*blocks) for _ in range(self.pick(2, 4, 6)))]:
            x, width = block(x, width)
            self.earlier.append((x, width))
        head = self.pick(x, b.Softmax(x, axis=1), b.LogSoftmax(b.dense(b.Flatten(b.GlobalAveragePool(x)), width, 7)))
        # A value that the caller reads too must survive fusion.
        outputs = dict.fromkeys([head, *(self.pick(*self.earlier[1:])[0] for _ in range(self.pick(0, 1, 2)))])
        return b.model(*outputs, shape=["batch", 3, "height", "width"])


@pytest.mark.parametrize("seed", range(120))
def test_random_graph(seed, instruction_set):
    grower = Grower(seed)
    model = grower.model()
    network = fc.onnx.load(model)
    shapes = [(grower.pick(1, 1, 2), 3, *grower.generator.integers(*sides, 2)) for sides in ((5, 12), (16, 32))]
    results = []
    for shape in shapes:
        results.append(network(random(*shape, seed=seed)))
        assert_close(results[-1], reference(model, random(*shape, seed=seed)), 1e-4)
    # An earlier size again, after a larger one has used the memory; and the larger one on other threads.
    np.testing.assert_equal(network(random(*shapes[0], seed=seed)), results[0])
    with fc.threads(1 if fc.get_num_threads() > 1 else 2):
        np.testing.assert_equal(network(random(*shapes[1], seed=seed)), results[1])
