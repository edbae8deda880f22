# What the planner of extremes and ranks and their kernels must agree on.

ctypedef int Encoding  # how an element's bits become a key
cpdef enum:
    UNSIGNED, BOOLEAN, SIGNED, NAN_LOWEST, NAN_HIGHEST

ctypedef int RowOperation  # on whole rows of keys
cpdef enum:
    LOWEST, HIGHEST  # of up to MOST_OPERANDS
    EXCHANGE  # both, of two
    SLIDING_LOWEST, SLIDING_HIGHEST  # of `count` pixels that lie as many apart as a vector has lanes

cpdef enum:
    MOST_OPERANDS = 4
