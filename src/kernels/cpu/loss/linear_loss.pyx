"""The cross-entropy of a linear layer, and its gradients, for a block of rows at a time.

A block's logits have a row for each class and a lane for each of its rows. So the weight is read
where it lies, and softmax needs no sum across lanes. The classes are cut into chunks:

1. Each chunk's logits are made, and exponentiated relative to their own largest while in cache.
2. The chunks' totals give each row's loss, and a factor for each chunk.
3. A few chunks at a time become the logits' gradient, the *slopes*, in a thread's scratch space.
   Those are multiplied into the gradients of the weight and of x.

Under a microkernel that rounds, the exponentials and the slopes are bfloat16. The launcher sizes
the blocks and the segments, through the shapes of the spaces that it gives.
"""
from libc.stdint cimport int64_t
from libc.string cimport memset

from ..._call cimport BFLOAT16, Call, Layout, ceil_div, round_up, run_tasks, thread_count
from ...system.debug cimport count_path
from ..gemm.microkernel cimport *
from ..gemm.product cimport PRODUCT_SCRATCH

include "../simd/matrices.pxi"
include "../simd/vector_math.pxi"

# Operands. All but X, WEIGHT and SCALES are dense. X and WEIGHT may be bfloat16.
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
    ROWS = 9  # space for the block's rows of x, packed as b. Absent unless WEIGHT_GRAD is wanted
    COLUMNS = 10  # the same for their transpose
    SUMMARIES = 11  # (chunks, 3, room)
    EXPONENTIALS = 12  # (classes, room), or absent if no gradient is wanted
    # What each run of chunks adds to X_GRAD: (segments, block, features), with either axis dense.
    PARTIAL_SUMS = 13

# The rows of a chunk's summary.
cdef enum:
    TOP = 0
    TOTAL = 1  # of the exponentials; step 2 replaces it by the chunk's factor
    SPREAD = 2  # the sum of the logits less their top, for label smoothing

cdef enum:
    MAX_BLOCK = 512  # rows; the launcher keeps to it
    CHUNK = 128  # classes; the launcher knows this too (bits)
    SLAB = 256  # the classes whose slopes are made at a time, or twice that in bfloat16 (bits)
    GROUP = 32  # the rows that one task gathers: a multiple of any KR
    GATHERED = 1024  # and their features that it packs at a time
    PATCH = 256  # the rows and features of x's gradient in a task, if there are threads to spare
    SHARED_SUMMARIES = 256  # more vectors of them are joined on threads

cdef struct Block:
    const Call* call
    const Microkernel* kernel
    int64_t classes
    int64_t features
    int64_t chunks
    int64_t segments
    int64_t slab
    int64_t room  # from one class's logits to the next's
    Packed packed_rows
    Packed packed_columns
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
    """An operand's last two axes."""
    cdef const Layout* layout = block.call.layouts[index]
    cdef const int64_t* steps = layout.strides + layout.ndim - 2
    return Matrix(operand(block, index), steps[0], steps[1], layout.dtype == BFLOAT16)


cdef inline real* summary(const Block* block, int64_t chunk, int part) noexcept nogil:
    return operand(block, SUMMARIES) + (3 * chunk + part) * block.room


cdef inline int64_t chunk_start(const Block* block, int64_t chunk) noexcept nogil:
    return min(chunk * CHUNK, block.classes)


cdef inline vec shift_for(vec top) noexcept nogil:
    """What to take off before exponentiating. A chunk may be all -inf in a row that is not."""
    return select(equal(top, splat(-libm.INFINITY)), splat(0), top)


cdef void gather_rows(void* context, int64_t group, char* scratch) noexcept nogil:
    """Pack a group of the block's rows, both ways."""
    cdef const Block* block = <Block*>context
    cdef Matrix x = matrix_of(block, X), row
    cdef Matrix rows = matrix(<real*>scratch, GATHERED + LANES, 1), columns = transposed(rows)
    cdef int64_t first = group * GROUP, count = min(block.count - first, GROUP), at, k = 0, run
    while k < block.features:
        run = min(block.features - k, GATHERED)
        for at in range(count):
            row = submatrix(x, block.rows[first + at], k)
            widen_block(element(rows, at, 0), 0, &row, 1, run)
        block.kernel.pack_b(&block.packed_columns, k, first, &columns, run, count)
        if operand(block, ROWS):
            block.kernel.pack_b(&block.packed_rows, first, k, &rows, count, run)
        k += run


cdef inline void exponentiate(
    const Block* block, int64_t chunk, const real* logits, real* kept, int64_t column, int vectors,
    bint bf16,
) noexcept nogil:
    """Summarise a few vectors of a chunk's columns, and leave their exponentials in `kept`."""
    cdef int64_t first = chunk_start(block, chunk), count = chunk_start(block, chunk + 1) - first, c
    cdef int64_t room = block.room
    cdef const real* bias = operand(block, BIAS)
    cdef vec tops[4]
    cdef vec totals[4]
    cdef vec spreads[4]
    cdef vec values[4]
    cdef vec offset
    cdef int v
    logits, kept = logits + column, advanced(kept, column, bf16)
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
            store_any(advanced(kept, c * room + v * LANES, bf16), values[v], LANES, bf16)
        for v in range(vectors // 2 if bf16 else 0):
            prefetch(advanced(kept, c * room + (vectors + 2 * v) * LANES, bf16))
    for v in range(vectors):
        store(summary(block, chunk, TOTAL) + column + v * LANES, totals[v])
        store(summary(block, chunk, SPREAD) + column + v * LANES, spreads[v])


cdef inline void exponentiate_chunk(
    const Block* block, int64_t chunk, const real* logits, real* kept, bint bf16
) noexcept nogil:
    cdef int64_t at = 0
    while at + 4 * LANES <= block.width:
        exponentiate(block, chunk, logits, kept, at, 4, bf16)
        at += 4 * LANES
    while at < block.width:
        exponentiate(block, chunk, logits, kept, at, 1, bf16)
        at += LANES


cdef void score_chunk(void* context, int64_t chunk, char* scratch) noexcept nogil:
    cdef Block* block = <Block*>context
    cdef int64_t first = chunk_start(block, chunk), end = chunk_start(block, chunk + 1), at, label
    cdef real* logits = <real*>(scratch + <int>PRODUCT_SCRATCH)
    cdef Matrix kept = matrix(logits, block.room, 1)
    if operand(block, EXPONENTIALS):
        kept = submatrix(matrix_of(block, EXPONENTIALS), first, 0)
    if not is_bfloat16(kept):
        logits = kept.data
    cdef Product p = bare_product(
        end - first, block.width, block.features, submatrix(matrix_of(block, WEIGHT), first, 0),
        matrix(NULL, 0, 0), matrix(logits, block.room, 1),
    )
    block.kernel.multiply(block.kernel, &p, &block.packed_columns, scratch)
    for at in range(block.count):
        label = block.labels[at]
        if first <= label < end:
            block.picked[at] = logits[(label - first) * block.room + at] + (
                operand(block, BIAS)[label] if operand(block, BIAS) else <real>0
            )
    if is_bfloat16(kept):
        count_path("linear loss: bfloat16 exponentials")
        exponentiate_chunk(block, chunk, logits, kept.data, True)
    else:
        exponentiate_chunk(block, chunk, logits, logits, False)


cdef void join_summaries(void* context, int64_t vector, char* scratch) noexcept nogil:
    """Find a vector of rows' losses, and what turns each chunk's exponentials into gradients."""
    cdef const Block* block = <Block*>context
    cdef double smoothing = block.call.settings.linear_loss.label_smoothing
    cdef vec top = splat(-libm.INFINITY), total = splat(0), spread = splat(0), own, share, loss
    cdef int64_t at = vector * LANES, chunk, size, i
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


include "linear_loss_backward.pxi"


cdef void run_block(Block* block) noexcept nogil:
    cdef const Call* call = block.call
    cdef int64_t vectors = ceil_div(block.count, LANES), at
    count_path("linear loss: first block" if block.first else "linear loss: later block")
    block.width = vectors * LANES
    block.packed_rows = packed_at(block.kernel, call.data[ROWS], block.count, block.features)
    block.packed_columns = packed_at(block.kernel, call.data[COLUMNS], block.features, block.width)
    for at in range(block.count, block.width):
        block.scales[at] = 0
    run_tasks(call, gather_rows, block, ceil_div(block.count, GROUP))
    run_tasks(call, score_chunk, block, block.chunks)
    if vectors * block.chunks > SHARED_SUMMARIES:
        run_tasks(call, join_summaries, block, vectors)
    else:
        for at in range(vectors):
            join_summaries(block, at, NULL)
    if operand(block, EXPONENTIALS):
        pull_block_back(block)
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
    block.kernel = <Microkernel*>call.settings.linear_loss.microkernel
    block.slab = SLAB * (2 if block.kernel.item_bytes == 2 else 1)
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
        size = round_up(ceil_div(left, ceil_div(left, call.layouts[PARTIAL_SUMS].shape[1])), GROUP)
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
