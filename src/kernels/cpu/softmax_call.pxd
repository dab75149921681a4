# What the softmax kernel is given.

# Operands.
cdef enum:
    OUTPUT = 0
    LOGITS = 1
    VALUES = 2
    LABELS = 3

# Integer settings, and the one real.
cdef enum:
    KIND = 0
    IGNORES = 1
    IGNORED = 2
    SMOOTHING = 0

cdef enum:
    SOFTMAX = 0
    LOG_SOFTMAX = 1
    LOGSUMEXP = 2
    CLASSES = 3  # cross-entropy with integer labels
    PROBABILITIES = 4
