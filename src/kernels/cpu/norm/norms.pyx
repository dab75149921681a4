"""Layer and RMS normalisation, forward and backward."""
from libc.stdint cimport int64_t

from ..._call cimport Call, share_start
from ...system.debug cimport count_path
from ..sharing cimport for_shares
from ..simd.vectors cimport *

include "../simd/matrices.pxi"
include "exact_variance.pxi"

cdef enum:
    ROWS = 4
    RUN = 1024  # elements between two additions in double

# Its elements are standardised by (x - mean) * scale.
cdef struct Row:
    const real* x
    double mean
    double scale
    double slope  # one over the standard deviation of the input's row
    bint trusted


cdef inline double row_sum(const real* x, int64_t count, real center, bint squares) noexcept nogil:
    cdef vec zero = splat(0), middle = splat(center), low, high, a, b
    cdef int64_t at = 0, end
    cdef double total = 0
    while at < count:
        low, high, end = zero, zero, min(at + RUN, count)
        while at + 2 * LANES <= end:
            a, b = load(x + at) - middle, load(x + at + LANES) - middle
            low = fma(a, a, low) if squares else low + a
            high = fma(b, b, high) if squares else high + b
            at += 2 * LANES
        while at < end:
            a = keep_some(load_some(x + at, end - at) - middle, zero, end - at)
            low = fma(a, a, low) if squares else low + a
            at += LANES
        total += sum_lanes(low + high)
    return total


cdef inline const real* row_of(const Call* call, int operand, int64_t row) noexcept nogil:
    return <real*>call.data[operand] + row * call.layouts[operand].strides[0]


cdef void standardize_carefully(const Call* call, Row* row, real* out) noexcept nogil:
    """Leave the standardised elements in `out`, and point the row at them."""
    cdef Scaling scaling
    cdef Axes axes
    cdef int64_t count = call.layouts[0].shape[1], i
    gather_axes(&axes, call.layouts[0], 2, False)
    if find_scaling(
        &scaling, row.x, &axes, call.settings.normalize.centered, count, call.settings.normalize.eps
    ):
        for i in range(count):
            out[i] = (
                (row.x[i] * scaling.zoom - scaling.center - scaling.residual) / scaling.deviation
            )
        row[0] = Row(out, 0, 1, scaling.zoom / scaling.deviation, True)


cdef inline Row row_at(
    const Call* call, int operand, Row* batch, int64_t row, int64_t first, int64_t end
) noexcept nogil:
    """The next row. Moments are found for a few rows at a time, which overlaps their waits."""
    cdef int64_t count = call.layouts[operand].shape[1], i
    cdef int64_t size = ROWS if count <= RUN else 1, place = (row - first) & (size - 1)
    cdef int64_t rows = 0 if place else min(size, end - row)
    cdef double share = 1.0 / count if rows else 0, variance
    for i in range(rows):
        x = row_of(call, operand, row + i)
        batch[i].x, batch[i].mean = x, 0
        if call.settings.normalize.centered:
            batch[i].mean = <real>(x[0] + row_sum(x, count, x[0], False) * share)
    for i in range(rows):
        batch[i].scale = row_sum(batch[i].x, count, batch[i].mean, True)
    for i in range(rows):
        variance = batch[i].scale * share + call.settings.normalize.eps
        batch[i].scale = batch[i].slope = 1 / sqrt(variance)
        batch[i].trusted = 1 / largest_trusted() < variance < largest_trusted() and (
            batch[i].mean * batch[i].mean < variance * off_center()
        )
    if not batch[place].trusted:
        count_path("normalize: careful row")
        standardize_carefully(call, batch + place, <real*>row_of(call, 0, row))
    return batch[place]


cdef void normalize_rows(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    cdef const real* weight = <real*>call.data[2]
    cdef const real* bias = <real*>call.data[3]
    cdef int64_t count = call.layouts[1].shape[1], row, at
    cdef Row batch[ROWS]
    cdef vec value, mean, scale
    for row in range(first, end):
        source = row_at(call, 1, batch, row, first, end)
        out, x, at = <real*>row_of(call, 0, row), source.x, 0
        mean, scale = splat(source.mean), splat(source.scale)
        while weight and bias and at + LANES <= count:
            value = (load(x + at) - mean) * scale
            store(out + at, value * load(weight + at) + load(bias + at))
            at += LANES
        while at < count:
            value = (load_some(x + at, count - at) - mean) * scale
            if weight:
                value *= load_some(weight + at, count - at)
            if bias:
                value += load_some(bias + at, count - at)
            store_some(out + at, value, count - at)
            at += LANES


cdef int normalize(Call* call) noexcept nogil:
    """Operands, with dense rows: out, x, and a weight and a bias that may be absent."""
    if call.layouts[1].size:
        count_path("normalize: long rows" if call.layouts[1].shape[1] > RUN else "normalize: rows")
        for_shares(call, normalize_rows, call.layouts[1].shape[0], 4 * call.layouts[1].size)
    return 0


cdef inline void add_to(real* place, vec value, int64_t count) noexcept nogil:
    store_some(place, load_some(place, count) + value, count)


cdef inline void pull_row_back(
    const Call* call, int64_t row, Row source, real* sums
) noexcept nogil:
    cdef const real* weight = <real*>call.data[4]
    cdef int64_t count = call.layouts[3].shape[1], at = 0, end, left
    out, g, x = <real*>row_of(call, 0, row), row_of(call, 2, row), source.x
    cdef vec mean = splat(source.mean), scale = splat(source.scale), unit, up, unweighted, aligned
    cdef double unweighted_total = 0, aligned_total = 0
    while at < count:
        unweighted, aligned, end = splat(0), splat(0), min(at + RUN, count)
        while at < end:
            left = end - at
            unit = keep_some((load_some(x + at, left) - mean) * scale, splat(0), left)
            up = load_some(g + at, left)
            add_to(sums + at, up * unit, left)
            add_to(sums + count + at, up, left)
            if weight:
                up *= load_some(weight + at, left)
            unweighted += up
            aligned = fma(up, unit, aligned)
            at += LANES
        unweighted_total += sum_lanes(unweighted)
        aligned_total += sum_lanes(aligned)
    unweighted = splat(unweighted_total / count if call.settings.normalize.centered else 0)
    aligned, at = splat(-aligned_total / count), 0
    while at < count:
        left = count - at
        up = load_some(g + at, left)
        if weight:
            up *= load_some(weight + at, left)
        unit = (load_some(x + at, left) - mean) * scale
        store_some(out + at, fma(unit, aligned, up - unweighted) * splat(source.slope), left)
        at += LANES


cdef inline real* cleared_sums(const Call* call, int operand, int64_t chunk) noexcept nogil:
    cdef int64_t size = 2 * call.layouts[operand].shape[2], i
    cdef real* sums = <real*>call.data[operand] + chunk * size
    for i in range(size):
        sums[i] = 0
    return sums


cdef void pull_chunks_back(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    cdef int64_t rows = call.layouts[3].shape[0], chunks = call.layouts[1].shape[0], chunk, row
    cdef Row batch[ROWS]
    for chunk in range(first, end):
        sums = cleared_sums(call, 1, chunk)
        start, stop = share_start(rows, chunks, chunk), share_start(rows, chunks, chunk + 1)
        for row in range(start, stop):
            pull_row_back(call, row, row_at(call, 3, batch, row, start, stop), sums)


cdef int normalize_grad(Call* call) noexcept nogil:
    """Operands: x's gradient, the weight's and the bias's as (chunks, 2, count), g, x, weight."""
    if call.layouts[1].size:
        if call.layouts[3].shape[1] > RUN:
            count_path("normalize: long rows backward")
        if call.layouts[1].shape[0] > 1:
            count_path("normalize: parameter sums in chunks")
        for_shares(call, pull_chunks_back, call.layouts[1].shape[0], 8 * call.layouts[3].size)
    return 0


KERNELS = {
    "normalize": <size_t>normalize,
    "normalize_grad": <size_t>normalize_grad,
}
