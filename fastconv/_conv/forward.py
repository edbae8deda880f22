"""The body of convolution and transposed convolution, for every rank."""

import numpy as np

from fastconv._conv.plan import checked_bias, plan_convolution
from fastconv._conv.spec import ConvSpec
from fastconv._core.arrays import as_array, is_dask_array, tracer_among


def convolve(spec: ConvSpec, input: object, weight: object, bias: object, out: np.ndarray | None = None) -> np.ndarray:
    if tracer := tracer_among(input, weight, bias):
        return tracer("convolve", convolve, spec, input, weight, bias, **({} if out is None else {"out": out}))
    if type(input) is not np.ndarray:
        if is_dask_array(input):
            from fastconv._conv import chunked

            return chunked.convolve_blocks(convolve, spec, input, weight, bias, out)
        input = as_array(input, "input")
    weight = as_array(weight, "weight")
    plan = plan_convolution(spec, input.shape, input.strides, input.dtype, weight.shape, weight.dtype)
    return plan.run(input, weight, None if bias is None else checked_bias(bias, plan.channels, plan.dtype), out)
