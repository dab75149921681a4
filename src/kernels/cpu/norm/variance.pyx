"""The last step of a variance, a standard deviation or a norm.

A quick reduction has found the mean and the variance. Those that may have overflowed, underflowed
or drowned in the mean's rounding are found again here.
"""
from ..._call cimport Call
from ...system.debug cimport count_path
from ..sharing cimport for_shares
from ..simd.vectors cimport *

include "../simd/matrices.pxi"
include "exact_variance.pxi"

# The operands. All but X are row-major, with an element for each result.
cdef enum:
    OUT = 0
    SCALINGS = 1  # absent, or four such rows: the zooms, centers, residuals and deviations
    X = 2
    VARIANCES = 3
    MEANS = 4  # absent for a norm


cdef inline vec read(const Call* call, int operand, int64_t at, int64_t left) noexcept nogil:
    return load_some(<real*>call.data[operand] + at, left) if call.data[operand] else splat(0)


cdef inline mask doubtful(const Call* call, int64_t at, int64_t left) noexcept nogil:
    cdef vec variance = read(call, VARIANCES, at, left) + splat(call.settings.finish.eps)
    cdef vec mean = read(call, MEANS, at, left)
    variance = keep_some(variance, splat(1), left)
    return ~(
        less(splat(1 / largest_trusted()), variance) & less(variance, splat(largest_trusted()))
        & less(mean * mean, variance * splat(off_center()))
    )


cdef inline void write_scalings(
    const Call* call, int64_t at, int64_t left, vec zoom, vec center, vec residual, vec deviation
) noexcept nogil:
    cdef real* place = <real*>call.data[SCALINGS] + at
    cdef int64_t size = call.layouts[OUT].size
    store_some(place, zoom, left)
    store_some(place + size, center, left)
    store_some(place + 2 * size, residual, left)
    store_some(place + 3 * size, deviation, left)


cdef bint recenter(
    Scaling* scaling, const real* x, const Axes* axes, real mean, double divisor, double eps
) noexcept nogil:
    """Correct for the mean's rounding error in one pass. False if more than that is wrong."""
    cdef real tile[SCAN_RUN]
    cdef Scan found = scan(Place(<real*>x, False), axes, 1, mean, tile)
    cdef double residual = found.total / axes.size, excess = residual * found.total
    cdef double variance = (found.squares - excess) / divisor
    if not (4 * excess < found.squares and 1 / largest_trusted() < variance < largest_trusted()):
        return False
    count_path("spread: recentred")
    scaling[0] = Scaling(1, mean, residual, variance, sqrt(variance + eps))
    return True


cdef void redo(const Call* call, const Axes* reduced, int64_t at) noexcept nogil:
    cdef const Layout* layout = call.layouts[X]
    cdef const real* x = <real*>call.data[X]
    cdef const real* means = <real*>call.data[MEANS]
    cdef double divisor = call.settings.finish.divisor, eps = call.settings.finish.eps
    cdef int64_t rest = at
    cdef Scaling scaling
    cdef int axis
    for axis in range(layout.ndim - 1, -1, -1):
        if not call.settings.finish.axes >> axis & 1:
            x += rest % layout.shape[axis] * layout.strides[axis]
            rest //= layout.shape[axis]
    if not (means and recenter(&scaling, x, reduced, means[at], divisor, eps)):
        count_path("spread: careful")
        if not find_scaling(&scaling, Place(<real*>x, False), reduced, means != NULL, divisor, eps):
            return
    (<real*>call.data[OUT])[at] = (
        sqrt(scaling.variance) if call.settings.finish.takes_root
        else scaling.variance / scaling.zoom
    ) / scaling.zoom
    if call.data[SCALINGS]:
        write_scalings(
            call, at, 1, splat(scaling.zoom), splat(scaling.center), splat(scaling.residual),
            splat(scaling.deviation),
        )


cdef void finish_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int64_t at = first, left, i
    cdef real doubts[LANES]
    cdef vec variance
    cdef Axes reduced
    gather_axes(&reduced, call.layouts[X], call.settings.finish.axes, False)
    while at < end:
        left = end - at
        variance = read(call, VARIANCES, at, left)
        store_some(
            <real*>call.data[OUT] + at,
            vsqrt(variance) if call.settings.finish.takes_root else variance, left,
        )
        if call.data[SCALINGS]:
            write_scalings(
                call, at, left, splat(1), read(call, MEANS, at, left), splat(0),
                vsqrt(variance + splat(call.settings.finish.eps)),
            )
        if any_lane(doubtful(call, at, left)):
            store(doubts, select(doubtful(call, at, left), splat(1), splat(0)))
            for i in range(min(left, LANES)):
                if doubts[i]:
                    redo(call, &reduced, at + i)
        at += LANES


cdef int finish(Call* call) noexcept nogil:
    cdef int64_t size = call.layouts[OUT].size, at = 0
    while at < size and not any_lane(doubtful(call, at, size - at)):
        at += LANES
    for_shares(call, finish_share, size, 2 * size + (call.layouts[X].size if at < size else 0))
    return 0


KERNELS = {"finish": <size_t>finish}
