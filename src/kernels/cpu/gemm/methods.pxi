# Choosing how a product is computed, and the sizes of its blocks. Needs finishing.pxi.

# Places in the scratch space. Packed b comes first.
cdef enum:
    PACKED_A = 1048576
    SKIPPED = 1310720  # tiles leave the second half of that space free, for `Method.skipped`
    SUMS = 1572864
    SUMS_BYTES = 524288

cdef enum:
    TILES = 0
    DOTS = 1
    STREAMED = 2

# Chosen from the whole product, so that its bits do not depend on how it is shared out.
cdef struct Method:
    const Microkernel* kernel
    bint flip  # work on the transpose
    int kind
    int64_t depth_block
    int64_t block_columns
    Packed b  # all of it, if it has been packed already
    bint fetches_b  # a block ahead, for a few rows by a b that is not in any cache
    const char* skipped  # if not NULL, a flag for each step of the depth that adds nothing

cdef int64_t l2_bytes = cache_sizes()[1]


cdef inline int64_t columns_in_cache(const Microkernel* kernel, int64_t depth) noexcept nogil:
    """How many columns of b, packed, leave room in L2 for what streams past them."""
    cdef int64_t room = min(l2_bytes * L2_SIXTEENTHS // 16, PACKED_A)
    return max(room // (padded(depth, kernel.kr) * kernel.item_bytes) & -kernel.nr, kernel.nr)


cdef inline int64_t depth_unit(const Microkernel* kernel) noexcept nogil:
    """The depth is cut only at multiples of this, which keeps whole cache lines together."""
    return max(kernel.kr, LINE_BYTES // sizeof(real) * (2 if kernel.item_bytes == 2 else 1))


cdef inline Method by_tiles(const Microkernel* kernel, int64_t depth, int64_t most) noexcept nogil:
    """The depth is cut evenly, so that no block is too shallow to pay for its stores."""
    cdef Method method
    if depth > most:
        depth = padded(ceil_div(depth, ceil_div(depth, most)), depth_unit(kernel))
    method.kernel, method.kind, method.depth_block = kernel, TILES, max(depth, 1)
    method.flip = method.fetches_b = False
    method.b, method.skipped = Packed(NULL, 0, 0, 0, 0, 0), NULL
    return method


cdef inline double packing_cycles(Matrix m, int64_t rows, int64_t columns) noexcept nogil:
    """What it takes to make a matrix's rows dense."""
    if m.column_step == 1 or columns == 1:
        return 0
    if m.column_step == 2 and columns >= LANES:
        return COPY_VECTOR_CYCLES * rows * columns / LANES
    if m.row_step == 1:
        return min(
            COPY_ELEMENT_CYCLES * rows * columns,
            TRANSPOSE_VECTOR_CYCLES * round_up(rows, LANES) * ceil_div(columns, LANES),
        )
    return COPY_ELEMENT_CYCLES * rows * columns


cdef double outer_cycles(const Microkernel* kernel, const Product* p) noexcept nogil:
    cdef int64_t vectors = ceil_div(p.columns, LANES), panels = ceil_div(p.columns, kernel.nr)
    cdef double step = max(
        FMA_CYCLES * p.rows * vectors, FMA_LATENCY * ceil_div(p.rows, kernel.mr) * panels
    )
    cdef double cycles = step * p.depth + p.rows * vectors + packing_cycles(p.b, p.depth, p.columns)
    if is_bfloat16(p.a) or is_bfloat16(p.b):  # which is widened as it is packed
        cycles += COPY_VECTOR_CYCLES * p.depth * (p.rows if p.a.bf16 else p.columns) / LANES
    if magnitude(p.a.column_step) > LANES:
        cycles += STRIDED_A_CYCLES * p.rows * p.depth
    if p.out.column_step != 1 and p.columns > 1:
        cycles += SCRATCH_SUMS_CYCLES + STRIDED_OUT_CYCLES * p.rows * p.columns
    return cycles


cdef double dot_cycles(const Product* p) noexcept nogil:
    cdef double steps = ceil_div(p.depth, LANES) * max(
        DOT_ROW_CYCLES * p.rows, FMA_LATENCY * ceil_div(p.rows, 3)  # a tile of dots is 3 by 4
    )
    return (
        SCRATCH_SUMS_CYCLES + ceil_div(p.columns, 4) * (steps + DOT_FINISH_CYCLES * p.rows)
        + packing_cycles(p.a, p.rows, p.depth) * ceil_div(p.columns, DOT_COLUMNS)
        + packing_cycles(transposed(p.b), p.columns, p.depth)
    )


cdef Method choose_method(
    const Microkernel* kernel, const Product* product, int64_t l3_bytes
) noexcept nogil:
    """The costs are those of plain vectors, so any other microkernel always takes tiles."""
    cdef Product transpose = flipped(product)
    cdef const Product* p = product
    cdef double straight = 0, flipping = 1
    cdef int64_t most = kernel.depth_block
    cdef bint is_plain = kernel.in_place == ANYTHING, fetches_b = False
    cdef int kind = TILES
    if not is_plain:
        straight = 2 * (p.out.row_step == 1 and p.out.column_step > 1)
    elif p.b.column_step != 1 or p.out.column_step != 1 or p.columns < OBVIOUS_PANELS * kernel.nr:
        straight, flipping = outer_cycles(kernel, p), outer_cycles(kernel, &transpose)
        if min(p.rows, p.columns) <= DOT_GROUP and (
            dot_cycles(p if p.rows <= p.columns else &transpose) < min(straight, flipping)
        ):
            kind = DOTS
    cdef bint flip = p.rows > p.columns if kind == DOTS else flipping < FLIP_GAIN * straight
    if flip:
        p = &transpose
    if kind == DOTS:
        most = DOT_BYTES // sizeof(real) * (4 if p.b.bf16 and p.rows <= FEW_ROWS else 1)
    elif not is_plain:
        pass
    elif p.rows <= FEW_ROWS and p.b.column_step == 1 and p.columns >= FEW_ROWS_PANELS * kernel.nr:
        if p.depth * p.columns * sizeof(real) > FEW_ROWS_BYTES:
            count_path("product: few rows by a large b")
            kind = STREAMED if p.rows <= STREAMED_ROWS or p.b.bf16 else TILES
            most = FEW_ROWS_DEPTH
            fetches_b = p.depth * p.columns * item_bytes(p.b) > l3_bytes // 2
    elif magnitude(p.a.column_step) > LANES:
        count_path("product: strided a")
        most //= 2  # a is packed again for each block of columns, so keep those wide
    if p.depth > most:
        count_path("dots: depth in blocks" if kind == DOTS else "product: depth in blocks")
    cdef Method method = by_tiles(kernel, p.depth, most)
    method.kind, method.flip, method.fetches_b = kind, flip, fetches_b
    method.block_columns = columns_in_cache(kernel, method.depth_block)
    return method


cdef inline bint reads_b_in_place(
    const Microkernel* kernel, const Product* p, int64_t depth
) noexcept nogil:
    """Whether it can, and packing would cost more than it saves."""
    if kernel.in_place != ANYTHING or p.b.bf16 or (p.b.column_step != 1 and p.columns != 1):
        return False
    return (
        p.rows <= FEW_ROWS or magnitude(p.b.row_step) <= kernel.nr
        or depth * magnitude(p.b.row_step) * sizeof(real) <= (
            REREAD_B_BYTES if p.rows > REREAD_ROWS else IN_PLACE_B_BYTES
        )
    )


cdef inline bint reads_a_in_place(
    const Microkernel* kernel, Matrix a, int64_t rows, int64_t depth
) noexcept nogil:
    if is_bfloat16(a):
        return (
            kernel.in_place == BFLOAT16_ROWS and a.column_step == 1
            and depth & kernel.kr - 1 == 0 and rows & kernel.row_unit - 1 == 0
        )
    return kernel.in_place == ANYTHING and (
        magnitude(a.column_step) <= LANES or rows == 1
        or depth * magnitude(a.column_step) * sizeof(real) <= IN_PLACE_A_BYTES
    )
