# What the planner decides, and what one call adds to it.

from fastconv._core.shared cimport Border, Method, Stage
from fastconv._native.base.activation cimport Activation, Clamp
from fastconv._native.base.simd cimport real
from fastconv._native.base.tensor cimport AXES, Axis, Size, Tensor

# A transposed convolution runs as forward ones, each on every few taps of the weights. The `phases` that share an
# input window count as extra output channels. Tap `t` of phase `p` is weight `first_tap + p + t * tap_step`, and
# its output `o` lands at `origin + p * phase_step + o * output_step`, or nowhere if that is outside the array.
ctypedef struct Placement:
    Size phases
    Size first_tap
    Size tap_step
    Size origin
    Size phase_step
    Size output_step

ctypedef struct KernelPlan:
    Axis axes[AXES]
    Placement placements[AXES]
    Size groups
    Size inputs  # channels in a group
    Size outputs
    Border border
    bint transposed  # the weights are (in, out / groups, ...)
    Clamp clamp
    Method method
    bint exact  # Winograd leaves whole numbers to direct sums
    bint adapts  # and very sparse data, most of which its guard would refuse
    bint rounds  # the products' operands, to int16
    bint vnni
    bint unfold
    bint joins_rows  # pixel vectors run on through the padding between rows, and its results are dropped
    bint skips_zeros  # there is one output position, and the weights are finite
    bint keeps  # each thread keeps all the weights that it prepares, and not only the latest part
    Size box[AXES]  # outputs in a task; for Winograd, in a box that the guard can have redone
    Size panel  # output channels in a task
    Size chunk  # input channels in one product; for a weight gradient, in a task
    Size tile_outputs[AXES]
    Size tile_taps[AXES]
    Size source_box[AXES]  # inputs that are scattered after one product
    Size spacing  # of the outputs that group vectors compute together, and of a row's taps
    Size block  # Winograd tiles in a task
    Size partitions  # parts of the weight gradient's sum over positions

# A pointwise layer may read `clamp(input * factors + terms)`. Both have a number for each channel.
ctypedef struct InputMap:
    const real* factors  # or NULL, for no map
    const real* terms
    Size factor_step  # from image to image
    Size term_step
    Clamp clamp

ctypedef struct ConvJob:
    KernelPlan plan
    Tensor input
    Tensor weight  # its batch axis is the first axis of the weights
    Tensor output  # for a weight gradient, the output's gradient
    const real* scale  # optional, for each output channel: the weights are multiplied by it as they are packed
    const real* bias
    const real* residual  # laid out like the output
    bint has_epilogue  # which follows the clamp, and is followed by the addend
    Activation epilogue
    const real* slopes  # for a PReLU
    Tensor addend  # optional
    InputMap input_map
    real* prepared  # the weights at `stage`, or each partition's weight gradient
    real* balance  # where it rounds: see balance.pxi
    Stage stage
    double* bias_sums  # optional, for each partition: group vectors find the bias's gradient on their way
    unsigned char* redo  # a mark per box, or one for a whole weight gradient, where Winograd's guard gave up
    bint refuses_whole  # Winograd's guard does so with tiles of whole numbers, given these weights
    Size size[AXES]
    Size taps
    Size phases
    Size columns  # output channels in a group, times the phases
    Size panels
    Size chunks

# Columns of one group: the output channels that a task computes.
ctypedef struct Panel:
    Size group
    Size first
    Size count

# Results in scratch memory, on their way to an output whose layout the kernel cannot write.
ctypedef struct Staging:
    real* data
    Size step[AXES]
    Size channel_step
    Size spacing[AXES]  # outputs from one staged position to the next
