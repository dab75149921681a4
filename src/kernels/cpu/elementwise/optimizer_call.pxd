# What the optimiser step kernel is given.

# Operands: a table of float64 options with a row for each group, the int64 counts (of all steps,
# then of each parameter's), and then PER_PARAMETER operands for each of a run of parameters.
cdef enum:
    OPTIONS = 0
    COUNTS = 1
    PARAMETERS = 2

# A parameter's operands, dense and laid out alike. All are absent if it is skipped.
cdef enum:
    WEIGHT = 0
    GRAD = 1
    IDS = 2  # for a sparse gradient: the distinct rows that its rows belong to, or -1
    MOMENT = 3
    PER_PARAMETER = 6

cdef enum:
    MOMENTUM = 0  # or Adam's mean
    MEAN_SQUARE = 1
    PEAK_OR_MEAN = 2  # AMSGrad's largest mean square, or centred RMSprop's mean
    MOMENTS = 3

# The columns of the options.
cdef enum:
    LR = 0
    WEIGHT_DECAY = 1
    MOMENTUM_RATE = 2  # or beta1
    SQUARE_RATE = 3  # beta2 or alpha. SGD keeps no squares, and has its dampening here
    EPS = 4
    OPTION_COUNT = 5

# The rules.
cdef enum:
    SGD = 0
    NESTEROV = 1
    ADAM = 2
    ADAMW = 3
    RMSPROP = 4
