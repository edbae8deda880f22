# What the operators' kernels can be asked for. Python imports these from operations.pyx.

# Those from NORMALIZE on keep the input's shape.
cpdef enum Operation:
    SUM, MEAN, PRODUCT, MAXIMUM, MINIMUM
    INVERSE_DEVIATION  # one over the root of the variance plus epsilon
    NORMALIZE  # activation((input - mean) * inverse deviation * weight + bias) + addend
    SOFTMAX, LOG_SOFTMAX

# What a sweep does with `values` and `other`.
cpdef enum SweepKind:
    MASK  # the gradient `other` before the activation; its sum
    MOMENTS  # the sums of values - center and of its square
    BATCH_NORM  # activation((values - center) * scale + shift)
    GRADIENT_SUMS  # the sums of the masked gradient, and of it times values - center
    BATCH_NORM_GRADIENT  # masked * scale + (values - center) * drift + offset
