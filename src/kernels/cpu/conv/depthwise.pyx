"""Depthwise convolution and its two gradients. Lanes run along the channels.

The images are row-major (batch, height, width, channels), and the filters (rows, columns,
channels). A *tile* is a few neighbouring pixels of one row, by one vector of channels. Padding is
never stored: a tile leaves out the taps that would read it. Either image may be bfloat16.
"""
from libc.math cimport NAN, isfinite
from libc.stdint cimport int64_t, uint64_t

from ..._call cimport Call, ConvolutionSettings, ceil_div, share_start
from ...system.debug cimport count_path
from ..sharing cimport for_shares
from ..simd.vectors cimport *

include "../norm/mixed_dtypes.pxi"

# The operands. Tiles lie in TILED, and their windows in SOURCE.
cdef enum:
    TILED = 0  # the result, or for the filters' gradient the upstream gradient
    SOURCE = 1
    FILTERS = 2  # or their gradient's sums, for each of some chunks of the pixels
    BIAS = 3

cdef enum:
    TILE = 8  # pixels, whose sums and a row of a filter fit in 16 registers
    WIDEST = 7  # of the filters that have loops of their own
    # A tile's columns are counted in groups, since GCC unrolls no loop of more than 16 steps.
    COLUMN_GROUPS = 3
    SEGMENT = 512  # a longer row is cut, so that threads can share it (bits)

# Part of a row of TILED, and the rows of SOURCE and of the filters that it meets.
cdef struct Segment:
    Place row
    int64_t first, end  # its pixels
    Place source  # the first of those rows
    real* filters
    int64_t rows
    int64_t source_step, filter_step


cdef inline int64_t segment_count(const Call* call) noexcept nogil:
    cdef const int64_t* shape = call.layouts[TILED].shape
    return shape[0] * shape[1] * ceil_div(shape[2], SEGMENT)


cdef inline const int64_t* filter_shape(const Call* call) noexcept nogil:
    return call.layouts[FILTERS].shape + call.layouts[FILTERS].ndim - 3


cdef Segment segment_at(
    const Call* call, int64_t number, real* filters, bint transposed, int narrow
) noexcept nogil:
    cdef const ConvolutionSettings* slide = &call.settings.depthwise
    cdef const int64_t* shape = call.layouts[TILED].shape
    cdef const int64_t* source = call.layouts[SOURCE].shape
    cdef int64_t across = ceil_div(shape[2], SEGMENT), row = number // across, y = row % shape[1]
    cdef int64_t channels = shape[3], filter_row = filter_shape(call)[1] * channels, tap, reached
    cdef int64_t source_row = source[2] * channels, first_reached = 0
    cdef Segment segment
    segment.row = moved(start_of(call, TILED, narrow), row * shape[2] * channels)
    segment.first = number % across * SEGMENT
    segment.end = min(segment.first + SEGMENT, shape[2])
    segment.filters = filters
    segment.rows = segment.source_step = segment.filter_step = 0
    for tap in range(filter_shape(call)[0]):
        if transposed:
            reached = y + slide.top - tap * slide.dilation_down
            reached = -1 if reached % slide.stride_down else reached // slide.stride_down
        else:
            reached = y * slide.stride_down - slide.top + tap * slide.dilation_down
        if not 0 <= reached < source[1]:
            continue
        if segment.rows == 0:
            first_reached, segment.filters = reached, filters + tap * filter_row
        elif segment.rows == 1:  # the rest are evenly spaced
            segment.source_step = (reached - first_reached) * source_row
            segment.filter_step = filters + tap * filter_row - segment.filters
        segment.rows += 1
    first_reached += row // shape[1] * source[1]
    segment.source = moved(start_of(call, SOURCE, narrow), first_reached * source_row)
    return segment


cdef inline uint64_t bits_between(int64_t low, int64_t high) noexcept nogil:
    """Those from `low` up to `high`, of the first 32."""
    cdef uint64_t one = 1
    return ((one << min(max(high, 0), 32)) - 1) & ~((one << min(max(low, 0), 32)) - 1)


cdef inline vec start_of_sums(const Call* call, int64_t at, int64_t lanes) noexcept nogil:
    return load_some(<real*>call.data[BIAS] + at, lanes) if call.data[BIAS] else splat(0)


cdef inline void prefetch_vectors(Place place, int count) noexcept nogil:
    cdef int t
    for t in range(count):
        if t < count // 2 or not (BITS == 32 and place.bf16):
            prefetch(place.data + t * LANES)


cdef inline void prefetch_below(
    const Call* call, const Segment* segment, int64_t pixel, int64_t column, int64_t at, int stride
) noexcept nogil:
    """Fetch for the tile below this one, since the processor does not foresee a tile's order.

    The tiles of all the channels share the fetching so that it goes in the order of memory.
    """
    cdef int64_t channels = call.layouts[TILED].shape[3]
    cdef int64_t row_step = call.layouts[SOURCE].shape[2] * channels
    cdef int64_t below = (call.layouts[TILED].shape[2] + pixel) * channels + at * TILE
    cdef Place source = moved(segment.source, column * channels + at * TILE * stride)
    cdef int _row
    prefetch_vectors(moved(segment.row, below), TILE)
    source = moved(source, max((segment.rows - 1) * segment.source_step, 0))
    for _row in range(stride):
        source = moved(source, row_step)
        prefetch_vectors(source, TILE * stride)


cdef inline void store_tile(
    Place out, int64_t step, const vec* sums, uint64_t written, bint relu
) noexcept nogil:
    cdef int t
    for t in range(TILE):
        if written >> t & 1:
            store_at(out, 0, larger(splat(0), sums[t]) if relu else sums[t], LANES)
        out = moved(out, step)


cdef inline void convolve_tile(
    const Call* call, const Segment* segment, int64_t pixel, int64_t column, int64_t at,
    uint64_t written, uint64_t inside, int size, int stride, bint transposed,
) noexcept nogil:
    """Each of SOURCE's vectors from `column` on is loaded once, for all the pixels that it reaches.

    `written` has a bit for each of the tile's pixels that exists, and `inside` for each column.
    """
    cdef int64_t channels = call.layouts[TILED].shape[3], _row
    cdef int lead = (size - 1) // stride * stride, group, member, j, k, t
    cdef int columns = (TILE - 1 + lead) // stride + 1 if transposed else (TILE - 1) * stride + size
    cdef Place source = moved(segment.source, column * channels + at), place
    cdef Place out = moved(segment.row, pixel * channels + at)
    cdef const real* filters = segment.filters + at
    cdef vec sums[TILE]
    cdef vec taps[WIDEST]
    cdef vec value = start_of_sums(call, at, LANES)
    cdef bint relu = call.settings.depthwise.relu
    for t in range(TILE):
        sums[t] = value
    for _row in range(segment.rows):
        for k in range(size):
            taps[k] = load(filters + k * channels)
        place = source
        for group in range(COLUMN_GROUPS):
            for member in range(TILE):
                j = group * TILE + member
                if j < columns and inside >> j & 1:
                    value = load_at(place, 0, LANES)
                    for k in range(size):
                        t = j * stride + k - lead if transposed else (j - k) // stride
                        if 0 <= t < TILE and (transposed or t * stride + k == j):
                            sums[t] = fma(value, taps[k], sums[t])
                place = moved(place, channels)
        source = moved(source, segment.source_step)
        filters += segment.filter_step
    if BITS == 32 and out.bf16:
        store_tile(Place(out.data, True), channels, sums, written, relu)
    else:
        store_tile(Place(out.data, False), channels, sums, written, relu)


cdef inline void convolve_segment(
    const Call* call, const Segment* segment, int size, int stride, bint transposed
) noexcept nogil:
    cdef int64_t channels = call.layouts[TILED].shape[3], left = call.settings.depthwise.left
    cdef int64_t pixel = segment.first, column, at
    cdef uint64_t written, inside
    if transposed:  # a tile starts at a pixel that a filter's first tap reaches
        pixel -= (pixel + left) % stride
    while pixel < segment.end:
        column = pixel * stride - left
        if transposed:
            column = (pixel + left) // stride - (size - 1) // stride
        written = bits_between(segment.first - pixel, segment.end - pixel)
        inside, at = bits_between(-column, call.layouts[SOURCE].shape[2] - column), 0
        while at < channels:  # a ragged last vector overlaps the one before
            prefetch_below(call, segment, pixel, column, at, 1 if transposed else stride)
            convolve_tile(
                call, segment, pixel, column, min(at, channels - LANES), written, inside, size,
                stride, transposed,
            )
            at += LANES
        pixel += TILE


cdef inline void correlate_tile(
    const Call* call, const Segment* segment, int64_t pixel, int64_t column, int64_t at,
    int64_t repeated, uint64_t inside, int size, int stride,
) noexcept nogil:
    """Add a tile's share to the filters' gradient, but for the first `repeated` lanes."""
    cdef int64_t channels = call.layouts[TILED].shape[3], count = segment.end - pixel, _row
    cdef Place source = moved(segment.source, column * channels + at), place
    cdef Place g = moved(segment.row, pixel * channels + at)
    cdef real* totals = segment.filters + at
    cdef vec window[WIDEST]  # column j is at j % size
    cdef vec sums[WIDEST]
    cdef vec ups[TILE]
    cdef int group, member, j, k, t
    for t in range(TILE):
        ups[t] = load_at(g, t * channels, LANES) if t < count else splat(0)
    for _row in range(segment.rows):
        place = source
        for k in range(size):
            sums[k] = window[k] = splat(0)
        for group in range(COLUMN_GROUPS):
            for member in range(TILE):
                j = group * TILE + member
                t = (j - size + 1) // stride
                if j < (TILE - 1) * stride + size:
                    window[j % size] = load_at(place, 0, LANES) if inside >> j & 1 else splat(0)
                    place = moved(place, channels)
                    if t >= 0 and t * stride + size - 1 == j and t < count:
                        for k in range(size):
                            sums[k] = fma(ups[t], window[(t * stride + k) % size], sums[k])
        for k in range(size):
            if repeated:
                sums[k] = select(first_lanes(repeated), splat(0), sums[k])
            store(totals + k * channels, load(totals + k * channels) + sums[k])
        source = moved(source, segment.source_step)
        totals += segment.filter_step


cdef inline void correlate_segment(
    const Call* call, const Segment* segment, int size, int stride
) noexcept nogil:
    cdef int64_t channels = call.layouts[TILED].shape[3], pixel = segment.first, column, at, start
    cdef uint64_t inside
    while pixel < segment.end:
        column = pixel * stride - call.settings.depthwise.left
        inside, at = bits_between(-column, call.layouts[SOURCE].shape[2] - column), 0
        while at < channels:
            start = min(at, channels - LANES)
            prefetch_below(call, segment, pixel, column, at, stride)
            correlate_tile(call, segment, pixel, column, start, at - start, inside, size, stride)
            at += LANES
        pixel += TILE


include "depthwise_any_filter.pxi"

cdef enum:
    FORWARD, BY_INPUT, BY_FILTERS


cdef inline void run_unrolled(
    const Call* call, const Segment* segment, int kind, int size, int stride
) noexcept nogil:
    if kind == BY_FILTERS:
        correlate_segment(call, segment, size, stride)
    else:
        convolve_segment(call, segment, size, stride, kind == BY_INPUT)


cdef inline void run_segment(
    const Call* call, const Segment* general, int kind, bint bf16_source
) noexcept nogil:
    """SOURCE's dtype is a constant in the loops. TILED's is looked at only once for a tile."""
    cdef int64_t size = filter_shape(call)[1], stride = call.settings.depthwise.stride_across
    cdef Segment segment = general[0]
    segment.source.bf16 = bf16_source
    if call.settings.depthwise.dilation_across != 1 or call.layouts[TILED].shape[3] < LANES:
        size = 0
    if size == 3 and stride == 1:
        count_path("depthwise: 3 wide")
        run_unrolled(call, &segment, kind, 3, 1)
    elif size == 3 and stride == 2:
        count_path("depthwise: 3 wide, stride 2")
        run_unrolled(call, &segment, kind, 3, 2)
    elif size == 5 and stride == 1:
        count_path("depthwise: 5 wide")
        run_unrolled(call, &segment, kind, 5, 1)
    elif size == 5 and stride == 2:
        count_path("depthwise: 5 wide, stride 2")
        run_unrolled(call, &segment, kind, 5, 2)
    elif size == 7 and stride == 1:
        count_path("depthwise: 7 wide")
        run_unrolled(call, &segment, kind, 7, 1)
    else:
        count_path("depthwise: any filter")
        if kind == BY_FILTERS and BITS == 32 and segment.row.bf16:
            correlate_any_segment(call, &segment, True)
        elif kind == BY_FILTERS:
            correlate_any_segment(call, &segment, False)
        else:
            convolve_any_segment(call, &segment, kind == BY_INPUT)


cdef inline void run_segments(
    const Call* call, int64_t first, int64_t end, real* filters, int kind
) noexcept nogil:
    cdef int narrow = narrow_operands(call)
    cdef int64_t number
    cdef Segment segment
    for number in range(first, end):
        segment = segment_at(call, number, filters, kind == BY_INPUT, narrow)
        if BITS == 32 and segment.source.bf16:
            count_path("depthwise: bfloat16")
            run_segment(call, &segment, kind, True)
        else:
            run_segment(call, &segment, kind, False)


cdef void forward_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    run_segments(call, first, end, <real*>call.data[FILTERS], FORWARD)


cdef void input_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    run_segments(call, first, end, <real*>call.data[FILTERS], BY_INPUT)


cdef void filters_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int64_t chunks = call.layouts[FILTERS].shape[0], count = segment_count(call), chunk, i
    cdef int64_t size = call.layouts[FILTERS].size // chunks
    cdef real* sums
    for chunk in range(first, end):
        sums = <real*>call.data[FILTERS] + chunk * size
        for i in range(size):
            sums[i] = 0
        run_segments(
            call, share_start(count, chunks, chunk), share_start(count, chunks, chunk + 1), sums,
            BY_FILTERS,
        )


cdef inline int64_t work_of(const Call* call) noexcept nogil:
    """In additions of arrays, each of which takes about as long as four taps from registers."""
    return call.layouts[TILED].size * ceil_div(filter_shape(call)[0] * filter_shape(call)[1], 4)


cdef inline bint has_finite_filters(const Call* call) noexcept nogil:
    cdef const real* taps = <real*>call.data[FILTERS]
    cdef int64_t size = call.layouts[FILTERS].size, i
    cdef vec zero = splat(0)
    cdef ivec bits = to_bits(load_first(taps + size - size % LANES, size % LANES) * zero)
    for i in range(size // LANES):
        bits |= to_bits(load(taps + i * LANES) * zero)
    return not any_lane(not_equal(from_bits(bits), zero))


cdef void multiply_padding(const Call* call) noexcept nogil:
    """Add what the tiles left out: a zero of the padding times a tap that is not finite is NaN."""
    cdef const ConvolutionSettings* slide = &call.settings.depthwise
    cdef const int64_t* shape = call.layouts[TILED].shape
    cdef const int64_t* source = call.layouts[SOURCE].shape
    cdef int64_t columns = filter_shape(call)[1], at, tap, pixel, y, x
    cdef Place out = start_of(call, TILED, narrow_operands(call))
    for at in range(call.layouts[FILTERS].size):
        if isfinite((<real*>call.data[FILTERS])[at]):
            continue
        tap = at // shape[3]
        for pixel in range(shape[0] * shape[1] * shape[2]):
            y, x = pixel // shape[2] % shape[1], pixel % shape[2]
            y = y * slide.stride_down - slide.top + tap // columns * slide.dilation_down
            x = x * slide.stride_across - slide.left + tap % columns * slide.dilation_across
            if not (0 <= y < source[1] and 0 <= x < source[2]):
                store_at(out, pixel * shape[3] + at % shape[3], splat(NAN), 1)


cdef int depthwise(Call* call) noexcept nogil:
    if call.settings.depthwise.relu:
        count_path("depthwise: relu")
    for_shares(call, forward_share, segment_count(call), work_of(call))
    if not has_finite_filters(call):
        multiply_padding(call)
    return 0


cdef int depthwise_input_grad(Call* call) noexcept nogil:
    """Each pixel gathers from the windows that cover it, so it is written once."""
    for_shares(call, input_share, segment_count(call), work_of(call))
    return 0


cdef int depthwise_weight_grad(Call* call) noexcept nogil:
    if call.layouts[FILTERS].shape[0] > 1:
        count_path("depthwise: sums in chunks")
    for_shares(call, filters_share, call.layouts[FILTERS].shape[0], work_of(call))
    return 0


KERNELS = {
    "depthwise": <size_t>depthwise,
    "depthwise_input_grad": <size_t>depthwise_input_grad,
    "depthwise_weight_grad": <size_t>depthwise_weight_grad,
}
