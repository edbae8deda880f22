"""Layers that run as one compiled `Program`, matrix products that skip zeros, and the pages that they work on."""

import concurrent.futures
import gc
import multiprocessing
import pickle
import signal
import weakref

import numpy as np
import pytest
from harness import forcing
from onnx_models import Builder, assert_close, onnx, random, reference
from reference import conv

import fastconv as fc
from fastconv._core import pages
from fastconv._core.machine import pretending
from fastconv.graph import convolutions
from fastconv.graph.memory import Activations
from fastconv.graph.plans import Plan, Workspace
from fastconv.graph.stages import Pipeline
from fastconv.onnx import load

THREADS = (1, 2, 3, 7, 64)
SHAPE = (2, 32, 30, 34)


@pytest.fixture
def winograd(instruction_set):
    """Every layer that Winograd can do takes it."""
    with pretending(winograd_product=0, winograd_tile=0, spread=0, gather=0):
        yield


def latest_plan(network):
    return max(network._plans.values(), key=lambda plan: plan.last_use)


def latest_workspace(network):
    return [*latest_plan(network).workspaces.values()][-1]


def only_program(network):
    (program,) = latest_workspace(network).calls
    assert type(program).__name__ == "Program"
    return program


def on_threads(count, network, input):
    with fc.threads(count):
        return network(input)


class Tower:
    """Three Winograd layers, with a residual and direct layers among them, that make one program."""

    def __init__(self):
        b, x, results = Builder(), "x", []
        self.weights = [b.normal(32, 32, taps, taps, scale=0.18 / taps) for taps in (3, 1, 3, 3, 1)]
        for number, weight in enumerate(self.weights):
            x = b.Conv(x, weight, pads=[weight.shape[2] // 2] * 4)
            x = b.LeakyRelu(b.Add(x, results[0]) if number == 2 else x, alpha=0.5)
            results.append(x)
        self.network = load(b.model(x))

    @np.errstate(all="ignore")
    def expected(self, input, change=np.asarray):
        x, results = change(input.astype(float)), []
        for number, weight in enumerate(self.weights):
            x = conv(x, change(weight), padding="same") + (results[0] if number == 2 else 0)
            x = np.where(x < 0, x / 2, x)
            results.append(x)
        return x

    def assert_is_one_program(self):
        algorithms = [step.route.algorithm for step in latest_plan(self.network).steps]
        assert algorithms == ["winograd", "direct", "winograd", "winograd", "direct"]
        assert len(only_program(self.network).parts) == 5


def damaged(input, value):
    input = input.copy()
    input[0, 3, 0, 0] = input[0, 9, 17, 20] = input[1, 31, -1, -2] = value
    return input


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30, 1e6])
def test_damage_stays_in_its_windows_and_its_call(value, winograd):
    tower, clean = Tower(), random(*SHAPE)
    input = damaged(clean, value)
    expected, bound = tower.expected(input), tower.expected(input, np.abs)
    reached = np.isnan(tower.expected(damaged(clean, np.nan)))
    first, first_clean = on_threads(1, tower.network, input), on_threads(1, Tower().network, clean)
    assert_close(first[~reached], [expected[~reached].astype(np.float32)])
    if np.isfinite(value):
        assert (np.abs(first - expected) <= 1e-6 * bound).all()
    else:
        assert not np.isfinite(first[reached]).any()
    for count in THREADS:
        # A mark that outlived its call would have direct sums, with other bits, replace clean tiles.
        for given, wanted in [(input, first), (clean, first_clean), (input, first)]:
            np.testing.assert_array_equal(on_threads(count, tower.network, given), wanted)
        tower.assert_is_one_program()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_one_channel(value, winograd):
    b, input = Builder(), random(*SHAPE)
    first, second = b.normal(2, 32, 32, 3, 3, scale=0.06)
    second[5, 7, 1, 1] = value
    model = b.model(b.Conv(b.Conv("x", first, pads=[1] * 4), second, pads=[1] * 4))
    network, (expected,) = load(model), reference(model, input)
    for count in (1, 3, 3):
        result = on_threads(count, network, input)
        np.testing.assert_array_equal(result[:, 5], expected[:, 5])
        assert_close(np.delete(result, 5, 1), [np.delete(expected, 5, 1)])
        assert [step.route.algorithm for step in latest_plan(network).steps] == ["winograd"] * 2
        assert len(only_program(network).parts) == 2


def test_rounds_with_fewer_tasks_than_threads_and_transposed_layers(instruction_set):
    b, x = Builder(), "x"
    for _ in range(3):
        x = b.conv(b.Relu(b.conv(x, 24, 40, 3, 2)), 40, 40, 3, 2, 40)
        x = b.ConvTranspose(x, b.normal(40, 24, 5, 5, scale=0.1), strides=[4, 4], pads=[1, 0, 0, 1])
    model, input = b.model(b.dense(b.Flatten(b.conv(x, 24, 2, 1, 8)), 50, 3)), random(1, 24, 40, 40)
    network = load(model)
    expected = on_threads(1, network, input)
    assert_close(expected, reference(model, input))
    for count in THREADS * 5:
        np.testing.assert_array_equal(on_threads(count, network, input), expected)
        assert len(only_program(network).parts) >= 8


def test_many_callers_of_which_some_need_a_redo():
    network, clean = Tower().network, random(*SHAPE)
    inputs = [clean, damaged(clean, np.nan), damaged(clean, 1e30)]
    expected = [on_threads(1, Tower().network, input) for input in inputs]

    def call(index):
        np.testing.assert_array_equal(on_threads(THREADS[index % 4], network, inputs[index % 3]), expected[index % 3])

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        list(pool.map(call, range(120)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_and_a_pickled_copy_have_memory_of_their_own():
    tower, input = Tower(), random(2, 32, 72, 72)
    expected = on_threads(2, tower.network, input)
    tower.assert_is_one_program()
    assert latest_plan(tower.network).layout.nbytes >= pages.HUGE_PAGE_BYTES

    def in_child():
        np.testing.assert_array_equal(on_threads(2, tower.network, input), expected)
        on_threads(2, tower.network, -input)

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(600)
    assert child.exitcode == 0
    np.testing.assert_array_equal(latest_workspace(tower.network).results[0], expected)
    copy = pickle.loads(pickle.dumps(tower.network))
    del tower.network
    np.testing.assert_array_equal(copy(input), expected)


class Interruption(Exception):
    pass


@pytest.mark.parametrize("value", [1, np.nan], ids=["clean", "redone"])
def test_a_signal_ends_a_long_program(value):
    b, x = Builder(), "x"
    weight = b.named(np.eye(64, dtype=np.float32)[..., None, None] * np.full((3, 3), 1 / 9, np.float32))
    for _ in range(600):
        x = b.Conv(x, weight, pads=[1] * 4)
    # The result is larger than what lies between the layers, so only the last layer writes its last element.
    x = b.Conv(x, np.ones((256, 64, 1, 1), np.float32))
    network, input = load(b.model(x)), np.full((1, 64, 160, 160), value, np.float32)
    with fc.threads(2):
        pipeline = Pipeline(network._graph, network.outputs)
        plan = Plan(pipeline, pipeline.stages[0], [input])
        workspace = Workspace(plan, Activations(plan.layout.nbytes, 0))
    (program,), (result,) = workspace.calls, workspace.results
    result[...] = -1
    workspace.fill([input])

    def interrupt(*_):
        raise Interruption

    previous = signal.signal(signal.SIGPROF, interrupt)
    try:
        with pytest.raises(Interruption):
            signal.setitimer(signal.ITIMER_PROF, 0.01)
            program()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    assert result.flat[-1] == -1, "the program ran to its end"


@pytest.mark.parametrize("shape", [(3, 20, 37), (2, 20, 5, 7), (2, 20, 3, 4, 5)])
def test_pointwise_layers_are_one_row_only_where_their_arrays_are_dense(shape, instruction_set, monkeypatch):
    b, rank, sizes = Builder(), len(shape) - 2, []
    bind_route = convolutions.Convolve.bind_route

    def record(step, route, *arrays):
        sizes.append(tuple(route.layer.size))
        return bind_route(step, route, *arrays)

    monkeypatch.setattr(convolutions.Convolve, "bind_route", record)
    first = b.conv("x", 20, 24, 1, rank=rank)
    second = b.Relu(b.Add(b.conv(first, 24, 24, 1, rank=rank), first))
    joined = b.Concat(b.conv(second, 24, 8, 1, rank=rank), b.Sigmoid(second), axis=1)
    model, input = b.model(joined), random(*shape)
    assert_close(load(model)(input), reference(model, input))
    whole = (shape[0], *[1] * (3 - rank), *shape[2:])
    assert sizes == [whole, (1, 1, 1, np.prod(whole)), whole]


def product_network(weight, monkeypatch, flattens=False):
    monkeypatch.setattr(convolutions, "_FEWEST_SKIPPED_BYTES", 0)
    b, bias = Builder(), np.linspace(-1, 1, len(weight), dtype=weight.dtype)
    x = b.Gemm(b.Flatten(b.Relu("x")) if flattens else "x", weight, bias, transB=1)
    return load(b.model(x, element=onnx.helper.np_dtype_to_tensor_dtype(weight.dtype))), bias


def skips_zeros(network):
    return latest_plan(network).steps[-1].route.kernels[0].choice.skips_zeros


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "outputs"), [((7,), 33), ((257,), 1025), ((520,), 1024), ((100,), 2100), ((30, 3, 5), 130)]
)
@forcing("channel vectors")
def test_products_that_skip_zeros(shape, outputs, dtype, instruction_set, monkeypatch):
    weight = random(outputs, np.prod(shape)).astype(dtype)
    network, bias = product_network(weight, monkeypatch, len(shape) > 1)
    values = random(1, *shape, seed=1).astype(dtype)
    for input in (np.maximum(values, 0), np.abs(values), 0 * values, values * (values == values.max())):
        expected = (input.reshape(1, -1).astype(float) @ weight.T.astype(float) + bias).astype(dtype)
        first = on_threads(1, network, input)
        assert_close(first, [expected], 1e-5 if dtype == np.float32 else 1e-13)
        for count in THREADS:
            assert on_threads(count, network, input).tobytes() == first.tobytes()
            assert skips_zeros(network)
    input.flat[-1] = np.nan
    assert np.isnan(network(input)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_zero_times_a_weight_that_is_not_finite_is_nan(value, instruction_set, monkeypatch):
    weight, input = random(100, 300), np.zeros((1, 300), np.float32)
    weight[41, 299] = value
    network, expected = product_network(weight, monkeypatch)
    expected[41] = np.nan
    np.testing.assert_array_equal(network(input)[0], expected)
    assert not skips_zeros(network)


def test_a_scale_that_makes_a_large_layers_weight_infinite():
    b, weight, input = Builder(), np.full((1024, 2048), 0.7, np.float32), np.zeros((1, 2048), np.float32)
    weight[3, 4] = 1e30
    for scale, spoiled in [(2.0, []), (1e20, [3])]:
        network = load(b.model(b.Mul(b.Gemm("x", weight, transB=1), scale)))
        assert np.flatnonzero(network(input)).tolist() == spoiled
        assert skips_zeros(network) == (not spoiled)


def test_arrays_from_one_arena_never_overlap():
    arena = pages.Arena(1 << 20)

    def filled(number):
        array = arena.empty(1 + 7919 * number % 100_000, np.dtype(np.float32 if number % 2 else np.float64))
        array[...] = number
        return array

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        arrays = list(pool.map(filled, range(100)))
    assert all((array == number).all() and array.flags.aligned for number, array in enumerate(arrays))
    with pytest.raises(MemoryError, match="MiB"):
        arena.empty(1 << 58, np.dtype(np.float32))


@pytest.fixture
def mappings(monkeypatch):
    """The mappings that are alive, without any help from the garbage collector."""
    alive, new = weakref.WeakSet(), pages.mmap.mmap

    def record(*arguments):
        alive.add(mapping := new(*arguments))
        return mapping

    monkeypatch.setattr(pages.mmap, "mmap", record)
    gc.disable()
    yield alive
    gc.enable()


def test_activations_are_capped_over_many_shapes_and_end_with_the_network(mappings):
    b = Builder()
    network = load(b.model(b.conv(b.Sigmoid(b.conv("x", 8, 8, 1)), 8, 8, 1)))
    network.cache_bytes = 8 << 20
    for width in range(256, 276):
        network(np.ones((1, 8, 256, width), np.float32))
        assert len(mappings) == 1
    del network
    assert not mappings


def test_prepared_weights_are_capped_over_many_shapes(mappings):
    b = Builder()
    network, weight_bytes = load(b.model(b.conv(b.conv("x", 256, 256), 256, 256))), 2 * 256 * 256 * 9 * 4
    network.cache_bytes = 64 << 20
    # These shapes need nine formats, of 26 times the weights in all, and each mapping has some room to spare.
    most = network.cache_bytes + 40 * weight_bytes
    for size in np.random.default_rng(0).integers(2, 36, (48, 2)):
        on_threads(2, network, np.ones((1, 256, *size), np.float32))
        assert 0 < sum(map(len, mappings)) < most
    del network
    assert not mappings


def test_small_networks_map_little_more_than_their_weights(mappings):
    b, input = Builder(), random(1, 400)
    model = b.model(b.dense("x", 400, 400))
    networks = [load(model) for _ in range(10)]
    for network in networks:
        network(input)
    assert sum(map(len, mappings)) <= len(networks) * 3 * pages.HUGE_PAGE_BYTES


def test_a_network_works_again_after_a_mapping_was_refused(monkeypatch):
    b, input = Builder(), random(1, 128, 48, 48)
    model = b.model(b.conv(b.Relu(b.conv("x", 128, 128)), 128, 128))
    expected, new = load(model)(input), pages.mmap.mmap
    for allowed in range(2):  # the activations, and then the weights
        network, room = load(model), [None] * allowed

        def refuse(*arguments, room=room):
            if not room:
                raise OSError("no memory")
            room.pop()
            return new(*arguments)

        with monkeypatch.context() as patch, pytest.raises(MemoryError, match="cannot allocate"):
            patch.setattr(pages.mmap, "mmap", refuse)
            network(input)
        np.testing.assert_array_equal(network(input), expected)
