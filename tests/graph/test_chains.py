"""Convolutions that go through a `Chain` band by band give what they give one after the other."""

import gc
import itertools
import weakref

import numpy as np
import pytest
from onnx_models import Builder, assert_close, onnx, random, reference
from reference import conv

import fastconv as fc
from fastconv import nn
from fastconv._core.machine import current_machine
from fastconv.graph import chains
from fastconv.onnx import load

THREADS = (1, 2, 3, 7, 64)


@pytest.fixture
def force(monkeypatch):
    """``force(band_bytes)`` chains whatever can be chained, and ``force(None)`` nothing."""

    def choose(band_bytes):
        monkeypatch.setattr(chains, "_BAND_SHARE", (band_bytes or 1 << 20) / current_machine().cache_bytes)
        monkeypatch.setattr(chains, "_WEIGHT_SHARE", (5 << 18) / current_machine().cache_bytes)
        monkeypatch.setattr(chains, "_SAVED_CYCLES_PER_LAYER", np.inf if band_bytes else -np.inf)

    return choose


def latest_chains(network):
    plan = max(network._plans.values(), key=lambda plan: plan.last_use)
    return [step for step in plan.steps if isinstance(step, chains.Chain)]


def bands_along(chain, axis):
    return len({start for cuts, _ in chain._kinds for start in cuts[axis].output_starts})


def assert_same_bits(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)
        np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(wanted[wanted == 0]))


class RandomNetwork:
    """A run of convolutions with something odd at each end. `values` has every result as a float64 direct sum."""

    def __init__(self, seed, damage=None):
        self.generator, self.builder, self.damage = np.random.default_rng(seed), Builder(), damage
        self.dtype, self.rank = self.pick(np.float32, np.float32, np.float64), self.pick(1, 2, 2, 2, 3)
        sizes = [self.pick(1, 2, 5, 9, 14) for _ in range(self.rank - 1)]
        width = self.pick(*[(1, 50, 333, 1000), (1, 7, 33, 100), (3, 20, 37)][self.rank - 1])
        self.input = self.normal(self.pick(1, 1, 2, 3), self.pick(1, 3, 4, 8, 17), *sizes, width)
        if self.pick(False, True):
            self.input = np.moveaxis(np.moveaxis(self.input, 1, -1).copy(), -1, 1)
        if damage == "input":
            self.spoil(self.input)
        self.values = {"x": self.input.astype(float)}
        with np.errstate(all="ignore"):
            self.outputs = self.build()
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        self.model = self.builder.model(*self.outputs, element=element)
        self.expected = [self.values[name].astype(self.dtype) for name in self.outputs]

    def pick(self, *choices):
        return choices[self.generator.integers(len(choices))]

    def normal(self, *shape, scale=1.0):
        return (self.generator.standard_normal(shape) * scale).astype(self.dtype)

    def spoil(self, array):
        array.flat[self.generator.integers(array.size)] = self.pick(np.nan, np.inf, -np.inf)

    def add(self, value, kind, *inputs, **attributes):
        name = getattr(self.builder, kind)(*inputs, **attributes)
        self.values[name] = value
        return name

    def viewed(self, x):
        value, kind = self.values[x], self.pick(None, None, "slice", "reverse", "transpose", "broadcast")
        axis = self.pick(*range(1, value.ndim))
        if kind == "slice" and value.shape[axis] > 1:
            step = self.pick(1, 2)
            part = value.take(range(1, value.shape[axis], step), axis)
            return self.add(part, "Slice", x, [1], [9999], [axis], [step])
        if kind == "reverse":
            return self.add(np.flip(value, axis), "Slice", x, [-1], [-9999], [axis], [-1])
        if kind == "transpose":
            order = [0, 1, *range(value.ndim - 1, 1, -1)]
            return self.add(value.transpose(order), "Transpose", x, perm=order)
        if kind == "broadcast":
            first = self.add(value.take([0], axis), "Slice", x, [0], [1], [axis])
            return self.add(np.broadcast_to(self.values[first], value.shape), "Expand", first, list(value.shape))
        return x

    def convolved(self, x, outputs, has_window, groups=1):
        value, axes = self.values[x], []
        for size in value.shape[2:]:
            taps = self.pick(1, 2, 3, 3, 3, 4, 5) if has_window else 1
            stride, dilation = (self.pick(1, 1, 1, 2, 3), self.pick(1, 1, 1, 1, 2, 3)) if has_window else (1, 1)
            reach = dilation * (taps - 1) + 1
            before, after = (self.pick(0, reach // 2, reach // 2, reach - 1, reach * has_window) for _ in range(2))
            axes.append((taps, stride, dilation, before, max(after, reach - size - before)))
        kernel, strides, dilations, before, after = map(list, zip(*axes, strict=True))
        inputs = value.shape[1] // groups
        weight = self.normal(outputs, inputs, *kernel, scale=(inputs * np.prod(kernel)) ** -0.5)
        bias = self.pick([], [self.normal(outputs, scale=0.3)])
        if self.damage == "weight" and (has_window or self.pick(False, False, True)):
            self.spoil(weight)
        padding = list(zip(before, after, strict=True))
        sums = conv(value, weight, *bias, stride=strides, padding=padding, dilation=dilations, groups=groups)
        return self.add(
            sums, "Conv", x, weight, *bias, strides=strides, dilations=dilations, pads=before + after, group=groups
        )

    def activated(self, x):
        value, kind = self.values[x], self.pick(None, "Relu", "LeakyRelu")
        if kind == "LeakyRelu":
            return self.add(np.where(value < 0, value / 4, value), kind, x, alpha=0.25)
        return self.add(np.maximum(value, 0), kind, x) if kind else x

    def build(self):
        x = self.viewed("x")
        x = self.activated(self.convolved(x, self.pick(18, 24, 36, 72), self.pick(False, True)))
        inner = [x]
        for kind in self.pick("d", "w", "p", "dp", "dp", "gp", "wp", "pdp", "pp"):
            channels = self.values[x].shape[1]
            groups = {"d": channels, "g": self.pick(2, 3, channels // 2)}.get(kind, 1)
            outputs = groups * self.pick(1, 1, 2) if groups > 3 else self.pick(6, 12, 18, 48)
            inner.append(x := self.convolved(x, outputs, kind != "p", groups))
            x = self.activated(x) if self.pick(False, True) else x
        value, ending = self.values[x], self.pick(None, "residual", "concatenation", "shared", "view")
        if ending == "residual":
            # The other summand's nodes go first, so that the sum is fused into the last layer of the run.
            nodes, count = self.builder.nodes, len(self.builder.nodes)
            axes, noise = list(range(1, value.ndim)), self.normal(1, *value.shape[1:])
            corner = self.values["x"][:, *[slice(1)] * len(axes)]
            other = self.add(
                corner * noise, "Mul", self.builder.Slice("x", [0] * len(axes), [1] * len(axes), axes), noise
            )
            other = self.convolved(other, value.shape[1], False)
            nodes[:] = nodes[count:] + nodes[:count]
            x = self.activated(self.add(value + self.values[other], "Add", x, other))
        elif ending == "concatenation":
            axis, other = self.pick(*range(value.ndim)), self.normal(*value.shape)
            x = self.add(np.concatenate([other, value], axis), "Concat", other, x, axis=axis)
        elif ending == "view":
            x = self.viewed(x)
        return [x, self.pick(*inner[:-1])] if ending == "shared" else [x]

    def run(self, threads):
        """The results, and the chains that made them."""
        network = load(self.model)
        with fc.threads(threads):
            results = network(self.input)
        return results if isinstance(results, tuple) else (results,), latest_chains(network)


def check_random_network(seed, force, damage=None):
    """Return the chains that ran."""
    case, found = RandomNetwork(seed, damage), []
    force(None)
    apart, unwanted = case.run(1)
    assert not unwanted
    tolerance = 2e-5 if case.dtype == np.float32 else 1e-13
    for actual, wanted in zip(apart, case.expected, strict=True) if damage != "weight" else ():
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(actual[~finite], wanted[~finite])
        assert_close(actual[finite], [wanted[finite]], tolerance)
    for threads in (THREADS[seed % 5], THREADS[(seed + 2) % 5]):
        force(case.pick(2000, 10_000, 50_000, 1 << 20))
        results, used = case.run(threads)
        assert_same_bits(results, apart)
        found += used
    return found


@pytest.mark.sanitized
@pytest.mark.parametrize(("damage", "first"), [(None, 0), ("input", 100), ("weight", 200)])
def test_random_networks(damage, first, force, instruction_set):
    used = [chain for seed in range(first, first + 24) for chain in check_random_network(seed, force, damage)]
    assert len(used) >= 10
    assert all(any(bands_along(chain, axis) > 1 for chain in used) for axis in (0, 2, 3))
    assert any(len(chain.links) > 2 for chain in used)


def inverted_residual(b, x, rank=2):
    wide = b.Relu(b.conv(x, 16, 96, 1, rank=rank))
    return b.conv(b.Relu(b.conv(wide, 96, 96, 3, 1, 96, rank=rank)), 96, 16, 1, rank=rank)


@pytest.mark.parametrize("size", [(57, 61), (5, 1501), (7001,)])
def test_default_bands_give_the_same_bits_on_any_threads(size, instruction_set, force, monkeypatch):
    monkeypatch.setattr(chains, "_SAVED_CYCLES_PER_LAYER", np.inf)
    b, rank = Builder(), len(size)
    x = b.Sigmoid(b.conv("x", 3, 16, 1, rank=rank))
    model, input = b.model(b.Add(x, inverted_residual(b, x, rank))), random(1, 3, *size)
    network, results, used = load(model), [], []
    for threads in THREADS:
        with fc.threads(threads):
            results.append(network(input))
        used += latest_chains(network)
    assert any(chain.inputs[1] is not None for chain in used)
    assert size[-1] < 1000 or bands_along(used[0], 3) > 1
    force(None)
    apart = load(model)(input)
    assert_close(apart, reference(model, input))
    assert_same_bits(results, [apart] * len(THREADS))


def test_activations_that_are_asked_for_end_a_chain(force):
    force(20_000)
    b, input = Builder(), random(2, 16, 20, 23)
    last = inverted_residual(b, "x")
    network = load(b.model(last))
    for names, lengths in [([last], [3]), (["Relu1", last], [2]), (["Relu3", last], [2]), (network.names, [])]:
        found = network.activations(input, names=names)
        assert_close(tuple(found.values()), reference(b.model(*names), input))
        assert [len(chain.links) for chain in latest_chains(network)] == lengths


def test_frozen_layers_are_chained(force):
    force(20_000)
    layers = nn.Conv2d(8, 48, 1), nn.ReLU(), nn.Conv2d(48, 48, 3, 2, 1, groups=48), nn.ReLU(), nn.Conv2d(48, 8, 1)
    model, input = nn.Sequential(*layers), random(2, 8, 21, 30)
    network = model.freeze()
    assert_close(network(input), [model(input)])
    assert [len(chain.links) for chain in latest_chains(network)] == [3]


def test_a_chain_keeps_its_arrays_alive_and_ends_with_its_network(force):
    force(20_000)
    b, input = Builder(), random(2, 16, 20, 23)
    network = load(b.model(inverted_residual(b, "x")))
    expected = network(input)
    del b
    gc.collect()
    litter = [np.full(length, np.nan, np.float32) for length in (16, 96, 864, 1536, 7360, 14720) * 20]
    np.testing.assert_array_equal(network(input), expected)
    assert all(np.isnan(array).all() for array in litter)
    packed = [weakref.ref(link.packed) for link in latest_chains(network)[0].links]
    gc.disable()
    try:
        del network
        assert [weights() for weights in packed] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("shape", [(1 << 24, 16, 224, 224), (1, 16, 1 << 20, 1 << 20), (1, 16, 1 << 38)])
def test_an_input_too_large_is_refused_before_it_is_cut(shape, monkeypatch):
    b, calls, cropped_axis = Builder(), itertools.count(), chains.cropped_axis

    def counted(*arguments):
        assert next(calls) < 10_000, "planning visits every band"
        return cropped_axis(*arguments)

    monkeypatch.setattr(chains, "cropped_axis", counted)
    with pytest.raises(MemoryError, match="GiB of activations"):
        load(b.model(inverted_residual(b, "x", len(shape) - 2)))(np.broadcast_to(np.float32(0), shape))
