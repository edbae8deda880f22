"""Layers and losses that define only `forward`, against PyTorch and finite differences."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nn_cases import Gain, assert_close, check_gradients, random_like

import fastconv as fc
from fastconv import nn

SHAPE = (3, 4, 6, 8)


class Function(nn.Layer):
    def __init__(self, function):
        random = np.random.default_rng(5)
        self.function = function
        self.weight, self.gains = nn.Parameter(random.normal(size=(4, 4, 3, 3))), nn.Parameter(random.normal(size=8))

    def forward(self, x):
        result = self.function(x, self.weight.data, self.gains.data)
        return result + 0 * (self.weight.data.sum() + self.gains.data.sum())


def data(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def added_in_place(x, w, g):
    y = z = np.tanh(x)
    y += x * g
    y *= y
    return y - z / 2


def input_changed_in_place(x, w, g):
    x *= g
    x += np.tanh(x)
    return x


FUNCTIONS = [
    lambda x, w, g: x * x.mean((2, 3), keepdims=True) + x.sum(0) - x.max(1)[:, None] * np.amin(x, (0, 2))[:, None],
    lambda x, w, g: (x - x.mean()) / np.sqrt(x.var(1, keepdims=True) + 1) * g + np.std(x, -1, ddof=1)[..., None],
    lambda x, w, g: np.moveaxis(x, 1, -1).reshape(3, -1, 8) * g + x.swapaxes(0, 3).T.ravel()[:24, None],
    lambda x, w, g: np.concatenate([x[:, 1:3], np.exp(x[:, ::-2]), np.ones((3, 1, 6, 8))], 1)[..., 1::3, None, 2:],
    lambda x, w, g: np.stack(np.split(x, 2, 1), -1) * np.array_split(g, 3)[2] + x[0, -1, 2, 3],
    lambda x, w, g: x @ g + (x @ x.mT)[..., 0] + np.dot(x, g[:, None] * g).sum(-1) + g @ x[0, 0].T,
    lambda x, w, g: np.where(x > 0.3, np.sin(x) * g, np.cos(x)) + np.clip(x, -1, 0.5) + x.clip(g, 2) * ~(x < g),
    lambda x, w, g: np.logaddexp(x, g) + np.log1p(x**2) + np.expm1(x / 3) + 2**x + abs(x) ** 1.7 + np.log2(1 + x * x),
    lambda x, w, g: np.minimum(x, g) - np.maximum(0.1, x) + np.floor(x) * x + np.sign(x) / (2 + np.square(g)) ** -1.5,
    lambda x, w, g: np.pad(x, ((0, 0), (1, 0), (2, 1), (0, 3)), constant_values=2) ** 2,
    *(lambda x, w, g, mode=mode: np.pad(x, 2, mode) for mode in ("reflect", "edge", "wrap", "symmetric")),
    lambda x, w, g: np.roll(x, (1, -2), (2, 3)) * np.flip(x, 1) + np.repeat(x[:, :2], 2, 1) * np.tile(g[:4], (6, 2)),
    lambda x, w, g: x[np.arange(3), [0, 3, 3]] * x[:, :, [1, 1, 0, 2, 5, 5]][:, 0] + x[x > -0.5].mean() + g[[0] * 8],
    lambda x, w, g: np.take_along_axis(x, x.argsort(1)[:, :2], 1) + np.take(x, [1, 1], 1) * x.argmax(),
    lambda x, w, g: x / np.linalg.norm(x, axis=1, keepdims=True) + np.linalg.norm(g, 1) * np.zeros_like(x),
    lambda x, w, g: np.broadcast_to(g, x.shape) * np.expand_dims(x[:, :1].squeeze(1), 1).astype(np.float64),
    lambda x, w, g: fc.conv2d(x, w - w.mean((1, 2, 3), keepdims=True), g[:4], padding="same", activation="silu"),
    lambda x, w, g: fc.conv2d(np.moveaxis(x, 1, -1), w[::2], stride=[2, 1], data_format="channels_last"),
    lambda x, w, g: fc.conv2d(x[0, 0], w[0, 0], g[0]) + fc.conv2d(x[1], np.ones((1, 4, 3, 3)), activation="relu")[0],
    lambda x, w, g: fc.conv_transpose2d(x, w, stride=2, activation=("prelu", [0.1, 0.2, 0.3, 0.4])),
    lambda x, w, g: fc.max_pool2d(x, 2) * fc.avg_pool2d(x, 3, 2, 1) + fc.adaptive_max_pool2d(x, (3, 4)),
    lambda x, w, g: fc.softmax(x * g, 1) + fc.conv1d(x[:, :, 0], w[:, :, 0], padding=1)[:, :, None],
    lambda x, w, g: x * g if x.mean() > 0 else x + g,
    added_in_place,
    input_changed_in_place,
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_numpy_functions(function):
    model, x = Function(function).astype(np.float64), data()
    expected = function(x.copy(), model.weight.data, model.gains.data)
    assert_close(model(x), expected, 1e-12)
    assert_close(nn.Sequential(nn.Standardize(), model).activations(x)["1"], expected, 1e-12)
    assert_close(model.freeze()(x), expected, 1e-12)
    check_gradients(model, x)


def random_blocks(random, channels, xp, layers):
    """Makers of blocks that keep the shape, for either library. Each gives its layers and a function of them."""
    kernel, groups = int(random.choice([1, 3])), int(random.choice([1, 2, channels]))
    activation = getattr(
        layers, random.choice(["ReLU", "ReLU6", "LeakyReLU", "SiLU", "GELU", "Tanh", "Sigmoid", "Mish"])
    )
    norms = [
        lambda: layers.BatchNorm2d(channels),
        lambda: layers.GroupNorm(groups, channels),
        lambda: layers.InstanceNorm2d(channels, affine=True),
        lambda: layers.GroupNorm(2, channels, affine=False),
    ]
    norm = norms[random.integers(len(norms))]

    def conv():
        return layers.Conv2d(channels, channels, kernel, padding=kernel // 2, groups=groups)

    def moved(x, *parts):
        return xp.moveaxis(functools.reduce(lambda x, part: part(x), parts, xp.moveaxis(x, 1, -1)), -1, 1)

    return [
        lambda: ([conv()], lambda x, y, a: a(x)),
        lambda: ([conv()], lambda x, y, a: a(x) + a(y)),
        lambda: ([norm()], lambda x, y, a: a(x)),
        lambda: ([activation()], lambda x, y, a: a(x)),
        lambda: ([conv(), norm(), activation()], lambda x, y, a, b, c: c(b(a(x)))),
        lambda: ([conv(), norm(), activation()], lambda x, y, a, b, c: c(b(a(x)) + y)),
        lambda: ([conv(), activation()], lambda x, y, a, b: b(a(x) + y)),
        lambda: (
            [norm(), activation(), layers.MaxPool2d(2), layers.Upsample(None, 2)],
            lambda x, y, *p: p[3](p[2](p[1](p[0](x)))),
        ),
        lambda: ([layers.MaxPool2d(2), layers.ConvTranspose2d(channels, channels, 2, 2)], lambda x, y, a, b: b(a(x))),
        lambda: ([layers.AvgPool2d(3, 1, 1)], lambda x, y, a: a(x) - y),
        lambda: ([conv(), layers.Sigmoid()], lambda x, y, a, b: x * b(a(x.mean((2, 3))[..., None, None]))),
        lambda: ([layers.AdaptiveAvgPool2d(1)], lambda x, y, a: a(y) * x),
        lambda: (
            [layers.LayerNorm(channels), layers.Linear(channels, channels), activation()],
            lambda x, y, *p: y + moved(x, *p),
        ),
        lambda: ([layers.Conv2d(2 * channels, channels, 1)], lambda x, y, a: a(xp.concatenate([x, y], 1))),
        lambda: ([], lambda x, y: xp.concatenate([y[:, 1:], x[:, :1]], 1)),
        lambda: ([], lambda x, y: x * xp.tanh(y) - x / (2 + y * y)),
        lambda: ([layers.PReLU(channels)], lambda x, y, a: a(x) + x),
        lambda: ([layers.Softmax(1)], lambda x, y, a: a(x) * y),
    ]


def random_model(seed, channels, xp, layers, base, listed):
    class Model(base):
        def __init__(self):
            super().__init__()
            random, self.wiring, parts = np.random.default_rng(seed), [], []
            for count in range(2, 2 + random.integers(2, 8)):
                blocks = random_blocks(random, channels, xp, layers)
                own, function = blocks[random.integers(len(blocks))]()
                first = count - 1 if random.random() < 0.7 else random.integers(count)
                self.wiring.append((function, first, random.integers(count), range(len(parts), len(parts) + len(own))))
                parts += own
            self.parts, self.other = listed(parts), random.integers(count)

        def forward(self, x, y):
            values = [x, y]
            for function, first, second, own in self.wiring:
                values.append(function(values[first], values[second], *(self.parts[index] for index in own)))
            return values[-1], values[self.other].sum(1)

    return Model()


@pytest.mark.kernel
@pytest.mark.parametrize("seed", range(40))
def test_random_models_against_pytorch(seed, instruction_set):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(seed)
    channels, size = int(random.choice([2, 6, 18, 32])), 2 * random.integers(2, 7, 2)
    nn.manual_seed(seed)
    model = random_model(seed, channels, np, nn, nn.Layer, list).astype(np.float64).train(seed % 4 > 0)
    module = random_model(seed, channels, torch, torch.nn, torch.nn.Module, torch.nn.ModuleList).double()
    for parameter in model.parameters():
        parameter.data += 0.3 * random.normal(size=parameter.shape)
        parameter.requires_grad = random.random() < 0.8
    module.train(model.training).load_state_dict({key: torch.tensor(each) for key, each in model.state_dict().items()})
    for _ in range(2):  # the second time on the plan and the memory of the first
        inputs = [random.normal(size=(3, channels, *size)) for _ in "xy"]
        leaves = [torch.tensor(each, requires_grad=True) for each in inputs]
        outputs, expected = model(*inputs), module(*leaves)
        gradients = random_like(outputs)
        torch.autograd.backward(expected, list(map(torch.tensor, gradients)))
        pairs = [*zip(outputs, expected, strict=True)]
        pairs += zip(
            model.backward(gradients), [0 * each if each.grad is None else each.grad for each in leaves], strict=True
        )
        pairs += zip(model.state_dict().values(), module.state_dict().values(), strict=True)
        for ours, theirs in zip(model.parameters(), module.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None or not ours.requires_grad)
            pairs += [(ours.grad, theirs.grad)] * (ours.grad is not None)
        for ours, theirs in pairs:
            assert_close(ours, theirs.detach(), 1e-9, floor=1)
    for ours, frozen, theirs in zip(
        model.predict(tuple(inputs)), model.freeze()(*inputs), module.eval()(*leaves), strict=True
    ):
        assert_close(ours, theirs.detach(), 1e-9, floor=1)
        assert_close(frozen, theirs.detach(), 1e-9, floor=1)


class Excite(nn.Layer):
    def __init__(self, width):
        self.width, self.gate = width, nn.Sequential(nn.Conv2d(width, width, 1), nn.Sigmoid())

    def forward(self, x):
        return x * self.gate(x.mean((2, 3), keepdims=True))


class Mixer(nn.Layer):
    def __init__(self):
        self.spatial, self.norm, self.linear = nn.Conv2d(4, 4, 5, padding=2, groups=4), nn.LayerNorm(4), nn.Linear(4, 4)

    def forward(self, x):
        return x + np.moveaxis(self.linear(self.norm(np.moveaxis(self.spatial(x), 1, -1))), -1, 1)


def modern():
    nn.manual_seed(0)
    return nn.Sequential(nn.Conv2d(4, 4, 3), Mixer(), nn.BatchNorm2d(4), nn.SiLU(), Excite(4))


def test_summary_and_freeze_see_inside():
    model = modern()
    rows = {row.name: row for row in model.summary(SHAPE)}
    assert rows["1.linear"] == ("1.linear", "Linear", (3, 4, 6, 4), 20, 3 * 24 * 2 * 16, (7, 7))
    assert rows["1"] == ("1", "Mixer", (3, 4, 4, 6), 0, 0, (7, 7))
    assert rows["4.gate.0"].flops == 3 * 2 * 16 and rows["4"].receptive_field is None
    assert model.activations(data())["4.gate.1"].shape == (3, 4, 1, 1)
    network = pickle.loads(pickle.dumps(model.freeze()))
    for shape in [SHAPE, (1, 4, 9, 5), (2, 4, 7, 7)]:
        assert_close(network(data(shape)), model.predict(data(shape)), 1e-5)
    assert any(timing.name.startswith("4.gate.0 + 4.gate.1") for timing in network.profile(data(), repeats=1))


def test_a_step_of_modern_blocks_makes_no_extra_pass():
    model = nn.Sequential(nn.Conv2d(4, 32, 1), nn.BatchNorm2d(32), nn.SiLU(), Excite(32), nn.Conv2d(32, 2, 1))
    nn.train_step(model, nn.SGD(model.parameters()), data((3, 4, 16, 16)), np.zeros((3, 16, 16)))
    (plan,) = model._cache.plans.values()
    passes = [
        [step.operation for step in half if max(each.size for each in (step.output, *step.tensors)) >= 3 * 32 * 256]
        for half in plan.halves
    ]
    assert passes[0] == ["convolution", "moments", "norm", "mean", "multiply", "convolution"]
    assert passes[1] == [
        *("weight gradient", "input gradient", "product sums", "norm sums", "norm gradient", "weight gradient")
    ]


def test_forward_runs_at_every_call():
    class Noisy(nn.Layer):
        def __init__(self):
            self.linear, self.random, self.factor = nn.Linear(8, 8), np.random.default_rng(0), 1.0

        def forward(self, x):
            self.noise, self.hidden = self.random.normal(size=x.shape), self.linear(x)
            return self.hidden * self.noise * self.factor

    model, x = Noisy().astype(np.float64), data()
    for factor in (1.0, 2.0, -0.5):
        model.factor = factor
        output = model(x)
        assert_close(output, np.asarray(model.hidden) * model.noise * factor, 1e-14)
        assert_close(model.backward(np.ones(SHAPE)), model.noise * factor @ model.linear.weight.data, 1e-14)
    assert len(model._cache.plans) == 1
    network = model.freeze()
    assert not np.array_equal(network(x), network(x))


@pytest.mark.parametrize("in_place", [False, True])
def test_running_statistics_of_ones_own(in_place):
    class Centre(nn.Layer):
        buffer_names = ("mean",)

        def __init__(self):
            self.mean = np.zeros(8)

        def forward(self, x):
            mean = x.mean((0, 1, 2)) if self.training else self.mean
            if self.training and in_place:
                self.mean += 0.25 * (nn.detach(mean) - self.mean)
            elif self.training:
                self.mean = 0.75 * self.mean + 0.25 * mean
            return 2 * (x - mean)

    model, x = nn.Sequential(nn.Tanh(), Centre()), data()
    check_gradients(copy.deepcopy(model), x)
    model(x)
    assert type(model[1].mean) is np.ndarray
    assert_close(model.freeze()(x), 2 * (np.tanh(x) - np.tanh(x).mean((0, 1, 2)) / 4), 1e-6)


def test_a_layer_that_needs_no_gradient_may_need_real_arrays():
    def strict(x, w, g):
        assert isinstance(x, np.ndarray)
        x = x.copy()
        x[:, 0] = 0
        return x

    model = nn.Sequential(nn.Tanh(), Function(strict)).astype(np.float64)
    model.requires_grad = False
    trained = nn.Sequential(model, nn.Linear(8, 1)).astype(np.float64)
    assert nn.train_step(trained, nn.SGD(trained.parameters()), data(), data((3, 4, 6)), nn.l1_loss) > 0
    for run in (model.predict, model.freeze()):
        assert_close(run(data()), np.tanh(data()) * (np.arange(4) > 0)[:, None, None], 1e-14)


def written_through_a_view(x, w, g):
    y = x * g
    y[:, 0] *= 2
    return y


def written_into_a_constant(x, w, g):
    y = (x > 0).astype(x.dtype)
    y[:, 0] = x[:, 1]
    return y * x


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x, w, g: np.cumsum(x, 1), "np.cumsum"),
        (lambda x, w, g: x * x.prod(0), r"\.prod"),
        (lambda x, w, g: np.einsum("...i,i->...", x, g), "np.einsum"),
        (lambda x, w, g: np.clip(x, 0, float(g[0] ** 2)), r"float\(\)"),
        (lambda x, w, g: x * g[0].item(), r"\.item"),
        (lambda x, w, g: fc.max_pool2d(x, 2, return_indices=True)[0], "plain arrays"),
        (written_through_a_view, "np.multiply in place"),
        (lambda x, w, g: np.add(x, g, out=np.zeros_like(x)), "np.add in place on a plain array"),
        (written_into_a_constant, "plain arrays"),
    ],
)
def test_what_has_no_gradient_is_named(function, name):
    model, x = Function(function).astype(np.float64), data()
    output = model(x)
    assert_close(output, function(x, model.weight.data, model.gains.data), 1e-14)
    with pytest.raises(NotImplementedError, match=name):
        model.backward(output)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_layer_with_its_own_backward_among_traced_ones():
    class Around(nn.Layer):
        def __init__(self):
            self.conv, self.gain = nn.Conv2d(4, 4, 1), Gain()

        def forward(self, x):
            hidden = self.conv(x)
            return self.conv(self.gain(np.tanh(hidden)) * hidden + x) * self.gain.gain, hidden

    check_gradients(Around().astype(np.float64), data())


def test_a_first_layer_may_change_the_data_in_place():
    def cleared(x, w, g):
        x[:, 0] = 0
        return x

    x = data()
    expected = np.tanh(x)
    before, after = nn.Heads(nn.Tanh(), Function(cleared)).predict(x)
    assert_close(before, expected, 1e-14)
    assert not after[:, 0].any()


def doubled(x, w, g):
    x *= 2
    return x


def doubled_by_assignment(x, w, g):
    x[...] = 2 * x
    return x


@pytest.mark.parametrize("function", [doubled, doubled_by_assignment])
def test_a_change_in_place_stays_in_its_branch(function):
    branches, x = nn.Residual(nn.Identity(), nn.Sequential(Function(function))), data()
    for model, expected in ((branches, 3 * x), (nn.Sequential(nn.Tanh(), branches), 3 * np.tanh(x))):
        model = model.astype(np.float64)
        assert_close(model.predict(x), expected, 1e-14)
        assert_close(model.freeze()(x), expected, 1e-14)


def test_the_deviation_of_a_constant_channel_has_no_gradient():
    model, x = Function(lambda x, w, g: x.std((2, 3))).astype(np.float64), data()
    x[:, 0] = 1
    gradient = model.backward(np.ones_like(model(x)))
    assert not gradient[:, 0].any()
    assert gradient[:, 1:].all()


def test_a_loss_may_change_the_output_in_place():
    def squared_error(output, target):
        output -= target
        output *= output
        return output.mean()

    nn.manual_seed(0)
    start, x, y = nn.Linear(8, 3).astype(np.float64), data((20, 8)), data((20, 3))
    found, expected = (
        nn.fit(copy.deepcopy(start), x, y, epochs=3, loss=loss, seed=0, progress=False).loss
        for loss in (squared_error, nn.mse_loss)
    )
    assert_close(found, expected, 1e-12)
    read_only = np.broadcast_to(2.0, y.shape)
    assert nn.evaluate(nn.Identity(), read_only, y, loss=lambda output, target: output.mean()).loss == 2


class Pyramid(nn.Layer):
    def __init__(self, packed):
        self.packed, self.fine, self.coarse = packed, nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 6, 2)

    def forward(self, x):
        return self.packed(self.fine(x), self.coarse(x))


@pytest.mark.parametrize(
    ("packed", "unpacked"),
    [
        (lambda a, b: [a, b], lambda found: found.pop().mean(3, keepdims=True) * found.pop()),
        (lambda a, b: {"a": a, "b": b}, lambda found: found["a"] * found["b"].mean(3, keepdims=True)),
        (lambda a, b: (None, (a, b), 3), lambda found: found[1][0] * found[1][1].mean(found[2], keepdims=True)),
    ],
)
def test_layers_hand_each_other_collections(packed, unpacked):
    class Decoder(nn.Layer):
        def __init__(self):
            self.pyramid = Pyramid(packed)

        def forward(self, x):
            return unpacked(self.pyramid(x))

    model, x = Decoder().astype(np.float64), data()
    expected = model.pyramid.fine.predict(x) * model.pyramid.coarse.predict(x).mean(3, keepdims=True)
    assert_close(model.predict(x), expected, 1e-12)
    assert_close(model.freeze()(x), expected, 1e-12)
    assert list(model.activations(x)) == ["pyramid.fine", "pyramid.coarse"]
    assert model.summary(SHAPE)[-1].shape == SHAPE
    check_gradients(model, x)


def test_a_model_returns_a_list_as_a_tuple():
    pyramid, x = Pyramid(lambda a, b: [a, b]).astype(np.float64), data()
    for model in (pyramid, nn.Sequential(pyramid)):
        for outputs in (model(x), model.predict(x), model.freeze()(x)):
            assert [each.shape for each in outputs] == [SHAPE, (3, 4, 1, 2)]
    with pytest.raises(TypeError, match="flat tuple or list"):
        Pyramid(lambda a, b: {"a": a}).predict(x)


def test_no_gradient_is_lost_in_a_keyword_or_a_list():
    class Product(nn.Layer):
        def forward(self, x, factors):
            return x * factors[0]

        def backward(self, gradient):
            return gradient

    for function in (lambda x, w, g: Product()(x, factors=g), lambda x, w, g: Product()(x, [g])):

        class Outer(Function):
            def forward(self, x):
                return self.function(x, None, self.gains.data)

        model = Outer(function)
        with pytest.raises(NotImplementedError, match="cannot be derived"):
            model.backward(model(data()))
    with pytest.raises(NotImplementedError, match="cannot be derived"):
        nn.with_gradient(lambda output: nn.mse_loss(output[0], target=output[1])[0])(data())


def test_a_parameter_at_its_bound_learns():
    model, x = Function(lambda x, w, g: x * np.clip(g, 0, 1)).astype(np.float64), data()
    model.gains.data = np.array([-1, 0, 0, 0.5, 1, 1, 2, 2])
    model.backward(np.ones_like(model(x)))
    assert_close(model.gains.grad, x.sum((0, 1, 2)) * [0, 1, 1, 1, 1, 1, 0, 0], 1e-12)


def test_detach_takes_parameters_and_tuples():
    class Detached(Function):
        def forward(self, x):
            held, gains = nn.detach((x, self.gains))
            return x * held * gains

    model, x = Detached(None).astype(np.float64), data()
    assert_close(model.backward(np.ones_like(model(x))), x * model.gains.data, 1e-14)
    assert model.gains.grad is None


def test_inputs_of_integers():
    nn.manual_seed(0)
    pixels = np.arange(24, dtype=np.uint8).reshape(3, 2, 4)
    for model in (nn.Sequential(nn.Flatten(), nn.Linear(8, 2)), Function(lambda x, w, g: x / 255 + x * g[:4])):
        gradient = random_like(model(pixels.astype(np.float32)))
        expected = model.backward(gradient)
        model(pixels)
        assert_close(model.backward(gradient), expected, 1e-6)
    embedding = Function(lambda x, w, g: g[x % 8])
    assert embedding.backward(np.ones_like(embedding(pixels))) is None
    assert embedding.gains.grad.tolist() == [3] * 8


def test_several_inputs_in_training():
    class Siamese(nn.Layer):
        def __init__(self):
            self.embed = nn.Linear(8, 2)

        def forward(self, left, right):
            return np.square(self.embed(left) - self.embed(right)).sum(1)

    nn.manual_seed(0)
    model, pair = Siamese(), (data((64, 8)), data((64, 8), 1))
    target, optimizer = (pair[0] - pair[1])[:, 0] ** 2, nn.Adam(model.parameters(), 0.05)
    losses = [nn.train_step(model, optimizer, pair, target, nn.huber_loss) for _ in range(100)]
    assert losses[-1] < losses[0] / 20
    assert_close(model.freeze()(right=pair[1], left=pair[0]), model.predict(pair, batch_size=10), 1e-5)
    assert [row.parameters for row in model.summary([(1, 8), (1, 8)])] == [18, 0, 0]


def test_a_loss_that_returns_only_a_number():
    def plain(output, target):
        shifted = output - output.max(1, keepdims=True)
        return (np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(target)), target]).mean()

    def mixed(output, target):
        return (nn.cross_entropy(output, target)[0] + 3 * plain(output, target)) / 4

    nn.manual_seed(0)
    start, x, y = nn.Linear(8, 3).astype(np.float64), data((20, 8)), np.arange(20) % 3
    models = [copy.deepcopy(start) for _ in range(3)]
    runs = [
        nn.fit(model, x, y, epochs=3, batch_size=8, loss=loss, seed=0, validation=(x, y), progress=False)
        for model, loss in zip(models, (nn.cross_entropy, plain, mixed), strict=True)
    ]
    for model, history in zip(models[1:], runs[1:], strict=True):
        assert_close(history.step_loss + history.validation_loss, runs[0].step_loss + runs[0].validation_loss, 1e-12)
        assert_close(model.weight.data, models[0].weight.data, 1e-10)
    with pytest.raises(NotImplementedError, match=r"float\(\); let it return a pair"):
        nn.fit(start, x, y, loss=lambda output, target: float(output.sum()), progress=False)


@pytest.mark.parametrize("name", ["0", "1.norm", "3", "4.gate.1", "5"])
def test_the_gradient_of_a_named_activation(name):
    model, x = nn.Sequential(*modern(), Gain()).astype(np.float64), data()
    model[0].requires_grad = False
    weights, state = random_like(model.predict(x)), model.state_dict()
    activation, gradient = model.activation_gradient(x, name, lambda output: weights)
    assert_close(activation, model.activations(x)[name], 1e-14)
    assert all(parameter.grad is None for parameter in model.parameters()) and model.training
    assert model[2].num_batches_tracked == state["2.num_batches_tracked"]
    direction, inner = data(gradient.shape, 3), model[name]

    def objective(step):
        model[name] = nn.Sequential(inner, Function(lambda x, w, g: x + step * direction))
        return np.sum(model.predict(x) * weights)

    assert np.sum(gradient * direction) == pytest.approx((objective(1e-6) - objective(-1e-6)) / 2e-6, rel=1e-6)


def test_threads_predict_with_a_traced_model():
    model, inputs = modern(), data((8, *SHAPE))
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(model.predict, inputs)), [*map(model.predict, inputs)])


@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(5000), lambda: nn.GroupNorm(1, 3), lambda: nn.InstanceNorm1d(3)])
def test_norms_far_from_zero(make, instruction_set):
    x, results = (1e4 + data((4, 3, 5000))).astype(np.float32), []
    for dtype in (np.float32, np.float64):
        layer = make().astype(dtype)
        output = layer(x.astype(dtype))
        results.append(
            [output, layer.backward(np.float32(data(x.shape, 1))), *(each.grad for each in layer.parameters())]
        )
    for pair in zip(*results, strict=True):
        assert_close(*pair, 3e-6)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_dropout_of_whole_channels(rank):
    nn.manual_seed(0)
    layer, x = getattr(nn, f"Dropout{rank}d")(0.25), np.ones((40, 50, *[2] * rank))
    channels = layer(x).reshape(2000, -1)
    assert np.unique(channels).tolist() == [0, 4 / 3] and not np.ptp(channels, 1).any()
    assert (channels == 0).mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_array_equal(layer.backward(x).reshape(2000, -1), channels)
    assert layer.predict(x).all()
