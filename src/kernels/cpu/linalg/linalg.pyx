"""Cholesky, LU and triangular solves, for each matrix of a batch.

A small matrix takes plain loops. A large one is halved until it is small, which leaves nearly all
the arithmetic to the product kernel. That kernel can only add, where these methods subtract. So
the part of a matrix that is still to be worked on is kept negated.

All operands have the same number of axes, and their batches broadcast to the output's, which is
dense and not empty.
"""
from libc cimport math as libm
from libc.string cimport memset

from ..._call cimport Call, Layout, Machine, Task, ceil_div, relaxed_store, round_up
from ...system.debug cimport count_path
from ..gemm.microkernel cimport Microkernel
from ..gemm.product cimport PRODUCT_SCRATCH

include "../simd/matrices.pxi"
include "blocks.pxi"
include "triangular.pxi"
include "cholesky.pxi"
include "lu.pxi"

cdef enum:
    OUT = 0
    A = 1
    B = 2  # may be absent

cdef enum:
    MATRIX_TERMS = 256  # the multiply-adds that take as long as starting on a matrix; by hand

# One matrix of each operand.
cdef struct Problem:
    Thread thread
    Matrix out
    Matrix a
    Matrix b
    int64_t size  # a's columns
    int64_t columns  # the output's
    bint is_factored  # whether a has the extra row of LU's factors
    Part part

# It gives zero, or else the place of the pivot at which it failed, counted from one.
ctypedef int64_t (*Method)(const Problem* p) noexcept nogil

cdef struct Batch:
    const Call* call
    Method method
    Part part
    int64_t matrices
    int64_t per_task
    int64_t failed


cdef inline Matrix matrix_at(const Call* call, int operand, int64_t number) noexcept nogil:
    cdef const Layout* layout = call.layouts[operand]
    cdef const int64_t* batch = call.layouts[OUT].shape
    cdef real* data = <real*>call.data[operand]
    if layout == NULL:
        return matrix(NULL, 0, 0)
    cdef int axis = layout.ndim - 3
    while number:
        if layout.shape[axis] != 1:
            data += number % batch[axis] * layout.strides[axis]
        number, axis = number // batch[axis], axis - 1
    return matrix(data, layout.strides[layout.ndim - 2], layout.strides[layout.ndim - 1])


cdef int64_t run_matrix(const Batch* batch, int64_t number, char* scratch) noexcept nogil:
    cdef const Call* call = batch.call
    cdef const Layout* a = call.layouts[A]
    cdef Problem p = Problem(
        thread=thread_of(call, scratch), out=matrix_at(call, OUT, number),
        a=matrix_at(call, A, number), b=matrix_at(call, B, number), size=a.shape[a.ndim - 1],
        columns=call.layouts[OUT].shape[a.ndim - 1],
        is_factored=a.shape[a.ndim - 2] > a.shape[a.ndim - 1], part=batch.part,
    )
    return batch.method(&p)


cdef void run_matrices(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef Batch* batch = <Batch*>context
    cdef int64_t number
    for number in range(index * batch.per_task, min((index + 1) * batch.per_task, batch.matrices)):
        if run_matrix(batch, number, scratch):
            relaxed_store(&batch.failed, True)


cdef int for_each_matrix(Call* call, Method method, Part part) noexcept nogil:
    """A fault is the number of the first matrix that failed, its pivot, and the batch's size."""
    cdef const Layout* out = call.layouts[OUT]
    cdef Batch batch = Batch(call, method, part, matrices=1, per_task=1, failed=False)
    cdef Thread thread = thread_of(call, call.scratch)
    cdef int64_t size = call.layouts[A].shape[out.ndim - 1], terms, number, pivot
    cdef int axis
    for axis in range(out.ndim - 2):
        batch.matrices *= out.shape[axis]
    if batch.matrices > 1:
        count_path("linalg: batch")
        terms = MATRIX_TERMS + size * size * max(size, out.shape[out.ndim - 1])
        batch.per_task = ceil_div(THREAD_TERMS // 4, terms)
        run(
            &thread, run_matrices, &batch, ceil_div(batch.matrices, batch.per_task),
            batch.matrices * terms,
        )
        if not batch.failed:
            return 0
    # A batch that failed is run again in order, so that its error does not depend on the threads.
    for number in range(batch.matrices):
        pivot = run_matrix(&batch, number, call.scratch)
        if pivot:
            call.fault[0], call.fault[1], call.fault[2] = number, pivot - 1, batch.matrices
            return 1
    return 0


cdef int64_t one_cholesky(const Problem* p) noexcept nogil:
    if p.size <= LEAF:
        count_path("cholesky: small")
        return factor_leaf(p.out, transposed(p.a), 1, p.size)
    count_path("cholesky: blocked")
    copy_scaled(&p.thread, p.out, transposed(p.a), p.size, p.size, -1)
    return factor_negated(&p.thread, p.out, p.size)


cdef int64_t one_cholesky_grad(const Problem* p) noexcept nogil:
    if p.size <= LEAF:
        count_path("cholesky: small gradient")
        gradient_leaf(p.out, transposed(p.a), transposed(p.b), 0.5, p.size)
    else:
        count_path("cholesky: blocked gradient")
        copy_scaled(&p.thread, p.out, transposed(p.b), p.size, p.size, -0.5)
        gradient_negated(&p.thread, p.out, transposed(p.a), p.size)
    return 0


cdef int64_t one_triangular_solve(const Problem* p) noexcept nogil:
    cdef Triangle a = Triangle(p.a, p.size, lower=p.part == LOWER, unit=False)
    cdef int64_t failed = first_zero(p.a, p.size)
    if failed:
        return failed
    if p.size <= LEAF and p.columns < FEW_COLUMNS:
        count_path("triangular solve: small")
        substitute(&a, p.out, p.b, 1, p.columns)
    else:
        copy_scaled(&p.thread, p.out, p.b, p.size, p.columns, -1)
        solve_negated(&p.thread, a, p.out, p.columns)
    return 0


cdef int64_t one_factorization(const Problem* p) noexcept nogil:
    count_path("lu: blocked")
    copy_scaled(&p.thread, p.out, p.a, p.size, p.size, -1)
    eliminate_negated(&p.thread, p.out, p.size, 0, p.size)
    return 0


cdef Matrix factors_of(const Problem* p) noexcept nogil:
    """A matrix that does not come factored is small, and its factors fit in the scratch space."""
    cdef Matrix factors = matrix(<real*>(p.thread.scratch + <int>PRODUCT_SCRATCH), p.size, 1)
    if p.is_factored:
        return p.a
    count_path("lu: small")
    copy_small(factors, p.a, p.size, p.size)
    eliminate(factors, p.size, 0, p.size)
    return factors


cdef int64_t one_solve(const Problem* p) noexcept nogil:
    cdef Matrix factors = factors_of(p)
    cdef int64_t failed = first_zero(factors, p.size), row, column
    # A NaN anywhere has reached the last pivot.
    if failed and not libm.isnan(element(factors, p.size - 1, p.size - 1)[0]):
        return failed
    if p.b.data == NULL:
        count_path("lu: inverse")
        for row in range(p.size):
            for column in range(p.size):
                element(p.out, row, column)[0] = row == column
    elif p.columns < FEW_COLUMNS:
        copy_small(p.out, p.b, p.size, p.columns)
    else:
        copy_scaled(&p.thread, p.out, p.b, p.size, p.columns, 1)
    solve_factored(&p.thread, p.out, factors, p.size, p.columns)
    return 0


cdef int64_t one_determinant(const Problem* p) noexcept nogil:
    cdef Determinant found = determinant_of(factors_of(p), p.size)
    if p.b.data:
        p.out.data[0], p.b.data[0] = found.logarithm + libm.log(found.product), found.sign
    else:
        p.out.data[0] = value_of(found)
    return 0


cdef int64_t one_cofactors(const Problem* p) noexcept nogil:
    find_cofactors(&p.thread, p.out, factors_of(p), p.size)
    return 0


cdef int64_t one_minus_product(const Problem* p) noexcept nogil:
    cdef int64_t size = p.columns, depth = p.size, row, column, first, end
    cdef bint is_tiny = size * size * depth <= TINY_TERMS
    cdef Product product
    count_path("linalg: tiny negated product" if is_tiny else "linalg: negated product")
    if not is_tiny:
        product = bare_product(size, size, depth, p.a, p.b, p.out)
        multiply_part(&p.thread, &product, p.part)
    for row in range(size):
        first, end = row if p.part == UPPER else 0, row + 1 if p.part == LOWER else size
        if is_tiny:
            for column in range(size):
                element(p.out, row, column)[0] = (
                    less_products(0, p.a, row, p.b, column, 0, depth) if first <= column < end
                    else 0
                )
        else:
            clear_block(submatrix(p.out, row, 0), 1, first)
            scale_block(submatrix(p.out, row, first), 1, end - first, -1)
            clear_block(submatrix(p.out, row, end), 1, size - end)
    return 0


cdef int cholesky(Call* call) noexcept nogil:
    """Operands: the lower factor, a matrix whose lower triangle is read, and nothing."""
    return for_each_matrix(call, one_cholesky, LOWER)


cdef int cholesky_grad(Call* call) noexcept nogil:
    """Operands: the matrix's gradient, the factor, and the factor's gradient."""
    return for_each_matrix(call, one_cholesky_grad, LOWER)


cdef int solve_lower(Call* call) noexcept nogil:
    """Operands: x, a and b of a @ x = b."""
    return for_each_matrix(call, one_triangular_solve, LOWER)


cdef int solve_upper(Call* call) noexcept nogil:
    return for_each_matrix(call, one_triangular_solve, UPPER)


cdef int factor(Call* call) noexcept nogil:
    """Operands: LU's factors, the matrix, and nothing."""
    return for_each_matrix(call, one_factorization, WHOLE)


cdef int solve(Call* call) noexcept nogil:
    """Operands: x, a or its factors, and b, which is the identity if it is absent."""
    return for_each_matrix(call, one_solve, WHOLE)


cdef int determinant(Call* call) noexcept nogil:
    """Operands: the determinant, a matrix or its factors, and nothing.

    If there is a third, it gets the sign, and the first gets the logarithm of the size.
    """
    return for_each_matrix(call, one_determinant, WHOLE)


cdef int cofactors(Call* call) noexcept nogil:
    """Operands: the cofactors, a matrix or its factors, and nothing."""
    return for_each_matrix(call, one_cofactors, WHOLE)


cdef int minus_whole_product(Call* call) noexcept nogil:
    """Operands: -(a @ b), which is square, a and b. The next two zero all but a triangle of it."""
    return for_each_matrix(call, one_minus_product, WHOLE)


cdef int minus_lower_product(Call* call) noexcept nogil:
    return for_each_matrix(call, one_minus_product, LOWER)


cdef int minus_upper_product(Call* call) noexcept nogil:
    return for_each_matrix(call, one_minus_product, UPPER)


KERNELS = {
    "cholesky": <size_t>cholesky,
    "cholesky_grad": <size_t>cholesky_grad,
    "solve_lower": <size_t>solve_lower,
    "solve_upper": <size_t>solve_upper,
    "factor": <size_t>factor,
    "solve": <size_t>solve,
    "determinant": <size_t>determinant,
    "cofactors": <size_t>cofactors,
    "minus_whole_product": <size_t>minus_whole_product,
    "minus_lower_product": <size_t>minus_lower_product,
    "minus_upper_product": <size_t>minus_upper_product,
}
