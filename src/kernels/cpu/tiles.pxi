# The register tile: a few rows of a times a panel of b, by outer products.

cdef extern from "simd/matrix.h" nogil:
    enum:
        TILE_VECTORS "HG_TILE_VECTORS"
        PANEL "HG_PANEL"
    void keep_in_register "hg_keep_in_register"(vec value)
    void sum_four "hg_sum_four"(real* place, const vec* vectors, bint adding)

cdef enum:
    TILE_ROWS = 6
    LINE_BYTES = 64

# A row of tiles, over one block of the depth. Every matrix in it but a has dense rows.
cdef struct Strip:
    const real* a[TILE_ROWS]
    int64_t a_step
    # The depth is walked in runs of equal length, each from its own offset into the rows of a.
    const int64_t* run_offsets
    int64_t runs
    int64_t run_length
    int64_t next_a  # how far the next strip's rows lie from these, or 0 not to prefetch them
    const real* b
    int64_t b_step
    int64_t panel_step
    int64_t columns
    bint adding  # to the sums over earlier blocks, which are in `out`
    bint relu
    Matrix out
    Matrix addend
    Matrix mask


cdef inline int64_t strip_height(int64_t rows_left) noexcept nogil:
    """A strip of one or two rows would wait on its own sums, so the last two share evenly."""
    if rows_left <= TILE_ROWS:
        return rows_left
    return (rows_left + 1) // 2 if rows_left < TILE_ROWS + 4 else TILE_ROWS


cdef inline vec load_part(const real* place, bint ragged, int64_t lanes) noexcept nogil:
    return load_first(place, lanes) if ragged else load(place)


cdef inline void accumulate(
    vec* sums, const Strip* strip, const real* b, int rows, int vectors, bint ragged, int64_t lanes
) noexcept nogil:
    cdef int64_t a_step = strip.a_step, b_step = strip.b_step, run, at, _k
    cdef const real* a[TILE_ROWS]
    cdef vec line[TILE_VECTORS]
    cdef vec factor
    cdef int r, v
    for r in range(rows):
        a[r] = strip.a[r]
    for run in range(strip.runs):
        at = strip.run_offsets[run]
        for _k in range(strip.run_length):
            for v in range(vectors):
                line[v] = load_part(b + v * LANES, ragged and v == vectors - 1, lanes)
            for r in range(rows):
                factor = splat(a[r][at])
                for v in range(vectors):
                    sums[r * vectors + v] = fma(factor, line[v], sums[r * vectors + v])
            at += a_step
            b += b_step


cdef inline void add_tile(
    vec* sums, Matrix other, int64_t column, int rows, int vectors, bint ragged, int64_t lanes
) noexcept nogil:
    cdef const real* place = other.data + column
    cdef int r, v
    for r in range(rows):
        for v in range(vectors):
            sums[r * vectors + v] += load_part(
                place + v * LANES, ragged and v == vectors - 1, lanes
            )
        place += other.row_step


cdef inline void store_tile(
    vec* sums, const Strip* strip, int64_t column, int rows, int vectors, bint ragged, int64_t lanes
) noexcept nogil:
    cdef vec zero = splat(0), gate
    cdef int64_t step = strip.out.row_step
    cdef real* place
    cdef int r, v
    if strip.adding:
        add_tile(sums, strip.out, column, rows, vectors, ragged, lanes)
    if strip.addend.data:
        add_tile(sums, strip.addend, column, rows, vectors, ragged, lanes)
    if strip.relu:
        for r in range(rows):
            for v in range(vectors):
                sums[r * vectors + v] = larger(zero, sums[r * vectors + v])
    if strip.mask.data:
        place = strip.mask.data + column
        for r in range(rows):
            for v in range(vectors):
                gate = load_part(place + v * LANES, ragged and v == vectors - 1, lanes)
                sums[r * vectors + v] = select(less_equal(gate, zero), zero, sums[r * vectors + v])
            place += strip.mask.row_step
    place = strip.out.data + column
    for r in range(rows):
        for v in range(vectors):
            if ragged and v == vectors - 1:
                store_first(place + v * LANES, sums[r * vectors + v], lanes)
            else:
                store(place + v * LANES, sums[r * vectors + v])
        place += step


cdef inline void multiply_tile(
    const Strip* strip, int64_t panel, int rows, int vectors, bint ragged, int64_t lanes
) noexcept nogil:
    """If `ragged`, only `lanes` of the last vector exist."""
    cdef vec sums[TILE_ROWS * TILE_VECTORS]
    cdef int r, v
    for r in range(rows):
        for v in range(vectors):
            sums[r * vectors + v] = splat(0)
    accumulate(sums, strip, strip.b + panel * strip.panel_step, rows, vectors, ragged, lanes)
    store_tile(sums, strip, panel * PANEL, rows, vectors, ragged, lanes)


cdef inline void prefetch_for_tile(const Strip* strip, int64_t panel, int rows) noexcept nogil:
    """Ask for the tile's place in the output, and for a share of the next strip's rows."""
    cdef const char* out = <char*>(strip.out.data + panel * PANEL)
    cdef int r, line
    for r in range(rows):
        for line in range((PANEL * sizeof(real) - 1) // LINE_BYTES + 1):
            prefetch(out + (PANEL * sizeof(real) - 1) - line * LINE_BYTES)
        out += strip.out.row_step * sizeof(real)
    if strip.next_a and panel * PANEL < strip.run_length:
        for r in range(rows):
            for line in range((PANEL * sizeof(real) - 1) // LINE_BYTES + 1):
                prefetch(<char*>(strip.a[r] + strip.next_a + panel * PANEL) + line * LINE_BYTES)


cdef inline void strip_of_height(const Strip* strip, int rows) noexcept nogil:
    cdef int64_t panels = <size_t>strip.columns // PANEL, panel
    cdef int64_t rest = strip.columns - panels * PANEL, lanes = <size_t>(rest - 1) % LANES + 1
    cdef int vectors
    for panel in range(panels):
        if strip.run_length > 32:
            prefetch_for_tile(strip, panel, rows)
        multiply_tile(strip, panel, rows, TILE_VECTORS, False, LANES)
    if rest == 0:
        return
    vectors = <size_t>(rest - 1) // LANES + 1
    if vectors == 1:
        multiply_tile(strip, panels, rows, 1, True, lanes)
    elif vectors == 2 or TILE_VECTORS == 2:
        multiply_tile(strip, panels, rows, 2, True, lanes)
    elif vectors == 3:
        multiply_tile(strip, panels, rows, TILE_VECTORS - 1, True, lanes)
    else:
        multiply_tile(strip, panels, rows, TILE_VECTORS, True, lanes)


cdef void multiply_strip(Strip* strip, int64_t rows) noexcept nogil:
    """Multiply one to six rows, and move the strip's output down past them."""
    if rows == 6:
        strip_of_height(strip, 6)
    elif rows == 5:
        strip_of_height(strip, 5)
    elif rows == 4:
        strip_of_height(strip, 4)
    elif rows == 3:
        strip_of_height(strip, 3)
    elif rows == 2:
        strip_of_height(strip, 2)
    else:
        strip_of_height(strip, 1)
    strip.out.data += rows * strip.out.row_step
    strip.addend.data += rows * strip.addend.row_step
    strip.mask.data += rows * strip.mask.row_step


cdef inline void dot_step(
    vec* sums, const real** a, const real** b, int64_t k, int rows, bint ragged, int64_t lanes
) noexcept nogil:
    cdef vec line[3]
    cdef vec other
    cdef int r, c
    for r in range(rows):
        line[r] = load_part(a[r] + k, ragged, lanes)
        keep_in_register(line[r])
    for c in range(4):
        other = load_part(b[c] + k, ragged, lanes)
        keep_in_register(other)
        for r in range(rows):
            sums[4 * r + c] = fma(line[r], other, sums[4 * r + c])


cdef inline void dot_tile(
    Matrix out, Matrix left, const real** b, int64_t depth, int rows, bint adding
) noexcept nogil:
    """Inner products of up to three dense rows with four dense columns."""
    cdef vec sums[12]
    cdef const real* a[3]
    cdef int64_t k = 0
    cdef int r
    for r in range(4 * rows):
        sums[r] = splat(0)
    for r in range(rows):
        a[r] = left.data + r * left.row_step
    while k + LANES <= depth:
        dot_step(sums, a, b, k, rows, False, LANES)
        k += LANES
    if k < depth:
        dot_step(sums, a, b, k, rows, True, depth - k)
    for r in range(rows):
        sum_four(out.data + r * out.row_step, &sums[4 * r], adding)
