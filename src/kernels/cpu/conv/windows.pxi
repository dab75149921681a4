# Finding the input's windows, and gathering them with their zeros. Needs filters.pxi.

cdef enum:
    # Places in the scratch space, in bytes. A packed b comes first, in the room of a product.
    WINDOWS_AT = 2097152
    SUMS_AT = 3145728
    GRADIENT_AT = 2359296  # the sums of a weight's gradient, which gathers few windows at a time


cdef inline bint spans_whole_lines(const Convolution* c, const FilterBlock* block) noexcept nogil:
    """Whether each line of a window is one run of memory."""
    return (
        block.inputs == c.slide.dilation_across * c.x.pixel_step
        and block.taps == c.weight.height * c.weight.width
    )


cdef inline const real* window_inside(const Convolution* c, const Pixel* at) noexcept nogil:
    """Where a pixel's first tap reads, or NULL if any tap falls outside the image."""
    cdef int64_t y = at.y * c.slide.stride_down - c.slide.top
    cdef int64_t x = at.x * c.slide.stride_across - c.slide.left
    cdef int64_t last_y = y + (c.weight.height - 1) * c.slide.dilation_down
    cdef int64_t last_x = x + (c.weight.width - 1) * c.slide.dilation_across
    if min(y, last_y, x, last_x) < 0 or max(y, last_y) >= c.x.height or max(x, last_x) >= c.x.width:
        return NULL
    return pixel_of(&c.x, at.image, y, x)


# Where a block's runs of memory lie in a window that is inside the image, from its first tap.
cdef struct Runs:
    int64_t count
    int64_t length
    int64_t offsets[WINDOW_DEPTH]


cdef inline void copy_run(real* target, const real* source, int64_t count, bint bf16) noexcept nogil:
    """It may write zeros up to a vector past the end. With no source it writes only zeros."""
    cdef int64_t each = 2 * LANES if bf16 else LANES
    while count > 0 and source == NULL:
        store(target, splat(0))
        target, count = target + LANES, count - each
    while count >= each:
        store(target, load(source))
        target, source, count = target + LANES, source + LANES, count - each
    while count > 0:
        store_any(target, load_any(source, count, bf16), LANES, bf16)
        target, source = advanced(target, LANES, bf16), advanced(source, LANES, bf16)
        count -= LANES


cdef inline void gather_window(
    real* target, const Convolution* c, const FilterBlock* block, const Runs* runs, const Pixel* at,
    bint bf16,
) noexcept nogil:
    """Copy what a block's taps read for one output pixel, in the order of the block's rows."""
    cdef const real* source = window_inside(c, at)
    cdef int64_t line = 0, column = block.first_tap, length = runs.length, y, x, run, _tap
    if source:
        for run in range(runs.count):
            copy_run(target, advanced(source, runs.offsets[run], bf16), length, bf16)
            target = advanced(target, length, bf16)
        return
    if column:
        line, column = column // c.weight.width, column % c.weight.width
    for _tap in range(block.taps):
        y = at.y * c.slide.stride_down - c.slide.top + line * c.slide.dilation_down
        x = at.x * c.slide.stride_across - c.slide.left + column * c.slide.dilation_across
        source = NULL
        if 0 <= y < c.x.height and 0 <= x < c.x.width:
            source = advanced(pixel_of(&c.x, at.image, y, x), block.first_input, bf16)
        copy_run(target, source, block.inputs, bf16)
        target, column = advanced(target, block.inputs, bf16), column + 1
        if column == c.weight.width:
            line, column = line + 1, 0


cdef Matrix gather_windows(
    const Convolution* c, const FilterBlock* block, const Runs* runs, Pixel* at, int64_t pixels,
    char* scratch,
) noexcept nogil:
    """A row for each of the next pixels, in the image's dtype, with zeros up to a multiple of KR."""
    cdef int64_t depth = block.taps * block.inputs, spare = padded(depth, c.kernel.kr) - depth, i
    cdef Matrix rows = Matrix(<real*>(scratch + <int>WINDOWS_AT), 0, 1, c.x.bf16)
    # An odd number of cache lines, so that the rows spread over all the sets of L1.
    cdef int64_t line = LINE_BYTES // 2 if is_bfloat16(rows) else LINE_BYTES // sizeof(real)
    rows.row_step = padded(depth + spare, line) + line | line
    for i in range(pixels):
        if is_bfloat16(rows):
            gather_window(place_of(rows, i, 0), c, block, runs, at, True)
        else:
            gather_window(place_of(rows, i, 0), c, block, runs, at, False)
        copy_run(place_of(rows, i, depth), NULL, spare, is_bfloat16(rows))
        next_pixel(at, c.out.height, c.out.width)
    return rows


cdef inline void list_runs(
    Runs* runs, const Convolution* c, const FilterBlock* block
) noexcept nogil:
    cdef int64_t by = c.weight.width if spans_whole_lines(c, block) else 1, run, tap
    runs.count, runs.length = block.taps // by, by * block.inputs
    for run in range(runs.count):
        tap = block.first_tap + run * by
        runs.offsets[run] = (
            tap // c.weight.width * c.slide.dilation_down * c.x.line_step
            + tap % c.weight.width * c.slide.dilation_across * c.x.pixel_step + block.first_input
        )
