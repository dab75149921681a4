"""Reductions of floats over any axes of any layout.

Short blocks are summed in the array's own precision and those sums in double. Where the work is
cut depends on the shape and layout alone, so the thread count changes no bit.
"""
from libc.math cimport INFINITY

from .._call cimport Call, Layout, ceil_div, run_tasks, share_start, thread_count
from ..system.debug cimport count_path
from .reducing cimport *
from .simd cimport *

include "axes.pxi"
include "matrices.pxi"

cdef enum:
    RUN = 1024  # elements of a row, between two additions in double
    ROWS = 64  # rows, likewise
    COLUMNS = 1024  # kept columns that one pass covers
    TASK_ELEMENTS = 32768
    PARTIAL_AT = 65536  # bytes into the caller's scratch space
    PARTIAL_COUNT = 262144

cdef struct Job:
    const real* x
    const real* center  # laid out as the output is
    real* out
    int kind
    double divisor
    Axes kept
    Axes reduced
    bint across  # vectors lie along the last kept axis, not along the last reduced one
    int64_t units  # outputs, or blocks of them if `across`
    int64_t unit_tasks
    int64_t splits  # of the reduced elements. If more than one, each fills a row of `partial`
    double* partial


cdef inline double neutral(int kind) noexcept nogil:
    return -INFINITY if kind == MAX else INFINITY if kind == MIN else 1 if kind == PROD else 0


cdef inline vec merge(int kind, vec total, vec value) noexcept nogil:
    if kind == MAX or kind == MIN:
        # A NaN that is already in `total` stays.
        total = larger(value, total) if kind == MAX else smaller(value, total)
        return select(not_equal(value, value), value, total)
    return total * value if kind == PROD else total + value


cdef inline double merge_scalars(int kind, double total, double value) noexcept nogil:
    if kind == MAX or kind == MIN:
        if (value != value) | (value > total if kind == MAX else value < total):
            return value
        return total
    return total * value if kind == PROD else total + value


cdef inline vec term(int kind, vec value, vec center) noexcept nogil:
    return (value - center) * (value - center) if kind == SQUARES else value


cdef inline double reduce_run(int kind, const real* x, int64_t count, vec center) noexcept nogil:
    cdef vec start = splat(neutral(kind))
    cdef vec totals[4]
    cdef int64_t at = 0
    cdef double result
    cdef int i
    for i in range(4):
        totals[i] = start
    while at + 4 * LANES <= count:
        for i in range(4):
            totals[i] = merge(kind, totals[i], term(kind, load(x + at + i * LANES), center))
        at += 4 * LANES
    cdef vec total = merge(
        kind, merge(kind, totals[0], totals[1]), merge(kind, totals[2], totals[3])
    )
    while at < count:
        total = merge(
            kind, total,
            keep_some(term(kind, load_some(x + at, count - at), center), start, count - at),
        )
        at += LANES
    if kind == SUM or kind == SQUARES:
        return sum_lanes(total)
    if kind != PROD and not any_lane(not_equal(total, total)):
        return max_lanes(total) if kind == MAX else -max_lanes(-total)
    result = lane(total, 0)
    for i in range(1, LANES):
        result = merge_scalars(kind, result, lane(total, i))
    return result


cdef inline double reduce_along(
    int kind, const Job* job, const real* x, vec center, int64_t first, int64_t end, real* tile
) noexcept nogil:
    cdef int last = job.reduced.count - 1
    cdef int64_t length = job.reduced.shape[last], step = job.reduced.steps[last], count, at, unused
    cdef double total = neutral(kind)
    cdef const real* run
    while first < end:
        run, at = x, first
        if last:
            run, at = x + locate(&job.reduced, last, first // length, &unused), first % length
        run += at * step
        count = min(length - at, end - first, RUN)
        if step != 1:
            count_path("reduce: along, strided")
            copy_line(tile, run, step, count)
            run = tile
        total = merge_scalars(kind, total, reduce_run(kind, run, count, center))
        first += count
    return total


cdef inline void reduce_rows(
    int kind, real* block, Matrix x, int64_t rows, int64_t columns, const real* center
) noexcept nogil:
    """Merge one or four rows into `block`."""
    cdef int64_t at = 0, left
    cdef vec middle = splat(0)
    cdef vec values[4]
    cdef int i
    while at < columns:
        left = min(columns - at, LANES)
        if kind == SQUARES:
            middle = load(center + at)
        for i in range(rows):
            values[i] = term(kind, read_lanes(element(x, i, at), x.column_step, left), middle)
        if rows == 4:
            values[0] = merge(
                kind, merge(kind, values[0], values[1]), merge(kind, values[2], values[3])
            )
        store(block + at, merge(kind, load(block + at), values[0]))
        at += LANES


cdef inline void reduce_across(
    int kind, const Job* job, double* totals, const real* x, int64_t columns, const real* center,
    int64_t first, int64_t end, real* block,
) noexcept nogil:
    cdef int last = job.reduced.count - 1
    cdef int64_t length = job.reduced.shape[last], count, row, c, unused
    cdef Matrix rows = matrix(x, job.reduced.steps[last], job.kept.steps[job.kept.count - 1])
    for c in range(columns):
        totals[c] = neutral(kind)
    while first < end:
        rows.data = <real*>x + locate(&job.reduced, last + 1, first, &unused)
        count, row = min(length - first % length if last else length, end - first, ROWS), 0
        for c in range(ceil_div(columns, LANES)):
            store(block + c * LANES, splat(neutral(kind)))
        while row + 4 <= count and rows.column_step == 1:
            reduce_rows(
                kind, block, matrix(element(rows, row, 0), rows.row_step, 1), 4, columns, center
            )
            row += 4
        while row < count:
            reduce_rows(kind, block, submatrix(rows, row, 0), 1, columns, center)
            row += 1
        for c in range(columns):
            totals[c] = merge_scalars(kind, totals[c], block[c])
        first += count


cdef inline void reduce_share(int kind, const Job* job, int64_t task, char* scratch) noexcept nogil:
    cdef int64_t split = task % job.splits, share = task // job.splits
    cdef int64_t first = share_start(job.reduced.size, job.splits, split)
    cdef int64_t end = share_start(job.reduced.size, job.splits, split + 1)
    cdef int last = job.kept.count - 1
    cdef int64_t width = job.kept.shape[last], blocks = ceil_div(width, COLUMNS)
    cdef int64_t out_step = job.kept.out_steps[last], unit, at, index, columns = 1, c
    cdef double* totals = <double*>scratch
    cdef real* block = <real*>(totals + <int>COLUMNS)
    cdef real* center = block + <int>COLUMNS + LANES
    cdef const real* x
    for unit in range(
        share_start(job.units, job.unit_tasks, share),
        share_start(job.units, job.unit_tasks, share + 1),
    ):
        index = unit
        if job.across:
            index = unit // blocks * width + unit % blocks * COLUMNS
            columns = min(COLUMNS, width - unit % blocks * COLUMNS)
        x = job.x + locate(&job.kept, last + 1, index, &at)
        for c in range(columns if kind == SQUARES else 0):
            center[c] = job.center[at + c * out_step] if job.center else 0
        if job.across:
            reduce_across(kind, job, totals, x, columns, center, first, end, block)
        else:
            totals[0] = reduce_along(kind, job, x, splat(center[0]), first, end, block)
        for c in range(columns):
            if job.splits > 1:
                job.partial[split * job.kept.size + at + c * out_step] = totals[c]
            else:
                job.out[at + c * out_step] = (
                    totals[c] if job.divisor == 1 else totals[c] / job.divisor
                )


cdef void reduce_task(void* context, int64_t task, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    if job.kind == SUM:
        reduce_share(SUM, job, task, scratch)
    elif job.kind == SQUARES:
        reduce_share(SQUARES, job, task, scratch)
    elif job.kind == MAX:
        reduce_share(MAX, job, task, scratch)
    elif job.kind == MIN:
        reduce_share(MIN, job, task, scratch)
    else:
        reduce_share(PROD, job, task, scratch)


cdef inline void join_splits(int kind, const Job* job) noexcept nogil:
    cdef int64_t size = job.kept.size, split, i
    cdef double* totals = job.partial
    for split in range(1, job.splits):
        for i in range(size):
            totals[i] = merge_scalars(kind, totals[i], totals[split * size + i])


cdef int reduce(Call* call) noexcept nogil:
    """Operands: a row-major output, the input, and for SQUARES a row-major center or none.
    """
    cdef const Layout* x = call.layouts[1]
    cdef int64_t axes = call.settings.reduce.axes, i, work = x.size // TASK_ELEMENTS
    cdef Job job
    if call.layouts[0].size == 0:
        return 0
    job.out, job.x, job.center = <real*>call.data[0], <real*>call.data[1], <real*>call.data[2]
    job.kind, job.divisor = call.settings.reduce.kind, call.settings.reduce.divisor
    gather_axes(&job.kept, x, ~axes, True)
    gather_axes(&job.reduced, x, axes, False)
    cdef int64_t width = job.kept.shape[job.kept.count - 1]
    cdef int64_t kept_step = magnitude(job.kept.steps[job.kept.count - 1])
    cdef int64_t reduced_step = magnitude(job.reduced.steps[job.reduced.count - 1])
    job.across = width > 1 and (
        0 < kept_step < reduced_step or reduced_step == 0
        or (job.reduced.size <= 4 and width >= LANES)
    )
    job.units = job.kept.size // width * ceil_div(width, COLUMNS) if job.across else job.kept.size
    job.splits, job.unit_tasks = 1, max(min(job.units, work, 4 * thread_count(call)), 1)
    while 2 * job.splits * job.units <= min(work, 64) and (
        2 * job.splits * job.kept.size <= PARTIAL_COUNT
        and job.reduced.size >= 2 * ROWS * job.splits
    ):
        job.splits *= 2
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
    job.partial = <double*>(call.scratch + <int>PARTIAL_AT)
    run_tasks(call, reduce_task, &job, job.unit_tasks * job.splits)
    if job.splits > 1:
        count_path("reduce: split rows" if job.across else "reduce: split runs")
        if job.kind == MAX:
            join_splits(MAX, &job)
        elif job.kind == MIN:
            join_splits(MIN, &job)
        elif job.kind == PROD:
            join_splits(PROD, &job)
        else:
            join_splits(SUM, &job)
        for i in range(job.kept.size):
            job.out[i] = job.partial[i] / job.divisor
    return 0


cdef struct Search:
    const Call* call
    int64_t units
    int64_t tasks


cdef inline mask matches(vec value, vec wanted) noexcept nogil:
    return equal(value, wanted) | not_equal(value, value)


cdef int64_t find_in_row(const real* x, real wanted, int64_t length) noexcept nogil:
    cdef vec target = splat(wanted)
    cdef int64_t at = 0
    cdef mask found
    cdef int i
    while at + 4 * LANES < length and wanted == wanted:
        found = equal(load(x + at), target)
        for i in range(1, 4):
            found = found | equal(load(x + at + i * LANES), target)
        if any_lane(found):
            break
        at += 4 * LANES
    while at + LANES < length and not any_lane(matches(load(x + at), target)):
        at += LANES
    while at + 1 < length and x[at] != wanted and x[at] == x[at]:
        at += 1
    return at


cdef void find_task(void* context, int64_t task, char* scratch) noexcept nogil:
    cdef const Search* search = <Search*>context
    cdef const Call* call = search.call
    cdef int64_t length = call.layouts[1].shape[1], inner = call.layouts[1].shape[2]
    cdef int64_t blocks = ceil_div(inner, 256), unit, first, columns, row, at, c
    cdef const real* wanted = <real*>call.data[2]
    cdef int64_t* out = <int64_t*>call.data[0]
    cdef const real* x
    cdef mask found
    for unit in range(
        share_start(search.units, search.tasks, task),
        share_start(search.units, search.tasks, task + 1),
    ):
        if inner == 1:
            out[unit] = find_in_row(<real*>call.data[1] + unit * length, wanted[unit], length)
            continue
        first = unit // blocks * inner + unit % blocks * 256
        columns = min(256, inner - unit % blocks * 256)
        for c in range(columns):
            out[first + c] = 0
        for row in range(length - 1, -1, -1):
            x, at = <real*>call.data[1] + (unit // blocks * (length - 1) + row) * inner + first, 0
            while at < columns:
                found = matches(
                    load_some(x + at, columns - at), load_some(wanted + first + at, columns - at)
                )
                if any_lane(found):
                    for c in range(at, min(at + LANES, columns)):
                        if x[c] == wanted[first + c] or x[c] != x[c]:
                            out[first + c] = row
                at += LANES


cdef int find(Call* call) noexcept nogil:
    """The first place along the middle axis that holds a NaN or the wanted value.

    Operands, all row-major: int64 (outer, inner), the input (outer, length, inner), the values.
    """
    cdef const Layout* x = call.layouts[1]
    cdef Search search = Search(call, x.shape[0] * ceil_div(x.shape[2], 256), 0)
    search.tasks = max(min(search.units, x.size // TASK_ELEMENTS, 4 * thread_count(call)), 1)
    count_path("find: in rows" if x.shape[2] == 1 else "find: in columns")
    if x.shape[2] > 256:
        count_path("find: columns in blocks")
    if search.tasks > 1:
        count_path("find: split")
    run_tasks(call, find_task, &search, search.tasks)
    return 0


KERNELS = {"reduce": <size_t>reduce, "find": <size_t>find}
