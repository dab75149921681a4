"""Turning pairs of features, each by its own angle."""
from libc.stdint cimport int64_t

from ..._call cimport Call
from ...system.debug cimport count_path
from ..sharing cimport for_shares
from ..simd.vectors cimport *

# Each has four axes, and dense rows. The last two have a column for each pair.
cdef enum:
    OUT = 0
    X = 1
    COS = 2
    SIN = 3


cdef inline void turn_halves(real** rows, int64_t pairs) noexcept nogil:
    cdef int64_t at = 0, left
    cdef vec a, b, cos, sin
    while at < pairs:
        left = pairs - at
        a, b = load_some(rows[X] + at, left), load_some(rows[X] + pairs + at, left)
        cos, sin = load_some(rows[COS] + at, left), load_some(rows[SIN] + at, left)
        store_some(rows[OUT] + at, a * cos - b * sin, left)
        store_some(rows[OUT] + pairs + at, b * cos + a * sin, left)
        at += LANES


cdef inline void turn_neighbours(real** rows, int64_t pairs) noexcept nogil:
    cdef int64_t i
    cdef real a, b, c, s
    out, x, cos, sin = rows[OUT], rows[X], rows[COS], rows[SIN]
    for i in range(pairs):
        a, b, c, s = x[2 * i], x[2 * i + 1], cos[i], sin[i]
        out[2 * i], out[2 * i + 1] = a * c - b * s, b * c + a * s


cdef void turn_rows(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef const int64_t* shape = call.layouts[OUT].shape
    cdef int64_t pairs = shape[3] // 2, outer, inner, count, _row
    cdef const int64_t* steps
    cdef real* rows[4]
    cdef int i
    while first < end:
        outer, inner = first // shape[2], first % shape[2]
        count = min(shape[2] - inner, end - first)
        for i in range(4):
            steps = call.layouts[i].strides
            rows[i] = <real*>call.data[i] + (
                outer // shape[1] * steps[0] + outer % shape[1] * steps[1] + inner * steps[2]
            )
        for _row in range(count):
            if call.settings.rotate.interleaved:
                turn_neighbours(rows, pairs)
            else:
                turn_halves(rows, pairs)
            for i in range(4):
                rows[i] += call.layouts[i].strides[2]
        first += count


cdef int rotate(Call* call) noexcept nogil:
    cdef int64_t size = call.layouts[OUT].size
    count_path("rotary: neighbours" if call.settings.rotate.interleaved else "rotary: halves")
    for_shares(call, turn_rows, size // call.layouts[OUT].shape[3], 2 * size)
    return 0


KERNELS = {"rotate": <size_t>rotate}
