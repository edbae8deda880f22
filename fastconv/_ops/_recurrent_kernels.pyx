"""The loop over time of a recurrent layer. The products of its inputs are made beforehand, for all steps at once."""

from cpython.mem cimport PyMem_Free
from libc.math cimport INFINITY

from fastconv._core.parallel cimport Round, Worker, run_rounds
from fastconv._core.program cimport new_zeros
from fastconv._native.base.functions cimport clip, sigmoid, tanh
from fastconv._native.base.simd cimport LANES, divide_up, load, load_part, real, splat, store_part, vec
from fastconv._native.base.tensor cimport Size

cdef enum:
    PANEL_VECTORS = 4  # as many sums as keep one row's product up with the second-level cache
    TILE_SAMPLES = 3
    BLOCK_SAMPLES = 12
    MOST_GATES = 4
    FEWEST_SHARED_PRODUCTS = 1 << 15  # in one thread's part of one time step; fewer do not repay waiting for the others
    ROUND_PRODUCTS = 1 << 26

cdef enum Cell:
    PLAIN, LSTM, COUPLED_LSTM, GRU, GRU_RESET_FIRST

cdef enum GateKind:
    SIGMOID, TANH, RAMP

CELLS = {"plain": PLAIN, "lstm": LSTM, "coupled lstm": COUPLED_LSTM, "gru": GRU, "gru, reset first": GRU_RESET_FIRST}
PANEL_UNITS = PANEL_VECTORS * LANES

# A ramp is slope * x + shift, between two bounds.
ctypedef struct Gate:
    GateKind kind
    real slope
    real shift
    real lower
    real upper

ctypedef struct RecurrentJob:
    Cell cell
    Gate gates[2][3]  # for each direction
    bint reversed[2]
    real limit  # of the gates' inputs
    Size steps
    Size samples
    Size directions
    Size units
    Size gate_count
    Size parts  # into which the threads cut the units
    const real* inputs  # (steps, samples, directions, gate_count, units)
    const real* weights  # (directions, panels, gate_count, units, PANEL_UNITS)
    const real* extras  # optional (directions, 3, units): an LSTM's peepholes, or a GRU's recurrent biases
    const Size* lengths
    real* states  # (steps + 2, samples, directions, units): the outputs, the first state, and the cell's memory

# A time step is one phase, or two where the reset gate is needed before the candidate's product.
ctypedef struct Phases:
    const RecurrentJob* layer
    Size first
    Size stop

# Where one sample is at one time step.
ctypedef struct Sample:
    const real* input
    const real* previous
    real* state
    real* memory


cdef inline vec gated(const Gate* gate, vec value, real limit) noexcept nogil:
    value = clip(value, splat(-limit), splat(limit))
    if gate.kind == SIGMOID:
        return sigmoid(value)
    if gate.kind == TANH:
        return tanh(value)
    return clip(value * splat(gate.slope) + splat(gate.shift), splat(gate.lower), splat(gate.upper))


cdef inline void multiply_tile(
    const real** rows, const real* panel, Size depth, vec out[][PANEL_VECTORS], int count,
) noexcept nogil:
    cdef vec sums[TILE_SAMPLES][PANEL_VECTORS]
    cdef int row, column
    cdef Size k
    for row in range(count):
        for column in range(PANEL_VECTORS):
            sums[row][column] = splat(0)
    for k in range(depth):
        for column in range(PANEL_VECTORS):
            for row in range(count):
                sums[row][column] += splat(rows[row][k]) * load(panel + (k * PANEL_VECTORS + column) * LANES)
    for row in range(count):
        for column in range(PANEL_VECTORS):
            out[row][column] = sums[row][column]


cdef void multiply(
    const real** rows, int count, const real* panel, Size depth, vec out[][PANEL_VECTORS],
) noexcept nogil:
    cdef int row = 0
    while count - row >= TILE_SAMPLES:
        multiply_tile(rows + row, panel, depth, out + row, TILE_SAMPLES)
        row += TILE_SAMPLES
    if count - row == 2:
        multiply_tile(rows + row, panel, depth, out + row, 2)
    elif count - row == 1:
        multiply_tile(rows + row, panel, depth, out + row, 1)


cdef inline void update(
    const RecurrentJob* layer, Size direction, const Sample* sample, Size unit, const vec* products, bint resets,
) noexcept nogil:
    """Finish one vector of units. The gates are in ONNX's order: i, o, f, c for an LSTM, and z, r, h for a GRU."""
    cdef const Gate* gates = layer.gates[direction]
    cdef int lanes = min(layer.units - unit, LANES), index
    cdef real limit = layer.limit
    cdef vec inputs[MOST_GATES]
    cdef vec extras[3]
    cdef vec first, second, memory, state
    for index in range(layer.gate_count):
        inputs[index] = load_part(sample.input + index * layer.units + unit, lanes)
    for index in range(3):
        extras[index] = splat(0)
        if layer.extras:
            extras[index] = load_part(layer.extras + (direction * 3 + index) * layer.units + unit, lanes)
    if layer.cell == PLAIN:
        state = gated(gates, inputs[0] + products[0], limit)
    elif layer.cell == LSTM or layer.cell == COUPLED_LSTM:
        memory = load_part(sample.memory + unit, lanes)
        first = gated(gates, inputs[0] + products[0] + extras[0] * memory, limit)
        second = splat(1) - first
        if layer.cell == LSTM:
            second = gated(gates, inputs[2] + products[2] + extras[2] * memory, limit)
        memory = second * memory + first * gated(gates + 1, inputs[3] + products[3], limit)
        store_part(sample.memory + unit, memory, lanes)
        state = gated(gates, inputs[1] + products[1] + extras[1] * memory, limit) * gated(gates + 2, memory, INFINITY)
    else:
        state, second = load_part(sample.previous + unit, lanes), splat(1)
        if resets or layer.cell == GRU:
            second = gated(gates, inputs[1] + products[1] + extras[1], limit)
        if resets:
            store_part(sample.memory + unit, second * state, lanes)
            return
        first = gated(gates, inputs[0] + products[0] + extras[0], limit)
        second = gated(gates + 1, inputs[2] + second * (products[2] + extras[2]), limit)
        state = (splat(1) - first) * second + first * state
    store_part(sample.state + unit, state, lanes)


cdef int running_samples(
    const RecurrentJob* layer, Size direction, Size block, Size step, Sample* found
) noexcept nogil:
    """List the samples of a block whose sequences have not ended, and return their number."""
    cdef Size row = layer.samples * layer.directions * layer.units, sample, place, time
    cdef bint reversed = layer.reversed[direction]
    cdef int count = 0
    for sample in range(block * BLOCK_SAMPLES, min((block + 1) * BLOCK_SAMPLES, layer.samples)):
        if step < layer.lengths[sample]:
            place = (sample * layer.directions + direction) * layer.units
            time = layer.lengths[sample] - 1 - step if reversed else step
            found[count] = Sample(
                layer.inputs + (time * row + place) * layer.gate_count,
                layer.states + (layer.steps if step == 0 else time + 1 if reversed else time - 1) * row + place,
                layer.states + time * row + place,
                layer.states + (layer.steps + 1) * row + place,
            )
            count += 1
    return count


cdef void run_panel(
    const RecurrentJob* layer, Size direction, Size panel, const Sample* samples, int count, bint resets,
) noexcept nogil:
    cdef vec sums[MOST_GATES][BLOCK_SAMPLES][PANEL_VECTORS]
    cdef vec products[MOST_GATES]
    cdef const real* rows[BLOCK_SAMPLES]
    cdef Size size = layer.units * PANEL_VECTORS * LANES, first = panel * PANEL_VECTORS * LANES
    cdef Size place = (direction * divide_up(layer.units, PANEL_VECTORS * LANES) + panel) * layer.gate_count
    cdef bint is_apart = layer.cell == GRU_RESET_FIRST
    cdef int gate, row, column
    for gate in range(layer.gate_count):
        for row in range(count):
            rows[row] = samples[row].memory if is_apart and gate == 2 else samples[row].previous
        if not is_apart or resets == (gate == 1):
            multiply(rows, count, layer.weights + (place + gate) * size, layer.units, sums[gate])
    for row in range(count):
        for column in range(min(divide_up(layer.units - first, LANES), PANEL_VECTORS)):
            for gate in range(layer.gate_count):
                products[gate] = sums[gate][row][column] if not is_apart or resets == (gate == 1) else splat(0)
            update(layer, direction, samples + row, first + column * LANES, products, resets)


cdef void phases_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    cdef const Phases* phases = <const Phases*>shared
    cdef const RecurrentJob* layer = phases.layer
    cdef Sample samples[BLOCK_SAMPLES]
    cdef Size blocks = divide_up(layer.samples, BLOCK_SAMPLES), panels = divide_up(layer.units, PANEL_VECTORS * LANES)
    cdef Size block = task % blocks, part = task // blocks % layer.parts, direction = task // blocks // layer.parts
    cdef Size first = panels * part // layer.parts, stop = panels * (part + 1) // layer.parts, phase, step, panel
    cdef bint is_apart = layer.cell == GRU_RESET_FIRST
    cdef int count
    for phase in range(phases.first, phases.stop):
        step = phase // 2 if is_apart else phase
        count = running_samples(layer, direction, block, step, samples)
        for panel in range(first, stop if count else first):
            # Going back and forth starts each step on the weights that are still in the cache.
            run_panel(
                layer, direction, first + stop - 1 - panel if step % 2 else panel, samples, count,
                is_apart and phase % 2 == 0,
            )


def recur(
    str cell, gates, reversed, real limit, const real[:, :, ::1] inputs, const real[:, :, :, :, ::1] weights,
    const real[:, :, ::1] extras, const Size[::1] lengths, real[:, :, :, ::1] states, int threads,
):
    """Fill in `states`, as far as `lengths` go. `RecurrentJob` has the arrays' shapes, and none may be empty."""
    cdef RecurrentJob layer
    layer.cell, layer.limit, layer.gate_count = CELLS[cell], limit, weights.shape[2]
    layer.steps, layer.samples = inputs.shape[0], inputs.shape[1]
    layer.directions, layer.units = states.shape[2], states.shape[3]
    layer.inputs, layer.weights, layer.states = &inputs[0, 0, 0], &weights[0, 0, 0, 0, 0], &states[0, 0, 0, 0]
    layer.extras, layer.lengths = NULL if extras is None else &extras[0, 0, 0], &lengths[0]
    cdef Size direction, index
    for direction in range(layer.directions):
        layer.reversed[direction] = reversed[direction]
        for index, (kind, slope, shift, lower, upper) in enumerate(gates[direction]):
            layer.gates[direction][index] = Gate(
                SIGMOID if kind == "sigmoid" else TANH if kind == "tanh" else RAMP, slope, shift, lower, upper
            )
    cdef Size tasks = layer.directions * divide_up(layer.samples, BLOCK_SAMPLES)
    cdef Size products = min(layer.samples, <Size>BLOCK_SAMPLES) * layer.gate_count * layer.units * layer.units
    layer.parts = max(min(divide_up(threads, tasks), weights.shape[1], products // FEWEST_SHARED_PRODUCTS), 1)
    cdef Size total = layer.steps * (2 if layer.cell == GRU_RESET_FIRST else 1)
    cdef Size each = 1 if layer.parts > 1 else divide_up(ROUND_PRODUCTS, products), count = divide_up(total, each)
    cdef Round* rounds = <Round*>new_zeros(count, sizeof(Round) + sizeof(Phases))
    cdef Phases* phases = <Phases*>(rounds + count)
    for index in range(count):
        phases[index] = Phases(&layer, index * each, min((index + 1) * each, total))
        rounds[index] = Round(phases_task, phases + index, tasks * layer.parts, NULL)
    try:
        with nogil:
            run_rounds(rounds, count, 0, threads if tasks * layer.parts > 1 else 1)
    finally:
        PyMem_Free(rounds)
