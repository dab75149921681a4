# The gradients of a block of the fused loss. Needs all of linear_loss.pyx.
#
# The classes are dealt into *segments*, each of which sums its own part of x's gradient. A task is
# usually a whole segment. Where that would leave threads idle, each slab of the weight's gradient
# and each patch of a segment's sums is a task. The slopes are then made twice, but each sum has the
# same terms in the same order, so the bits are the same.

# The logits' gradient, for a run of the classes and a run of the block's rows.
cdef struct Slopes:
    Matrix values
    int64_t first  # class
    int64_t classes
    int64_t row
    int64_t rows


cdef inline void fill_slopes(const Block* block, Slopes slopes, bint bf16) noexcept nogil:
    """All but the labels' own part. Zeros fill each class's row up to KR."""
    cdef double smoothing = block.call.settings.linear_loss.label_smoothing
    cdef vec even_share = splat(-smoothing / block.classes), value
    cdef const real* scales = block.scales + slopes.row
    cdef int64_t end = padded(slopes.rows, block.kernel.kr), c, at
    for c in range(slopes.classes):
        factors = summary(block, (slopes.first + c) // CHUNK, TOTAL) + slopes.row
        kept = advanced(
            operand(block, EXPONENTIALS), (slopes.first + c) * block.room + slopes.row, bf16
        )
        target, at = advanced(slopes.values.data, c * block.room, bf16), 0
        while at < slopes.rows:
            prefetch(advanced(kept, at + 2 * block.room, bf16))
            value = load_any(advanced(kept, at, bf16), LANES, bf16)
            value = fma(value, load(factors + at), load(scales + at) * even_share)
            value = keep_some(value, splat(0), slopes.rows - at)
            store_any(advanced(target, at, bf16), value, LANES, bf16)
            at += LANES
        while at < end:
            store_any(advanced(target, at, bf16), splat(0), LANES, bf16)
            at += LANES


cdef Slopes make_slopes(
    const Block* block, int64_t first, int64_t end, int64_t row, int64_t rows, char* scratch
) noexcept nogil:
    """For at most a slab of the classes from `first` to `end`."""
    cdef Matrix kept = matrix_of(block, EXPONENTIALS)
    cdef Matrix values = Matrix(<real*>(scratch + <int>PRODUCT_SCRATCH), block.room, 1, kept.bf16)
    cdef Slopes slopes = Slopes(values, first, min(end - first, block.slab), row, rows)
    cdef double smoothing = block.call.settings.linear_loss.label_smoothing
    cdef int64_t at, label
    cdef vec scale, value
    if is_bfloat16(kept):
        fill_slopes(block, slopes, True)
    else:
        fill_slopes(block, slopes, False)
    # A label's slope is a difference that may be tiny, so it is made before any rounding. Where it
    # is, the label is the top of its chunk, and its exponential is exactly one.
    for at in range(row, row + rows):
        label, scale = block.labels[at], splat(block.scales[at])
        if first <= label < first + slopes.classes:
            value = fma(
                read_row(kept, label, at, 1), splat(summary(block, label // CHUNK, TOTAL)[at]),
                scale * splat(-smoothing / block.classes),
            )
            value -= splat(1 - smoothing) * scale
            store_any(place_of(values, label - first, at - row), value, 1, values.bf16)
    return slopes


cdef void pull_to_parameters(const Block* block, Slopes slopes, char* scratch) noexcept nogil:
    cdef real* bias_grad = operand(block, BIAS_GRAD)
    cdef int64_t c, v
    cdef vec total
    cdef Product p
    for c in range(slopes.first, slopes.first + (slopes.classes if bias_grad else 0)):
        total = splat(0)
        for v in range(block.width // LANES):
            total += read_row(slopes.values, c - slopes.first, v * LANES, LANES)
        bias_grad[c] = sum_lanes(total) + (<real>0 if block.first else bias_grad[c])
    if operand(block, WEIGHT_GRAD):
        p = bare_product(
            slopes.classes, block.features, block.packed_rows.depth, slopes.values,
            matrix(NULL, 0, 0),
            matrix(operand(block, WEIGHT_GRAD) + slopes.first * block.features, block.features, 1),
        )
        if not block.first:
            p.addend = p.out
        block.kernel.multiply(block.kernel, &p, &block.packed_rows, scratch)


cdef inline Matrix partial_sums(const Block* block, int64_t segment) noexcept nogil:
    cdef Matrix sums = matrix_of(block, PARTIAL_SUMS)
    sums.data += segment * block.call.layouts[PARTIAL_SUMS].strides[0]
    return sums


cdef inline int64_t segment_start(const Block* block, int64_t segment) noexcept nogil:
    return chunk_start(block, block.chunks * segment // block.segments)


cdef void pull_to_x(
    const Block* block, Slopes slopes, int64_t segment, int64_t feature, int64_t features,
    char* scratch,
) noexcept nogil:
    """Sums with dense columns have the weight transposed, in place of the larger slopes."""
    cdef Matrix sums = submatrix(partial_sums(block, segment), slopes.row, feature)
    cdef Matrix weight = submatrix(matrix_of(block, WEIGHT), slopes.first, feature)
    cdef Product p = bare_product(
        slopes.rows, features, slopes.classes, transposed(slopes.values), weight, sums
    )
    if sums.row_step == 1:
        p = bare_product(
            features, slopes.rows, slopes.classes, transposed(weight), slopes.values,
            transposed(sums),
        )
    if slopes.first > segment_start(block, segment):
        p.addend = p.out
    block.kernel.multiply(block.kernel, &p, NULL, scratch)


cdef void pull_segment(void* context, int64_t segment, char* scratch) noexcept nogil:
    cdef const Block* block = <Block*>context
    cdef int64_t first = segment_start(block, segment), end = segment_start(block, segment + 1)
    while first < end:
        slopes = make_slopes(block, first, end, 0, block.count, scratch)
        pull_to_parameters(block, slopes, scratch)
        pull_to_x(block, slopes, segment, 0, block.features, scratch)
        first += block.slab


cdef inline int64_t patch_count(const Block* block) noexcept nogil:
    if not operand(block, X_GRAD):
        return 0
    return ceil_div(block.count, PATCH) * ceil_div(block.features, PATCH)


cdef inline int64_t parts_of_segment(const Block* block) noexcept nogil:
    """Its patches, and then the slabs of the longest segment."""
    if not (operand(block, WEIGHT_GRAD) or operand(block, BIAS_GRAD)):
        return patch_count(block)
    return patch_count(block) + ceil_div(ceil_div(block.chunks, block.segments) * CHUNK, SLAB)


cdef void pull_part(void* context, int64_t task, char* scratch) noexcept nogil:
    cdef const Block* block = <Block*>context
    cdef int64_t segment = task // parts_of_segment(block), part = task % parts_of_segment(block)
    cdef int64_t first = segment_start(block, segment), end = segment_start(block, segment + 1)
    cdef int64_t across = ceil_div(block.features, PATCH)
    cdef int64_t row = part // across * PATCH, feature = part % across * PATCH
    if part >= patch_count(block):
        first += (part - patch_count(block)) * SLAB
        if first < end:
            slopes = make_slopes(block, first, min(first + SLAB, end), 0, block.count, scratch)
            pull_to_parameters(block, slopes, scratch)
        return
    while first < end:
        slopes = make_slopes(block, first, end, row, min(block.count - row, PATCH), scratch)
        pull_to_x(block, slopes, segment, feature, min(block.features - feature, PATCH), scratch)
        first += block.slab


cdef void join_rows(void* context, int64_t vector, char* scratch) noexcept nogil:
    """Add up the segments' parts of a vector's worth of rows, a square at a time."""
    cdef const Block* block = <Block*>context
    cdef Matrix out = matrix_of(block, X_GRAD), sums
    cdef bint by_columns = partial_sums(block, 0).row_step == 1
    cdef int64_t row = vector * LANES, rows = min(block.count - row, LANES)
    cdef int64_t k = 0, segment, features
    cdef vec square[LANES]
    cdef int i
    while k < block.features:
        features = min(block.features - k, LANES)
        for i in range(LANES):
            square[i] = splat(0)
        for segment in range(block.segments):
            sums = submatrix(partial_sums(block, segment), row, k)
            for i in range(features if by_columns else 0):
                square[i] += load_some(element(sums, 0, i), rows)
            for i in range(0 if by_columns else rows):
                square[i] += load_some(element(sums, i, 0), features)
        if by_columns:
            transpose(square)
        for i in range(rows):
            store_some(element(out, block.rows[row + i], k), square[i], features)
        k += LANES


cdef void pull_block_back(Block* block) noexcept nogil:
    cdef const Call* call = block.call
    cdef int64_t threads = thread_count(call)
    # Whole segments suit threads that can have two each, or exactly as many of them as the others.
    if operand(block, X_GRAD) and (block.segments >= 2 * threads or block.segments % threads == 0):
        run_tasks(call, pull_segment, block, block.segments)
    else:
        count_path("linear loss: a task for each gradient")
        run_tasks(call, pull_part, block, block.segments * parts_of_segment(block))
    if operand(block, X_GRAD):
        run_tasks(call, join_rows, block, block.width // LANES)
