# Packing all of b once, for the tasks of one product or ahead of time for a plan.
# Needs the Job of products.pyx.


cdef void pack_task(void* context, int64_t index, char* scratch) noexcept nogil:
    """In the order of b's rows, which other kernels have shared out in the same order."""
    cdef const Job* job = <Job*>context
    cdef const Product* p = &job.product
    cdef int64_t across = ceil_div(p.columns, PACKED_COLUMNS)
    cdef int64_t k = index // across * PACKED_DEPTH, column = index % across * PACKED_COLUMNS
    cdef Matrix b = submatrix(p.b, k, column)
    job.method.kernel.pack_b(
        &job.method.b, k, column, &b, min(p.depth - k, PACKED_DEPTH),
        min(p.columns - column, PACKED_COLUMNS),
    )


cdef inline int64_t packing_tasks(const Product* p) noexcept nogil:
    return ceil_div(p.depth, PACKED_DEPTH) * ceil_div(p.columns, PACKED_COLUMNS)


cdef void share_packed_b(Job* job) noexcept nogil:
    """Pack b once for all the tasks, if it must be packed and fits in the scratch space."""
    cdef const Product* p = &job.product
    cdef Packed b = packed_at(
        job.method.kernel, job.call.scratch + <int>PRODUCT_SCRATCH, p.depth, p.columns
    )
    if (
        job.matrices == 1 and job.depth_tasks == 1 and job.method.kind == TILES
        and not job.method.skipped and not job.method.b.data
        and not reads_b_in_place(job.method.kernel, p, job.method.depth_block)
        and packed_bytes(&b) <= SCRATCH_BYTES - PRODUCT_SCRATCH
        and packing_tasks(p) >= SHARED_B_TASKS  # or else too few threads would do the packing
    ):
        count_path("product: packed b shared")
        job.method.b = b
        run_tasks(job.call, pack_task, job, packing_tasks(p))


cdef void cut_around_packed_b(Job* job, int64_t wanted) noexcept nogil:
    """By rows as far as they go, so that a thread keeps the rows that it had in other kernels."""
    cdef const Product* p = &job.product
    cdef int64_t panels = ceil_div(p.columns, job.method.kernel.nr)
    count_path("product: rows shared around a packed b")
    job.row_tasks = min(wanted, max(p.rows // PACKED_TASK_ROWS, 1))
    while wanted % job.row_tasks:
        job.row_tasks -= 1
    job.column_tasks = min(wanted // job.row_tasks, panels)
    # A second task costs little where b stays in L2, and lets a quick core help a slow one.
    if wanted > 2 and p.rows >= 2 * PACKED_TASK_ROWS * job.row_tasks and (
        2 * packed_bytes(&job.method.b) <= job.call.machine.l2_bytes
    ):
        job.row_tasks *= 2


cdef int packed_size(Call* call) noexcept nogil:
    """For the layouts of `product`: the bytes of a packed b, or 0 if it has no use for one."""
    cdef const Microkernel* kernel = <Microkernel*>call.settings.product.microkernel
    cdef Product p = product_of(call)
    if call.layouts[RIGHT].ndim != 2 or <double>p.rows * p.columns * p.depth <= TINY_PRODUCT:
        return 0
    cdef Method method = choose_method(kernel, &p, call.machine.l3_bytes)
    if method.kind != TILES or method.flip or reads_b_in_place(kernel, &p, method.depth_block):
        return 0
    method.b = packed_at(kernel, NULL, p.depth, p.columns)
    return packed_bytes(&method.b) if packed_bytes(&method.b) <= INT_MAX else 0


cdef inline int64_t aim_packing(Job* job, const Call* call, int room) noexcept nogil:
    """At the three operands of `pack` from `room` on. Returns the number of their tasks."""
    cdef Product* p = &job.product
    job.method.kernel = <Microkernel*>call.settings.pack.microkernel
    p.b, p.depth, p.columns = (
        matrix_of(call, room + 1), call.layouts[room + 1].shape[0], call.layouts[room + 1].shape[1]
    )
    job.method.b = packed_at(job.method.kernel, call.data[room], p.depth, p.columns)
    return 0 if call.data[room + 2] else packing_tasks(p)


cdef void pack_any_task(void* call, int64_t index, char* scratch) noexcept nogil:
    cdef Job job
    cdef int room = 0
    while index >= aim_packing(&job, <Call*>call, room):
        index -= aim_packing(&job, <Call*>call, room)
        room += 3
    pack_task(&job, index, scratch)


cdef int pack(Call* call) noexcept nogil:
    """Operands, for each matrix: room to pack it in, the matrix, and an earlier copy or nothing.

    A matrix that has a copy is skipped.
    """
    cdef Job job
    cdef int64_t tasks = 0
    cdef int room
    for room in range(0, call.count, 3):
        tasks += aim_packing(&job, call, room)
    if tasks:
        run_tasks(call, pack_any_task, call, tasks)
    return 0
