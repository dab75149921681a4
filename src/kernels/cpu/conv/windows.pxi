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
    int64_t taps[WINDOW_DEPTH]  # the same for each tap
    int64_t spare  # the zeros that make the block's depth a multiple of KR


cdef real zeros[WINDOW_DEPTH]  # what a tap outside the image reads


cdef inline void copy_run(
    real* target, const real* source, int64_t count, bint bf16, bint is_whole
) noexcept nogil:
    """It may write zeros up to a vector past the end, unless the run `is_whole` vectors."""
    cdef int64_t each = 2 * LANES if bf16 else LANES
    while count >= each:
        store(target, load(source))
        target, source, count = target + LANES, source + LANES, count - each
    while count > 0 and not is_whole:
        store_any(target, load_any(source, count, bf16), LANES, bf16)
        target, source = advanced(target, LANES, bf16), advanced(source, LANES, bf16)
        count -= LANES


cdef inline void gather_rows(
    Matrix rows, const Convolution* c, const FilterBlock* block, const Runs* runs, Pixel* start,
    int64_t pixels, bint bf16, bint is_whole,
) noexcept nogil:
    """Copy what a block's taps read for each output pixel, in the order of the block's rows."""
    # Copies, which the stores below cannot alias.
    cdef int64_t inputs = block.inputs, taps = block.taps, length = runs.length, count = runs.count
    cdef int64_t height = c.x.height, width = c.x.width, window = c.weight.width
    cdef int64_t down = c.slide.dilation_down, across = c.slide.dilation_across
    cdef int64_t first_line = 0, first_column = block.first_tap, column, top, left, y, x, i, _pixel
    cdef int64_t before, end, inside, corner
    cdef bint by_lines = count < taps and across == 1
    cdef Pixel at = start[0]
    cdef const real* source
    cdef real* target
    if first_column:
        first_line, first_column = first_column // window, first_column % window
    for _pixel in range(pixels):
        target, source = rows.data, window_inside(c, &at)
        for i in range(count if source else 0):
            copy_run(target, advanced(source, runs.offsets[i], bf16), length, bf16, is_whole)
            target = advanced(target, length, bf16)
        if source == NULL:
            top = at.y * c.slide.stride_down - c.slide.top
            left = at.x * c.slide.stride_across - c.slide.left
            # A count of elements, since a corner far outside the image may have no address.
            source = pixel_of(&c.x, at.image, 0, 0)
            corner = top * c.x.line_step + left * c.x.pixel_step
            y, x, column = top + first_line * down, left + first_column * across, first_column
            # Where a line of the window is one run, so is its part inside the image.
            before = min(max(-left, 0), window) * inputs
            end = max(min(width - left, window), 0) * inputs
            for i in range(count if by_lines else 0):
                inside = end - before if <size_t>(top + i * down) < <size_t>height else 0
                copy_run(target, zeros, before if inside > 0 else length, bf16, is_whole)
                if inside > 0:
                    copy_run(
                        advanced(target, before, bf16),
                        advanced(source, corner + runs.offsets[i] + before, bf16),
                        inside, bf16, is_whole,
                    )
                    copy_run(advanced(target, end, bf16), zeros, length - end, bf16, is_whole)
                target = advanced(target, length, bf16)
            for i in range(0 if by_lines else taps):
                copy_run(
                    target, advanced(source, corner + runs.taps[i], bf16)
                    if <size_t>y < <size_t>height and <size_t>x < <size_t>width else &zeros[0],
                    inputs, bf16, is_whole,
                )
                target, column, x = advanced(target, inputs, bf16), column + 1, x + across
                if column == window:
                    y, x, column = y + down, left, 0
        if runs.spare:
            copy_run(target, zeros, runs.spare, bf16, False)
        rows.data = advanced(rows.data, rows.row_step, bf16)
        next_pixel(&at, c.out.height, c.out.width)
    start[0] = at


cdef Matrix gather_windows(
    const Convolution* c, const FilterBlock* block, const Runs* runs, Pixel* at, int64_t pixels,
    char* scratch,
) noexcept nogil:
    """A row for each of the next pixels, in the image's dtype, padded with zeros for KR."""
    cdef Matrix rows = Matrix(<real*>(scratch + <int>WINDOWS_AT), 0, 1, c.x.bf16)
    # An odd number of cache lines, so that the rows spread over all the sets of L1.
    cdef int64_t line = LINE_BYTES // 2 if is_bfloat16(rows) else LINE_BYTES // sizeof(real)
    rows.row_step = padded(block.taps * block.inputs + runs.spare, line) + line | line
    cdef bint is_whole = block.inputs & 2 * LANES - 1 == 0
    if is_bfloat16(rows) and is_whole:
        gather_rows(rows, c, block, runs, at, pixels, True, True)
    elif is_bfloat16(rows):
        gather_rows(rows, c, block, runs, at, pixels, True, False)
    else:
        gather_rows(rows, c, block, runs, at, pixels, False, False)
    return rows


cdef inline void list_runs(
    Runs* runs, const Convolution* c, const FilterBlock* block
) noexcept nogil:
    cdef int64_t by = c.weight.width if spans_whole_lines(c, block) else 1, i
    cdef int64_t line = block.first_tap // c.weight.width, column = block.first_tap % c.weight.width
    runs.count, runs.length = block.taps // by, by * block.inputs
    runs.spare = -block.taps * block.inputs & c.kernel.kr - 1
    for i in range(block.taps):
        runs.taps[i] = (
            line * c.slide.dilation_down * c.x.line_step
            + column * c.slide.dilation_across * c.x.pixel_step + block.first_input
        )
        column += 1
        if column == c.weight.width:
            line, column = line + 1, 0
    for i in range(runs.count):
        runs.offsets[i] = runs.taps[i * by]
