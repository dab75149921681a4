# How a recurrence is shared among threads, which never changes its bits. Needs Job.

cdef enum:
    TASK_CYCLES = 3072  # less work is not worth a thread; by hand
    BARRIER_CYCLES = 2048  # what each thread adds to a step that is shared out; from 16 Intel cores
    GATE_CYCLES = 12  # for a vector of one gate; by hand
    L2_BYTES_PER_CYCLE = 32
    SHARED_PACKING = 32768  # a smaller weight is packed in about the time of a barrier; by hand


cdef inline int64_t weight_bytes(const Job* job) noexcept nogil:
    return job.gates * job.hidden * padded(job.hidden, LANES) * job.kernel.item_bytes


cdef inline int64_t step_cycles(const Job* job, int64_t rows) noexcept nogil:
    """For so many sequences on one thread. A few of them wait for the weight to load from L2."""
    cdef int64_t size = weight_bytes(job)
    cdef int64_t terms = padded(rows, job.kernel.row_unit) * size // job.kernel.item_bytes
    return (
        max(<int64_t>(terms * job.kernel.cycles), size // L2_BYTES_PER_CYCLE)
        + rows * job.gates * ceil_div(job.hidden, LANES) * GATE_CYCLES
    )


cdef void share_out(Job* job) noexcept nogil:
    """Threads take blocks of a weight that is too large for each to cache, and else sequences."""
    cdef int64_t threads = thread_count(job.call), l2_bytes = job.call.machine.l2_bytes
    cdef int64_t strips = ceil_div(job.batch, job.kernel.mr), whole = step_cycles(job, job.batch)
    cdef int64_t units = ceil_div(job.hidden, job.kernel.column_unit)
    cdef int64_t per_step = min(max(whole // TASK_CYCLES, 1), threads)
    cdef int64_t in_all = min(max(whole * job.length // TASK_CYCLES, 1), threads)
    cdef int64_t by_rows = step_cycles(job, ceil_div(job.batch, threads))
    cdef int64_t by_blocks = whole // threads + BARRIER_CYCLES * threads
    # With two strips for each thread, a weight that spills from L2 was measured to cost no more
    # than sharing out every step.
    cdef int64_t halves = max(min(strips // threads, 2), 1 if by_rows <= by_blocks else 0)
    job.blocks, job.block_tasks = min(ceil_div(job.hidden, BLOCK_VECTORS * LANES), units), 1
    if weight_bytes(job) > halves * l2_bytes // 2:
        # Strips are kept whole, so with few of them the blocks are made narrower.
        job.block_tasks = min(per_step, max(job.blocks, per_step // strips), units)
    job.blocks = min(round_up(job.blocks, job.block_tasks), units)
    if job.block_tasks == 1:
        job.row_tasks = ceil_div(job.batch, ceil_div(job.batch, in_all))  # no more than would help
    else:
        job.row_tasks = min(per_step // job.block_tasks, strips)
