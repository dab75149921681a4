"""Gathers, scatters and counting. Indices are int64, and each is checked before it is used."""
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from ..._call cimport (
    FLOAT32, FLOAT64, INT32, INT64, Call, Layout, ceil_div, item_size, relaxed_store, thread_count,
)
from ..._tuning cimport MANY_SHARES, SHARE_WORK
from ...system.debug cimport count_path
from ..sharing cimport Share, for_shares
from ..simd.vectors cimport prefetch

# Gather and scatter take three axes (outer, indexed, inner) of each operand, with any strides.
cdef enum:
    PICKED = 0  # shaped as the indices are
    TABLE = 1
    INDICES = 2
    BLOCK = 4096  # picks in a unit of work

# What a negative index means.
cdef enum:
    FROM_THE_END = 0
    REFUSED = 1
    SKIPPED = 2


cdef inline int64_t wrapped(int64_t index, int64_t length) noexcept nogil:
    return index + (length if index < 0 else 0)


cdef int find_fault(Call* call, int operand, int64_t length) noexcept nogil:
    """Indices of three axes. A broadcast axis is looked at once."""
    cdef const Layout* layout = call.layouts[operand]
    cdef int64_t lowest = 0 if call.settings.gather.negatives == REFUSED else -length, i, j, k
    cdef int64_t counts[3]
    cdef int64_t steps[3]
    cdef uint64_t faults, span = length - lowest
    cdef const int64_t* run
    if call.settings.gather.negatives == SKIPPED:
        lowest, span = -1, length + 1
    for i in range(3):
        steps[i] = layout.strides[i]
        counts[i] = layout.shape[i] if steps[i] else min(layout.shape[i], 1)
    if counts[2] == 1:
        counts[1], counts[2], steps[1], steps[2] = 1, counts[1], 0, steps[1]
    for i in range(counts[0]):
        for j in range(counts[1]):
            run, faults = <int64_t*>call.data[operand] + i * steps[0] + j * steps[1], 0
            for k in range(counts[2] if steps[2] == 1 else 0):
                faults |= <uint64_t>run[k] - <uint64_t>lowest >= span
            for k in range(counts[2] if faults or steps[2] != 1 else 0):
                if <uint64_t>run[k * steps[2]] - <uint64_t>lowest >= span:
                    call.fault[0], call.fault[1] = run[k * steps[2]], length
                    return 1
    return 0


include "gather.pxi"
include "scatter.pxi"


cdef int wrap_indices(Call* call) noexcept nogil:
    """Operands: row-major output and indices (1, 1, count)."""
    cdef int64_t length = call.settings.wrap_indices.length, i
    if find_fault(call, 1, length):
        return 1
    for i in range(call.layouts[0].size):
        (<int64_t*>call.data[0])[i] = wrapped((<int64_t*>call.data[1])[i], length)
    return 0


cdef int true_places(Call* call) noexcept nogil:
    """Operands: an output with room for every true element's place, and a row-major mask."""
    cdef int64_t* out = <int64_t*>call.data[0]
    cdef const uint8_t* flags = <uint8_t*>call.data[1]
    cdef int64_t found = 0, at = 0, room = call.layouts[0].size, size = call.layouts[1].size
    while found < room and at < size:
        out[found] = at
        found += flags[at] != 0
        at += 1
    return 0


cdef int first_places(Call* call) noexcept nogil:
    """For each id, where it first occurs. Operands: output, ids, and a hash table to use.

    The table's size is a power of two, and more than the number of ids.
    """
    cdef int64_t* out = <int64_t*>call.data[0]
    cdef const int64_t* ids = <int64_t*>call.data[1]
    cdef int64_t* table = <int64_t*>call.data[2]
    cdef int64_t last = call.layouts[2].size - 1, i, slot
    for i in range(last + 1):
        table[i] = -1
    for i in range(call.layouts[0].size):
        slot = (<uint64_t>ids[i] * 0x9E3779B97F4A7C15ULL >> 24) & last
        while table[slot] >= 0 and ids[table[slot]] != ids[i]:
            slot = (slot + 1) & last
        if table[slot] < 0:
            table[slot] = i
        out[i] = table[slot]
    return 0


cdef void count_units(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef uint64_t start = call.settings.count_up.integer_start
    cdef uint64_t step = call.settings.count_up.integer_step
    cdef double origin = call.settings.count_up.start, spacing = call.settings.count_up.step, base
    cdef int dtype = call.layouts[0].dtype
    cdef int64_t unit, at
    cdef int32_t i, count
    cdef char* out = call.data[0]
    for unit in range(first, end):
        at, base = unit * BLOCK, unit * BLOCK
        count = min(BLOCK, call.layouts[0].size - at)
        if dtype == FLOAT32:
            for i in range(count):
                (<float*>out)[at + i] = origin + (base + i) * spacing
        elif dtype == FLOAT64:
            for i in range(count):
                (<double*>out)[at + i] = origin + (base + i) * spacing
        else:
            for i in range(count):
                (<uint64_t*>out)[at + i] = start + (at + i) * step


cdef int count_up(Call* call) noexcept nogil:
    """Evenly spaced int64 or floats."""
    count_path("counting: in blocks" if call.layouts[0].size > BLOCK else "counting: one block")
    for_shares(call, count_units, ceil_div(call.layouts[0].size, BLOCK), call.layouts[0].size)
    return 0


KERNELS = {
    "scatter": <size_t>scatter,
    "gather": <size_t>gather,
    "scatter_add": <size_t>scatter_add,
    "wrap_indices": <size_t>wrap_indices,
    "true_places": <size_t>true_places,
    "first_places": <size_t>first_places,
    "count_up": <size_t>count_up,
}
