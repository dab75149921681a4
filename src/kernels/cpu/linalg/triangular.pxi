# Solving a @ x = b for a triangular a, in the place of b.
# Needs blocks.pxi.

cdef struct Triangle:
    Matrix elements
    int64_t size
    bint lower
    bint unit  # whether the diagonal counts as ones

cdef struct Columns:
    const Thread* thread
    Triangle a
    Matrix x
    int64_t count


cdef inline Matrix upside_down(Matrix m, int64_t rows) noexcept nogil:
    return matrix(element(m, rows - 1, 0), -m.row_step, m.column_step)


cdef inline Matrix as_lower(const Triangle* a) noexcept nogil:
    """An upper triangle is a lower one with both axes reversed."""
    cdef Matrix m = a.elements
    if a.lower:
        return m
    return matrix(element(m, a.size - 1, a.size - 1), -m.row_step, -m.column_step)


cdef inline int64_t first_zero(Matrix a, int64_t size) noexcept nogil:
    """The place of the first zero on the diagonal, counted from one, or else zero."""
    cdef int64_t i
    for i in range(size):
        if element(a, i, i)[0] == 0:
            return i + 1
    return 0


cdef void substitute(
    const Triangle* a, Matrix x, Matrix b, real scale, int64_t columns
) noexcept nogil:
    """Solve for `scale * b`, one element at a time. `b` may be `x`."""
    cdef Matrix lower = as_lower(a)
    cdef int64_t row, column
    cdef real rest
    if not a.lower:
        x, b = upside_down(x, a.size), upside_down(b, a.size)
    for row in range(a.size):
        for column in range(columns):
            rest = less_products(scale * element(b, row, column)[0], lower, row, x, column, 0, row)
            element(x, row, column)[0] = rest if a.unit else rest / element(lower, row, row)[0]


cdef void substitute_vectors(const Triangle* a, Matrix x, int64_t columns) noexcept nogil:
    """The same for `b = -x`, with a lane for each column."""
    cdef Matrix lower = as_lower(a)
    cdef int64_t row, at, k
    cdef vec total, divisor
    if not a.lower:
        x = upside_down(x, a.size)
    for row in range(a.size):
        at, divisor = 0, splat(-1 if a.unit else -element(lower, row, row)[0])
        while at < columns:
            total = load_some(x.data + row * x.row_step + at, columns - at)
            for k in range(row):
                total = fma(
                    splat(element(lower, row, k)[0]),
                    load_some(x.data + k * x.row_step + at, columns - at), total,
                )
            store_some(x.data + row * x.row_step + at, total / divisor, columns - at)
            at += LANES


cdef void solve_by_halves(
    const Thread* thread, const Triangle* a, Matrix x, int64_t columns
) noexcept nogil:
    if a.size <= LEAF and columns < FEW_COLUMNS:
        count_path("triangular solve: leaf of few columns")
        substitute(a, x, x, -1, columns)
        return
    if a.size <= LEAF:
        count_path("triangular solve: leaf in vectors")
        substitute_vectors(a, x, columns)
        return
    count_path("triangular solve: lower halved" if a.lower else "triangular solve: upper halved")
    # Where the half that is solved first starts, and where the other does.
    cdef int64_t half = first_half(a.size), early = 0 if a.lower else half, late = half - early
    cdef Triangle first = Triangle(
        submatrix(a.elements, early, early), half if a.lower else a.size - half, a.lower, a.unit
    )
    cdef Triangle second = Triangle(
        submatrix(a.elements, late, late), a.size - first.size, a.lower, a.unit
    )
    solve_by_halves(thread, &first, submatrix(x, early, 0), columns)
    add_product(
        thread, submatrix(x, late, 0), submatrix(a.elements, late, early), submatrix(x, early, 0),
        second.size, first.size, columns, WHOLE,
    )
    solve_by_halves(thread, &second, submatrix(x, late, 0), columns)


cdef void solve_columns(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const Columns* job = <Columns*>context
    cdef Thread thread = Thread(job.thread.machine, job.thread.kernel, scratch)
    cdef int64_t column = index * BLOCK
    if index:
        count_path("triangular solve: several blocks of columns")
    solve_by_halves(&thread, &job.a, submatrix(job.x, 0, column), min(job.count - column, BLOCK))


cdef void solve_negated(const Thread* thread, Triangle a, Matrix x, int64_t columns) noexcept nogil:
    """`x` has dense rows, and holds -b at the start."""
    cdef Columns job = Columns(thread, a, x, columns)
    run(thread, solve_columns, &job, ceil_div(columns, BLOCK), a.size * a.size * columns)
