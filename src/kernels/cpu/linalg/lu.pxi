# LU with partial pivoting. The factors of a matrix have dense rows, and one row more than it has:
# U lies on and above the diagonal, L below it, and the last row says which row each was swapped
# with. A float holds those numbers exactly for any matrix that fits in memory.
# Needs triangular.pxi.


cdef inline real* swaps_of(Matrix factors, int64_t size) noexcept nogil:
    return element(factors, size, 0)


cdef inline real size_of(real value) noexcept nogil:
    return <real>libm.fabs(value)


cdef void swap_rows(Matrix m, int64_t one, int64_t other, int64_t columns) noexcept nogil:
    cdef real* upper = element(m, one, 0)
    cdef real* lower = element(m, other, 0)
    cdef int64_t at = 0, i
    cdef vec held
    while at + LANES <= columns:
        held = load(upper + at)
        store(upper + at, load(lower + at))
        store(lower + at, held)
        at += LANES
    for i in range(at, columns):
        upper[i], lower[i] = lower[i], upper[i]


cdef void eliminate(Matrix m, int64_t size, int64_t first, int64_t end) noexcept nogil:
    """Factor the columns from `first` up to `end`. Rows are swapped whole."""
    cdef int64_t column, row, best, j
    cdef real largest, pivot, ratio
    for column in range(first, end):
        best, largest = column, size_of(element(m, column, column)[0])
        for row in range(column + 1, size):
            if size_of(element(m, row, column)[0]) > largest:
                best, largest = row, size_of(element(m, row, column)[0])
        swaps_of(m, size)[column] = best
        if best != column:
            swap_rows(m, column, best, size)
        pivots = element(m, column, 0)
        # Below a pivot of zero there is nothing to eliminate, but any NaN must still spread.
        pivot = pivots[column] if largest != 0 else 1
        for row in range(column + 1, size):
            line = element(m, row, 0)
            ratio = line[column] / pivot
            line[column] = ratio
            for j in range(column + 1, end):
                line[j] -= ratio * pivots[j]


cdef void eliminate_negated(
    const Thread* thread, Matrix m, int64_t size, int64_t first, int64_t end
) noexcept nogil:
    """The same, where those columns are negated from row `first` down."""
    cdef Matrix corner = submatrix(m, first, first)
    if end - first <= LEAF:
        scale_block(corner, size - first, end - first, -1)
        eliminate(m, size, first, end)
        return
    cdef int64_t half = first_half(end - first), middle = first + half
    cdef Matrix right = submatrix(m, first, middle)
    eliminate_negated(thread, m, size, first, middle)
    solve_negated(thread, Triangle(corner, half, lower=True, unit=True), right, end - middle)
    add_product(
        thread, submatrix(m, middle, middle), submatrix(m, middle, first), right, size - middle,
        half, end - middle, WHOLE,
    )
    eliminate_negated(thread, m, size, middle, end)


cdef void solve_factored(
    const Thread* thread, Matrix x, Matrix factors, int64_t size, int64_t columns
) noexcept nogil:
    """Turn b, which `x` holds in dense rows, into the solution."""
    cdef Triangle lower = Triangle(factors, size, lower=True, unit=True)
    cdef Triangle upper = Triangle(factors, size, lower=False, unit=False)
    cdef int64_t row, other
    for row in range(size):
        other = <int64_t>swaps_of(factors, size)[row]
        if other != row:
            swap_rows(x, row, other, columns)
    if size <= LEAF and columns < FEW_COLUMNS:
        count_path("lu: small solve")
        substitute(&lower, x, x, 1, columns)
        substitute(&upper, x, x, 1, columns)
        return
    count_path("lu: blocked solve")
    scale_block(x, size, columns, -1)
    solve_negated(thread, lower, x, columns)
    scale_block(x, size, columns, -1)
    solve_negated(thread, upper, x, columns)


cdef struct Determinant:  # sign * product * exp(logarithm)
    double sign
    double product
    double logarithm


cdef Determinant determinant_of(Matrix factors, int64_t size) noexcept nogil:
    """A logarithm is slow, so only a pivot that would take the product out of range gets one."""
    cdef Determinant found = Determinant(sign=1, product=1, logarithm=0)
    cdef double pivot, product
    cdef int64_t i
    for i in range(size):
        pivot = element(factors, i, i)[0]
        if (pivot < 0) != (swaps_of(factors, size)[i] != i):
            found.sign = -found.sign
        product = found.product * libm.fabs(pivot)
        if 1e-200 < product < 1e200:
            found.product = product
        else:
            count_path("lu: determinant out of range")
            found.logarithm += libm.log(libm.fabs(pivot))
    if found.logarithm == -libm.INFINITY:
        found.sign = 0
    elif libm.isnan(found.logarithm):
        found.sign = libm.NAN
    return found


cdef inline real value_of(Determinant found) noexcept nogil:
    if found.logarithm == 0:
        return <real>(found.sign * found.product)
    return <real>(found.sign * libm.exp(found.logarithm + libm.log(found.product)))


cdef void upper_cofactors(
    Matrix out, Matrix u, int64_t size, double scale, double* line
) noexcept nogil:
    """`scale` times the cofactors of an upper triangle. With no division, it may be singular.

    Cofactor (i, j) is the pivots before j, times those after i, times the signed determinant of
    rows j to i - 1 and columns j + 1 to i. `line` gets those determinants, for one i at a time.
    """
    cdef int64_t i, j, k
    cdef double outside
    clear_block(out, size, size)
    for i in range(size - 1, -1, -1):
        line[i] = 1
        for j in range(i - 1, -1, -1):
            line[j] = 0
            for k in range(i, j, -1):
                line[j] = line[j] * element(u, k, k)[0] - element(u, j, k)[0] * line[k]
        outside = scale
        for j in range(i + 1):
            element(out, i, j)[0] = <real>(outside * line[j])
            outside *= element(u, j, j)[0]
        scale *= element(u, i, i)[0]


cdef void find_cofactors(
    const Thread* thread, Matrix out, Matrix factors, int64_t size
) noexcept nogil:
    """Those of U, which are its determinant over its transpose, and then those of L and the swaps.
    """
    cdef real determinant = value_of(determinant_of(factors, size))
    cdef double sign = 1
    cdef int64_t row
    if libm.isnormal(determinant) or libm.isnan(determinant):
        count_path("lu: cofactors by solving")
        clear_block(out, size, size)
        for row in range(size):
            element(out, row, row)[0] = determinant
        solve_negated(thread, Triangle(transposed(factors), size, True, False), out, size)
    else:
        count_path("lu: cofactors without division")
        for row in range(size):
            sign = sign if swaps_of(factors, size)[row] == row else -sign
        upper_cofactors(out, factors, size, -sign, <double*>thread.scratch)
    solve_negated(thread, Triangle(transposed(factors), size, False, True), out, size)
    for row in range(size - 1, -1, -1):
        swap_rows(out, row, <int64_t>swaps_of(factors, size)[row], size)
