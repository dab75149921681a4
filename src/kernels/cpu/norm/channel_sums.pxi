# Two sums for each channel, which threads take in chunks of the runs. The shape alone sets those.
# Needs channel_walk.pxi, and the operands X and PARTIAL, which is (chunks, 2, channels).

cdef enum:
    # Where the chunks are too few for many threads, their channels are cut too. All by hand.
    WANTED_PIECES = 64
    PIECE_CHANNELS = 128  # a multiple of any LANES
    JOIN_COST = 16  # in quarters of an addition: the sums are doubles, in other cores' caches


cdef inline int64_t pieces_of_chunk(const Call* call) noexcept nogil:
    cdef const int64_t* shape = call.layouts[X].shape
    if shape[2] != 1 or not 1 < call.layouts[PARTIAL].shape[0] < WANTED_PIECES:
        return 1
    return max(shape[1] // PIECE_CHANNELS, 1)


cdef inline void sum_chunks(
    const Call* call, Visit visit, int64_t first, int64_t end, int64_t images
) noexcept nogil:
    """Take the sums of some pieces. Those of one chunk are walked together."""
    cdef int64_t runs = run_count(call.layouts[X]), chunks = call.layouts[PARTIAL].shape[0]
    cdef int64_t channels = call.layouts[X].shape[1], pieces = pieces_of_chunk(call), chunk, i
    cdef double* sums
    cdef Part part
    while first < end:
        chunk = first // pieces
        part = whole_runs(
            call, share_start(runs, chunks, chunk), share_start(runs, chunks, chunk + 1)
        )
        part.first_channel = first % pieces * PIECE_CHANNELS
        first = min(end, (chunk + 1) * pieces)
        if first % pieces:
            count_path("batch norm: a chunk's channels cut")
            part.end_channel = first % pieces * PIECE_CHANNELS
        sums = <double*>call.data[PARTIAL] + chunk * 2 * channels
        for i in range(part.first_channel, part.end_channel):
            sums[i] = sums[channels + i] = 0
        if runs:
            walk(call, visit, part, images, sums)


cdef const double* join_chunks(const Call* call, int64_t first, int64_t end) noexcept nogil:
    """Add some channels' two sums to those of the first chunk, and give that."""
    cdef int64_t channels = call.layouts[X].shape[1], part, i
    cdef double* sums = <double*>call.data[PARTIAL]
    cdef double* target
    for part in range(2, 2 * call.layouts[PARTIAL].shape[0]):
        target = sums + part % 2 * channels
        for i in range(first, end):
            target[i] += sums[part * channels + i]
    return sums
