"""Windows that slide over each channel alone: pooling, and depthwise convolution.

Lanes run along the channels, which lie last and dense.
"""
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from .._call cimport Call, Layout, PoolSettings, ceil_div, thread_count
from .._tuning cimport SHARE_WORK
from ..system.debug cimport count_path
from .sharing cimport for_shares
from .simd cimport *

# Pooling's operands, row-major (batch, height, width, channels). The chosen taps are integers as
# wide as a real, and absent for an average.
cdef enum:
    IMAGE = 0
    POOLED = 1
    CHOSEN = 2

# How the window moves along one axis.
cdef struct Slide:
    int64_t size
    int64_t stride
    int64_t padding


cdef inline Slide slide_down(const Call* call) noexcept nogil:
    cdef const PoolSettings* window = &call.settings.pool
    return Slide(window.height, window.stride_down, window.padding_down)


cdef inline Slide slide_across(const Call* call) noexcept nogil:
    cdef const PoolSettings* window = &call.settings.pool
    return Slide(window.width, window.stride_across, window.padding_across)


cdef inline vec tap_number(int64_t tap) noexcept nogil:
    return from_bits(splat_int(tap))


cdef inline void pool_lanes(
    const Call* call, const real* corner, int64_t place, int64_t left, const int64_t* taps,
    bint largest,
) noexcept nogil:
    """`taps`: the first and the end of the window's rows and columns that lie in the image."""
    cdef Slide down = slide_down(call), across = slide_across(call)
    cdef int64_t channels = call.layouts[IMAGE].shape[3], width = call.layouts[IMAGE].shape[2], i, j
    cdef vec best = splat(-INFINITY if largest else 0), value
    cdef vec chosen = tap_number(taps[0] * across.size + taps[2])
    cdef mask better
    for i in range(taps[0], taps[1]):
        for j in range(taps[2], taps[3]):
            value = load_some(corner + (i * width + j) * channels, left)
            if largest:
                better = less(best, value) | not_equal(value, value)
                best = select(better, value, best)
                chosen = select(better, tap_number(i * across.size + j), chosen)
            else:
                best += value
    if largest:
        store_some(<real*>call.data[CHOSEN] + place, chosen, left)
    else:
        best /= splat(down.size * across.size)
    store_some(<real*>call.data[POOLED] + place, best, left)


cdef void pool_rows(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef Slide down = slide_down(call), across = slide_across(call)
    cdef const int64_t* image = call.layouts[IMAGE].shape
    cdef const int64_t* pooled = call.layouts[POOLED].shape
    cdef int64_t channels = image[3], row, column, top, side, at, place
    cdef int64_t taps[4]
    for row in range(first, end):
        top = row % pooled[1] * down.stride - down.padding
        taps[0], taps[1] = max(-top, 0), min(down.size, image[1] - top)
        start = <real*>call.data[IMAGE] + (row // pooled[1] * image[1] + top) * image[2] * channels
        for column in range(pooled[2]):
            side, at = column * across.stride - across.padding, 0
            taps[2], taps[3] = max(-side, 0), min(across.size, image[2] - side)
            corner, place = start + side * channels, (row * pooled[2] + column) * channels
            while at + LANES <= channels and call.data[CHOSEN]:
                pool_lanes(call, corner + at, place + at, LANES, taps, True)
                at += LANES
            while at < channels:
                pool_lanes(
                    call, corner + at, place + at, channels - at, taps, call.data[CHOSEN] != NULL
                )
                at += LANES


cdef int pool(Call* call) noexcept nogil:
    cdef const Layout* out = call.layouts[POOLED]
    if out.size:
        count_path("pool: largest" if call.data[CHOSEN] else "pool: average")
        count_path("pool: ragged channels" if out.shape[3] % LANES else "pool: whole vectors")
        for_shares(call, pool_rows, out.shape[0] * out.shape[1], 2 * call.layouts[IMAGE].size)
    return 0


cdef inline void find_windows(
    int64_t* span, int64_t position, Slide slide, int64_t count
) noexcept nogil:
    """Move `span` on to the first and the end of the windows that cover a later position."""
    while span[0] * slide.stride - slide.padding + slide.size <= position:
        span[0] += 1
    while span[1] < count and span[1] * slide.stride - slide.padding <= position:
        span[1] += 1


cdef inline vec routed(
    const real* g, const real* chosen, int64_t place, int64_t tap, int64_t left
) noexcept nogil:
    cdef vec up = load_some(g + place, left)
    if chosen == NULL:
        return up
    return select(
        equal(to_real(to_bits(load_some(chosen + place, left)) ^ splat_int(tap)), splat(0)), up,
        splat(0),
    )


cdef void unpool_rows(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef Slide down = slide_down(call), across = slide_across(call)
    cdef const int64_t* pooled = call.layouts[POOLED].shape
    cdef const real* g = <real*>call.data[POOLED]
    cdef const real* chosen = <real*>call.data[CHOSEN]
    cdef int64_t height = call.layouts[IMAGE].shape[1], width = call.layouts[IMAGE].shape[2]
    cdef int64_t channels = pooled[3], row, y, x, i, j, at, tap, place, start
    cdef int64_t rows[2]
    cdef int64_t columns[2]
    cdef vec share = splat(1 if chosen else 1.0 / (down.size * across.size)), value
    cdef real* out = <real*>call.data[IMAGE] + first * width * channels
    cdef bint written
    for row in range(first, end):
        y, start = row % height, row // height * pooled[1]
        rows[0] = rows[1] = columns[0] = columns[1] = 0
        find_windows(rows, y, down, pooled[1])
        for x in range(width):
            find_windows(columns, x, across, pooled[2])
            written = False
            for i in range(rows[0], rows[1]):
                for j in range(columns[0], columns[1]):
                    tap = (y + down.padding - i * down.stride) * across.size
                    tap += x + across.padding - j * across.stride
                    place, at = ((start + i) * pooled[2] + j) * channels, 0
                    while at < channels:
                        value = routed(g, chosen, place + at, tap, channels - at) * share
                        if written:
                            value += load_some(out + at, channels - at)
                        store_some(out + at, value, channels - at)
                        at += LANES
                    written = True
            for at in range(0 if written else channels):
                out[at] = 0
            out += channels


cdef int unpool(Call* call) noexcept nogil:
    """Pooling's transpose. Each pixel gathers from its windows, so it is written by one thread."""
    cdef const Layout* out = call.layouts[IMAGE]
    cdef Slide across = slide_across(call)
    if out.size:
        count_path("unpool: largest" if call.data[CHOSEN] else "unpool: average")
        count_path(
            "unpool: windows overlap" if across.stride < across.size
            else "unpool: windows leave gaps" if across.stride > across.size
            else "unpool: windows touch"
        )
        for_shares(call, unpool_rows, out.shape[0] * out.shape[1], 2 * out.size)
    return 0


# Depthwise convolution. Three axes of the windows number the output's rows, and three the depth.
cdef enum:
    NEIGHBOURS = 5  # rows of the output that share each load of b
    MANY_LINES = 64

# Neighbouring rows, over one step of the depth's first axis.
cdef struct Patch:
    real* out
    const real* a
    const real* b
    const real* start  # of the sums: the bias, the output itself, or NULL for zeros
    int64_t start_step
    bint relu


cdef inline void depthwise_tile(
    const Layout* windows, const Patch* patch, int64_t at, int rows, int vectors, int64_t left
) noexcept nogil:
    cdef int64_t channels = windows.shape[6], row_step = windows.strides[2], j, _k
    cdef const real* b = patch.b + at
    cdef const real* run
    cdef vec sums[NEIGHBOURS][2]
    cdef vec factor
    cdef int r, v
    for r in range(rows):
        for v in range(vectors):
            sums[r][v] = splat(0)
    for j in range(windows.shape[4]):
        run = patch.a + j * windows.strides[4] + at
        for _k in range(windows.shape[5]):
            for v in range(vectors):
                factor = load_some(b + v * LANES, left)
                for r in range(rows):
                    sums[r][v] = fma(
                        load_some(run + r * row_step + v * LANES, left), factor, sums[r][v]
                    )
            run += windows.strides[5]
            b += channels
    for r in range(rows):
        for v in range(vectors):
            if patch.start:
                sums[r][v] += load_some(patch.start + r * patch.start_step + at + v * LANES, left)
            if patch.relu:
                sums[r][v] = larger(splat(0), sums[r][v])
            store_some(patch.out + r * channels + at + v * LANES, sums[r][v], left)


cdef inline void depthwise_patch(
    const Layout* layout, const Patch* patch, int64_t at, int64_t end, int rows
) noexcept nogil:
    while at + 2 * LANES <= end:
        depthwise_tile(layout, patch, at, rows, 2, LANES)
        at += 2 * LANES
    while at < end:
        depthwise_tile(layout, patch, at, rows, 1, end - at)
        at += LANES


cdef inline int64_t channels_at_a_time(const int64_t* shape) noexcept nogil:
    """A weight's gradient has too few lines of output to share out, so its channels are cut."""
    return shape[6] if shape[0] * shape[1] >= MANY_LINES else 2 * LANES


cdef void depthwise_line(
    const Call* call, int64_t line, int64_t at, int64_t end, int64_t step
) noexcept nogil:
    cdef const Layout* windows = call.layouts[1]
    cdef const int64_t* shape = windows.shape
    cdef int64_t channels = shape[6], left = shape[2], rows
    cdef Patch patch
    patch.out = <real*>call.data[0] + line * shape[2] * channels
    patch.a = <real*>call.data[1] + step * windows.strides[3]
    patch.a += line // shape[1] * windows.strides[0] + line % shape[1] * windows.strides[1]
    patch.b = <real*>call.data[2] + step * shape[4] * shape[5] * channels
    patch.start_step = channels if step else 0
    patch.relu = call.settings.depthwise.relu and step == shape[3] - 1
    while left:
        rows = left if left <= NEIGHBOURS else 3 if left == 6 else 4
        count_path(
            "depthwise: 5 neighbours" if rows == 5 else "depthwise: 4 neighbours" if rows == 4
            else "depthwise: 3 neighbours" if rows == 3 else "depthwise: 1 pixel"
        )
        patch.start = patch.out if step else <real*>call.data[3]
        if rows == 5:
            depthwise_patch(windows, &patch, at, end, 5)
        elif rows == 4:
            depthwise_patch(windows, &patch, at, end, 4)
        elif rows == 3:
            depthwise_patch(windows, &patch, at, end, 3)
        else:
            rows = 1
            depthwise_patch(windows, &patch, at, end, 1)
        patch.out += rows * channels
        patch.a += rows * windows.strides[2]
        left -= rows


cdef void depthwise_lines(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    """For a weight's gradient a step is one image, which stays in cache for all the taps."""
    cdef const int64_t* shape = call.layouts[1].shape
    cdef int64_t lines = shape[0] * shape[1], width = channels_at_a_time(shape), step, unit
    cdef int64_t at, count
    for step in range(shape[3]):
        # The units of one line are neighbouring channels, and run as one.
        for unit in range(first, min(end, first + lines)):
            at, count = unit // lines * width, ceil_div(end - unit, lines) * width
            depthwise_line(call, unit % lines, at, min(at + count, shape[6]), step)


cdef int depthwise(Call* call) noexcept nogil:
    """As the products' `windows`, with a seventh axis of channels that are kept apart."""
    cdef const int64_t* shape = call.layouts[1].shape
    cdef int64_t units = shape[0] * shape[1] * ceil_div(shape[6], channels_at_a_time(shape))
    cdef int64_t work = call.layouts[1].size
    if shape[0] * shape[1] < MANY_LINES:  # one share for each thread keeps the channels wide
        work = min(work, thread_count(call) * SHARE_WORK)
    count_path(
        "depthwise: shared by lines" if shape[0] * shape[1] >= MANY_LINES
        else "depthwise: shared by channels" if shape[6] > 2 * LANES else "depthwise: few channels"
    )
    if shape[3] > 1:
        count_path("depthwise: depth in steps")
    if call.settings.depthwise.relu:
        count_path("depthwise: relu")
    for_shares(call, depthwise_lines, units, work)
    return 0


KERNELS = {"pool": <size_t>pool, "unpool": <size_t>unpool, "depthwise": <size_t>depthwise}
