from .array cimport Array


cpdef bint is_on_gpu(object data) except -1
cpdef bint is_weak(object data) noexcept
cpdef bint overlaps_itself(Array array) except -1
