"""Turning pairs of features, each by its own angle."""
from libc.stdint cimport int64_t

from ..._call cimport BFLOAT16, MAX_RANK, Call, Layout, item_size
from ...system.debug cimport count_path
from ..sharing cimport for_shares
from ..simd.vectors cimport *

# All have the same leading axes, and dense rows. The last two have a column for each pair, or
# unless the pairs are neighbours, for each feature. The first two may be bfloat16.
cdef enum:
    OUT = 0
    X = 1
    COS = 2
    SIN = 3


cdef inline void turn_halves(
    char** rows, int64_t pairs, int64_t second, bint from_bf16, bint to_bf16
) noexcept nogil:
    """The second half's columns of the tables begin at `second`."""
    cdef real* out = <real*>rows[OUT]
    cdef const real* x = <real*>rows[X]
    cdef int64_t at = 0, left
    cdef vec a, b, cos, sin
    while at < pairs:
        left = pairs - at
        a = load_any(advanced(x, at, from_bf16), left, from_bf16)
        b = load_any(advanced(x, pairs + at, from_bf16), left, from_bf16)
        cos, sin = load_some(<real*>rows[COS] + at, left), load_some(<real*>rows[SIN] + at, left)
        store_any(advanced(out, at, to_bf16), a * cos - b * sin, left, to_bf16)
        cos = load_some(<real*>rows[COS] + second + at, left)
        sin = load_some(<real*>rows[SIN] + second + at, left)
        store_any(advanced(out, pairs + at, to_bf16), b * cos + a * sin, left, to_bf16)
        at += LANES


cdef inline void turn_neighbours(
    real* out, const real* x, const real* cos, const real* sin, int64_t pairs
) noexcept nogil:
    cdef int64_t i
    cdef real a, b, c, s
    for i in range(pairs):
        a, b, c, s = x[2 * i], x[2 * i + 1], cos[i], sin[i]
        out[2 * i], out[2 * i + 1] = a * c - b * s, b * c + a * s


cdef void turn_widened_neighbours(
    char** rows, int64_t pairs, bint from_bf16, bint to_bf16
) noexcept nogil:
    """A vector at a time, by way of a copy in the precision of the tables."""
    cdef real copy[16]  # the widest vector
    cdef int64_t at = 0, left
    while at < pairs:
        left = 2 * (pairs - at)
        store(copy, load_any(advanced(<real*>rows[X], 2 * at, from_bf16), left, from_bf16))
        turn_neighbours(
            copy, copy, <real*>rows[COS] + at, <real*>rows[SIN] + at, min(left, LANES) // 2
        )
        store_any(advanced(<real*>rows[OUT], 2 * at, to_bf16), load(copy), left, to_bf16)
        at += LANES // 2


cdef void turn_rows(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef const Layout* out = call.layouts[OUT]
    cdef int inner = out.ndim - 2, axis, i
    cdef int64_t pairs = out.shape[inner + 1] // 2, rest = first
    cdef int64_t second = call.layouts[COS].shape[inner + 1] - pairs
    cdef bint from_bf16 = call.layouts[X].dtype == BFLOAT16, to_bf16 = out.dtype == BFLOAT16
    cdef bint interleaved = call.settings.rotate.interleaved
    cdef int64_t index[MAX_RANK]
    cdef int64_t steps[MAX_RANK][4]  # in bytes, when this axis goes up and those inside start again
    cdef int64_t back, size
    cdef char* rows[4]
    for axis in range(inner, -1, -1):
        index[axis], rest = rest % out.shape[axis], rest // out.shape[axis]
    for i in range(4):
        rows[i], back, size = call.data[i], 0, item_size(call.layouts[i].dtype)
        for axis in range(inner, -1, -1):
            rows[i] += index[axis] * call.layouts[i].strides[axis] * size
            steps[axis][i] = call.layouts[i].strides[axis] * size - back
            back += (out.shape[axis] - 1) * call.layouts[i].strides[axis] * size
    while True:
        if not (interleaved or from_bf16 or to_bf16):
            turn_halves(rows, pairs, second, False, False)
        elif not interleaved:
            turn_halves(rows, pairs, second, from_bf16, to_bf16)
        elif from_bf16 or to_bf16:
            turn_widened_neighbours(rows, pairs, from_bf16, to_bf16)
        else:
            turn_neighbours(
                <real*>rows[OUT], <real*>rows[X], <real*>rows[COS], <real*>rows[SIN], pairs
            )
        first, axis = first + 1, inner
        if first == end:
            return
        while index[axis] == out.shape[axis] - 1:
            index[axis] = 0
            axis -= 1
        index[axis] += 1
        for i in range(4):
            rows[i] += steps[axis][i]


cdef int rotate(Call* call) noexcept nogil:
    cdef const Layout* out = call.layouts[OUT]
    count_path("rotary: neighbours" if call.settings.rotate.interleaved else "rotary: halves")
    if call.layouts[COS].shape[out.ndim - 1] == out.shape[out.ndim - 1]:
        count_path("rotary: a column for each feature")
    for_shares(call, turn_rows, out.size // out.shape[out.ndim - 1], 2 * out.size)
    return 0


KERNELS = {"rotate": <size_t>rotate}
