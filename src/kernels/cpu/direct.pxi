# Convolution as a product of windows with filters. A window that lies inside the image is read in
# place. One that crosses an edge is first gathered into scratch space, with its zeros.

cdef enum:
    # Places in the scratch space, in bytes. The packed filters come first.
    WINDOWS_AT = 2097152
    SUMS_AT = 3145728

cdef struct DirectJob:
    const Convolution* c
    int64_t inputs, taps  # of a block of the depth
    int64_t pixel_tasks, output_tasks, input_blocks, tap_blocks, splits


cdef inline void choose_depth_blocks(DirectJob* job, int64_t limit) noexcept nogil:
    """Whole windows of as many inputs as fit in the limit, or else parts of one input's."""
    cdef const Filters* f = &job.c.weight
    job.taps = even_block(f.height * f.width, limit, 1)
    cdef int64_t most = limit // job.taps, unit = LANES if most >= LANES else 1
    job.inputs = min(even_block(f.inputs, most - most % unit, unit), f.inputs)
    job.input_blocks = ceil_div(f.inputs, job.inputs)
    job.tap_blocks = ceil_div(f.height * f.width, job.taps)


cdef inline FilterBlock depth_block(
    const DirectJob* job, int64_t number, int64_t output
) noexcept nogil:
    cdef const Filters* f = &job.c.weight
    cdef int64_t input = number // job.tap_blocks * job.inputs
    cdef int64_t tap = number % job.tap_blocks * job.taps
    return FilterBlock(
        output, min(f.outputs - output, CHANNEL_BLOCK), input, min(f.inputs - input, job.inputs),
        tap, min(f.height * f.width - tap, job.taps),
    )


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


cdef void multiply_windows(
    Strip* strip, const Convolution* c, const FilterBlock* block, Pixel at, int64_t pixels,
    char* scratch,
) noexcept nogil:
    """The strip is aimed at the block's filters, and at where the sums go."""
    cdef int64_t offsets[WINDOW_DEPTH]
    cdef int64_t runs = list_runs(offsets, c, block), depth = block.taps * block.inputs
    cdef int64_t step = round_up(depth, LANES) + LANES, start = 0, height, r
    cdef real* gathered = <real*>(scratch + <int>WINDOWS_AT)
    cdef Pixel rows[TILE_ROWS]
    cdef int64_t run_length = depth // runs
    cdef bint inside
    while pixels:
        height, inside = strip_height(pixels), True
        for r in range(height):
            rows[r], strip.a[r] = at, window_inside(c, &at)
            inside &= strip.a[r] != NULL
            next_pixel(&at, c.out.height, c.out.width)
        if inside:
            count_path("direct: windows in place")
            strip.run_offsets, strip.runs, strip.run_length = offsets, runs, run_length
        else:
            count_path("direct: windows gathered")
            strip.run_offsets, strip.runs, strip.run_length = &start, 1, depth
            for r in range(height):
                strip.a[r] = gathered + r * step
                gather_window(gathered + r * step, c, block, &rows[r])
        multiply_strip(strip, height)
        pixels -= height


cdef void finish_pixels(
    const Convolution* whole, const real* sums, Pixel at, int64_t pixels, int64_t output
) noexcept nogil:
    cdef Convolution c = whole[0]  # a copy that stores to the output cannot alias
    cdef int64_t count = min(c.out.channels - output, CHANNEL_BLOCK), i, _pixel
    cdef real* out
    for _pixel in range(pixels):
        out, i = pixel_of(&c.out, at.image, at.y, at.x) + output, 0
        while i < count:
            store_some(
                out + i,
                finished(
                    &c, load_some(sums + i, count - i), at.image, at.y, at.x, output + i, count - i
                ),
                count - i,
            )
            i += LANES
        sums += CHANNEL_BLOCK
        next_pixel(&at, c.out.height, c.out.width)


cdef inline bint tile_can_finish(const Convolution* c) noexcept nogil:
    """Whether the output is one matrix, and needs only what the tile does in registers."""
    return (
        c.scale == NULL and c.addend.data == NULL
        and c.out.line_step == c.out.width * c.out.pixel_step
        and c.out.image_step == c.out.height * c.out.line_step
    )


cdef void direct_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const DirectJob* job = <DirectJob*>context
    cdef const Convolution* c = job.c
    cdef int64_t total = c.out.batch * c.out.height * c.out.width, share = index % job.pixel_tasks
    cdef int64_t first = share_start(total, job.pixel_tasks, share)
    cdef int64_t end = share_start(total, job.pixel_tasks, share + 1)
    cdef int64_t blocks = job.input_blocks * job.tap_blocks, size = job.inputs * job.taps
    cdef int64_t output_blocks = ceil_div(c.out.channels, CHANNEL_BLOCK)
    cdef int64_t group = even_block(end - first, WINDOW_ROWS, TILE_ROWS), pixel, count, number
    cdef int64_t output, across = index // job.pixel_tasks
    cdef bint keeps_filters = blocks * size * CHANNEL_BLOCK * sizeof(real) <= WINDOWS_AT
    cdef real* sums = <real*>(scratch + <int>SUMS_AT)
    cdef real* filters
    cdef FilterBlock block
    cdef Pixel at
    cdef Strip strip
    cdef bint writes_output = blocks == 1 and tile_can_finish(c)
    count_path("direct: sums to the output" if writes_output else "direct: sums staged")
    if end - first > group:
        count_path("direct: filters kept" if keeps_filters else "direct: filters packed again")
    for output in range(
        share_start(output_blocks, job.output_tasks, across),
        share_start(output_blocks, job.output_tasks, across + 1),
    ):
        pixel = first
        while pixel < end:
            at, count = numbered_pixel(pixel, c.out.height, c.out.width), min(group, end - pixel)
            for number in range(blocks):
                block = depth_block(job, number, output * CHANNEL_BLOCK)
                filters = <real*>scratch + (number * size * CHANNEL_BLOCK if keeps_filters else 0)
                if pixel == first or not keeps_filters:
                    pack_filters(filters, &c.weight, &block, 1, block.inputs)
                start_strip(&strip, filters, block.outputs, sums, number > 0)
                if writes_output:
                    strip.out = submatrix(
                        matrix(c.out.data, c.out.pixel_step, 1), pixel, block.first_output
                    )
                    strip.relu = c.slide.relu
                    if c.bias:
                        strip.addend = matrix(c.bias + block.first_output, 0, 1)
                multiply_windows(&strip, c, &block, at, count, scratch)
            if not writes_output:
                finish_pixels(c, sums, at, count, output * CHANNEL_BLOCK)
            pixel += count


cdef inline int64_t tasks_for(const Call* call, double multiplications) noexcept nogil:
    """How many tasks this much work is worth."""
    cdef double cycles = multiplications / LANES * FMA_CYCLES
    cdef int64_t threads = thread_count(call)
    cdef int64_t tasks = <int64_t>max(min(cycles / THREAD_CYCLES, threads), 1)
    while 1 < tasks < MAX_TASKS_PER_THREAD * threads and cycles > 2.0 * tasks * TASK_CYCLES:
        tasks *= 2
    return tasks


cdef void convolve_directly(const Call* call, const Convolution* c) noexcept nogil:
    cdef int64_t pixels = c.out.batch * c.out.height * c.out.width
    cdef int64_t depth = c.weight.inputs * c.weight.height * c.weight.width
    cdef int64_t tasks = tasks_for(call, 1.0 * pixels * depth * round_up(c.out.channels, LANES))
    cdef int64_t output_blocks = ceil_div(c.out.channels, CHANNEL_BLOCK)
    cdef DirectJob job
    job.c = c
    choose_depth_blocks(&job, WINDOW_DEPTH)
    # Each task packs its own filters, so pixels are shared out only in long runs, or if need be.
    job.pixel_tasks = max(min(tasks, pixels // (2 * WINDOW_ROWS)), 1)
    job.output_tasks = min(ceil_div(tasks, job.pixel_tasks), output_blocks)
    job.pixel_tasks = min(ceil_div(tasks, job.output_tasks), ceil_div(pixels, TILE_ROWS))
    if job.tap_blocks > 1 or job.input_blocks > 1:
        count_path("direct: taps in blocks" if job.tap_blocks > 1 else "direct: inputs in blocks")
    if job.output_tasks > 1:
        count_path("direct: outputs shared")
    if job.pixel_tasks > 1:
        count_path("direct: pixels shared")
    run_tasks(call, direct_task, &job, job.pixel_tasks * job.output_tasks)


cdef void direct_gradient_task(void* context, int64_t index, char* scratch) noexcept nogil:
    """One block of the weight's gradient, over one split of the pixels. `c.out` is upstream."""
    cdef const DirectJob* job = <DirectJob*>context
    cdef const Convolution* c = job.c
    cdef int64_t blocks = job.input_blocks * job.tap_blocks
    cdef int64_t split = index // (blocks * job.output_tasks), across = index // blocks
    cdef int64_t total = c.out.batch * c.out.height * c.out.width
    cdef int64_t pixel = share_start(total, job.splits, split), first = pixel
    cdef int64_t end = share_start(total, job.splits, split + 1)
    cdef int64_t output_blocks = ceil_div(c.out.channels, CHANNEL_BLOCK)
    cdef int64_t start = share_start(output_blocks, job.output_tasks, across % job.output_tasks)
    cdef int64_t stop = share_start(output_blocks, job.output_tasks, across % job.output_tasks + 1)
    cdef FilterBlock block = depth_block(job, index % blocks, 0)
    cdef int64_t rows = block.taps * block.inputs, count, output, i
    # An odd number of vectors, so that a column of the windows does not fall in few cache sets.
    cdef int64_t step = (ceil_div(rows, LANES) + 1 | 1) * LANES
    cdef real* windows = <real*>(scratch + <int>WINDOWS_AT)
    cdef real* upstream = <real*>(scratch + <int>SUMS_AT)
    cdef Filters gradient = c.weight
    cdef Pixel at
    gradient.data += split * gradient.split_step
    while pixel < end:
        at = numbered_pixel(pixel, c.out.height, c.out.width)
        count = min(GRADIENT_PIXELS, end - pixel)
        for i in range(count):
            gather_window(windows + i * step, c, &block, &at)
            next_pixel(&at, c.out.height, c.out.width)
        for output in range(start, stop):
            block = depth_block(job, index % blocks, output * CHANNEL_BLOCK)
            at = numbered_pixel(pixel, c.out.height, c.out.width)
            for i in range(count):
                copy_run(
                    upstream + i * CHANNEL_BLOCK,
                    pixel_of(&c.out, at.image, at.y, at.x) + block.first_output, block.outputs,
                )
                next_pixel(&at, c.out.height, c.out.width)
            multiply_block(
                <real*>scratch + (output - start) * rows * CHANNEL_BLOCK, matrix(windows, 1, step),
                upstream, rows, count, block.outputs, pixel > first,
            )
        pixel += count
    for output in range(start, stop):
        block = depth_block(job, index % blocks, output * CHANNEL_BLOCK)
        unpack_filters(
            &gradient, &block, <real*>scratch + (output - start) * rows * CHANNEL_BLOCK, 1,
            block.inputs,
        )


cdef void differentiate_directly(
    const Call* call, const Convolution* c, int64_t splits
) noexcept nogil:
    cdef int64_t output_blocks = ceil_div(c.out.channels, CHANNEL_BLOCK), others
    cdef DirectJob job
    job.c, job.splits = c, splits
    choose_depth_blocks(&job, GRADIENT_ROWS)
    others = job.input_blocks * job.tap_blocks * splits
    job.output_tasks = max(
        ceil_div(output_blocks, GRADIENT_OUTPUT_BLOCKS),
        min(ceil_div(thread_count(call), others), output_blocks),
    )
    count_path("direct gradient: pixels split" if splits > 1 else "direct gradient: one split")
    if job.tap_blocks > 1:
        count_path("direct gradient: taps in blocks")
    if job.output_tasks < output_blocks:
        count_path("direct gradient: windows reused")
    run_tasks(call, direct_gradient_task, &job, others * job.output_tasks)
