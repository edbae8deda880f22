"""A graph as planned for one shape of input, and the memory in which one caller runs it."""

import itertools
import time
import weakref
from collections.abc import Sequence

import numpy as np

from fastconv._core import system
from fastconv._core.arrays import empty
from fastconv._core.pages import Arena
from fastconv._core.program import joined
from fastconv._ops.elementwise import bind_copy
from fastconv.graph.chains import chained
from fastconv.graph.convolutions import Convolve
from fastconv.graph.memory import Activations, ActivationViews, Layout, allocations
from fastconv.graph.quantized import IntegerConvolve
from fastconv.graph.stages import Pipeline, Stage
from fastconv.graph.templates import fused_stage
from fastconv.graph.tensors import Tensor, release

MEMORY_BYTES = system.memory_bytes()
_BYTES_PER_STEP = 16384
_MOST_SPARE_BYTES = 32 << 20  # in a mapping for prepared weights
_THREADED_FROM_BYTES = 1 << 18


class Plan:
    """The fused steps that compute a stage's outputs from inputs of one shape, and where their tensors lie.

    A plan that `is_quick` has no chains, which take long to plan. Its results have the same bits.
    """

    def __init__(self, pipeline: Pipeline, stage: Stage, arrays: Sequence[np.ndarray], is_quick: bool = False) -> None:
        self.stage, self.is_quick = stage, is_quick
        inputs, self.results, fused = fused_stage(pipeline, stage, arrays)
        convolutions = [step for step in fused if isinstance(step, Convolve | IntegerConvolve)]
        spare_bytes = 0 if is_quick else min(2 * sum(step.weight.nbytes for step in convolutions), _MOST_SPARE_BYTES)
        #: For the formats of the weights that no other plan has.
        self.arena = Arena(spare_bytes)
        for convolution in convolutions:
            convolution.arena, convolution.sizes_vary = self.arena, stage.sizes_vary
        self.steps = fused if is_quick else chained(fused, self.results)
        self.layout = Layout(inputs, self.steps, self.results)
        self.inputs = {
            index: value
            for index, value in enumerate(inputs)
            if isinstance(value, Tensor) and value in self.layout.offsets
        }
        release(self.steps)
        needed = self.layout.nbytes + sum(result.nbytes for result in self.results)
        if needed > MEMORY_BYTES:
            raise MemoryError(
                f"inputs of shape {', '.join(str(array.shape) for array in arrays)} need {needed / 2**30:.1f} GiB of "
                f"activations, and this computer has {MEMORY_BYTES / 2**30:.1f} GiB; use smaller batches or tiles"
            )
        #: Besides its arrays. The values of static inputs are in the plan's key.
        self.nbytes = _BYTES_PER_STEP * len(self.steps) + sum(arrays[index].nbytes for index in stage.static)
        #: The `allocations` of its constants, tables and packed weights, which other plans may share.
        self.allocations: dict[int, int] = {}
        self.workspaces: weakref.WeakKeyDictionary[Activations, Workspace] = weakref.WeakKeyDictionary()
        self.last_use = 0

    def count_allocations(self) -> None:
        """Weights are packed as the steps are bound, so call it after that."""
        constants = [result for result in self.results if isinstance(result, np.ndarray)]
        self.allocations = allocations(itertools.chain(constants, *[step.arrays for step in self.steps]))


class Workspace:
    """A plan, bound to one caller's block."""

    def __init__(self, plan: Plan, block: Activations) -> None:
        views = ActivationViews(plan.layout, block)
        self.inputs = [(index, views.array(tensor)) for index, tensor in plan.inputs.items()]
        self.results = list(map(views.array, plan.results))
        with np.errstate(all="ignore"):
            self.calls_by_step = list(map(views.bind, plan.steps))
        self.calls = joined([call for calls in self.calls_by_step for call in calls])

    def fill(self, arrays: Sequence[np.ndarray]) -> None:
        for index, target in self.inputs:
            target[...] = arrays[index]

    @np.errstate(all="ignore")
    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.fill(arrays)
        for call in self.calls:
            call()
        return [_copied(result) for result in self.results]

    @np.errstate(all="ignore")
    def run_timed(self, arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[float]]:
        """The results, and the seconds that each step took."""
        self.fill(arrays)
        seconds = []
        for calls in self.calls_by_step:
            start = time.perf_counter()
            for call in calls:
                call()
            seconds.append(time.perf_counter() - start)
        return [_copied(result) for result in self.results], seconds


def _copied(result: np.ndarray) -> np.ndarray:
    if result.nbytes < _THREADED_FROM_BYTES:
        return result.copy()
    copy = empty(result.shape, result.dtype)
    bind_copy(copy, result)()
    return copy
