"""Batch normalisation, with the sum and the activation that follow it, forward and backward."""
from libc.stdint cimport int64_t

from ..._call cimport Call, Layout, share_start
from ...system.debug cimport count_path
from ..sharing cimport Share, for_shares
from ..simd.vectors cimport *

include "../simd/matrices.pxi"
include "exact_variance.pxi"
include "channel_walk.pxi"
include "channel_sums.pxi"
include "../simd/vector_math.pxi"
include "../elementwise/hand_written.pxi"
include "generated_vectors.pxi"

# The operands of all these kernels, as in `launchers/batch_norm.pyx`, which describes them.
cdef enum:
    X, OUT, MEAN, VARIANCE, SCALING, WEIGHT, BIAS, TABLE, ADDEND
    G, BY_WEIGHT, BY_BIAS, PARTIAL, RECTIFIED, GATE, OFFSET

# The rows of SCALING.
cdef enum:
    ZOOM, CENTER, RESIDUAL, DEVIATION

# The rows of TABLE, after ZOOM and CENTER. A pass gives (x * zoom - center) * slope + shift, and
# the input's gradient has g * gain as well.
cdef enum:
    SLOPE = 2
    SHIFT = 3
    GAIN = 4

cdef enum:
    NO_ACTIVATION, RELU, SILU, RELU6, HARDSWISH

cdef enum:
    SAMPLES = 16  # elements of a channel, whose mean is the pivot of its sums
    # Where the pivot is further from the mean than two deviations, a variance would lose more
    # than two bits. The mean of so many normal samples is that far off once in 10**15 times.
    FARTHEST_PIVOT = 4  # in variances
    ABREAST = 3  # vectors that go through silu side by side, which beat 1, 2 and 4 on Zen 5


cdef inline real* row(const Call* call, int operand, int number) noexcept nogil:
    return <real*>call.data[operand] + number * call.layouts[X].shape[1]


cdef inline int64_t values_per_channel(const Call* call) noexcept nogil:
    return call.layouts[X].shape[0] * call.layouts[X].shape[2]


cdef inline void for_channels(const Call* call, Share share, int64_t cost) noexcept nogil:
    cdef int64_t channels = call.layouts[X].shape[1]
    for_shares(call, share, channels, channels * cost // 4)


cdef inline void count_paths(const Call* call) noexcept nogil:
    cdef int64_t inner = call.layouts[X].shape[2]
    count_path(
        "batch norm: channels last" if inner == 1
        else "batch norm: planes in runs" if inner > LONGEST_STRIP * LANES else "batch norm: planes"
    )
    if call.layouts[PARTIAL].shape[0] > 1:
        count_path("batch norm: sums in chunks")


# The moments, in one pass: the sums of the distances from a pivot, and of their squares.

cdef inline void choose_pivots(
    const Call* call, int64_t first, int64_t end, int narrow
) noexcept nogil:
    cdef const int64_t* shape = call.layouts[X].shape
    cdef Place x = start_of(call, X, narrow)
    cdef real* pivots = row(call, SCALING, CENTER)
    cdef int64_t count = values_per_channel(call), samples = min(count, SAMPLES), inner = shape[2]
    cdef int64_t sample, place, i
    for i in range(first, end):
        pivots[i] = 0
    for sample in range(1, samples):
        # One from each stretch, at different places in them, so not the same pixel of each image.
        place = share_start(count, samples, sample) + sample * 7919 % (count // samples)
        place = place // inner * shape[1] * inner + place % inner
        for i in range(first, end):
            pivots[i] += element_at(x, place + i * inner) - element_at(x, i * inner)
    for i in range(first, end):
        pivots[i] = element_at(x, i * inner) + pivots[i] / samples  # exact for equal samples
        if not isfinite(pivots[i]):
            pivots[i] = 0


cdef void pivots_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    if narrow_operands(call):
        choose_pivots(call, first, end, 1 << X)
    else:
        choose_pivots(call, first, end, 0)


cdef inline void sum_distances(
    const Call* call, Strip* strip, int64_t lanes, double* sums
) noexcept nogil:
    cdef Place x = start_of(call, X, strip.narrow)
    cdef vec pivot = for_strip(row(call, SCALING, CENTER), strip, lanes), distance
    cdef vec total = splat(0), squares = total
    while strip.at < strip.end:
        distance = read_ahead(x, strip, lanes) - pivot
        total, squares = total + distance, fma(distance, distance, squares)
        advance(strip)
    add_strip(sums, total, strip, lanes)
    add_strip(sums + call.layouts[X].shape[1], squares, strip, lanes)


cdef void moments_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    sum_chunks(call, sum_distances, first, end, 1)


cdef void redo_carefully(const Call* call, int64_t channel, Scaling* scaling) noexcept nogil:
    cdef Axes axes
    count_path("batch norm: careful channel")
    gather_axes(&axes, call.layouts[X], 0b101, False)
    x = moved(start_of(call, X, narrow_operands(call)), channel * call.layouts[X].shape[2])
    find_scaling(scaling, x, &axes, True, axes.size, call.settings.channel_moments.eps)


cdef void finish_moments(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    cdef const double* sums = join_chunks(call, first, end)
    cdef const double* squares = sums + call.layouts[X].shape[1]
    cdef double eps = call.settings.channel_moments.eps, share = 1.0 / values_per_channel(call)
    cdef double pivot, offset
    cdef Scaling found
    cdef int64_t i
    for i in range(first, end):
        pivot, offset = row(call, SCALING, CENTER)[i], sums[i] * share
        found.zoom, found.center = 1, <real>(pivot + offset)
        found.residual = <real>(pivot - found.center + offset)
        found.variance = squares[i] * share - offset * offset
        found.deviation = sqrt(found.variance + eps)
        if not (
            1 / largest_trusted() < found.variance + eps < largest_trusted()
            and offset * offset <= FARTHEST_PIVOT * found.variance
        ):
            redo_carefully(call, i, &found)
        row(call, MEAN, 0)[i] = found.center / found.zoom
        row(call, VARIANCE, 0)[i] = <real>(found.variance / found.zoom / found.zoom)
        row(call, SCALING, ZOOM)[i], row(call, SCALING, CENTER)[i] = found.zoom, found.center
        row(call, SCALING, RESIDUAL)[i] = found.residual
        row(call, SCALING, DEVIATION)[i] = <real>found.deviation


cdef int channel_moments(Call* call) noexcept nogil:
    """Write MEAN, VARIANCE and SCALING. Each channel has at least one value."""
    cdef int64_t chunks = call.layouts[PARTIAL].shape[0]
    if call.layouts[X].size:
        count_paths(call)
        for_channels(call, pivots_share, SAMPLES)
        for_shares(call, moments_share, chunks * pieces_of_chunk(call), call.layouts[X].size)
        for_channels(call, finish_moments, chunks * JOIN_COST + SAMPLES)
    return 0


# The forward pass.

cdef inline vec some_or(
    const Call* call, int operand, int64_t at, int64_t left, double absent
) noexcept nogil:
    return load_some(row(call, operand, 0) + at, left) if call.data[operand] else splat(absent)


cdef inline void fill_table(
    const Call* call, int64_t at, int64_t end, bint backward
) noexcept nogil:
    cdef vec zoom, center, residual, deviation, slope, shift, gain, pull
    cdef int64_t left
    while at < end:
        left = end - at
        if call.data[SCALING]:
            zoom = load_some(row(call, SCALING, ZOOM) + at, left)
            center = load_some(row(call, SCALING, CENTER) + at, left)
            deviation = load_some(row(call, SCALING, DEVIATION) + at, left)
        else:
            zoom, center = splat(1), some_or(call, MEAN, at, left, 0)
            deviation = vsqrt(
                some_or(call, VARIANCE, at, left, 0) + splat(call.settings.batch_norm.eps)
            )
        if backward:
            gain = zoom / deviation * some_or(call, WEIGHT, at, left, 1)
            pull = gain * splat(-1.0 / values_per_channel(call))
            slope = some_or(call, BY_WEIGHT, at, left, 0) / deviation * pull
            shift = some_or(call, BY_BIAS, at, left, 0) * pull
            store_some(row(call, TABLE, GAIN) + at, gain, left)
        else:
            slope = some_or(call, WEIGHT, at, left, 1) / deviation
            shift = some_or(call, BIAS, at, left, 0)
        if call.data[SCALING]:
            residual = load_some(row(call, SCALING, RESIDUAL) + at, left)
            shift -= residual * slope
        store_some(row(call, TABLE, ZOOM) + at, zoom, left)
        store_some(row(call, TABLE, CENTER) + at, center, left)
        store_some(row(call, TABLE, SLOPE) + at, slope, left)
        store_some(row(call, TABLE, SHIFT) + at, shift, left)
        at += LANES


cdef void forward_table(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    fill_table(call, first, end, False)


# A strip's part of the table.
cdef struct Line:
    vec zoom, center, slope, shift


cdef inline Line line_for(const Call* call, const Strip* strip, int64_t lanes) noexcept nogil:
    cdef Line line
    line.zoom = for_strip(row(call, TABLE, ZOOM), strip, lanes)
    line.center = for_strip(row(call, TABLE, CENTER), strip, lanes)
    line.slope = for_strip(row(call, TABLE, SLOPE), strip, lanes)
    line.shift = for_strip(row(call, TABLE, SHIFT), strip, lanes)
    return line


cdef inline vec distance_at(
    Place x, const Line* line, const Strip* strip, int64_t lanes
) noexcept nogil:
    return fma(read_ahead(x, strip, lanes), line.zoom, -line.center)


cdef inline void silu_abreast(const Call* call, Strip* strip, const Line* line) noexcept nogil:
    """Do most of a strip of whole vectors."""
    cdef Place x = start_of(call, X, strip.narrow)
    cdef Place out = start_of(call, OUT, strip.narrow)
    cdef vec values[ABREAST]
    cdef int i
    while strip.at + (ABREAST - 1) * strip.step < strip.end:
        for i in range(ABREAST):
            values[i] = distance_at(x, line, strip, LANES)
            fetch_ahead(out, strip)
            advance(strip)
        for i in range(ABREAST):
            values[i] = silu_of(fma(values[i], line.slope, line.shift))
        for i in range(ABREAST):
            store_at(out, strip.at - (ABREAST - i) * strip.step, values[i], LANES)


cdef inline void normalize_strip(
    const Call* call, Strip* strip, int64_t lanes, double* unused
) noexcept nogil:
    cdef Place x = start_of(call, X, strip.narrow)
    cdef Place addend = start_of(call, ADDEND, strip.narrow)
    cdef Place out = start_of(call, OUT, strip.narrow)
    cdef int64_t activation = call.settings.batch_norm.activation
    cdef Line line = line_for(call, strip, lanes)
    cdef vec value
    if activation == SILU and lanes == LANES and not addend.data:
        silu_abreast(call, strip, &line)
    while strip.at < strip.end:
        value = fma(distance_at(x, &line, strip, lanes), line.slope, line.shift)
        if addend.data:
            value += read_ahead(addend, strip, lanes)
        if activation == RELU:
            value = relu_of(value)
        elif activation == SILU:
            value = silu_of(value)
        elif activation == RELU6:
            value = relu6_of(value)
        elif activation == HARDSWISH:
            value = hardswish_of(value)
        fetch_ahead(out, strip)
        store_at(out, strip.at, value, lanes)
        advance(strip)


cdef void forward_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    walk(call, normalize_strip, whole_runs(call, first, end), 1, NULL)


cdef int batch_norm(Call* call) noexcept nogil:
    """OUT is the activation of the normalised X plus ADDEND."""
    cdef int64_t activation = call.settings.batch_norm.activation
    if call.layouts[X].size:
        if activation != NO_ACTIVATION:
            count_path(
                "batch norm: relu" if activation == RELU
                else "batch norm: silu" if activation == SILU
                else "batch norm: relu6" if activation == RELU6
                else "batch norm: hardswish"
            )
        if call.data[ADDEND]:
            count_path("batch norm: addend")
        for_channels(call, forward_table, 4)
        for_shares(
            call, forward_share, run_count(call.layouts[X]),
            call.layouts[X].size * (6 if activation == SILU else 2),
        )
    return 0


# The backward pass.

cdef inline vec for_image(
    const Call* call, int operand, const Strip* strip, int64_t lanes, double absent
) noexcept nogil:
    if call.data[operand] == NULL:
        return splat(absent)
    cdef const real* values = <real*>call.data[operand]
    return for_strip(values + strip.image * call.layouts[X].shape[1], strip, lanes)


cdef inline void sum_gradients(
    const Call* call, Strip* strip, int64_t lanes, double* sums
) noexcept nogil:
    cdef Place x = start_of(call, X, strip.narrow)
    cdef Place g = start_of(call, G, strip.narrow)
    cdef Place rectified = start_of(call, RECTIFIED, strip.narrow)
    cdef Place out = start_of(call, OUT, strip.narrow)
    cdef int64_t activation = call.settings.batch_norm_sums.activation
    cdef Line line = line_for(call, strip, lanes)
    cdef vec gate = for_image(call, GATE, strip, lanes, 1)
    cdef vec offset = for_image(call, OFFSET, strip, lanes, -0.0)
    cdef vec aligned = splat(0), total = aligned, distance, up
    cdef vec distances[ABREAST]
    cdef vec ups[ABREAST]
    cdef bint abreast = activation == SILU and lanes == LANES and out.data and not rectified.data
    cdef int i
    while abreast and strip.at + (ABREAST - 1) * strip.step < strip.end:
        for i in range(ABREAST):
            distances[i] = distance_at(x, &line, strip, LANES)
            ups[i] = fma(read_ahead(g, strip, LANES), gate, offset)
            advance(strip)
        for i in range(ABREAST):
            ups[i] = silu_grad_of(ups[i], fma(distances[i], line.slope, line.shift))
        for i in range(ABREAST):
            store_at(out, strip.at - (ABREAST - i) * strip.step, ups[i], LANES)
            aligned, total = fma(ups[i], distances[i], aligned), total + ups[i]
    while strip.at < strip.end:
        distance = distance_at(x, &line, strip, lanes)
        up = read_ahead(g, strip, lanes)
        if out.data:
            up = fma(up, gate, offset)
            if rectified.data:
                up = relu_grad_of(up, read_ahead(rectified, strip, lanes))
            elif activation == RELU:
                up = relu_grad_of(up, fma(distance, line.slope, line.shift))
            elif activation == SILU:
                up = silu_grad_of(up, fma(distance, line.slope, line.shift))
            elif activation == RELU6:
                up = relu6_grad_of(up, fma(distance, line.slope, line.shift))
            elif activation == HARDSWISH:
                up = hardswish_grad_of(up, fma(distance, line.slope, line.shift))
            store_at(out, strip.at, up, lanes)
        aligned, total = fma(up, distance, aligned), total + up
        advance(strip)
    add_strip(sums, aligned, strip, lanes)
    add_strip(sums + call.layouts[X].shape[1], total, strip, lanes)


cdef void sums_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef const Layout* by_image = call.layouts[GATE if call.layouts[GATE] else OFFSET]
    sum_chunks(call, sum_gradients, first, end, by_image.shape[0] if by_image else 1)


cdef void finish_sums(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef const double* aligned = join_chunks(call, first, end)
    cdef const double* total = aligned + call.layouts[X].shape[1]
    cdef double by_weight
    cdef int64_t i
    for i in range(first, end):
        if call.data[SCALING]:
            by_weight = aligned[i] - row(call, SCALING, RESIDUAL)[i] * total[i]
            by_weight /= row(call, SCALING, DEVIATION)[i]
        else:
            by_weight = aligned[i] / sqrt(row(call, VARIANCE, 0)[i] + call.settings.batch_norm.eps)
        row(call, BY_WEIGHT, 0)[i], row(call, BY_BIAS, 0)[i] = <real>by_weight, <real>total[i]


cdef int batch_norm_sums(Call* call) noexcept nogil:
    """Write BY_WEIGHT and BY_BIAS, from G as the gradient of the normalised X.

    With OUT, that gradient is instead `G * GATE + OFFSET` taken back through the activation, and
    is written there. OUT may be G.
    """
    cdef int64_t chunks = call.layouts[PARTIAL].shape[0]
    count_paths(call)
    if call.data[OUT]:
        count_path(
            "batch norm: gradient masked" if call.data[RECTIFIED]
            else "batch norm: gradient gated" if call.data[GATE]
            else "batch norm: gradient activated"
        )
    for_channels(call, forward_table, 4)
    for_shares(call, sums_share, chunks * pieces_of_chunk(call), 3 * call.layouts[X].size)
    for_channels(call, finish_sums, chunks * JOIN_COST + 4)
    return 0


cdef void backward_table(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    fill_table(call, first, end, True)


cdef inline void pull_strip_back(
    const Call* call, Strip* strip, int64_t lanes, double* unused
) noexcept nogil:
    cdef Place x = start_of(call, X, strip.narrow)
    cdef Place g = start_of(call, G, strip.narrow)
    cdef Place out = start_of(call, OUT, strip.narrow)
    cdef bint through_moments = call.data[SCALING] != NULL
    cdef Line line = line_for(call, strip, lanes)
    cdef vec gain = for_strip(row(call, TABLE, GAIN), strip, lanes), rest = splat(-0.0)
    while strip.at < strip.end:
        if through_moments:
            rest = fma(distance_at(x, &line, strip, lanes), line.slope, line.shift)
        fetch_ahead(out, strip)
        store_at(out, strip.at, fma(read_ahead(g, strip, lanes), gain, rest), lanes)
        advance(strip)


cdef void backward_share(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    walk(call, pull_strip_back, whole_runs(call, first, end), 1, NULL)


cdef int batch_norm_input_grad(Call* call) noexcept nogil:
    """OUT, which may be G, is the gradient of X."""
    if call.layouts[X].size:
        for_channels(call, backward_table, 8)
        for_shares(call, backward_share, run_count(call.layouts[X]), 2 * call.layouts[X].size)
    return 0


KERNELS = {
    "channel_moments": <size_t>channel_moments,
    "batch_norm": <size_t>batch_norm,
    "batch_norm_sums": <size_t>batch_norm_sums,
    "batch_norm_input_grad": <size_t>batch_norm_input_grad,
}
