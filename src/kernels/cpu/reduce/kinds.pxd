# The kinds of reduction.
cdef enum:
    SUM = 0
    MAX = 1
    MIN = 2
    PROD = 3
    SQUARES = 4  # the sum of squared distances from a center
    ARGMAX = 5
    ARGMIN = 6
    RUNNING_SUM = 7
