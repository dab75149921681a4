"""Softmax, its logarithm, logsumexp, and cross-entropy with its gradient, over dense rows.

Operands: the output rows, the input rows (which may be the output's), a value for each row, the
labels and the weights. The output is row-major. A kind goes without the operands it has no use for.
"""
from libc.stdint cimport int32_t, uint8_t

from ..._call cimport INT32, INT64, Call, Layout, ceil_div, run_tasks
from ...system.debug cimport count_path
from ..sharing cimport for_shares
from ..simd.vectors cimport *
from .softmax_call cimport *

include "../simd/matrices.pxi"
include "../simd/vector_math.pxi"

cdef enum:
    RUN = 2048  # elements between two additions in double
    HUGE_ROW = 65536  # from here, a few rows are each shared among threads
    SEGMENTS = 64

# What a stretch of a row comes to. Its exponentials are taken relative to `top`.
cdef struct Summary:
    double top
    double total
    double spread  # the sum of the logits less `top`, for label smoothing


cdef inline bint has_classes(const Call* call) noexcept nogil:
    return call.settings.softmax.kind == CLASSES or call.settings.softmax.kind == WEIGHTED


cdef inline int64_t label_at(const Call* call, int64_t row) noexcept nogil:
    cdef int dtype = call.layouts[LABELS].dtype
    row *= call.layouts[LABELS].strides[0]
    if dtype == INT64:
        return (<int64_t*>call.data[LABELS])[row]
    if dtype == INT32:
        return (<int32_t*>call.data[LABELS])[row]
    return (<uint8_t*>call.data[LABELS])[row]


cdef inline int64_t class_of(const Call* call, int64_t row) noexcept nogil:
    """The row's class, or -1 if it is ignored or not valid."""
    cdef int64_t label = label_at(call, row)
    if call.settings.softmax.has_ignore_index and label == call.settings.softmax.ignore_index:
        return -1
    return label if 0 <= label < call.layouts[LOGITS].shape[1] else -1


cdef inline const real* logits_of(const Call* call, int64_t row) noexcept nogil:
    return <real*>call.data[LOGITS] + row * call.layouts[LOGITS].strides[0]


cdef inline vec finite_or_zero(vec top) noexcept nogil:
    return select(less(vabs(top), splat(libm.INFINITY)), top, splat(0))


cdef inline real top_of(const real* x, int64_t count) noexcept nogil:
    cdef vec lowest = splat(-libm.INFINITY)
    cdef vec tops[4]
    cdef int64_t at = 0
    cdef int i
    for i in range(4):
        tops[i] = lowest
    while at + 4 * LANES <= count:
        for i in range(4):
            tops[i] = larger(load(x + at + i * LANES), tops[i])
        at += 4 * LANES
    while at < count:
        tops[0] = larger(keep_some(load_some(x + at, count - at), lowest, count - at), tops[0])
        at += LANES
    return max_lanes(larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])))


cdef inline Summary exponentiate(
    real* out, const real* x, int64_t count, real top, bint stores, bint spreads
) noexcept nogil:
    cdef Summary summary = Summary(top, 0, 0)
    cdef vec shift = splat(0 if top == -libm.INFINITY else top), zero = splat(0)
    cdef vec total, spread, low
    cdef vec four[4]
    cdef int i
    cdef int64_t at = 0, end
    while at < count:
        total, spread, end = zero, zero, min(at + RUN, count)
        while at + 4 * LANES <= end:
            for i in range(4):
                four[i] = load(x + at + i * LANES) - shift
            if spreads:
                spread += (four[0] + four[1]) + (four[2] + four[3])
            for i in range(4):
                four[i] = vexp_nonpositive(four[i])
            for i in range(4 if stores else 0):
                store(out + at + i * LANES, four[i])
            total += (four[0] + four[1]) + (four[2] + four[3])
            at += 4 * LANES
        while at < end:
            low = load_some(x + at, end - at) - shift
            spread += keep_some(low, zero, end - at)
            low = vexp_nonpositive(keep_some(low, splat(-1000), end - at))
            if stores:
                store_some(out + at, low, end - at)
            total += low
            at += LANES
        summary.total += sum_lanes(total)
        if spreads:
            summary.spread += sum_lanes(spread)
    return summary


cdef Summary summarize(const Call* call, real* out, const real* x, int64_t count) noexcept nogil:
    """Leaves the exponentials in `out`, for the kinds that need them."""
    cdef int kind = call.settings.softmax.kind
    cdef real top = top_of(x, count)
    if kind == LOG_SOFTMAX or kind == LOGSUMEXP:
        return exponentiate(out, x, count, top, False, False)
    if call.settings.softmax.label_smoothing != 0:
        count_path("softmax: smoothed long row")
        return exponentiate(out, x, count, top, True, True)
    return exponentiate(out, x, count, top, True, False)


cdef inline void rescale(
    real* out, const real* x, int64_t count, real shift, real factor, real offset
) noexcept nogil:
    cdef int64_t at = 0
    while at + LANES <= count:
        store(out + at, fma(load(x + at) - splat(shift), splat(factor), splat(offset)))
        at += LANES
    if at < count:
        store_first(
            out + at,
            fma(load_first(x + at, count - at) - splat(shift), splat(factor), splat(offset)),
            count - at,
        )


cdef inline void finish_stretch(
    const Call* call, real* out, const real* x, int64_t count, Summary row, double share
) noexcept nogil:
    """`share` is the stretch's top over the row's, exponentiated."""
    cdef int kind = call.settings.softmax.kind
    cdef double smoothing = call.settings.softmax.label_smoothing / call.layouts[LOGITS].shape[1]
    if kind == LOG_SOFTMAX:
        rescale(out, x, count, row.top, 1, -libm.log(row.total))
    elif kind != LOGSUMEXP:
        rescale(out, out, count, 0, share / row.total, -smoothing)


cdef inline void finish_row(
    const Call* call, int64_t row, Summary summary, int64_t label, real picked
) noexcept nogil:
    cdef int64_t classes = call.layouts[LOGITS].shape[1]
    cdef double smoothing = call.settings.softmax.label_smoothing, loss
    cdef real* values = <real*>call.data[VALUES]
    if call.settings.softmax.kind == LOGSUMEXP:
        values[row] = summary.top + libm.log(summary.total)
        if summary.top == libm.INFINITY and not has_nan(logits_of(call, row), classes):
            values[row] = summary.top
    elif call.settings.softmax.kind == CLASSES:
        loss = libm.log(summary.total)
        if smoothing != 1:
            loss += (1 - smoothing) * (summary.top - picked)
        values[row] = loss - smoothing * summary.spread / classes
        (<real*>call.data[OUTPUT])[row * classes + label] -= <real>(1 - smoothing)


cdef bint has_nan(const real* x, int64_t count) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        if x[i] != x[i]:
            return True
    return False


cdef inline void ignore_row(const Call* call, int64_t row) noexcept nogil:
    cdef int64_t classes = call.layouts[LOGITS].shape[1], i
    count_path("softmax: ignored long row")
    (<real*>call.data[VALUES])[row] = 0
    for i in range(row * classes, (row + 1) * classes):
        (<real*>call.data[OUTPUT])[i] = 0


cdef void long_rows(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int64_t classes = call.layouts[LOGITS].shape[1], row, label = 0
    cdef Summary summary
    cdef real picked
    for row in range(first, end):
        x, out = logits_of(call, row), <real*>call.data[OUTPUT] + row * classes
        if call.settings.softmax.kind == CLASSES:
            label = class_of(call, row)
            if label < 0:
                ignore_row(call, row)
                continue
        picked = x[label]
        summary = summarize(call, out, x, classes)
        finish_stretch(call, out, x, classes, summary, 1)
        finish_row(call, row, summary, label, picked)


cdef struct HugeRow:
    const Call* call
    const real* x
    real* out
    int64_t length  # of a segment
    Summary whole
    Summary parts[SEGMENTS]


cdef void summarize_segment(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef HugeRow* row = <HugeRow*>context
    cdef int64_t at = index * row.length
    cdef int64_t count = min(row.length, row.call.layouts[LOGITS].shape[1] - at)
    row.parts[index] = summarize(row.call, row.out + at, row.x + at, count)


cdef void finish_segment(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef HugeRow* row = <HugeRow*>context
    cdef int64_t at = index * row.length
    cdef int64_t count = min(row.length, row.call.layouts[LOGITS].shape[1] - at)
    cdef double share = libm.exp(row.parts[index].top - row.whole.top)
    finish_stretch(row.call, row.out + at, row.x + at, count, row.whole, share)


cdef void huge_row(const Call* call, int64_t number) noexcept nogil:
    cdef int64_t classes = call.layouts[LOGITS].shape[1], i
    cdef int64_t label = class_of(call, number) if call.settings.softmax.kind == CLASSES else 0
    cdef HugeRow row
    cdef double drop
    if label < 0:
        ignore_row(call, number)
        return
    row.call, row.x = call, logits_of(call, number)
    row.out = <real*>call.data[OUTPUT] + number * classes
    row.length = ceil_div(classes, SEGMENTS * RUN) * RUN
    cdef int64_t segments = ceil_div(classes, row.length)
    cdef real picked = row.x[label]
    run_tasks(call, summarize_segment, &row, segments)
    row.whole = Summary(-libm.INFINITY, 0, 0)
    for i in range(segments):
        row.whole.top = max(row.whole.top, row.parts[i].top)
    for i in range(segments):
        drop = 0 if row.parts[i].top == row.whole.top else row.parts[i].top - row.whole.top
        row.whole.total += row.parts[i].total * libm.exp(drop)
        if call.settings.softmax.label_smoothing != 0:
            row.whole.spread += row.parts[i].spread + drop * min(
                row.length, classes - i * row.length
            )
    run_tasks(call, finish_segment, &row, segments)
    finish_row(call, number, row.whole, label, picked)


include "softmax_lanes.pxi"


cdef int down_columns(Call* call) noexcept nogil:
    """The classes are the middle axis of three. Probabilities have those axes too."""
    cdef const Layout* x = call.layouts[LOGITS]
    if has_classes(call) and check_labels(call):
        return 1
    count_path("softmax: losses down columns" if call.data[VALUES] else "softmax: down columns")
    cdef int64_t strips = x.shape[0] * ceil_div(x.shape[2], columns_at_once(call))
    for_shares(call, some_columns, strips, 8 * x.size)
    return 0


cdef inline vec targets_at(
    const Call* call, int64_t row, int64_t at, int64_t count
) noexcept nogil:
    cdef const int64_t* steps = call.layouts[LABELS].strides
    cdef double smoothing = call.settings.softmax.label_smoothing
    cdef vec kept = splat(1 - smoothing), even = splat(smoothing / call.layouts[LOGITS].shape[1])
    cdef vec given, zero = splat(0)
    cdef int64_t lane
    if call.settings.softmax.kind == WEIGHTED:
        lane, given = label_at(call, row) - at, even
        if 0 <= lane < LANES:
            given = keep_some(even, keep_some(kept + even, even, lane + 1), lane)
        return given * load_some(<real*>call.data[WEIGHTS] + at, count)
    given = read_lanes(
        <real*>call.data[LABELS] + row * steps[0] + at * steps[1], steps[1], min(count, LANES)
    )
    return keep_some(fma(given, kept, even), zero, count)


cdef void soft_rows(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    """Cross-entropy against probabilities. One of zero counts for nothing, even beside -inf."""
    cdef int64_t classes = call.layouts[LOGITS].shape[1], row, at, stop, left
    cdef vec zero = splat(0), masses, gaps, target
    cdef double mass, gap, total
    cdef real top
    for row in range(first, end):
        x, out = logits_of(call, row), <real*>call.data[OUTPUT] + row * classes
        if has_classes(call) and class_of(call, row) < 0:
            ignore_row(call, row)
            continue
        top, mass, gap, at = top_of(x, classes), 0, 0, 0
        while at < classes:
            masses, gaps, stop = zero, zero, min(at + RUN, classes)
            while at < stop:
                target = targets_at(call, row, at, classes - at)
                masses += target
                gaps += select(
                    equal(target, zero), zero, target * (splat(top) - load_some(x + at, stop - at))
                )
                at += LANES
            mass += sum_lanes(masses)
            gap += sum_lanes(gaps)
        total, at = exponentiate(out, x, classes, top, True, False).total, 0
        (<real*>call.data[VALUES])[row] = gap + mass * libm.log(total)
        while at < classes:
            left = classes - at
            target = targets_at(call, row, at, left)
            store_some(out + at, fma(load_some(out + at, left), splat(mass / total), -target), left)
            at += LANES


cdef int check_labels(Call* call) noexcept nogil:
    cdef int64_t classes = call.layouts[LOGITS].shape[1], row, label
    for row in range(call.layouts[LABELS].shape[0]):
        label = label_at(call, row)
        if <size_t>label >= <size_t>classes and not (
            call.settings.softmax.has_ignore_index and label == call.settings.softmax.ignore_index
        ):
            call.fault[0], call.fault[1], call.fault[2] = label, row, classes
            return 1
    return 0


cdef int softmax(Call* call) noexcept nogil:
    cdef int64_t rows = call.layouts[LOGITS].shape[0], classes = call.layouts[LOGITS].shape[1], row
    cdef int64_t work = rows * (classes * 6 + 40)
    cdef int kind = call.settings.softmax.kind
    if has_classes(call) and check_labels(call):
        return 1
    if rows == 0 or classes == 0:
        return 0
    if classes <= SHORT_ROW and (rows >= LANES // 2 or kind == SHARES):
        count_path("softmax: short rows in groups" if rows > GROUP else "softmax: short rows")
        for_shares(call, short_rows, ceil_div(rows, GROUP), 2 * work)
    elif kind == PROBABILITIES or kind == WEIGHTED:
        count_path("softmax: probabilities in runs" if classes > RUN else "softmax: probabilities")
        for_shares(call, soft_rows, rows, 2 * work)
    elif classes >= HUGE_ROW and rows < 64:
        count_path("softmax: huge rows in segments")
        for row in range(rows):
            huge_row(call, row)
    else:
        count_path("softmax: long rows in runs" if classes > RUN else "softmax: long rows")
        for_shares(call, long_rows, rows, work)
    return 0


KERNELS = {
    "softmax": <size_t>softmax,
    "shares": <size_t>softmax,
    "weighted": <size_t>softmax,
    "columns": <size_t>down_columns,
}
