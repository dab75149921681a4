from .stream cimport CudaStream, Handle


cdef class Command:
    cdef int issue(self, CudaStream gpu, Handle stream, const Handle* slots) except -1


cdef inline int issue_all(
    CudaStream gpu, list commands, Handle stream, const Handle* slots
) except -1:
    for command in commands:
        (<Command>command).issue(gpu, stream, slots)
    return 0
