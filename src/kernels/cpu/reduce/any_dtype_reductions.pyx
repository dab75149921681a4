"""Reductions of integers, and running sums: plain loops, vectorised by the compiler."""
from libc.stdint cimport int32_t, int64_t, uint8_t

from ..._call cimport FLOAT32, FLOAT64, INT32, INT64, Call, ceil_div, item_size
from ...system.debug cimport count_path
from .kinds cimport *
from ..elements cimport integer
from ..sharing cimport for_shares

include "axes.pxi"

ctypedef fused floating:
    float
    double

cdef enum:
    COLUMNS = 512
    SHORT_ROW = 32  # a running sum so short overlaps with the next row's
    SHORT_RUN = 8  # so few terms are not worth a loop for each output

# Some columns of one matrix of the input.
cdef struct Piece:
    int64_t length
    int64_t columns
    int64_t step


cdef inline integer merge(int kind, integer total, integer value) noexcept nogil:
    return max(total, value) if kind == MAX else min(total, value)


cdef inline void fold(int kind, integer* out, const integer* x, Piece piece) noexcept nogil:
    cdef integer total = x[0]
    cdef int64_t row, c
    if piece.step == 1:
        for row in range(1, piece.length):
            total = merge(kind, total, x[row])
        out[0] = total
        return
    for c in range(piece.columns):
        out[c] = x[c]
    for row in range(1, piece.length):
        for c in range(piece.columns):
            out[c] = merge(kind, out[c], x[row * piece.step + c])


cdef inline void find(int kind, int64_t* out, const integer* x, Piece piece) noexcept nogil:
    cdef integer best[COLUMNS]
    cdef int64_t row, c
    for c in range(piece.columns):
        best[c], out[c] = x[c], 0
    for row in range(1, piece.length):
        x += piece.step
        for c in range(piece.columns):
            if x[c] > best[c] if kind == ARGMAX else x[c] < best[c]:
                best[c], out[c] = x[c], row


cdef inline void reduce_whole(int kind, void* out, const integer* x, Piece piece) noexcept nogil:
    cdef int64_t row, c
    cdef int64_t* sums = <int64_t*>out
    if kind == MAX:
        fold(MAX, <integer*>out, x, piece)
    elif kind == MIN:
        fold(MIN, <integer*>out, x, piece)
    elif kind == RUNNING_SUM:
        for row in range(piece.length):
            for c in range(row * piece.step, row * piece.step + piece.columns):
                sums[c] = sums[c - piece.step] + x[c] if row else x[c]
    else:
        find(kind, <int64_t*>out, x, piece)


cdef inline void sum_down(
    floating* out, const floating* x, int64_t length, int64_t step, int64_t columns
) noexcept nogil:
    cdef double totals[COLUMNS]
    cdef int64_t row, c
    for c in range(columns):
        totals[c] = -0.0
    for row in range(length):
        for c in range(columns):
            totals[c] += x[row * step + c]
        for c in range(columns):
            out[row * step + c] = totals[c]


cdef inline void running_sum(floating* out, const floating* x, Piece piece) noexcept nogil:
    cdef double total = -0.0, first, both  # adding to -0.0 keeps the sign of a zero
    cdef int64_t row = 0
    if piece.step == 1:
        while row + 2 <= piece.length:  # two at a time halves the wait for each addition
            first = x[row]
            both = first + x[row + 1]
            out[row], out[row + 1] = total + first, total + both
            total += both
            row += 2
        if row < piece.length:
            out[row] = total + x[row]
    elif piece.step == 2:  # the totals of a known few columns stay in registers
        sum_down(out, x, piece.length, 2, 2)
    elif piece.step == 3:
        sum_down(out, x, piece.length, 3, 3)
    elif piece.step == 4:
        sum_down(out, x, piece.length, 4, 4)
    else:
        sum_down(out, x, piece.length, piece.step, piece.columns)


cdef inline void sum_rows(
    floating* out, const floating* x, int64_t rows, int length
) noexcept nogil:
    cdef double total
    cdef int64_t row
    cdef int i
    for row in range(rows):
        total = -0.0
        for i in range(length):
            total += x[row * length + i]
            out[row * length + i] = total


cdef void sum_short_rows(
    floating* out, const floating* x, int64_t rows, int length
) noexcept nogil:
    """The shortest lengths get loops of their own, which the compiler runs across rows."""
    if length == 2:
        sum_rows(out, x, rows, 2)
    elif length == 3:
        sum_rows(out, x, rows, 3)
    elif length == 4:
        sum_rows(out, x, rows, 4)
    else:
        sum_rows(out, x, rows, length)


cdef void reduce_pieces(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int kind = call.settings.reduce.kind, dtype = call.layouts[1].dtype
    cdef Piece piece = Piece(call.layouts[1].shape[1], 0, call.layouts[1].shape[2])
    cdef int64_t blocks = ceil_div(piece.step, COLUMNS), _unit, start, out_start
    cdef int64_t outer = first // blocks, column = first % blocks * COLUMNS
    cdef int64_t size = item_size(dtype), out_size = item_size(call.layouts[0].dtype)
    if piece.step == 1 and piece.length <= SHORT_ROW and (dtype == FLOAT32 or dtype == FLOAT64):
        count_path("plain reduce: running sums of short rows")
        start = first * piece.length * size
        out, x = call.data[0] + start, call.data[1] + start
        if dtype == FLOAT32:
            sum_short_rows(<float*>out, <float*>x, end - first, piece.length)
        else:
            sum_short_rows(<double*>out, <double*>x, end - first, piece.length)
        return
    for _unit in range(first, end):
        piece.columns = min(COLUMNS, piece.step - column)
        start = outer * piece.length * piece.step + column
        out_start = start if kind == RUNNING_SUM else outer * piece.step + column
        x, out = call.data[1] + start * size, call.data[0] + out_start * out_size
        column += COLUMNS
        if column >= piece.step:
            outer, column = outer + 1, 0
        if dtype == FLOAT32:
            running_sum(<float*>out, <float*>x, piece)
        elif dtype == FLOAT64:
            running_sum(<double*>out, <double*>x, piece)
        elif dtype == INT64:
            reduce_whole(kind, out, <int64_t*>x, piece)
        elif dtype == INT32:
            reduce_whole(kind, out, <int32_t*>x, piece)
        else:
            reduce_whole(kind, out, <uint8_t*>x, piece)


cdef int reduce(Call* call) noexcept nogil:
    """Operands, row-major: the output, and an input (outer, length, inner). Setting: the kind."""
    cdef int64_t units = call.layouts[1].shape[0] * ceil_div(call.layouts[1].shape[2], COLUMNS)
    count_path("plain reduce: rows" if call.layouts[1].shape[2] == 1 else "plain reduce: columns")
    if call.layouts[1].shape[2] > COLUMNS:
        count_path("plain reduce: columns in blocks")
    if call.layouts[1].size:
        for_shares(call, reduce_pieces, units, call.layouts[1].size)
    return 0


# Sums and products read any layout in place, and widen to int64 on the way.

cdef struct Widening:
    Axes kept
    Axes reduced
    int64_t columns  # how many neighbouring outputs a unit of work covers


cdef inline int64_t accumulate(int kind, int64_t total, int64_t value) noexcept nogil:
    return total * value if kind == PROD else total + value


cdef inline int64_t accumulate_run(
    int kind, int64_t total, const integer* x, int64_t step, int64_t count
) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        total = accumulate(kind, total, x[i * step])
    return total


cdef inline void accumulate_unit(
    int kind, const Widening* job, int64_t* totals, const integer* x, int64_t columns
) noexcept nogil:
    cdef int last = job.reduced.count - 1
    cdef int64_t length = job.reduced.shape[last], step = job.reduced.steps[last]
    cdef int64_t column_step = job.kept.steps[job.kept.count - 1], line, row, c, unused
    cdef const integer* run
    for c in range(columns):
        totals[c] = kind == PROD
    for line in range(job.reduced.size // length):
        run = x + locate(&job.reduced, last, line, &unused)
        if columns == 1 and step == 1:
            totals[0] = accumulate_run(kind, totals[0], run, 1, length)
        elif columns == 1:
            totals[0] = accumulate_run(kind, totals[0], run, step, length)
        else:
            for row in range(length):
                for c in range(columns):
                    totals[c] = accumulate(kind, totals[c], run[row * step + c * column_step])


cdef void widen_units(
    const Call* call, const Widening* job, const integer* x, int64_t first, int64_t end
) noexcept nogil:
    cdef int last = job.kept.count - 1
    cdef int64_t width = job.kept.shape[last], blocks = ceil_div(width, job.columns)
    cdef int64_t unit, column, columns, start, at, c
    cdef int64_t totals[COLUMNS]
    for unit in range(first, end):
        column = unit % blocks * job.columns
        columns = min(job.columns, width - column)
        start = locate(&job.kept, last + 1, unit // blocks * width + column, &at)
        if call.settings.widen.kind == PROD:
            accumulate_unit(PROD, job, totals, x + start, columns)
        else:
            accumulate_unit(SUM, job, totals, x + start, columns)
        for c in range(columns):
            (<int64_t*>call.data[0])[at + c * job.kept.out_steps[last]] = totals[c]


cdef int64_t plan_widening(const Call* call, Widening* job) noexcept nogil:
    """Fill in the job, and count its units."""
    gather_axes(&job.kept, call.layouts[1], ~call.settings.widen.axes, True)
    gather_axes(&job.reduced, call.layouts[1], call.settings.widen.axes, False)
    cdef int64_t width = job.kept.shape[job.kept.count - 1]
    cdef bint across = job.reduced.size <= SHORT_RUN or (
        magnitude(job.kept.steps[job.kept.count - 1])
        < magnitude(job.reduced.steps[job.reduced.count - 1])
    )
    count_path("integer sum: across" if across and width > 1 else "integer sum: along")
    if across and width > COLUMNS:
        count_path("integer sum: columns in blocks")
    if job.reduced.count > 1:
        count_path("integer sum: several reduced axes")
    job.columns = COLUMNS if across else 1
    return job.kept.size // width * ceil_div(width, job.columns)


cdef void widen_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef Widening job
    plan_widening(call, &job)
    if call.layouts[1].dtype == INT64:
        widen_units(call, &job, <int64_t*>call.data[1], first, end)
    elif call.layouts[1].dtype == INT32:
        widen_units(call, &job, <int32_t*>call.data[1], first, end)
    else:
        widen_units(call, &job, <uint8_t*>call.data[1], first, end)


cdef int widen(Call* call) noexcept nogil:
    """Operands: a row-major int64 output, and an input that is not empty.

    The kind is SUM or PROD.
    """
    cdef Widening job
    for_shares(call, widen_share, plan_widening(call, &job), call.layouts[1].size)
    return 0


KERNELS = {"reduce": <size_t>reduce, "widen": <size_t>widen}
