# Convolution by Winograd's transform, a block of tiles at a time, so that the points stay in cache.
#
# A NaN or an infinity spreads over its whole tile there. So these say whether every result was
# finite, and if not, their caller starts again directly.

cdef enum:
    # Places in the scratch space, in bytes. The transformed patches come first.
    POINT_FILTERS_AT = 2621440
    POINT_SUMS_AT = 3325952
    STAGING_AT = 4063232

cdef struct WinogradJob:
    const Convolution* c
    real* filters  # the transformed weight, or NULL if each task transforms what it needs
    int64_t down, across, tiles  # along the image's axes, and in all
    int64_t block_tiles, tile_blocks, tile_tasks, output_tasks, splits
    int64_t spoiled  # whether a result was not finite


cdef inline int64_t point_step_for(int64_t rows) noexcept nogil:
    """Between the points of a block. The extra cache line spreads them over the cache's sets."""
    return rows * CHANNEL_BLOCK + LINE_BYTES // sizeof(real)


cdef inline WinogradJob start_job(const Convolution* c) noexcept nogil:
    cdef WinogradJob job
    memset(&job, 0, sizeof(job))
    job.c = c
    job.down, job.across = ceil_div(c.out.height, TILE), ceil_div(c.out.width, TILE)
    job.tiles = c.out.batch * job.down * job.across
    return job


cdef inline FilterBlock square_block(
    const Filters* f, int64_t output, int64_t input
) noexcept nogil:
    """The block of filters with these numbers."""
    output, input = output * CHANNEL_BLOCK, input * CHANNEL_BLOCK
    return FilterBlock(
        output, min(f.outputs - output, CHANNEL_BLOCK), input, min(f.inputs - input, CHANNEL_BLOCK),
        0, 9,
    )


cdef inline void transform_patches(
    real* target, int64_t point_step, const WinogradJob* job, Pixel tile, int64_t tiles,
    int64_t first, int64_t count, int64_t block_step,
) noexcept nogil:
    """A row for each tile. Each CHANNEL_BLOCK of the inputs lies `block_step` after the last."""
    cdef const Convolution* c = job.c
    cdef int64_t reach = 2 if c.slide.dilation_down < 0 else 0, row, block
    for row in range(tiles):
        for block in range(ceil_div(count, CHANNEL_BLOCK)):
            transform_patch(
                target + block * block_step + row * CHANNEL_BLOCK, point_step, &c.x, tile.image,
                tile.y * TILE - c.slide.top - reach, tile.x * TILE - c.slide.left - reach,
                first + block * CHANNEL_BLOCK, min(count - block * CHANNEL_BLOCK, CHANNEL_BLOCK),
            )
        next_pixel(&tile, job.down, job.across)


cdef inline vec write_tile(
    const Convolution* c, const real* sums, int64_t point_step, const Pixel* tile, int64_t channel,
    int64_t count, bint is_simple, vec zeros,
) noexcept nogil:
    """Returns `zeros`, with NaN in any lane that met a value that is not finite."""
    cdef int64_t y = tile.y * TILE, x = tile.x * TILE
    cdef real* corner = pixel_of(&c.out, tile.image, y, x) + channel
    cdef vec v[POINTS]
    cdef vec value
    cdef int i, j
    load_points(v, sums, point_step, TILE)
    for i in range(TILE):
        value = (v[i * PATCH] + v[i * PATCH + 1]) + (v[i * PATCH + 2] + v[i * PATCH + 3])
        zeros = fma(value, splat(0), zeros)
        for j in range(TILE):
            value = v[i * PATCH + j]
            if is_simple:
                store(corner + i * c.out.line_step + j * c.out.pixel_step, value)
            elif y + i < c.out.height and x + j < c.out.width:
                store_some(
                    corner + i * c.out.line_step + j * c.out.pixel_step,
                    finished(c, value, tile.image, y + i, x + j, channel, count), count,
                )
    return zeros


cdef void write_tiles(
    WinogradJob* job, const real* sums, int64_t point_step, Pixel tile, int64_t tiles,
    const FilterBlock* block,
) noexcept nogil:
    cdef Convolution c = job.c[0]  # a copy that stores to the output cannot alias
    cdef vec zeros = splat(0)
    cdef int64_t at, left, _row
    cdef bint is_whole
    for _row in range(tiles):
        at, is_whole = 0, tile.y < c.out.height // TILE and tile.x < c.out.width // TILE
        while at < block.outputs:
            left = block.outputs - at
            if is_whole and left >= LANES and not has_epilogue(&c):
                zeros = write_tile(
                    &c, sums + at, point_step, &tile, block.first_output + at, LANES, True, zeros
                )
            else:
                zeros = keep_some(write_tile(
                    &c, sums + at, point_step, &tile, block.first_output + at, left, False, zeros
                ), zeros, left)
            at += LANES
        sums += CHANNEL_BLOCK
        next_pixel(&tile, job.down, job.across)
    if any_lane(not_equal(zeros, zeros)):
        relaxed_store(&job.spoiled, True)


cdef inline real* stored_filters(
    const WinogradJob* job, int64_t output, int64_t input
) noexcept nogil:
    cdef int64_t number = output * ceil_div(job.c.weight.inputs, CHANNEL_BLOCK) + input
    return job.filters + number * POINTS * point_step_for(CHANNEL_BLOCK)


cdef void filters_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const WinogradJob* job = <WinogradJob*>context
    cdef int64_t input_blocks = ceil_div(job.c.weight.inputs, CHANNEL_BLOCK)
    cdef int64_t output = index // input_blocks, input = index % input_blocks
    cdef FilterBlock block = square_block(&job.c.weight, output, input)
    transform_filters(
        stored_filters(job, output, input), point_step_for(CHANNEL_BLOCK), job.c, &block,
        <real*>scratch,
    )


cdef void convolve_tiles(
    WinogradJob* job, int64_t first, int64_t tiles, int64_t start, int64_t stop, char* scratch
) noexcept nogil:
    """One block of tiles, for the blocks of outputs from `start` to `stop`."""
    cdef const Filters* f = &job.c.weight
    cdef int64_t step = point_step_for(tiles), filter_step = point_step_for(CHANNEL_BLOCK)
    cdef real* patches = <real*>scratch
    cdef real* sums = <real*>(scratch + <int>POINT_SUMS_AT)
    cdef real* filters = <real*>(scratch + <int>POINT_FILTERS_AT)
    cdef Pixel tile = numbered_pixel(first, job.down, job.across)
    cdef int64_t output, input, point
    cdef FilterBlock block
    transform_patches(patches, step, job, tile, tiles, 0, f.inputs, POINTS * step)
    for output in range(start, stop):
        for input in range(ceil_div(f.inputs, CHANNEL_BLOCK)):
            block = square_block(f, output, input)
            if job.filters:
                filters = stored_filters(job, output, input)
            else:
                transform_filters(
                    filters, filter_step, job.c, &block, <real*>(scratch + <int>STAGING_AT)
                )
            for point in range(POINTS):
                multiply_block(
                    sums + point * step,
                    matrix(patches + (input * POINTS + point) * step, CHANNEL_BLOCK, 1),
                    filters + point * filter_step, tiles, block.inputs, block.outputs, input > 0,
                )
        write_tiles(job, sums, step, tile, tiles, &block)


cdef void winograd_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef WinogradJob* job = <WinogradJob*>context
    cdef int64_t output_blocks = ceil_div(job.c.out.channels, CHANNEL_BLOCK), first, number
    cdef int64_t share = index // job.output_tasks, across = index % job.output_tasks
    for number in range(
        share_start(job.tile_blocks, job.tile_tasks, share),
        share_start(job.tile_blocks, job.tile_tasks, share + 1),
    ):
        first = number * job.block_tiles
        convolve_tiles(
            job, first, min(job.block_tiles, job.tiles - first),
            share_start(output_blocks, job.output_tasks, across),
            share_start(output_blocks, job.output_tasks, across + 1), scratch,
        )


cdef bint convolve_by_transform(
    const Call* call, const Convolution* c, real* workspace
) noexcept nogil:
    cdef WinogradJob job = start_job(c)
    cdef int64_t input_blocks = ceil_div(c.weight.inputs, CHANNEL_BLOCK)
    cdef int64_t threads = thread_count(call)
    cdef int64_t output_blocks = ceil_div(c.weight.outputs, CHANNEL_BLOCK)
    cdef int64_t row_bytes = POINTS * CHANNEL_BLOCK * sizeof(real)
    cdef int64_t most = min(POINT_FILTERS_AT // (input_blocks * row_bytes) - 1, MOST_TILES)
    if workspace:
        count_path("winograd: filters transformed once")
        most = min(most, STREAMED_TILES, ceil_div(job.tiles, threads))
        job.filters = workspace
        run_tasks(call, filters_task, &job, input_blocks * output_blocks)
    else:
        count_path("winograd: filters transformed by each task")
    job.block_tiles = min(even_block(job.tiles, most, TILE_ROWS if workspace else 1), most)
    job.tile_blocks = ceil_div(job.tiles, job.block_tiles)
    job.tile_tasks = min(job.tile_blocks, MAX_TASKS_PER_THREAD * threads)
    job.output_tasks = min(ceil_div(threads, job.tile_tasks), output_blocks)
    if job.output_tasks > 1:
        count_path("winograd: outputs shared")
    if input_blocks > 1:
        count_path("winograd: inputs in blocks")
    if job.tile_blocks > 1:
        count_path("winograd: tiles in blocks")
    run_tasks(call, winograd_task, &job, job.tile_tasks * job.output_tasks)
    return not job.spoiled


cdef void write_gradient(
    WinogradJob* job, const Filters* gradient, const FilterBlock* whole, const real* sums,
    real* staging,
) noexcept nogil:
    cdef FilterBlock block = whole[0]
    cdef int64_t done = 0, input, at
    cdef vec zeros = splat(0), total
    cdef vec v[POINTS]
    cdef int tap
    while done < whole.inputs:
        block.first_input, block.inputs = whole.first_input + done, min(whole.inputs - done, LANES)
        for input in range(block.inputs):
            at = 0
            while at < block.outputs:
                load_points(
                    v, sums + (done + input) * CHANNEL_BLOCK + at, point_step_for(CHANNEL_BLOCK), 3
                )
                total = splat(0)
                for tap in range(9):
                    total += v[tap // 3 * PATCH + tap % 3]
                    store(
                        staging + (input * 9 + tap) * CHANNEL_BLOCK + at,
                        v[tap // 3 * PATCH + tap % 3],
                    )
                zeros = keep_some(fma(total, splat(0), zeros), zeros, block.outputs - at)
                at += LANES
        unpack_filters(gradient, &block, staging, 9, 1)
        done += block.inputs
    if any_lane(not_equal(zeros, zeros)):
        relaxed_store(&job.spoiled, True)


cdef void winograd_gradient_task(void* context, int64_t index, char* scratch) noexcept nogil:
    """One block of the weight's gradient, over one split of the tiles. `c.out` is upstream."""
    cdef WinogradJob* job = <WinogradJob*>context
    cdef const Convolution* c = job.c
    cdef int64_t input_blocks = ceil_div(c.weight.inputs, CHANNEL_BLOCK)
    cdef int64_t split = index // (input_blocks * job.output_tasks)
    cdef FilterBlock block = square_block(
        &c.weight, index // input_blocks % job.output_tasks, index % input_blocks
    )
    cdef int64_t first = share_start(job.tiles, job.splits, split), number = first
    cdef int64_t end = share_start(job.tiles, job.splits, split + 1), tiles, row, point
    cdef int64_t most = even_block(end - first, GRADIENT_TILES, 1), step = point_step_for(most)
    cdef real* patches = <real*>scratch
    cdef real* upstream = <real*>(scratch + <int>POINT_FILTERS_AT)
    cdef real* sums = <real*>(scratch + <int>POINT_SUMS_AT)
    cdef Filters gradient = c.weight
    cdef Pixel tile = numbered_pixel(first, job.down, job.across)
    gradient.data += split * gradient.split_step
    while number < end:
        tiles = min(most, end - number)
        transform_patches(patches, step, job, tile, tiles, block.first_input, block.inputs, 0)
        for row in range(tiles):
            transform_upstream(
                upstream + row * CHANNEL_BLOCK, step, &c.out, tile.image, tile.y * TILE,
                tile.x * TILE, block.first_output, block.outputs,
            )
            next_pixel(&tile, job.down, job.across)
        for point in range(POINTS):
            multiply_block(
                sums + point * point_step_for(CHANNEL_BLOCK),
                matrix(patches + point * step, 1, CHANNEL_BLOCK), upstream + point * step,
                block.inputs, tiles, block.outputs, number > first,
            )
        number += tiles
    write_gradient(job, &gradient, &block, sums, <real*>(scratch + <int>STAGING_AT))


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
    return not job.spoiled
