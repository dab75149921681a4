# Convolution as a product of windows with filters. A window that lies inside the image is read in
# place, if the microkernel can do that. Any other is first gathered into scratch space, with its
# zeros. Needs windows.pxi.

cdef enum:
    WIDEST_BLOCK = 8 * CHANNEL_BLOCK  # the outputs whose staged sums fit in the scratch space
    FEWEST_TASK_PIXELS = 192
    GATHERED_ROWS = 24  # the windows that are gathered at a time, and then multiplied from L1

cdef struct DirectJob:
    const Convolution* c
    int64_t inputs, taps  # of a block of the depth
    int64_t blocks, tap_blocks
    int64_t pixel_tasks, output_tasks, splits
    int64_t width  # the outputs that are worked on at a time
    Packed filters  # all of them, if the tasks share them
    int64_t packed_outputs  # by each task that packs those
    const char* wanted  # for each output pixel, whether to compute it. NULL means all

# Consecutive output pixels, counted from the first of their group.
cdef struct PixelRun:
    Pixel at
    int64_t start, count


cdef DirectJob direct_job(const Convolution* c, int64_t limit) noexcept nogil:
    """A block of the depth is whole windows of as many inputs as fit, or else a part of one."""
    cdef int64_t taps = c.weight.height * c.weight.width, unit = max(LANES, c.kernel.kr)
    cdef DirectJob job
    memset(&job, 0, sizeof(job))
    job.c, job.taps = c, even_block(taps, limit, 1)
    cdef int64_t most = limit // job.taps
    while unit > most:
        unit = LANES if unit > LANES else 1
    job.inputs = min(even_block(c.weight.inputs, most - most % unit, unit), c.weight.inputs)
    job.tap_blocks = ceil_div(taps, job.taps)
    job.blocks = job.tap_blocks * ceil_div(c.weight.inputs, job.inputs)
    return job


cdef inline FilterBlock depth_block(
    const DirectJob* job, int64_t number, int64_t output, int64_t end
) noexcept nogil:
    cdef const Filters* f = &job.c.weight
    cdef int64_t input = number // job.tap_blocks * job.inputs
    cdef int64_t tap = number % job.tap_blocks * job.taps
    return FilterBlock(
        output, min(f.outputs, end) - output, input, min(f.inputs - input, job.inputs), tap,
        min(f.height * f.width - tap, job.taps),
    )


cdef inline int64_t packed_depth(const DirectJob* job) noexcept nogil:
    """Of one block."""
    return padded(job.inputs * job.taps, job.c.kernel.kr)


cdef inline Packed packed_filters(const DirectJob* job, char* data) noexcept nogil:
    return packed_at(job.c.kernel, data, job.blocks * packed_depth(job), job.c.weight.outputs)


cdef void packing_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const DirectJob* job = <DirectJob*>context
    cdef int64_t number = index % job.blocks, output = index // job.blocks * job.packed_outputs
    cdef Packed target = packed_from(job.filters, number * packed_depth(job), 0)
    cdef FilterBlock block = depth_block(job, number, output, output + job.packed_outputs)
    pack_filters(&target, output, job.c, block, <real*>scratch)


cdef void share_filters(const Call* call, DirectJob* job) noexcept nogil:
    """Pack them all into the workspace, in narrow blocks if there would be too few tasks."""
    cdef int64_t outputs = job.c.weight.outputs
    count_path("direct: filters packed once")
    job.filters, job.packed_outputs = packed_filters(job, job.c.workspace), CHANNEL_BLOCK
    if job.blocks * outputs < 2 * thread_count(call) * CHANNEL_BLOCK:
        job.packed_outputs = LANES
    if packed_bytes(&job.filters) < SHARE_WORK * sizeof(real):
        job.packed_outputs = outputs
    run_tasks(call, packing_task, job, job.blocks * ceil_div(outputs, job.packed_outputs))


cdef void multiply_in_place(
    Strip* strip, const Convolution* c, const FilterBlock* block, const Runs* runs, Pixel at,
    int64_t pixels, char* scratch,
) noexcept nogil:
    """The strip is aimed at the block's filters, and at where the sums go."""
    cdef const real* starts[MOST_ROWS]
    cdef int64_t step = c.slide.stride_across * c.x.pixel_step, height, r
    cdef Pixel first, last
    cdef bint inside
    strip.run_offsets, strip.runs = runs.offsets, runs.count
    while pixels:
        height, first = strip_height(c.kernel, pixels), at
        last = Pixel(at.image, at.y, at.x + height - 1)
        starts[0] = window_inside(c, &at)
        inside = last.x < c.out.width and starts[0] != NULL and window_inside(c, &last) != NULL
        if inside:  # so are the windows between them
            for r in range(1, height):
                starts[r] = starts[r - 1] + step
            at.x = last.x
            next_pixel(&at, c.out.height, c.out.width)
        else:
            inside = True
            for r in range(height):
                starts[r] = window_inside(c, &at)
                inside &= starts[r] != NULL
                next_pixel(&at, c.out.height, c.out.width)
        if inside:
            count_path("direct: windows in place")
            strip.starts, strip.p.depth = starts, runs.length
        else:
            count_path("direct: windows gathered")
            strip.starts, strip.p.depth = NULL, runs.count * runs.length
            strip.p.a = gather_windows(c, block, runs, &first, height, scratch)
        strip.p.rows, pixels = height, pixels - height
        c.kernel.multiply_strip(strip, NULL)
        move_output(&strip.p, height, 0)


cdef void multiply_windows(
    Product* p, bint adding, const Packed* filters, const Convolution* c, const FilterBlock* block,
    Pixel at, char* scratch,
) noexcept nogil:
    """The product has a row for each pixel from `at` on, and says where the sums go."""
    cdef int64_t pixels = p.rows
    cdef Runs runs
    cdef Strip strip
    list_runs(&runs, c, block)
    if c.kernel.in_place == ANYTHING and not c.x.bf16:
        strip.p, strip.b, strip.adding = p[0], panels_of(filters, 0, p.columns), adding
        multiply_in_place(&strip, c, block, &runs, at, pixels, scratch)
        return
    count_path("direct: all windows gathered")
    p.depth = padded(block.taps * block.inputs, c.kernel.kr)
    if adding:
        p.addend = p.out
    while pixels:
        p.rows = min(pixels, max(c.kernel.mr, GATHERED_ROWS))
        p.a = gather_windows(c, block, &runs, &at, p.rows, scratch)
        c.kernel.multiply(c.kernel, p, filters, scratch)
        move_output(p, p.rows, 0)
        pixels -= p.rows


cdef void finish_pixels(
    const Convolution* whole, Matrix sums, Pixel at, int64_t pixels, int64_t output, int64_t count
) noexcept nogil:
    cdef Convolution c = whole[0]  # a copy that stores to the output cannot alias
    cdef int64_t i, pixel
    cdef vec values
    for pixel in range(pixels):
        out, i = pixel_of(&c.out, at.image, at.y, at.x), 0
        while i < count:
            values = load_some(element(sums, pixel, 0) + i, count - i)
            values = finished(&c, values, at.image, at.y, at.x, output + i, count - i)
            store_any(advanced(out, output + i, c.out.bf16), values, count - i, c.out.bf16)
            i += LANES
        next_pixel(&at, c.out.height, c.out.width)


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


cdef inline Matrix staged_sums(const DirectJob* job, char* scratch) noexcept nogil:
    cdef int64_t step = job.width + (LANES if job.width > CHANNEL_BLOCK else 0)
    return matrix(<real*>(scratch + <int>SUMS_AT), step, 1)


cdef void multiply_group(
    const DirectJob* job, const PixelRun* runs, int64_t count, int64_t output, int64_t end,
    Product* results, char* scratch,
) noexcept nogil:
    """Some pixels and some outputs, whose sums stay in cache over all the blocks of the depth.

    The product says where those of the group's first pixel go, and how they are finished.
    """
    cdef const Convolution* c = job.c
    cdef int64_t number, i
    cdef FilterBlock block
    cdef Packed filters
    cdef Product p
    for number in range(job.blocks if count else 0):
        block = depth_block(job, number, output, end)
        filters = packed_from(job.filters, number * packed_depth(job), output)
        if not filters.data:
            filters = packed_at(c.kernel, scratch, packed_depth(job), block.outputs)
            pack_filters(&filters, 0, c, block, <real*>(scratch + <int>WINDOWS_AT))
        for i in range(count):
            p = results[0]
            p.rows, p.columns = runs[i].count, block.outputs
            move_output(&p, runs[i].start, 0)
            multiply_windows(&p, number > 0, &filters, c, &block, runs[i].at, scratch)


cdef void convolve_group(
    const DirectJob* job, int64_t pixel, int64_t pixels, int64_t output, int64_t end, char* scratch
) noexcept nogil:
    cdef const Convolution* c = job.c
    cdef PixelRun runs[WINDOW_ROWS]
    cdef int64_t count = list_wanted(runs, job, pixel, pixels), i
    cdef Matrix sums = staged_sums(job, scratch)
    cdef Product p = bare_product(0, 0, 0, sums, sums, sums)
    cdef bint finishes = (
        job.blocks == 1 and c.scale == NULL and c.addend.data == NULL and is_one_matrix(&c.out)
    )
    count_path("direct: sums to the output" if finishes else "direct: sums staged")
    if finishes:
        p.out = submatrix(rows_of(&c.out), pixel, output)
        p.addend, p.relu = matrix(c.bias + output if c.bias else NULL, 0, 1), c.slide.relu
    multiply_group(job, runs, count, output, end, &p, scratch)
    for i in range(0 if finishes else count):
        finish_pixels(
            c, submatrix(sums, runs[i].start, 0), runs[i].at, runs[i].count, output, end - output
        )


cdef inline int64_t cut(int64_t total, int64_t unit, int64_t parts, int64_t index) noexcept nogil:
    return min(share_start(ceil_div(total, unit), parts, index) * unit, total)


cdef void direct_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const DirectJob* job = <DirectJob*>context
    cdef const Convolution* c = job.c
    cdef int64_t share = index // job.output_tasks, across = index % job.output_tasks, pixel
    cdef int64_t first = cut(pixels_of(&c.out), c.kernel.mr, job.pixel_tasks, share)
    cdef int64_t end = cut(pixels_of(&c.out), c.kernel.mr, job.pixel_tasks, share + 1)
    cdef int64_t output = cut(c.out.channels, CHANNEL_BLOCK, job.output_tasks, across)
    cdef int64_t stop = cut(c.out.channels, CHANNEL_BLOCK, job.output_tasks, across + 1)
    cdef int64_t group = even_block(end - first, WINDOW_ROWS, c.kernel.mr)
    while output < stop:
        pixel = first
        while pixel < end:
            convolve_group(
                job, pixel, min(group, end - pixel), output, min(output + job.width, stop), scratch
            )
            pixel += group
        output += job.width


cdef inline int64_t tasks_for(const Call* call, double cycles) noexcept nogil:
    """How many tasks this much work is worth."""
    cdef int64_t threads = thread_count(call)
    cdef int64_t tasks = <int64_t>max(min(cycles / THREAD_CYCLES, threads), 1)
    while 1 < tasks < MAX_TASKS_PER_THREAD * threads and cycles > 2.0 * tasks * TASK_CYCLES:
        tasks *= 2
    return tasks


cdef void convolve_directly(
    const Call* call, const Convolution* c, const char* wanted
) noexcept nogil:
    cdef DirectJob job = direct_job(c, WINDOW_DEPTH)
    cdef int64_t pixels = pixels_of(&c.out), outputs = padded(c.out.channels, LANES)
    cdef int64_t depth = packed_depth(&job), output_blocks = ceil_div(outputs, CHANNEL_BLOCK)
    cdef int64_t tasks = tasks_for(call, c.kernel.cycles * pixels * job.blocks * depth * outputs)
    # The filters take a third of L2, beside the sums.
    cdef int64_t room = min(call.machine.l2_bytes // 3, PRODUCT_SCRATCH // 2)
    job.width = room // (depth * c.kernel.item_bytes) & -CHANNEL_BLOCK
    job.width = max(min(job.width, WIDEST_BLOCK, output_blocks * CHANNEL_BLOCK), CHANNEL_BLOCK)
    job.wanted = wanted
    if pixels > WINDOW_ROWS:
        share_filters(call, &job)
    # A task reads all of its filters for each group of pixels, so those groups are not made short.
    job.pixel_tasks = max(min(tasks, pixels // FEWEST_TASK_PIXELS), 1)
    job.output_tasks = min(ceil_div(tasks, job.pixel_tasks), output_blocks)
    job.pixel_tasks = min(tasks // job.output_tasks, ceil_div(pixels, c.kernel.mr))
    if job.blocks > 1:
        count_path("direct: taps in blocks" if job.tap_blocks > 1 else "direct: inputs in blocks")
    if job.output_tasks > 1:
        count_path("direct: outputs shared")
    if job.pixel_tasks > 1:
        count_path("direct: pixels shared")
    run_tasks(call, direct_task, &job, job.pixel_tasks * job.output_tasks)
