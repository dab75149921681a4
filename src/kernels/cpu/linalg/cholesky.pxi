# Cholesky's factor L of a = L @ L.T, and its gradient. Work that is still to be done lies in the
# upper triangle, where each solve is for dense rows. The halves of a matrix are 1 and 2, and its
# blocks 11, 12, 21 and 22.
# Needs triangular.pxi.


cdef int64_t factor_leaf(Matrix out, Matrix a, real scale, int64_t size) noexcept nogil:
    """Factor the upper triangle of `scale * a`, which may be `out`.

    Gives the place of the first pivot that is not positive, counted from one, or else zero.
    """
    cdef Matrix upper = transposed(out)
    cdef int64_t i, j
    cdef real pivot, rest
    for i in range(size):
        pivot = less_products(scale * element(a, i, i)[0], out, i, upper, i, 0, i)
        if pivot <= 0:
            return i + 1
        pivot = <real>libm.sqrt(pivot)
        element(out, i, i)[0] = pivot
        for j in range(i + 1, size):
            rest = less_products(scale * element(a, i, j)[0], out, i, upper, j, 0, i)
            element(upper, i, j)[0], element(out, i, j)[0] = rest / pivot, 0
    return 0


cdef int64_t factor_negated(const Thread* thread, Matrix m, int64_t size) noexcept nogil:
    """The same in place, for -a."""
    if size <= LEAF:
        return factor_leaf(m, m, -1, size)
    cdef int64_t half = first_half(size), rest = size - half
    cdef Matrix m12 = submatrix(m, 0, half), m21 = submatrix(m, half, 0)
    cdef Matrix m22 = submatrix(m, half, half)
    cdef int64_t failed = factor_negated(thread, m, half)
    if failed:
        return failed
    solve_negated(thread, Triangle(m, half, lower=True, unit=False), m12, rest)
    copy_scaled(thread, m21, transposed(m12), rest, half, 1)
    add_product(thread, m22, m21, m12, rest, half, rest, UPPER)
    clear_block(m12, half, rest)
    failed = factor_negated(thread, m22, rest)
    return half + failed if failed else 0


cdef void gradient_leaf(Matrix out, Matrix u, Matrix g, real scale, int64_t size) noexcept nogil:
    """Find the symmetric `out` for which `u @ out` has the upper triangle of `scale * g`.

    With u = L.T, and g the transpose of L's gradient, that is a's gradient when the scale is a
    half. `g` may be `out`.
    """
    cdef int64_t i, j
    cdef real rest
    for i in range(size - 1, -1, -1):
        for j in range(size - 1, i - 1, -1):
            rest = less_products(scale * element(g, i, j)[0], u, i, out, j, i + 1, size)
            element(out, i, j)[0] = element(out, j, i)[0] = rest / element(u, i, i)[0]


cdef void gradient_negated(const Thread* thread, Matrix m, Matrix u, int64_t size) noexcept nogil:
    """The same in place, for -g. It takes twice the arithmetic of the factorisation."""
    if size <= LEAF:
        gradient_leaf(m, u, m, -1, size)
        return
    cdef int64_t half = first_half(size), rest = size - half
    cdef Matrix m12 = submatrix(m, 0, half), m21 = submatrix(m, half, 0)
    cdef Matrix m22 = submatrix(m, half, half), u12 = submatrix(u, 0, half)
    gradient_negated(thread, m22, submatrix(u, half, half), rest)
    add_product(thread, m12, u12, m22, half, rest, rest, WHOLE)
    solve_negated(thread, Triangle(u, half, lower=False, unit=False), m12, rest)
    copy_scaled(thread, m21, transposed(m12), rest, half, 1)
    add_product(thread, m, u12, m21, half, rest, half, UPPER)
    gradient_negated(thread, m, u, half)
