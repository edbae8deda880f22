"""Threaded passes, bound once to arrays of any strides. The inputs broadcast to the output, which is not empty."""

from fastconv._core.program cimport Work
from fastconv._native.base.activation cimport PRELU, activation_from
from fastconv._native.base.simd cimport real
from fastconv._native.base.tensor cimport Size

include "../_native/base/activate.pxi"
include "../_native/base/copy.pxi"
include "../_native/ops/walk.pxi"
include "../_native/ops/instructions.pxi"
include "../_native/ops/passes.pxi"
include "../_native/ops/resample.pxi"

most_inputs = MOST_OPERANDS - 1
most_instructions = MOST_INSTRUCTIONS

ctypedef union AnyPass:
    Walk walk  # which the others start with
    Elementwise elementwise
    Resample resample


cdef class Pass(Work):
    cdef AnyPass job


cdef Pass new_pass(list arrays, int kept_axis, int threads):
    cdef Pass bound = Pass.__new__(Pass)
    describe_arrays(&bound.job.walk, arrays, kept_axis)
    bound.kept, bound.threads = arrays, threads
    return bound


cdef int read_instructions(Elementwise* job, instructions) except -1:
    """Give each result a temporary block that no later instruction needs, and the last one the output."""
    cdef int places[MOST_PLACES]  # of each input and result
    cdef int last_uses[MOST_PLACES]
    cdef int busy_until[MOST_PLACES]  # for each place
    cdef int inputs = job.walk.operands - 1, index, which, source, place
    cdef Instruction* instruction
    job.length, job.places = len(instructions), job.walk.operands
    if not 0 < job.length <= MOST_INSTRUCTIONS:
        raise ValueError(f"a pass takes 1 to {MOST_INSTRUCTIONS} instructions, got {job.length}")
    for index in range(inputs + job.length):
        places[index], last_uses[index] = index + 1, 0
    for index in range(job.length):
        opcode, sources, activation = instructions[index]
        instruction = &job.instructions[index]
        instruction.opcode = <Opcode><int>OPCODE_NAMES.index(opcode)
        instruction.activation = activation_from(activation)
        if instruction.activation.kind == PRELU:
            raise ValueError('a pass takes the slopes of a PReLU as the second source of "leak"')
        for which in range(3):
            source = sources[which if which < len(sources) else 0]
            if not 0 <= source < inputs + index:
                raise ValueError(f"instruction {index} has no source {source}")
            instruction.sources[which], last_uses[source] = source, index
    for index in range(job.length):
        instruction, place = &job.instructions[index], 0
        for which in range(3):
            instruction.sources[which] = places[instruction.sources[which]]
        if index < job.length - 1:
            place = job.walk.operands
            while place < job.places and busy_until[place] > index:
                place += 1
            busy_until[place], job.places = last_uses[inputs + index], max(job.places, place + 1)
        instruction.target = places[inputs + index] = place
    return 0


def elementwise_pass(list arrays, instructions, int threads):
    """Write the first of `arrays` from the others. It may be one of them."""
    cdef Pass bound = new_pass(arrays, -1, threads)
    cdef Elementwise* job = &bound.job.elementwise
    read_instructions(job, instructions)
    cut_into_blocks(&job.walk, BLOCK_BYTES // sizeof(real), BOXED_AXES, 32)
    bound.add_round(elementwise_task, job, job.walk.tasks, elementwise_scratch(job))
    return bound


def copy_pass(out, source, int threads):
    """Copy, with transposes in registers where the arrays' orders differ."""
    cdef Pass bound = new_pass([out, source], -1, threads)
    cut_into_blocks(&bound.job.walk, TASK_NUMBERS, BOXED_AXES, 64)
    bound.add_round(copy_task, &bound.job, bound.job.walk.tasks, 0)
    return bound


def resample_pass(
    out, source, int axis, const Size[::1] starts, const Size[::1] sources, const real[::1] weights, int threads,
):
    """Multiply an axis by the sparse matrix that `Resample` describes."""
    cdef Pass bound = new_pass([out, source], axis, threads)
    cdef Resample* job = &bound.job.resample
    bound.kept, job.starts = (out, source, starts, sources, weights), &starts[0]
    if sources.shape[0]:
        job.sources, job.weights = &sources[0], &weights[0]
    while not job.walk.axes[job.axis].is_kept:
        job.axis += 1
    job.source_step, job.walk.axes[job.axis].step[1] = job.walk.axes[job.axis].step[1], 0
    cut_into_blocks(&job.walk, TASK_NUMBERS, 2, 1)
    bound.add_round(resample_task, job, job.walk.tasks, 0)
    return bound
