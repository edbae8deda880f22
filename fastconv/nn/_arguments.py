"""Checks of layers' arguments and inputs. Arguments come out as plain Python values, ready for a model file."""

import math
import numbers
from typing import Any

from fastconv._core.geometry import Axis, Padding, Shape, padding_pairs, per_axis

_SPATIAL_AXES = ("", ", length", ", height, width", ", depth, height, width")


def number(value: object, name: str, smallest: float = -math.inf, largest: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (smallest <= float(value) <= largest and math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number from {smallest:g} to {largest:g}, got {value}")
    return float(value)


def sizes(value: object, name: str, rank: int, smallest: int = 1) -> Shape:
    return tuple(per_axis(value, name, rank, smallest))


def checked_padding(padding: Padding, rank: int) -> Any:
    pairs = padding_pairs(padding, [Axis()] * rank)
    if isinstance(padding, str):
        return padding
    return tuple(before if before == after else (before, after) for before, after in pairs)


def check_input(x: Any, rank: int, channels: int | None = None) -> None:
    if x.ndim != rank + 2 or channels not in (None, x.shape[1]):
        hint = ""
        if x.ndim == rank + 2 and x.shape[-1] == channels:
            hint = "; if the channels are last, pass np.moveaxis(x, -1, 1), which copies nothing"
        elif x.ndim == rank + 1:
            hint = "; x[:, None] adds an axis of channels, and x[None] one for the batch"
        raise ValueError(
            f"input must have shape (batch, {channels or 'channels'}{_SPATIAL_AXES[rank]}), got shape {x.shape}{hint}"
        )
