"""Replacing layers, holding them still, and wrapping a pretrained model."""

import copy
import functools
import pickle

import numpy as np
import pytest
from nn_cases import Gain, assert_close, assert_same_state, small_classifier, stripes
from safetensors.numpy import save_file

from fastconv import models, nn

fit = functools.partial(nn.fit, progress=False, seed=0)
X, Y = stripes()


def reloaded(model, folder, *custom_layers):
    nn.save(model, folder / "model.safetensors")
    return nn.load(folder / "model.safetensors", custom_layers)


def body():
    return small_classifier()[:-1]


class Stack(nn.Sequential):
    def __init__(self):
        super().__init__(body=body(), fc=nn.Linear(128, 5))


class Network(nn.Layer):
    def __init__(self):
        self.body, self.fc = body(), nn.Linear(128, 500)

    def forward(self, x):
        return self.fc(self.body(x))

    def backward(self, gradient):
        return self.body.backward(self.fc.backward(gradient))


class Collections(nn.Layer):
    def __init__(self):
        self.parts = {"body": body(), "heads": (nn.Identity(), nn.Linear(128, 5))}
        self.gains = [nn.Parameter(1.0)]

    def forward(self, x):
        first, second = self.parts["heads"]
        return second(first(self.parts["body"](x))) * self.gains[0].data


def by_attribute(model, path, layer):
    owner, _, name = path.rpartition(".")
    setattr(model[owner], name, layer)


HEADS = [
    (lambda: nn.Sequential(body=body(), fc=nn.Linear(128, 5)), "fc"),
    (lambda: nn.Sequential(body(), nn.Sequential(fc=nn.Linear(128, 5))), "1.fc"),
    (lambda: nn.Sequential(body(), nn.Concat(fc=nn.Linear(128, 5))), "1.fc"),
    (lambda: nn.Sequential(body(), nn.Residual(nn.Linear(128, 2), shortcut=nn.Linear(128, 5))), "1.downsample"),
    (Stack, "fc"),
    (Network, "fc"),
    (lambda: nn.Sequential(Network()), "0.fc"),
]


@pytest.mark.parametrize(
    ("make", "path", "assign"),
    [
        *[
            (*head, assign)
            for head in HEADS
            for assign in (by_attribute, lambda model, *item: model.__setitem__(*item))
        ],
        (Collections, "parts.heads.1", nn.Layer.__setitem__),
    ],
)
def test_a_new_head_runs_trains_and_is_saved(make, path, assign, tmp_path):
    model, head = make(), nn.Linear(128, 2)
    assign(model, path, head)
    assert model[path] is head
    before = model.state_dict()
    fit(model, X, Y)
    assert all((values != before[key]).any() for key, values in model.state_dict().items() if "0.bias" not in key)
    expected = model.predict(X)
    assert expected.shape == (96, 2)
    assert_close(model.freeze()(X), expected, 1e-5)
    np.testing.assert_array_equal(reloaded(model, tmp_path, Stack, Network, Collections).predict(X), expected)


def test_attributes_and_items_agree():
    model = models.resnet18()
    assert model.fc is model["fc"] is model[-1]
    assert model.layer2[0].downsample is model["layer2.0.downsample"] is model.layer2[0].shortcut
    model[-1] = head = nn.Linear(512, 3)
    assert model.fc is head
    del model.fc
    assert not hasattr(model, "fc") and model.predict(np.zeros((1, 3, 32, 32))).shape == (1, 512)
    model.fc = head
    assert model.predict(np.zeros((1, 3, 32, 32))).shape == (1, 3)
    del model[-2:], model["layer4.1"], model[0], model.layer2[0].downsample
    names = dict(model.named_layers())
    assert not names.keys() & {"fc", "flatten", "layer4.1", "conv1", "layer2.0.downsample"} and "bn1" in names


def test_layers_added_to_or_taken_from_a_users_layer_are_saved(tmp_path):
    model = Collections()
    del model["parts.heads.0"], model.parts["body"][-1]
    model.extra, model.parts["body"][0].stride = nn.Linear(2, 2), 2
    loaded = reloaded(model, tmp_path, Collections)
    assert repr(loaded) == repr(model)
    assert_same_state(loaded, model.state_dict())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("fc", lambda model: None, "remove a layer with del"),
        ("fc", lambda model: nn.Linear, "call it"),
        ("fc", lambda model: model.body[0], "same object"),
        ("fc", lambda model: nn.Sequential(model), "holds this Stack itself"),
        ("more", lambda model: [nn.ReLU()], "would not run more"),
        ("layers", lambda model: [nn.ReLU()], "would not run layers"),
    ],
)
def test_a_bad_replacement_changes_nothing(name, value, message):
    model = Stack()
    before = repr(model)
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        setattr(model, name, value(model))
    assert repr(model) == before


def test_a_subclass_with_its_own_forward_gets_its_head_back():
    class Doubled(Stack):
        def forward(self, x):
            return 2 * super().forward(x)

    model = Doubled()
    del model.fc
    model.fc = nn.Linear(128, 3)
    assert model.predict(X).shape == (96, 3)


def test_a_layer_that_would_never_run_is_refused():
    class Early(nn.Sequential):
        def __init__(self):
            self.fc = nn.Linear(128, 2)
            super().__init__(body())

    with pytest.raises(ValueError, match="would not run fc"):
        Early()


def test_weights_of_which_none_matches_are_refused():
    model = Stack()
    with pytest.raises(ValueError, match=r"unexpected module\.body"):
        model.load_state_dict({f"module.{key}": values for key, values in model.state_dict().items()}, strict=False)
    model.load_state_dict({"fc.bias": np.ones(5), "other": 0}, strict=False)
    assert (model.fc.bias.data == 1).all()


def test_an_optimiser_from_before_the_new_head_is_refused():
    model = Stack()
    optimizer = nn.Adam(model.parameters())
    model.fc = nn.Linear(128, 2)
    state = model.state_dict()
    with pytest.raises(ValueError, match=r"would not train fc\.bias"):
        fit(model, X, Y, optimizer=optimizer)
    assert_same_state(model, state)


@pytest.fixture(params=["loaded", "evaluating", "training"])
def arrived(request, tmp_path):
    if request.param == "loaded":
        return reloaded(small_classifier().eval(), tmp_path)
    return small_classifier().train(request.param == "training")


@pytest.mark.parametrize("then", ["nothing", "eval", "save", "pickle", "copy"])
def test_a_held_layer_stays_whatever_mode_the_model_came_in(arrived, then, tmp_path):
    arrived[1].eval().requires_grad = False
    state = arrived[1].state_dict()
    model = {
        "nothing": lambda: arrived,
        "eval": arrived.eval,
        "save": lambda: reloaded(arrived, tmp_path),
        "pickle": lambda: pickle.loads(pickle.dumps(arrived)),
        "copy": lambda: copy.deepcopy(arrived),
    }[then]()
    for _ in range(2):
        fit(model, X, Y)
        assert_same_state(model[1], state)
        assert model.training and model[5].training
        model.eval()
    fit(model.train(), X, Y)
    assert model[1].num_batches_tracked == 2


@pytest.mark.parametrize("hold", [lambda model: model[:2].eval(), lambda model: model.eval()[2:].train()])
def test_holding_a_slice(arrived, hold, tmp_path):
    hold(arrived)
    for model in (reloaded(arrived, tmp_path), arrived):
        fit(model, X, Y)
        assert model[1].num_batches_tracked == 0 and model[5].training


def test_a_wrapped_model_trains_as_it_does_alone(tmp_path):
    alone, inner = (reloaded(small_classifier().eval(), tmp_path) for _ in range(2))
    wrapped = reloaded(nn.Sequential(nn.Standardize(std=2), inner), tmp_path)
    assert fit(wrapped, 2 * X, Y) == fit(alone, X, Y)
    assert_same_state(wrapped[1], alone.state_dict())
    assert alone[1].num_batches_tracked == 2


def test_a_loaded_part_that_is_put_in_later_trains(tmp_path):
    model = nn.Sequential(body=body(), fc=nn.Linear(128, 2))
    optimizer = nn.SGD(model.fc.parameters())
    nn.train_step(model, optimizer, X, Y)
    model.body = reloaded(body().eval(), tmp_path)
    nn.train_step(model, optimizer, X, Y)
    assert model.body[1].num_batches_tracked == 1


def test_a_pretrained_resnet(tmp_path):
    save_file(models.resnet18(2).state_dict(), tmp_path / "weights.safetensors")
    resnet = models.resnet18(weights=tmp_path / "weights.safetensors")
    resnet.fc = nn.Linear(512, 3)
    resnet.layer1.eval().requires_grad = False
    state = resnet.layer1.state_dict()
    fit(nn.Sequential(nn.Standardize(std=2), resnet), X[:4].repeat(3, 1), Y[:4])
    assert_same_state(resnet.layer1, state)
    assert resnet.bn1.num_batches_tracked == 1


def test_a_backbone_on_which_eval_was_called_is_held():
    model = nn.Sequential(body().eval(), nn.Linear(128, 2))
    fit(model, X, Y)
    assert model["0.1"].num_batches_tracked == 0


def test_requires_grad_of_a_layer(tmp_path):
    model = nn.Sequential(small_classifier(), Gain())
    model.requires_grad = False
    model["0.6"].requires_grad = True
    model = reloaded(model, tmp_path, Gain)
    assert [layer.requires_grad for layer in (model, model["0.0"], model[1])] == [True, False, False]
    state = model.state_dict()
    fit(model, X, Y, optimizer=nn.AdamW(model.parameters()))
    moved = [key for key, parameter in model.named_parameters().items() if (parameter.data != state[key]).any()]
    assert moved == ["0.6.weight", "0.6.bias"]


def test_tied_weights_stay_tied(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    loaded = reloaded(model, tmp_path)
    assert loaded[1].weight is loaded[0].weight
    assert_same_state(loaded, model.state_dict())


def test_save_writes_no_file_that_would_not_load(tmp_path):
    class Growing(Gain):
        buffer_names = ("seen",)

        def __init__(self):
            super().__init__()
            self.seen = np.zeros(0)

    grown, extended = Growing(), Gain()
    grown.seen, extended.offset = np.zeros(3), nn.Parameter(0.0)
    namesakes = nn.Sequential(Gain(), type("Gain", (Gain,), {})())
    for model, message in [
        (grown, r"seen has shape \(3,\)"),
        (extended, "do not make offset"),
        (namesakes, "named Gain"),
    ]:
        with pytest.raises(ValueError, match=f"cannot be saved.*{message}"):
            nn.save(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_momentum_that_is_switched_on_later_can_be_resumed(tmp_path):
    model = small_classifier()
    optimizer = nn.SGD(model.parameters())
    nn.train_step(model, optimizer, X, Y)
    optimizer.momentum = 0.9
    nn.save(model, tmp_path / "model", optimizer)
    assert nn.load_optimizer(tmp_path / "model", model).momentum == 0.9


@pytest.mark.parametrize(("kind", "name"), [(nn.Adam, "learning_rate"), (nn.AdamW, "momentum"), (nn.SGD, "betas")])
def test_an_optimiser_refuses_a_setting_that_it_would_not_read(kind, name):
    optimizer = kind(small_classifier().parameters())
    with pytest.raises(AttributeError, match=f"{kind.__name__} has no setting {name}; it has lr"):
        setattr(optimizer, name, 0.1)


@pytest.mark.parametrize(("name", "value"), [("lr", -1), ("weight_decay", -1), ("betas", (0.9, 1)), ("eps", 0)])
def test_an_optimiser_checks_a_setting_that_is_assigned(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        setattr(nn.Adam(small_classifier().parameters()), name, value)
