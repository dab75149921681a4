# Walking an array of (outer, channels, inner) so that each channel's numbers stay in registers.
# Needs simd/vectors.pxd and mixed_dtypes.pxi.
#
# Lanes run along the inner axis, and then a *run* is one plane. If that axis has size 1 they run
# along the channels, and a run is one row of them.
from libc.stdint cimport int64_t

from ..._call cimport Call, Layout, ceil_div
from ...system.debug cimport count_path

cdef enum:
    LONGEST_STRIP = 32  # vectors that are summed before the sum goes into a double (bits)
    SHORTEST_STRIP = 8  # fewer would not repay loading the channels' numbers; by hand (bits)
    BLOCK_ELEMENTS = 2048  # of the rows that are walked together, so a few operands' fit in L1

# Evenly spaced vectors, whose lanes keep their channels.
cdef struct Strip:
    int64_t at  # the vector to visit next
    int64_t end
    int64_t step
    # The strips of one block prefetch the next block between them, in the order of memory. In their
    # own order, what is in no cache comes at half the speed on Zen 4.
    int64_t fetch_at
    int64_t fetch_step
    int64_t channel  # of the first lane
    int64_t image
    bint across_channels
    int narrow  # the operands that are bfloat16

# What to walk: some runs, and if each is a row of channels, some of those.
cdef struct Part:
    int64_t first, end
    int64_t first_channel, end_channel

ctypedef void (*Visit)(
    const Call* call, Strip* strip, int64_t lanes, double* sums
) noexcept nogil


cdef inline int64_t run_count(const Layout* x) noexcept nogil:
    if x.size == 0:
        return 0
    return x.shape[0] if x.shape[2] == 1 else x.shape[0] * x.shape[1]


cdef inline Part whole_runs(const Call* call, int64_t first, int64_t end) noexcept nogil:
    return Part(first, end, 0, call.layouts[0].shape[1])


cdef inline void walk(
    const Call* call, Visit visit, Part part, int64_t images, double* sums
) noexcept nogil:
    """Visit a part of the first operand. No strip has rows from two of the `images`."""
    cdef int narrow = narrow_operands(call)
    if narrow:
        count_path("channel walk: bfloat16")
        walk_strips(call, visit, part, images, sums, narrow)
    else:
        walk_strips(call, visit, part, images, sums, 0)


cdef inline void walk_strips(
    const Call* call, Visit visit, Part part, int64_t images, double* sums, int narrow
) noexcept nogil:
    cdef const int64_t* shape = call.layouts[0].shape
    cdef int64_t channels = shape[1], inner = shape[2], pixels = shape[0] // images
    cdef int64_t block = min(max(BLOCK_ELEMENTS // channels, SHORTEST_STRIP), LONGEST_STRIP)
    cdef int64_t first = part.first, end = part.end, runs = 1, done, lanes
    cdef bint whole = part.end_channel - part.first_channel == channels
    cdef Strip strip
    strip.across_channels, strip.channel, strip.fetch_at = inner == 1, 0, 0
    strip.step, strip.narrow = channels if inner == 1 else LANES, narrow
    strip.fetch_step = channels // ceil_div(channels, LANES) if inner == 1 and whole else strip.step
    while first < end:
        done = part.first_channel
        if inner == 1:
            strip.image = first // pixels
            runs = min(block, end - first, (strip.image + 1) * pixels - first)
            strip.fetch_at = (first + block) * channels
        else:
            strip.image, strip.channel = first // channels, first % channels
        while done < (part.end_channel if inner == 1 else inner):
            if inner == 1:
                lanes, strip.channel, strip.at = channels - done, done, first * channels + done
                strip.end = strip.at + runs * channels
                strip.fetch_at = strip.fetch_at if whole else strip.end
                done += LANES
            else:
                lanes, strip.at = inner - done, first * inner + done
                strip.fetch_at = strip.at + LONGEST_STRIP * LANES
                done += min(lanes // LANES, LONGEST_STRIP) * LANES if lanes >= LANES else lanes
                strip.end = first * inner + done
            if lanes >= LANES:
                visit(call, &strip, LANES, sums)
            else:
                visit(call, &strip, lanes, sums)
        first += runs


cdef inline vec for_strip(const real* by_channel, const Strip* strip, int64_t lanes) noexcept nogil:
    """The number of each lane's channel."""
    if strip.across_channels:
        return load_some(by_channel + strip.channel, lanes)
    return splat(by_channel[strip.channel])


cdef inline void fetch_ahead(Place x, const Strip* strip) noexcept nogil:
    prefetch(moved(x, strip.fetch_at).data)


cdef inline vec read_ahead(Place x, const Strip* strip, int64_t lanes) noexcept nogil:
    fetch_ahead(x, strip)
    return load_at(x, strip.at, lanes)


cdef inline void advance(Strip* strip) noexcept nogil:
    strip.at += strip.step
    strip.fetch_at += strip.fetch_step


cdef extern from *:
    """
    /* Not inlined: with a known count GCC would take the lanes out of a register one by one. */
    static __attribute__((noinline)) void hg_add_widened(
        double *restrict sums, const hg_real *restrict values, int64_t count
    ) {
        for (int64_t i = 0; i < count; i++) sums[i] += values[i];
    }
    """
    void add_widened "hg_add_widened"(double* sums, const real* values, int64_t count) nogil


cdef inline void add_strip(
    double* by_channel, vec total, const Strip* strip, int64_t lanes
) noexcept nogil:
    """Add each of the first lanes to its channel's sum."""
    cdef real values[LANES]
    if strip.across_channels:
        store(values, total)
        add_widened(by_channel + strip.channel, values, lanes)
    else:
        by_channel[strip.channel] += sum_lanes(keep_some(total, splat(0), lanes))
