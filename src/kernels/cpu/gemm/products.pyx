"""Matrix products: sharing them out among threads. The included files do the arithmetic."""
from libc.limits cimport INT_MAX

from ..._call cimport (
    BFLOAT16, SCRATCH_BYTES, Call, Layout, ceil_div, round_up, run_tasks, share_start, thread_count,
)
from ..._tuning cimport *
from ...system.debug cimport count_path, counting
from ..sharing cimport for_shares
from .follower cimport Follower
from .microkernel cimport *
from .product cimport PRODUCT_SCRATCH

from ...system.machine import cache_sizes

include "../simd/matrices.pxi"
include "finishing.pxi"
include "methods.pxi"
include "few_rows.pxi"
include "zeros.pxi"
include "serial.pxi"

cdef enum:
    OUT = 0
    LEFT = 1
    RIGHT = 2
    ADDEND = 3
    MASK = 4
    PACKED = 5
    KEPT = 6
    FOLLOWER = 7

cdef struct Job:
    const Call* call
    Product product  # of the first matrices of the batch, flipped if the method says so
    Method method
    int64_t matrices
    int64_t batch_tasks
    int64_t row_tasks
    int64_t column_tasks
    int64_t depth_tasks  # if more than one, each leaves its sums in `partial`
    real* partial
    Follower* follower  # NULL unless the tasks run one

include "batched_dots.pxi"


cdef inline Matrix matrix_of(const Call* call, int operand) noexcept nogil:
    """An operand's last two axes, which may be missing or broadcast."""
    cdef const Layout* layout = call.layouts[operand]
    cdef Matrix m = matrix(<real*>call.data[operand], 0, 0)
    cdef int axis
    for axis in range(0 if layout == NULL else layout.ndim):
        m.row_step = m.column_step
        m.column_step = 0 if layout.shape[axis] == 1 else layout.strides[axis]
    m.bf16 = layout != NULL and layout.dtype == BFLOAT16
    return m


cdef inline void move_in_batch(Product* p, const Job* job, int axis, int64_t by) noexcept nogil:
    cdef int left = RIGHT if job.method.flip else LEFT
    p.out.data = advanced(p.out.data, by * batch_step(job.call, OUT, axis), p.out.bf16)
    p.a.data = advanced(p.a.data, by * batch_step(job.call, left, axis), p.a.bf16)
    p.b.data = advanced(p.b.data, by * batch_step(job.call, LEFT + RIGHT - left, axis), p.b.bf16)
    if p.addend.data:
        p.addend.data = advanced(
            p.addend.data, by * batch_step(job.call, ADDEND, axis), p.addend.bf16
        )
    if p.mask.data:
        p.mask.data = advanced(p.mask.data, by * batch_step(job.call, MASK, axis), p.mask.bf16)


cdef inline int64_t cut(int64_t total, int64_t unit, int64_t parts, int64_t index) noexcept nogil:
    """Where a part begins, on a multiple of `unit`."""
    if index == 0 or index == parts:
        return total if index else 0
    return min(share_start(ceil_div(total, unit), parts, index) * unit, total)


cdef Product block_of(const Job* job, int64_t index, int64_t* row, int64_t* column) noexcept nogil:
    """The product that gives a task's block of the output, and where that begins."""
    cdef const Product* whole = &job.product
    cdef int64_t down = index % job.row_tasks, across = index // job.row_tasks % job.column_tasks
    cdef const Microkernel* kernel = job.method.kernel
    cdef int64_t unit = kernel.row_unit if kernel.fewest_rows else kernel.mr
    row[0] = cut(whole.rows, unit, job.row_tasks, down)
    column[0] = cut(whole.columns, kernel.nr, job.column_tasks, across)
    return part_of(
        whole, row[0], cut(whole.rows, unit, job.row_tasks, down + 1) - row[0],
        column[0], cut(whole.columns, kernel.nr, job.column_tasks, across + 1) - column[0],
    )


cdef Product share_of(const Job* job, int64_t index, int64_t* row, int64_t* column) noexcept nogil:
    """The block of the output, or of the partial sums, that a task makes."""
    cdef const Product* whole = &job.product
    cdef Product p = block_of(job, index, row, column)
    cdef real* sums
    if job.depth_tasks > 1:
        sums = job.partial + index // (job.row_tasks * job.column_tasks) * partial_size(whole)
        p = bare_product(
            p.rows, p.columns, p.depth, p.a, p.b,
            submatrix(matrix(sums, whole.columns, 1), row[0], column[0]),
        )
    return p


cdef inline int64_t partial_size(const Product* p) noexcept nogil:
    return round_up(p.rows * p.columns, LINE_BYTES // sizeof(real))


cdef void product_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef const Layout* out = job.call.layouts[OUT]
    cdef int64_t outer = index // (job.row_tasks * job.column_tasks), row, column, k = 0, number
    cdef int64_t unit = depth_unit(job.method.kernel), rest
    cdef Product share = share_of(job, index, &row, &column), p
    cdef Method method = job.method
    cdef int axis, last = out.ndim - 3
    if share.rows == 0 or share.columns == 0:
        return
    if job.depth_tasks > 1:
        k = cut(share.depth, unit, job.depth_tasks, outer)
        share.depth = cut(share.depth, unit, job.depth_tasks, outer + 1) - k
        share.a, share.b = submatrix(share.a, 0, k), submatrix(share.b, k, 0)
        if method.skipped:
            method.skipped += k
    method.b = packed_from(method.b, k, column)
    if job.matrices == 1:
        multiply_by(&share, &method, &method.b, scratch)
        if job.follower:
            count_path("product: tasks run the chain that follows")
            job.follower.run(job.follower.context, row, share.rows, column, share.columns, scratch)
        return
    count_path("product: batch along one axis" if last == 0 else "product: batch along several")
    k = 0  # matrices left along the last axis of the batch
    for number in range(
        share_start(job.matrices, job.batch_tasks, outer),
        share_start(job.matrices, job.batch_tasks, outer + 1),
    ):
        if k:
            move_in_batch(&p, job, last, 1)
        else:
            p, rest, k = share, number, out.shape[last] - number % out.shape[last]
            for axis in range(last, -1, -1):
                move_in_batch(&p, job, axis, rest % out.shape[axis])
                rest //= out.shape[axis]
        multiply_by(&p, &method, &method.b, scratch)
        k -= 1


cdef void split_depth(Job* job) noexcept nogil:
    """A small output cannot keep many threads busy, but a long depth can. Shape alone decides.

    Every task gets some of the depth, since one with none would leave its sums unwritten.
    """
    cdef const Product* p = &job.product
    cdef int64_t size = partial_size(p)
    job.depth_tasks, job.partial = 1, <real*>(job.call.scratch + <int>PRODUCT_SCRATCH)
    # For a few rows, this also lets each thread read its part of b from end to end.
    cdef bint few = p.rows <= FEW_ROWS and job.method.kind != DOTS and p.b.column_step == 1
    if job.matrices == 1 and (few or p.depth > LONG_DEPTH_RATIO * max(p.rows, p.columns)):
        job.depth_tasks = min(
            p.depth // (FEW_ROWS_SPLIT_DEPTH if few else SPLIT_DEPTH), MAX_SPLITS,
            p.depth * size // SPLIT_WORK, p.depth // depth_unit(job.method.kernel),
            (SCRATCH_BYTES - PRODUCT_SCRATCH) // (size * <int64_t>sizeof(real)),
        )
        # A power of two shares out evenly among the usual numbers of threads.
        while job.depth_tasks & (job.depth_tasks - 1):
            job.depth_tasks &= job.depth_tasks - 1
        job.depth_tasks = max(job.depth_tasks, 1)
        if job.depth_tasks > 1:
            count_path("product: split depth, few rows" if few else "product: split depth")


include "shared_b.pxi"


cdef int64_t share_out(Job* job) noexcept nogil:
    """Cut the work into tasks, and count them."""
    cdef const Product* p = &job.product
    cdef int64_t threads = thread_count(job.call), wanted, factor = 2, rows, columns
    # A strided a is packed again for each block of columns.
    cdef int64_t narrowest = job.method.block_columns // (1 if p.a.column_step > LANES else 2)
    cdef bint has_enough, by_rows, by_columns, shallow, cuts_evenly
    cdef const Microkernel* kernel = job.method.kernel
    cdef int64_t panels = ceil_div(p.columns, kernel.nr), strips = ceil_div(p.rows, kernel.mr)
    cdef double cycles = job.matrices * (
        MATRIX_CYCLES + (
            p.depth * (kernel.cycles * LANES * p.rows + COPY_VECTOR_CYCLES)
            * padded(p.columns, LANES)
            + COPY_VECTOR_CYCLES * p.rows * (p.depth + p.columns)
        ) / LANES
    )
    job.batch_tasks = job.row_tasks = job.column_tasks = 1
    split_depth(job)
    if cycles < 2 * THREAD_CYCLES or threads == 1:
        count_path("product: output not shared")
        return job.depth_tasks
    wanted = <int64_t>min(cycles / THREAD_CYCLES, threads)
    cdef int64_t needed = wanted
    while wanted < MAX_TASKS_PER_THREAD * threads and cycles > 2.0 * wanted * TASK_CYCLES:
        count_path("product: more tasks than threads")
        wanted *= 2
    job.batch_tasks = min(job.matrices, wanted)
    if job.batch_tasks > 1:
        count_path("product: split batch")
    wanted = ceil_div(wanted, job.batch_tasks * job.depth_tasks)
    needed = ceil_div(needed, job.batch_tasks * job.depth_tasks)
    if needed >= SHARED_B_TASKS and p.rows >= SHARED_B_TASKS * PACKED_TASK_ROWS:
        share_packed_b(job)
    if job.method.b.data and wanted > 1 and p.columns <= WIDEST_BY_ROWS * p.rows:
        cut_around_packed_b(job, wanted)
        wanted = 1
    while wanted > 1:
        while wanted % factor:
            factor += 1
        wanted //= factor
        rows, columns = p.rows // job.row_tasks, p.columns // job.column_tasks
        # Cutting finer than the threads need is not worth narrow blocks.
        has_enough = job.row_tasks * job.column_tasks >= needed
        by_rows = rows >= factor * TASK_ROWS if has_enough else job.row_tasks * factor <= strips
        by_columns = job.column_tasks * factor <= panels and (
            not has_enough or columns >= factor * narrowest
        )
        # Every task reads its rows of a, but packs its columns of b, which costs more.
        # A shallow product mostly writes, which goes best along whole rows.
        shallow = p.depth < SHALLOW_DEPTH and rows >= SHALLOW_ROWS * factor
        cuts_evenly = columns % (factor * kernel.nr) == 0 or columns > WIDE_PANELS * kernel.nr
        if by_columns and not (by_rows and shallow) and (
            not by_rows or columns > job.method.block_columns
            or (2 * columns > rows and cuts_evenly)
        ):
            count_path("product: split columns")
            job.column_tasks *= factor
        elif by_rows:
            count_path("product: split rows")
            job.row_tasks *= factor
    return job.batch_tasks * job.depth_tasks * job.row_tasks * job.column_tasks


cdef void flag_steps_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef char* skipped = <char*>job.method.skipped
    cdef int64_t step
    for step in range(index * FLAGGED_STEPS, min((index + 1) * FLAGGED_STEPS, job.product.depth)):
        skipped[step] = adds_nothing(&job.product, step)


cdef void find_steps_to_skip(Job* job) noexcept nogil:
    """Over the whole product, so that every way of sharing it out skips the same ones."""
    cdef const Product* p = &job.product
    if (
        job.matrices == 1 and job.method.kind == TILES and p.depth <= SUMS - SKIPPED
        and job.method.kernel.in_place == ANYTHING and has_steps_to_skip(p)
    ):
        count_path("zeros: steps of the depth skipped")
        job.method.skipped = job.call.scratch + <int>SKIPPED
        run_tasks(job.call, flag_steps_task, job, ceil_div(p.depth, FLAGGED_STEPS))


cdef void join_task(void* context, int64_t index, char* scratch) noexcept nogil:
    """Add up a block of the partial sums in pairs, and finish that block of the product."""
    cdef const Job* job = <Job*>context
    cdef const Product* whole = &job.product
    cdef int64_t size = partial_size(whole), count = job.depth_tasks, row, column, part, r, i
    cdef Product block = block_of(job, index, &row, &column)
    cdef real* sums = job.partial + row * whole.columns + column
    cdef int64_t runs = block.rows, length = block.columns
    cdef real* run
    if block.columns == whole.columns:
        runs, length = 1, block.rows * block.columns
    while count > 1:
        count //= 2
        for part in range(count):
            for r in range(runs):
                run = sums + part * size + r * whole.columns
                for i in range(length):
                    run[i] += run[count * size + i]
    finish_block(&block, sums, whole.columns)


cdef void join_partial_sums(Job* job) noexcept nogil:
    cdef const Product* p = &job.product
    cdef int64_t work = job.depth_tasks * p.rows * p.columns // JOIN_ELEMENTS
    cdef int64_t tasks = max(min(work, thread_count(job.call)), 1)
    job.row_tasks = min(tasks, ceil_div(p.rows, 2))
    job.column_tasks = min(tasks // job.row_tasks, ceil_div(p.columns, job.method.kernel.nr))
    if tasks > 1:
        count_path("product: partial sums joined on threads")
    run_tasks(job.call, join_task, job, job.row_tasks * job.column_tasks)


cdef inline bint is_tiny_and_dense(const Product* p) noexcept nogil:
    """Whether weighing the methods would take a good part of the time that tiles take."""
    if max(p.rows, p.columns, p.depth) <= TINY_SIDE:
        return p.out.column_step == 1
    return (
        p.columns >= LANES and p.rows >= TINY_ROWS and p.rows * p.columns <= TINY_PRODUCT
        and p.rows * p.columns * max(p.depth, LANES) <= TINY_PRODUCT and p.b.column_step == 1
        and p.out.column_step == 1
    )


cdef inline Product product_of(const Call* call) noexcept nogil:
    """That of the first matrices of the batch."""
    cdef const Layout* out = call.layouts[OUT]
    cdef const Layout* a = call.layouts[LEFT]
    cdef Product p = bare_product(
        out.shape[out.ndim - 2], out.shape[out.ndim - 1], a.shape[a.ndim - 1],
        matrix_of(call, LEFT), matrix_of(call, RIGHT), matrix_of(call, OUT),
    )
    p.addend, p.mask = matrix_of(call, ADDEND), matrix_of(call, MASK)
    p.relu = call.settings.product.relu
    return p


cdef int product(Call* call) noexcept nogil:
    """Operands: out, a, b, then an addend, a mask and what `pack` made of b, which may be absent.

    A plan may give two more: a packed b from an earlier replay, which is preferred, and a Follower.

    The first three have at least two axes. All broadcast to the output, whose addend may be itself.
    Beside float32 ones, any of them may be bfloat16.
    """
    cdef const Layout* out = call.layouts[OUT]
    cdef const Microkernel* kernel = <Microkernel*>call.settings.product.microkernel
    cdef Job job
    if out.size == 0:
        return 0
    cdef Product p = product_of(call)
    if out.ndim == 2 and is_tiny_and_dense(&p):
        count_path("product: tiny and dense")
        multiply(kernel, &p, NULL, call.scratch)
        return 0
    if p.rows == 1 and p.columns == 1 and out.size > 1 and multiply_pairs(call, &p):
        return 0
    job.call, job.method = call, choose_method(kernel, &p, call.machine.l3_bytes)
    job.matrices = 1 if out.ndim == 2 else out.size // (p.rows * p.columns)
    job.product = flipped(&p) if job.method.flip else p
    if job.product.columns == 1:
        job.product.out.column_step = job.product.addend.column_step = 1
        job.product.mask.column_step = 1
    if job.method.flip:
        count_path("product: flipped")
    if p.depth == 0:
        count_path("product: no depth")
    find_steps_to_skip(&job)
    cdef char* packed = call.data[KEPT if call.count > KEPT and call.data[KEPT] else PACKED]
    if packed and not (job.method.flip or job.method.skipped):
        job.method.b = packed_at(kernel, packed, p.depth, p.columns)
    cdef int64_t tasks = share_out(&job)
    job.follower = NULL
    if call.count > FOLLOWER and job.matrices == job.depth_tasks == 1 and not job.method.flip:
        job.follower = <Follower*>call.data[FOLLOWER]
        job.follower.is_taken = True
    if tasks == 1 and job.matrices == 1 and not job.follower:
        multiply_by(&job.product, &job.method, &job.method.b, call.scratch)
    else:
        run_tasks(call, product_task, &job, tasks)
    if job.depth_tasks > 1:
        join_partial_sums(&job)
    return 0


def link(size_t descriptor):
    """Give a microkernel this driver, and return the sizes that launchers need."""
    cdef Microkernel* kernel = <Microkernel*>descriptor
    kernel.multiply = multiply
    return kernel.mr, kernel.nr, kernel.kr, kernel.column_unit, kernel.item_bytes, LANES


KERNELS = {"product": <size_t>product, "pack": <size_t>pack, "packed_size": <size_t>packed_size}
