"""The activation functions that kernels apply. Their values and derivatives are in _native/base/activation.pxd."""

import math
import numbers
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.geometry import one_of


class Activation(NamedTuple):
    """``function(x) * scale + shift``, where `kind` names the function.

    - "clamp" multiplies negative values by `slope`, and then clamps all between `lower` and `upper`.
    - "prelu" multiplies negative values by their channel's number in `slopes`.
    - "silu" is ``x * sigmoid(slope * x)``, and "gelu" is ``x * normal_distribution(slope * x)``.
    - "hard_sigmoid" is ``clip(slope * x + 1/2, 0, 1)``, and "hard_swish" is `x` times that.
    - "sigmoid", "tanh", "gelu_tanh" and "mish" have no parameters.
    """

    slope: float = 1.0
    lower: float = -math.inf
    upper: float = math.inf
    kind: str = "clamp"
    scale: float = 1.0
    shift: float = 0.0
    slopes: bytes = b""  #: of float64 numbers, so that an activation can be a key

    @property
    def is_clamp(self) -> bool:
        """Whether kernels can apply all of it in registers."""
        return self.kind == "clamp" and self.scale == 1 and self.shift == 0

    @property
    def derivative_takes_output(self) -> bool:
        """Whether its derivative is found from its output, and not from its input."""
        return self.kind in ("sigmoid", "tanh") or (self.is_clamp and self.slope >= 0)

    def channel_slopes(self, dtype: np.dtype) -> np.ndarray | None:
        return np.frombuffer(self.slopes).astype(dtype) if self.slopes else None


IDENTITY = Activation()
ACTIVATIONS = {
    "relu": Activation(lower=0),
    "relu6": Activation(lower=0, upper=6),
    "leaky_relu": Activation(0.01),
    **{kind: Activation(kind=kind) for kind in ("silu", "gelu", "gelu_tanh", "mish", "sigmoid", "tanh")},
    **{kind: Activation(1 / 6, kind=kind) for kind in ("hard_swish", "hard_sigmoid")},
}
ActivationArgument = str | tuple[str, ArrayLike] | Activation | None


def prelu(slopes: np.ndarray) -> Activation:
    """From a vector with one slope, or one for each channel."""
    if (slopes == slopes[:1]).all():
        return Activation(float(slopes[0])) if slopes.size else IDENTITY
    return Activation(kind="prelu", slopes=slopes.astype(np.float64).tobytes())


def parse_activation(activation: object, channels: int) -> Activation:
    """From the `activation` argument of a convolution with so many output channels."""
    if activation is None or isinstance(activation, Activation):
        return activation or IDENTITY
    match activation:
        case ("leaky_relu", numbers.Real() as slope) if math.isfinite(slope):
            return Activation(float(slope))
        case ("prelu", given):
            slopes = np.atleast_1d(np.asarray(given))
            if slopes.dtype.kind not in "fiu" or not np.isfinite(slopes).all():
                raise ValueError(f'the slopes of activation "prelu" must be finite real numbers, got {given!r:.60}')
            if slopes.shape not in ((1,), (channels,)):
                raise ValueError(
                    f'activation "prelu" needs one slope, or one for each of the {channels} output channels; '
                    f"got shape {slopes.shape}"
                )
            return prelu(slopes)
    name = 'activation, if it is not ("leaky_relu", slope) or ("prelu", slopes),'
    return ACTIVATIONS[one_of(activation, name, tuple(ACTIVATIONS))]
