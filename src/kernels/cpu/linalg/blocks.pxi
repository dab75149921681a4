# Products and copies of blocks, cut into tasks by their shapes alone. The pool runs tasks that are
# started from inside another task on that task's thread, so these may be called from anywhere.
# Needs simd/matrices.pxi.

# All by hand.
cdef enum:
    LEAF = 16  # a matrix up to this size is not halved again (bits)
    BLOCK = 128  # the rows and columns of one task (bits)
    FEW_COLUMNS = 8  # fewer are solved one element at a time (bits)
    TINY_TERMS = 512  # a product of so few terms takes plain loops (bits)
    THREAD_TERMS = 262144  # fewer multiply-adds are not worth threads
    COPY_TERMS = 8  # the multiply-adds that take as long as copying an element
    COPY_ROWS = 32  # the rows that one task copies

cdef enum Part:
    WHOLE, LOWER, UPPER

cdef struct Thread:
    const Machine* machine
    const Microkernel* kernel
    char* scratch

cdef struct BlockProduct:
    const Microkernel* kernel
    Product product
    Part part

cdef struct BlockCopy:
    Matrix target
    Matrix source
    int64_t rows
    int64_t columns
    real scale


cdef inline Thread thread_of(const Call* call, char* scratch) noexcept nogil:
    return Thread(call.machine, <Microkernel*>call.settings.solve.microkernel, scratch)


cdef void run(
    const Thread* thread, Task task, void* context, int64_t count, int64_t terms
) noexcept nogil:
    cdef int64_t index
    if count > 1 and terms >= THREAD_TERMS:
        count_path("linalg: on threads")
        thread.machine.run_tasks(task, context, count, thread.scratch)
        return
    for index in range(count):
        task(context, index, thread.scratch)


cdef inline int64_t first_half(int64_t size) noexcept nogil:
    """Of a size above LEAF. It is made of whole leaves, and so of whole vectors."""
    return round_up(size // 2, LEAF)


cdef void multiply_block(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const BlockProduct* job = <BlockProduct*>context
    cdef Product p = job.product
    cdef int64_t across = ceil_div(p.columns, BLOCK)
    cdef int64_t row = index // across * BLOCK, column = index % across * BLOCK
    if (job.part == LOWER and column > row) or (job.part == UPPER and row > column):
        count_path("linalg: block outside the triangle")
        return
    p.rows, p.columns = min(p.rows - row, BLOCK), min(p.columns - column, BLOCK)
    p.a, p.b = submatrix(p.a, row, 0), submatrix(p.b, 0, column)
    p.out, p.addend = submatrix(p.out, row, column), submatrix(p.addend, row, column)
    job.kernel.multiply(job.kernel, &p, NULL, scratch)


cdef void multiply_part(const Thread* thread, const Product* p, Part part) noexcept nogil:
    """Outside that part, an element of the output may be worked out or left as it is."""
    cdef BlockProduct job = BlockProduct(thread.kernel, p[0], part)
    cdef int64_t blocks = ceil_div(p.rows, BLOCK) * ceil_div(p.columns, BLOCK)
    run(thread, multiply_block, &job, blocks, p.rows * p.columns * p.depth)


cdef void add_product(
    const Thread* thread, Matrix out, Matrix a, Matrix b, int64_t rows, int64_t depth,
    int64_t columns, Part part,
) noexcept nogil:
    cdef Product p = bare_product(rows, columns, depth, a, b, out)
    if columns == 1 and out.row_step == 1 and a.row_step == 1:
        count_path("linalg: one column, as a row")  # so that the lanes run along a's columns
        p = bare_product(1, rows, depth, transposed(b), transposed(a), transposed(out))
    p.addend = p.out
    multiply_part(thread, &p, part)


cdef void scale_block(Matrix m, int64_t rows, int64_t columns, real scale) noexcept nogil:
    """For dense rows."""
    cdef int64_t row, at
    for row in range(rows):
        line, at = element(m, row, 0), 0
        while at < columns:
            store_some(line + at, load_some(line + at, columns - at) * splat(scale), columns - at)
            at += LANES


cdef void clear_block(Matrix m, int64_t rows, int64_t columns) noexcept nogil:
    """For dense rows."""
    cdef int64_t row
    for row in range(rows):
        memset(element(m, row, 0), 0, columns * sizeof(real))


cdef void copy_rows(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const BlockCopy* job = <BlockCopy*>context
    cdef int64_t row = index * COPY_ROWS, rows = min(job.rows - row, COPY_ROWS)
    cdef Matrix target = submatrix(job.target, row, 0), source = submatrix(job.source, row, 0)
    copy_block(target.data, target.row_step, &source, rows, job.columns)
    if job.scale != 1:
        scale_block(target, rows, job.columns, job.scale)


cdef void copy_scaled(
    const Thread* thread, Matrix target, Matrix source, int64_t rows, int64_t columns, real scale
) noexcept nogil:
    """Into dense rows."""
    cdef BlockCopy job = BlockCopy(target, source, rows, columns, scale)
    run(thread, copy_rows, &job, ceil_div(rows, COPY_ROWS), COPY_TERMS * rows * columns)


cdef inline void copy_small(
    Matrix target, Matrix source, int64_t rows, int64_t columns
) noexcept nogil:
    """One element at a time, since a load soon after a store of part of a vector must wait."""
    cdef int64_t row, column
    for row in range(rows):
        for column in range(columns):
            element(target, row, column)[0] = element(source, row, column)[0]


cdef inline real less_products(
    real total, Matrix a, int64_t row, Matrix b, int64_t column, int64_t first, int64_t end
) noexcept nogil:
    """`total`, less a[row, k] * b[k, column] for each k from `first` up to `end`."""
    cdef int64_t k
    for k in range(first, end):
        total -= element(a, row, k)[0] * element(b, k, column)[0]
    return total
