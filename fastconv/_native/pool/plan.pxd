# What the planner decides for a pool, what one call adds to it, and the parts that a task sees.

from fastconv._native.base.simd cimport real
from fastconv._native.base.tensor cimport AXES, Axis, Size, Tensor

ctypedef struct PoolPlan:
    Axis axes[AXES]
    Size padded_stop[AXES]  # the input's length with the padding after it
    bint adaptive
    bint averages
    bint counts_padding
    bint clears_gradient  # first, as it must if the windows are dilated or leave an input element out
    double divisor  # or 0 for the window's size
    Size box[AXES]  # outputs in a task; for a gradient, inputs
    Size channels  # in a task
    bint loads_whole_rows  # which follow one another, and so are transposed together
    Size region  # the most input positions that a task sees

ctypedef struct PoolJob:
    PoolPlan plan
    Tensor input
    Tensor output  # or its gradient
    Tensor gradient  # of the input
    long long* indices
    Size index_step[AXES]
    Size index_channel_step
    long long* stray  # gets a given index that is out of range
    bint clears  # the gradient, before indices add to it
    Size origin[AXES]  # where the output array lies in the whole result
    Size corner[AXES]  # and the input array in the whole input

# The elements of one window along one axis. `counted` of them go into an average's divisor.
ctypedef struct ClippedWindow:
    Size first
    Size count
    Size counted

# A part of an array with adjacent channels. `data` is where position `start` is.
ctypedef struct View:
    real* data
    Size start[AXES]
    Size step[AXES]
