"""Resizing channels-last images. Each output pixel is a weighted sum of a patch of the input.

For each axis, a table has the first input and the count of them that each output takes, and
another has their weights. The gradient is the same kernel, on the transposed tables.
"""
from libc.stdint cimport int64_t

from ..._call cimport Call
from ..sharing cimport for_shares
from ..simd.vectors cimport *

cdef enum:
    OUT = 0
    X = 1
    DOWN = 2  # its spans, and then its weights
    ACROSS = 4

cdef struct Taps:
    int64_t first, count
    const real* weights


cdef inline Taps taps_of(const Call* call, int operand, int64_t place) noexcept nogil:
    cdef const int64_t* span = <int64_t*>call.data[operand] + 2 * place
    cdef int64_t width = call.layouts[operand + 1].shape[1]
    return Taps(span[0], span[1], <real*>call.data[operand + 1] + width * place)


cdef inline void mix(
    real* out, const real* x, Taps down, Taps across, int64_t line_step, int64_t pixel_step,
    int64_t lanes, int vectors,
) noexcept nogil:
    """Some vectors of one pixel's channels. `x` is at the first pixel of its patch."""
    cdef vec sums[4]
    cdef vec weight
    cdef int64_t i, j
    cdef int v
    for v in range(vectors):
        sums[v] = splat(0)
    for i in range(down.count):
        for j in range(across.count):
            weight = splat(down.weights[i] * across.weights[j])
            source = x + i * line_step + j * pixel_step
            for v in range(vectors):
                sums[v] = fma(weight, load_some(source + v * LANES, lanes), sums[v])
    for v in range(vectors):
        store_some(out + v * LANES, sums[v], lanes)


cdef void resample_lines(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    cdef const int64_t* shape = call.layouts[OUT].shape
    cdef const int64_t* steps = call.layouts[X].strides
    cdef int64_t channels = shape[3], line, column, at
    cdef real* out = <real*>call.data[OUT] + first * shape[2] * channels
    cdef Taps down, across
    for line in range(first, end):
        down = taps_of(call, DOWN, line % shape[1])
        lines = <real*>call.data[X] + line // shape[1] * steps[0] + down.first * steps[1]
        for column in range(shape[2]):
            across, at = taps_of(call, ACROSS, column), 0
            x = lines + across.first * steps[2]
            while at + 4 * LANES <= channels:
                mix(out + at, x + at, down, across, steps[1], steps[2], LANES, 4)
                at += 4 * LANES
            while at < channels:
                mix(out + at, x + at, down, across, steps[1], steps[2], channels - at, 1)
                at += LANES
            out += channels


cdef int resample(Call* call) noexcept nogil:
    """OUT is row-major, and X has dense channels."""
    cdef const int64_t* shape = call.layouts[OUT].shape
    cdef int64_t work = 2 * (call.layouts[OUT].size + call.layouts[X].size)
    for_shares(call, resample_lines, shape[0] * shape[1], work)
    return 0


KERNELS = {"resample": <size_t>resample}
