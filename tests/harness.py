"""What the convolution, pooling and runtime tests share: cases, memory layouts and the accuracy promise."""

import contextlib
import dataclasses
import functools
import itertools
import math

import numpy as np
import pytest
import reference
import threadpoolctl

import fastconv as fc
from fastconv._core import runtime
from fastconv._core.machine import pretending

ALGORITHMS = ("auto", "direct", "im2col", "winograd", "fft")
PADDING_MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")
DTYPES = (np.float32, np.float64)
ORDERS = ("channels_first", "channels_last")
LAYOUTS = (*ORDERS, "fortran", "sliced", "reversed", "cropped")
VARIANTS = tuple(itertools.product(DTYPES, ORDERS))
TOLERANCE = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): 1e-13}

# The tests' layers that are refused for their size: kernels, and (kernel, channels, dilation).
TOO_LONG_FOR_WINOGRAD = {(257,), (400,), (513,), (1024,), (1500,), (4096,), (8192,), (47, 47), (63, 63)}
TOO_DILATED_FOR_THE_FFT = {((3, 3), 256, 36), ((3,), 64, 65_536)}

KERNELS = [(name, target) for name in ALGORITHMS for target in runtime.instruction_sets()]
every_kernel = pytest.mark.parametrize(("algorithm", "instruction_set"), KERNELS, indirect=["instruction_set"])

# Costs that leave the planner one way to do a layer, wherever that way can.
FORCING = {
    "channel vectors": {"row": 1e12, "group_store": 1e12, "scatter_source": 1e15},
    "joined rows": {"row": 1e4, "position": 1e12, "group_store": 1e12, "scatter_source": 1e15},
    "group vectors": {"row": 1e12, "position": 1e12, "scatter_source": 1e15},
    "scatter": {"row": 1e9, "position": 1e9, "group_store": 1e9},
    "winograd": {"row": 1e9, "position": 1e9, "group_store": 1e9, "scatter_source": 1e15},
    "fft": {"row": 1e9, "position": 1e9, "group_store": 1e9, "scatter_source": 1e15, "winograd_tile": 1e15},
}


def forcing(way):
    return pretending(**FORCING[way])


# After each of the reference's small products, BLAS threads would spin on the cores that the next call needs.
_BLAS = threadpoolctl.ThreadpoolController().select(user_api="blas")


def algorithms_to_run():
    """For tests that loop over many layers. They run the FFT, which is slow to force, on the best target alone."""
    return ALGORITHMS if runtime.instruction_set() == runtime.instruction_sets()[0] else ALGORITHMS[:-1]


def arrange(values, layout, dtype=None):
    """A copy of a (batch, channels, *spatial) array, laid out in memory as named. Gaps hold NaN."""
    values = np.array(values, dtype, order="C")
    if layout == "channels_first" or values.ndim < 2:
        return values
    if layout == "channels_last":
        return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1)
    if layout == "fortran":
        return np.asfortranarray(values)
    if layout == "reversed":
        return np.flip(np.flip(values).copy())
    gap = np.nan if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    if layout == "sliced":
        view = np.full([2 * size for size in values.shape], gap, values.dtype)[(slice(1, None, 2),) * values.ndim]
    else:
        whole = arrange(np.full([size + 2 for size in values.shape], gap, values.dtype), "channels_last")
        view = whole[(slice(1, -1),) * values.ndim]
    view[...] = values
    return view


def poisoned(shape, layout, dtype):
    return arrange(np.full(shape, np.nan, dtype), layout)


def has_order(array, order):
    return (array if order == "channels_first" else np.moveaxis(array, 1, -1)).flags.c_contiguous


def assert_accurate(actual, expected, label="", typical=1.0):
    """The accuracy promise. A handful of sums can all cancel by chance, so there `typical` stands in for them."""
    assert actual.shape == expected.shape, f"{label}: shape {actual.shape}, expected {expected.shape}"
    if not expected.size:
        return
    largest = max(np.abs(expected).max(), typical if expected.size < 32 else 0) or typical
    errors = np.abs(actual - expected)
    worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    assert errors[worst] <= TOLERANCE[actual.dtype] * largest, (
        f"{label}: {actual[worst]} at {worst}, expected {expected[worst]}, with a largest value of {largest:.3g}"
    )


@dataclasses.dataclass(frozen=True)
class Layer:
    """A convolution of any rank. It is transposed if it has an `output_padding`."""

    batch: int
    channels: int
    filters: int
    size: tuple
    kernel: int | tuple
    stride: int | tuple = 1
    padding: int | tuple | str = 0
    dilation: int | tuple = 1
    groups: int = 1
    padding_mode: str = "zeros"
    output_padding: int | tuple | None = None

    def __str__(self):
        changed = [
            f"{field.name}={getattr(self, field.name)}"
            for field in dataclasses.fields(self)[4:]
            if getattr(self, field.name) != field.default
        ]
        return "-".join([f"{self.batch}x{self.channels}to{self.filters}", str(self.size), *changed]).replace(" ", "")

    @property
    def transposed(self):
        return self.output_padding is not None

    @property
    def name(self):
        return "conv_transpose" if self.transposed else "conv"

    @property
    def options(self):
        last = "output_padding" if self.transposed else "padding_mode"
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups", last)}

    @property
    def taps(self):
        return reference.per_axis(self.kernel, len(self.size))

    @property
    def input_shape(self):
        return (self.batch, self.channels, *self.size)

    @property
    def weight_shape(self):
        whole, split = (self.channels, self.filters) if self.transposed else (self.filters, self.channels)
        return (whole, split // self.groups, *self.taps)

    @property
    def output_shape(self):
        window = (self.size, self.taps, self.stride, self.padding)
        if self.transposed:
            sizes = reference.transposed_windows(*window, self.output_padding, self.dilation).sizes
        else:
            sizes = reference.Windows(*window, self.dilation).counts
        return (self.batch, self.filters, *sizes)

    def draw(self, seed=0):
        """Gaussian input, weight, bias and output gradient, scaled so that outputs are near 1."""
        normal = np.random.default_rng(seed).standard_normal
        weight = normal(self.weight_shape) / math.sqrt(self.channels // self.groups * math.prod(self.taps))
        return normal(self.input_shape), weight, normal(self.filters), normal(self.output_shape)

    def forward(self, *arrays, **options):
        return getattr(fc, f"{self.name}{len(self.size)}d")(*arrays, **self.options, **options)

    def backward(self, *arrays, **options):
        return getattr(fc, f"{self.name}{len(self.size)}d_backward")(*arrays, **self.options, **options)

    def results(self, input, weight, bias, grad_output, **options):
        """The output and the three gradients."""
        return self.forward(input, weight, bias, **options), *self.backward(grad_output, input, weight, **options)

    def expected_output(self, *arrays, **options):
        with np.errstate(all="ignore"), _BLAS.limit(limits=1):
            return getattr(reference, self.name)(*arrays, **self.options, **options)

    def expected_results(self, input, weight, bias, grad_output):
        with np.errstate(all="ignore"), _BLAS.limit(limits=1):
            gradients = getattr(reference, f"{self.name}_backward")(grad_output, input, weight, **self.options)
        return self.expected_output(input, weight, bias), *gradients

    def refusal(self, algorithm):
        """The words with which a forced algorithm may refuse this layer, or None if it must run it."""
        strides, dilations = (reference.per_axis(value, len(self.size)) for value in (self.stride, self.dilation))
        if algorithm == "fft" and max(strides) > 1:
            return f"a stride of {max(strides)}"
        if algorithm == "fft" and (self.taps, self.channels, max(dilations)) in TOO_DILATED_FOR_THE_FFT:
            return "this dilation"
        if algorithm != "winograd":
            return None
        if max(self.taps) == 1:
            return "a kernel of one tap"
        # A tile needs two taps in one phase of the stride. An axis shorter than the stride may lack that phase.
        lengths = self.output_shape[2:] if self.transposed else self.size
        has_tile = any(
            taps > stride // math.gcd(stride, dilation) and length >= stride
            for taps, stride, dilation, length in zip(self.taps, strides, dilations, lengths, strict=True)
        )
        return "no tile keeps" if not has_tile or self.taps in TOO_LONG_FOR_WINOGRAD else None

    @contextlib.contextmanager
    def allowing_refusal(self, algorithm):
        """Leave the block early on the refusal that is expected of this algorithm, and on no other."""
        try:
            yield
        except ValueError as error:
            words = self.refusal(algorithm)
            if not words or not str(error).startswith(f'algorithm="{algorithm}" cannot') or words not in str(error):
                raise

    def assert_results(self, actual, expected, label=""):
        summed = math.sqrt(self.batch * math.prod(self.output_shape[2:]))
        names = ("output", "input gradient", "weight gradient", "bias gradient")
        for name, typical, result, values in zip(names, (1, 1, summed, summed), actual, expected, strict=True):
            assert_accurate(result, values, f"{name} of {self} {label}", typical)


def arrange_all(arrays, layout, dtype):
    """Input, weight, bias and output gradient as a caller would hold them."""
    input, weight, bias, grad_output = arrays
    return arrange(input, layout, dtype), weight.astype(dtype), bias.astype(dtype), arrange(grad_output, layout, dtype)


@functools.lru_cache(maxsize=16)
def solved(layer):
    """A layer's arrays, and the results that they should give."""
    arrays = layer.draw()
    return arrays, layer.expected_results(*arrays)


def check_layer(layer, algorithm, variants=VARIANTS):
    """Compare the output and every gradient with the float64 sums, for each precision and memory order."""
    arrays, expected = solved(layer)
    for dtype, layout in variants:
        input, weight, bias, grad_output = arrange_all(arrays, layout, dtype)
        with layer.allowing_refusal(algorithm):
            out = poisoned(layer.output_shape, layout, dtype)
            assert layer.forward(input, weight, bias, algorithm=algorithm, out=out) is out
            assert_accurate(out, expected[0], f"output of {layer} {algorithm} {out.dtype} {layout}")
            gradients = layer.backward(grad_output, input, weight, algorithm=algorithm)
            layer.assert_results((out, *gradients), expected, f"{algorithm} {out.dtype} {layout}")
            for gradient in gradients:
                assert gradient.dtype == dtype
                gradient.fill(np.nan)  # The next call may get this memory, and must not find the answer in it.


@dataclasses.dataclass
class Pool:
    """A pooling call of any kind and rank. `kind` is max, avg, adaptive_max or adaptive_avg."""

    kind: str
    shape: tuple
    options: dict

    def __str__(self):
        options = [f"{name}={value}" for name, value in self.options.items()]
        return "-".join([self.kind, str(self.shape), *options]).replace(" ", "")

    @property
    def is_max(self):
        return self.kind.endswith("max")

    @property
    def name(self):
        return f"{self.kind}_pool{len(self.shape) - 2}d"

    def draw(self, seed=0):
        """An input that both precisions rank alike, with many ties, and an output gradient."""
        random = np.random.default_rng(seed)
        input = random.integers(-20, 12, self.shape) / 7 if self.is_max else random.standard_normal(self.shape)
        return input, random.standard_normal(self.expected_output(input)[0].shape)

    def forward(self, input, **options):
        return getattr(fc, self.name)(input, **self.options, **options)

    def backward(self, grad_output, input, **options):
        return getattr(fc, f"{self.name}_backward")(grad_output, input, **self.options, **options)

    def expected_output(self, input):
        """The output, and the indices of the maxima or None."""
        with np.errstate(all="ignore"):
            result = getattr(reference, f"{self.kind}_pool")(input, **self.options)
        return result if self.is_max else (result, None)

    def expected_gradient(self, grad_output, indices):
        if self.is_max:
            return reference.max_pool_backward(grad_output, indices, self.shape)
        if self.kind == "avg":
            return reference.avg_pool_backward(grad_output, self.shape, **self.options)
        return reference.adaptive_avg_pool_backward(grad_output, self.shape)


def pool(kind, shape, window, **options):
    return Pool(kind, shape, {"output_size" if kind.startswith("adaptive") else "kernel_size": window, **options})


def check_pool(case, variants=VARIANTS):
    """Compare the output, the indices and the gradient with the reference."""
    values, upstream = case.draw()
    expected, expected_indices = case.expected_output(values)
    expected_gradient = case.expected_gradient(upstream, expected_indices)
    for dtype, layout in variants:
        label = f"{case} {np.dtype(dtype)} {layout}"
        input, grad_output = arrange(values, layout, dtype), arrange(upstream, layout, dtype)
        out = poisoned(expected.shape, layout, dtype)
        assert case.forward(input, out=out) is out
        assert_accurate(out, expected, f"output of {label}")
        gradients = [case.backward(grad_output, input)]
        if case.is_max:
            output, indices = case.forward(input, return_indices=True)
            assert indices.dtype == np.int64
            assert np.array_equal(output, expected.astype(dtype)) and np.array_equal(out, output), label
            assert np.array_equal(indices, expected_indices), f"indices of {label}"
            gradients.append(case.backward(grad_output, input, indices=indices))
            indices.fill(-1)
        for gradient in gradients:
            assert gradient.dtype == dtype
            assert_accurate(gradient, expected_gradient, f"gradient of {label}")
            gradient.fill(np.nan)
