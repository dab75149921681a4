"""The gradient of a gate that scales each channel of each image, as in squeeze-and-excite."""
from libc.stdint cimport int64_t

from ..._call cimport Call, share_start
from ...system.debug cimport count_path
from ..sharing cimport for_shares
from ..simd.vectors cimport *

include "../norm/mixed_dtypes.pxi"
include "../norm/channel_walk.pxi"

# The operands: two of (pixels of all images, channels, 1), and (images, pieces, channels).
cdef enum:
    A, B, OUT


cdef inline void sum_products(
    const Call* call, Strip* strip, int64_t lanes, double* sums
) noexcept nogil:
    cdef Place a = start_of(call, A, strip.narrow), b = start_of(call, B, strip.narrow)
    cdef vec total = splat(0)
    while strip.at < strip.end:
        total = fma(read_ahead(a, strip, lanes), read_ahead(b, strip, lanes), total)
        advance(strip)
    add_strip(sums, total, strip, lanes)


cdef void sum_pieces(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef const int64_t* shape = call.layouts[OUT].shape
    cdef int64_t pixels = call.layouts[A].shape[0] // shape[0], pieces = shape[1], unit, start, i
    cdef double* sums = <double*>scratch
    for unit in range(first, end):
        for i in range(shape[2]):
            sums[i] = 0
        start = unit // pieces * pixels
        part = whole_runs(
            call, start + share_start(pixels, pieces, unit % pieces),
            start + share_start(pixels, pieces, unit % pieces + 1),
        )
        walk(call, sum_products, part, 1, sums)
        for i in range(shape[2]):
            (<real*>call.data[OUT])[unit * shape[2] + i] = <real>sums[i]


cdef int gate_grad(Call* call) noexcept nogil:
    """The sums of A * B over each piece of each image. They are collected in scratch space."""
    cdef const int64_t* shape = call.layouts[OUT].shape
    count_path("gate's gradient: in pieces" if shape[1] > 1 else "gate's gradient: whole images")
    for_shares(call, sum_pieces, shape[0] * shape[1], 2 * call.layouts[A].size)
    return 0


KERNELS = {"gate_grad": <size_t>gate_grad}
