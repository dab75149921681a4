"""Reductions of floats over any axes of any layout.

Short blocks are summed in the array's own precision and those sums in double. Where the work is
cut depends on the shape and layout alone, so the thread count changes no bit.
"""
from libc.math cimport INFINITY, NAN

from ..._call cimport (
    BFLOAT16, Call, Layout, ceil_div, relaxed_load, relaxed_store, run_tasks, share_start,
    thread_count,
)
from ...system.debug cimport count_path
from .kinds cimport *
from ..sharing cimport for_shares
from ..simd.vectors cimport *

include "axes.pxi"
include "../simd/matrices.pxi"


cdef extern from "<fenv.h>" nogil:
    int OUT_OF_RANGE "(FE_OVERFLOW | FE_UNDERFLOW)"
    int fetestexcept(int flags)
    int feclearexcept(int flags)

cdef enum:
    RUN = 1024  # elements of a row, between two additions in double
    ROWS = 64  # rows, likewise
    COLUMNS = 1024  # kept columns that one pass covers
    FEW_ROWS = 8  # so few are merged in registers, and go straight to the output
    SHORT_ROW = 16  # dense rows so short are transposed, to be merged in the same way
    NARROW = 32  # dense rows of up to so many columns are read as fewer, wider ones
    FOLDED_COLUMNS = 512  # of at most this width
    TASK_ELEMENTS = 32768
    FINE_TASKS = 64  # beyond so many, a split of the reduced elements has eight times that (bits)
    PARTIAL_AT = 65536  # bytes into the caller's scratch space
    PARTIAL_COUNT = 131072  # a product's are twice the size of a double

cdef enum:
    NARROW_SUM = -1  # a kind of this file's own: the SUM of bfloat16 elements

cdef struct Job:
    const real* x
    const real* center  # laid out as the output is
    real* out
    int kind
    double divisor
    Axes kept
    Axes reduced
    bint across  # vectors lie along the last kept axis, not along the last reduced one
    bint few_rows
    int64_t fold  # how many rows are read as one
    int64_t units  # outputs, or blocks of them if `across`
    int64_t unit_tasks
    int64_t splits  # of the reduced elements. If more than one, each fills a row of `partial`
    double* partial
    int64_t left_range  # whether a partial product has overflowed or underflowed


cdef inline const real* ahead(int kind, const real* x, int64_t elements) noexcept nogil:
    return advanced(x, elements, kind == NARROW_SUM)


cdef inline vec read(int kind, const real* x, int64_t at, int64_t count) noexcept nogil:
    return load_any(ahead(kind, x, at), count, kind == NARROW_SUM)


cdef inline Matrix input_matrix(
    int kind, const real* x, int64_t row_step, int64_t column_step
) noexcept nogil:
    return Matrix(<real*>x, row_step, column_step, kind == NARROW_SUM)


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
    cdef vec start = splat(neutral(kind)), value
    cdef vec totals[4]
    cdef int64_t at = 0
    cdef double result
    cdef int i
    for i in range(4):
        totals[i] = start
    while at + 4 * LANES <= count:
        for i in range(4):
            value = read(kind, x, at + i * LANES, LANES)
            totals[i] = merge(kind, totals[i], term(kind, value, center))
        at += 4 * LANES
    cdef vec total = merge(
        kind, merge(kind, totals[0], totals[1]), merge(kind, totals[2], totals[3])
    )
    while at < count:
        total = merge(
            kind, total,
            keep_some(term(kind, read(kind, x, at, count - at), center), start, count - at),
        )
        at += LANES
    if kind == SUM or kind == NARROW_SUM or kind == SQUARES:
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
    cdef Matrix line
    while first < end:
        run, at = x, first
        if last:
            run = ahead(kind, x, locate(&job.reduced, last, first // length, &unused))
            at = first % length
        run = ahead(kind, run, at * step)
        count = min(length - at, end - first, RUN)
        if step != 1 and kind == NARROW_SUM:
            line = input_matrix(kind, run, 0, step)
            widen_block(tile, 0, &line, 1, count)
            total += reduce_run(SUM, tile, count, center)
        else:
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
            if kind == NARROW_SUM:
                values[i] = read_row(x, i, at, left)
            else:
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
    cdef Matrix rows = input_matrix(
        kind, x, job.reduced.steps[last], job.kept.steps[job.kept.count - 1]
    )
    for c in range(columns):
        totals[c] = neutral(kind)
    while first < end:
        rows.data = <real*>ahead(kind, x, locate(&job.reduced, last + 1, first, &unused))
        count, row = min(length - first % length if last else length, end - first, ROWS), 0
        for c in range(ceil_div(columns, LANES)):
            store(block + c * LANES, splat(neutral(kind)))
        while row + 4 <= count and rows.column_step == 1:
            dense = input_matrix(kind, place_of(rows, row, 0), rows.row_step, 1)
            reduce_rows(kind, block, dense, 4, columns, center)
            row += 4
        while row < count:
            reduce_rows(kind, block, submatrix(rows, row, 0), 1, columns, center)
            row += 1
        for c in range(columns):
            totals[c] = merge_scalars(kind, totals[c], block[c])
        first += count


cdef inline void write_totals(
    real* out, int64_t step, const double* totals, int64_t count, double divisor
) noexcept nogil:
    cdef int64_t i
    if divisor == 1:
        for i in range(count):
            out[i * step] = totals[i]
    else:
        for i in range(count):
            out[i * step] = totals[i] / divisor


cdef inline void reduce_few_rows(
    int kind, const Job* job, real* out, const real* x, int64_t columns, const real* center,
    real* space,
) noexcept nogil:
    cdef Matrix source = input_matrix(
        kind, x, job.reduced.steps[0], job.kept.steps[job.kept.count - 1]
    )
    cdef int64_t rows = job.reduced.size, step = source.row_step, at = 0, row
    cdef vec divisor = splat(job.divisor), middle = splat(0), total
    cdef vec totals[4]
    cdef bint divides = job.divisor != 1
    cdef int i
    if source.column_step != 1 or kind == NARROW_SUM:
        x, step = space, <int>COLUMNS + LANES
        if kind == NARROW_SUM:
            widen_block(space, step, &source, rows, columns)
        else:  # called directly, it is compiled for this constant step
            copy_block(space, step, &source, rows, columns)
    # Four vectors at a time, since the loop over so few rows costs more than its work.
    while at + 4 * LANES <= columns and kind != SQUARES:
        for i in range(4):
            totals[i] = splat(neutral(kind))
        for row in range(rows):
            for i in range(4):
                totals[i] = merge(kind, totals[i], load(x + row * step + at + i * LANES))
        for i in range(4):
            store(out + at + i * LANES, totals[i] / divisor if divides else totals[i])
        at += 4 * LANES
    while at < columns:
        if kind == SQUARES:
            middle = load_some(center + at, columns - at)
        total = splat(neutral(kind))
        for row in range(rows):
            total = merge(
                kind, total, term(kind, load_some(x + row * step + at, columns - at), middle)
            )
        store_some(out + at, total / divisor if divides else total, columns - at)
        at += LANES


cdef inline void reduce_folded(
    int kind, const Job* job, double* totals, const real* x, int64_t width, real* center,
    int64_t count, real* block,
) noexcept nogil:
    """Reduce `count` narrow rows as wide ones, and then each wide column into its narrow one."""
    cdef Job wide = job[0]
    cdef Matrix rest
    cdef real value
    cdef int64_t rows = count // job.fold, columns = job.fold * width, c
    wide.reduced.shape[0], wide.reduced.steps[0] = rows, columns
    for c in range(width, columns):
        center[c] = center[c - width] if kind == SQUARES else 0
    reduce_across(kind, &wide, totals, x, columns, center, 0, rows, block)
    rest = input_matrix(kind, ahead(kind, x, rows * columns), 0, 1)
    widen_block(block, 0, &rest, 1, count % job.fold * width)
    for c in range(count % job.fold * width):
        value = block[c] - center[c] if kind == SQUARES else block[c]
        totals[c] = merge_scalars(kind, totals[c], value * value if kind == SQUARES else value)
    for c in range(columns - 1, width - 1, -1):
        totals[c - width] = merge_scalars(kind, totals[c - width], totals[c])


cdef inline int64_t locate_unit(
    const Job* job, int64_t unit, int64_t* out, int64_t* columns
) noexcept nogil:
    """The input's offset of a unit. `out` gets the output's, and `columns` how many it has."""
    cdef int64_t width = job.kept.shape[job.kept.count - 1], blocks = ceil_div(width, COLUMNS)
    cdef int64_t lines
    columns[0] = 1
    if job.few_rows and job.kept.out_steps[job.kept.count - 1] != 1:
        # The lines' outputs interleave, so tasks divide the blocks, and share no cache line.
        lines = job.kept.size // width
        unit = unit % lines * blocks + unit // lines
    if job.across:
        columns[0] = min(COLUMNS, width - unit % blocks * COLUMNS)
        unit = unit // blocks * width + unit % blocks * COLUMNS
    return locate(&job.kept, job.kept.count, unit, out)


# What one task reduces: some of the reduced elements, for some units.
cdef struct Portion:
    int64_t split, first, end, first_unit, end_unit


cdef inline Portion portion_of(const Job* job, int64_t task) noexcept nogil:
    """Tasks follow the order of memory, as those of the kernel that wrote it did."""
    cdef int64_t split = task % job.splits, share = task // job.splits
    if job.across and job.kept.count == 1:
        split, share = task // job.unit_tasks, task % job.unit_tasks
    return Portion(
        split, share_start(job.reduced.size, job.splits, split),
        share_start(job.reduced.size, job.splits, split + 1),
        share_start(job.units, job.unit_tasks, share),
        share_start(job.units, job.unit_tasks, share + 1),
    )


cdef inline void reduce_share(int kind, const Job* job, int64_t task, char* scratch) noexcept nogil:
    cdef Portion own = portion_of(job, task)
    cdef int64_t first = own.first, end = own.end
    cdef int last = job.kept.count - 1
    cdef int64_t width = job.kept.shape[last], out_step = job.kept.out_steps[last]
    cdef int64_t unit, at, columns, c
    cdef double* totals = <double*>scratch
    cdef real* block = <real*>(totals + <int>COLUMNS)
    cdef real* center = block + <int>COLUMNS + LANES
    cdef const real* x
    cdef real* out
    for unit in range(own.first_unit, own.end_unit):
        if kind == PROD and unit == own.first_unit + 1 and gives_up(job):
            return
        x = ahead(kind, job.x, locate_unit(job, unit, &at, &columns))
        for c in range(columns if kind == SQUARES else 0):
            center[c] = job.center[at + c * out_step] if job.center else 0
        if job.few_rows:
            out = job.out + at
            reduce_few_rows(
                kind, job, out if out_step == 1 else block, x, columns, center,
                center + <int>COLUMNS,
            )
            if out_step != 1:
                count_path("reduce: short rows, strided output")
                for c in range(columns):
                    out[c * out_step] = block[c]
            continue
        if job.fold > 1:
            x = ahead(kind, x, first * width)
            reduce_folded(kind, job, totals, x, width, center, end - first, block)
        elif job.across:
            reduce_across(kind, job, totals, x, columns, center, first, end, block)
        else:
            totals[0] = reduce_along(kind, job, x, splat(center[0]), first, end, block)
        if job.splits > 1:
            for c in range(columns):
                job.partial[own.split * job.kept.size + at + c * out_step] = totals[c]
        elif out_step == 1:
            write_totals(job.out + at, 1, totals, columns, job.divisor)
        else:
            write_totals(job.out + at, out_step, totals, columns, job.divisor)


cdef inline bint has_left_range() noexcept nogil:
    """Whether this thread's arithmetic has overflowed or underflowed since it was last asked."""
    if not fetestexcept(OUT_OF_RANGE):
        return False
    feclearexcept(OUT_OF_RANGE)
    return True


cdef bint gives_up(const Job* job) noexcept nogil:
    """Whether any thread's product has left the range, so that all must be done again."""
    if has_left_range():
        relaxed_store(<int64_t*>&job.left_range, True)
    return relaxed_load(&job.left_range)


cdef void reduce_task(void* context, int64_t task, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    if job.kind == SUM:
        reduce_share(SUM, job, task, scratch)
    elif BITS == 32 and job.kind == NARROW_SUM:
        reduce_share(NARROW_SUM, job, task, scratch)
    elif job.kind == SQUARES:
        reduce_share(SQUARES, job, task, scratch)
    elif job.kind == MAX:
        reduce_share(MAX, job, task, scratch)
    elif job.kind == MIN:
        reduce_share(MIN, job, task, scratch)
    elif not relaxed_load(&job.left_range):
        has_left_range()
        reduce_share(PROD, job, task, scratch)
        gives_up(job)


cdef inline void join_splits(int kind, const Job* job, int64_t first, int64_t end) noexcept nogil:
    cdef int64_t size = job.kept.size, split, i
    cdef double* totals = job.partial
    for split in range(1, job.splits):
        for i in range(first, end):
            totals[i] = merge_scalars(kind, totals[i], totals[split * size + i])


cdef void join_task(void* context, int64_t task, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef int64_t first = share_start(job.kept.size, job.unit_tasks, task)
    cdef int64_t end = share_start(job.kept.size, job.unit_tasks, task + 1)
    if job.kind == MAX:
        join_splits(MAX, job, first, end)
    elif job.kind == MIN:
        join_splits(MIN, job, first, end)
    elif job.kind == PROD:
        has_left_range()
        join_splits(PROD, job, first, end)
        gives_up(job)
    else:
        join_splits(SUM, job, first, end)
    write_totals(job.out + first, 1, job.partial + first, end - first, job.divisor)


cdef inline void run_job(const Call* call, Job* job) noexcept nogil:
    cdef int64_t work
    run_tasks(call, reduce_task, job, job.unit_tasks * job.splits)
    if job.splits > 1 and not job.left_range:
        count_path("reduce: split rows" if job.across else "reduce: split runs")
        work = job.splits * job.kept.size // (TASK_ELEMENTS // 2)
        job.unit_tasks = max(min(work, thread_count(call)), 1)
        run_tasks(call, join_task, job, job.unit_tasks)


cdef int reduce(Call* call) noexcept nogil:
    """Operands: a row-major output, the input, and for SQUARES a row-major center or none.

    The input of a SUM may be bfloat16.
    """
    cdef Job job
    if call.layouts[0].size:
        plan_job(call, &job)
        run_job(call, &job)
    return 0


include "planning.pxi"
include "argmax.pxi"
include "prod.pxi"

KERNELS = {
    "reduce": <size_t>reduce,
    "find": <size_t>find,
    "multiply": <size_t>multiply,
    "running_product": <size_t>running_product,
}
