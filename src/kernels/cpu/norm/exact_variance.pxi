# The slow, safe way to a mean and a variance, for when the quick way cannot be trusted.
# Needs simd/matrices.pxi.
from libc.math cimport frexp, isfinite, ldexp, sqrt

from ...system.debug cimport count_path

include "../reduce/axes.pxi"
include "mixed_dtypes.pxi"

cdef enum:
    SCAN_RUN = 1024  # elements between two additions in double

# An element's distance from the mean is (x * zoom - center - residual) / zoom.
cdef struct Scaling:
    real zoom  # a power of two that brings the elements near 1
    real center  # the zoomed mean
    real residual  # the rounding error of the center
    double variance  # of the zoomed elements
    double deviation  # the root of that and the zoomed epsilon

cdef struct Scan:
    double largest
    double total
    double squares


cdef inline double largest_trusted() noexcept nogil:
    """Between this variance and its inverse, no square that matters overflows or underflows."""
    return 2.0 ** 80 if BITS == 32 else 2.0 ** 800


cdef inline double off_center() noexcept nogil:
    """Where the squared mean is this many variances, its rounding shows in the results."""
    return 65536


cdef Scan scan(Place x, const Axes* axes, real zoom, real center, real* tile) noexcept nogil:
    """The largest magnitude, the sum and the sum of squares of `x * zoom - center`."""
    cdef int last = axes.count - 1
    cdef int64_t length = axes.shape[last], step = axes.steps[last], done = 0, count, at, unused
    cdef Scan found = Scan(0, 0, 0)
    cdef vec zero = splat(0), largest = zero, total, squares, value
    cdef const real* run
    cdef Matrix line
    while done < axes.size:
        run = moved(x, locate(axes, axes.count, done, &unused)).data
        count = min(length - done % length, SCAN_RUN)
        if BITS == 32 and x.bf16:
            line = Matrix(<real*>run, 0, step, True)
            widen_block(tile, 0, &line, 1, count)
            run = tile
        elif step != 1:
            copy_line(tile, run, step, count)
            run = tile
        total, squares, at = zero, zero, 0
        while at < count:
            value = load_some(run + at, count - at) * splat(zoom) - splat(center)
            value = keep_some(value, zero, count - at)
            largest = larger(vabs(value), largest)
            total += value
            squares = fma(value, value, squares)
            at += LANES
        found.total += sum_lanes(total)
        found.squares += sum_lanes(squares)
        done += count
    found.largest = max_lanes(largest)
    return found


cdef bint find_scaling(
    Scaling* scaling, Place x, const Axes* axes, bint centered, double divisor, double eps
) noexcept nogil:
    """False if the elements are all zero or not all finite, where the quick way is right."""
    cdef real tile[SCAN_RUN]
    cdef Scan found = scan(x, axes, 1, 0, tile)
    cdef int exponent, limit = 126 if BITS == 32 else 1022
    if found.largest == 0 or not isfinite(found.largest) or found.squares != found.squares:
        count_path("rescaling: all zero, or not finite")
        return False
    frexp(max(found.largest, sqrt(eps)), &exponent)
    cdef real zoom = ldexp(1, -max(min(exponent, limit), -limit)), center = 0
    cdef double residual = 0, squares
    found = scan(x, axes, zoom, 0, tile)
    if centered:
        for _ in range(2):  # the second round mends the rounding of the first sum
            center += found.total / axes.size
            found = scan(x, axes, zoom, center, tile)
        residual = found.total / axes.size
    squares = max(found.squares - residual * found.total, 0.0)
    if squares == 0:  # only epsilon is left, so it must not underflow
        count_path("rescaling: equal elements")
        center, residual, zoom = center / zoom, residual / zoom, 1
    if axes.size > SCAN_RUN:
        count_path("rescaling: in runs")
    scaling.zoom, scaling.center, scaling.residual = zoom, center, residual
    scaling.variance = squares / divisor
    scaling.deviation = sqrt(scaling.variance + eps * zoom * zoom)
    return True
