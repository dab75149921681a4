# A convolution with so few outputs that they would leave many of a vector's lanes idle.
# Needs direct.pxi.
#
# Each column of the window is taken as a filter of its own, one pixel wide. That gives the product
# as many times the outputs, at every pixel of the input's lines. An output is then the sum of its
# columns' results, from neighbouring pixels.

cdef enum:
    WIDEST_LINE = 256  # of the input, whose sums must all be staged at once
    LINE_PIXELS = 192  # that are worked on at a time, if the lines are short
    FAR_ABOVE = -1073741824  # a line whose windows are all padding

cdef struct NarrowJob:
    const Convolution* c  # with the weight of the columns: (columns * outputs, inputs, rows, 1)
    Convolution by_columns
    DirectJob direct
    int64_t tasks


cdef inline bint columns_pay(const Convolution* c, int64_t columns) noexcept nogil:
    """The weight's `width` counts all its taps here. Adding a sum costs eight depth steps."""
    cdef int64_t outputs = c.weight.outputs, depth = c.weight.inputs * c.weight.width
    cdef int64_t unit = c.kernel.column_unit, kr = c.kernel.kr
    return (
        pixels_of(&c.out) > WINDOW_ROWS and c.x.width <= WIDEST_LINE
        and 1 < columns <= WIDEST_BLOCK // outputs
        and 8 * c.x.width * padded(columns * outputs, unit) * (padded(depth // columns, kr) + 8)
        < 7 * c.out.width * padded(outputs, unit) * (padded(depth, kr) + 8)
    )


cdef void add_columns(
    const Convolution* whole, Matrix sums, const real* padding, int64_t image, int64_t y
) noexcept nogil:
    """One line of the output. `padding` has the sums of a window that is outside the image."""
    cdef Convolution c = whole[0]  # a copy that stores to the output cannot alias
    cdef int64_t outputs = c.out.channels, columns = c.weight.outputs // outputs
    cdef int64_t x, column, place, i
    cdef const real* source
    cdef vec total
    for x in range(c.out.width):
        out, i = pixel_of(&c.out, image, y, x), 0
        while i < outputs:
            total, place = splat(0), x - c.slide.left
            for column in range(columns):
                source = element(sums, place, 0) if <size_t>place < <size_t>c.x.width else padding
                total += load_some(source + column * outputs + i, outputs - i)
                place += c.slide.dilation_across
            total = finished(&c, total, image, y, x, i, outputs - i)
            store_any(advanced(out, i, c.out.bf16), total, outputs - i, c.out.bf16)
            i += LANES


cdef void narrow_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const NarrowJob* job = <NarrowJob*>context
    cdef const Convolution* c = job.c
    cdef int64_t width = c.x.width, height = c.out.height, outputs = c.weight.outputs
    cdef int64_t line = share_start(c.out.batch * height, job.tasks, index), lines, i
    cdef int64_t end = share_start(c.out.batch * height, job.tasks, index + 1)
    cdef Matrix sums = staged_sums(&job.direct, scratch)
    cdef Product p = bare_product(0, 0, 0, sums, sums, sums)
    # The first row is multiplied like any other, since zero times an infinite weight is NaN.
    cdef PixelRun run = PixelRun(Pixel(0, FAR_ABOVE, 0), 0, 1)
    multiply_group(&job.direct, &run, 1, 0, outputs, &p, scratch)
    while line < end:
        lines = min(max(LINE_PIXELS // width, 1), end - line)
        run = PixelRun(Pixel(line // height, line % height, 0), 1, lines * width)
        multiply_group(&job.direct, &run, 1, 0, outputs, &p, scratch)
        for i in range(lines):
            add_columns(
                c, submatrix(sums, 1 + i * width, 0), sums.data, line // height, line % height
            )
            line += 1


cdef void convolve_by_columns(const Call* call, const Convolution* c) noexcept nogil:
    cdef NarrowJob job
    cdef int64_t lines = c.out.batch * c.out.height
    count_path("direct: by the window's columns")
    job.c, job.by_columns = c, c[0]
    job.by_columns.out.width, job.by_columns.slide.left = c.x.width, 0
    job.direct = direct_job(&job.by_columns, WINDOW_DEPTH)
    job.direct.width = padded(c.weight.outputs, CHANNEL_BLOCK)
    share_filters(call, &job.direct)
    cdef double cycles = c.kernel.cycles * lines * c.x.width * weight_size(&c.weight)
    job.tasks = min(tasks_for(call, cycles), lines)
    run_tasks(call, narrow_task, &job, job.tasks)
