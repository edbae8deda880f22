"""Running one layer inside a pass, be it built in or a user's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fastconv._core.arrays import as_array, check_real
from fastconv.nn._context import context, setting
from fastconv.nn._derivation import derive, plain
from fastconv.nn.parameter import learns

if TYPE_CHECKING:
    from fastconv.nn.layer import Layer

#: Turns the gradient of a layer's output into that of its input, and adds to its parameters' gradients.
Backward = Callable[[Any], Any]
#: A layer's output, and its backward step unless nothing needs one.
Applied = tuple[Any, Backward | None]


def checked_batch(x: object, name: str = "input") -> np.ndarray:
    x = as_array(x, name)
    check_real(x.dtype, name)
    if not x.ndim or not x.size:
        raise ValueError(f"{name} must be a batch of at least one sample, got shape {x.shape}")
    return x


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


def blamed(layer: Layer, function: Callable[..., Any], *arguments: object, **options: object) -> Any:
    try:
        return function(*arguments, **options)
    except Exception as error:
        vars(error).setdefault("layer", layer)
        raise


def deriving(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Make a user's `forward` leave a backward step, as a built-in one does."""

    @functools.wraps(forward)
    def wrapper(layer: Layer, x: object, *arguments: object, **options: object) -> Any:
        if context.tape is not None or context.predicting or not layer._is_derived:
            return forward(layer, x, *arguments, **options)
        output, backward = derive(
            lambda x: forward(layer, x, *arguments, **options), checked_batch(x), True, type(layer).__name__
        )
        layer._pending = backward, shapes_of(output)
        return output

    wrapper.derives_backward = True  # type: ignore[attr-defined]
    return wrapper


def recorded(layer: Layer, x: object, apply: Callable[[np.ndarray, bool], Applied]) -> Any:
    """Run a layer as one step of a `forward` whose gradient is derived."""
    tape = context.tape
    needed = tape.follows(x)
    batch = checked_batch(plain(x))
    with setting(tape=None):
        output, backward = blamed(layer, apply, batch, needed)
    if backward is None:
        return output
    if isinstance(output, tuple):
        return tuple(tape.record(output, [x], lambda *gradients: [backward(gradients)][:needed]))
    return tape.record([output], [x], lambda gradient: [backward(gradient)][:needed])[0]


def apply_users(layer: Layer, x: np.ndarray, needed: bool) -> Applied:
    layer._remember_buffers()
    if layer._is_derived and not context.predicting:
        output, step = derive(layer.forward, x, needed, type(layer).__name__)
    else:
        before = dict(vars(layer))
        output, step = layer.forward(x), layer.backward
        kept = [name for name, value in dict(vars(layer)).items() if isinstance(value, np.ndarray | tuple | list)]
        if not context.predicting or any(getattr(layer, name) is not before.get(name) for name in kept):
            layer._latest_call = object()
    shape, call = x.shape, layer._latest_call
    output = tuple(map(checked_batch, output)) if isinstance(output, tuple) else checked_batch(output, "its output")
    if not needed and not any(map(learns, layer.parameters())):
        return output, None

    def backward(gradient: object) -> Any:
        if not layer._is_derived and layer._latest_call is not call:
            raise RuntimeError(
                f"this {type(layer).__name__} keeps only its latest input, and has run again since; "
                "make one for each place, and call backward before the next forward or predict"
            )
        result = step(gradient)
        return checked_gradient(result, shape) if needed else None

    return output, lambda gradient: blamed(layer, backward, gradient)


def run(layer: Layer, x: np.ndarray, needed: bool, **options: object) -> Applied:
    """Run a layer of any kind inside a pass. `options` are those that a fused built-in layer takes."""
    if layer._is_built_in:
        applied = blamed(layer, layer._apply, x, needed, **options)
    else:
        applied = blamed(layer, apply_users, layer, x, needed)
    if context.observer:
        context.observer(layer, x, applied[0])
    return applied
