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

# The operands of the forward kernel, and of the backward one.
cdef enum:
    OUT, X, WEIGHT, BIAS

cdef enum:
    BY_X, SUMS, G, SEEN_X, SEEN_WEIGHT, ADDEND

# Its elements are standardised by (x * zoom - mean - residual) * scale.
cdef struct Row:
    double mean
    double scale
    double slope  # one over the standard deviation of the input's row
    real zoom, residual
    bint trusted  # if so the zoom is 1 and the residual 0


cdef inline double row_sum(Place x, int64_t count, real center, bint squares) noexcept nogil:
    cdef vec zero = splat(0), middle = splat(center), low, high, a, b
    cdef int64_t at = 0, end
    cdef double total = 0
    while at < count:
        low, high, end = zero, zero, min(at + RUN, count)
        while at + 2 * LANES <= end:
            a, b = load_at(x, at, LANES) - middle, load_at(x, at + LANES, LANES) - middle
            low = fma(a, a, low) if squares else low + a
            high = fma(b, b, high) if squares else high + b
            at += 2 * LANES
        while at < end:
            a = keep_some(load_at(x, at, end - at) - middle, zero, end - at)
            low = fma(a, a, low) if squares else low + a
            at += LANES
        total += sum_lanes(low + high)
    return total


cdef inline Place row_of(const Call* call, int operand, int64_t row, int narrow) noexcept nogil:
    return moved(start_of(call, operand, narrow), row * call.layouts[operand].strides[0])


cdef void measure_carefully(const Call* call, Row* row, Place x) noexcept nogil:
    cdef Scaling found
    cdef Axes axes
    cdef double largest = 2.0 ** 127 if BITS == 32 else 2.0 ** 1023
    count_path("normalize: careful row")
    gather_axes(&axes, call.layouts[OUT], 2, False)
    row.zoom, row.residual = 1, 0
    if find_scaling(
        &found, x, &axes, call.settings.normalize.centered, axes.size, call.settings.normalize.eps
    ):
        row.zoom, row.mean, row.residual = found.zoom, found.center, found.residual
        row.scale, row.slope = 1 / found.deviation, found.zoom / found.deviation
        if found.deviation > 0:  # equal elements give zeros, however small epsilon is
            row.scale = min(row.scale, largest)


cdef inline const Row* row_at(
    const Call* call, int operand, Row* batch, int64_t row, int64_t first, int64_t end, int narrow
) noexcept nogil:
    """The next row. Moments are found for a few rows at a time, which overlaps their waits."""
    cdef int64_t count = call.layouts[operand].shape[1], i
    cdef int64_t size = ROWS if count <= RUN else 1, place = (row - first) & (size - 1)
    cdef int64_t rows = 0 if place else min(size, end - row)
    cdef double share = 1.0 / count if rows else 0, variance
    cdef real pivot
    for i in range(rows):
        x, batch[i].mean = row_of(call, operand, row + i, narrow), 0
        if call.settings.normalize.centered:
            pivot = element_at(x, 0)
            batch[i].mean = <real>(pivot + row_sum(x, count, pivot, False) * share)
    for i in range(rows):
        batch[i].scale = row_sum(row_of(call, operand, row + i, narrow), count, batch[i].mean, True)
    for i in range(rows):
        variance = batch[i].scale * share + call.settings.normalize.eps
        batch[i].scale = batch[i].slope = 1 / sqrt(variance)
        batch[i].trusted = 1 / largest_trusted() < variance < largest_trusted() and (
            batch[i].mean * batch[i].mean < variance * off_center()
        )
    if not batch[place].trusted:
        measure_carefully(call, batch + place, row_of(call, operand, row, narrow))
    return batch + place


# A Row in every lane.
cdef struct Standard:
    vec zoom, mean, residual, scale
    bint trusted


cdef inline Standard standard_of(const Row* row, bint trusted) noexcept nogil:
    cdef Standard s
    s.mean, s.scale, s.trusted = splat(row.mean), splat(row.scale), trusted
    s.zoom, s.residual = splat(1 if trusted else row.zoom), splat(0 if trusted else row.residual)
    return s


cdef inline vec unit_at(Place x, int64_t at, int64_t count, const Standard* s) noexcept nogil:
    if s.trusted:
        return (load_at(x, at, count) - s.mean) * s.scale
    return (load_at(x, at, count) * s.zoom - s.mean - s.residual) * s.scale


cdef inline void normalize_row(
    const Call* call, int64_t row, const Row* source, bint trusted, int narrow
) noexcept nogil:
    cdef const real* weight = <real*>call.data[WEIGHT]
    cdef const real* bias = <real*>call.data[BIAS]
    cdef int64_t count = call.layouts[X].shape[1], at = 0
    cdef Place out = row_of(call, OUT, row, narrow), x = row_of(call, X, row, narrow)
    cdef Standard standard = standard_of(source, trusted)
    cdef vec value
    while trusted and weight and at + LANES <= count:
        value = unit_at(x, at, LANES, &standard)
        value = fma(value, load(weight + at), load(bias + at) if bias else splat(-0.0))
        store_at(out, at, value, LANES)
        at += LANES
    while at < count:
        value = unit_at(x, at, count - at, &standard)
        if weight:
            value *= load_some(weight + at, count - at)
        if bias:
            value += load_some(bias + at, count - at)
        store_at(out, at, value, count - at)
        at += LANES


cdef void normalize_careful_row(const Call* call, int64_t row, const Row* source) noexcept nogil:
    normalize_row(call, row, source, False, narrow_operands(call))


cdef inline void normalize_rows(
    const Call* call, int64_t first, int64_t end, int narrow
) noexcept nogil:
    cdef Row batch[ROWS]
    cdef int64_t row
    for row in range(first, end):
        source = row_at(call, X, batch, row, first, end, narrow)
        if source.trusted:
            normalize_row(call, row, source, True, narrow)
        else:
            normalize_careful_row(call, row, source)


cdef void forward_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int narrow = narrow_operands(call)
    if narrow:
        count_path("normalize: bfloat16")
    if BITS == 32 and narrow == 1 << OUT:  # as a transformer's, under autocast
        normalize_rows(call, first, end, 1 << OUT)
    elif narrow:
        normalize_rows(call, first, end, narrow)
    else:
        normalize_rows(call, first, end, 0)


cdef int normalize(Call* call) noexcept nogil:
    """The operands have dense rows. The weight and the bias may be absent, and are not bfloat16."""
    if call.layouts[X].size:
        count_path("normalize: long rows" if call.layouts[X].shape[1] > RUN else "normalize: rows")
        for_shares(call, forward_share, call.layouts[X].shape[0], 4 * call.layouts[X].size)
    return 0


cdef inline void add_to(real* place, vec value, int64_t count) noexcept nogil:
    store_some(place, load_some(place, count) + value, count)


# A row on its way back, with two sums over it of the gradient of its standardised elements.
cdef struct Pull:
    Place out, g, x, addend
    const real* weight
    Standard standard
    vec slope
    vec plain, aligned  # the second has them times those elements


cdef inline void sum_vector(
    Pull* p, real* by_weight, real* by_bias, int64_t at, int64_t left
) noexcept nogil:
    cdef vec unit = keep_some(unit_at(p.x, at, left, &p.standard), splat(0), left)
    cdef vec up = load_at(p.g, at, left)
    add_to(by_weight + at, up * unit, left)
    add_to(by_bias + at, up, left)
    if p.weight:
        up *= load_some(p.weight + at, left)
    p.plain, p.aligned = p.plain + up, fma(up, unit, p.aligned)


cdef inline void pull_vector_back(const Pull* p, int64_t at, int64_t left) noexcept nogil:
    cdef vec up = load_at(p.g, at, left)
    if p.weight:
        up *= load_some(p.weight + at, left)
    up = fma(unit_at(p.x, at, left, &p.standard), p.aligned, up - p.plain) * p.slope
    store_at(p.out, at, up + load_at(p.addend, at, left) if p.addend.data else up, left)


cdef inline void pull_row_back(
    const Call* call, int64_t row, const Row* source, real* sums, bint trusted, int narrow
) noexcept nogil:
    cdef int64_t count = call.layouts[SEEN_X].shape[1], at = 0, end
    cdef double plain = 0, aligned = 0
    cdef Pull p
    p.out, p.g = row_of(call, BY_X, row, narrow), row_of(call, G, row, narrow)
    p.x, p.addend = row_of(call, SEEN_X, row, narrow), start_of(call, ADDEND, narrow)
    if p.addend.data:
        p.addend = row_of(call, ADDEND, row, narrow)
    p.weight, p.standard = <real*>call.data[SEEN_WEIGHT], standard_of(source, trusted)
    while at < count:
        p.plain, p.aligned, end = splat(0), splat(0), min(at + RUN, count)
        while at + LANES <= end:
            sum_vector(&p, sums, sums + count, at, LANES)
            at += LANES
        if at < end:
            sum_vector(&p, sums, sums + count, at, end - at)
            at = end
        plain += sum_lanes(p.plain)
        aligned += sum_lanes(p.aligned)
    p.plain = splat(plain / count if call.settings.normalize.centered else 0)
    p.aligned, p.slope, at = splat(-aligned / count), splat(source.slope), 0
    while at + LANES <= count:
        pull_vector_back(&p, at, LANES)
        at += LANES
    if at < count:
        pull_vector_back(&p, at, count - at)


cdef void pull_careful_row_back(
    const Call* call, int64_t row, const Row* source, real* sums
) noexcept nogil:
    pull_row_back(call, row, source, sums, False, narrow_operands(call))


cdef inline void pull_chunks_back(
    const Call* call, int64_t first, int64_t end, int narrow
) noexcept nogil:
    cdef int64_t rows = call.layouts[SEEN_X].shape[0], chunks = call.layouts[SUMS].shape[0]
    cdef int64_t size = 2 * call.layouts[SUMS].shape[2], chunk, row, i
    cdef Row batch[ROWS]
    for chunk in range(first, end):
        sums = <real*>call.data[SUMS] + chunk * size
        for i in range(size):
            sums[i] = 0
        start, stop = share_start(rows, chunks, chunk), share_start(rows, chunks, chunk + 1)
        for row in range(start, stop):
            source = row_at(call, SEEN_X, batch, row, start, stop, narrow)
            if source.trusted:
                pull_row_back(call, row, source, sums, True, narrow)
            else:
                pull_careful_row_back(call, row, source, sums)


cdef void backward_share(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    cdef int narrow = narrow_operands(call)
    if narrow:
        count_path("normalize: bfloat16 backward")
    if BITS == 32 and narrow == 1 << G:
        pull_chunks_back(call, first, end, 1 << G)
    elif narrow:
        pull_chunks_back(call, first, end, narrow)
    else:
        pull_chunks_back(call, first, end, 0)


cdef int normalize_grad(Call* call) noexcept nogil:
    """BY_X, which may be ADDEND, is that plus x's gradient.

    SUMS holds the weight's and the bias's gradients, as (chunks, 2, count).
    """
    cdef int64_t chunks = call.layouts[SUMS].shape[0]
    if call.layouts[SUMS].size:
        if call.layouts[SEEN_X].shape[1] > RUN:
            count_path("normalize: long rows backward")
        if chunks > 1:
            count_path("normalize: parameter sums in chunks")
        if call.data[ADDEND]:
            count_path("normalize: gradient with an addend")
        for_shares(call, backward_share, chunks, 8 * call.layouts[SEEN_X].size)
    return 0


KERNELS = {
    "normalize": <size_t>normalize,
    "normalize_grad": <size_t>normalize_grad,
}
