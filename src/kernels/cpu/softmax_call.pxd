# What the softmax kernel is given.

# Operands.
cdef enum:
    OUTPUT = 0
    LOGITS = 1
    VALUES = 2
    LABELS = 3

# The kinds, of which a launch asks for one.
cdef enum:
    SOFTMAX = 0
    LOG_SOFTMAX = 1
    LOGSUMEXP = 2
    CLASSES = 3  # cross-entropy with integer labels
    PROBABILITIES = 4
