# A microkernel whose sums stay in registers: up to six rows by a panel, by outer products.
# Needs epilogue.pxi, and from its includer KR, `splat_factor` and `multiply_add`.

cdef extern from "simd/matrix.h" nogil:
    enum:
        TILE_VECTORS "HG_TILE_VECTORS"
        NR "HG_PANEL"
    void keep_as_index "hg_keep_as_index"(int64_t index)

cdef enum:
    MR = 6
    FEWEST_ROWS = 4  # fewer would wait on their own sums

# How to walk a strip of a. Here a step is a lane's worth of the depth: KR elements.
cdef struct Walk:
    const real* starts[MR]
    int64_t step
    const int64_t* run_offsets
    int64_t runs
    int64_t run_length


cdef inline void multiply_tile(
    const Strip* strip, const Walk* walk, const real* b, int64_t b_step, int64_t column, int rows,
    int vectors, int64_t lanes,
) noexcept nogil:
    cdef int64_t a_step = walk.step, run, at, left
    cdef const real* a[MR]
    cdef vec sums[MR * TILE_VECTORS]
    cdef vec line[TILE_VECTORS]
    cdef vec factor
    cdef int r, v
    for r in range(rows):
        a[r] = walk.starts[r]
        for v in range(vectors):
            sums[r * vectors + v] = splat(0)
    for run in range(walk.runs):
        at, left = walk.run_offsets[run], walk.run_length
        while left:  # not unrolled: the compiler would load ahead, and spill the sums
            for v in range(vectors):
                line[v] = load(b + v * LANES)
            for r in range(rows):
                factor = splat_factor(a[r] + at)
                for v in range(vectors):
                    sums[r * vectors + v] = multiply_add(factor, line[v], sums[r * vectors + v])
            at, b, left = at + a_step, b + b_step, left - 1
            keep_as_index(at)
    finish_vectors(sums, strip, 0, column, rows, vectors, lanes, KR == 2)


cdef inline void multiply_rows(const Strip* strip, int rows, Lookahead* ahead) noexcept nogil:
    cdef const Product* p = &strip.p
    cdef int64_t panels = <size_t>p.columns // NR, panel, start = 0
    cdef int64_t rest = p.columns - panels * NR, lanes = <size_t>(rest - 1) % LANES + 1
    cdef int64_t vectors = <size_t>(rest - 1) // LANES + 1, column = panels * NR
    cdef const real* b = <real*>strip.b.first
    cdef Walk walk
    cdef int r
    for r in range(rows):
        walk.starts[r] = strip.starts[r] if strip.starts else advanced(
            p.a.data, r * p.a.row_step, KR == 2
        )
    walk.step, walk.run_length = p.a.column_step, <size_t>(p.depth + KR - 1) // KR
    walk.run_offsets, walk.runs = &start, 1
    if strip.starts:
        walk.step, walk.run_offsets, walk.runs = 1, strip.run_offsets, strip.runs
    for panel in range(panels):
        if ahead:
            fetch_ahead(ahead)
        if walk.run_length > 64:
            prefetch_tile(p.out, panel * NR, rows, NR)
            if p.mask.data:
                prefetch_tile(p.mask, panel * NR, rows, NR)
        elif walk.runs * walk.run_length <= 16 and panel + 4 < panels:
            prefetch_tile(p.out, (panel + 4) * NR, rows, NR)  # so shallow a tile waits for stores
        multiply_tile(strip, &walk, b, strip.b.step, panel * NR, rows, TILE_VECTORS, LANES)
        b = <real*>(<char*>b + strip.b.panel_bytes)
    if rest == 0:
        return
    if ahead:
        fetch_ahead(ahead)
    cdef int64_t step = strip.b.tail_step
    b = <real*>strip.b.tail
    if vectors == 1:
        multiply_tile(strip, &walk, b, step, column, rows, 1, lanes)
    elif vectors == 2 or TILE_VECTORS == 2:
        multiply_tile(strip, &walk, b, step, column, rows, 2, lanes)
    elif vectors == 3:
        multiply_tile(strip, &walk, b, step, column, rows, TILE_VECTORS - 1, lanes)
    else:
        multiply_tile(strip, &walk, b, step, column, rows, TILE_VECTORS, lanes)


cdef void multiply_in_registers(const Strip* strip, Lookahead* ahead) noexcept nogil:
    cdef int64_t rows = strip.p.rows
    count_path(
        "tile: 6 rows" if rows == 6 else "tile: 5 rows" if rows == 5
        else "tile: 4 rows" if rows == 4 else "tile: 3 rows" if rows == 3
        else "tile: 2 rows" if rows == 2 else "tile: 1 row"
    )
    if rows == 6:
        multiply_rows(strip, 6, ahead)
    elif rows == 5:
        multiply_rows(strip, 5, ahead)
    elif rows == 4:
        multiply_rows(strip, 4, ahead)
    elif rows == 3:
        multiply_rows(strip, 3, ahead)
    elif rows == 2:
        multiply_rows(strip, 2, ahead)
    else:
        multiply_rows(strip, 1, ahead)


cdef void multiply_through_memory(const Strip* strip, Lookahead* ahead) noexcept nogil:
    """Without instructions for it, converting bfloat16 in every shape of tile takes much code."""
    cdef real sums[MR * NR]
    cdef Strip bare = strip[0]
    cdef int64_t column = 0
    count_path("tile: bfloat16 results")
    bare.p = bare_product(
        strip.p.rows, NR, strip.p.depth, strip.p.a, strip.p.b, matrix(sums, NR, 1)
    )
    bare.adding = False
    while column < strip.p.columns:
        bare.p.columns = min(strip.p.columns - column, NR)
        prefetch_tile(strip.p.out, column, strip.p.rows, NR)
        multiply_in_registers(&bare, ahead)
        finish_tile(strip, sums, NR, column, bare.p.columns)
        bare.b.first, column = bare.b.first + bare.b.panel_bytes, column + NR


cdef void multiply_strip(const Strip* strip, Lookahead* ahead) noexcept nogil:
    if KR == 1 and has_bfloat16_results(&strip.p):
        multiply_through_memory(strip, ahead)
    else:
        multiply_in_registers(strip, ahead)
