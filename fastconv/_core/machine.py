"""What the planners know of the CPU: one record for each target."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastconv._core import parallel, runtime, system
from fastconv._core.geometry import divide_up

#: The second-level cache that the costs were fitted on. What fixes the order of a sum assumes it on every CPU.
FITTED_CACHE_BYTES = 1 << 20


class Costs(NamedTuple):
    """Cycles for each unit of work, fitted to timings on AVX-512. benchmarks/fit_costs.py fits them anew."""

    task: float = 1500.0
    register_tile: float = 20.0  # starting and finishing one
    position: float = 3.0  # of channel vectors
    row: float = 50.0  # of pixel vectors
    group_tap: float = 0.65  # a multiply-add of group vectors
    permuted_tap: float = 1.2  # the same, where each needs a load and a permutation of its own
    winograd_tile: float = 100.0  # setting up and guarding one
    winograd_point: float = 4.0  # finding one element of a tile
    scatter_source: float = 10.0  # finding where a position's products land
    # For a vector:
    pack: float = 9.0  # of weights
    pack_phase: float = 3.0  # more, for each stride phase among whose taps it is picked
    unpack: float = 4.0  # of a weight gradient
    fetch: float = 9.0  # of weights from memory
    unhidden_fetch: float = 2.25  # what remains of that if products hide it
    stream: float = 3.0  # of transformed weights from the shared cache
    reread: float = 0.5  # what remains of that if products hide it
    load: float = 5.5  # of a direct patch
    store: float = 1.0  # of direct outputs
    transpose: float = 8.0  # that changes its memory order
    group_load: float = 4.0  # of group vectors
    group_store: float = 3.0
    spread: float = 3.8  # at one point of Winograd's input transform, for each axis
    gather: float = 3.1  # of its output transform
    evaluate: float = 2.0  # of its weight transform
    round_row: float = 3.0  # of inputs that are rounded to int16
    round_column: float = 6.0  # of weights
    balance: float = 12.0  # of weights, to find the input channels' factors; it runs on one thread
    share: float = 8.0  # of rounded weights that one thread makes and all read
    rescale: float = 2.0  # of integer sums that become real numbers
    scatter: float = 2.5  # of products that are added where they land
    # Products, relative to those of channel vectors:
    pixel_product: float = 1.1
    winograd_product: float = 1.09
    scatter_product: float = 1.05
    gradient_product: float = 1.1


class Machine(NamedTuple):
    """A target's vectors and rates, and this CPU's cache."""

    vector_bytes: int
    registers: int
    tile_vectors: int  # the micro-kernel keeps `tile_rows` times so many sums in registers
    tile_rows: int = 6
    multiply_adds: float = 2.0  # of vectors, in a cycle
    latency: float = 4.5  # the fewest cycles between two multiply-adds into one sum
    pair_cost: float = 1.2  # of a vector's products of int16 pairs without VNNI, in multiply-adds
    vnni: bool = False  # with it they cost one
    #: A core's second-level cache. Like the threads, it may only change how the outputs are cut into tasks.
    #: A larger one than the costs were fitted on gets the same tasks, which bounds the scratch memory.
    cache_bytes: int = min(parallel.core_cache_bytes() or FITTED_CACHE_BYTES, FITTED_CACHE_BYTES)
    shared_cache_bytes: int = 32 << 20  # not read from the CPU: a virtual machine reports those of its whole host
    costs: Costs = Costs()


_WITH_VNNI = parallel.vnni_instruction_sets()
MACHINES = {
    "avx512": Machine(vector_bytes=64, registers=32, tile_vectors=4, vnni="avx512" in _WITH_VNNI),
    "avx2": Machine(vector_bytes=32, registers=16, tile_vectors=2, vnni="avx2" in _WITH_VNNI),
    "sse2": Machine(vector_bytes=16, registers=16, tile_vectors=2, multiply_adds=1.0),
    "neon": Machine(vector_bytes=16, registers=32, tile_vectors=4, pair_cost=6.0),
}
MACHINES["baseline"] = MACHINES["neon" if system.IS_ARM else "sse2"]


def current_machine() -> Machine:
    """The record of the instruction set in use."""
    return MACHINES[runtime.instruction_set()]


@contextlib.contextmanager
def pretending(**changes: Any) -> Iterator[None]:
    """For tests and benchmarks: plan with other fields of the record or of its costs, in the whole process."""
    name, machine = runtime.instruction_set(), current_machine()
    costs = {field: changes.pop(field) for field in Costs._fields if field in changes}
    MACHINES[name] = machine._replace(costs=machine.costs._replace(**costs), **changes)
    runtime.forget_plans()
    try:
        yield
    finally:
        MACHINES[name] = machine
        runtime.forget_plans()


class Setting(NamedTuple):
    """Everything but the layer that a plan depends on."""

    machine: Machine
    itemsize: int
    threads: int
    channels_last: bool  # in memory
    reused: bool = False  # the weights are prepared once for many calls
    uncached: bool = False  # other work pushes them out of the caches between calls
    finite: bool = False  # the weights are known to be
    sizes_vary: bool = False  # from call to call, so similar sizes should share a format of the weights
    may_round: bool = False  # the operands of products, to int16

    @property
    def lanes(self) -> int:
        return self.machine.vector_bytes // self.itemsize

    def vectors(self, channels: int) -> int:
        return divide_up(channels, self.lanes)
