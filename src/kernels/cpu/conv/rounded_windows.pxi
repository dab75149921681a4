# The direct convolution's products on the bfloat16 tile, whose factors are pairs along the depth.

cdef enum:
    UNROUNDED_AT = 2883584  # in the scratch space: filters or windows, before they are paired


cdef inline const RoundingTile* tile_of(const Convolution* c) noexcept nogil:
    """NULL unless the convolution may round."""
    return <RoundingTile*>c.slide.tile


cdef void pack_rounded_filters(
    real* target, const Convolution* c, const FilterBlock* block, char* scratch
) noexcept nogil:
    cdef real* rows = <real*>(scratch + <int>UNROUNDED_AT)
    cdef int64_t depth = block.taps * block.inputs, pair
    pack_filters(rows, &c.weight, block, 1, block.inputs)
    for pair in range(ceil_div(depth, 2)):
        first = rows + 2 * pair * CHANNEL_BLOCK
        tile_of(c).pair_runs(
            target + pair * CHANNEL_BLOCK, first,
            first + CHANNEL_BLOCK if 2 * pair + 1 < depth else NULL, block.outputs,
        )


cdef void multiply_rounded_windows(
    const Strip* strip, const Convolution* c, const FilterBlock* block, Pixel at, int64_t pixels,
    char* scratch,
) noexcept nogil:
    """The strip is aimed at the block's paired filters, and at where the sums go."""
    cdef int64_t offsets[WINDOW_DEPTH]
    cdef int64_t runs = list_runs(offsets, c, block), depth = block.taps * block.inputs
    cdef int64_t step = round_up(depth // 2, LANES) + 2 * LANES, length = depth // runs
    cdef int64_t start = 0, r
    cdef real* gathered = <real*>(scratch + <int>UNROUNDED_AT)
    cdef Product p = bare_product(
        0, block.outputs, ceil_div(depth, 2), matrix(<real*>(scratch + <int>WINDOWS_AT), step, 1),
        matrix(strip.b, CHANNEL_BLOCK, 1), strip.out,
    )
    p.addend, p.relu = strip.out if strip.adding else strip.addend, strip.relu
    count_path("direct: windows rounded")
    while pixels:
        p.rows = min(pixels, 2 * TILE_ROWS)
        for r in range(p.rows):
            source = window_inside(c, &at)
            if source:
                tile_of(c).round_runs(element(p.a, r, 0), source, offsets, runs, length)
            else:
                gather_window(gathered, c, block, &at)
                tile_of(c).round_runs(element(p.a, r, 0), gathered, &start, 1, depth)
            next_pixel(&at, c.out.height, c.out.width)
        tile_of(c).multiply_pairs(&p)
        p.out, p.addend = submatrix(p.out, p.rows, 0), submatrix(p.addend, p.rows, 0)
        pixels -= p.rows


cdef void pair_windows(
    real* target, int64_t step, const Convolution* c, const FilterBlock* block, Pixel at,
    int64_t pixels, char* scratch,
) noexcept nogil:
    """For a weight's gradient, whose depth is the pixels: a row for every two of their windows."""
    cdef real* first = <real*>(scratch + <int>UNROUNDED_AT)
    cdef real* second = first + step
    cdef int64_t pair
    count_path("direct gradient: windows rounded")
    for pair in range(ceil_div(pixels, 2)):
        gather_window(first, c, block, &at)
        next_pixel(&at, c.out.height, c.out.width)
        if 2 * pair + 1 < pixels:
            gather_window(second, c, block, &at)
            next_pixel(&at, c.out.height, c.out.width)
        else:
            second = NULL
        tile_of(c).pair_runs(target + pair * step, first, second, block.taps * block.inputs)


cdef void multiply_paired_windows(
    real* sums, Matrix windows, const Convolution* c, const FilterBlock* block, Pixel at,
    int64_t pixels, bint adding, real* upstream,
) noexcept nogil:
    """`sums = windows @ upstream`, or `+=`. The last is room for the upstream gradient's pairs."""
    cdef Product p = bare_product(
        block.taps * block.inputs, round_up(block.outputs, LANES), ceil_div(pixels, 2), windows,
        matrix(upstream, CHANNEL_BLOCK, 1), matrix(sums, CHANNEL_BLOCK, 1),
    )
    cdef int64_t pair
    for pair in range(p.depth):
        first = pixel_of(&c.out, at.image, at.y, at.x) + block.first_output
        next_pixel(&at, c.out.height, c.out.width)
        second = pixel_of(&c.out, at.image, at.y, at.x) + block.first_output
        next_pixel(&at, c.out.height, c.out.width)
        tile_of(c).pair_runs(
            element(p.b, pair, 0), first, second if 2 * pair + 1 < pixels else NULL, block.outputs
        )
    if adding:
        p.addend = p.out
    tile_of(c).multiply_pairs(&p)
