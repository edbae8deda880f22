# cython: boundscheck=True, wraparound=True, cdivision=False
"""Shapes, routes and kernels of a network's convolutions, without checking their arguments again for each size."""

from fastconv.graph.placeholders cimport same_layout

import weakref

import numpy as np

from fastconv._conv.plan import FEWEST_FFT_TAPS, route_for
from fastconv._conv.planner import choose
from fastconv._core.frame import Frame
from fastconv._core.geometry import Axis, LayerShape, padding_pairs, windows
from fastconv._core.machine import current_machine
from fastconv._core.runtime import FEWEST_SHARED_CYCLES, get_num_threads, instruction_set

cdef object UNIT = Axis(), new_tuple = tuple.__new__, may_share_memory = np.may_share_memory
cdef dict TO_LAST = {ndim: (0, *range(2, ndim), 1) for ndim in range(3, 6)}


cdef class Precedent:
    """A kernel that was bound to one `format` of the weights. Those for other sizes are made from it."""

    cdef object bound
    cdef readonly object format
    cdef object __weakref__


cdef class Router:
    """For one convolution whose `spec` has been checked. Its inputs and outputs have their channels last."""

    cdef readonly object packed
    cdef readonly bint is_matrix_product
    cdef bint is_regular, may_resize
    cdef Py_ssize_t rank
    cdef tuple rest  # the fields of a `LayerShape` after its axes
    cdef list windows  # the fields of each `Axis` after its two lengths
    cdef list steps  # what the padding and the window add to each length, and its stride
    cdef dict options, settings
    cdef dict precedents  # weak references, so that a format goes with the last step that uses it
    cdef object __weakref__

    def __init__(self, packed):
        self.packed, spec, shape = packed, packed.spec, packed.weight.shape
        self.rank, self.options, self.settings, self.precedents = spec.rank, {}, {}, {}
        layer = LayerShape((), int(spec.groups), shape[1], shape[0] // int(spec.groups), spec.padding_mode)
        self.rest = layer[1:]
        axes = windows((1,) * spec.rank, shape[2:], spec.stride, spec.dilation)
        pairs = padding_pairs(spec.padding, axes)
        self.windows = [(axis.kernel, axis.stride, axis.dilation, pair[0]) for axis, pair in zip(axes, pairs)]
        self.steps = [(sum(pair) - axis.reach, axis.stride) for axis, pair in zip(axes, pairs)]
        is_strided = max([axis.stride for axis in axes]) > 1
        self.is_regular = not (spec.transposed or (spec.padding == "same" and is_strided))
        self.may_resize = self.is_regular and 0 < packed.weight.size < FEWEST_FFT_TAPS * shape[0] * shape[1]
        self.is_matrix_product = spec.groups == 1 == max(shape[2:]) and not (
            spec.transposed or is_strided or any(map(any, pairs))
        )

    def output_shape(self, tuple shape, int channel_axis):
        """With the channels on that axis. None, or a `ValueError`, if the input does not fit."""
        cdef list result
        cdef Py_ssize_t first = len(shape) - 1 - self.rank, axis
        if self.is_regular:
            groups, inputs, outputs = self.rest[0], self.rest[1], self.rest[2]
            if shape[-1] != groups * inputs:
                return None
            result = list(shape)
            result[-1] = groups * outputs
            for axis in range(first, first + self.rank):
                added, stride = self.steps[axis - first]
                result[axis] = (shape[axis] + added) // stride + 1
                if result[axis] < 1:
                    return None
        else:
            result = list(self.packed.plan(shape, None, self.packed.weight.dtype).shape)
        if channel_axis == 1:
            result.insert(1, result.pop())
        return tuple(result)

    cdef bint has_channels_last(self, tuple shape, strides) except -1:
        if not strides or strides[-1] == self.packed.weight.itemsize:
            return True
        return Frame(self.rank, shape, strides, "channels_last").stored_channels_last

    cdef layer(self, tuple shape):
        cdef Py_ssize_t first = len(shape) - 1 - self.rank, axis
        cdef list axes = [UNIT] * 4
        if first and shape[0] != 1:
            axes[0] = Axis(shape[0], shape[0])
        for axis in range(self.rank):
            length, (added, stride) = shape[first + axis], self.steps[axis]
            axes[4 - self.rank + axis] = new_tuple(Axis, (length, (length + added) // stride + 1) + self.windows[axis])
        return new_tuple(LayerShape, (tuple(axes),) + self.rest)

    def route(self, tuple shape, strides, bint sizes_vary):
        """Without `strides`, the input is in C order."""
        key = self.has_channels_last(shape, strides), sizes_vary
        options = self.options.get(key)
        if options is None or not self.is_regular:
            plan = self.packed.plan(shape, None, self.packed.weight.dtype)
            options = self.options[key] = plan.options._replace(channels_last=key[0], sizes_vary=sizes_vary)
            return route_for(plan.layer, plan.kind, options)
        return route_for(self.layer(shape), "forward", options)

    def arranged(self, list arrays, int channel_axis, bint may_join):
        """View the input, the output, the residual and the addend with their channels last, and with equally many axes.

        If `may_join`, a matrix product gets one long row, which can be cut more evenly than a few short ones.
        """
        cdef Py_ssize_t ndim = arrays[0].ndim, index
        may_join = may_join and self.is_matrix_product and arrays[0].size
        for index in range(len(arrays)):
            array = arrays[index]
            if array is None:
                continue
            if index and channel_axis == 1:
                array = array.transpose(TO_LAST[array.ndim])
            elif array.ndim < ndim:
                array = array[(slice(None),) + (None,) * (ndim - array.ndim)]
            arrays[index], may_join = array, may_join and array.flags.c_contiguous
        if not may_join:
            return arrays
        row = (1,) * (ndim - 2)
        return [None if array is None else array.reshape(row + (-1, array.shape[-1])) for array in arrays]

    def remember(self, route, bound, format):
        """A precedent for a kernel that was bound for `route`, if it can be one. The caller keeps it alive."""
        if not self.may_resize:
            return None
        cdef Precedent precedent = Precedent.__new__(Precedent)
        # Its own copy is spared the addend and the map that the caller may add.
        precedent.bound, precedent.format = bound.copy(), format
        self.precedents[instruction_set(), route.kernels[0].choice.weight_format] = weakref.ref(precedent)
        return precedent

    def resized(self, input, out, residual, bint sizes_vary):
        """A bound kernel, its threads and its precedent. None if there is none, and the layer needs its `route`."""
        cdef tuple shape = input.shape
        cdef bint is_last = self.has_channels_last(shape, None if out.flags.c_contiguous else input.strides)
        options = self.options.get((is_last, sizes_vary))
        if options is None or not (self.precedents and input.size and can_be_bound(input, out, residual)):
            return None
        is_small = out.size * (self.packed.weight.size // out.shape[-1]) < 2 * FEWEST_SHARED_CYCLES
        machine, threads = current_machine(), 1 if is_small else get_num_threads()
        key = id(machine), threads, is_last, sizes_vary
        setting = self.settings.get(key)
        if setting is None:
            setting = self.settings[key] = options.setting(threads)
        layer = self.layer(shape)
        choice = choose(layer, setting, options.algorithm, False)
        reference = self.precedents.get((instruction_set(), choice.weight_format))
        cdef Precedent precedent = reference and reference()
        if precedent is None:
            return None
        threads = threads if choice.cycles >= FEWEST_SHARED_CYCLES else 1
        return precedent.bound.resized(layer, choice, self.rank, input, out, residual), threads, precedent


cpdef bint can_be_bound(input, out, residual) except -1:
    if not input.flags.aligned or may_share_memory(input, out):
        return False
    return residual is None or (same_layout(residual, out) and not may_share_memory(residual, out))
