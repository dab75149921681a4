# Operands of which any may be bfloat16. Needs simd/vectors.pxd.
#
# A loop is given `narrow`, which has a bit for each operand that is. It is inlined once with a
# constant 0, so that float32 pays nothing for the choice.
from libc.stdint cimport int64_t, uint16_t

from ..._bfloat16 cimport from_bfloat16
from ..._call cimport BFLOAT16, Call


cdef inline int narrow_operands(const Call* call) noexcept nogil:
    cdef int narrow = 0, operand
    for operand in range(call.count if BITS == 32 else 0):
        if call.layouts[operand] and call.layouts[operand].dtype == BFLOAT16:
            narrow |= 1 << operand
    return narrow


# An element of an operand, which may be absent.
cdef struct Place:
    real* data
    bint bf16


cdef inline Place start_of(const Call* call, int operand, int narrow) noexcept nogil:
    return Place(<real*>call.data[operand], narrow >> operand & 1)


cdef inline Place moved(Place place, int64_t elements) noexcept nogil:
    return Place(advanced(place.data, elements, place.bf16), place.bf16)


cdef inline vec load_at(Place place, int64_t at, int64_t count) noexcept nogil:
    return load_any(moved(place, at).data, count, place.bf16)


cdef inline void store_at(Place place, int64_t at, vec value, int64_t count) noexcept nogil:
    store_any(moved(place, at).data, value, count, place.bf16)


cdef inline real element_at(Place place, int64_t at) noexcept nogil:
    if BITS == 32 and place.bf16:
        return from_bfloat16((<uint16_t*>place.data)[at])
    return place.data[at]
