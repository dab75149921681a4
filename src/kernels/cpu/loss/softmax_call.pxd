# What the softmax kernel is given.

# Operands.
cdef enum:
    OUTPUT = 0
    LOGITS = 1
    VALUES = 2
    LABELS = 3
    WEIGHTS = 4  # one for each class, dense

cdef enum:
    SHORT_ROW = 32  # up to here, each lane takes a row
    FEWEST_SHORT_ROWS = 8  # that do so with any number of lanes. They need not be dense.

# The kinds, of which a launch asks for one.
cdef enum:
    SOFTMAX = 0
    LOG_SOFTMAX = 1
    LOGSUMEXP = 2
    CLASSES = 3  # cross-entropy with integer labels
    PROBABILITIES = 4
    SHARES = 5  # softmax, but infinite maxima share the mass. For short rows only.
    WEIGHTED = 6  # integer labels, which stand for smoothed probabilities times the weights
