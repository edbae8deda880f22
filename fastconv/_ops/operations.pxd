# What the operators' kernels can be asked for. Python imports these from operations.pyx.

# Those from NORMALIZE on keep the input's shape.
cpdef enum Operation:
    SUM, MEAN, PRODUCT, MAXIMUM, MINIMUM
    INVERSE_DEVIATION  # one over the root of the variance plus epsilon
    NORMALIZE  # activation((input - mean) * inverse deviation * weight + bias) + addend
    SOFTMAX, LOG_SOFTMAX

# What a sweep does with `values` and `other`, which is mostly a gradient.
cpdef enum SweepKind:
    MASK  # the gradient before the activation; its sum
    PRODUCT_SUMS  # the sum of `other`, and that of it times the values
    MOMENTS  # a norm's coefficients, from the means and the variances
    NORM  # activation((values - center) * scale + shift + other)
    NORM_SUMS  # the gradients of a norm's bias and weight, and from them the drift and the offset
    NORM_GRADIENT  # masked * scale + (values - center) * drift + offset; its sum
    ROW_NORM_GRADIENT  # the gradient of a layer norm of each pixel; the sums for its bias and weight

# The rows of a norm's coefficients. ROUNDING is what CENTER lacks of the mean.
cpdef enum Coefficient:
    CENTER, VARIANCE, INVERSE, ROUNDING, SCALE, SHIFT, COEFFICIENTS

# The rows of a sweep's sums.
cpdef enum SweepSum:
    TOTAL, MOMENT, DRIFT, OFFSET, SWEEP_SUMS
