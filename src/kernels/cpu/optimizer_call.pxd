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
    FIRST = 0  # momentum, or Adam's mean
    SECOND = 1  # the mean square
    THIRD = 2  # AMSGrad's largest mean square, or centred RMSprop's mean
    MOMENTS = 3

# The columns of the options.
cdef enum:
    LR = 0
    WEIGHT_DECAY = 1
    FIRST_RATE = 2  # momentum or beta1
    SECOND_RATE = 3  # dampening, beta2 or alpha
    EPS = 4
    OPTION_COUNT = 5

# Integer settings.
cdef enum:
    RULE = 0
    GROUP = 1
    FIRST_COUNT = 2  # where the first parameter's count is
    TICK = 3  # 1 in the one launch of a step that counts it

cdef enum:
    SGD = 0
    NESTEROV = 1
    ADAM = 2
    ADAMW = 3
    RMSPROP = 4
