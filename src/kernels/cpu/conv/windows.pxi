# Finding the input's windows, and gathering them with their zeros.

cdef enum:
    # Places in the scratch space, in bytes. The packed filters come first.
    WINDOWS_AT = 2097152
    SUMS_AT = 3145728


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


cdef inline void copy_run(real* target, const real* source, int64_t count) noexcept nogil:
    """It may write zeros up to a vector past the end. With no source it writes only zeros."""
    cdef int64_t i = 0
    if source == NULL:
        while i < count:
            store(target + i, splat(0))
            i += LANES
        return
    while i + LANES <= count:
        store(target + i, load(source + i))
        i += LANES
    if i < count:
        store(target + i, load_first(source + i, count - i))


cdef inline void gather_window(
    real* target, const Convolution* c, const FilterBlock* block, const Pixel* at
) noexcept nogil:
    """Copy what a block's taps read for one output pixel, in the order of the block's rows."""
    cdef const real* source = window_inside(c, at)
    cdef int64_t line, column, y, x, _tap, run = c.weight.width * block.inputs
    if source and spans_whole_lines(c, block):
        for line in range(c.weight.height):
            copy_run(target + line * run, source, run)
            source += c.slide.dilation_down * c.x.line_step
        return
    line, column = 0, block.first_tap
    if column:
        line, column = column // c.weight.width, column % c.weight.width
    for _tap in range(block.taps):
        y = at.y * c.slide.stride_down - c.slide.top + line * c.slide.dilation_down
        x = at.x * c.slide.stride_across - c.slide.left + column * c.slide.dilation_across
        source = NULL
        if 0 <= y < c.x.height and 0 <= x < c.x.width:
            source = pixel_of(&c.x, at.image, y, x) + block.first_input
        copy_run(target, source, block.inputs)
        target, column = target + block.inputs, column + 1
        if column == c.weight.width:
            line, column = line + 1, 0


cdef inline int64_t list_runs(
    int64_t* offsets, const Convolution* c, const FilterBlock* block
) noexcept nogil:
    """Where each run of a window starts, counted from its first tap. Returns how many there are."""
    cdef int64_t by = c.weight.width if spans_whole_lines(c, block) else 1, run, tap
    for run in range(block.taps // by):
        tap = block.first_tap + run * by
        offsets[run] = (
            tap // c.weight.width * c.slide.dilation_down * c.x.line_step
            + tap % c.weight.width * c.slide.dilation_across * c.x.pixel_step + block.first_input
        )
    return block.taps // by
