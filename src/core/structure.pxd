cdef enum:
    DEEPEST = 100  # levels of nesting

cpdef bint has_children(object tree) except -1
cpdef tuple open_level(object tree)
cpdef rebuild_level(object rebuild, tuple keys, list children)
