"""The body of convolution and transposed convolution, for every rank."""

from typing import Any

import numpy as np

from fastconv._conv.call import checked_bias, plan_call
from fastconv._core import runtime
from fastconv._core.arrays import as_array, is_dask_array

_replays = runtime.replays()


def convolve(rank: int, input: Any, weight: Any, bias: Any, out: Any, *arguments: Any) -> Any:
    """Convolve, transposed or not. `arguments` are those of `Call` from `stride` on."""
    arrays, key = (input, weight, bias), (rank, arguments)
    if out is None and (result := _replays.repeat(arrays, key)) is not None:
        return result
    if type(input) is not np.ndarray:
        if is_dask_array(input):
            from fastconv._conv import chunked

            return chunked.convolve_blocks(convolve, rank, input, weight, bias, out, *arguments)
        input = as_array(input, "input")
    weight = as_array(weight, "weight")
    call = plan_call(rank, input.shape, input.strides, input.dtype, weight.shape, weight.dtype, *arguments)
    result, step = call.run(input, weight, None if bias is None else checked_bias(bias, call.channels, call.dtype), out)
    if out is None:
        _replays.record(arrays, key, result, [step], call.route().is_brief)
    return result
