"""Convolution, transposed convolution and their gradients. The 1-D and 3-D forms follow from the 2-D ones."""

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

from fastconv._conv.backward import Gradients, convolve_backward
from fastconv._conv.forward import convolve
from fastconv._conv.spec import ConvSpec
from fastconv._core.activation import ActivationArgument
from fastconv._core.geometry import Padding, Sizes
from fastconv._core.ranks import RANK, other_ranks
from fastconv._core.runtime import replayed

# One argument a line would bury the functions in their signatures.
# fmt: off


@replayed
def conv2d(
    input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None, stride: Sizes = 1, padding: Padding = 0,
    dilation: Sizes = 1, groups: int = 1, *, padding_mode: str = "zeros", activation: ActivationArgument = None,
    data_format: str = "channels_first", algorithm: str = "auto", precision: str = "full",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Convolve images with a bank of filters, as PyTorch does: a correlation, with no flip.

    Parameters
    ----------
    input : array_like
        Shape (batch, channels, height, width), or without the batch, or a plain (height, width). Any real dtype and
        any strides. A Dask array gives a lazy Dask array.
    weight : array_like
        Shape (out channels, channels / groups, kernel height, kernel width), whatever `data_format` says. For a
        plain image, a plain (kernel height, kernel width).
    bias : array_like, optional
        One value for each output channel.
    stride, dilation : int, or one for each axis
        The distance between neighbouring windows, and between a window's taps.
    padding : int, one int or (before, after) pair for each axis, or str
        "valid" is none, "full" lets every tap meet every element, "causal" pads only before, and "same" gives
        ``ceil(size / stride)`` outputs, with an odd element of padding last.
    groups : int
        Each of so many groups of output channels sees only its own group of input channels.
    padding_mode : {"zeros", "reflect", "symmetric", "replicate", "circular"}
        What the padding holds. It may be wider than the input.
    activation : str or tuple, optional
        Applied after the bias, with no extra pass: "relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh",
        "hard_swish", "hard_sigmoid", "mish", "sigmoid" or "tanh". ``("leaky_relu", slope)`` replaces the slope of 0.01,
        and ``("prelu", slopes)`` takes one for each output channel.
    data_format : {"channels_first", "channels_last"}
        "channels_last" takes and gives shapes (batch, height, width, channels).
    algorithm : {"auto", "direct", "im2col", "winograd", "fft"}
        A forced one that cannot do the shape raises ValueError. `Convolution.explain` shows what "auto" picks.
    precision : {"full", "fast"}
        "fast" lets float32 layers multiply 16-bit integers, for an error of about 1e-3 of the largest output.
    out : ndarray, optional
        Receives the result, whose shape and dtype it must have. It may overlap the input.

    Returns
    -------
    ndarray
        Of dtype ``np.result_type(input, weight, np.float32)``, in the input's memory order.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> fc.conv2d(np.arange(9.0).reshape(3, 3), np.ones((2, 2)))
    array([[ 8., 12.],
           [20., 24.]])
    >>> fc.conv2d(np.ones((8, 3, 32, 32)), np.ones((16, 3, 3, 3)), stride=2, padding=1).shape
    (8, 16, 16, 16)
    """
    spec = ConvSpec(
        RANK, stride, padding, dilation, groups, data_format, algorithm, activation, False, 0, padding_mode, precision
    )
    return convolve(spec, input, weight, bias, out)


conv1d, conv3d = other_ranks(conv2d)


@replayed
def conv_transpose2d(
    input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None, stride: Sizes = 1, padding: Padding = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1, *, activation: ActivationArgument = None,
    data_format: str = "channels_first", algorithm: str = "auto", precision: str = "full",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Spread each input pixel over a window of the output: the adjoint of `conv2d`, used to upsample.

    Parameters
    ----------
    weight : array_like
        Shape (channels, out channels / groups, kernel height, kernel width).
    padding : int, one int or (before, after) pair for each axis, or str
        Elements removed from the output. "same" makes the output `stride` times as large as the input.
    output_padding : int, or one for each axis
        Elements added at the end of the output. Smaller than the stride or the dilation.

    The other parameters and the result are as in `conv2d`.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> fc.conv_transpose2d([[[1.0, 2.0]]], np.ones((1, 1, 2, 2)), stride=2)
    array([[[1., 1., 2., 2.],
            [1., 1., 2., 2.]]])
    """
    spec = ConvSpec(
        RANK, stride, padding, dilation, groups, data_format, algorithm, activation, True, output_padding,
        precision=precision,
    )
    return convolve(spec, input, weight, bias, out)


conv_transpose1d, conv_transpose3d = other_ranks(conv_transpose2d)


@replayed
def conv2d_backward(
    grad_output: ArrayLike, input: ArrayLike, weight: ArrayLike, stride: Sizes = 1, padding: Padding = 0,
    dilation: Sizes = 1, groups: int = 1, *, padding_mode: str = "zeros", data_format: str = "channels_first",
    algorithm: str = "auto", precision: str = "full", needs: Collection[str] = ("input", "weight", "bias"),
) -> Gradients:
    """The gradients of `conv2d`'s input, weight and bias, given that of its result.

    Parameters
    ----------
    grad_output : array_like
        The gradient of the result, before any activation.
    needs : collection of {"input", "weight", "bias"}
        The gradients to compute. The others are None, and cost nothing.

    The other parameters are those of the forward call.

    Returns
    -------
    Gradients
        A named tuple ``(input, weight, bias)``.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> image, weight = np.arange(9.0).reshape(1, 3, 3), np.ones((1, 1, 2, 2))
    >>> fc.conv2d_backward(np.ones((1, 2, 2)), image, weight, needs=["bias"])
    Gradients(input=None, weight=None, bias=array([4.]))
    """
    spec = ConvSpec(
        RANK, stride, padding, dilation, groups, data_format, algorithm, padding_mode=padding_mode, precision=precision
    )
    return convolve_backward(spec, grad_output, input, weight, needs)


conv1d_backward, conv3d_backward = other_ranks(conv2d_backward)


@replayed
def conv_transpose2d_backward(
    grad_output: ArrayLike, input: ArrayLike, weight: ArrayLike, stride: Sizes = 1, padding: Padding = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1, *, data_format: str = "channels_first",
    algorithm: str = "auto", precision: str = "full", needs: Collection[str] = ("input", "weight", "bias"),
) -> Gradients:
    """The gradients of `conv_transpose2d`'s input, weight and bias. See `conv2d_backward`."""
    spec = ConvSpec(
        RANK, stride, padding, dilation, groups, data_format, algorithm, None, True, output_padding, precision=precision
    )
    return convolve_backward(spec, grad_output, input, weight, needs)


conv_transpose1d_backward, conv_transpose3d_backward = other_ranks(conv_transpose2d_backward)
