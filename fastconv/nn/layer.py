"""What all layers have in common."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._arrays import FLOAT32, FLOAT64, as_array, check_real
from fastconv._geometry import whole_number
from fastconv.nn._context import Pool, context, interrupts_deferred, setting
from fastconv.nn._passes import IDENTITY, Operation, sweep

if TYPE_CHECKING:
    from fastconv.nn.summary import Summary

#: Turns the gradient of a layer's output into that of its input, and adds to its parameters' gradients.
Backward = Callable[[Any], Any]
#: A layer's output, and its backward step unless nothing needs one.
Applied = tuple[Any, Backward | None]


class Parameter:
    """An array that an optimiser updates.

    Attributes
    ----------
    data : ndarray
        The values. Assigning to it copies into it.
    grad : ndarray or None
        The sum of the gradients since the optimiser's last step.
    requires_grad : bool
        Set it to False to keep the values as they are, and to skip the work for their gradient.
    """

    def __init__(self, data: ArrayLike, requires_grad: bool = True, dtype: DTypeLike = np.float32) -> None:
        data = as_array(data, "data")
        check_real(data.dtype, "data")
        self._data = np.array(data, _float_dtype(dtype), order="C")
        self.grad: np.ndarray | None = None
        self.requires_grad = requires_grad

    @property
    def data(self) -> np.ndarray:
        return self._data

    @data.setter
    def data(self, values: ArrayLike) -> None:
        self._data[...] = _fitting(values, self._data, "data")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._data.shape

    def accumulate(self, gradient: ArrayLike) -> None:
        """Add to `grad`. The array that `grad` held before is left as it was."""
        if self.requires_grad:
            values = np.asarray(_fitting(gradient, self._data, "the gradient"), self._data.dtype, order="C")
            if self.grad is not None:
                old = np.ascontiguousarray(self.grad, values.dtype)
                values = sweep(Operation.ADD, values, old, np.empty_like(values), IDENTITY)
            self.grad = values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._data, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Parameter(shape={self.shape}, dtype={self._data.dtype})"


def _float_dtype(dtype: DTypeLike) -> np.dtype:
    if np.dtype(dtype) not in (FLOAT32, FLOAT64):
        raise TypeError(f"dtype must be float32 or float64, got {np.dtype(dtype)}")
    return np.dtype(dtype)


def _fitting(values: Any, array: np.ndarray, name: str) -> np.ndarray:
    values = as_array(values, name)
    check_real(values.dtype, name)
    if values.shape != array.shape:
        raise ValueError(f"{name} must have shape {array.shape}, got shape {values.shape}")
    return values


def learns(parameter: Parameter | None) -> bool:
    """Whether the running pass has to find this parameter's gradient."""
    return parameter is not None and parameter.requires_grad and not context.predicting


def checked_batch(x: Any, name: str = "input") -> np.ndarray:
    x = as_array(x, name)
    check_real(x.dtype, name)
    if not x.ndim or not x.size:
        raise ValueError(f"{name} must be a batch of at least one sample, got shape {x.shape}")
    return x


class Layer:
    """A step of a network, or a whole network.

    To write a layer, define `forward` and `backward`. Attributes that are a `Parameter`, a layer or a list of layers
    are found by themselves. Arrays that are named in `buffer_names` are saved along with the parameters.

    Examples
    --------
    >>> import numpy as np
    >>> from fastconv import nn
    >>> class Gain(nn.Layer):
    ...     def __init__(self):
    ...         self.gain = nn.Parameter(1.0)
    ...     def forward(self, x):
    ...         self.x = x
    ...         return x * self.gain.data
    ...     def backward(self, gradient):
    ...         self.gain.accumulate(np.sum(gradient * self.x))
    ...         return gradient * self.gain.data
    >>> list(nn.Sequential(nn.Linear(4, 2), Gain()).state_dict())
    ['0.weight', '0.bias', '1.gain']
    """

    buffer_names: Sequence[str] = ()
    history: Any = None  #: of the latest `fit`, even one that was stopped
    _is_built_in = True  # runs through `_apply`, and so keeps nothing of a pass on itself
    _training = True
    _pool: Pool | None = None
    _pending: tuple[Backward | None, Any] | None = None

    def __init_subclass__(cls) -> None:
        cls._is_built_in = cls.forward is Layer.forward and cls.backward is Layer.backward

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if isinstance(old, Parameter) and value is not None and not isinstance(value, Parameter):
            old.data = value
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_pool", "_pending")}

    def _apply(self, x: np.ndarray, needed: bool) -> Applied:
        """Run a built-in layer. `needed` says whether its backward step must return the input's gradient."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x) and backward(self, gradient)")

    def _in_pass(self, x: np.ndarray | None, work: Callable[[], Any]) -> Any:
        """Do some work with this model's memory at hand, and name the layer that an error comes from."""
        if context.pool is not None:
            return work()
        pool = self._pool = self._pool or Pool()
        if x is not None:
            self._pending = None
            pool.begin((x.shape, x.dtype, context.predicting))
        try:
            context.pool = pool
            return work()
        except Exception as error:
            self._name_culprit(error)
            raise
        finally:
            context.pool = None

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
        batch = checked_batch(x)
        output, backward = self._in_pass(batch, lambda: _blamed(self, self._apply, batch, not context.predicting))
        if not context.predicting:
            self._pending = backward, _shapes(output)
        return output

    def backward(self, gradient: Any) -> np.ndarray:
        """Given the gradient of the latest `forward`'s output, add to each parameter's and return the input's."""
        backward, shapes = self._pending or (None, None)
        if backward is None:
            raise RuntimeError("backward needs a call of forward before it, and can follow each one only once")
        gradient = checked_gradient(gradient, shapes)
        self._pending = None
        return self._in_pass(None, lambda: backward(gradient))

    def __call__(self, x: ArrayLike) -> Any:
        return self.forward(x if self._is_built_in else checked_batch(x))

    def predict(self, x: ArrayLike, batch_size: int = 64) -> Any:
        """Return the outputs in evaluation mode, a batch at a time. The model and its mode stay as they are.

        `x` may be of any real dtype, and memory-mapped. Several threads may call this at once.
        """
        samples, batch_size = checked_batch(x), whole_number(batch_size, "batch_size", 1)
        outputs: list[np.ndarray] = []
        with setting(predicting=True):
            for start in range(0, len(samples), batch_size):
                batch = samples[start : start + batch_size]
                output = self._in_pass(batch, lambda batch=batch: run(self, batch, False))[0]  # type: ignore[misc]
                parts = output if isinstance(output, tuple) else (output,)
                outputs = outputs or [np.empty((len(samples), *part.shape[1:]), part.dtype) for part in parts]
                for whole, part in zip(outputs, parts, strict=True):
                    whole[start : start + batch_size] = part
        return tuple(outputs) if isinstance(output, tuple) else outputs[0]

    def activations(self, x: ArrayLike) -> dict[str, np.ndarray]:
        """Return the output of every layer in the model for a batch, by name, in evaluation mode."""
        from fastconv.nn.summary import observe

        return {name: seen.output for name, seen in observe(self, x).items() if name and type(seen.output) is not tuple}

    def summary(self, input_shape: Sequence[int]) -> "Summary":
        """Return a table of each layer's output shape, parameters, FLOPs and receptive field.

        `input_shape` is that of a batch. If the model starts with a convolution, it may also be that of one sample.
        """
        from fastconv.nn.summary import summarize

        return summarize(self, input_shape)

    def freeze(self) -> Any:
        """Return a faster, fused copy of the model for inference. Later changes to the model do not reach it."""
        from fastconv.nn.freezing import freeze

        return freeze(self)

    @property
    def training(self) -> bool:
        """Whether dropout drops and batch norm uses the batch's statistics. Always False inside `predict`."""
        return self._training and not context.predicting

    def train(self, mode: bool = True) -> Self:
        """Put this layer and all inside it in training mode, as they are at first."""
        for _, layer in self.named_layers():
            layer._training = bool(mode)
        return self

    def eval(self) -> Self:
        """Put this layer and all inside it in evaluation mode."""
        return self.train(False)

    def children(self) -> dict[str, "Layer"]:
        """The layers directly inside this one, by name."""
        found = {}
        for name, value in vars(self).items():
            if isinstance(value, Layer):
                found[name] = value
            elif isinstance(value, list | tuple):
                found.update({f"{name}.{index}": item for index, item in enumerate(value) if isinstance(item, Layer)})
        return found

    def named_layers(self, name: str = "") -> Iterator[tuple[str, "Layer"]]:
        """This layer, whose name is "", and all inside it, with names such as "layer1.0.conv1"."""
        yield name, self
        for key, child in self.children().items():
            yield from child.named_layers(joined(name, key))

    def _own_parameters(self) -> dict[str, Parameter]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Parameter)}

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
            state.update({joined(name, key): value.data for key, value in layer._own_parameters().items()})
            state.update({joined(name, key): getattr(layer, key) for key in layer.buffer_names})
        return state

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of all parameters and running statistics, under PyTorch's keys."""
        return {key: np.array(array) for key, array in self._state().items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Self:
        """Copy arrays or PyTorch tensors into the model. If one does not fit, nothing is changed.

        Without `strict`, keys that only one side has are skipped.
        """
        if not hasattr(state, "keys"):
            raise TypeError(
                f"state must be a dict, such as model.state_dict() or nn.read_weights(path); got {type(state).__name__}"
            )
        own = self._state()
        missing = [key for key in own if key not in state and not key.endswith("num_batches_tracked")]
        unexpected = [key for key in state if key not in own]
        if strict and (missing or unexpected):
            faults = [_listed(*pair) for pair in (("missing", missing), ("unexpected", unexpected)) if pair[1]]
            raise ValueError(f"the weights do not fit the model: {'; '.join(faults)}")
        pairs = [(array, _fitting(state[key], array, key)) for key, array in own.items() if key in state]
        with interrupts_deferred():
            for array, values in pairs:
                array[...] = values
        return self

    def astype(self, dtype: DTypeLike) -> Self:
        """Return a copy of the model that computes in float32 or float64."""
        dtype, model = _float_dtype(dtype), copy.deepcopy(self)
        for parameter in model.parameters():
            parameter._data, parameter.grad = parameter.data.astype(dtype), None
        for _, layer in model.named_layers():
            for name in layer.buffer_names:
                if getattr(layer, name).dtype.kind == "f":
                    setattr(layer, name, getattr(layer, name).astype(dtype))
        return model

    def _remember_buffers(self) -> None:
        """Let a step that fails put this layer's running statistics back."""
        if context.journal is not None:
            context.journal += [(self, name, np.array(getattr(self, name))) for name in self.buffer_names]

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, read from the attributes of the same names."""
        found = {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}
        if isinstance(found.get("bias", False), Parameter | None):
            found["bias"] = found["bias"] is not None
        return found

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


def joined(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key


def _listed(kind: str, keys: list[str]) -> str:
    more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
    return f"{kind} {', '.join(map(str, keys[:5]))}{more}"


def _shapes(output: Any) -> Any:
    return [part.shape for part in output] if isinstance(output, tuple) else output.shape


def checked_gradient(gradient: Any, shapes: Any) -> Any:
    """Check a gradient against the shape of an output, or against a list of those of several."""
    if isinstance(shapes, list):
        if not isinstance(gradient, tuple | list) or len(gradient) != len(shapes):
            raise ValueError(f"the model has {len(shapes)} outputs, so the gradient must be a tuple of as many arrays")
        return tuple(map(checked_gradient, gradient, shapes))
    gradient = as_array(gradient, "the gradient")
    if gradient.shape != shapes:
        raise ValueError(f"the gradient must have shape {shapes}, got shape {gradient.shape}")
    check_real(gradient.dtype, "the gradient")
    return gradient


def _blamed(layer: Layer, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except Exception as error:
        vars(error).setdefault("layer", layer)
        raise


def _apply_users(layer: Layer, x: np.ndarray, needed: bool) -> Applied:
    layer._remember_buffers()
    output, shape = layer.forward(x), x.shape
    output = tuple(map(checked_batch, output)) if isinstance(output, tuple) else checked_batch(output, "its output")
    if not needed and not any(map(learns, layer.parameters())):
        return output, None

    def backward(gradient: Any) -> Any:
        result = layer.backward(gradient)
        return checked_gradient(result, shape) if needed else None

    return output, lambda gradient: _blamed(layer, backward, gradient)


def run(layer: Layer, x: np.ndarray, needed: bool, **options: Any) -> Applied:
    """Run a layer of any kind inside a pass. `options` are those that a fused built-in layer takes."""
    if layer._is_built_in:
        applied = _blamed(layer, layer._apply, x, needed, **options)
    else:
        applied = _blamed(layer, _apply_users, layer, x, needed)
    if context.observer:
        context.observer(layer, x, applied[0])
    return applied
