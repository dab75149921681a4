cdef class Check:
    cpdef bint holds(self, value, list slots) except -1
