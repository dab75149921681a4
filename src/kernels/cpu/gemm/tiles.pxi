# The register tile: a few rows of a times a panel of b, by outer products.

cdef extern from "simd/matrix.h" nogil:
    enum:
        TILE_VECTORS "HG_TILE_VECTORS"
        PANEL "HG_PANEL"
    void keep_in_register "hg_keep_in_register"(vec value)
    void keep_as_index "hg_keep_as_index"(int64_t index)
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
    const real* b
    int64_t b_step
    int64_t panel_step
    # The columns after the last whole panel. Their last vector can be read whole.
    const real* tail
    int64_t tail_step
    int64_t columns
    bint adding  # to the sums over earlier blocks, which are in `out`
    bint relu
    Matrix out
    Matrix addend
    Matrix mask

# Runs of memory that will be wanted next. Each tile asks for a few of their cache lines, which then
# arrive while it computes.
cdef struct Lookahead:
    const char* run
    int64_t runs
    int64_t run_bytes
    int64_t run_step  # in bytes
    int64_t at  # bytes into the run
    int64_t lines_per_tile


cdef inline void fetch_ahead(Lookahead* ahead) noexcept nogil:
    cdef const char* run = ahead.run
    cdef int64_t at = ahead.at, runs = ahead.runs, left = ahead.lines_per_tile
    while left and runs:
        prefetch(run + at)
        at, left = at + LINE_BYTES, left - 1
        if at >= ahead.run_bytes:
            run, at, runs = run + ahead.run_step, 0, runs - 1
    ahead.run, ahead.at, ahead.runs = run, at, runs


cdef inline int64_t strip_height(int64_t rows_left) noexcept nogil:
    """A strip of one or two rows would wait on its own sums, so the last two share evenly."""
    if rows_left <= TILE_ROWS:
        return rows_left
    return (rows_left + 1) // 2 if rows_left < TILE_ROWS + 4 else TILE_ROWS


cdef inline vec load_part(const real* place, bint ragged, int64_t lanes) noexcept nogil:
    return load_first(place, lanes) if ragged else load(place)


cdef inline void accumulate(
    vec* sums, const Strip* strip, const real* b, int64_t b_step, int rows, int vectors
) noexcept nogil:
    cdef int64_t a_step = strip.a_step, run, at, left
    cdef const real* a[TILE_ROWS]
    cdef vec line[TILE_VECTORS]
    cdef vec factor
    cdef int r, v
    for r in range(rows):
        a[r] = strip.a[r]
    for run in range(strip.runs):
        at, left = strip.run_offsets[run], strip.run_length
        while left:  # not unrolled: the compiler would load ahead, and spill the sums
            for v in range(vectors):
                line[v] = load(b + v * LANES)
            for r in range(rows):
                factor = splat(a[r][at])
                for v in range(vectors):
                    sums[r * vectors + v] = fma(factor, line[v], sums[r * vectors + v])
            at, b, left = at + a_step, b + b_step, left - 1
            keep_as_index(at)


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
    """A `ragged` tile is the tail's, and only `lanes` of its last vector are wanted."""
    cdef vec sums[TILE_ROWS * TILE_VECTORS]
    cdef int r, v
    for r in range(rows):
        for v in range(vectors):
            sums[r * vectors + v] = splat(0)
    if ragged:
        accumulate(sums, strip, strip.tail, strip.tail_step, rows, vectors)
    else:
        accumulate(sums, strip, strip.b + panel * strip.panel_step, strip.b_step, rows, vectors)
    store_tile(sums, strip, panel * PANEL, rows, vectors, ragged, lanes)


cdef inline void prefetch_tile(const Strip* strip, int64_t panel, int rows) noexcept nogil:
    cdef const char* end = <char*>(strip.out.data + (panel + 1) * PANEL) - 1
    cdef int r, line
    for r in range(rows):
        for line in range((PANEL * sizeof(real) - 1) // LINE_BYTES + 1):
            prefetch(end + r * strip.out.row_step * sizeof(real) - line * LINE_BYTES)


cdef inline void strip_of_height(const Strip* strip, int rows, Lookahead* ahead) noexcept nogil:
    cdef int64_t panels = <size_t>strip.columns // PANEL, panel
    cdef int64_t rest = strip.columns - panels * PANEL, lanes = <size_t>(rest - 1) % LANES + 1
    cdef int vectors
    for panel in range(panels):
        if ahead:
            fetch_ahead(ahead)
        if strip.run_length > 64:
            prefetch_tile(strip, panel, rows)
        elif strip.runs * strip.run_length <= 16 and panel + 4 < panels:
            prefetch_tile(strip, panel + 4, rows)  # so shallow a tile waits for its stores
        multiply_tile(strip, panel, rows, TILE_VECTORS, False, LANES)
    if rest == 0:
        return
    if ahead:
        fetch_ahead(ahead)
    vectors = <size_t>(rest - 1) // LANES + 1
    if vectors == 1:
        multiply_tile(strip, panels, rows, 1, True, lanes)
    elif vectors == 2 or TILE_VECTORS == 2:
        multiply_tile(strip, panels, rows, 2, True, lanes)
    elif vectors == 3:
        multiply_tile(strip, panels, rows, TILE_VECTORS - 1, True, lanes)
    else:
        multiply_tile(strip, panels, rows, TILE_VECTORS, True, lanes)


cdef inline void multiply_strip(Strip* strip, int64_t rows) noexcept nogil:
    """Multiply one to six rows, and move the strip's output down past them."""
    multiply_strip_fetching(strip, rows, NULL)


cdef void multiply_strip_fetching(Strip* strip, int64_t rows, Lookahead* ahead) noexcept nogil:
    count_path(
        "tile: 6 rows" if rows == 6 else "tile: 5 rows" if rows == 5
        else "tile: 4 rows" if rows == 4 else "tile: 3 rows" if rows == 3
        else "tile: 2 rows" if rows == 2 else "tile: 1 row"
    )
    if rows == 6:
        strip_of_height(strip, 6, ahead)
    elif rows == 5:
        strip_of_height(strip, 5, ahead)
    elif rows == 4:
        strip_of_height(strip, 4, ahead)
    elif rows == 3:
        strip_of_height(strip, 3, ahead)
    elif rows == 2:
        strip_of_height(strip, 2, ahead)
    else:
        strip_of_height(strip, 1, ahead)
    strip.out.data += rows * strip.out.row_step
    strip.addend.data += rows * strip.addend.row_step
    strip.mask.data += rows * strip.mask.row_step


cdef inline void stream_lanes(
    real* out, int64_t out_step, const vec* factors, const real* b, int64_t b_step, int rows,
    int depth, int64_t count,
) noexcept nogil:
    cdef vec sums[2]
    cdef vec line
    cdef int r, k
    for k in range(depth):
        line = load_some(b + k * b_step, count)
        for r in range(rows):
            sums[r] = fma(factors[k * rows + r], line, sums[r]) if k else factors[r] * line
    for r in range(rows):
        store(out + r * out_step, load(out + r * out_step) + sums[r])


cdef inline void stream_rows(const Product* p, int64_t k, int rows, int depth) noexcept nogil:
    """Add the part of a few rows of b, each read from end to end, to one or two padded rows."""
    cdef const real* b = p.b.data + k * p.b.row_step
    cdef real* out = p.out.data
    cdef int64_t out_step = p.out.row_step, b_step = p.b.row_step, columns = p.columns, at = 0
    cdef vec factors[8]
    cdef int i
    for i in range(rows * depth):
        factors[i] = splat(element(p.a, i % rows, k + i // rows)[0])
    while at + LANES <= columns:
        stream_lanes(out + at, out_step, factors, b + at, b_step, rows, depth, LANES)
        at += LANES
    if at < columns:
        stream_lanes(out + at, out_step, factors, b + at, b_step, rows, depth, columns - at)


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
