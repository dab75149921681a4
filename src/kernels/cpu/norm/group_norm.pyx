"""Group normalisation, forward and backward.

Images are row-major (batch, outer, channels, inner). With channels last `inner` is 1, and otherwise
`outer` is. A channel's sums do not depend on its neighbours, so any cut gives the same bits.
"""
from libc.math cimport NAN, isinf
from libc.stdint cimport int64_t

from ..._call cimport Call, Layout
from ...system.debug cimport count_path
from ..sharing cimport for_shares
from ..simd.vectors cimport *

include "../simd/matrices.pxi"
include "exact_variance.pxi"

cdef enum:
    OUT, X, WEIGHT, BIAS, G
    STATISTICS  # (batch, groups, 3): see Moments
    TABLE  # room for (batch, 4, channels)
    SUMS  # (batch, 2, channels) in float64. The backward pass leaves the parameters' gradients

# The rows of TABLE. A pass gives (x - center) * slope + shift + g * gain.
cdef enum:
    CENTER, SLOPE, SHIFT, GAIN

cdef enum:
    RUN = 128  # vectors that are summed between two additions in double
    SAMPLES = 16  # elements of a group, whose mean is the first guess at its center
    FARTHEST_CENTER = 4  # in variances. From further off, a variance would lose more than two bits

cdef struct Moments:
    real center  # near the mean
    real residual  # the mean, less the center
    real scale  # one over the standard deviation

# Some neighbouring groups of one image. Each pointer is at their first channel.
cdef struct Groups:
    real* out
    const real* x
    const real* g
    const real* weight
    const real* bias
    Moments* moments
    real* table
    double* sums
    int64_t count, size  # of the groups, and the channels in each
    int64_t outer, channels, inner
    double eps


cdef inline real* offset(const Call* call, int operand, int64_t by) noexcept nogil:
    return <real*>call.data[operand] + by if call.data[operand] else NULL


cdef inline Groups groups_at(const Call* call, int64_t number, int64_t count) noexcept nogil:
    cdef const int64_t* shape = call.layouts[<int>X].shape
    cdef int64_t groups = call.layouts[<int>STATISTICS].shape[1], size = shape[2] // groups
    cdef int64_t image = number // groups, channel = number % groups * size
    cdef int64_t start = (image * shape[1] * shape[2] + channel) * shape[3]
    return Groups(
        out=offset(call, OUT, start), x=offset(call, X, start), g=offset(call, G, start),
        weight=offset(call, WEIGHT, channel), bias=offset(call, BIAS, channel),
        moments=<Moments*>call.data[<int>STATISTICS] + number,
        table=offset(call, TABLE, 4 * image * shape[2] + channel),
        sums=<double*>call.data[<int>SUMS] + 2 * image * shape[2] + channel,
        count=count, size=size, outer=shape[1], channels=shape[2], inner=shape[3],
        eps=call.settings.group_norm.eps,
    )


cdef inline real* row(const Groups* s, int which) noexcept nogil:
    return s.table + which * s.channels


cdef inline void add_terms(
    vec* sums, const Groups* s, int64_t at, int64_t lanes, vec center, bint backward
) noexcept nogil:
    cdef vec distance = keep_some(load_some(s.x + at, lanes) - center, splat(0), lanes)
    cdef vec term = load_some(s.g + at, lanes) if backward else distance
    sums[0], sums[1] = sums[0] + term, fma(term, distance, sums[1])


cdef inline void sum_across(const Groups* s, bint backward) noexcept nogil:
    """With a channel in each lane."""
    cdef int64_t width = s.count * s.size, start = 0, end, channel, lanes, pixel, i
    cdef vec sums[4]
    cdef vec center
    while start < s.outer:
        end, channel = min(start + RUN, s.outer), 0
        while channel < width:
            lanes = min(width - channel, LANES)
            center, pixel = load_some(row(s, CENTER) + channel, lanes), start
            sums[0] = sums[1] = sums[2] = sums[3] = splat(0)
            while pixel + 2 <= end:
                add_terms(sums, s, pixel * s.channels + channel, lanes, center, backward)
                add_terms(sums + 2, s, (pixel + 1) * s.channels + channel, lanes, center, backward)
                pixel += 2
            if pixel < end:
                add_terms(sums, s, pixel * s.channels + channel, lanes, center, backward)
            for i in range(lanes):
                s.sums[channel + i] += lane(sums[0] + sums[2], i)
                s.sums[s.channels + channel + i] += lane(sums[1] + sums[3], i)
            channel += LANES
        start = end


cdef inline void sum_along(const Groups* s, bint backward) noexcept nogil:
    """With a channel's pixels in the lanes."""
    cdef int64_t channel, at, end, stop
    cdef vec sums[4]
    cdef vec center
    for channel in range(s.count * s.size):
        center, at = splat(row(s, CENTER)[channel]), channel * s.inner
        stop = at + s.inner
        while at < stop:
            sums[0] = sums[1] = sums[2] = sums[3] = splat(0)
            end = min(at + RUN * LANES, stop)
            while at + 2 * LANES <= end:
                add_terms(sums, s, at, LANES, center, backward)
                add_terms(sums + 2, s, at + LANES, LANES, center, backward)
                at += 2 * LANES
            while at < end:
                add_terms(sums, s, at, end - at, center, backward)
                at += LANES
            s.sums[channel] += sum_lanes(sums[0] + sums[2])
            s.sums[s.channels + channel] += sum_lanes(sums[1] + sums[3])


cdef inline void take_sums(const Groups* s, bint backward) noexcept nogil:
    """Of each channel's terms, and of those times x - center. A term is g, or else x - center."""
    cdef int64_t channel
    for channel in range(s.count * s.size):
        row(s, CENTER)[channel] = s.moments[channel // s.size].center
        s.sums[channel] = s.sums[s.channels + channel] = 0
    if s.inner == 1:
        count_path("group norm: channels last")
        sum_across(s, backward)
    else:
        count_path("group norm: channels first")
        sum_along(s, backward)


cdef inline void write_some(
    const Groups* s, int64_t at, int64_t lanes, const vec* factors, bint backward
) noexcept nogil:
    cdef vec distance = load_some(s.x + at, lanes) - factors[<int>CENTER]
    cdef vec value = fma(distance, factors[<int>SLOPE], factors[<int>SHIFT])
    if backward:
        value = fma(load_some(s.g + at, lanes), factors[<int>GAIN], value)
    store_some(s.out + at, value, lanes)


cdef inline void write_out(const Groups* groups, bint backward) noexcept nogil:
    cdef Groups s = groups[0]  # a copy that stores to the output cannot alias
    cdef int64_t width = s.count * s.size, pixel, channel, at
    cdef vec factors[4]
    cdef int i
    for pixel in range(s.outer if s.inner == 1 else 0):
        channel = 0
        while channel < width:
            for i in range(3 + backward):
                factors[i] = load_some(row(&s, i) + channel, width - channel)
            write_some(&s, pixel * s.channels + channel, width - channel, factors, backward)
            channel += LANES
    for channel in range(0 if s.inner == 1 else width):
        for i in range(3 + backward):
            factors[i] = splat(row(&s, i)[channel])
        at = 0
        while at < s.inner:
            write_some(&s, channel * s.inner + at, s.inner - at, factors, backward)
            at += LANES


cdef inline int64_t offset_of(const Groups* s, int64_t channel, int64_t pixel) noexcept nogil:
    return pixel * s.channels + channel if s.inner == 1 else channel * s.inner + pixel


cdef real sampled_mean(const Groups* s, int64_t group) noexcept nogil:
    cdef int64_t pixels = s.outer * s.inner, i
    cdef double total = 0
    for i in range(SAMPLES):
        total += s.x[offset_of(s, group * s.size + i % s.size, pixels * i // SAMPLES)]
    return total / <double>SAMPLES


cdef bint find_moments(const Groups* s, bint may_move) noexcept nogil:
    """False if a center was too far from its mean, and has been moved there."""
    cdef double count = s.size * s.outer * s.inner, total, squares, variance
    cdef int64_t group, channel
    cdef bint settled = True
    take_sums(s, False)
    for group in range(s.count):
        total = squares = 0
        for channel in range(group * s.size, (group + 1) * s.size):
            total, squares = total + s.sums[channel], squares + s.sums[s.channels + channel]
        total /= count
        variance = max(squares / count - total * total, 0)
        s.moments[group].residual = total
        # Squares that overflow would otherwise give a scale of zero, and no sign of it.
        s.moments[group].scale = NAN if isinf(squares) else 1 / sqrt(variance + s.eps)
        if may_move and total * total > <int>FARTHEST_CENTER * variance:
            count_path("group norm: center moved")
            s.moments[group].center, settled = s.moments[group].center + total, False
    return settled


cdef void normalize_groups(const Groups* s) noexcept nogil:
    cdef int64_t channel
    cdef Moments moments
    cdef real slope
    for channel in range(s.count * s.size):
        moments = s.moments[channel // s.size]
        slope = moments.scale * (s.weight[channel] if s.weight else 1)
        row(s, CENTER)[channel], row(s, SLOPE)[channel] = moments.center, slope
        row(s, SHIFT)[channel] = (s.bias[channel] if s.bias else 0) - moments.residual * slope
    write_out(s, False)


cdef void pull_groups_back(const Groups* s) noexcept nogil:
    cdef double count = s.size * s.outer * s.inner, plain, aligned, weight, slope
    cdef double* by_weight = s.sums + s.channels
    cdef int64_t group, channel
    cdef Moments moments
    take_sums(s, True)
    for group in range(s.count):
        moments, plain, aligned = s.moments[group], 0, 0
        for channel in range(group * s.size, (group + 1) * s.size):
            weight = s.weight[channel] if s.weight else 1
            by_weight[channel] -= moments.residual * s.sums[channel]
            by_weight[channel] *= moments.scale
            plain += weight * s.sums[channel]
            aligned += weight * by_weight[channel]
            row(s, GAIN)[channel] = weight * moments.scale
        slope = -aligned / count * moments.scale * moments.scale
        for channel in range(group * s.size, (group + 1) * s.size):
            row(s, SLOPE)[channel] = slope
            row(s, SHIFT)[channel] = -plain / count * moments.scale - moments.residual * slope
    write_out(s, True)


cdef void redo_group(const Call* call, int64_t number) noexcept nogil:
    """For a group whose squares may have overflowed or underflowed.

    It is standardised carefully into the output, and then takes the usual pass from there.
    """
    cdef Groups s = groups_at(call, number, 1)
    cdef int64_t size = s.size * s.outer * s.inner, i, at
    cdef Moments standard = Moments(0, 0, 1)
    cdef Scaling found
    cdef Axes axes
    cdef Layout group = call.layouts[<int>X][0]
    group.shape[2] = s.size
    gather_axes(&axes, &group, 0b1110, False)
    if not find_scaling(&found, Place(<real*>s.x, False), &axes, True, axes.size, s.eps):
        return
    count_path("group norm: careful group")
    for i in range(size):
        at = offset_of(&s, i % s.size, i // s.size)
        s.out[at] = (<double>s.x[at] * found.zoom - found.center - found.residual) / found.deviation
    s.x, s.moments = s.out, &standard
    if not s.g:
        normalize_groups(&s)
        return
    pull_groups_back(&s)
    for i in range(size):
        at = offset_of(&s, i % s.size, i // s.size)
        s.out[at] = s.out[at] / found.deviation * found.zoom


cdef void normalize_share(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    """Channels-first data is done a group at a time, so that the group stays in cache."""
    cdef int64_t groups = call.layouts[<int>STATISTICS].shape[1], count = 1, group
    cdef double scale
    cdef Groups s
    while first < end:
        if call.layouts[<int>X].shape[3] == 1:
            count = min(groups - first % groups, end - first)
        s = groups_at(call, first, count)
        if s.g:
            pull_groups_back(&s)
        else:
            for group in range(count):
                s.moments[group].center = sampled_mean(&s, group)
            if not find_moments(&s, True):
                find_moments(&s, False)
            normalize_groups(&s)
        for group in range(count):
            scale = s.moments[group].scale
            if not 1 / largest_trusted() < scale * scale < largest_trusted():
                redo_group(call, first + group)
        first += count


cdef int group_norm(Call* call) noexcept nogil:
    """With G, it reads STATISTICS, and OUT is the gradient of X."""
    cdef const int64_t* shape = call.layouts[<int>STATISTICS].shape
    for_shares(call, normalize_share, shape[0] * shape[1], 4 * call.layouts[<int>X].size)
    return 0


KERNELS = {"group_norm": <size_t>group_norm}
