# Choosing how to walk a reduction, and where to cut it. Needs the Job of reductions.pyx.

cdef void choose_shortcut(Job* job) noexcept nogil:
    """Over one reduced axis, where it or the last kept axis is short."""
    cdef int last = job.kept.count - 1
    cdef int64_t width = job.kept.shape[last]
    job.few_rows, job.fold = False, 1
    if job.reduced.count > 1:
        return
    if job.reduced.steps[0] == 1 and job.reduced.size <= SHORT_ROW and width >= LANES:
        count_path("reduce: short rows transposed")
        job.across = job.few_rows = True
    elif not job.across or job.kept.steps[last] != 1:
        return
    elif job.reduced.size <= FEW_ROWS and job.kept.out_steps[last] == 1:
        count_path("reduce: across, few rows")
        job.few_rows = True
    elif width <= NARROW and job.reduced.steps[0] == width and (
        job.reduced.size * width >= 16 * FOLDED_COLUMNS
    ):
        count_path("reduce: across, narrow rows folded")
        job.fold = FOLDED_COLUMNS // (width * LANES) * LANES


cdef inline void plan_job(const Call* call, Job* job) noexcept nogil:
    cdef const Layout* x = call.layouts[1]
    cdef int64_t axes = call.settings.reduce.axes, work = x.size // TASK_ELEMENTS
    cdef int64_t threads = thread_count(call)
    job.out, job.x, job.center = <real*>call.data[0], <real*>call.data[1], <real*>call.data[2]
    job.kind, job.divisor = call.settings.reduce.kind, call.settings.reduce.divisor
    if x.dtype == BFLOAT16:
        count_path("reduce: bfloat16")
        job.kind = NARROW_SUM
    gather_axes(&job.kept, x, ~axes, True)
    gather_axes(&job.reduced, x, axes, False)
    cdef int64_t width = job.kept.shape[job.kept.count - 1]
    cdef int64_t kept_step = magnitude(job.kept.steps[job.kept.count - 1])
    cdef int64_t reduced_step = magnitude(job.reduced.steps[job.reduced.count - 1])
    job.across = width > 1 and (
        0 < kept_step < reduced_step or reduced_step == 0
        or (job.reduced.size <= 4 and width >= LANES)
    )
    choose_shortcut(job)
    job.units = job.kept.size // width * ceil_div(width, COLUMNS) if job.across else job.kept.size
    job.splits = 1
    while 2 * job.splits * job.units <= min(work, max(FINE_TASKS, work // 8)) and (
        2 * job.splits * job.kept.size <= PARTIAL_COUNT
        and job.reduced.size >= 2 * ROWS * job.splits
    ):
        job.splits *= 2
    job.unit_tasks = max(min(job.units, work if work < 2 else 2 * work, 4 * threads), 1)
    if job.unit_tasks > threads and job.splits == 1:  # so that all threads have as many
        job.unit_tasks -= job.unit_tasks % threads
    count_path("reduce: across" if job.across else "reduce: along")
    if job.across and width > COLUMNS:
        count_path("reduce: across, columns in blocks")
    if job.across and job.reduced.size > ROWS:
        count_path("reduce: across, rows in blocks")
    if job.across and kept_step != 1:
        count_path("reduce: across, strided")
    if not job.across and job.reduced.size > RUN:
        count_path("reduce: along, in runs")
    if job.reduced.count > 1:
        count_path("reduce: several reduced axes")
    if job.unit_tasks > 1:
        count_path("reduce: split outputs")
    job.partial, job.left_range = <double*>(call.scratch + <int>PARTIAL_AT), False
