"""What all layers have in common."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._core.geometry import whole_number
from fastconv.graph import Network
from fastconv.graph.differentiation import PassCache
from fastconv.nn import _attributes, _modes, _running
from fastconv.nn._attributes import joined
from fastconv.nn._context import context, interrupts_deferred
from fastconv.nn._running import Backward, checked_batch, checked_gradient, checked_inputs, parts_of
from fastconv.nn.freezing import freeze
from fastconv.nn.parameter import Parameter, checked_dtype, fitting
from fastconv.nn.summary import Summary, activation_gradient, activations, summarize

_ABSENT = object()
_INTERNAL = frozenset(["_latest_call", "_pending", "_cache", "_request", "_trained_since", "_training"])
_COMMON = ("buffer_names", "class_names", "history", "input_format", "requires_grad", "training")


class Layer:
    """A step of a network, or a whole network.

    To write a layer, define `forward` in terms of other layers, parameters and NumPy. Its gradient is derived, unless
    the class defines `backward` too. Parameters and layers are found in its attributes, and in their lists and dicts.
    Arrays that are named in `buffer_names` are saved with the parameters.

    Examples
    --------
    >>> from fastconv import nn
    >>> class Gain(nn.Layer):
    ...     def __init__(self):
    ...         self.gain = nn.Parameter(1.0)
    ...     def forward(self, x):
    ...         return x * self.gain.data
    >>> list(nn.Sequential(nn.Linear(4, 2), Gain()).state_dict())
    ['0.weight', '0.bias', '1.gain']
    """

    buffer_names: Sequence[str] = ()
    history: Any = None  #: of the latest `fit`, even one that was stopped
    class_names: Sequence[str] | None = None  #: of a classifier's outputs; files and plots use them
    input_format: Any = None  #: the `InputFormat` of the samples that the model takes, which `fit` notes
    _declared: frozenset[str] = frozenset()  # the attributes that a built-in constructor makes
    _is_built_in = True  # runs through `_apply`, and so keeps nothing of a pass on itself
    _has_backward = False  # of a user's
    _takes_several = False  # inputs
    _arrays: Sequence[str] = ()  # the parameters and buffers that a built-in constructor makes
    _fixed: Sequence[str] = ()  # attributes of a built-in layer that cannot change
    _any_size = True  # `_apply` works out no numbers from the input's lengths
    _wiring = ""  # of a container: its `_paths` are one that is "chained", or several that are "joined" or "separate"
    _sets_axes = False  # the first such layer shows whether a shape has a batch axis
    _training = True
    _request: _modes.Request | None = None
    _trained_since: object = None
    _latest_call: object = None  # of a user's `forward`
    _cache: PassCache | None = None
    _pending: tuple[Backward | None, Any] | None = None

    def __init_subclass__(cls) -> None:
        if cls.__call__ is not Layer.__call__:
            raise TypeError(f"{cls.__name__} defines __call__, which a model would not run; define forward instead")
        cls._is_built_in = all(
            getattr(cls, name) is getattr(Layer, name) for name in ("forward", "backward", "training")
        )
        cls._has_backward = cls.backward is not Layer.backward
        if cls.forward is not Layer.forward:
            kinds = [
                each.kind for each in inspect.signature(cls.forward).parameters.values() if each.default is each.empty
            ]
            cls._takes_several = (
                kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) > 2 or inspect.Parameter.VAR_POSITIONAL in kinds
            )
            if not (cls._has_backward or hasattr(cls.forward, "as_written")):
                cls.forward = _running.deriving(cls.forward)  # type: ignore[method-assign]
        if _attributes.is_built_in(cls):
            arguments = inspect.signature(cls).parameters.keys() - {"layers", "named"}
            cls._declared = frozenset([*arguments, *cls._arrays, *cls._fixed])
            _attributes.SETTINGS.update(cls._declared)

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name, _ABSENT)
        if old is value or name in _INTERNAL:
            vars(self)[name] = value
            return
        if name in ("forward", "backward") and type(self).backward is Layer.backward:
            raise AttributeError(f"{name} of one {type(self).__name__} cannot be replaced; define it in a subclass")
        if name in self._declared:
            if old is not _ABSENT and _attributes.reassign(self, name, value):
                return
        elif _attributes.is_built_in(type(self)) and name[0] != "_" and name not in _COMMON:
            _attributes.refuse_misplaced(self, name)
        if isinstance(old, Parameter) and value is not None and not isinstance(value, Parameter):
            old.data = value
            return
        if isinstance(value, Layer) or isinstance(old, Layer):
            note_replacement(old, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self._declared:
            raise AttributeError(f"{name} of {type(self).__name__} cannot be deleted")
        super().__delattr__(name)

    def __getitem__(self, key: object) -> Any:
        """A layer inside this one, by a name such as "layer1.0.conv1"."""
        if not isinstance(key, str):
            raise TypeError(f"the layers of a {type(self).__name__} are found by name, got {key!r}")
        for name, layer in self.named_layers():
            if name == key:
                return layer
        raise KeyError(f"no layer is named {key!r}; the outermost are {', '.join(self.children())}")

    def __setitem__(self, key: object, layer: "Layer") -> None:
        """Replace a layer inside this one."""
        owner, name = self._owner(key)
        check_layer(layer, name, owner)
        owner._put(name, layer)

    def __delitem__(self, key: object) -> None:
        self[key]
        owner, name = self._owner(key)
        owner._put(name, None)

    def _owner(self, key: object) -> tuple["Layer", str]:
        """The innermost layer on a path, short of its end, and the rest of the path."""
        if not isinstance(key, str) or not key:
            raise TypeError(f"a layer of a {type(self).__name__} is replaced by its name, got {key!r}")
        for name, child in self.children().items():
            if key.startswith(f"{name}."):
                return child._owner(key[len(name) + 1 :])
        if "." in key:
            self[key]
        return self, key

    def _put(self, name: str, layer: "Layer | None") -> None:
        """Replace a layer directly inside this one, or with None remove it."""
        old = self[name]
        if "." in name:
            _attributes.put_member(self, name, layer)
        elif layer is None:
            delattr(self, name)
        else:
            setattr(self, name, layer)
        note_replacement(old, layer)

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key not in ("_cache", "_pending", "_trained_since")}

    def _apply(self, x: Any) -> Any:
        """What a built-in layer does, in operators. `x` is a symbol or, in a frozen model, a tensor."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x)")

    def _plans(self) -> PassCache:
        if self._cache is None:
            self._cache = PassCache()
        return self._cache

    def _name_culprit(self, error: Exception) -> None:
        culprit = vars(error).pop("layer", None)
        if culprit is not None:
            name = next((name for name, layer in self.named_layers() if layer is culprit), "")
            label = f"layer {name}, {culprit._label()}" if name else culprit._label()
            if type(error) in (ValueError, TypeError):
                error.args = (f"{label}: {error}",)
            else:
                error.add_note(f"in {label}")

    def forward(self, x: ArrayLike) -> Any:
        """Return the output for a batch of shape (batch, channels, *spatial), and keep what `backward` needs."""
        if _running.is_tracing():
            return _running.apply_built_in(self, x)
        return _running.start(self, functools.partial(_running.apply_built_in, self), [x])

    def backward(self, gradient: Any) -> Any:
        """Given the gradient of the latest `forward`'s output, add to each parameter's and return the input's."""
        backward, shapes = self._pending or (None, None)
        if backward is None:
            raise RuntimeError("backward needs a call of forward before it, and can follow each one only once")
        gradient = checked_gradient(gradient, shapes)
        self._pending = None
        return backward(gradient)

    def __call__(self, x: ArrayLike, *others: Any, **options: Any) -> Any:
        if _running.is_tracing():
            return _running.call(self, x, *others, **options)
        return self.forward(x if self._is_built_in else checked_batch(x), *others, **options)

    def predict(self, x: ArrayLike, batch_size: int = 64) -> Any:
        """Return the outputs in evaluation mode, a batch at a time. The model and its mode stay as they are.

        `x` may be of any real dtype, and memory-mapped. It is a tuple if `forward` takes several inputs. Several
        threads may call this at once.
        """
        inputs, batch_size = parts_of(checked_inputs(self, x)), whole_number(batch_size, "batch_size", 1)
        outputs: list[np.ndarray] = []
        count = len(inputs[0])
        if any(len(part) != count for part in inputs):
            raise ValueError(f"the inputs must have as many samples each, got shapes {[part.shape for part in inputs]}")
        with _running.tracing(None, predicting=True, observer=None, squashed=None):
            for start in range(0, count, batch_size):
                output = _running.run(self, tuple(part[start : start + batch_size] for part in inputs), False)[0]
                parts = parts_of(output)
                outputs = outputs or [np.empty((count, *part.shape[1:]), part.dtype) for part in parts]
                for whole, part in zip(outputs, parts, strict=True):
                    whole[start : start + batch_size] = part
        return tuple(outputs) if isinstance(output, tuple) else outputs[0]

    def activations(self, x: ArrayLike) -> dict[str, np.ndarray]:
        """Return the output of every layer in the model for a batch, by name, in evaluation mode."""
        return activations(self, x)

    def activation_gradient(
        self, x: ArrayLike, name: str, output_gradient: ArrayLike | Callable[[Any], Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the output of the layer `name` for a batch in evaluation mode, and its gradient, as Grad-CAM needs.

        `output_gradient` is that of the model's output, or a function that finds it from the output. The parameters'
        gradients stay as they are.
        """
        return activation_gradient(self, x, name, output_gradient)

    def summary(self, input_shape: Sequence[Any]) -> Summary:
        """Return a table of each layer's output shape, parameters, FLOPs and receptive field.

        `input_shape` is that of a batch, or a list of those of several inputs. If the model starts with a convolution,
        it may also be that of one sample.
        """
        return summarize(self, input_shape)

    def freeze(self, precision: str = "full") -> Network:
        """Return a faster, fused copy of the model for inference. Later changes to the model do not reach it.

        `precision` is that of `fastconv.conv2d`.
        """
        return freeze(self, precision)

    @property
    def training(self) -> bool:
        """Whether dropout drops and batch norm uses the batch's statistics. Always False inside `predict`."""
        return self._training and not (context.predicting or context.probing)

    @training.setter
    def training(self, mode: bool) -> None:
        self.train(mode)

    def train(self, mode: bool = True) -> Self:
        """Put this layer and all inside it in training mode, as they are at first."""
        _modes.request(self, bool(mode))
        return self

    def eval(self) -> Self:
        """Put this layer and all inside it in evaluation mode. It stays so while a model around it is trained."""
        return self.train(False)

    @property
    def requires_grad(self) -> bool:
        """Whether any parameter in this layer is trained. Setting it sets that of each."""
        return any(parameter.requires_grad for parameter in self.parameters())

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        for parameter in self.parameters():
            parameter.requires_grad = bool(wanted)

    def children(self) -> dict[str, "Layer"]:
        """The layers directly inside this one, by name."""
        return _attributes.members(vars(self), Layer)

    def named_layers(self, name: str = "") -> Iterator[tuple[str, "Layer"]]:
        """This layer, whose name is "", and all inside it, with names such as "layer1.0.conv1"."""
        yield name, self
        for key, child in self.children().items():
            yield from child.named_layers(joined(name, key))

    def _own_parameters(self) -> dict[str, Parameter]:
        return _attributes.members(vars(self), Parameter)

    def named_parameters(self) -> dict[str, Parameter]:
        """All parameters, by their keys in `state_dict`."""
        return {
            joined(name, key): parameter
            for name, layer in self.named_layers()
            for key, parameter in layer._own_parameters().items()
        }

    def parameters(self) -> list[Parameter]:
        """All parameters, for an optimiser."""
        return list(dict.fromkeys(self.named_parameters().values()))

    def zero_grad(self) -> None:
        """Forget the parameters' gradients. An optimiser's `step` does this too."""
        for parameter in self.parameters():
            parameter.grad = None

    def _state(self) -> dict[str, np.ndarray]:
        state = {}
        for name, layer in self.named_layers():
            state.update({joined(name, key): value._data for key, value in layer._own_parameters().items()})
            state.update({joined(name, key): getattr(layer, key) for key in layer.buffer_names})
        return state

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of all parameters and running statistics, under PyTorch's keys."""
        return {key: np.array(array) for key, array in self._state().items()}

    def load_state_dict(self, state: Mapping[str, object], strict: bool = True) -> Self:
        """Copy arrays or PyTorch tensors into the model. If one does not fit, nothing is changed.

        Without `strict`, keys that only one side has are skipped, unless no key matches.
        """
        if not hasattr(state, "keys"):
            raise TypeError(
                f"state must be a dict, such as model.state_dict() or nn.read_weights(path); got {type(state).__name__}"
            )
        own = self._state()
        missing = [key for key in own if key not in state and not key.endswith("num_batches_tracked")]
        unexpected = [key for key in state if key not in own]
        if (missing or unexpected) if strict else (missing and unexpected and len(unexpected) == len(state)):
            faults = [_listed(*pair) for pair in (("missing", missing), ("unexpected", unexpected)) if pair[1]]
            raise ValueError(f"the weights do not fit the model: {'; '.join(faults)}")
        pairs = [(array, fitting(state[key], array, key)) for key, array in own.items() if key in state]
        with interrupts_deferred():
            for array, values in pairs:
                array[...] = values
        return self

    def astype(self, dtype: DTypeLike) -> Self:
        """Return a copy of the model that computes in float32 or float64."""
        dtype, model = checked_dtype(dtype), copy.deepcopy(self)
        for parameter in model.parameters():
            parameter._data, parameter.grad = parameter._data.astype(dtype), None
        for _, layer in model.named_layers():
            for name in layer.buffer_names:
                if getattr(layer, name).dtype.kind == "f":
                    object.__setattr__(layer, name, getattr(layer, name).astype(dtype))
        return model

    def _remember_buffers(self) -> None:
        """Let a step that fails put this layer's running statistics back."""
        if context.journal is not None:
            context.journal += [(self, name, np.array(getattr(self, name))) for name in self.buffer_names]

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, read from the attributes of the same names."""
        return _attributes.arguments_of(self, type(self))

    def _label(self) -> str:
        """The call that makes this layer, without the arguments that are at their defaults."""
        declared, shown = inspect.signature(type(self)).parameters, []
        with contextlib.suppress(AttributeError):
            for name, value in self.arguments().items():
                if set(map(repr, value if isinstance(value, tuple) else [value])) != {repr(declared[name].default)}:
                    shown.append(f"{name}={value!r:.60}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def __repr__(self) -> str:
        children = self.children()
        if not children:
            return self._label()
        lines = "".join(f"\n{name}: {child!r}" for name, child in children.items())
        return f"{type(self).__name__}({lines.replace(chr(10), chr(10) + '  ')}\n)"


def check_layer(value: object, name: str, owner: Layer) -> None:
    if isinstance(value, Layer):
        return
    advice = "; unpack a list with *" if isinstance(value, list | tuple) else ""
    if isinstance(value, type):
        advice = f"; call it, as in {value.__name__}()"
    elif type(value).__module__.startswith("torch."):
        advice = "; that is PyTorch's, so take it from fastconv.nn"
    elif value is None:
        advice = "; remove a layer with del, or put nn.Identity() in its place"
    raise TypeError(f"{name} in {type(owner).__name__} must be a layer, got {value!r:.80}{advice}")


def refuse_repeats(layers: Iterable[tuple[str, Layer]]) -> None:
    first: dict[int, str] = {}
    for name, layer in layers:
        is_repeat = first.setdefault(id(layer), name) != name
        if is_repeat and (layer._state() or layer.children() or not layer._is_built_in):
            raise ValueError(f"layers {first[id(layer)]} and {name} are the same object; make one for each place")


def note_replacement(old: object, new: Layer | None) -> None:
    """Let a training step notice new modes, and an optimiser that still has the old layer's parameters."""
    for layer, is_removed in ((old, True), (new, False)):
        for parameter in layer.parameters() if isinstance(layer, Layer) else ():
            parameter._was_removed = is_removed
    _modes.note_change()


def _listed(kind: str, keys: list[str]) -> str:
    more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
    return f"{kind} {', '.join(map(str, keys[:5]))}{more}"
