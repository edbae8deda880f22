"""Tracing a model, a layer at a time, be it built in or a user's, and running what was traced."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastconv._core.arrays import FLOAT32, as_array, check_real, working_dtype
from fastconv.graph import operators
from fastconv.graph.differentiation import PassCache
from fastconv.graph.elementwise import is_float
from fastconv.graph.symbols import Symbol, current
from fastconv.graph.tracing import Recording, summed
from fastconv.nn._context import context, setting
from fastconv.nn.parameter import Parameter, learns

if TYPE_CHECKING:
    from fastconv.nn.layer import Layer

#: Turns the gradient of a model's output into that of its input, and adds to its parameters' gradients.
Backward = Callable[[Any], Any]
#: A model's output, and its backward step unless nothing needs one.
Applied = tuple[Any, Backward | None]


@dataclasses.dataclass
class Squashed:
    """A `Softmax` or a `Sigmoid` at a model's end. A loss that applies the same function itself can take its input."""

    function: str
    logits: np.ndarray
    output: np.ndarray
    gradient: np.ndarray | None = None  #: of the logits, from such a loss


def parts_of(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _leaves(value: Any) -> list[Any]:
    if not isinstance(value, tuple | list | dict):
        return [value]
    return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(item)]


def _is_collection(output: Any) -> bool:
    """A list of nothing but numbers and plain arrays stands for one array."""
    if isinstance(output, list):
        return any(isinstance(leaf, Symbol) for leaf in _leaves(output))
    return isinstance(output, tuple | dict)


def as_symbols(output: Any) -> Any:
    """The output of a model, or of a layer in a container. Only a user's `forward` can take other collections."""
    recording: Any = current.recording
    if not _is_collection(output):
        return recording.operand(output)
    if isinstance(output, dict) or any(map(_is_collection, output)):
        raise TypeError("the output must be an array, or a flat tuple or list of arrays")
    return tuple(map(recording.operand, output))


def checked_batch(x: object, name: str = "input") -> np.ndarray:
    x = as_array(x, name)
    check_real(x.dtype, name)
    _check_not_empty(x, name)
    return x


def _check_not_empty(x: np.ndarray | Symbol, name: str) -> None:
    if not x.ndim or not x.size:
        raise ValueError(f"{name} must be a batch of at least one sample, got shape {x.shape}")


def checked_inputs(model: Layer, x: object, name: str = "input") -> Any:
    """A batch, or a tuple of them for a model whose `forward` takes several. For any other, a tuple holds samples."""
    if isinstance(x, tuple) and model._takes_several:
        return tuple(checked_batch(part, name) for part in x)
    return checked_batch(x, name)


def shapes_of(output: Any) -> Any:
    return [part.shape for part in output] if isinstance(output, tuple) else output.shape


def checked_gradient(gradient: object, shapes: object) -> Any:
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


def floats(x: Any, like: Any = None) -> Any:
    """An activation in the dtype of a layer's array or, without one, in floats that hold it."""
    if like is None and x.dtype is FLOAT32:
        return x
    dtype = working_dtype(input=x.dtype) if like is None else like.dtype
    return x if x.dtype == dtype else operators.cast(x, dtype=dtype)


def detach(x: Any) -> Any:
    """Inside a `forward` or a loss: the same values, through which no gradient goes back."""
    if type(x) in (tuple, list):
        return type(x)(map(detach, x))
    x = x.data if isinstance(x, Parameter) else x
    if isinstance(x, Symbol):
        return operators.detach(x) if x._recording is current.recording else x._computed()
    return x


def blamed(layer: Layer, function: Callable[..., Any], *arguments: object, **options: object) -> Any:
    try:
        return function(*arguments, **options)
    except Exception as error:
        vars(error).setdefault("layer", layer)
        raise


def named(model: Layer | None, function: Callable[..., Any], *arguments: object) -> Any:
    """Name the layer that an error comes from, by its place in the outermost model."""
    try:
        return function(*arguments)
    except Exception as error:
        if model is not None and not context.is_nested:
            model._name_culprit(error)
        raise


def is_tracing() -> bool:
    return context.parameters is not None


@contextlib.contextmanager
def tracing(recording: Recording | None, **values: object) -> Iterator[None]:
    """Let layers and parameters record their work, or with None run it at once."""
    outer, current.recording = current.recording, recording
    try:
        with setting(parameters=None if recording is None else {}, **values):
            yield
    finally:
        current.recording = outer


def untraced() -> contextlib.AbstractContextManager[None]:
    """For a user's code on real arrays. The layers that it calls are models of their own."""
    return tracing(None, is_nested=True, observer=None, squashed=None)


def apply_built_in(layer: Layer, x: Any) -> Any:
    """What `Layer.forward` does while a model is traced."""
    if isinstance(x, tuple) and any(isinstance(part, Symbol) for part in x):
        raise ValueError("nothing can follow a layer with several outputs, such as Heads")
    if type(x) is not Symbol or x._recording is not current.recording:
        x = current.recording.operand(x)  # type: ignore[union-attr]
    if not x.shape or 0 in x.shape:
        _check_not_empty(x, "input")
    return blamed(layer, layer._apply, x)


def call(layer: Layer, *inputs: Any, **options: Any) -> Any:
    """Trace a layer of any kind."""
    if layer._is_built_in:
        output = apply_built_in(layer, *inputs, **options)
    else:
        output = blamed(layer, _call_users, layer, inputs, options)
    if context.observer and _is_collection(output):
        context.observer(layer, tuple(_leaves(output)))
        return output
    return context.observer(layer, output) if context.observer else output


def _call_users(layer: Layer, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    recording: Any = current.recording
    layer._remember_buffers()
    if layer._has_backward and recording.has_values:
        return _call_opaque(layer, layer.forward, inputs, options)
    try:
        output = layer.forward(*inputs, **options)
    except Exception:
        is_needed = any(isinstance(each, Symbol) and each._is_followed for each in _leaves([inputs, options]))
        if is_needed or any(map(learns, layer.parameters())) or not recording.has_values:
            raise
    else:
        return output if _is_collection(output) else recording.operand(output)
    # Compiled code may refuse anything but a real array, and where no gradient is needed it can have one.
    forward = getattr(type(layer).forward, "as_written", type(layer).forward)
    return _call_opaque(layer, functools.partial(forward, layer), inputs, options)


def _call_opaque(layer: Layer, forward: Callable[..., Any], inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """Run a layer's own `forward` on real arrays, and note its `backward` for the way back."""
    recording: Any = current.recording
    symbols = [recording.operand(each) for each in inputs if isinstance(each, Symbol | np.ndarray)]
    arrays, before = [each._computed() if isinstance(each, Symbol) else each for each in inputs], dict(vars(layer))
    with untraced():
        output = forward(*arrays, **options)
    if options or len(symbols) < len(inputs):
        recording.note_constant()  # `backward` gives no gradient for these.
    kept = [name for name, value in dict(vars(layer)).items() if isinstance(value, np.ndarray | tuple | list)]
    if not context.predicting or any(getattr(layer, name) is not before.get(name) for name in kept):
        layer._latest_call = object()
    outputs, latest = [checked_batch(part, "its output") for part in parts_of(output)], layer._latest_call
    is_needed, shapes = any(each._is_followed for each in symbols), [each.shape for each in symbols]
    is_tuple, forms = isinstance(output, tuple), [(part.shape, part.dtype) for part in outputs]

    def backward(gradients: list[Any]) -> Sequence[Any]:
        if layer._latest_call is not latest:
            raise RuntimeError(
                f"this {type(layer).__name__} keeps only its latest input, and has run again since; "
                "make one for each place, and call backward before the next forward or predict"
            )
        gradients = [np.zeros(*form) if each is None else each for each, form in zip(gradients, forms, strict=True)]
        with untraced():
            result = layer.backward(tuple(gradients) if is_tuple else gradients[0])
        if not is_needed:
            return [None] * len(shapes)
        return parts_of(checked_gradient(result, shapes if len(shapes) > 1 else shapes[0]))

    if is_needed or any(map(learns, layer.parameters())):
        results = recording.opaque(symbols, outputs, functools.partial(blamed, layer, backward))
    else:
        results = [recording.input(part) for part in outputs]
    return tuple(results) if is_tuple else results[0]


def deriving(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Make a user's `forward` leave a backward step, as a built-in one does."""

    def traced(layer: Layer, *inputs: Any, **options: Any) -> Any:
        recording: Any = current.recording
        # Data is a plain array until it meets a layer, so a first layer may do anything to it.
        if recording.has_values:
            inputs = tuple(each._lend(None) if isinstance(each, Symbol) and each._is_data else each for each in inputs)
        output = recording.scope(f"{type(layer).__name__}.forward", forward, layer, *inputs, **options)
        for name in layer.buffer_names:
            if isinstance(value := getattr(layer, name), Symbol):
                recording.when_computed(value, functools.partial(setattr, layer, name))
        return output

    @functools.wraps(forward)
    def wrapper(layer: Layer, *inputs: Any, **options: Any) -> Any:
        if is_tracing():
            return traced(layer, *inputs, **options)
        if context.predicting or layer._has_backward:
            return forward(layer, *inputs, **options)
        return start(layer, functools.partial(blamed, layer, traced, layer, **options), inputs)

    wrapper.as_written = forward  # type: ignore[attr-defined]
    return wrapper


def start(layer: Layer, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """A pass that a call of `forward` begins, and that `backward` may end."""
    if not context.predicting:
        layer._pending = None  # Its memory can then serve this pass.
    inputs = [checked_batch(each) if not place or hasattr(each, "shape") else each for place, each in enumerate(inputs)]
    output, backward = recorded(layer, layer._plans(), function, inputs, not context.predicting)
    if not context.predicting:
        layer._pending = backward, shapes_of(output)
    return output


def run(model: Layer, x: Any, needed: bool) -> Applied:
    """Run a model on what `checked_inputs` gave. `needed` says whether its backward step returns their gradient."""
    return recorded(model, model._plans(), functools.partial(call, model), parts_of(x), needed)


def recorded(
    model: Layer | None, cache: PassCache, function: Callable[..., Any], inputs: Sequence[Any], needed: bool
) -> Applied:
    """Trace a function and run it. Of the `inputs`, it gets the arrays as symbols."""
    recording = Recording(cache, context.precision)
    inputs = [recording.input(each, needed) if isinstance(each, np.ndarray) else each for each in inputs]
    # Noted now, because `+=` gives a symbol another number.
    sources = [(each._number, each.shape, each.dtype) for each in inputs if isinstance(each, Symbol)]
    with tracing(recording):
        output = as_symbols(named(model, function, *inputs))
        results = parts_of(output)
        parameters = [(each, symbol._number) for each, symbol in context.parameters.items() if symbol._is_followed]  # type: ignore[union-attr]
    ends = [(result, *result._logits) for result in results if result._logits and context.squashed is not None]
    recording.finish([*results, *(logits for *_, logits in ends)])
    arrays = tuple([result._computed() for result in results])
    squashed = [Squashed(name, logits._computed(), result._computed()) for result, name, logits in ends]
    if context.squashed is not None:
        context.squashed += squashed
    numbers = [symbol._number for symbol in (*results, *(logits for *_, logits in ends))]

    def backward(gradient: Any) -> Any:
        if recording.fault:
            reason, owner = recording.fault
            raise NotImplementedError(
                f"the gradient of {owner} cannot be derived, because it uses {reason}; {_advice(owner)}"
            )
        gradients: dict[int, np.ndarray] = {}
        for number, each in zip(numbers, [*parts_of(gradient), *(end.gradient for end in squashed)], strict=True):
            if each is not None:
                gradients[number] = summed(gradients[number], each) if number in gradients else each
        named(model, recording.backward, gradients)
        for parameter, number in parameters:
            if number in gradients:
                parameter.accumulate(gradients.pop(number))
        if not needed:
            return None
        found: list[np.ndarray | None] = []
        for number, shape, dtype in sources:
            if recording.used_integers and not is_float(dtype):
                found.append(None)
            else:
                found.append(gradients[number] if number in gradients else np.zeros(shape, working_dtype(input=dtype)))
        return tuple(found) if len(found) > 1 else found[0]

    has_backward = needed or recording.fault or any(result._is_followed for result in results)
    return arrays if isinstance(output, tuple) else arrays[0], backward if has_backward else None


def _advice(owner: str) -> str:
    name, _, method = owner.rpartition(".")
    if method != "forward":
        return "let it return a pair (loss, gradient for the output)"
    return f"define {name}.backward(self, gradient), which returns the gradient of the input"
