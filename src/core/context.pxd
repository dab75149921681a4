cimport cython


@cython.final
cdef class Context:
    cdef public tuple recorders  # tapes and their like, the outermost first
    cdef public object transform  # the innermost one, which rewrites ops for the tapes outside it
    cdef public object runner  # if set, it runs every op: a tracer, a profiler, an anomaly check
    cdef public object rule  # the tape's node whose rule is running
    cdef public object device  # of the innermost `with hotgrad.device` block
    cdef public bint autocast  # products may round their operands to bfloat16
    cdef public bint may_read  # values may leave for NumPy although they are differentiated


cpdef Context context()
cpdef guard_attribute(object owner, str name)
