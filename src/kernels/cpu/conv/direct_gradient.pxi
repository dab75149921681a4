# A weight's gradient as a product of the upstream gradient with the windows, whose depth is the
# pixels. It has a row for each output, and a column for each tap and input. Needs direct.pxi.


cdef void pack_windows(
    const Packed* target, const Convolution* c, const FilterBlock* block, Pixel at, int64_t pixels,
    char* scratch,
) noexcept nogil:
    """A few at a time, so that they are packed from L1."""
    cdef int64_t few = max(c.kernel.kr, 8), k = 0
    cdef Matrix windows
    cdef Runs runs
    list_runs(&runs, c, block)
    while k < pixels:
        windows = gather_windows(c, block, &runs, &at, min(few, pixels - k), scratch)
        c.kernel.pack_b(target, k, 0, &windows, min(few, pixels - k), block.taps * block.inputs)
        k += few


cdef inline int64_t sums_step(const DirectJob* job) noexcept nogil:
    """From one output's sums to the next's, in a block. It is an odd number of cache lines."""
    return padded(job.inputs * job.taps, 32) + 16


cdef inline int64_t split_size(const DirectJob* job) noexcept nogil:
    return job.blocks * job.c.weight.outputs * sums_step(job)


cdef inline real* sums_of_split(
    const DirectJob* job, int64_t split, int64_t number, int64_t output
) noexcept nogil:
    cdef int64_t row = number * job.c.weight.outputs + output
    return <real*>job.c.workspace + split * split_size(job) + row * sums_step(job)


cdef void write_filters(const Filters* f, const FilterBlock* block, Matrix sums) noexcept nogil:
    """Each output's sums go from the order of taps and inputs to the weight's, inputs and taps."""
    cdef real* target = f.data + block.first_input * f.input_step + block.first_tap
    cdef Matrix by_inputs
    cdef int64_t output
    for output in range(block.outputs):
        by_inputs = matrix(element(sums, output, 0), 1, block.inputs)
        copy_block(
            target + (block.first_output + output) * f.output_step, f.input_step, &by_inputs,
            block.inputs, block.taps,
        )


cdef void joining_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const DirectJob* job = <DirectJob*>context
    cdef int64_t number = index % job.blocks, first = index // job.blocks * JOINED_OUTPUTS, output
    cdef FilterBlock block = depth_block(job, number, first, first + JOINED_OUTPUTS)
    cdef Matrix sums = matrix(sums_of_split(job, 0, number, first), sums_step(job), 1)
    for output in range(block.outputs):
        add_in_pairs(
            element(sums, output, 0), split_size(job), job.splits, block.inputs * block.taps
        )
    write_filters(&job.c.weight, &block, sums)


cdef void direct_gradient_task(void* context, int64_t index, char* scratch) noexcept nogil:
    """One block of the weight's gradient, over one split of the pixels. `c.out` is upstream."""
    cdef const DirectJob* job = <DirectJob*>context
    cdef const Convolution* c = job.c
    cdef const Filters* f = &c.weight
    cdef int64_t split = index // (job.blocks * job.output_tasks)
    cdef int64_t across = index // job.blocks % job.output_tasks
    cdef int64_t pixel = share_start(pixels_of(&c.out), job.splits, split)
    cdef int64_t end = share_start(pixels_of(&c.out), job.splits, split + 1)
    cdef FilterBlock block = depth_block(
        job, index % job.blocks, cut(f.outputs, CHANNEL_BLOCK, job.output_tasks, across),
        cut(f.outputs, CHANNEL_BLOCK, job.output_tasks, across + 1),
    )
    cdef int64_t columns = block.taps * block.inputs
    cdef int64_t most = GRADIENT_PIXELS * (4 if c.kernel.item_bytes == 2 else 1)
    cdef Matrix upstream = transposed(rows_of(&c.out))
    cdef Matrix sums = matrix(<real*>(scratch + <int>GRADIENT_AT), sums_step(job), 1)
    if job.splits > 1:
        sums.data = sums_of_split(job, split, index % job.blocks, block.first_output)
    cdef Product p = bare_product(block.outputs, columns, 0, upstream, matrix(NULL, 0, 0), sums)
    cdef Packed windows
    while pixel < end:
        p.depth, p.a = min(most, end - pixel), submatrix(upstream, block.first_output, pixel)
        windows = packed_at(c.kernel, scratch, p.depth, columns)
        pack_windows(
            &windows, c, &block, numbered_pixel(pixel, c.out.height, c.out.width), p.depth, scratch
        )
        c.kernel.multiply(c.kernel, &p, &windows, scratch)
        pixel, p.addend = pixel + p.depth, sums
    if job.splits == 1:
        write_filters(f, &block, sums)


cdef void differentiate_directly(
    const Call* call, const Convolution* c, int64_t splits
) noexcept nogil:
    cdef DirectJob job = direct_job(c, GRADIENT_ROWS)
    cdef int64_t output_blocks = ceil_div(c.out.channels, CHANNEL_BLOCK)
    cdef int64_t others = job.blocks * splits
    job.splits, job.output_tasks = splits, max(
        ceil_div(output_blocks, GRADIENT_OUTPUT_BLOCKS),
        min(ceil_div(thread_count(call), others), output_blocks),
    )
    count_path("direct gradient: pixels split" if splits > 1 else "direct gradient: one split")
    if job.tap_blocks > 1:
        count_path("direct gradient: taps in blocks")
    if job.output_tasks < output_blocks:
        count_path("direct gradient: windows reused")
    run_tasks(call, direct_gradient_task, &job, others * job.output_tasks)
    if splits > 1:
        run_tasks(call, joining_task, &job, job.blocks * ceil_div(c.out.channels, JOINED_OUTPUTS))
