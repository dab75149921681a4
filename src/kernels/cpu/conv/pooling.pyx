"""Pooling and its gradient.

Lanes run along the channels, which lie last and dense. With one channel they run along a row.
The image and the pooled one may each be bfloat16.
"""
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from ..._call cimport Call, Layout, PoolSettings, ceil_div
from ...system.debug cimport count_path
from ..sharing cimport for_shares
from ..simd.vectors cimport *

include "../simd/matrices.pxi"
include "../norm/mixed_dtypes.pxi"

# Pooling's operands, row-major (batch, height, width, channels). The chosen taps are integers as
# wide as a real, and absent for an average.
cdef enum:
    IMAGE = 0
    POOLED = 1
    CHOSEN = 2

cdef enum:
    SIDE_BY_SIDE = 4  # vectors, whose comparisons overlap their waits

# The first and the end of a window's rows and columns that lie in the image.
cdef struct Taps:
    int64_t top, bottom, left, right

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


cdef inline void take_tap(
    vec* best, vec* chosen, vec value, int64_t tap, bint largest
) noexcept nogil:
    cdef mask better
    if largest:
        better = less(best[0], value) | not_equal(value, value)
        best[0] = select(better, value, best[0])
        chosen[0] = select(better, tap_number(tap), chosen[0])
    else:
        best[0] += value


cdef inline vec load_spaced(Place place, int64_t spacing, int64_t lanes) noexcept nogil:
    if spacing == 1:
        return load_at(place, 0, lanes)
    if spacing == 2 and lanes >= LANES:
        return load_alternate(place.data)
    return read_lanes(place.data, spacing, min(lanes, LANES))


cdef inline void pool_lanes(
    const Call* call, Place corner, Place out, int64_t place, const Taps* taps, bint largest,
    int vectors, int64_t lanes, int64_t spacing,
) noexcept nogil:
    """Pool some vectors side by side, whose lanes are `spacing` apart in the image."""
    cdef Slide down = slide_down(call), across = slide_across(call)
    cdef int64_t channels = call.layouts[IMAGE].shape[3], width = call.layouts[IMAGE].shape[2], i, j
    cdef vec best[SIDE_BY_SIDE]
    cdef vec chosen[SIDE_BY_SIDE]
    cdef Place tap
    cdef vec value
    cdef int v
    for v in range(vectors):
        best[v] = splat(-INFINITY if largest else 0)
        chosen[v] = tap_number(taps.top * across.size + taps.left)
    for i in range(taps.top, taps.bottom):
        for j in range(taps.left, taps.right):
            tap = moved(corner, (i * width + j) * channels)
            for v in range(vectors):
                value = load_spaced(moved(tap, v * LANES * spacing), spacing, lanes)
                take_tap(&best[v], &chosen[v], value, i * across.size + j, largest)
    for v in range(vectors):
        if largest:
            store_some(<real*>call.data[CHOSEN] + place + v * LANES, chosen[v], lanes)
        else:
            best[v] /= splat(down.size * across.size)
        store_at(out, place + v * LANES, best[v], lanes)


cdef inline void pool_line(
    const Call* call, Place corner, Place out, int64_t place, const Taps* taps, bint largest,
    int64_t count, int64_t spacing,
) noexcept nogil:
    """Pool `count` windows that have the same taps in the image."""
    cdef int64_t at = 0
    while at + SIDE_BY_SIDE * LANES <= count:
        start = moved(corner, at * spacing)
        pool_lanes(call, start, out, place + at, taps, largest, SIDE_BY_SIDE, LANES, spacing)
        at += SIDE_BY_SIDE * LANES
    while at < count:
        if count >= LANES:  # a ragged last vector overlaps the one before
            at = min(at, count - LANES)
        start = moved(corner, at * spacing)
        pool_lanes(call, start, out, place + at, taps, largest, 1, count - at, spacing)
        at += LANES


cdef inline void pool_some_rows(
    const Call* call, int64_t first, int64_t end, bint largest, int narrow
) noexcept nogil:
    cdef Slide down = slide_down(call), across = slide_across(call)
    cdef const int64_t* image = call.layouts[IMAGE].shape
    cdef const int64_t* pooled = call.layouts[POOLED].shape
    cdef int64_t channels = image[3], row, column, top, side, place, count
    cdef int64_t last_whole = (image[2] + across.padding - across.size) // across.stride
    cdef Place x = start_of(call, IMAGE, narrow), out = start_of(call, POOLED, narrow)
    cdef Taps taps
    for row in range(first, end):
        top, column = row % pooled[1] * down.stride - down.padding, 0
        taps.top, taps.bottom = max(-top, 0), min(down.size, image[1] - top)
        start = moved(x, (row // pooled[1] * image[1] + top) * image[2] * channels)
        while column < pooled[2]:
            side, count = column * across.stride - across.padding, 1
            taps.left, taps.right = max(-side, 0), min(across.size, image[2] - side)
            corner, place = moved(start, side * channels), (row * pooled[2] + column) * channels
            if narrow or channels > 1 or taps.right - taps.left < across.size:
                pool_line(call, corner, out, place, &taps, largest, channels, 1)
            else:
                count = last_whole + 1 - column
                if across.stride == 2:
                    pool_line(call, corner, out, place, &taps, largest, count, 2)
                else:
                    pool_line(call, corner, out, place, &taps, largest, count, across.stride)
            column += count


cdef void pool_rows(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int narrow = narrow_operands(call)
    if narrow and call.data[CHOSEN]:
        pool_some_rows(call, first, end, True, narrow)
    elif narrow:
        pool_some_rows(call, first, end, False, narrow)
    elif call.data[CHOSEN]:
        pool_some_rows(call, first, end, True, 0)
    else:
        pool_some_rows(call, first, end, False, 0)


cdef int pool(Call* call) noexcept nogil:
    cdef const Layout* out = call.layouts[POOLED]
    if out.size:
        count_path("pool: largest" if call.data[CHOSEN] else "pool: average")
        count_path(
            "pool: one channel" if out.shape[3] == 1
            else "pool: ragged channels" if out.shape[3] % LANES else "pool: whole vectors"
        )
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
    Place g, const real* chosen, int64_t place, int64_t tap, int64_t left
) noexcept nogil:
    cdef vec up = load_at(g, place, left)
    if chosen == NULL:
        return up
    return select(
        equal(to_real(to_bits(load_some(chosen + place, left)) ^ splat_int(tap)), splat(0)), up,
        splat(0),
    )


cdef inline void unpool_some_rows(
    const Call* call, int64_t first, int64_t end, real* scratch, int narrow
) noexcept nogil:
    """A bfloat16 pixel is summed in the scratch space, so that it is rounded only once."""
    cdef Slide down = slide_down(call), across = slide_across(call)
    cdef const int64_t* pooled = call.layouts[POOLED].shape
    cdef const real* chosen = <real*>call.data[CHOSEN]
    cdef int64_t height = call.layouts[IMAGE].shape[1], width = call.layouts[IMAGE].shape[2]
    cdef int64_t channels = pooled[3], row, y, x, i, j, at, tap, place, start
    cdef int64_t rows[2]
    cdef int64_t columns[2]
    cdef vec share = splat(1 if chosen else 1.0 / (down.size * across.size)), value
    cdef Place g = start_of(call, POOLED, narrow)
    cdef Place out = moved(start_of(call, IMAGE, narrow), first * width * channels)
    cdef bint written
    for row in range(first, end):
        y, start = row % height, row // height * pooled[1]
        rows[0] = rows[1] = columns[0] = columns[1] = 0
        find_windows(rows, y, down, pooled[1])
        for x in range(width):
            find_windows(columns, x, across, pooled[2])
            sums, written = scratch if out.bf16 else out.data, False
            for i in range(rows[0], rows[1]):
                for j in range(columns[0], columns[1]):
                    tap = (y + down.padding - i * down.stride) * across.size
                    tap += x + across.padding - j * across.stride
                    place, at = ((start + i) * pooled[2] + j) * channels, 0
                    while at < channels:
                        value = routed(g, chosen, place + at, tap, channels - at) * share
                        if written:
                            value += load_some(sums + at, channels - at)
                        store_some(sums + at, value, channels - at)
                        at += LANES
                    written = True
            for at in range(0 if written else channels):
                sums[at] = 0
            at = 0
            while out.bf16 and at < channels:
                store_at(out, at, load_some(sums + at, channels - at), channels - at)
                at += LANES
            out = moved(out, channels)


cdef void unpool_rows(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int narrow = narrow_operands(call)
    if narrow:
        unpool_some_rows(call, first, end, <real*>scratch, narrow)
    else:
        unpool_some_rows(call, first, end, NULL, 0)


cdef void unpool_planes(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    """For one channel. A row of windows adds to a row of the image, one tap at a time."""
    cdef Slide down = slide_down(call), across = slide_across(call)
    cdef const int64_t* pooled = call.layouts[POOLED].shape
    cdef int64_t height = call.layouts[IMAGE].shape[1], width = call.layouts[IMAGE].shape[2]
    cdef int64_t row, y, i, j, x, shift, place, tap, at, stop, lane_number
    cdef int64_t rows[2]
    cdef Place g = start_of(call, POOLED, 0)
    cdef const real* chosen = <real*>call.data[CHOSEN]
    cdef vec share = splat(1 if chosen else 1.0 / (down.size * across.size))
    cdef real values[LANES]
    cdef real* out
    for row in range(first, end):
        out, y = <real*>call.data[IMAGE] + row * width, row % height
        for x in range(width):
            out[x] = 0
        rows[0] = rows[1] = max(y + down.padding - down.size, 0) // down.stride
        find_windows(rows, y, down, pooled[1])
        for i in range(rows[0], rows[1]):
            place = (row // height * pooled[1] + i) * pooled[2]
            for j in range(across.size - 1, -1, -1):
                tap = (y + down.padding - i * down.stride) * across.size + j
                shift = j - across.padding
                at = ceil_div(max(-shift, 0), across.stride)
                stop = min(pooled[2], ceil_div(max(width - shift, 0), across.stride))
                while at < stop:
                    store(values, routed(g, chosen, place + at, tap, stop - at) * share)
                    for lane_number in range(min(stop - at, LANES)):
                        out[(at + lane_number) * across.stride + shift] += values[lane_number]
                    at += LANES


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
        if out.shape[3] == 1 and not narrow_operands(call):
            count_path("unpool: one channel")
            for_shares(call, unpool_planes, out.shape[0] * out.shape[1], 8 * out.size)
        else:
            for_shares(call, unpool_rows, out.shape[0] * out.shape[1], 2 * out.size)
    return 0


KERNELS = {"pool": <size_t>pool, "unpool": <size_t>unpool}
