# Convolution by Winograd's transform, a block of tiles at a time, so that the points stay in cache.
#
# The direct kernel redoes the parts that fail the tests of winograd_checks.pxi. It redoes
# everything if the filters are designed ones, or if a result is not finite, because a NaN or an
# infinity spreads over its whole tile here. Needs direct.pxi and winograd_checks.pxi.

cdef enum:
    # Places in the scratch space, in bytes. The transformed patches come first.
    POINT_FILTERS_AT = 2621440
    POINT_SUMS_AT = 3325952
    STAGING_AT = 4063232

cdef struct WinogradJob:
    const Convolution* c
    real* filters  # the transformed weight, or NULL if each task transforms what it needs
    int64_t down, across, tiles  # along the image's axes, and in all
    int64_t tile_blocks, tile_tasks, output_tasks, splits
    int64_t spoiled  # whether everything must be redone
    char* doubtful  # for each output pixel, whether it must be redone
    int64_t has_doubts  # whether any must


cdef inline int64_t point_step_for(int64_t rows) noexcept nogil:
    """Between the points of a block. The extra cache line spreads them over the cache's sets."""
    return rows * CHANNEL_BLOCK + LINE_BYTES // sizeof(real)


cdef void multiply_point(
    const Microkernel* kernel, real* sums, Matrix a, const real* b, int64_t rows, int64_t depth,
    int64_t columns, bint adding,
) noexcept nogil:
    """`sums = a @ b`, or `+=`. `b` and `sums` have rows of CHANNEL_BLOCK, in whole vectors."""
    cdef Strip strip
    strip.p = bare_product(0, columns, depth, a, matrix(NULL, 0, 0), matrix(sums, CHANNEL_BLOCK, 1))
    strip.b = Panels(
        <char*>b, CHANNEL_BLOCK, kernel.nr * sizeof(real), <char*>(b + (columns & -kernel.nr)),
        CHANNEL_BLOCK,
    )
    strip.adding, strip.starts = adding, NULL
    while rows:
        strip.p.rows = strip_height(kernel, rows)
        kernel.multiply_strip(&strip, NULL)
        rows -= strip.p.rows
        strip.p.a.data += strip.p.rows * a.row_step
        strip.p.out.data += strip.p.rows * CHANNEL_BLOCK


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


cdef inline int64_t patch_start(const Convolution* c, int64_t tile, int64_t padding) noexcept nogil:
    return tile * TILE - padding - (2 if c.slide.dilation_down < 0 else 0)


cdef void check_tile(WinogradJob* job, const Pixel* tile) noexcept nogil:
    """Mark the tile's pixels if they are doubtful."""
    cdef const Convolution* c = job.c
    cdef int64_t y = tile.y * TILE, x = tile.x * TILE, i, j
    cdef int64_t height = min(c.out.height - y, TILE), width = min(c.out.width - x, TILE)
    cdef char* marks = job.doubtful + (tile.image * c.out.height + y) * c.out.width + x
    if patch_is_even(
        &c.x, tile.image, patch_start(c, tile.y, c.slide.top), patch_start(c, tile.x, c.slide.left),
        height > 2, width > 2,
    ):
        return
    relaxed_store(&job.has_doubts, True)
    for i in range(height):
        for j in range(width):
            marks[i * c.out.width + j] = True


cdef inline void transform_patches(
    real* target, int64_t point_step, WinogradJob* job, Pixel tile, int64_t tiles, int64_t first,
    int64_t count, int64_t block_step, bint checks,
) noexcept nogil:
    """A row for each tile. Each CHANNEL_BLOCK of the inputs lies `block_step` after the last."""
    cdef const Convolution* c = job.c
    cdef int64_t row, block
    for row in range(tiles):
        if checks:
            check_tile(job, &tile)
        for block in range(ceil_div(count, CHANNEL_BLOCK)):
            transform_patch(
                target + block * block_step + row * CHANNEL_BLOCK, point_step, &c.x, tile.image,
                patch_start(c, tile.y, c.slide.top), patch_start(c, tile.x, c.slide.left),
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


cdef inline int64_t stored_filters_bytes(const Convolution* c) noexcept nogil:
    """Zero if the transformed weight would be used too seldom to be worth storing."""
    cdef int64_t blocks = (
        ceil_div(c.weight.outputs, CHANNEL_BLOCK) * ceil_div(c.weight.inputs, CHANNEL_BLOCK)
    )
    if start_job(c).tiles <= FEW_TILES:
        return 0
    return blocks * POINTS * point_step_for(CHANNEL_BLOCK) * sizeof(real)


cdef inline real* designed_counts(real* block) noexcept nogil:
    """Each task's count of designed filters, in the spare line after a block's first point."""
    return block + CHANNEL_BLOCK * CHANNEL_BLOCK


cdef void filters_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef WinogradJob* job = <WinogradJob*>context
    cdef int64_t parts = ceil_div(job.c.weight.inputs, TRANSFORMED_INPUTS)
    cdef int64_t output = index // parts, first = index % parts * TRANSFORMED_INPUTS
    cdef FilterBlock block = square_block(&job.c.weight, output, 0)
    cdef real* target = stored_filters(job, output, first // CHANNEL_BLOCK)
    block.first_input, block.inputs = first, min(job.c.weight.inputs - first, TRANSFORMED_INPUTS)
    first %= CHANNEL_BLOCK
    designed_counts(target)[first // TRANSFORMED_INPUTS] = transform_filters(
        target + first * CHANNEL_BLOCK, point_step_for(CHANNEL_BLOCK), job.c, &block, <real*>scratch
    )


cdef bint has_designed_block(const WinogradJob* job) noexcept nogil:
    """Of the stored filters."""
    cdef const Filters* f = &job.c.weight
    cdef int64_t output, input, part
    cdef real count
    for output in range(ceil_div(f.outputs, CHANNEL_BLOCK)):
        for input in range(ceil_div(f.inputs, CHANNEL_BLOCK)):
            count = 0
            for part in range(ceil_div(square_block(f, output, input).inputs, TRANSFORMED_INPUTS)):
                count += designed_counts(stored_filters(job, output, input))[part]
            if count > CHANCE_PATTERNS:
                return True
    return False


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
    # Patches that are used only once are transformed as they are needed, so they stay in cache.
    cdef int64_t block_step = POINTS * step if stop - start > 1 else 0
    if block_step:
        transform_patches(patches, step, job, tile, tiles, 0, f.inputs, block_step, start == 0)
    for output in range(start, stop):
        for input in range(ceil_div(f.inputs, CHANNEL_BLOCK)):
            block = square_block(f, output, input)
            if not block_step:
                transform_patches(
                    patches, step, job, tile, tiles, block.first_input, block.inputs, 0,
                    output == input == 0,
                )
            if job.filters:
                filters = stored_filters(job, output, input)
            elif CHANCE_PATTERNS < transform_filters(
                filters, filter_step, job.c, &block, <real*>(scratch + <int>STAGING_AT)
            ):
                relaxed_store(&job.spoiled, True)
                return
            for point in range(POINTS):
                multiply_point(
                    job.c.plain_kernel, sums + point * step,
                    matrix(patches + input * block_step + point * step, CHANNEL_BLOCK, 1),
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
        if relaxed_load(&job.spoiled):
            return
        first = share_start(job.tiles, job.tile_blocks, number)
        convolve_tiles(
            job, first, share_start(job.tiles, job.tile_blocks, number + 1) - first,
            share_start(output_blocks, job.output_tasks, across),
            share_start(output_blocks, job.output_tasks, across + 1), scratch,
        )


cdef bint convolve_by_transform(
    const Call* call, const Convolution* c, char* doubtful
) noexcept nogil:
    """Returns whether it succeeded. `doubtful` has room for a byte for each output pixel."""
    cdef WinogradJob job = start_job(c)
    cdef int64_t input_blocks = ceil_div(c.weight.inputs, CHANNEL_BLOCK)
    cdef int64_t threads = thread_count(call)
    cdef int64_t output_blocks = ceil_div(c.weight.outputs, CHANNEL_BLOCK)
    cdef int64_t row_bytes = POINTS * CHANNEL_BLOCK * sizeof(real)
    cdef int64_t most = min(POINT_FILTERS_AT // (input_blocks * row_bytes) - 1, MOST_TILES)
    job.doubtful = doubtful
    memset(doubtful, False, pixels_of(&c.out))
    if stored_filters_bytes(c):
        count_path("winograd: filters transformed once")
        most = min(most, STREAMED_TILES, ceil_div(job.tiles, threads))
        job.filters = <real*>c.workspace
        run_tasks(
            call, filters_task, &job, ceil_div(c.weight.inputs, TRANSFORMED_INPUTS) * output_blocks
        )
        if has_designed_block(&job):
            return False
    else:
        count_path("winograd: filters transformed by each task")
        most = min(most, max(ceil_div(job.tiles, max(threads // output_blocks, 1)), FEWEST_TILES))
    job.tile_blocks = ceil_div(job.tiles, most)
    if job.tile_blocks > threads:  # so that every thread has as many
        job.tile_blocks = round_up(job.tile_blocks, threads)
    job.tile_tasks = min(job.tile_blocks, MAX_TASKS_PER_THREAD * threads)
    job.output_tasks = min(ceil_div(threads, job.tile_tasks), output_blocks)
    if job.output_tasks > 1:
        count_path("winograd: outputs shared")
    if input_blocks > 1:
        count_path("winograd: inputs in blocks")
    if job.tile_blocks > 1:
        count_path("winograd: tiles in blocks")
    run_tasks(call, winograd_task, &job, job.tile_tasks * job.output_tasks)
    if job.has_doubts and not job.spoiled:
        count_path("winograd: some tiles redone")
        convolve_directly(call, c, doubtful)
    return not job.spoiled
