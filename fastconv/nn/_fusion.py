"""Which neighbours in a sequence share their passes over an activation."""

from collections.abc import Sequence
from typing import Any

from fastconv._core.activation import IDENTITY
from fastconv.nn._context import context
from fastconv.nn.activations import Rectifier
from fastconv.nn.layer import Layer
from fastconv.nn.normalization import BatchNorm
from fastconv.nn.pooling import MaxPool
from fastconv.nn.weighted import Linear, Weighted

FusedLayer = tuple[Layer, dict[str, object]]


def take(waiting: list[Layer], kind: type) -> Any:
    """Remove and return the next layer, the last of `waiting`, if it is of this kind and can be fused."""
    if not waiting or context.observer or not isinstance(waiting[-1], kind) or not waiting[-1]._is_built_in:
        return None
    # Only an activation that never falls commutes with a max pool, and shows its input's sign in its output.
    if isinstance(waiting[-1], Rectifier) and waiting[-1].activation.slope < 0:
        return None
    return waiting.pop()


def next_steps(waiting: list[Layer], axes: int) -> Sequence[FusedLayer]:
    """Take the longest run of the form [Conv or Linear] [BatchNorm] [ReLU and MaxPool, in either order], or one layer.

    `axes` is the number of the input's.
    """
    if isinstance(waiting[-1], Linear) and axes != 2:
        return [(waiting.pop(), {})]
    weighted, norm, pool = take(waiting, Weighted), take(waiting, BatchNorm), take(waiting, MaxPool)
    rectifier = take(waiting, Rectifier)
    pool = pool or take(waiting, MaxPool)
    activation = rectifier.activation if rectifier else IDENTITY
    steps: list[FusedLayer]
    if norm:
        steps = [(weighted, {"sums_bias": False}), (norm, {"activation": activation, "pool": pool, "source": weighted})]
    elif weighted and rectifier:
        # The activation is free in the convolution's store, and its gradient's mask is cheapest after the pool.
        steps = [
            (weighted, {"activation": activation, "sums_bias": False}),
            (pool, {}),
            (rectifier, {"applied": True, "bias": weighted.bias}),
        ]
    else:
        steps = [(weighted, {}), (pool, {}), (rectifier, {})]
    return [step for step in steps if step[0]] or [(waiting.pop(), {})]
