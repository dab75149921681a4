"""The cross-entropy of a linear layer, and its gradients, for a block of rows at a time.

A block's logits have a row for each class and a lane for each of its rows. So the weight is read
where it lies, and softmax needs no sum across lanes. The classes are cut into chunks:

1. Each chunk's logits are made, and exponentiated relative to their own largest while in cache.
2. The chunks' totals give each row's loss, and a factor for each chunk.
3. Each chunk becomes the logits' gradient, which is multiplied into those of the weight and of x.

The launcher sizes the blocks, chunks and segments, through the shapes of the spaces that it gives.
"""
from libc.stdint cimport int64_t
from libc.string cimport memset

from ..._call cimport Call, ceil_div, round_up, run_tasks, thread_count
from ...system.debug cimport count_path
from ..gemm.microkernel cimport Microkernel
from ..gemm.product cimport PRODUCT_SCRATCH

include "../simd/matrices.pxi"
include "../simd/vector_math.pxi"

# Operands. All but X, WEIGHT and SCALES are dense.
cdef enum:
    LOSSES = 0
    X = 1
    WEIGHT = 2
    BIAS = 3  # may be absent
    LABELS = 4  # int64
    SCALES = 5  # the gradients are those of the sum of scale * loss. If absent, they are ones
    X_GRAD = 6  # each of these three is absent if it is not wanted
    WEIGHT_GRAD = 7
    BIAS_GRAD = 8
    ROWS = 9  # (block, features): the block's rows of x
    COLUMNS = 10  # (features, room): the same, transposed
    SUMMARIES = 11  # (chunks, 3, room)
    LOGITS = 12  # (classes, room), or absent if no gradient is wanted
    PARTIAL_SUMS = 13  # (segments, block, features): what each run of chunks adds to X_GRAD

# The rows of a chunk's summary.
cdef enum:
    TOP = 0
    TOTAL = 1  # of the exponentials; step 2 replaces it by the chunk's factor
    SPREAD = 2  # the sum of the logits less their top, for label smoothing

cdef enum:
    MAX_BLOCK = 512  # rows; the launcher keeps to it

cdef struct Block:
    const Call* call
    int64_t classes
    int64_t features
    int64_t chunks
    int64_t segments
    int64_t room  # from one class's logits to the next's
    bint first  # it writes the weight's and the bias's gradients, which later blocks add to
    int64_t count  # of rows
    int64_t width  # the same, rounded up to whole vectors
    int64_t rows[MAX_BLOCK]
    int64_t labels[MAX_BLOCK]
    real scales[MAX_BLOCK]
    real picked[MAX_BLOCK]  # the logit of each row's label


cdef inline real* operand(const Block* block, int index) noexcept nogil:
    return <real*>block.call.data[index]


cdef inline Matrix matrix_of(const Block* block, int index) noexcept nogil:
    cdef const int64_t* steps = block.call.layouts[index].strides
    return matrix(operand(block, index), steps[0], steps[1])


cdef inline real* summary(const Block* block, int64_t chunk, int part) noexcept nogil:
    return operand(block, SUMMARIES) + (3 * chunk + part) * block.room


cdef inline int64_t chunk_start(const Block* block, int64_t chunk) noexcept nogil:
    return block.classes * chunk // block.chunks


cdef inline vec shift_for(vec top) noexcept nogil:
    """What to take off before exponentiating. A chunk may be all -inf in a row that is not."""
    return select(equal(top, splat(-libm.INFINITY)), splat(0), top)


cdef void multiply_into(
    const Block* block, Matrix out, bint adding, Matrix a, Matrix b, int64_t rows, int64_t columns,
    int64_t depth, char* scratch,
) noexcept nogil:
    cdef const Microkernel* kernel = <Microkernel*>block.call.settings.linear_loss.microkernel
    cdef Product p = bare_product(rows, columns, depth, a, b, out)
    if adding:
        p.addend = out
    kernel.multiply(kernel, &p, NULL, scratch)


cdef void gather_rows(void* context, int64_t group, char* scratch) noexcept nogil:
    """Copy a vector's worth of the block's rows. Those beyond its last are zeros."""
    cdef const Block* block = <Block*>context
    cdef Matrix x = matrix_of(block, X)
    cdef real* rows = operand(block, ROWS) + group * LANES * block.features
    cdef int64_t at, features = block.features
    for at in range(LANES):
        if group * LANES + at < block.count:
            copy_line(
                rows + at * features, element(x, block.rows[group * LANES + at], 0), x.column_step,
                features,
            )
        else:
            memset(rows + at * features, 0, features * sizeof(real))
    x = matrix(rows, 1, features)
    copy_block(operand(block, COLUMNS) + group * LANES, block.room, &x, features, LANES)


cdef inline void exponentiate(
    const Block* block, int64_t chunk, real* logits, int64_t column, int vectors
) noexcept nogil:
    """Summarise a few vectors of a chunk's columns, and leave their exponentials."""
    cdef int64_t first = chunk_start(block, chunk), count = chunk_start(block, chunk + 1) - first, c
    cdef int64_t room = block.room
    cdef const real* bias = operand(block, BIAS)
    cdef vec tops[4]
    cdef vec totals[4]
    cdef vec spreads[4]
    cdef vec values[4]
    cdef vec offset
    cdef int v
    logits += column
    for v in range(vectors):
        tops[v], totals[v], spreads[v] = splat(-libm.INFINITY), splat(0), splat(0)
    for c in range(count):
        offset = splat(bias[first + c] if bias else 0)
        for v in range(vectors):
            tops[v] = larger(load(logits + c * room + v * LANES) + offset, tops[v])
    for v in range(vectors):
        store(summary(block, chunk, TOP) + column + v * LANES, tops[v])
        tops[v] = shift_for(tops[v])
    for c in range(count):
        offset = splat(bias[first + c] if bias else 0)
        for v in range(vectors):
            values[v] = load(logits + c * room + v * LANES) + offset - tops[v]
            spreads[v] += values[v]
            values[v] = vexp_nonpositive(values[v])
            totals[v] += values[v]
        for v in range(vectors):
            store(logits + c * room + v * LANES, values[v])
    for v in range(vectors):
        store(summary(block, chunk, TOTAL) + column + v * LANES, totals[v])
        store(summary(block, chunk, SPREAD) + column + v * LANES, spreads[v])


cdef void score_chunk(void* context, int64_t chunk, char* scratch) noexcept nogil:
    cdef Block* block = <Block*>context
    cdef int64_t first = chunk_start(block, chunk), end = chunk_start(block, chunk + 1), at, label
    cdef real* logits = <real*>(scratch + <int>PRODUCT_SCRATCH)
    if operand(block, LOGITS):
        logits = operand(block, LOGITS) + first * block.room
    multiply_into(
        block, matrix(logits, block.room, 1), False, submatrix(matrix_of(block, WEIGHT), first, 0),
        matrix(operand(block, COLUMNS), block.room, 1), end - first, block.width, block.features,
        scratch,
    )
    for at in range(block.count):
        label = block.labels[at]
        if first <= label < end:
            block.picked[at] = logits[(label - first) * block.room + at] + (
                operand(block, BIAS)[label] if operand(block, BIAS) else <real>0
            )
    at = 0
    while at + 4 * LANES <= block.width:
        exponentiate(block, chunk, logits, at, 4)
        at += 4 * LANES
    while at < block.width:
        exponentiate(block, chunk, logits, at, 1)
        at += LANES


cdef void join_summaries(Block* block, int64_t at) noexcept nogil:
    """Find a vector of rows' losses, and what turns each chunk's exponentials into gradients."""
    cdef double smoothing = block.call.settings.linear_loss.label_smoothing
    cdef vec top = splat(-libm.INFINITY), total = splat(0), spread = splat(0), own, share, loss
    cdef int64_t chunk, size, i
    cdef real losses[LANES]
    for chunk in range(block.chunks):
        top = larger(load(summary(block, chunk, TOP) + at), top)
    for chunk in range(block.chunks):
        own = load(summary(block, chunk, TOP) + at)
        size, share = chunk_start(block, chunk + 1) - chunk_start(block, chunk), own - top
        spread += fma(shift_for(own) - top, splat(size), load(summary(block, chunk, SPREAD) + at))
        share = vexp_nonpositive(share)
        total = fma(share, load(summary(block, chunk, TOTAL) + at), total)
        store(summary(block, chunk, TOTAL) + at, share)
    own = load(block.scales + at) / total
    for chunk in range(block.chunks):
        store(summary(block, chunk, TOTAL) + at, load(summary(block, chunk, TOTAL) + at) * own)
    loss = vlog(total)
    if smoothing != 1:
        loss = fma(splat(1 - smoothing), top - load_some(block.picked + at, block.count - at), loss)
    if smoothing != 0:
        loss = fma(splat(-smoothing / block.classes), spread, loss)
    store(losses, loss)
    for i in range(min(block.count - at, LANES)):
        operand(block, LOSSES)[block.rows[at + i]] = losses[i]


cdef void make_slopes(const Block* block, int64_t chunk) noexcept nogil:
    """Turn a chunk's exponentials into the logits' gradient, and add that to the bias's."""
    cdef int64_t first = chunk_start(block, chunk), end = chunk_start(block, chunk + 1), c, at, v
    cdef int64_t vectors = block.width // LANES
    cdef double smoothing = block.call.settings.linear_loss.label_smoothing
    cdef vec even_share = splat(-smoothing / block.classes), total
    cdef const real* factors = summary(block, chunk, TOTAL)
    cdef real* bias_grad = operand(block, BIAS_GRAD)
    cdef real* slopes
    for c in range(first, end):
        slopes = operand(block, LOGITS) + c * block.room
        for v in range(vectors):
            at = v * LANES
            store(
                slopes + at,
                fma(load(slopes + at), load(factors + at), load(block.scales + at) * even_share),
            )
    for at in range(block.count):
        if first <= block.labels[at] < end:
            operand(block, LOGITS)[block.labels[at] * block.room + at] -= (
                <real>(1 - smoothing) * block.scales[at]
            )
    for c in range(first, end if bias_grad else first):
        slopes, total = operand(block, LOGITS) + c * block.room, splat(0)
        for v in range(vectors):
            total += load_some(slopes + v * LANES, block.count - v * LANES)
        bias_grad[c] = sum_lanes(total) + (<real>0 if block.first else bias_grad[c])


cdef inline real* partial_sums(const Block* block, int64_t segment) noexcept nogil:
    return operand(block, PARTIAL_SUMS) + segment * block.call.layouts[PARTIAL_SUMS].strides[0]


cdef inline Matrix slopes_of(const Block* block, int64_t chunk) noexcept nogil:
    return matrix(operand(block, LOGITS) + chunk_start(block, chunk) * block.room, block.room, 1)


cdef void pull_to_weight(const Block* block, int64_t chunk, char* scratch) noexcept nogil:
    cdef int64_t first = chunk_start(block, chunk), features = block.features
    if operand(block, WEIGHT_GRAD):
        multiply_into(
            block, matrix(operand(block, WEIGHT_GRAD) + first * features, features, 1),
            not block.first, slopes_of(block, chunk), matrix(operand(block, ROWS), features, 1),
            chunk_start(block, chunk + 1) - first, features, block.count, scratch,
        )


cdef void pull_to_x(const Block* block, int64_t chunk, char* scratch) noexcept nogil:
    cdef int64_t first = chunk_start(block, chunk), each = block.chunks // block.segments
    if operand(block, X_GRAD):
        multiply_into(
            block, matrix(partial_sums(block, chunk // each), block.features, 1), chunk % each > 0,
            transposed(slopes_of(block, chunk)), submatrix(matrix_of(block, WEIGHT), first, 0),
            block.count, block.features, chunk_start(block, chunk + 1) - first, scratch,
        )


cdef void pull_segment(void* context, int64_t segment, char* scratch) noexcept nogil:
    """All of step 3, while each chunk is in cache. Every segment has as many chunks."""
    cdef const Block* block = <Block*>context
    cdef int64_t each = block.chunks // block.segments, chunk
    for chunk in range(segment * each, (segment + 1) * each):
        make_slopes(block, chunk)
        pull_to_weight(block, chunk, scratch)
        pull_to_x(block, chunk, scratch)


cdef void slopes_task(void* context, int64_t chunk, char* scratch) noexcept nogil:
    make_slopes(<Block*>context, chunk)


cdef void pull_one_way(void* context, int64_t task, char* scratch) noexcept nogil:
    """One of a segment's two products, for when there are threads to spare."""
    cdef const Block* block = <Block*>context
    cdef int64_t each = block.chunks // block.segments, chunk
    for chunk in range(task // 2 * each, (task // 2 + 1) * each):
        if task % 2:
            pull_to_x(block, chunk, scratch)
        else:
            pull_to_weight(block, chunk, scratch)


cdef void join_rows(void* context, int64_t group, char* scratch) noexcept nogil:
    """Add up the segments' parts of the gradient of a vector's worth of rows."""
    cdef const Block* block = <Block*>context
    cdef int64_t features = block.features, at, k, segment
    cdef vec total
    for at in range(group * LANES, min((group + 1) * LANES, block.count)):
        k = 0
        while k < features:
            total = splat(0)
            for segment in range(block.segments):
                total += load_some(partial_sums(block, segment) + at * features + k, features - k)
            store_some(operand(block, X_GRAD) + block.rows[at] * features + k, total, features - k)
            k += LANES


cdef void run_block(Block* block) noexcept nogil:
    cdef int64_t groups = ceil_div(block.count, LANES), at
    count_path("linear loss: first block" if block.first else "linear loss: later block")
    block.width = groups * LANES
    for at in range(block.count, block.width):
        block.scales[at] = 0
    run_tasks(block.call, gather_rows, block, groups)
    run_tasks(block.call, score_chunk, block, block.chunks)
    for at in range(groups):
        join_summaries(block, at * LANES)
    if operand(block, LOGITS) and thread_count(block.call) >= 2 * block.segments:
        count_path("linear loss: a task for each gradient")
        run_tasks(block.call, slopes_task, block, block.chunks)
        run_tasks(block.call, pull_one_way, block, 2 * block.segments)
    elif operand(block, LOGITS):
        run_tasks(block.call, pull_segment, block, block.segments)
    if operand(block, X_GRAD):
        run_tasks(block.call, join_rows, block, groups)
    block.first, block.count = False, 0


cdef inline bint is_ignored(const Call* call, int64_t label) noexcept nogil:
    return call.settings.linear_loss.has_ignore_index and (
        label == call.settings.linear_loss.ignore_index
    )


cdef inline void clear(const Block* block, int index, int64_t start, int64_t count) noexcept nogil:
    if operand(block, index):
        memset(operand(block, index) + start, 0, count * sizeof(real))


cdef int linear_loss(Call* call) noexcept nogil:
    cdef const int64_t* labels = <int64_t*>call.data[LABELS]
    cdef int64_t rows = call.layouts[X].shape[0], left = 0, row, size = 0
    cdef Block block
    block.call, block.first, block.count = call, True, 0
    block.classes, block.features = call.layouts[WEIGHT].shape[0], call.layouts[WEIGHT].shape[1]
    block.chunks, block.room = call.layouts[SUMMARIES].shape[0], call.layouts[SUMMARIES].shape[2]
    block.segments = call.layouts[PARTIAL_SUMS].shape[0]
    for row in range(rows):
        if not is_ignored(call, labels[row]):
            if not 0 <= labels[row] < block.classes:
                call.fault[0], call.fault[1], call.fault[2] = labels[row], row, block.classes
                return 1
            left += 1
    if left:
        size = round_up(ceil_div(left, ceil_div(left, call.layouts[ROWS].shape[0])), LANES)
    for row in range(rows):
        if is_ignored(call, labels[row]):
            clear(&block, LOSSES, row, 1)
            clear(&block, X_GRAD, row * block.features, block.features)
            continue
        block.rows[block.count], block.labels[block.count] = row, labels[row]
        block.scales[block.count] = (
            operand(&block, SCALES)[row * call.layouts[SCALES].strides[0]]
            if call.data[SCALES] else <real>1
        )
        block.count, left = block.count + 1, left - 1
        if block.count == size or left == 0:
            run_block(&block)
    if block.first:
        count_path("linear loss: no rows")
        clear(&block, WEIGHT_GRAD, 0, block.classes * block.features)
        clear(&block, BIAS_GRAD, 0, block.classes)
    return 0


KERNELS = {"linear_loss": <size_t>linear_loss}
