# A weight's gradient by Winograd's transform. Needs winograd.pxi.
#
# A filter's rounding errors are relative to the largest of its sums at the points. The filter is
# *faint* if a tap's gradient is far smaller than that. A few are by chance, but a third of those of
# one input or output are only if a tap's window is zero, or if a huge pixel lies just outside it.
# The gradients of those inputs and outputs are summed again, term by term.

cdef enum:
    FAINT_CONTRAST = 4096  # it is usually about 10

# For each input and each output of a block: positive if over a third of its filters are faint.
cdef struct Votes:
    real inputs[CHANNEL_BLOCK]
    real outputs[CHANNEL_BLOCK]


cdef inline vec largest_point(const real* sums, int64_t step) noexcept nogil:
    cdef vec most[PATCH]
    cdef int i, j
    for i in range(PATCH):
        most[i] = vabs(load(sums + i * PATCH * step))
        for j in range(1, PATCH):
            most[i] = larger(most[i], vabs(load(sums + (i * PATCH + j) * step)))
    for i in range(1, PATCH):
        most[0] = larger(most[0], most[i])
    return most[0]


cdef void write_gradient(
    WinogradJob* job, const Filters* gradient, const FilterBlock* whole, const real* sums,
    real* staging, Votes* votes,
) noexcept nogil:
    cdef FilterBlock block = whole[0]
    cdef int64_t done = 0, step = point_step_for(CHANNEL_BLOCK), input, at
    cdef vec zeros = splat(0), value, total, least, largest, vote, votes_of_input
    cdef vec v[POINTS]
    cdef Matrix by_outputs = matrix(staging, 1, CHANNEL_BLOCK)
    cdef int tap
    memset(votes, 0, sizeof(Votes))
    while done < whole.inputs:
        block.first_input, block.inputs = whole.first_input + done, min(whole.inputs - done, LANES)
        for input in range(done, done + block.inputs):
            at, votes_of_input = 0, splat(0)
            while at < block.outputs:
                largest = largest_point(sums + input * CHANNEL_BLOCK + at, step)
                largest = keep_some(largest, splat(0), block.outputs - at)
                load_points(v, sums + input * CHANNEL_BLOCK + at, step, 3)
                total, least = splat(0), largest
                for tap in range(9):
                    value = v[tap // 3 * PATCH + tap % 3]
                    store(staging + ((input - done) * 9 + tap) * CHANNEL_BLOCK + at, value)
                    total, least = total + value, smaller(vabs(value), least)
                zeros = keep_some(fma(total, splat(0), zeros), zeros, block.outputs - at)
                # A faint filter outvotes two others, and one that is all zeros has no vote.
                vote = select(less(splat(0), largest), splat(-1), splat(0))
                vote = select(less(least * splat(FAINT_CONTRAST), largest), splat(2), vote)
                votes_of_input += vote
                store(&votes.outputs[at], load(&votes.outputs[at]) + vote)
                at += LANES
            votes.inputs[input] = sum_lanes(votes_of_input)
        copy_block(
            gradient.data + block.first_output * gradient.output_step + block.first_input * 9,
            gradient.output_step, &by_outputs, block.outputs, block.inputs * 9,
        )
        done += block.inputs
    if any_lane(not_equal(zeros, zeros)):
        relaxed_store(&job.spoiled, True)


cdef inline void add_multiple(
    real* sums, real factor, const real* values, int64_t count
) noexcept nogil:
    cdef int64_t at = 0
    while at < count:
        store(sums + at, fma(splat(factor), load_some(values + at, count - at), load(sums + at)))
        at += LANES


cdef inline bint add_pixel(
    real* sums, const Convolution* c, const FilterBlock* row, const Pixel* at
) noexcept nogil:
    """Add an output pixel's terms to a run of sums for each tap. Returns whether it had any."""
    cdef const real* g = pixel_of(&c.out, at.image, at.y, at.x) + row.first_output
    cdef const real* x
    cdef int64_t down, across, tap
    if row.outputs == 1 and g[0] == 0:
        return False
    for tap in range(9):
        down, across = at.y - c.slide.top + tap // 3, at.x - c.slide.left + tap % 3
        if 0 <= down < c.x.height and 0 <= across < c.x.width:
            x = pixel_of(&c.x, at.image, down, across) + row.first_input
            if row.outputs == 1:
                add_multiple(sums + tap * CHANNEL_BLOCK, g[0], x, row.inputs)
            elif x[0] != 0:
                add_multiple(sums + tap * CHANNEL_BLOCK, x[0], g, row.outputs)
    return True


cdef void redo_filters(
    const Convolution* c, FilterBlock row, int64_t first, int64_t end, real* partial
) noexcept nogil:
    """Sum the gradient of one input's or one output's filters over some pixels.

    That channel is usually a nearly dead one. Skipping its zeros is far quicker than the direct
    kernel, which would gather every window.
    """
    cdef const Filters* f = &c.weight
    cdef real* totals = partial + 9 * CHANNEL_BLOCK
    cdef real* target = f.data + row.first_output * f.output_step + row.first_input * f.input_step
    cdef int64_t step = f.input_step if row.outputs == 1 else f.output_step, added, i, tap
    cdef Pixel at = numbered_pixel(first, c.out.height, c.out.width)
    memset(totals, 0, 9 * CHANNEL_BLOCK * sizeof(real))
    while first < end:
        memset(partial, 0, 9 * CHANNEL_BLOCK * sizeof(real))
        added = 0
        while first < end and added < GRADIENT_PIXELS:
            added += add_pixel(partial, c, &row, &at)
            next_pixel(&at, c.out.height, c.out.width)
            first += 1
        add_multiple(totals, 1, partial, 9 * CHANNEL_BLOCK)
    for i in range(row.inputs * row.outputs):
        for tap in range(9):
            target[i * step + tap] = totals[tap * CHANNEL_BLOCK + i]


cdef void redo_faint_filters(
    const Convolution* c, const FilterBlock* block, const Votes* votes, int64_t first, int64_t end,
    real* scratch,
) noexcept nogil:
    cdef FilterBlock row = block[0]
    cdef int64_t at, redone = 0
    for at in range(block.outputs):
        if votes.outputs[at] > 0:
            count_path("winograd gradient: an output redone")
            row.first_output, row.outputs, redone = block.first_output + at, 1, redone + 1
            redo_filters(c, row, first, end, scratch)
    row = block[0]
    for at in range(block.inputs if redone < block.outputs else 0):
        if votes.inputs[at] > 0:
            count_path("winograd gradient: an input redone")
            row.first_input, row.inputs = block.first_input + at, 1
            redo_filters(c, row, first, end, scratch)


cdef inline int64_t first_pixel(const WinogradJob* job, int64_t line) noexcept nogil:
    """Of a line of tiles, counted through the whole batch."""
    cdef const Image* out = &job.c.out
    return (line // job.down * out.height + line % job.down * TILE) * out.width


cdef void join_splits_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const WinogradJob* job = <WinogradJob*>context
    cdef const Filters* f = &job.c.weight
    cdef int64_t size = f.inputs * 9, output
    for output in range(index * JOINED_OUTPUTS, min((index + 1) * JOINED_OUTPUTS, f.outputs)):
        sums = <real*>job.c.workspace + output * size
        add_in_pairs(sums, weight_size(f), job.splits, size)
        copy_line(f.data + output * size, sums, 1, size)


cdef void winograd_gradient_task(void* context, int64_t index, char* scratch) noexcept nogil:
    """One block of the weight's gradient, over one split of the lines. `c.out` is upstream."""
    cdef WinogradJob* job = <WinogradJob*>context
    cdef const Convolution* c = job.c
    cdef int64_t input_blocks = ceil_div(c.weight.inputs, CHANNEL_BLOCK)
    cdef int64_t split = index // (input_blocks * job.output_tasks)
    cdef FilterBlock block = square_block(
        &c.weight, index // input_blocks % job.output_tasks, index % input_blocks
    )
    cdef int64_t top = share_start(c.out.batch * job.down, job.splits, split)
    cdef int64_t bottom = share_start(c.out.batch * job.down, job.splits, split + 1)
    cdef int64_t first = top * job.across, end = bottom * job.across, number = first
    cdef int64_t tiles, row, point
    cdef int64_t most = even_block(end - first, GRADIENT_TILES, 1), step = point_step_for(most)
    cdef real* patches = <real*>scratch
    cdef real* upstream = <real*>(scratch + <int>POINT_FILTERS_AT)
    cdef real* sums = <real*>(scratch + <int>POINT_SUMS_AT)
    cdef Convolution share = c[0]
    cdef Votes votes
    cdef Pixel tile = numbered_pixel(first, job.down, job.across)
    if job.splits > 1:
        share.weight.data = <real*>c.workspace + split * weight_size(&c.weight)
    while number < end:
        tiles = min(most, end - number)
        transform_patches(
            patches, step, job, tile, tiles, block.first_input, block.inputs, 0, False
        )
        for row in range(tiles):
            transform_upstream(
                upstream + row * CHANNEL_BLOCK, step, &c.out, tile.image, tile.y * TILE,
                tile.x * TILE, block.first_output, block.outputs,
            )
            next_pixel(&tile, job.down, job.across)
        for point in range(POINTS):
            multiply_point(
                c.plain_kernel, sums + point * point_step_for(CHANNEL_BLOCK),
                matrix(patches + point * step, 1, CHANNEL_BLOCK), upstream + point * step,
                block.inputs, tiles, block.outputs, number > first,
            )
        number += tiles
    write_gradient(job, &share.weight, &block, sums, <real*>(scratch + <int>STAGING_AT), &votes)
    redo_faint_filters(
        &share, &block, &votes, first_pixel(job, top), first_pixel(job, bottom), <real*>scratch
    )


cdef bint differentiate_by_transform(
    const Call* call, const Convolution* c, int64_t splits
) noexcept nogil:
    cdef WinogradJob job = start_job(c)
    job.splits, job.output_tasks = splits, ceil_div(c.weight.outputs, CHANNEL_BLOCK)
    count_path("winograd gradient: tiles split" if splits > 1 else "winograd gradient: one split")
    run_tasks(
        call, winograd_gradient_task, &job,
        splits * job.output_tasks * ceil_div(c.weight.inputs, CHANNEL_BLOCK),
    )
    if splits > 1 and not job.spoiled:
        run_tasks(call, join_splits_task, &job, ceil_div(c.weight.outputs, JOINED_OUTPUTS))
    return not job.spoiled
