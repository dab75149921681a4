from .stream cimport CudaStream, Handle

cdef enum:
    SLOT_MARK = 62
    OFFSET_BITS = 40


cdef inline Handle resolved(Handle address, const Handle* slots) noexcept:
    if not address >> SLOT_MARK:
        return address
    address ^= <Handle>1 << SLOT_MARK
    return slots[address >> OFFSET_BITS] + address % (<Handle>1 << OFFSET_BITS)


cdef class Command:
    cdef int issue(self, CudaStream gpu, Handle stream, const Handle* slots) except -1


cdef inline int issue_all(
    CudaStream gpu, list commands, Handle stream, const Handle* slots
) except -1:
    for command in commands:
        (<Command>command).issue(gpu, stream, slots)
    return 0
