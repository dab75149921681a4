# Convolution as a product of windows with filters. A window that lies inside the image is read in
# place. One that crosses an edge is first gathered into scratch space, with its zeros.

cdef struct DirectJob:
    const Convolution* c
    int64_t inputs, taps  # of a block of the depth
    int64_t pixel_tasks, output_tasks, input_blocks, tap_blocks, splits
    const char* wanted  # for each output pixel, whether to compute it. NULL means all

# Consecutive output pixels, counted from the first of their group.
cdef struct PixelRun:
    Pixel at
    int64_t start, count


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


cdef inline void aim_at_output(
    Strip* strip, const Convolution* c, int64_t pixel, int64_t output
) noexcept nogil:
    strip.out = submatrix(matrix(c.out.data, c.out.pixel_step, 1), pixel, output)
    strip.relu = c.slide.relu
    if c.bias:
        strip.addend = matrix(c.bias + output, 0, 1)


cdef inline int64_t list_wanted(
    PixelRun* runs, const DirectJob* job, int64_t first, int64_t count
) noexcept nogil:
    """The wanted pixels of a group. Returns how many runs they make."""
    cdef int64_t found = 0, start = 0, stop
    while start < count:
        stop = start if job.wanted else count
        while stop < count and job.wanted[first + stop]:
            stop += 1
        if stop > start:
            runs[found].at = numbered_pixel(first + start, job.c.out.height, job.c.out.width)
            runs[found].start, runs[found].count = start, stop - start
            found += 1
        start = stop + 1
    return found


cdef void direct_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const DirectJob* job = <DirectJob*>context
    cdef const Convolution* c = job.c
    cdef int64_t total = c.out.batch * c.out.height * c.out.width, share = index % job.pixel_tasks
    cdef int64_t first = share_start(total, job.pixel_tasks, share)
    cdef int64_t end = share_start(total, job.pixel_tasks, share + 1)
    cdef int64_t blocks = job.input_blocks * job.tap_blocks, size = job.inputs * job.taps
    cdef int64_t output_blocks = ceil_div(c.out.channels, CHANNEL_BLOCK)
    cdef int64_t group = even_block(end - first, WINDOW_ROWS, TILE_ROWS), pixel, count, number
    cdef int64_t output, across = index // job.pixel_tasks, i
    cdef bint keeps_filters = blocks * size * CHANNEL_BLOCK * sizeof(real) <= WINDOWS_AT
    cdef real* sums = <real*>(scratch + <int>SUMS_AT)
    cdef real* filters
    cdef FilterBlock block
    cdef PixelRun runs[WINDOW_ROWS]
    cdef PixelRun run
    cdef Strip strip
    cdef bint writes_output = blocks == 1 and tile_can_finish(c), is_packed
    count_path("direct: sums to the output" if writes_output else "direct: sums staged")
    if end - first > group:
        count_path("direct: filters kept" if keeps_filters else "direct: filters packed again")
    for output in range(
        share_start(output_blocks, job.output_tasks, across),
        share_start(output_blocks, job.output_tasks, across + 1),
    ):
        pixel, is_packed = first, False
        while pixel < end:
            count = list_wanted(runs, job, pixel, min(group, end - pixel))
            for number in range(blocks if count else 0):
                block = depth_block(job, number, output * CHANNEL_BLOCK)
                filters = <real*>scratch + (number * size * CHANNEL_BLOCK if keeps_filters else 0)
                if not is_packed:
                    if tile_of(c):
                        pack_rounded_filters(filters, c, &block, scratch)
                    else:
                        pack_filters(filters, &c.weight, &block, 1, block.inputs)
                for i in range(count):
                    run = runs[i]
                    start_strip(
                        &strip, filters, block.outputs, sums + run.start * CHANNEL_BLOCK, number > 0
                    )
                    if writes_output:
                        aim_at_output(&strip, c, pixel + run.start, block.first_output)
                    if tile_of(c):
                        multiply_rounded_windows(&strip, c, &block, run.at, run.count, scratch)
                    else:
                        multiply_windows(&strip, c, &block, run.at, run.count, scratch)
            for i in range(0 if writes_output else count):
                run = runs[i]
                finish_pixels(
                    c, sums + run.start * CHANNEL_BLOCK, run.at, run.count, output * CHANNEL_BLOCK
                )
            is_packed |= keeps_filters and count > 0
            pixel += group


cdef inline int64_t tasks_for(const Call* call, double multiplications) noexcept nogil:
    """How many tasks this much work is worth."""
    cdef double cycles = multiplications / LANES * FMA_CYCLES
    cdef int64_t threads = thread_count(call)
    cdef int64_t tasks = <int64_t>max(min(cycles / THREAD_CYCLES, threads), 1)
    while 1 < tasks < MAX_TASKS_PER_THREAD * threads and cycles > 2.0 * tasks * TASK_CYCLES:
        tasks *= 2
    return tasks


cdef void convolve_directly(
    const Call* call, const Convolution* c, const char* wanted
) noexcept nogil:
    cdef int64_t pixels = c.out.batch * c.out.height * c.out.width
    cdef int64_t depth = c.weight.inputs * c.weight.height * c.weight.width
    cdef int64_t tasks = tasks_for(call, 1.0 * pixels * depth * round_up(c.out.channels, LANES))
    cdef int64_t output_blocks = ceil_div(c.out.channels, CHANNEL_BLOCK)
    cdef DirectJob job
    job.c, job.wanted = c, wanted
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
        if tile_of(c):
            count = min(2 * GRADIENT_PIXELS, end - pixel)
            pair_windows(windows, step, c, &block, at, count, scratch)
        else:
            count = min(GRADIENT_PIXELS, end - pixel)
            for i in range(count):
                gather_window(windows + i * step, c, &block, &at)
                next_pixel(&at, c.out.height, c.out.width)
        for output in range(start, stop):
            block = depth_block(job, index % blocks, output * CHANNEL_BLOCK)
            at = numbered_pixel(pixel, c.out.height, c.out.width)
            sums = <real*>scratch + (output - start) * rows * CHANNEL_BLOCK
            if tile_of(c):
                multiply_paired_windows(
                    sums, matrix(windows, 1, step), c, &block, at, count, pixel > first, upstream
                )
                continue
            for i in range(count):
                copy_run(
                    upstream + i * CHANNEL_BLOCK,
                    pixel_of(&c.out, at.image, at.y, at.x) + block.first_output, block.outputs,
                )
                next_pixel(&at, c.out.height, c.out.width)
            multiply_block(
                sums, matrix(windows, 1, step), upstream, rows, count, block.outputs, pixel > first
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
